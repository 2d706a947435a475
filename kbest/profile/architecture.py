"""The states and transitions of a profile as an ordinary HMM, for global and for local alignment.

Node k has the states Mk, Ik (after Mk) and the silent Dk. Node 0 has only I0, and its match state is the begin state.
No transition connects an insert and a delete state, and a local path enters and exits at a match state. So the matched
residues determine the path, and distinct paths are distinct alignments.

States are numbered by type, match states first, so that the engine's kernels access contiguous memory.
"""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from kbest._support.arrays import Floats
from kbest._support.checks import check_choice
from kbest.definitions.alphabet import Alphabet
from kbest.definitions.transitions import SparseTransitions
from kbest.models.hmm import HMM
from kbest.profile.options import MODES

MATCH, INSERT, DELETE = range(3)
DOMAIN_LABELS = {"M": "domain", "I": "domain", "N": "flank", "C": "flank"}
_STATE_TYPE_LABELS = {state_type: state_type for state_type in DOMAIN_LABELS}

# The flank loop probability of the single-domain model. Its null model has the same two flanks, so their cost cancels.
FLANK_LOOP = 0.9999

Edges = tuple[ArrayLike, ArrayLike, ArrayLike]  # sources, targets and probabilities, which broadcast


class StateMap:
    """The indices of the states and transitions of a profile with `length` match columns in its HMM."""

    def __init__(self, length: int, mode: str) -> None:
        check_choice("mode", mode, MODES)
        self.local = mode == "local"
        inserts = range(1, length) if self.local else range(length + 1)
        deletes = range(2, length) if self.local else range(1, length + 1)
        self.names: list[str] = []
        self.state = np.full((length + 2, 3), -1)  # by node and state type; -1 where there is none
        self._add_states(MATCH, range(1, length + 1))
        self._add_states(INSERT, inserts)
        self.names += ["N", "C"] if self.local else []
        self.n_emitting = len(self.names)
        self._add_states(DELETE, deletes)
        self.names += ["B", "E"] if self.local else []

        # These are shaped like `Profile.transitions`: (node, source, target).
        successors = np.stack([self.state[1:, MATCH], self.state[:-1, INSERT], self.state[1:, DELETE]], axis=1)
        self.source, self.target = np.broadcast_arrays(self.state[:-1, :, None], successors[:, None, :])
        self.is_inner = (self.source >= 0) & (self.target >= 0)

    def _add_states(self, state_type: int, nodes: range) -> None:
        self.state[nodes.start : nodes.stop, state_type] = len(self.names) + np.arange(len(nodes))
        self.names += [f"{'MID'[state_type]}{node}" for node in nodes]

    def get_inner_edges(self, transitions: Floats) -> Edges:
        """Return the edges between the nodes' states, from (node, source, target) probabilities."""
        return self.source[self.is_inner], self.target[self.is_inner], transitions[self.is_inner]

    def arrange_by_node(self, hmm: HMM, start: Floats, edges: Floats, end: Floats) -> Floats:
        """Return probabilities or counts of the edges of `hmm` as a (node, source, target) array."""
        sources, targets = hmm.edges
        slot_table = np.full((len(self.names), 3), -1)  # by source state and target state type
        slot_table[self.source[self.is_inner], np.nonzero(self.is_inner)[2]] = np.flatnonzero(self.is_inner)
        values = np.zeros(self.source.shape)
        for state_type in (MATCH, INSERT, DELETE):
            slots = slot_table[sources, state_type]
            is_present = (slots >= 0) & (self.target.ravel()[slots] == targets)
            values.ravel()[slots[is_present]] = edges[is_present]
        if not self.local:
            values[0, MATCH] = start[self.target[0, MATCH]]
            values[-1, :, MATCH] = end[self.source[-1, :, MATCH]]
        return values


def build_profile_hmm(match: Floats, transitions: Floats, background: Floats, alphabet: Alphabet, mode: str) -> HMM:
    """Return the HMM for `mode`, which has O(length) transitions."""
    states = StateMap(len(match), mode)
    if states.local:
        return LocalCore(match, transitions, background, alphabet).build_hmm(
            1 - FLANK_LOOP, multihit_probability=0, labels=_STATE_TYPE_LABELS
        )
    start, end = np.zeros((2, len(states.names)))
    start[states.target[0, MATCH]] = transitions[0, MATCH]
    end[states.source[-1, :, MATCH]] = transitions[-1, :, MATCH]
    return _assemble_hmm(
        states, match, background, alphabet, [states.get_inner_edges(transitions)], start, end, _STATE_TYPE_LABELS
    )


