"""The most probable transcripts of the output of a CTC network."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict, Unpack, overload

import numpy as np
lazy from numpy.typing import ArrayLike

from kbest._engine.enumeration.distinct import decode as decode_distinct
from kbest._pickling.versioning import export_from
from kbest._support.arrays import INPUT_NAME, Array, as_array, as_list, check_shape
from kbest._support.checks import as_integer, check_length, check_ordered
from kbest._support.inputs import InputBatch, Inputs, Lengths, check_on_error
from kbest._support.limits import MAX_COLUMNS, MAX_PATHS
from kbest._support.scores import as_scores
from kbest.ctc._alignment import chain
from kbest.ctc._batching import map_inputs
from kbest.ctc._candidates import build_pruned_lattice
from kbest.ctc._scoring import score_transcripts
from kbest.definitions.labels import LabelEncoder
from kbest.errors import InvalidInputError, NoPathError
from kbest.inference.batching import OnError
from kbest.inference.decoding import check_output_memory
lazy from kbest.ctc._pattern import build_pattern_chain

_CANDIDATES_PER_RESULT, _MIN_CANDIDATES = 3, 30
_MAX_ROW_MAGNITUDE = 2.0**20  # larger row maxima, such as padding of -1e30, would absorb the other scores


@export_from("kbest.ctc")
@dataclass(frozen=True)
class Transcript:
    """One result of `kbest.ctc.decode`.

    Parameters
    ----------
    tokens : tuple of int
        The column index of each token, without blanks.
    text : str or None
        The tokens' `symbols`, concatenated, or None if there are no `symbols`.
    log_probability : float
        The log of the sum over all its alignments, which is minus the CTC loss.
    segments : list of (token, start, stop)
        The half-open interval of frames of each token, in the best alignment.
    """

    tokens: tuple[int, ...]
    text: str | None
    log_probability: float
    segments: list[tuple[int, int, int]]

    def __hash__(self) -> int:
        return hash(self.tokens)


def decode(
    log_probs: ArrayLike,
    k: int = 1,
    *,
    blank: int = 0,
    symbols: Sequence[str] | None = None,
    pattern: str | None = None,
    candidate_count: int | None = None,
) -> list[Transcript]:
    """Find the k most probable transcripts, or all transcripts if there are fewer.

    Parameters
    ----------
    log_probs : array_like, shape (frames, symbols)
        The network's output after `log_softmax`.
    k : int, default 1
        The number of transcripts.
    blank : int, default 0
        The column index of the blank.
    symbols : sequence of str, optional
        The string of each column, for `Transcript.text`. That of the blank is not used.
    pattern : str, optional
        A regular expression that the text must match in full. It needs `symbols`. The syntax is that of `re`,
        without anchors, lookarounds, backreferences, possessive quantifiers and Unicode escapes.
        Probabilities are not renormalized.
    candidate_count : int, optional
        The result is the most probable among this many transcripts: exactly those with the best single alignments.
        By default it is 3 k and at least 30, and is quadrupled, at most twice, while a result comes from the second
        half of the candidates.

    Returns
    -------
    list of Transcript
        Most probable first.

    Raises
    ------
    InvalidInputError
        If `log_probs` is empty, contains NaN, or has no column for `blank` or not one for each of `symbols`.
    NoPathError
        If no alignment has a nonzero probability and matches `pattern`.
    ValueError
        If `pattern` is invalid, or `candidate_count` is below `k`.

    Examples
    --------
    >>> transcripts = kbest.ctc.decode(np.log([[0.6, 0.4], [0.6, 0.4]]), 2, symbols="-a")
    >>> [(transcript.text, round(float(np.exp(transcript.log_probability)), 2)) for transcript in transcripts]
    [('a', 0.64), ('', 0.36)]
    """
    return _Decoder(k, blank, symbols, pattern, candidate_count).find_transcripts(log_probs)


class DecodeBatchKeywords(TypedDict, total=False):
    blank: int
    symbols: Sequence[str] | None
    pattern: str | None
    candidate_count: int | None
    lengths: Lengths | None
    threads: int | None


@overload
def decode_batch(
    log_probs: InputBatch, k: int = 1, *, on_error: Literal["raise"] = "raise", **options: Unpack[DecodeBatchKeywords]
) -> list[list[Transcript]]: ...
@overload
def decode_batch(
    log_probs: InputBatch, k: int = 1, *, on_error: OnError, **options: Unpack[DecodeBatchKeywords]
) -> list[list[Transcript] | Exception]: ...
def decode_batch(
    log_probs: InputBatch,
    k: int = 1,
    *,
    blank: int = 0,
    symbols: Sequence[str] | None = None,
    pattern: str | None = None,
    candidate_count: int | None = None,
    lengths: Lengths | None = None,
    threads: int | None = None,
    on_error: OnError = "raise",
) -> list[Any]:
    """Find the k most probable transcripts of each input, on threads.

    Parameters
    ----------
    log_probs : iterable of array_like, or array_like
        A (frames, symbols) array for each input: a list, a generator, or an array of padded or concatenated inputs.
    k, blank, symbols, pattern, candidate_count
        As for `decode`.
    lengths, threads, on_error
        As for `Chain.decode_batch`.

    Returns
    -------
    list of list of Transcript
        For each input, the result of `decode`.

    Raises
    ------
    InvalidInputError, NoPathError
        For the first input that is invalid or has no path, with its `index`.
    """
    check_on_error(on_error)
    decoder = _Decoder(k, blank, symbols, pattern, candidate_count)
    inputs = Inputs(log_probs, lengths, lambda shape: len(shape) <= 2)

    def read_input(x: Any) -> tuple[Array, int]:
        array = decoder.as_log_probs(x)
        return array if inputs.is_indexable else array.copy(), len(array)  # a generator may reuse its buffer

    return map_inputs(read_input, decoder.find_transcripts, zip(inputs), threads, on_error)


class _Decoder:
    """The validated options of `decode`."""

    def __init__(
        self, k: int, blank: int, symbols: Sequence[str] | None, pattern: str | None, candidate_count: int | None
    ) -> None:
        self.k, self.blank = as_integer(k, "k", 1), as_integer(blank, "blank", 0, MAX_COLUMNS - 1)
        if candidate_count is None:
            counts = [max(_CANDIDATES_PER_RESULT * self.k, _MIN_CANDIDATES) * factor for factor in (1, 4, 16)]
        else:
            counts = [as_integer(candidate_count, "candidate_count", self.k)]
        self.candidate_counts = [min(count, MAX_PATHS) for count in counts]
        self.symbols = None if symbols is None else _as_symbols(symbols, self.blank)
        self.pattern_chain = None
        if pattern is not None:
            if not isinstance(pattern, str):
                raise TypeError(f"pattern must be a regular expression as a string, not {pattern!r:.60}")
            if self.symbols is None:
                raise ValueError("pattern needs symbols, the string of each column")
            self.pattern_chain = build_pattern_chain(pattern, tuple(self.symbols), self.blank)

    def as_log_probs(self, x: Any) -> Array:
        """Return `x` as a C-contiguous float32 or float64 array of a valid shape."""
        array = as_array(x, INPUT_NAME)
        if array.ndim:
            check_length(len(array))
        check_shape(array, INPUT_NAME, ("frames", "symbols"))
        if self.symbols is not None and len(self.symbols) != array.shape[1]:
            raise InvalidInputError(
                f"the input has {array.shape[1]} columns, but symbols has {len(self.symbols)} items: "
                "pass one for each column, including the blank"
            )
        if self.blank >= array.shape[1]:
            raise InvalidInputError(f"the input has {array.shape[1]} columns, but blank is {self.blank}")
        if array.dtype not in (np.float32, np.float64) or not array.flags.aligned:
            array = _check_scores(array)
        return np.ascontiguousarray(array)

    def find_transcripts(self, x: Any) -> list[Transcript]:
        log_probs, offset = self.as_log_probs(x), 0.0
        best_symbols = log_probs.argmax(axis=1)  # it selects any NaN
        row_maxima = log_probs[np.arange(len(log_probs)), best_symbols].astype(float)
        if not abs(row_maxima).max() < _MAX_ROW_MAGNITUDE:
            _check_scores(log_probs)
            if row_maxima.min() == -math.inf:
                raise NoPathError(int(row_maxima.argmin()))
            offset, log_probs = row_maxima.sum().item(), log_probs - row_maxima[:, None]
            row_maxima[:] = 0
        for count in self.candidate_counts:
            segments, alignment_scores = self._find_candidates(log_probs, best_symbols, row_maxima.sum(), count)
            segments = segments.compress(segments[:, 1] != self.blank, axis=0)
            log_probabilities = score_transcripts(log_probs, self.blank, segments, alignment_scores)
            bounds = segments[:, 0].searchsorted(np.arange(len(alignment_scores) + 1)).tolist()
            for rank in np.isnan(log_probabilities).nonzero()[0].tolist():
                tokens = segments[bounds[rank] : bounds[rank + 1], 1]
                log_probabilities[rank] = chain(tokens, self.blank).log_likelihood(log_probs)
            ranks = (-log_probabilities).argsort(kind="stable")[: self.k].tolist()
            if len(alignment_scores) < count or 2 * max(ranks) < count:
                break
        return [
            self._create_transcript(segments[bounds[rank] : bounds[rank + 1]], log_probabilities.item(rank) + offset)
            for rank in ranks
        ]

    def _find_candidates(
        self, log_probs: Array, best_symbols: Array, best_score: float, count: int
    ) -> tuple[Array, Array]:
        """Return the best alignment of each candidate: rows of (rank, symbol, start, stop), and the scores."""
        if self.pattern_chain is not None:
            paths = self.pattern_chain.decode(log_probs, count, distinct="output")
            segments = paths.segment_table()
            segments[:, 1] = np.take(paths.label_names, segments[:, 1])
            return segments, paths.scores
        cell_count = 3 * count // 2
        while True:
            trellis, max_cost = build_pruned_lattice(log_probs, best_symbols, self.blank, cell_count)
            labels = trellis.graph.arrays.label
            encoder = LabelEncoder.from_attributes({"state_labels": labels, "blank_index": self.blank})
            check_output_memory(trellis, encoder, count)
            path_set = decode_distinct(trellis, count, max_cost, None, encoder, math.inf)
            if path_set.count == count or max_cost == math.inf:
                return path_set.get_segments(encoder, range(path_set.count)), path_set.get_scores() + best_score
            cell_count *= 4

    def _create_transcript(self, rows: Array, log_probability: float) -> Transcript:
        tokens, starts, stops = rows.T[1:].tolist()
        text = None if self.symbols is None else "".join([self.symbols[token] for token in tokens])
        return Transcript(tuple(tokens), text, log_probability, list(zip(tokens, starts, stops, strict=True)))


def _check_scores(array: Array) -> Array:
    """Return `array` as floats, or raise InvalidInputError for its dtype or its first invalid score."""
    return as_scores(np.zeros(array.shape[1], bool), np.arange(array.shape[1]), array)


def _as_symbols(symbols: Any, blank: int) -> Sequence[str]:
    if not isinstance(symbols, list | tuple | str):
        check_ordered(symbols, "symbols")
        symbols = as_list(symbols, "symbols")
    if blank >= len(symbols):
        raise ValueError(f"symbols has {len(symbols)} items, but blank is {blank}: include an item for the blank")
    try:
        "".join(symbols)
    except TypeError as error:
        raise TypeError(f"symbols must contain a string for each column: {error}") from None
    return symbols
