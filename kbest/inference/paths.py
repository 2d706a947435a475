"""The results of decoding and sampling."""

import copyreg
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np
lazy from numpy.typing import ArrayLike

from kbest._engine import pathset
from kbest._pickling.versioning import export_from
from kbest._support.arrays import Array
from kbest._support.checks import as_integer
from kbest._support.limits import require_memory
from kbest.definitions.labels import Label, LabelEncoder, Labelling
from kbest.inference.cached_result import CachedResult
lazy from kbest._engine.forward_backward.output_probabilities import compute_output_probabilities
lazy from kbest._engine.serialization import serialize_trellis
lazy from kbest.inference.segment_statistics import compute_probabilities, summarize_segments

Segment = tuple[Label, int, int]

_ROWS_BETWEEN_POLLS = 1 << 16  # Python checks for Ctrl-C only between calls


@export_from("kbest")
@dataclass(frozen=True, eq=False, init=False)
class BestPaths:
    """The best path of each input of a batch, as `Model.best_paths` returns it.

    Parameters
    ----------
    scores : ndarray, shape (inputs,)
        The log score of each path.
    states : ndarray, shape (total length,)
        The paths, concatenated. That of input i is `states[offsets[i] : offsets[i + 1]]`.
    offsets : ndarray, shape (inputs + 1,)
        The start of each path in `states`, and then the total length.
    """

    scores: Array
    states: Array
    offsets: Array

    def __new__(cls, scores: Array, states: Array, offsets: Array) -> BestPaths:
        # Released pickles pass the fields to __new__.
        paths = super().__new__(cls)
        vars(paths).update(scores=scores, states=states, offsets=offsets)
        return paths

    def __reduce__(self) -> tuple[Any, ...]:
        return BestPaths, (self.scores, self.states, self.offsets)


