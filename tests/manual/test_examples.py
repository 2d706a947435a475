import itertools
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import kbest

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(name, **options):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"), **options)


def test_list_decoding_recovers_frames_that_viterbi_misdecodes():
    example = run_example("convolutional_code")
    rng = np.random.default_rng(1)
    assert example["decode_frame"](example["transmit_message"](b"abc", 0.1, rng), 0.1) == (b"abc", 1)
    frames = [example["transmit_message"](b"abc", 1.0, rng) for _ in range(30)]
    results = [example["decode_frame"](frame, 1.0) for frame in frames]
    assert sum(message == b"abc" and rank > 1 for message, rank in results) >= 3


@pytest.mark.parametrize(("name", "page"), [("convolutional_code", "examples.md"), ("alignment", "alignment.md")])
def test_example_output_matches_the_manual(name, page, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", [f"{name}.py"])
    run_example(name, run_name="__main__")
    assert f"{name}.py\n{capsys.readouterr().out}```" in (EXAMPLES.parent / "docs" / page).read_text("utf-8")


def test_alignment_formats_escape_text_and_cover_the_duration():
    example = run_example("alignment")
    words = [example["Word"]('<"a">', 0.5, 3661.25, 0.5, 0.5)]
    cue = '1 confidence=0.25\n00:00:00.500 --> 01:01:01.250\n&lt;"a"&gt;\n'
    assert example["format_webvtt"](words) == f"WEBVTT\n\n{cue}"
    intervals = '3\n0.000\n0.500\n""\n0.500\n3661.250\n"<""a"">"\n3661.250\n4000.000\n""\n'
    assert intervals in example["format_textgrid"](words, 4000)


def test_tagger_fits_training_data_and_emits_valid_bio_tags(capsys):
    pytest.importorskip("torch", reason="the example needs PyTorch")
    run_example("tagger", run_name="__main__")
    *rows, constrained = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    assert rows[0][1:] == ["B-PER", "I-PER", "O", "B-LOC", "I-LOC"]
    assert constrained[5] == "B-LOC"
    for tags in [*(row[1:] for row in rows), constrained[5:]]:
        assert all(b[0] != "I" or a in (b, f"B{b[1:]}") for a, b in itertools.pairwise(["O", *tags]))


def test_dask_results_match_a_single_process(tmp_path):
    pytest.importorskip("distributed")
    rng = np.random.default_rng(0)
    sequences = ["".join(rng.choice(list("ACGT"), rng.integers(1, 40))) for _ in range(1200)]
    (tmp_path / "in.fa").write_text("".join(f">r{i}\n{text}\n" for i, text in enumerate(sequences)))
    command = [sys.executable, EXAMPLES / "dask_cluster.py", "cpg", "in.fa", "-k", "3"]
    lines = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=300).splitlines()
    model = kbest.load("cpg")
    assert [(name, [float(score) for score in scores]) for name, *scores in map(str.split, lines)] == [
        (f"r{i}", model.decode(text, 3).scores.tolist()) for i, text in enumerate(sequences)
    ]


def test_isoform_model_ranks_held_out_annotations_first():
    archive = EXAMPLES.parents[1] / "shared" / "data" / "genes" / "smallgenes.tar.gz"
    if not archive.exists():
        pytest.skip("needs ../shared/data/genes")
    example = run_example("isoforms")
    ranks = list(example["rank_annotated_isoforms"](list(example["read_genes"](archive))[:200]))
    assert sum(1 in gene_ranks for gene_ranks in ranks) > 120
    assert sum(map(bool, ranks)) > 190
