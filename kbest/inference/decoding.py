"""Validates the options of `decode` and `sample_paths`, and dispatches trellises to the selected kernel."""

import math
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, NoReturn, get_args

import numpy as np

from kbest._engine.enumeration import batches, lazy
from kbest._engine.forward_backward.path_count import compute_max_output_count, compute_min_output_count, count_paths
from kbest._engine.kernels.band import has_bandable_input, is_bandable, search_in_band
from kbest._engine.pathset import PathSet
from kbest._engine.results import PathsFactory
from kbest._engine.trellis.borrowed_input import check_borrowed_input
from kbest._engine.trellis.input_chunk import InputChunk
from kbest._engine.trellis.trellis import Trellis
from kbest._support.checks import as_integer, as_number, check_choice
from kbest._support.limits import MAX_LENGTH, MAX_PATHS, MAX_PATHS_WITHIN, require_memory
from kbest.definitions.labels import LabelEncoder
from kbest.inference.paths import Path, Paths
lazy from kbest._core import decode as decode_list_viterbi
lazy from kbest._engine.enumeration import local, per_segment
lazy from kbest._engine.enumeration.beam import decode_in_beam
lazy from kbest._engine.enumeration.distinct import decode as decode_distinct
lazy from kbest._engine.forward_backward import sampling

DecodeMethod = Literal["lazy", "tree", "matrix", "no_backtrack"]
Distinct = Literal["path", "labelling", "output"]
# A `type` statement is evaluated lazily, so numpy.random is not imported at start-up.
type Seed = int | np.integer | Sequence[int] | np.random.SeedSequence | np.random.BitGenerator | np.random.Generator

METHODS: tuple[str, ...] = get_args(DecodeMethod)
_DISTINCT_CHOICES: tuple[str, ...] = get_args(Distinct)

_BYTES_PER_PATH, _BYTES_PER_SAMPLE, _MIN_BYTES_PER_LABELLING = 100, 150, 200
_MAX_UNCOUNTED_K = 1_000_000  # for a larger k, first count the paths that exist
_MAX_UNCOUNTED_EXPENSIVE_K = 1000  # the same for samples and list Viterbi, where a path costs far more
_INITIAL_K, _INITIAL_LIST_VITERBI_K = 4096, 16  # where the number of results is unknown
_MIN_BEAM_STATES = 48  # below this, full SIMD columns are as fast as a beam
# The budget of `_bound_labelling_count`: samples, their total positions, positions compared, and state sets.
_BOUND_SAMPLES, _BOUND_CELLS, _BOUND_POSITIONS, _BOUND_STATE_SETS = 4000, 4_000_000, 500, 64


