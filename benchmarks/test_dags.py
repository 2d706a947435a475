"""Directed acyclic graphs. kbest's time runs from the arrays of edges, and includes building the graph."""

import io
from pathlib import Path

import kaldifst
import numpy as np
import pytest
import sentencepiece
from numpy.testing import assert_allclose
from peers import get_openfst_scores

import kbest

SECTION = "Directed acyclic graphs"
SENTENCE = "A hidden Markov model's best path is one answer of many, and the alternatives are often as probable."


@pytest.mark.headline
def test_word_lattice_speed(bench):
    """Neither side reads the paths' edges. OpenFst's machine is built beforehand."""
    rng, edge_count, node_count = np.random.default_rng(0), 5000, 250
    sources = np.sort(rng.integers(node_count, size=edge_count))
    targets = np.minimum(sources + rng.integers(1, 12, edge_count), node_count)
    scores, words = -rng.exponential(3, edge_count), rng.integers(1, 1000, edge_count)
    arcs = map("{} {} {} {} {}".format, sources, targets, words, words, -scores, strict=True)
    machine = kaldifst.compile("\n".join([*arcs, str(node_count)]))

    kbest_seconds, actual = bench.time_call(lambda: kbest.Dag(sources, targets, scores, words).decode(100).scores)
    baseline_seconds, result = bench.time_call(lambda: kaldifst.shortest_path(machine, 100))
    assert_allclose(actual, get_openfst_scores(result), rtol=1e-4)
    bench.add_comparison("100 best paths of a word lattice, 5,000 edges", kbest_seconds, baseline_seconds, "OpenFst", 4)


def test_tokenization_speed(bench):
    """sentencepiece's time also includes finding the pieces in the sentence."""
    pages, model = sorted((Path(__file__).parents[1] / "docs").glob("*.md")), io.BytesIO()
    lines = (line for page in pages for line in page.read_text("utf-8").splitlines())
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=model, vocab_size=1500, minloglevel=2
    )
    tokenizer = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    text = "".join(tokenizer.encode_as_pieces(SENTENCE))
    spans = [(start, stop) for stop in range(len(text) + 1) for start in range(stop)]
    edges = [(start, stop, piece) for start, stop in spans if (piece := tokenizer.piece_to_id(text[start:stop]))]
    sources, targets, pieces = np.array(edges).T.copy()
    scores = np.array([tokenizer.get_score(piece) for piece in pieces.tolist()])

    def score_tokenizations(tokenizations):
        return [sum(map(tokenizer.get_score, tokens)) for tokens in tokenizations]

    kbest_seconds, actual = bench.time_call(lambda: kbest.Dag(sources, targets, scores, pieces).decode(10).outputs)
    baseline_seconds, expected = bench.time_call(lambda: tokenizer.nbest_encode_as_ids(SENTENCE, 10))
    assert_allclose(score_tokenizations(actual), score_tokenizations(expected), rtol=1e-5)
    row_name = f"10 best tokenizations of a sentence, {len(edges)} edges"
    bench.add_comparison(row_name, kbest_seconds, baseline_seconds, "sentencepiece", 2)
