"""The states and transitions of the membrane models, with uninformative parameters.

A path starts in `n.first`, `i.first` or `o.first`, never in a helix. Consecutive states are added in path order, so
that the recursions can process them as one vector.
"""

from collections import defaultdict
from itertools import pairwise

import numpy as np

import kbest
from kbest.topology.chains import convert_to_chain, replace_chain

MIN_HELIX_LENGTH = 15
MAX_HELIX_LENGTH = 30
HELIX_CAP_LENGTH = 7  # residues at each end of a helix that have separate emissions
LOOP_CAP_LENGTH = 6  # the same for a loop, where the positive-inside rule acts
MIN_H_REGION_LENGTH = 7
CLEAVAGE_SITE = 5
MIN_STRAND_LENGTH = 6
MAX_STRAND_LENGTH = 12
TURN_LENGTH = 3  # the first residues of a barrel's loop, which have separate emissions

UNIFORM = [1 / 20] * 20


class _GraphBuilder:
    """Collects states and weighted edges for a `ModelBuilder`."""

    def __init__(self) -> None:
        self.builder = kbest.ModelBuilder(kbest.PROTEIN)
        self._representatives: dict[str, str] = {}
        self._edges: dict[str, dict[str, float]] = defaultdict(dict)
        self.columns: dict[str, tuple[str, str]] = {}  # states with equal values share a score column

    def add_state(self, name: str, *, emits: str | None = None, final: bool = False) -> str:
        """Add a state, labelled by its first letter. States with the same `emits` are tied."""
        representative = self._representatives.setdefault(emits or name, name)
        self.builder.add_state(name, UNIFORM if representative == name else representative, name[0], final=final)
        self.columns[name] = name[0], emits or name
        return name

    def add_edge(self, source: str, target: str, weight: float = 1.0) -> None:
        self._edges[source][target] = weight

    def add_path(self, states: list[str]) -> None:
        for source, target in pairwise(states):
            self.add_edge(source, target)

    def build(self) -> kbest.HMM:
        for source, targets in self._edges.items():
            for target, weight in targets.items():
                self.builder.add_transition(source, target, weight / sum(targets.values()))
        return self.builder.build()


def build_untrained_hmm() -> kbest.HMM:
    """Return the HMM, which has no barrel states."""
    return _build_helical_graph().build()


def build_untrained_chain(*, hairpin: bool = False) -> kbest.Chain:
    """Return a network's graph: the HMM's states, then a barrel's. Self-loops of long loops have score 0.

    The `hairpin` states and columns come last. Only a network with a language model can detect two strands.
    """
    graph = _build_helical_graph()
    _add_barrel(graph)
    if hairpin:
        _add_hairpin(graph)
    chain = convert_to_chain(graph.build())
    keys = list(dict.fromkeys(graph.columns.values()))
    columns = [keys.index(graph.columns[state]) for state in chain.states]
    return replace_chain(chain, np.where(select_far_self_loops(chain), 0, chain.edge_scores), columns=columns)


def select_far_self_loops(chain: kbest.Chain) -> np.ndarray:
    """Return a boolean mask of the self-loops of the states in `select_far_states`."""
    sources, targets = chain.edges
    return (sources == targets) & select_far_states(chain)[sources]


def select_far_states(model: kbest.Model) -> np.ndarray:
    """Return a boolean mask of the loop states with unbounded length."""
    return np.array([name.endswith((".far", ".tail")) for name in model.states])


def _build_helical_graph() -> _GraphBuilder:
    graph = _GraphBuilder()
    graph.add_path([_add_signal_peptide(graph), graph.add_state("o.mature", final=True), "o.far"])
    for side, other in ("oi", "io"):
        _add_tail(graph, side)
        _add_loop(graph, side)
        _add_helix(graph, side, other)
    return graph


def _add_signal_peptide(graph: _GraphBuilder, prefix: str = "") -> str:
    """Add the n-, h- and c-regions, and return the last state."""
    n = [graph.add_state(f"n.{prefix}first", emits="first"), graph.add_state(f"n.{prefix}rest", emits="n.rest")]
    h = [graph.add_state(f"h.{prefix}{k}", emits="h") for k in range(1, MIN_H_REGION_LENGTH + 1)]
    suffixes = "rest", *(f"site{k}" for k in range(CLEAVAGE_SITE, 0, -1))
    c = [graph.add_state(f"c.{prefix}{suffix}", emits=f"c.{suffix}") for suffix in suffixes]
    graph.add_edge(graph.builder.START, n[0])
    graph.add_path([*n, *h, *c])
    graph.add_edge(n[0], h[0], 0.1)
    for state in (n[1], *h[-3:], c[0]):
        graph.add_edge(state, state, 4.0 if state == n[1] else 1.5)
    for state in c[1:4]:
        graph.add_edge(h[-1], state, 0.3)
    return c[-1]


def _add_tail(graph: _GraphBuilder, side: str) -> None:
    """Add the states for the residues before the first helix, or for an entire protein without helices."""
    first = graph.add_state(f"{side}.first", emits="first", final=True)
    tail = graph.add_state(f"{side}.tail", final=True)
    near = [graph.add_state(f"{side}.tail{k}", emits=f"{side}.before{k}") for k in range(LOOP_CAP_LENGTH, 0, -1)]
    helix = f"M.{side}.enter1"
    graph.add_edge(graph.builder.START, first)
    graph.add_path([first, tail, *near, helix])
    graph.add_edge(tail, tail, 100.0)
    for state in (*near, helix):
        graph.add_edge(first, state, 0.05)


