"""The k-best tree after every position: its invariants, and its coalescence points."""

from collections import Counter

import numpy as np
import pytest
from oracle import sample_problem

import kbest


def iterate_stream_steps(k, max_lag=None):
    for seed in range(40):
        problem = sample_problem(seed, n=25, m=2 + seed % 5 if seed else 14, masked=False)
        stream = problem.model.stream(k, max_lag=max_lag)
        try:
            for t in range(25):
                stream.push(problem.x[t : t + 1])
                yield stream
        except kbest.NoPathError:
            pass


def check_vertex(index, vertex, vertices):
    parents, children = vertex["parents"], vertex["children"]
    for edge in parents:
        assert edge["child"] == index
        assert edge in vertices[edge["parent"]]["children"]
        assert vertices[edge["parent"]]["interval"][1] == vertex["interval"][0]
    for edge in children:
        assert edge["parent"] == index
        assert edge in vertices[edge["child"]]["parents"]

    if len(parents) > 1:
        assert Counter(vertex["choices"]) == {edge["choice"]: edge["n_used"] for edge in parents}
    else:
        assert vertex["choices"] is None
        assert vertex["count"] == (parents[0]["n_used"] if parents else 1)

    max_used_count = max((edge["n_used"] for edge in children), default=0)
    if vertex["leaf"]:
        assert max_used_count <= vertex["count"]
    else:
        assert max_used_count == vertex["count"], "a path node leads to no leaf"
        assert len(children) > 1 or len(vertices[children[0]["child"]]["parents"]) > 1, "a merge is left"


@pytest.mark.parametrize("k", [1, 2, 5, 150])
@pytest.mark.parametrize("max_lag", [None, 4])
def test_tree_invariants_hold_after_every_position(k, max_lag):
    steps = 0
    for stream in iterate_stream_steps(k, max_lag):
        vertices = stream._tree.describe_vertices()
        assert sum(not vertex["parents"] for vertex in vertices.values()) == 1
        for index, vertex in vertices.items():
            check_vertex(index, vertex, vertices)
            assert vertex["count"] <= k
        if k == 1:
            assert len(vertices) < 2 * sum(vertex["leaf"] for vertex in vertices.values())
        steps += 1
    assert steps > 500


@pytest.mark.parametrize("k", [1, 2, 4])
def test_coalescence_points_match_explicit_interval_graph(k):
    actual = spanned = 0
    for stream in iterate_stream_steps(k):
        intervals = [set(range(*vertex["interval"])) for vertex in stream._tree.describe_vertices().values()]
        neighbours = [[b for b in intervals if b is not a and a & b] for a in intervals]
        single_result = [a.difference(*others) for a, others in zip(intervals, neighbours, strict=True)]
        assert stream.coalescence_points.tolist() == sorted(set().union(*single_result))
        actual += len(stream.coalescence_points)
        spanned += any(len(others) == 1 and a < others[0] for a, others in zip(intervals, neighbours, strict=True))
    assert spanned
    assert bool(actual) == (k > 1)  # with k = 1, push has returned them


@pytest.mark.parametrize("k", [1, 2, 4])
def test_survivors_agree_at_coalescence_points(k):
    rng = np.random.default_rng(k)
    transitions, x = 2 * rng.normal(size=(3, 3)), 2 * rng.normal(size=(60, 3))
    model = kbest.Chain(transitions)
    stream = model.stream(k)
    for t in range(len(x)):
        stream.push(x[t : t + 1])
        survivors = np.vstack([model.decode(x[: t + 1], k, constraints={t: last}).states for last in range(3)])
        agreed = (survivors == survivors[0]).all(axis=0)
        assert stream.offset == np.argmin(agreed)
        assert [*range(stream.offset), *stream.coalescence_points] == np.flatnonzero(agreed).tolist()
    assert agreed.sum() > 30


def test_tree_size_is_linear_in_ring_size():
    def count_vertices(m):
        rng, states = np.random.default_rng(0), np.arange(m)
        edges = kbest.SparseTransitions(np.tile(states, 2), np.r_[states, (states + 1) % m], np.full(2 * m, 0.5))
        model, x = kbest.HMM(edges, rng.dirichlet(np.ones(4), m)), rng.integers(0, 4, 40)
        stream = model.stream(2)
        stream.push(x)
        np.testing.assert_allclose(stream.finish().scores, model.decode(x, 2).scores)
        return len(stream._tree.describe_vertices())

    assert count_vertices(2000) < 5 * count_vertices(500)
