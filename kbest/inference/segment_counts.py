"""Graphs that count the segments of a label.

A layer is a copy of the states for one count. Entering a new segment of the label moves up a layer. A silent
state has two copies in a layer, since it must record whether the segment of the last symbol can be extended.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from kbest._engine.kernels.weights import PackedWeights
from kbest._engine.support.cpu import LANES
from kbest._engine.trellis.graph import Graph, GraphArrays
from kbest._engine.trellis.trellis import Trellis
from kbest._pickling.versioning import export_from
from kbest._support.arrays import Array
from kbest._support.checks import as_integer
from kbest._support.limits import MAX_EDGES, MAX_STATES, require_memory
from kbest.definitions.labels import Label, LabelEncoder
from kbest.inference.constraints import make_mask

# Cached for the lifetime of their graph.
_LAYERS: WeakKeyDictionary[Graph, dict[int, LayerPair]] = WeakKeyDictionary()
_PRODUCTS: WeakKeyDictionary[Graph, dict[tuple[int, int, int], tuple[Graph, Array]]] = WeakKeyDictionary()
_MAX_CACHED_EDGES = 1_000_000  # in one graph's products


@export_from("kbest")
class SegmentCount(NamedTuple):
    """As `count=`, restricts the paths to those with an exact number of segments of one label.

    Parameters
    ----------
    label : str or int
        The label whose segments are counted.
    count : int
        The number of segments.
    first_label : str or int, optional
        The label that the first position must have. By default, any.
    """

    label: Label
    count: int  # type: ignore[assignment]
    first_label: Label = None


class _Layer(NamedTuple):
    origin: Array  # the state that each copy represents
    sources: Array
    targets: Array
    ascends: Array  # whether the edge leads to the next layer
    edges: Array  # the edge that each one copies


def _build_layer(arrays: GraphArrays, label: int, starts: Array | None, is_reversed: bool) -> _Layer:
    """`starts` flags the states that begin a segment, and so end one if `arrays` is the reversed graph."""
    m, silent = len(arrays.label), arrays.label < 0
    origin = np.concatenate([np.arange(m), np.flatnonzero(silent)])
    second_copy = m - 1 + np.cumsum(silent)
    has_label = arrays.label[origin] == label
    continues = has_label if starts is None else has_label & (starts[origin] == 0)
    is_open, extends = (continues, has_label) if is_reversed else (has_label, continues)
    is_open = is_open | (np.arange(len(origin)) >= m)
    from_silent = np.flatnonzero(silent[arrays.sources])
    edges = np.concatenate([np.arange(len(arrays.sources)), from_silent])
    sources = np.concatenate([arrays.sources, second_copy[arrays.sources[from_silent]]])
    targets = arrays.targets[edges]
    targets = np.where(silent[targets] & is_open[sources], second_copy[targets], targets)
    return _Layer(origin, sources, targets, has_label[targets] & ~(is_open[sources] & extends[targets]), edges)


class LayerPair:
    """Two layers of the reversed graph, with only the edges into the upper one, for the pass over counts."""

    def __init__(self, graph: Graph, label: int, starts: Array | None) -> None:
        backward = graph.get_reversed()
        layer = _build_layer(backward.arrays, label, starts, is_reversed=True)
        self._size = size = -(-len(layer.origin) // LANES) * LANES
        labels = np.zeros(size, np.int32)
        labels[: len(layer.origin)] = backward.arrays.label[layer.origin]
        weights = None if backward.arrays.weights is None else backward.arrays.weights[layer.edges]
        neg_inf = np.full(2 * size, -np.inf)
        sources = layer.sources + size * ~layer.ascends
        self._graph = Graph(GraphArrays(sources, layer.targets + size, weights, neg_inf, neg_inf, np.tile(labels, 2)))
        self._packed_weights: dict[int, PackedWeights] = {}
        self._edges = backward.order[layer.edges[self._graph.order]]

    @classmethod
    def from_graph(cls, graph: Graph, label: int, encoder: LabelEncoder) -> LayerPair:
        cache = _LAYERS.setdefault(graph, {})
        return cache.get(label) or cache.setdefault(label, cls(graph, label, encoder.segment_starts))

    def get_packed_weights(self, semiring: int) -> PackedWeights:
        if semiring not in self._packed_weights:
            self._packed_weights[semiring] = PackedWeights(self._graph, semiring, False, self._size)
        return self._packed_weights[semiring]

    def with_layer_weights(self, trellis: Trellis) -> Trellis:
        steps = trellis.steps
        return trellis if steps is None else trellis.with_step_weights(steps.take(self._edges, axis=-1))


def restrict_segment_count(trellis: Trellis, segment_count: SegmentCount, encoder: LabelEncoder) -> Trellis:
    """Return the trellis of the paths that satisfy `segment_count`, on the product of the graph and a counter."""
    if not isinstance(segment_count, tuple | list):
        raise TypeError(f"count must be a SegmentCount(label, count), not {segment_count!r}")
    label, count, first_label = SegmentCount(*segment_count)
    count = as_integer(count, "SegmentCount.count", 0)
    key = encoder.get_label_index(label), count, -1 if first_label is None else encoder.get_label_index(first_label)
    if count > ((trellis.length + 1) // 2 if encoder.segment_starts is None else trellis.length):
        return trellis.with_mask(make_mask({trellis.length - 1: ()}, trellis.length, encoder))  # allows no path
    cache = _PRODUCTS.setdefault(trellis.graph, {})
    product = cache.get(key)
    if product is None:
        if sum(graph.n_edges + 1000 for graph, _ in list(cache.values())) > _MAX_CACHED_EDGES:
            cache.clear()
        product = cache[key] = _build_product(trellis.graph, encoder.segment_starts, *key)
    return trellis.with_product_graph(*product)


def _build_product(graph: Graph, starts: Array | None, label: int, count: int, first_label: int) -> tuple[Graph, Array]:
    """Return the product graph, and the base edge that each of its edges copies."""
    base, m = graph.arrays, graph.n_states
    layer = _build_layer(base, label, starts, is_reversed=False)
    size = len(layer.origin)
    if (count + 2) * size > MAX_STATES or (count + 1) * len(layer.edges) > MAX_EDGES:
        raise ValueError(f"{count:,} segments need more than {MAX_STATES:,} states or {MAX_EDGES:,} transitions")
    require_memory(200.0 * (count + 1) * len(layer.edges), "pass a smaller count")

    # Before the first symbol a path is in a separate lowest layer, so that its first label can be constrained.
    can_start = (base.label < 0) | (base.label == first_label) | (first_label < 0)
    initial_state = np.arange(m) + size * (base.label >= 0) + size * (base.label == label)
    initial_edges = np.flatnonzero((base.label[base.sources] < 0) & can_start[base.targets])
    layer_offsets = size * np.arange(1, count + 2)[:, None]
    sources = np.concatenate([base.sources[initial_edges], (layer_offsets + layer.sources).ravel()])
    targets = np.concatenate(
        [initial_state[base.targets[initial_edges]], (layer_offsets + layer.targets + size * layer.ascends).ravel()]
    )
    edges = np.concatenate([initial_edges, np.tile(layer.edges, count + 1)])
    origin = np.tile(layer.origin, count + 3)
    start, end = np.full((2, len(origin)), -np.inf)
    start[initial_state[can_start]] = base.start[can_start]
    end[(count + 1) * size : (count + 2) * size] = base.end[layer.origin]

    unpruned = Graph(GraphArrays(sources, targets, None, start, end, base.label[origin]))
    is_useful = unpruned.find_coaccessible_states() & unpruned.get_reversed().find_coaccessible_states()
    if not is_useful.any():
        is_useful[np.argmax(base.label >= 0)] = True  # a graph needs a state, even one that no path uses
    new_index, keep_mask = np.cumsum(is_useful) - 1, is_useful[sources] & is_useful[targets]
    edges, origin = edges[keep_mask], origin[is_useful]
    weights = None if base.weights is None else base.weights[edges]
    product = Graph(
        GraphArrays(
            new_index[sources[keep_mask]], new_index[targets[keep_mask]], weights, start[is_useful], end[is_useful],
            base.label[origin], origin,
        )
    )  # fmt: skip
    return product, edges[product.order]