@export_from("kbest")
class Paths(CachedResult, Sequence["Path"]):
    """A sequence of `Path` through one input: best first, or samples in the order drawn. A slice is also a `Paths`.

    Models create it. Probabilities are computed on first access, from the input that the result retains. A copy or
    a pickle also retains the input; `drop_input` returns a smaller result that does not.

    Attributes
    ----------
    states : ndarray, shape (k, n)
        The state at each position of each path, in the smallest unsigned dtype.
    offset : int
        The position of the first state: 0, unless the paths come from a stream.

    Examples
    --------
    >>> paths = kbest.Chain(np.zeros((2, 2)), labels="ab").decode(np.log([[0.9, 0.1], [0.4, 0.6]]), 2)
    >>> paths.labellings, paths.probabilities.round(2).tolist()
    (['ab', 'aa'], [0.54, 0.36])
    """

    __slots__ = ()

    @property
    def label_names(self) -> tuple[Label, ...]:
        """The model's labels, in order of first appearance."""
        return self._label_encoder.label_names

    @property
    def scores(self) -> Array:
        """The log score of each path, as (k,) float64."""
        if "scores" not in self._cache:
            self._cache["scores"] = self._read_relative_scores() + self._get_score_offset()
        return self._cache["scores"]

    @property
    def labellings(self) -> list[Labelling]:
        """Each path's `labelling`."""
        size = len(self) * self._path_set.length * self._label_encoder.bytes_per_label
        require_memory(size, "read .segments or .differences of each path instead")
        return [path.labelling for path in self]

    @property
    def outputs(self) -> list[tuple[Label, ...]]:
        """Each path's `output`."""
        return [path.output for path in self]

    @property
    def probabilities(self) -> Array:
        """P(path | input) for each path, among all paths that satisfy the constraints."""
        return np.exp(self.log_probabilities)

    @property
    def log_probabilities(self) -> Array:
        """The natural logs of `probabilities`, which underflow on a long input."""
        return np.minimum(self._read_relative_scores() - self._compute_log_z(), 0)

    @property
    def mass(self) -> float:
        """The total probability of these paths, each counted once."""
        probabilities = self.probabilities
        if self._repeats:
            # With durations, a path's `trace` does not show where a state follows itself, but the engine's cells do.
            path_set = self._require_states()
            index_by_cells = {
                (path_set.get_states(rank).tobytes(), path_set.get_silent_cells(rank).tobytes()): index
                for index, rank in enumerate(self._get_set_ranks())
            }
            probabilities = probabilities[list(index_by_cells.values())]
        return min(math.fsum(probabilities), 1.0)

    @property
    def labelling_probabilities(self) -> Array:
        """For each path, the total probability of all paths with its labelling."""
        probabilities, indices = self._compute_labelling_probabilities()
        return probabilities[indices]

    @property
    def labelling_mass(self) -> float:
        """The total probability of these labellings, each counted once."""
        probabilities, indices = self._compute_labelling_probabilities()
        return min(math.fsum(probabilities[np.unique(indices)]), 1.0)

    @property
    def output_probabilities(self) -> Array:
        """For each path, the total probability of all paths with its output. Below about 1e-280 it loses precision."""
        if "outputs" not in self._cache:
            trellis, encoder = self._get_trellis(), self._label_encoder
            segments = self._require_states().get_segments(encoder, self._get_set_ranks())
            self._cache["outputs"] = compute_output_probabilities(trellis, segments, encoder)
        return self._cache["outputs"].copy()

    def segment_table(self, label: Label = None, differences: bool = False, ranks: range | None = None) -> Array:
        """Return the segments of many paths as one array.

        Parameters
        ----------
        label : str or int, optional
            Keep only the segments with this label.
        differences : bool, default False
            For paths after the first, keep only the intervals where they differ from the first.
        ranks : range, optional
            The paths to include. By default, all.

        Returns
        -------
        ndarray of int64, shape (segments, 4)
            Rows of (rank, index in `label_names`, start, stop).

        Raises
        ------
        ValueError
            If `label` is unknown, or a rank is negative.
        """
        if ranks is not None and not isinstance(ranks, range):
            raise TypeError(f"ranks must be a range, not {ranks!r:.60}")
        if ranks and min(ranks[0], ranks[-1]) < 0:
            raise ValueError(f"ranks must not be negative, but is {ranks}")
        selected = set_ranks = self._get_set_ranks()
        if ranks is not None:
            direction = 1 if ranks.step > 0 else -1
            ascending = ranks[::direction] or range(0)  # as a slice, an empty range's negative bound would wrap around
            selected = set_ranks[ascending.start : ascending.stop : ascending.step][::direction]
        label_index = -1 if label is None else self._label_encoder.get_label_index(label)
        table = self._require_states().get_segments(
            self._label_encoder, selected, only=label_index, differences=differences, best_rank=self._get_best_rank()
        )
        if self._ranks is not None:
            table[:, 0] = (table[:, 0] - set_ranks.start) // set_ranks.step
        if self.offset:
            table[:, 2:] += self.offset
        return table

    def segment_probabilities(self, rows: ArrayLike) -> Array:
        """Compute the posterior probabilities of segments, in one forward-backward pass.

        Parameters
        ----------
        rows : array_like of int, shape (r, 3)
            Rows of (index in `label_names`, start, stop), such as `segment_table()[:, 1:]`.

        Returns
        -------
        ndarray, shape (r,)
            The probability of a segment with exactly that label and those boundaries, over all paths that satisfy
            the constraints.

        Raises
        ------
        ValueError
            If a row is out of range, or the result has no input.
        """
        return compute_probabilities(self._get_trellis(), self._label_encoder, rows)

    def summarize_segments(self, rows: ArrayLike, level: float = 0.9) -> dict[str, Array]:
        """Compute the columns of `Path.summarize_segments` for any segments, such as those of many paths.

        Parameters
        ----------
        rows : array_like of int, shape (r, 3)
            As for `segment_probabilities`. If no path has a row's label within it, its intervals are its boundaries.
        level : float, default 0.9
            The probability that each interval covers, above 0 and below 1.

        Returns
        -------
        dict of ndarray, each of shape (r,)

        Raises
        ------
        ValueError
            If a row or `level` is out of range, or the result has no input.
        """
        return summarize_segments(self._get_trellis(), self._label_encoder, rows, level)

    def drop_input(self) -> Paths:
        """Return the same paths without the input, to keep or pickle in less memory.

        Returns
        -------
        Paths
            It has the paths, their scores and their probabilities, for which this may run a forward pass. It cannot
            compute segment probabilities, nor labelling or output probabilities that have not been read yet.
        """
        self._get_score_offset()
        source = self._cache.get("source", self)
        if source._trellis is not None or "input" in source._cache:
            self._compute_log_z()
        cache = self._select_cached("level", "log_total", "labellings", "outputs", "best_rank")
        if source is not self:
            cache["source"] = source._cache["dropped"] = source._cache.get("dropped") or source.drop_input()
        return Paths(self._path_set, self._label_encoder, None, self.offset, self._repeats, self._ranks, cache)

    def __len__(self) -> int:
        return self._path_set.count if self._ranks is None else len(self._ranks)

    @overload
    def __getitem__(self, index: int) -> Path: ...
    @overload
    def __getitem__(self, index: slice) -> Paths: ...
    def __getitem__(self, index: int | slice) -> Path | Paths:
        if not isinstance(index, slice):
            try:
                return Path(self, self._get_set_ranks()[index])
            except IndexError:
                raise IndexError(f"path index {index} is out of range for {len(self)} paths") from None
            except TypeError:
                raise TypeError(f"a path index must be an integer or a slice, not {index!r:.60}") from None
        cache = self._select_cached("log_total", "level", "input", "trellis", "source", "best_rank")
        if "labellings" in self._cache:
            cache["labellings"] = self._cache["labellings"][0], self._cache["labellings"][1][index]
        if "outputs" in self._cache:
            cache["outputs"] = self._cache["outputs"][index]
        ranks = self._get_set_ranks()[index]
        return Paths(self._path_set, self._label_encoder, self._trellis, self.offset, self._repeats, ranks, cache)

    def __iter__(self) -> Iterator[Path]:
        return (Path(self, rank) for rank in self._get_set_ranks())

    def __repr__(self) -> str:
        scores = np.array2string(self.scores, threshold=6)
        return f"<Paths: {len(self):,} of length {self._path_set.length:,}, scoring {scores}>"

    def __copy__(self) -> Paths:
        """Share the path set and the trellis, which are immutable, but not the arrays that callers can modify."""
        cache = {key: value for key, value in self._cache.copy().items() if key != "scores"}
        return Paths(self._path_set, self._label_encoder, self._trellis, self.offset, self._repeats, self._ranks, cache)

    def __deepcopy__(self, memo: dict[int, object]) -> Paths:
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        self._get_score_offset()
        cache = {key: value for key, value in self._cache.copy().items() if key not in ("trellis", "dropped")}
        if self._trellis is not None:
            cache["input"] = serialize_trellis(self._get_trellis())
        shared = (None, None) if "source" in cache else (self._path_set.__reduce__()[1], vars(self._label_encoder))
        state = *shared, self.offset, self._repeats, self._ranks, cache
        return copyreg.__newobj__, (Paths,), state  # type: ignore[attr-defined]

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        set_fields, encoder_attributes, *fields = state
        if set_fields is None:
            source = fields[-1]["source"]
            path_set, encoder = source._path_set, source._label_encoder
        else:
            path_set, encoder = pathset.restore(*set_fields), LabelEncoder.from_attributes(encoder_attributes)
        CachedResult.__init__(self, path_set, encoder, None, *fields)

    def _split_results(self, offsets: list[int]) -> list[Paths]:
        """Return the results between consecutive `offsets`, each of which begins with the best path."""
        return [
            Paths(
                self._path_set, self._label_encoder, None, 0, False, range(start, min(stop, len(self))),
                {"source": self, "best_rank": start},
            )
            for start, stop in itertools.pairwise(offsets)
        ]  # fmt: skip


