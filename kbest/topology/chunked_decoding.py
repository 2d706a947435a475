"""Decodes a protein with very many helices or strands in chunks.

Decoding under a count constraint takes O(length * count) time. Anchoring the path to a probable loop state every few
hundred residues makes the chunks independent, and the count is then distributed among them.
"""

import functools
import itertools

import numpy as np

from kbest.inference.constraints import Mask
from kbest.inference.segment_counts import SegmentCount
from kbest.models.chain import Chain
from kbest.topology.chains import Component, select_states_by_label
from kbest.topology.labels import SIDES

CHUNK_SIZE = 300  # the mean number of residues between two anchors


class ChunkedDecoder:
    """Decodes the paths of one protein that start with `first_label`."""

    def __init__(self, component: Component, scores: np.ndarray, mask: Mask | None, first_label: str) -> None:
        chain, n = component.chain, len(scores)
        allowed = np.ones((n, chain.n_states), bool) if mask is None else np.array(mask)
        allowed[0] &= [label == first_label for label in chain.labels]
        anchors = _select_anchors(chain, scores, allowed)
        self._crossing_label = component.crossing_label
        self._chunks = []
        for start, last in itertools.pairwise([0, *anchors, n - 1]):
            chunk_chain = component.open_ended_chains.get((start > 0, last < n - 1), chain)
            x = chunk_chain.prepare(scores[start : last + 1], constraints=allowed[start : last + 1])
            self._chunks.append((chunk_chain, x, chunk_chain.segment_counts(x, component.crossing_label)))
        self._get_chunk_labelling = functools.cache(self._annotate_chunk)

    def decode_labelling(self, count: int) -> str | None:
        """Return a labelling with `count` crossings, distributed most probably, or None if the anchors forbid it."""
        best, choices = np.zeros(1), []
        for _, _, probabilities in self._chunks:
            table = np.full((len(probabilities), len(best) + len(probabilities) - 1), -np.inf)
            for chunk_count in np.flatnonzero(probabilities).tolist():
                table[chunk_count, chunk_count : chunk_count + len(best)] = best + np.log(probabilities[chunk_count])
            best = table.max(axis=0)
            choices.append(table.argmax(axis=0))
        if count >= len(best) or best[count] == -np.inf:
            return None
        labellings = []
        for index in reversed(range(len(self._chunks))):
            chunk_count = int(choices[index][count])
            labellings.append(
                self._get_chunk_labelling(index, chunk_count)[index > 0 :]
            )  # Adjacent chunks overlap at the anchor.
            count -= chunk_count
        return "".join(reversed(labellings))

    def _annotate_chunk(self, index: int, count: int) -> str:
        chain, x, _ = self._chunks[index]
        return str(chain.annotate(x, count=SegmentCount(self._crossing_label, count)))


def _select_anchors(chain: Chain, scores: np.ndarray, allowed: np.ndarray) -> list[int]:
    """Return the most probable loop position in each chunk, and restrict `allowed` to its state there, in place."""
    x = chain.prepare(scores, constraints=allowed)
    # The unconstrained Viterbi path may miss helices, because their probability is distributed over many paths.
    states = chain.decode(x, constraints=chain.labelling_mask(chain.annotate(x)))[0].states
    is_loop = select_states_by_label(chain, SIDES)
    loop_posteriors = chain.posteriors(x)[np.arange(len(states)), states] * is_loop[states]
    starts = range(CHUNK_SIZE // 2, len(states) - CHUNK_SIZE, CHUNK_SIZE)
    anchors = [start + int(loop_posteriors[start : start + CHUNK_SIZE].argmax()) for start in starts]
    anchors = [anchor for anchor in anchors if loop_posteriors[anchor]]
    allowed[anchors] = np.arange(chain.n_states) == states[anchors, None]
    return anchors