class LocalCore:
    """The part that all local HMMs of a profile have in common: everything except the flank transitions."""

    def __init__(self, match: Floats, transitions: Floats, background: Floats, alphabet: Alphabet) -> None:
        self._states = states = StateMap(len(match), "local")
        self._emissions = match, background, alphabet
        entries, inner, exits = _compute_local_probabilities(transitions)
        begin_state, end_state, matches = len(states.names) - 2, len(states.names) - 1, np.arange(len(match))
        self._edges: list[Edges] = [
            states.get_inner_edges(inner),
            (begin_state, matches, entries),
            (matches, end_state, exits),
        ]

    def build_hmm(
        self, exit_probability: float, multihit_probability: float, labels: Mapping[str, str] = DOMAIN_LABELS
    ) -> HMM:
        """Return the HMM whose flanks end with `exit_probability` per residue.

        Another domain follows with `multihit_probability`, and C is then also the linker. C emits at least once,
        so each run of M and I states is one domain. `labels` maps each state type to its label.
        """
        flanks, start, end = self._build_flanks(exit_probability, multihit_probability)
        return _assemble_hmm(self._states, *self._emissions, [*self._edges, flanks], start, end, labels)

    def replace_flanks(self, hmm: HMM, exit_probability: float, multihit_probability: float) -> HMM:
        """Return a result of `build_hmm` with new flank probabilities. It reuses the transition layout of `hmm`."""
        (sources, targets, probabilities), start, end = self._build_flanks(exit_probability, multihit_probability)
        transitions = hmm.edge_probabilities.copy()
        for source, target, probability in np.broadcast(sources, targets, probabilities):
            transitions[(hmm.edges[0] == source) & (hmm.edges[1] == target)] = probability
        return hmm.replace_parameters(start, transitions, end, hmm.emissions)

    def _build_flanks(self, exit_probability: float, multihit_probability: float) -> tuple[Edges, Floats, Floats]:
        """Return the edges of the flank states, and the start and end probabilities."""
        n_emitting, n_states = self._states.n_emitting, len(self._states.names)
        left, right, begin_state, end_state = n_emitting - 2, n_emitting - 1, n_states - 2, n_states - 1
        stop = exit_probability * (1 - multihit_probability)
        start, end = np.zeros((2, n_states))
        start[[left, begin_state]] = 1 - exit_probability, exit_probability
        end[[end_state, right]] = stop
        sources, targets = [left, right, end_state, left, right], [left, right, right, begin_state, begin_state]
        return (
            (
                sources,
                targets,
                [
                    1 - exit_probability,
                    1 - exit_probability,
                    1 - stop,
                    exit_probability,
                    exit_probability * multihit_probability,
                ],
            ),
            start,
            end,
        )


def _assemble_hmm(
    states: StateMap,
    match: Floats,
    background: Floats,
    alphabet: Alphabet,
    edges: list[Edges],
    start: Floats,
    end: Floats,
    labels: Mapping[str, str],
) -> HMM:
    groups = [np.broadcast_arrays(*group) for group in edges]
    sources, targets, probabilities = (np.concatenate(arrays) for arrays in zip(*groups, strict=True))
    is_nonzero = probabilities > 0

    silent = np.arange(len(states.names)) >= states.n_emitting
    emissions = np.where(silent[:, None], 0.0, background)
    emissions[: len(match)] = match
    return HMM(
        SparseTransitions(sources[is_nonzero], targets[is_nonzero], probabilities[is_nonzero]),
        emissions,
        start,
        alphabet=alphabet,
        end=end,
        silent=silent,
        labels=[None if is_silent else labels[name[0]] for name, is_silent in zip(states.names, silent, strict=True)],
        states=states.names,
    )


def build_flank_hmm(background: Floats, alphabet: Alphabet) -> HMM:
    """Return the null model of local alignments: the two flanks without a domain."""
    loop_probability, exit_probability = FLANK_LOOP, 1 - FLANK_LOOP
    start = np.array([loop_probability, exit_probability * loop_probability])
    return HMM(
        [[loop_probability, exit_probability * loop_probability], [0, loop_probability]],
        [background, background],
        start / start.sum(),
        alphabet=alphabet,
        end=[exit_probability * exit_probability, exit_probability],
        states=["N", "C"],
    )


def _compute_local_probabilities(transitions: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the entry, inner and exit probabilities of the local model.

    As in HMMER, the weight of an interval of the profile is the product of its transitions and the occupancy of its
    first match state. Weight pushing normalizes these weights: each transition is scaled by the suffix weight of
    its target, divided by that of its source.
    """
    length = len(transitions) - 1
    match_to_delete = transitions[:, MATCH, DELETE].tolist()
    delete_to_delete = transitions[:, DELETE, DELETE].tolist()
    delete_occupancy = [0.0]
    for node in range(length):
        delete_occupancy.append(
            (1 - delete_occupancy[-1]) * match_to_delete[node] + delete_occupancy[-1] * delete_to_delete[node]
        )

    suffix_weights = np.zeros((length + 2, 3))
    match_weight = delete_weight = 0.0
    for node in range(length, 0, -1):
        suffix_weights[node, INSERT] = match_weight
        match_weight, delete_weight = (
            1 + (1 - match_to_delete[node]) * match_weight + match_to_delete[node] * delete_weight,
            (1 - delete_to_delete[node]) * match_weight + delete_to_delete[node] * delete_weight,
        )
        suffix_weights[node, MATCH], suffix_weights[node, DELETE] = match_weight, delete_weight

    target_weights = np.stack(
        [suffix_weights[1:, MATCH], suffix_weights[:-1, INSERT], suffix_weights[1:, DELETE]], axis=1
    )
    source_weights = np.where(suffix_weights[:-1] > 0, suffix_weights[:-1], 1)
    inner = transitions * target_weights[:, None, :] / source_weights[:, :, None]
    entries = (1 - np.array(delete_occupancy[1:])) * suffix_weights[1:-1, MATCH]
    return entries / entries.sum(), inner, 1 / suffix_weights[1:-1, MATCH]