def _add_loop(graph: _GraphBuilder, side: str) -> None:
    """Add a loop with one path for each short length, and a self-loop for longer ones."""
    after = [graph.add_state(f"{side}.after{k}", final=True) for k in range(1, LOOP_CAP_LENGTH + 1)]
    far = graph.add_state(f"{side}.far", final=True)
    before = [graph.add_state(f"{side}.before{k}") for k in range(LOOP_CAP_LENGTH, 0, -1)]
    return_path = [*before, f"M.{side}.enter1"]
    graph.add_path([*after, far, *return_path])
    graph.add_edge(far, far, 60.0)
    for k, state in enumerate(after, start=1):
        graph.add_edge(state, return_path[-k], 0.05)
        graph.add_edge(state, return_path[-k - 1], 0.05)


def _add_helix(graph: _GraphBuilder, side: str, other: str) -> None:
    """Add a helix that starts on `side`. The core state that a path enters determines the helix length."""
    enter = [graph.add_state(f"M.{side}.enter{k}") for k in range(1, HELIX_CAP_LENGTH + 1)]
    core_states = MAX_HELIX_LENGTH - 2 * HELIX_CAP_LENGTH
    core = [graph.add_state(f"M.{side}.core{k}", emits="core") for k in range(core_states, 0, -1)]
    leave = [graph.add_state(f"M.{side}.leave{k}") for k in range(HELIX_CAP_LENGTH, 0, -1)]
    graph.add_path([*enter, *core, *leave, f"{other}.after1"])
    for length in range(MIN_HELIX_LENGTH, MAX_HELIX_LENGTH + 1):
        graph.add_edge(enter[-1], core[MAX_HELIX_LENGTH - length], 1 / (1 + ((length - 22) / 3) ** 2))


def _add_barrel(graph: _GraphBuilder) -> None:
    """Add a barrel of two or more strands that starts in the periplasm, as a separate component."""
    cleaved, tail = _add_signal_peptide(graph, "barrel."), "p.barrel.tail"
    graph.add_path([cleaved, graph.add_state("p.barrel.mature"), tail])
    graph.add_path([graph.builder.START, graph.add_state("p.barrel.first"), graph.add_state(tail), "B.p.1"])
    graph.add_edge(tail, tail, 100.0)
    for side, other in ("po", "op"):
        strand = _add_strand(graph, side)
        turn = [graph.add_state(f"{other}.barrel.after{k}", final=other == "p") for k in range(1, TURN_LENGTH + 1)]
        far = graph.add_state(f"{other}.barrel.far", final=other == "p")
        graph.add_path([strand[-1], *turn, far, f"B.{other}.1"])
        graph.add_edge(far, far, 15.0 if other == "o" else 5.0)
        for state in turn[1:]:
            graph.add_edge(state, f"B.{other}.1", 0.2)
    # An unpaired last strand, as in mitochondrial porins, must follow other strands.
    last = [graph.add_state(f"B.last.{k}", emits=f"B.p.{k}") for k in (1, 2, 3, *range(7, MAX_STRAND_LENGTH + 1))]
    graph.add_path([*last, graph.add_state("o.barrel.last", final=True)])
    graph.add_path(["o.barrel.last", graph.add_state("o.barrel.last.far", emits="o.barrel.far", final=True)])
    graph.add_edge("o.barrel.last.far", "o.barrel.last.far")
    graph.add_edge("p.barrel.far", last[0], 0.02)
    graph.add_edge(f"p.barrel.after{TURN_LENGTH}", last[0], 0.01)


def _add_hairpin(graph: _GraphBuilder) -> None:
    """Add the two strands that a pore-forming toxin's subunit inserts from outside, as a separate component."""
    prefix = "barrel.hairpin."
    cleaved = _add_signal_peptide(graph, prefix)
    first, tail = graph.add_state(f"o.{prefix}first", emits="first"), graph.add_state(f"o.{prefix}tail")
    inward, outward = (_add_strand(graph, side, prefix) for side in "op")
    tip, far = graph.add_state(f"p.{prefix}tip"), graph.add_state(f"o.{prefix}far", emits=tail, final=True)
    graph.add_path([graph.builder.START, first, tail, inward[0]])
    graph.add_path([inward[-1], tip, outward[0]])
    graph.add_edge(cleaved, tail)
    graph.add_edge(outward[-1], far)
    for state, weight in (tail, 100.0), (tip, 3.0), (far, 1.0):
        graph.add_edge(state, state, weight)


def _add_strand(graph: _GraphBuilder, side: str, prefix: str = "") -> list[str]:
    """Add a strand that starts on `side`. A short strand skips middle states."""
    strand = [graph.add_state(f"B.{prefix}{side}.{k}", emits=f"B.{side}.{k}") for k in range(1, MAX_STRAND_LENGTH + 1)]
    graph.add_path(strand)
    middle = MIN_STRAND_LENGTH // 2
    for skipped in range(1, MAX_STRAND_LENGTH - MIN_STRAND_LENGTH + 1):
        graph.add_edge(strand[middle - 1], strand[middle + skipped])
    return strand