class DecodeOptions:
    """The validated options of `decode`."""

    def __init__(
        self,
        factory: PathsFactory[Paths],
        k: int | None,
        method: str,
        distinct: str,
        within: float | None,
        extra: bool,
        local: bool | range,
    ) -> None:
        check_choice("method", method, METHODS)
        check_choice("distinct", distinct, _DISTINCT_CHOICES)
        if distinct != "path" and method != "lazy":
            raise ValueError(f'distinct="{distinct}" needs method="lazy", not {method!r}')
        self.local_range = _as_local_range(local)
        if self.local_range is not None and method != "lazy":
            raise ValueError(f'local needs method="lazy", not {method!r}')
        if extra and method == "lazy":
            raise ValueError('extra=True needs method="tree", "matrix" or "no_backtrack", not "lazy"')
        if within is not None and not as_number(within, "within") >= 0:
            raise ValueError(f"within must be at least 0 nats, not {within}")
        self.factory, self.method, self.distinct, self.extra = factory, method, distinct, extra
        self.within = math.inf if within is None else float(within)
        self.is_unbounded = k is None and within is not None
        self.k = 1 if k is None else as_integer(k, "k", 1)

    def decode_batch(self, chunk: InputChunk) -> list[Paths | None]:
        is_default = self.method == "lazy" and self.distinct == "path" and self.local_range is None
        if is_default and self.k <= _MAX_UNCOUNTED_K and not self.is_unbounded and not has_bandable_input(chunk):
            return self.factory.create_batch_paths(batches.decode_chunk(chunk, self.k, self.within), chunk)
        results: list[Paths | None] = [None] * chunk.count
        for index, trellis in chunk.get_trellises():
            try:
                results[index] = self.decode_single(trellis)
            except ValueError as error:
                chunk.errors[index] = error.with_traceback(None)
        return results

    def decode_single(self, trellis: Trellis) -> Paths:
        is_large_local = self.local_range is not None and self.k > _MAX_UNCOUNTED_K
        if self.within == math.inf and not self.is_unbounded and not is_large_local:
            if self.k > _MAX_UNCOUNTED_K and self.distinct == "labelling":
                _check_path_memory(_bound_labelling_count(trellis, self.k), _MIN_BYTES_PER_LABELLING)
            elif self.distinct == "output":
                check_output_memory(trellis, self.factory.encoder, self.k)
            return self.factory.create_paths(self._find_paths(trellis, self.k), trellis, False)
        # The number of results is unknown, so increase k until fewer than k are found.
        max_k = MAX_PATHS_WITHIN + 1 if self.is_unbounded else self.k
        k = min(max_k, _INITIAL_K if self.method == "lazy" or not self.is_unbounded else _INITIAL_LIST_VITERBI_K)
        while (path_set := self._find_paths(trellis, k)).count >= k < max_k:
            k = min(8 * k, max_k)
        if self.is_unbounded and path_set.count >= max_k:
            raise ValueError(
                f"more than {MAX_PATHS_WITHIN:,} paths are within {self.within:g} nats of the best: "
                "pass k or a smaller within, or use iter_paths"
            )
        return self.factory.create_paths(path_set, trellis, False)

    def decode_per_segment(self, trellis: Trellis) -> list[Paths]:
        k, encoder = self._clip_to_output_count(min(self.k, MAX_PATHS), trellis), self.factory.encoder
        results = search_in_band(
            trellis, k, self.within, lambda band: per_segment.decode(band, k, self.within, self.distinct, encoder)
        )
        return self.factory.create_paths(results.paths, trellis, True)._split_results(results.offsets.tolist())

    def _find_paths(self, trellis: Trellis, k: int) -> PathSet:
        if k > (_MAX_UNCOUNTED_K if self.method == "lazy" else _MAX_UNCOUNTED_EXPENSIVE_K):
            k = _clip_to_path_count(k, trellis)
        if k > 1 and self.distinct == "path":
            _check_path_memory(k, _BYTES_PER_PATH)
        if self.method != "lazy":
            return decode_list_viterbi(trellis, k, self.method, self.extra, self.within)
        k, local_range = self._clip_to_output_count(k, trellis), self.local_range
        if local_range is not None:
            local_range = range(max(local_range.start, 0), min(local_range.stop, trellis.length))
            if not local_range:
                k, local_range = 1, None
        return search_in_band(trellis, k, self.within, lambda band: self._enumerate_paths(band, k, local_range))

    def _clip_to_output_count(self, k: int, trellis: Trellis) -> int:
        """A band widens until it has k results, so k must not exceed the few outputs that a transcript allows."""
        if k > 1 and self.distinct == "output" and is_bandable(trellis):
            return compute_max_output_count(trellis.graph, self.factory.encoder, k)
        return k

    def _enumerate_paths(self, trellis: Trellis, k: int, local_range: range | None) -> PathSet:
        if self.distinct != "path":
            encoder = self.factory.encoder if self.distinct == "output" else None
            return decode_distinct(trellis, k, self.within, local_range, encoder)
        if local_range is not None:
            return local.decode(trellis, k, self.within, local_range)
        if k == 1 and trellis.graph.n_states >= _MIN_BEAM_STATES and (paths := decode_in_beam(trellis)) is not None:
            return paths
        return lazy.decode(trellis, k, self.within)


class PathIterator(Iterator[Path]):
    """Decodes again with a larger k when exhausted. The result for a smaller k is a prefix of that for a larger one."""

    def __init__(self, options: DecodeOptions, trellis: Trellis) -> None:
        self._options, self._trellis = options, trellis
        self._paths = options.decode_single(trellis)
        self._decoded_k, self._next_rank = options.k, 0
        self._lock = threading.Lock()

    def __reduce__(self) -> NoReturn:
        raise TypeError("an iterator of paths cannot be copied or pickled: pickle the paths that it yields")

    def __next__(self) -> Path:
        with self._lock:
            if self._next_rank == self._decoded_k:
                check_borrowed_input(self._trellis)
                self._options.k = 4 * self._decoded_k
                self._paths, self._decoded_k = self._options.decode_single(self._trellis), self._options.k
            if self._next_rank == len(self._paths):
                raise StopIteration
            self._next_rank += 1
            return Path(self._paths, self._next_rank - 1)


