"""The inputs of training, which are either cached in memory or read again on each pass."""

import bisect
import copy
import functools
import itertools
import math
import operator
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from kbest._engine.trellis.trellis import Trellis
from kbest._support.arrays import Array, Floats, as_weights, is_array, is_immutable_buffer, is_masked
from kbest._support.frames import get_column_names, get_group_keys
from kbest._support.inputs import Inputs, add_input_index, is_univariate, zip_with_inputs
from kbest._support.threads import resolve_thread_count, split_by_cost
from kbest.emissions import Family, Regression, Safeguards
from kbest.emissions.emission_model import EmissionModel
from kbest.emissions.reader import concatenate_inputs
from kbest.errors import InvalidInputError
from kbest.fitting.batches import TrainingBatch
from kbest.fitting.clustering import create_safeguards
from kbest.fitting.protocol import TrainableModel
from kbest.fitting.tables import TrainingCounts, sum_counts
from kbest.inference.constraints import Mask

_MAX_BUFFERED_VALUES = 1 << 20  # of a source that is read on each pass, but at least one input per thread
_FINGERPRINT_POSITIONS = 32
_SAMPLE_WINDOW_COUNT, _SAMPLE_WINDOW_LENGTH = 32, 64  # enough to estimate the data's scale
_CACHED_TYPES: tuple[type, ...] = (list, tuple, Iterator, type({}.values()))


