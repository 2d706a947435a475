"""The input of a `Paths`, and the sums over it that are computed on first use."""

from typing import Any

import numpy as np

from kbest._engine.forward_backward import forward
from kbest._engine.results import Result
from kbest._engine.trellis.borrowed_input import check_borrowed_input
from kbest._engine.trellis.trellis import Trellis
from kbest._support.arrays import Array
lazy from kbest._engine.serialization import deserialize_trellis


class CachedResult(Result):
    """The base of `Paths`."""

    # The cache's keys are part of the pickle format. "level" is the score offset, "log_total" is log Z without it,
    # "labellings" is the result of `_compute_labelling_probabilities`, "outputs" is `output_probabilities`, and "input"
    # is a serialized trellis.
    # The results of `decode_per_segment` share the path set, the input and log Z of one "source", in which their first
    # path has the rank "best_rank". The source caches its copy without the input as "dropped".

    __slots__ = ()

    def _read_relative_scores(self) -> Array:
        """Return the scores without the offset. They are read again, since the caller may have modified `scores`."""
        if self._ranks is None:
            return self._path_set.get_scores()
        return np.fromiter(map(self._path_set.get_score, self._ranks), float, len(self._ranks))

    def _select_cached(self, *keys: str) -> dict[str, Any]:
        return {key: self._cache[key] for key in keys if key in self._cache}

    def _get_set_ranks(self) -> range:
        return range(self._path_set.count) if self._ranks is None else self._ranks

    def _get_best_rank(self) -> int:
        return self._cache.get("best_rank", 0)

    def _get_trellis(self) -> Trellis:
        if "source" in self._cache:
            return self._cache["source"]._get_trellis()
        if self._trellis is not None:
            check_borrowed_input(self._trellis)
            return self._trellis
        if "input" in self._cache:
            if "trellis" not in self._cache:
                self._cache["trellis"] = deserialize_trellis(self._cache["input"])
            return self._cache["trellis"]
        if "log_total" in self._cache:
            raise ValueError(
                "this result has no input, because of drop_input() or a pickle of kbest 0.3 or earlier: "
                "read labelling, output and segment probabilities before dropping the input, or decode again"
            )
        raise ValueError("a stream does not retain its input, so its paths have no probabilities: use model.decode")

    def _get_score_offset(self) -> float:
        """Return the sum of the subtracted row maxima, which the path set's scores and log Z exclude."""
        if "source" in self._cache:
            return self._cache["source"]._get_score_offset()
        if "level" not in self._cache:
            self._cache["level"] = 0.0 if self._trellis is None else self._trellis.score_offset
        return self._cache["level"]

    def _compute_log_z(self) -> float:
        if "source" in self._cache:
            return self._cache["source"]._compute_log_z()
        if "log_total" not in self._cache:
            log_z, scores = forward.compute_log_z(self._get_trellis()), self._path_set.get_scores()
            # Rounding must not give distinct paths a total probability above 1.
            self._cache["log_total"] = log_z if self._repeats else max(log_z, float(np.logaddexp.reduce(scores[::-1])))
        return self._cache["log_total"]

    def _compute_labelling_probabilities(self) -> tuple[Array, Array]:
        """Return the probability of each distinct labelling, and each path's index into those."""
        if "labellings" not in self._cache:
            trellis, path_set, encoder = self._get_trellis(), self._require_states(), self._label_encoder
            key_to_index: dict[bytes, int] = {}
            log_sums: list[float] = []
            indices = []
            for rank in self._get_set_ranks():
                runs = path_set.get_segments(encoder, [rank])[:, 1:3]
                key = runs[np.diff(runs[:, 0], prepend=-1) != 0].tobytes()  # adjacent segments can share a label
                if key not in key_to_index:
                    key_to_index[key] = len(log_sums)
                    labels = encoder.state_labels[path_set.get_states(rank)]
                    log_sums.append(forward.compute_log_z(trellis.with_labelling(labels)))
                indices.append(key_to_index[key])
            log_z, log_mass = self._compute_log_z(), float(np.logaddexp.reduce(log_sums))
            self._cache["labellings"] = np.exp(np.subtract(log_sums, max(log_z, log_mass))), np.array(indices, int)
        return self._cache["labellings"]
