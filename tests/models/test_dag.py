"""`Dag` against enumeration of all paths."""

import copy
import pickle
from collections import Counter
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp

import kbest


def create_random_dag(seed):
    """Return the arguments of a DAG with shuffled nodes, parallel and forbidden edges, and on even seeds ties."""
    rng = np.random.default_rng(seed)
    node_count, edge_count = rng.integers(2, 8), rng.integers(1, 18)
    nodes = rng.permutation(node_count)
    sources, targets = nodes[np.sort([rng.choice(node_count, 2, replace=False) for _ in range(edge_count)])].T
    scores = rng.normal(size=edge_count) * 3 if seed % 2 else rng.integers(-2, 1, edge_count).astype(float)
    scores[rng.random(edge_count) < 0.1] = -np.inf
    labels = [["a", "b", None, (1, 2)][index] for index in rng.integers(4, size=edge_count)]
    used = [node for node in nodes.tolist() if node in sources or node in targets]
    return sources, targets, scores, labels, used[0], used[-1]


def enumerate_paths(sources, targets, scores, labels, start, end):
    """Return {edges: score}."""
    paths = {(): 0.0} if start == end else {}
    for edge in np.flatnonzero((sources == start) & (scores > -np.inf)).tolist():
        suffixes = enumerate_paths(sources, targets, scores, labels, targets[edge], end)
        paths |= {(edge, *suffix): scores[edge] + score for suffix, score in suffixes.items()}
    return paths


def test_ranks_sums_and_posteriors_match_enumeration():
    checked_count = 0
    for seed in range(300):
        _, targets, scores, labels, start, _ = arguments = create_random_dag(seed)
        dag, expected = kbest.Dag(*arguments), enumerate_paths(*arguments)
        if not expected:
            assert dag.log_likelihood() == -np.inf
            for method in dag.decode, dag.iter_paths, dag.compute_edge_posteriors, lambda: dag.sample_paths(1):  # noqa: B023
                with pytest.raises(kbest.NoPathError, match="leads from start="):
                    method()
            continue
        checked_count += 1
        ranked, log_z = np.sort(list(expected.values()))[::-1], logsumexp(list(expected.values()))
        paths = dag.decode(1000)
        edge_lists = [tuple(path.edges.tolist()) for path in paths]
        assert sorted(edge_lists) == sorted(expected)
        assert_allclose([paths.scores, [expected[edges] for edges in edge_lists]], [ranked] * 2, atol=1e-12)
        assert_allclose(paths.probabilities, np.exp(ranked - log_z))
        assert paths[-1].nodes.tolist() == [start, *targets[list(edge_lists[-1])]]
        assert [tuple(path.edges) for path in dag.iter_paths()] == edge_lists
        assert len(dag.decode(within=1.5)) == np.count_nonzero(ranked >= ranked[0] - 1.5)
        assert dag.log_likelihood() == pytest.approx(log_z)
        assert sorted(tuple(path.edges) for path in dag.sample_paths(999, replace=False, seed=0)) == sorted(expected)

        posteriors, best_scores, totals = np.zeros(len(scores)), {}, Counter()
        outputs = [tuple(labels[edge] for edge in edges if labels[edge] is not None) for edges in edge_lists]
        for edges, output in zip(edge_lists, outputs, strict=True):
            posteriors[list(edges)] += np.exp(expected[edges] - log_z)
            totals[output] += np.exp(expected[edges] - log_z)
            best_scores.setdefault(output, expected[edges])
        assert paths.outputs == outputs
        assert_allclose(dag.compute_edge_posteriors(), posteriors, atol=1e-12)
        distinct = dag.decode(1000, distinct="output")
        assert Counter(distinct.outputs) == Counter(list(best_scores))
        assert_allclose(distinct.scores, list(best_scores.values()), atol=1e-12)
        for path in distinct:
            assert [path.score, expected[tuple(path.edges)]] == pytest.approx([best_scores[path.output]] * 2)
        assert_allclose(distinct.output_probabilities, [totals[output] for output in distinct.outputs])
    assert 200 < checked_count < 300


def test_samples_follow_the_path_probabilities():
    dag = kbest.Dag(
        [0, 1, 0, 0], [1, 2, 2, 2], np.log([0.5, 0.4, 0.3, 0.5]) + np.array([900, -900, 0, 0]), labels="abcd"
    )
    counts = Counter(dag.sample_paths(20_000, seed=0).outputs)
    assert_allclose([counts["a", "b"], counts["c",], counts["d",]], [4000, 6000, 10_000], atol=300)
    assert_allclose(dag.compute_edge_posteriors(), [0.2, 0.2, 0.3, 0.5])


def test_long_graph_with_many_skips_is_decoded_and_summed():
    nodes = np.arange(50_000)
    dag = kbest.Dag(np.r_[nodes, 0 * nodes], np.r_[nodes, nodes] + 1, np.r_[-np.ones(len(nodes)), -nodes - 1.0])
    assert dag.log_likelihood() == pytest.approx(np.log(len(nodes) + 1) - len(nodes))
    assert_allclose(dag.compute_edge_posteriors()[len(nodes) :], 1 / (len(nodes) + 1))
    assert dag.decode(3).scores.tolist() == [-len(nodes)] * 3


def test_graph_whose_start_is_its_end_has_one_empty_path():
    for dag in kbest.Dag([], [], []), kbest.Dag([0], [1], [1.0], ["a"], end=0):
        for distinct in "path", "output":
            (path,) = dag.decode(5, distinct=distinct)
            assert (path.score, path.edges.tolist(), path.nodes.tolist(), path.output) == (0, [], [0], ())


@pytest.mark.parametrize("create_column", [pd.Series, partial(pd.Series, dtype="category"), pl.Series, pa.array])
@pytest.mark.parametrize("label", ["a", 7])
def test_null_in_a_column_of_labels_is_none(create_column, label):
    dag = kbest.Dag([0, 1, 0], [1, 2, 2], [0, 0, -1], create_column([label, None, label]))
    assert dag.decode(2).outputs == [(label,), (label,)]
    assert dag.decode(2, distinct="output").outputs == [(label,)]


@pytest.mark.parametrize("distinct", ["path", "output"])
def test_copies_keep_edges_and_probabilities(distinct):
    paths = kbest.Dag([0, 1, 0], [1, 2, 2], [-1, -1, -1.5], ["a", None, "c"]).decode(2, distinct=distinct)
    for clone in pickle.loads(pickle.dumps(paths)), copy.deepcopy(paths):
        assert [path.edges.tolist() for path in clone[::-1]] == [[0, 1], [2]]
        assert_allclose([clone.probabilities, clone.output_probabilities], [paths.probabilities] * 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, 1, 2, 3], [1, 2, 3, 1], [0] * 4), "cycle: (1 -> 2 -> 3 -> 1|2 -> 3 -> 1 -> 2|3 -> 1 -> 2 -> 3)$"),
        (([0, 1], [1, 1], [0, 0]), "cycle: 1 -> 1$"),
        (([0, 1], [1, 2], [0, np.nan]), r"scores\[1\]"),
        (([0, -1], [1, 2], [0, 0]), r"sources\[1\] is -1, but node indices"),
        ((["a"], ["b"], [0]), "must contain node indices"),
        (([0], [10**12], [0]), r"targets\[0\]"),
        (([0], [10**7 - 1], [0]), "at most 9,999,998 nodes and edges"),
        (([0], [1, 2], [0]), "targets"),
        (([0], [1], [0], "ab"), "labels"),
        (([0], [1], [0], None, 2), "start"),
    ],
)
def test_invalid_graph_is_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        kbest.Dag(*arguments)