@export_from("kbest")
class Path:
    """One path of a `Paths`, created by indexing it. Positions are 0-based, and intervals half-open.

    Parameters
    ----------
    paths : Paths
        The result that contains the path.
    rank : int
        The path's rank in the unsliced result.
    """

    __slots__ = ("_paths", "_rank")

    def __init__(self, paths: Paths, rank: int) -> None:
        self._paths = paths
        self._rank = rank

    @property
    def score(self) -> float:
        """The log of P(path, input) for an HMM, and otherwise the sum of the path's log scores."""
        return self._paths._path_set.get_score(self._rank) + self._paths._get_score_offset()

    @property
    def probability(self) -> float:
        """P(path | input), among all paths that satisfy the constraints."""
        return math.exp(min(self._paths._path_set.get_score(self._rank) - self._paths._compute_log_z(), 0))

    @property
    def states(self) -> Array:
        """The emitting state at each position, as int32."""
        paths = self._paths
        return paths._label_encoder.to_public_states(paths._require_states().get_states(self._rank), np.int32)

    @property
    def trace(self) -> Array:
        """Every state visited, including silent states."""
        positions, silent_indices = self._paths._require_states().get_silent_cells(self._rank).T
        if not len(positions):
            return self.states
        return self._paths._label_encoder.insert_silent_states(self.states, positions, silent_indices)

    @property
    def labelling(self) -> Labelling:
        """The label at each position: a string if every label is one character, and otherwise a tuple."""
        return self._paths._label_encoder.decode_states(self._paths._require_states().get_states(self._rank))

    @property
    def output(self) -> tuple[Label, ...]:
        """The labels of its segments in order, without the model's `blank_label`."""
        return self._paths._label_encoder.decode_output(self._get_segment_rows()[:, 0])

    @property
    def segments(self) -> list[Segment]:
        """(label, start, stop) for each run of one label. A state in `segment_starts` also begins a segment."""
        return self.segments_between(0, self._paths.offset + self._paths._path_set.length)

    @property
    def segment_probabilities(self) -> Array:
        """For each of `segments`, the posterior probability of a segment with exactly that label and those boundaries.

        Each access runs a forward-backward pass. `Paths.segment_probabilities` handles many paths in one pass.
        """
        return self._paths.segment_probabilities(self._get_segment_rows())

    def summarize_segments(self, level: float = 0.9) -> dict[str, Array]:
        """Compute how probable each of `segments` is, and a credible interval for each boundary, over all paths.

        Parameters
        ----------
        level : float, default 0.9
            The probability that each interval covers, above 0 and below 1.

        Returns
        -------
        dict of ndarray
            Equally long columns, ready for `pandas.DataFrame`. "label", "start", "stop" and "probability" are as in
            `segments` and `segment_probabilities`. "overlap_probability" is that of the label at one or more of the
            segment's positions. "start_low", "start_high", "stop_low" and "stop_high" are the (1 - level) / 2 and
            (1 + level) / 2 quantiles of the boundaries of the segment that covers the anchor, given that the anchor
            has the label. The anchor is the first position in the segment with the label's highest posterior.

        Raises
        ------
        ValueError
            If `level` is out of range, or the result has no input.

        Examples
        --------
        >>> chain = kbest.Chain([[0, -2], [-2, 0]], labels="ab")
        >>> summary = chain.decode([[5, 0], [0.1, 0], [0, 5]])[0].summarize_segments()
        >>> [summary[key].tolist() for key in ("label", "stop", "stop_low", "stop_high")]
        [['a', 'b'], [2, 3], [1, 3], [2, 3]]
        """
        return self._paths.summarize_segments(self._get_segment_rows(), level)

    def segments_between(self, start: int, stop: int) -> list[Segment]:
        """Return the segments, clipped to an interval.

        Parameters
        ----------
        start, stop : int
            The half-open interval of positions. It may extend beyond the input.

        Returns
        -------
        list of (label, start, stop)

        Raises
        ------
        TypeError
            If `start` or `stop` is not an integer.
        """
        encoder, offset, rank = self._paths._label_encoder, self._paths.offset, self._rank
        start = max(as_integer(start, "start") - offset, 0)
        stop = min(as_integer(stop, "stop") - offset, self._paths._path_set.length)
        table = self._paths._require_states().get_segments(encoder, [rank], start=start, stop=stop)
        if offset:
            table[:, 2:] += offset
        segments: list[Segment] = []
        for first in range(0, len(table), _ROWS_BETWEEN_POLLS):
            labels, starts, stops = table[first : first + _ROWS_BETWEEN_POLLS, 1:].T.tolist()
            segments += zip(map(encoder.label_names.__getitem__, labels), starts, stops, strict=True)
        return segments

    @property
    def differences(self) -> list[tuple[int, int]]:
        """The (start, stop) intervals where its states differ from those of the first path."""
        intervals = self._paths._require_states().get_differences(self._rank)
        offset = self._paths.offset
        return [(start + offset, stop + offset) for start, stop in intervals] if offset else intervals

    def _get_segment_rows(self) -> Array:
        """Return rows of (label index, start, stop), without a stream's offset."""
        return self._paths._require_states().get_segments(self._paths._label_encoder, [self._rank])[:, 1:]

    def __eq__(self, other: object) -> bool:
        """Two paths are equal if they have the same rank in the same result."""
        return isinstance(other, Path) and self._paths._path_set is other._paths._path_set and self._rank == other._rank

    def __hash__(self) -> int:
        return hash((id(self._paths._path_set), self._rank))

    def __repr__(self) -> str:
        return f"<Path {self._rank - self._paths._get_best_rank()}: score {self.score:.6g}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Path, (self._paths, self._rank)