class TrainingSet:
    """Validated inputs with their labellings and weights. Iteration yields batches, and skips inputs of weight 0.

    The batches' weights are `weights / weight_scale`, so that no threshold in training depends on their scale.
    `model` is the caller's model, with the column names of the first frame if it had none.
    """

    weights: Floats
    weight_scale: float  # the mean weight of the positions whose weight is positive
    position_count: float  # weighted by `weights`
    lengths: Array
    _weighted_cache: list[TrainingBatch] | None

    def __init__(
        self,
        model: TrainableModel,
        xs: Iterable[Any],
        lengths: Any = None,
        labellings: Iterable[Any] | None = None,
        weights: Any = None,
        threads: int | None = None,
    ) -> None:
        self.model, self._threads = model, resolve_thread_count(threads)
        self._group_keys = get_group_keys(xs) or ()
        self._adopt_column_names(xs)
        lengths, emission_model = materialize_iterator(lengths), self.model.emission_model
        self.inputs = Inputs(emission_model.schema.convert_batch(xs), lengths, emission_model.is_single_input)
        is_label_array = lengths is not None and is_array(labellings)  # padded or concatenated, like the inputs
        self.labellings = (
            Inputs(labellings, lengths, is_univariate) if is_label_array else materialize_iterator(labellings)
        )
        self._is_cached = self.inputs.is_indexable or isinstance(self.inputs.xs, _CACHED_TYPES)
        self._cache = list(self._read_batches()) if self._is_cached else None
        self._fingerprints: list[int] = []
        batch_lengths, self.is_labelled = [np.zeros(0, int)], False
        for batch in self._cache or self._read_batches():
            rows = batch.inputs
            batch_lengths.append(
                np.full(*rows.shape[:2]) if type(rows) is np.ndarray else np.array(list(map(len, rows)))
            )
            self._fingerprints += [] if self._is_cached else map(_compute_fingerprint, rows)
            self.is_labelled |= any(batch.masks or ())
        self.lengths = np.concatenate(batch_lengths)
        if not len(self.lengths):
            raise ValueError("there are no inputs to train on: xs is empty")
        if model.n_states > 1 and self._is_single_input():
            raise ValueError(
                f"all {len(self.lengths):,} inputs have one position, so they contain no transitions: "
                "if they are one input, pass [x]; if not, pass their lengths="
            )
        self._set_weights(as_weights(weights, len(self.lengths)))

    def __iter__(self) -> Iterator[TrainingBatch]:
        if self._is_cached and self._weighted_cache is None:
            self._weighted_cache = list(self._iter_weighted_batches())
        return iter(self._weighted_cache or self._iter_weighted_batches())

    def _iter_weighted_batches(self) -> Iterator[TrainingBatch]:
        stop = 0
        checks_order = not self._is_cached and (self.is_labelled or self.weights.min() < self.weights.max())
        for batch in self._cache or self._read_batches():
            start, stop = stop, stop + len(batch)
            if stop > len(self.lengths):
                break
            if checks_order and list(map(_compute_fingerprint, batch.inputs)) != self._fingerprints[start:stop]:
                break
            weights = self._normalized_weights[start:stop]
            batch = replace(batch, weights=weights, masks=batch.masks if self.is_labelled else None)
            if count := np.count_nonzero(weights):
                yield batch if count == len(batch) else batch.select_inputs(np.flatnonzero(weights))
        else:
            if stop == len(self.lengths):
                return
        raise ValueError(
            "xs yielded different inputs when it was iterated again: it must yield the same ones in the same order, "
            "or be passed as a list"
        )

    @property
    def family(self) -> Family:
        """The family that reads the inputs."""
        return self.model.emission_model.family

    @functools.cached_property
    def safeguards(self) -> Safeguards:
        """The floors for the scale of the data, without a pseudocount."""
        is_short = self.count_windows(_SAMPLE_WINDOW_LENGTH) <= _SAMPLE_WINDOW_COUNT
        if is_short and not self.family.lags and (batch := self.get_only_batch()):  # the same rows, without windows
            return create_safeguards(self.read_rows(batch.inputs), None)
        return create_safeguards(self.sample_rows(None if is_short else np.random.default_rng(0)), None)

    def get_only_batch(self) -> TrainingBatch | None:
        """Return the batch of all inputs, or None if they are read again on each pass."""
        return next(iter(self)) if self._is_cached else None

    def count_scored_positions(self) -> float:
        """Return `position_count` without the first rows of each input, on which a `Regression` only conditions."""
        if not isinstance(self.family, Regression):
            return self.position_count
        return float(self.weights @ np.maximum(self.lengths - self.family.lags, 0)) or self.position_count

    def sample_rows(self, rng: np.random.Generator | None) -> Array:
        """Return the rows of a few random windows, or without `rng`, of the first ones."""
        count, length = _SAMPLE_WINDOW_COUNT, _SAMPLE_WINDOW_LENGTH
        return self.read_rows(
            self.extract_windows(self.sample_windows(count, length, rng) if rng else range(count), length)
        )

    def replace_model(self, model: TrainableModel) -> TrainingSet:
        """Return these inputs for another `model` with the same columns and type of family."""
        clone = copy.copy(self)
        clone.model = model
        return clone

    def replace_weights(self, weights: Floats) -> TrainingSet:
        clone = copy.copy(self)
        clone._set_weights(weights)
        return clone

    def drop_labellings(self) -> TrainingSet:
        clone = copy.copy(self)
        clone.is_labelled, clone._weighted_cache = False, None
        return clone

    def is_text(self) -> bool:
        """Whether the inputs are the caller's own strings, which are immutable and free to retain."""
        xs = self.inputs.xs
        return isinstance(xs, list | tuple) and not self.is_labelled and set(map(type, xs)) <= {str, bytes}

    def compute_log_likelihood(self, model: TrainableModel) -> float:
        """Return the log-likelihood under the caller's `weights`."""
        return self.weight_scale * sum(batch.compute_log_likelihood(model) for batch in self)

    def compute_expected_counts(self, model: TrainableModel) -> tuple[TrainingCounts, float]:
        return sum_counts(batch.compute_expected_counts(model) for batch in self)

    def count_windows(self, window_length: int) -> int:
        """Return the number of non-overlapping windows that cover the concatenated inputs."""
        return -(-int(self.lengths[self._normalized_weights > 0].sum()) // window_length)

    def sample_windows(self, count: int, window_length: int, rng: np.random.Generator) -> list[int]:
        """Return the indices of `count` random windows, or of all if there are fewer."""
        window_count = self.count_windows(window_length)
        return rng.choice(window_count, min(count, window_count), replace=False).tolist()

    def extract_windows(self, indices: Iterable[int], window_length: int) -> list[Any]:
        """Return copies of the subsequences in these windows, in input order. A window may span several inputs."""
        starts, subsequences, offset = sorted(window_length * index for index in indices), [], 0
        for batch in self:
            ends = list(itertools.accumulate(map(len, batch.inputs), initial=offset))
            for start in starts[bisect.bisect(starts, offset - window_length) : bisect.bisect_left(starts, ends[-1])]:
                first, stop = bisect.bisect(ends, start) - 1, bisect.bisect_left(ends, start + window_length)
                for index in range(max(first, 0), min(stop, len(batch))):
                    window = slice(max(start - ends[index], 0), start - ends[index] + window_length)
                    subsequences.append(copy.deepcopy(batch.inputs[index][window]))
            offset = ends[-1]
        return subsequences

    def read_rows(self, subsequences: Any) -> Array:
        """Return the concatenated rows that `family` reads from `subsequences`."""
        try:
            rows = concatenate_inputs(self.family, subsequences, self.model.emission_model.schema).rows
        except ValueError:
            self.compute_log_likelihood(self.model)  # raises, with the index and position in the caller's input
            raise
        is_unknown = type(rows) is np.ndarray and rows.dtype.kind == "f" and np.isnan(rows).any()  # such as a lag
        return np.ma.masked_invalid(rows) if is_unknown else rows

    def _set_weights(self, weights: Floats) -> None:
        if not (max_weight := float(weights.max())):
            raise ValueError("there are no inputs to train on: every weight is 0")
        relative_count = float((weights / max_weight) @ self.lengths)
        self.weights, self.position_count = weights, max_weight * relative_count
        if self.position_count == math.inf:
            raise ValueError(f"the weighted counts overflow with weights up to {max_weight:g}: scale the weights down")
        self.weight_scale = max_weight * (relative_count / float((weights > 0) @ self.lengths))
        self._normalized_weights, self._weighted_cache = weights / self.weight_scale, None
        vars(self).pop("safeguards", None)

    def _is_single_input(self) -> bool:
        """Whether the inputs appear to be the rows of one input, and no argument says otherwise."""
        is_explicit = self.is_labelled or self.inputs.lengths is not None or self.inputs.was_concatenated
        return len(self.lengths) > 1 and self.lengths.max() == 1 and not (is_explicit or self.is_text())

    def _adopt_column_names(self, x: Any) -> None:
        schema = self.model.emission_model.schema
        if schema.names is None and (names := get_column_names(x)) is not None:
            if len(names) > schema.column_count and schema.emission_indices is None:
                names = tuple(name for name in names if name not in self._group_keys)
            if len(names) == schema.column_count:
                self.model = copy.replace(self.model, column_names=names)

    def _read_batches(self) -> Iterator[TrainingBatch]:
        xs, is_labelled = self.inputs.xs, self.labellings is not None
        if self.inputs.lengths is None and not is_labelled and _are_numeric_arrays(xs):
            if len(xs):
                yield self._create_batch(xs if type(xs) is np.ndarray else list(xs), None, 0)
            return
        limit, first_index = math.inf if self._is_cached else _MAX_BUFFERED_VALUES, 0
        pairs = itertools.starmap(
            self._read_input, enumerate(zip_with_inputs(self.inputs, self.labellings, "labellings"))
        )
        max_cost = limit / self._threads  # so that a batch has an input for every thread
        for chunk in split_by_cost(pairs, lambda pair: min(getattr(pair[0], "size", len(pair[0])), max_cost), limit):
            masks = [mask for _, mask in chunk] if is_labelled else None
            yield self._create_batch([x for x, _ in chunk], masks, first_index)
            first_index += len(chunk)

    def _read_input(self, index: int, pair: tuple[Any, Any]) -> tuple[Any, Mask | None]:
        x, labelling = pair
        try:
            if not isinstance(x, np.ndarray | str | bytes):
                self._adopt_column_names(x)
            # An iterator or a source may reuse one buffer for all of its items.
            x = _prepare_input(self.model.emission_model, x, copy_input=not self.inputs.is_indexable)
            return x, create_labelling_mask(self.model, labelling, len(x))
        except (ValueError, TypeError) as error:
            raise add_input_index(error, index) from None

    def _create_batch(self, inputs: Any, masks: list[Mask | None] | None, first_index: int) -> TrainingBatch:
        logit, indices = self.model.transition_logit, first_index + np.arange(len(inputs))
        covariates = logit.read_batch(inputs, first_index) if logit else None
        return TrainingBatch(inputs, masks, np.ones(len(inputs)), indices, self._threads, covariates)


def materialize_iterator(items: Any) -> Any:
    """Return an iterator's items as a list of copies, since it may reuse one buffer. Other values are unchanged."""
    if not isinstance(items, Iterator):
        return items
    return [item.copy() if isinstance(item, np.ndarray | list | bytearray) else item for item in items]


def create_labelling_mask(model: TrainableModel, labelling: Any, length: int) -> Mask | None:
    if labelling is None:
        return None
    mask = model.labelling_mask(labelling)
    if mask.shape[0] != length:
        unit = "symbols" if model.emission_model.alphabet else "positions"
        raise InvalidInputError(f"the input has {length} {unit} but {mask.shape[0]} labels: pass one per position")
    return mask


def _are_numeric_arrays(xs: Any) -> bool:
    """Whether `xs` is a numeric array, or a list of non-empty ones. Those inputs need no conversion."""
    if type(xs) is np.ndarray:
        return xs.dtype.kind in "fiub"
    if type(xs) is not list or set(map(type, xs)) != {np.ndarray} or not all(map(operator.attrgetter("ndim"), xs)):
        return False
    return all(map(len, xs)) and all(dtype.kind in "fiub" for dtype in set(map(operator.attrgetter("dtype"), xs)))


def _compute_fingerprint(x: Any) -> int:
    """Hash the length and a sample of positions, to detect a source that changes its order."""
    step = 1 + len(x) // _FINGERPRINT_POSITIONS
    return hash((len(x), x[::step] if isinstance(x, str | bytes) else x[::step].tobytes()))


def _prepare_input(emission_model: EmissionModel, x: Any, copy_input: bool) -> Any:
    """Return `x` in a form that needs no conversion on each pass. Arrays and text are validated when they are used."""
    if isinstance(x, Exception):
        raise x
    if isinstance(x, Trellis):
        raise TypeError("a prepared input belongs to one model, and training creates new ones: pass the original input")
    if type(x) in (str, bytes) and emission_model.alphabet and x.isascii() and x:
        return x
    is_numeric_array = isinstance(x, np.ndarray) and not is_masked(x) and x.dtype.kind in "fiub" and x.ndim and len(x)
    x = np.asarray(x) if is_numeric_array else emission_model.to_array(x)
    return x.copy() if copy_input and not is_immutable_buffer(x) else x