def draw_paths(factory: PathsFactory[Paths], trellis: Trellis, k: int, replace: bool, seed: Seed | None) -> Paths:
    """Draw k paths from P(path | input)."""
    k = as_integer(k, "k", 1)
    if not replace and k > _MAX_UNCOUNTED_EXPENSIVE_K:
        k = _clip_to_path_count(k, trellis)
    check_sample_memory(k, trellis.length)
    path_set = sampling.sample_paths(trellis, k, replace, np.random.default_rng(seed).bit_generator)
    return factory.create_paths(path_set, trellis, replace)


def check_sample_memory(k: int, length: int) -> None:
    _check_path_memory(k, _BYTES_PER_SAMPLE + 2 * length)


def check_output_memory(trellis: Trellis, encoder: LabelEncoder, k: int) -> None:
    if k > _MAX_UNCOUNTED_K:
        _check_path_memory(compute_min_output_count(trellis, encoder, min(k, MAX_PATHS + 1)), _MIN_BYTES_PER_LABELLING)


def _check_path_memory(k: int, bytes_per_path: float) -> None:
    require_memory(min(k, MAX_PATHS) * bytes_per_path, "request fewer paths, or use iter_paths")
    if k > MAX_PATHS:
        raise ValueError(f"one call returns at most {MAX_PATHS:,} paths: pass a smaller k, or use iter_paths")


def _clip_to_path_count(k: int, trellis: Trellis) -> int:
    """Return k, or the number of paths if smaller, so that a huge k is rejected only if that many paths exist."""
    return max(count_paths(trellis, min(k, MAX_PATHS + 1)), 1)


def _bound_labelling_count(trellis: Trellis, k: int) -> int:
    """Return a lower bound on min(k, the number of labellings), which is #P-hard to compute exactly.

    Two paths in the same state at one position can exchange suffixes. This counts the labellings of such crossovers
    of sampled paths by subset construction. Omitting positions or state sets can only lower the count.
    """
    if _clip_to_path_count(k, trellis) <= _MAX_UNCOUNTED_K:
        return 0
    sample_count = min(max(_BOUND_CELLS // trellis.length, 2), _BOUND_SAMPLES)
    samples = sampling.sample_paths(trellis, sample_count, False, np.random.PCG64(0))
    if not samples.count:
        return 0
    states = np.array([samples.get_states(rank) for rank in range(samples.count)])
    state_labels = trellis.graph.arrays.label
    positions = np.flatnonzero((state_labels[states] != state_labels[states[0]]).any(axis=0))[:_BOUND_POSITIONS]
    prefix_counts, sources = Counter({frozenset([-1]): 1}), [-1] * len(states)
    for targets in states[:, positions].T.tolist():
        successors = defaultdict(set)
        for source, target in zip(sources, targets, strict=True):
            successors[source].add(target)
        state_sets, prefix_counts, sources = prefix_counts.most_common(_BOUND_STATE_SETS), Counter(), targets
        for state_set, prefix_count in state_sets:
            targets_by_label = defaultdict(set)
            for target in set().union(*map(successors.__getitem__, state_set)):
                targets_by_label[state_labels[target]].add(target)
            for target_set in targets_by_label.values():
                prefix_counts[frozenset(target_set)] += prefix_count
        if prefix_counts.total() >= k:
            return k
    return prefix_counts.total()


def _as_local_range(local: bool | range) -> range | None:
    """Return the positions that a local path's differing interval must overlap, or None for a global search."""
    if local is False or isinstance(local, bool | np.bool_):
        return range(MAX_LENGTH) if local else None
    if not isinstance(local, range):
        raise TypeError(f"local must be True, False or a range of positions, not {local!r}")
    if local.step != 1:
        raise ValueError(f"local must be a range with a step of 1, not {local}")
    return local
