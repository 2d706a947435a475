"""Fixed-lag decoding: forces decisions on old positions, and decodes again if that pruned the best continuation."""

from collections import deque

import numpy as np

from kbest._core import Decoder
from kbest._engine.list_viterbi.tree import Tree
from kbest._engine.trellis.graph import Graph, GraphArrays
from kbest._engine.trellis.trellis import Trellis
from kbest._support.arrays import Array
from kbest._support.checks import as_integer

_LOG_UNDERFLOW_GAP = 745  # A score this far below the best has probability 0 in float64, and is treated as -inf.


class LagBuffer:
    """Buffers the input of the positions that are not final yet."""

    def __init__(self, max_lag: int) -> None:
        self.max_lag = as_integer(max_lag, "max_lag", 0)
        self.has_pruned = False
        self._redecode_threshold: float = _LOG_UNDERFLOW_GAP
        self._chunks: deque[tuple[int, Trellis]] = deque()  # each with its first position
        self._offset = self._last_state = 0  # the number of final states, and the last one
        self._state_priorities: dict[Graph, Array] = {}

    def append_chunk(self, trellis: Trellis, first: int) -> None:
        self._chunks.append((first, trellis))

    def release_chunks(self, final_states: Array) -> None:
        if len(final_states):
            self._offset, self._last_state = self._offset + len(final_states), int(final_states[-1])
        while self._chunks and self._chunks[0][0] + self._chunks[0][1].length <= self._offset:
            self._chunks.popleft()

    def force_decision(self, decoder: Decoder, graph: Graph) -> None:
        """Fix the positions beyond `max_lag` to the best path that can end, if possible without a masked edge."""
        if graph not in self._state_priorities:
            self._state_priorities[graph] = np.add(
                graph.find_coaccessible_states(),
                _remove_underflowing_edges(graph).find_coaccessible_states(),
                dtype=np.uint8,
            )
        decoder.force_decision(decoder.length - self.max_lag, self._state_priorities[graph])
        self.has_pruned = True

    def needs_redecode(self, old_score: float, new_score: float, length: int, added_length: int) -> bool:
        """Return whether the best score fell so far over `added_length` positions that a pruned path may be better."""
        return (
            self.has_pruned
            and old_score - new_score > self._redecode_threshold + 2 * added_length * abs(old_score) / length
        )

    def raise_redecode_threshold(self, score_drop: float) -> None:
        """Set the threshold to at least twice a `score_drop` that re-decoding did not recover."""
        self._redecode_threshold = max(self._redecode_threshold, 2 * score_drop)

    def redecode(self, graph: Graph, k: int, old_decoder: Decoder) -> tuple[Tree, Decoder, float]:
        """Decode the buffered input from the last final state, recovering paths that pruned survivors had displaced.

        Returns the new tree, the new decoder, and the score of the final states, which that decoder's scores exclude.
        """
        best_states = old_decoder.finish(False, self._offset, True).get_states(0).astype(np.int32)
        tree, scorer = Tree(graph), Decoder(graph, 1, Tree(graph))
        decoder = Decoder.from_tree(tree, k)
        for new_decoder in scorer, decoder:
            new_decoder.start_from_state(self._last_state, self._offset - 1)
        tree.pop_final_states()
        for first, trellis in self._chunks:
            start = max(self._offset - first, 0)
            scorer.feed_states(
                trellis, start, best_states[first + start - self._offset : first + trellis.length - self._offset]
            )
            decoder.feed(trellis, start, trellis.length)
        return tree, decoder, old_decoder.best_score - scorer.best_score


def _remove_underflowing_edges(graph: Graph) -> Graph:
    """Return `graph` without the transitions and end scores that a large negative score masks."""
    sources, targets, weights, start, end, label, _ = graph.arrays
    keep_mask = slice(None) if weights is None else weights > weights.max(initial=-np.inf) - _LOG_UNDERFLOW_GAP
    end = np.where(end > end.max() - _LOG_UNDERFLOW_GAP, end, -np.inf)
    return Graph(GraphArrays(sources[keep_mask], targets[keep_mask], None, start, end, label))
