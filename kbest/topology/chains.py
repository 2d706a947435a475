"""Splits a model's chain into connected components: one for each barrel type, and one for all other proteins."""

import functools
from typing import Any

import numpy as np

from kbest._engine.trellis.graph import Graph
from kbest._engine.trellis.trellis import Trellis
from kbest.inference.constraints import Mask
from kbest.inference.segment_counts import LayerPair, SegmentCount
from kbest.models.chain import Chain
from kbest.topology.labels import BARREL_LABELS, HELIX, PERIPLASM, SIGNAL_LABELS, STRAND
lazy from kbest.models.hmm import HMM


class Component:
    """The `states` of a model that have no edge to its other states. `crossing_label` is `HELIX` or `STRAND`."""

    def __init__(self, full_chain: Chain, states: np.ndarray, crossing_label: str) -> None:
        self.states, self.crossing_label = states, crossing_label
        self.chain = full_chain if len(states) == full_chain.n_states else extract_subchain(full_chain, states)
        self.labels = "".join(map(str, self.chain.label_names))
        # The decoders' cache, by topology: its product graph, and the same with zero weights.
        self.product_graphs: dict[int, tuple[Graph, Graph]] = {}

    def select_states(self, mask: Mask) -> Mask:
        """Return the columns of `mask`, which covers all the model's states, that belong to this component."""
        return Mask(mask.allowed[:, self.states], mask.rows)

    def get_product_graph(self, trellis: Trellis, first_label: int, crossing_count: int) -> Graph:
        """Return the graph of the paths that have one topology. `first_label` is an index into `labels`."""
        segment_count = SegmentCount(self.crossing_label, crossing_count, self.labels[first_label])
        return self.chain.trellis_builder.build(trellis, None, segment_count).graph

    @functools.cached_property
    def layers(self) -> LayerPair:
        """The graph of the pass that counts the crossings."""
        builder = self.chain.trellis_builder
        return LayerPair.from_graph(builder.graph, self.labels.index(self.crossing_label), builder.label_encoder)

    @functools.cached_property
    def open_ended_chains(self) -> dict[tuple[bool, bool], Chain]:
        """The chains for chunks of a protein, keyed by whether a path may (start, end) in any state."""
        uniform_scores = np.where(self.chain.silent, -np.inf, 0)
        return {
            (True, False): replace_chain(self.chain, start=uniform_scores),
            (False, True): replace_chain(self.chain, end=uniform_scores),
            (True, True): replace_chain(self.chain, start=uniform_scores, end=uniform_scores),
        }


def split_components(chain: Chain) -> list[Component]:
    """Return the components, so that each counts its own segment type and improbable barrels can be skipped.

    Barrels that start outside are a separate component, because the first label of a path with a signal peptide does
    not determine its first side.
    """
    sources, targets = chain.edges
    is_barrel, is_strand = (
        _find_connected_states(chain, select_states_by_label(chain, BARREL_LABELS)),
        select_states_by_label(chain, STRAND),
    )
    if (is_barrel & select_states_by_label(chain, HELIX)).any():
        raise ValueError("the model has edges between its barrel states (B, p) and its helix states (M): remove them")
    if is_barrel.any() and not is_strand.any():
        raise ValueError(f"the model has the label {PERIPLASM} but no state labelled {STRAND}: add strand states")
    is_initial = chain.start > -np.inf
    is_initial[targets[select_states_by_label(chain, SIGNAL_LABELS)[sources]]] = True
    from_periplasm = _find_connected_states(chain, is_initial & select_states_by_label(chain, PERIPLASM))
    barrel_masks = [from_periplasm, is_barrel & ~from_periplasm]
    if not all((state_mask & is_strand).any() for state_mask in barrel_masks):
        barrel_masks = [is_barrel]
    components = [(~is_barrel, HELIX), *((state_mask, STRAND) for state_mask in barrel_masks)]
    return [
        Component(chain, np.flatnonzero(state_mask), crossing_label)
        for state_mask, crossing_label in components
        if state_mask.any()
    ]


def select_states_by_label(chain: Chain, labels: str) -> np.ndarray:
    """Return a boolean mask of the states whose label is in `labels`."""
    return np.array([label in tuple(labels) for label in chain.labels])


def _find_connected_states(chain: Chain, state_mask: np.ndarray) -> np.ndarray:
    """Return `state_mask` extended to all weakly connected states."""
    (sources, targets), state_mask = chain.edges, state_mask.copy()
    while (is_boundary_edge := state_mask[sources] != state_mask[targets]).any():
        state_mask[sources[is_boundary_edge]] = state_mask[targets[is_boundary_edge]] = True
    return state_mask


def convert_to_chain(hmm: HMM) -> Chain:
    """Return the chain that is equivalent to `hmm` when its input is `hmm.scores(x)`."""
    with np.errstate(divide="ignore"):
        scores, start = np.log(hmm.edge_probabilities), np.log(hmm.start)
    end = None if hmm.final is None else np.where(hmm.final, 0, -np.inf)
    attributes: dict[str, Any] = {"silent": hmm.silent, "labels": hmm.labels, "states": hmm.states}
    return Chain.from_edges(*hmm.edges, scores, n_states=hmm.n_states, start=start, end=end, **attributes)


def replace_chain(chain: Chain, scores: np.ndarray | None = None, **changes: Any) -> Chain:
    """Return a copy of `chain` with the edge `scores` and the attributes in `changes` replaced."""
    scores = chain.edge_scores if scores is None else scores
    return Chain.from_edges(*chain.edges, scores, n_states=chain.n_states, **_get_state_attributes(chain) | changes)


def _get_state_attributes(chain: Chain) -> dict[str, Any]:
    return {name: getattr(chain, name) for name in ("start", "end", "silent", "labels", "states", "columns")}


def extract_subchain(chain: Chain, states: np.ndarray) -> Chain:
    """Return the chain of `states`, which must have no edge to other states. It takes the same input as `chain`."""
    is_selected_edge = np.isin(chain.edges[0], states)
    sources, targets = (np.searchsorted(states, endpoints[is_selected_edge]) for endpoints in chain.edges)
    options: dict[str, Any] = {"columns": states} | {
        name: [values[state] for state in states]
        for name, values in _get_state_attributes(chain).items()
        if values is not None
    }
    return Chain.from_edges(sources, targets, chain.edge_scores[is_selected_edge], n_states=len(states), **options)
