"""The compiled construction of graphs, and the attributes that a model computes on first access."""

import pickle
from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kbest
from kbest._support.predicates import is_in_range


def run_recursion(matrices, scores, reduce):
    column = scores[0]
    for matrix, step_scores in zip(matrices, scores[1:], strict=True):
        column = reduce(column[:, None] + matrix, axis=0) + step_scores
    return reduce(column)


def assert_matches_recursion(chain, matrix, scores, x):
    matrices = [matrix] * (len(scores) - 1)
    assert_allclose(chain.decode(x).scores[0], run_recursion(matrices, scores, np.maximum.reduce), rtol=1e-12)
    assert_allclose(chain.log_likelihood(x), run_recursion(matrices, scores, np.logaddexp.reduce), rtol=1e-11)


def create_unaligned(array):
    copy = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


LAYOUTS = {
    "row-major": np.ascontiguousarray,
    "column-major": np.asfortranarray,
    "reversed": lambda array: np.flip(np.flip(array).copy()),
    "strided": lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
    "unaligned": create_unaligned,
    "float32": lambda array: array.astype(np.float32),
    "float16": lambda array: array.astype(np.float16),
    "byte-swapped": lambda array: array.astype(array.dtype.newbyteorder()),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("state_count", [1, 3, 6, 190])  # 190 states take three strips
def test_matrix_in_any_memory_layout_gives_its_edges(layout, state_count):
    rng = np.random.default_rng(state_count)
    matrix = rng.integers(-8, 8, (state_count, state_count)) / 4
    is_forbidden = (rng.random(matrix.shape) < 0.4) & (np.arange(state_count) >= state_count // 2)
    matrix[is_forbidden & ~np.eye(state_count, dtype=bool)] = -np.inf
    chain = kbest.Chain(LAYOUTS[layout](matrix))
    targets, sources = np.nonzero(-np.inf < matrix.T)
    assert_array_equal(chain.edges, (sources, targets))
    assert_array_equal(chain.edge_scores, matrix[sources, targets])
    scores = rng.normal(size=(5, state_count))
    assert_matches_recursion(chain, matrix, scores, scores)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_lattice_in_any_memory_layout_matches_recursion(layout):
    rng = np.random.default_rng(0)
    sizes = [1, 7, 150, 130, 4, 9]
    scores = [rng.normal(size=size) for size in sizes]
    matrices = [rng.integers(-8, 8, shape) / 4 for shape in pairwise(sizes)]
    matrices[2][::3, 120:] = matrices[3][:, 1] = -np.inf
    lattice = kbest.Lattice(scores, [LAYOUTS[layout](matrix) for matrix in matrices])
    for model in lattice, pickle.loads(pickle.dumps(lattice)):
        assert_allclose(model.decode().scores[0], run_recursion(matrices, scores, np.maximum.reduce))
        assert_allclose(model.log_likelihood(), run_recursion(matrices, scores, np.logaddexp.reduce))


@pytest.mark.parametrize("seed", range(24))
def test_diagonals_with_missing_edges_in_any_order_match_recursion(seed):
    rng = np.random.default_rng(seed)
    m, column_count = int(rng.integers(30, 90)), int(rng.integers(1, 12))
    offsets = [0, *rng.choice([-9, -2, -1, 1, 2, 3], rng.integers(5), replace=False)]
    offset_matrix = np.subtract.outer(np.arange(m), np.arange(m))
    has_edge = np.isin(offset_matrix, offsets) & ((rng.random((m, m)) < 0.92) | (offset_matrix == 0))
    matrix = np.where(has_edge, rng.normal(size=(m, m)), -np.inf)
    sources, targets = [np.nonzero(has_edge), np.nonzero(has_edge.T)[::-1], rng.permutation(np.argwhere(has_edge)).T][
        seed % 3
    ]
    columns = rng.integers(column_count, size=m) * 3
    chain = kbest.Chain.from_edges(sources, targets, matrix[sources, targets], n_states=m, columns=columns)
    x = rng.normal(size=(int(rng.integers(2, 15)), 3 * column_count))
    assert_matches_recursion(chain, matrix, x[:, columns], x)
    # The gradient uses the backward plan, and returns to the caller's edge order.
    direction, step = rng.normal(size=len(sources)), 1e-6
    above, below = (
        kbest.Chain.from_edges(
            sources, targets, matrix[sources, targets] + sign * step * direction, n_states=m, columns=columns
        ).log_likelihood(x)
        for sign in (1, -1)
    )
    assert_allclose(chain.expected_counts([x]).transitions @ direction, (above - below) / (2 * step), atol=1e-6)


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64, np.uint64, ">i4"])
def test_integer_label_array_equals_label_list(dtype):
    rng = np.random.default_rng(0)
    limits = np.iinfo(dtype)
    labels = rng.choice(np.array([limits.min, limits.max, *range(1, 30)], dtype), 50).astype(dtype)
    matrix, x = rng.normal(size=(2, 50, 50))
    expected, chain = kbest.Chain(matrix, labels=labels.tolist()), kbest.Chain(matrix, labels=labels)
    labels[:] = 0
    paths = pickle.loads(pickle.dumps(chain.decode(x, 3)))  # before any name is computed
    assert paths.labellings == expected.decode(x, 3).labellings
    assert (chain.states, chain.labels, chain.label_names) == (expected.states, expected.labels, expected.label_names)
    assert {type(label) for label in chain.labels} == {int}


def test_deferred_attributes_are_immutable_and_independent_of_arguments():
    matrix = np.array([[0.0, -np.inf], [1, 2]])
    chain = kbest.Chain(matrix)
    matrix[:] = np.nan
    for name in "states", "labels", "label_names", "edges":
        with pytest.raises(AttributeError, match="immutable"):
            setattr(chain, name, None)
    arrays = *chain.edges, chain.edge_scores
    del chain  # the arrays own the graph's storage
    assert [array.tolist() for array in arrays] == [[0, 1, 1], [0, 0, 1], [0, 1, 2]]
    for array in arrays:
        with pytest.raises(ValueError, match="WRITEABLE"):
            array.setflags(write=True)


@pytest.mark.parametrize("size", [1, 10, 10_000])
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", ">f8", "i1", "i4", "i8", "u8"])
def test_range_predicate_has_inclusive_lower_and_exclusive_upper_bound(size, dtype):
    for value in [1, 2, 4, 5, *([np.nan, np.inf, -np.inf] if "f" in dtype else [])]:
        array = np.full(size, 3, dtype)
        array[-1] = value
        assert is_in_range(array, 2, 5) == is_in_range(array[::-1], 2, 5) == (2 <= value < 5)
        assert is_in_range(array, -np.inf, 5) == (value < 5)
