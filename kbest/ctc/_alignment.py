"""Forced alignment of a known transcript to the output of a CTC network."""

from collections.abc import Iterable
from typing import Any, Literal, TypedDict, Unpack, overload

import numpy as np
lazy from numpy.typing import ArrayLike

from kbest._engine.results import PathsFactory
from kbest._engine.trellis.graph import Graph, GraphArrays
from kbest._engine.trellis.reader import ScoreReader
from kbest._engine.trellis.scores import ColumnMap
from kbest._support.arrays import Array, as_array, check_shape
from kbest._support.checks import as_integer, as_number
from kbest._support.inputs import InputBatch, Inputs, Lengths, check_on_error, zip_with_inputs
from kbest._support.limits import MAX_COLUMNS, MAX_SCORE
from kbest._support.scores import as_scores
from kbest.ctc._alignment_graph import BLANK_LABEL, TranscriptGraph
from kbest.ctc._batching import map_inputs
from kbest.ctc._transcript import TranscriptItems
from kbest.definitions.labels import LabelEncoder
from kbest.inference.batching import OnError
from kbest.inference.decoding import DecodeOptions, Distinct
from kbest.inference.paths import Paths
from kbest.models.chain import Chain, create_validated_chain


class AlignBatchKeywords(TypedDict, total=False):
    blank: int
    words: Iterable[ArrayLike | None] | None
    free_ends: bool
    wildcard_penalty: float
    distinct: Distinct
    local: bool | range
    within: float | None
    lengths: Lengths | None
    threads: int | None


def chain(
    tokens: TranscriptItems,
    blank: int = 0,
    *,
    words: ArrayLike | None = None,
    free_ends: bool = False,
    wildcard_penalty: float = 0.5,
) -> Chain:
    """Build the `Chain` whose paths are the alignments of `tokens` to a (frames, symbols) array of log probabilities.

    Parameters
    ----------
    tokens : sequence
        The transcript, as column indices, without blanks or padding. It may also contain `WILDCARD` and `OneOf`.
    blank : int, default 0
        The column index of the blank.
    words : array_like of int, optional
        The index of each token's word, or -1 for a token between words. These become the labels, so that a segment is a
        complete word, including the blanks inside it. It has an item for each token and wildcard in reading order,
        counting through all alternatives.
    free_ends : bool, default False
        Whether untranscribed audio may come before and after. Its frames score as a wildcard, with the blank's label.
    wildcard_penalty : float, default 0.5
        A wildcard's frame scores its row's maximum minus this many nats.

    Returns
    -------
    Chain
        Tokens and wildcards are labelled by their index in reading order, and blanks by -1. A path's `segments` are
        therefore the tokens' frames, and its `output` lists the tokens that it takes. For a plain transcript, state
        2i + 1 is token i, and `log_likelihood` is minus the CTC loss. Too few frames leave no path.
        Long transcripts are decoded in an exact band, so memory grows with the frames, not with frames times tokens.

    Raises
    ------
    ValueError
        If an item is invalid, negative or equal to `blank`, with its index; or if another argument is invalid.

    Examples
    --------
    >>> log_probs = np.log([[0.8, 0.1, 0.1], [0.1, 0.8, 0.1], [0.5, 0.4, 0.1], [0.1, 0.1, 0.8]])
    >>> kbest.ctc.chain([1, 2]).decode(log_probs)[0].segments
    [(-1, 0, 1), (0, 1, 2), (-1, 2, 3), (1, 3, 4)]
    >>> kbest.ctc.chain([2], free_ends=True).decode(log_probs)[0].segments
    [(-1, 0, 3), (0, 3, 4)]
    """
    _check_options(blank, free_ends, wildcard_penalty)
    return create_validated_chain(*_build_arrays(tokens, blank, words, free_ends, wildcard_penalty), BLANK_LABEL)


@overload
def align_batch(
    log_probs: InputBatch,
    transcripts: Iterable[TranscriptItems],
    k: int | None = 1,
    *,
    on_error: Literal["raise"] = "raise",
    **options: Unpack[AlignBatchKeywords],
) -> list[Paths]: ...
@overload
def align_batch(
    log_probs: InputBatch,
    transcripts: Iterable[TranscriptItems],
    k: int | None = 1,
    *,
    on_error: OnError,
    **options: Unpack[AlignBatchKeywords],
) -> list[Paths | Exception]: ...
def align_batch(
    log_probs: InputBatch,
    transcripts: Iterable[TranscriptItems],
    k: int | None = 1,
    *,
    blank: int = 0,
    words: Iterable[ArrayLike | None] | None = None,
    free_ends: bool = False,
    wildcard_penalty: float = 0.5,
    distinct: Distinct = "path",
    local: bool | range = False,
    within: float | None = None,
    lengths: Lengths | None = None,
    threads: int | None = None,
    on_error: OnError = "raise",
) -> list[Any]:
    """Align each input to its own transcript, on threads.

    Parameters
    ----------
    log_probs : iterable of array_like, or array_like
        A (frames, symbols) array for each input: a list, a generator, or an array of padded or concatenated inputs.
    transcripts : iterable of sequences
        The `tokens` of each input, as for `chain`, without padding.
    k, distinct, local, within
        As for `Chain.decode`.
    blank, free_ends, wildcard_penalty
        As for `chain`.
    words : iterable of array_like, optional
        The `words` of each transcript, or None for one that has none.
    lengths, threads, on_error
        As for `Chain.decode_batch`.

    Returns
    -------
    list of Paths
        For each input, the result of `chain(transcript).decode(input, k)`.

    Raises
    ------
    InvalidInputError, NoPathError
        For the first input that is invalid, has an invalid transcript or has no path, with its `index`.

    Examples
    --------
    >>> log_probs = np.log([[0.8, 0.1, 0.1], [0.1, 0.8, 0.1], [0.1, 0.1, 0.8]])
    >>> [paths[0].labelling for paths in kbest.ctc.align_batch([log_probs, log_probs[:2]], [[1, 2], [1]])]
    [(-1, 0, 1), (-1, 0)]
    """
    _check_options(blank, free_ends, wildcard_penalty)
    check_on_error(on_error)
    chain([]).decode_batch([], k, distinct=distinct, local=local, within=within)  # raises for an invalid option
    inputs = Inputs(log_probs, lengths, lambda shape: len(shape) <= 2)

    def read_input(x: Any, tokens: TranscriptItems, word_indices: ArrayLike | None) -> tuple[Any, int]:
        """The arrays are valid, so this builds only the parts of a `Chain` that a result needs."""
        sources, targets, scores, start, end, labels, columns = _build_arrays(
            tokens, blank, word_indices, free_ends, wildcard_penalty
        )
        encoder = LabelEncoder(labels)
        encoder.blank_index = 0  # the first state has the blank's label
        graph = Graph(GraphArrays(sources, targets, scores, start, end, encoder.state_labels))
        reader = ScoreReader(
            graph, ColumnMap(graph, columns), lambda x: as_scores(np.zeros(len(columns), bool), columns, x)
        )
        trellis = reader.read(x, True)  # copies `x` before a generator can reuse its buffer
        options = DecodeOptions(PathsFactory(Paths, encoder), k, "lazy", distinct, within, False, local)
        return (options, trellis), trellis.length

    rows = zip_with_inputs(zip_with_inputs(inputs, transcripts, "transcripts"), words, "words")
    arguments = ((x, tokens, word_indices) for (x, tokens), word_indices in rows)
    return map_inputs(read_input, lambda item: DecodeOptions.decode_single(*item), arguments, threads, on_error)


def _check_options(blank: int, free_ends: bool, wildcard_penalty: float) -> None:
    if not 0 <= as_integer(blank, "blank") < MAX_COLUMNS:
        raise ValueError(f"blank must be a non-negative column index below {MAX_COLUMNS:,}, not {blank}")
    if not isinstance(free_ends, bool | np.bool_):
        raise TypeError(f"free_ends must be True or False, not {free_ends!r}")
    if not 0 <= as_number(wildcard_penalty, "wildcard_penalty") < MAX_SCORE:
        raise ValueError(f"wildcard_penalty must be a finite, non-negative number of nats, not {wildcard_penalty}")


def _build_arrays(
    tokens: TranscriptItems, blank: int, words: ArrayLike | None, free_ends: bool, wildcard_penalty: float
) -> tuple[Array, Array, Array, Array, Array, Array, Array]:
    graph = TranscriptGraph(tokens, blank)
    word_indices = None if words is None else _as_word_indices(words, graph.n_tokens)
    return graph.build_arrays(word_indices, free_ends, wildcard_penalty)


def _as_word_indices(words: ArrayLike, token_count: int) -> Array:
    indices = as_array(words, "words")
    if indices.size and indices.dtype.kind not in "iu":
        raise ValueError(f"words must contain the integer index of each token's word, not {indices.dtype}")
    check_shape(indices, "words", (token_count,))
    return np.ascontiguousarray(indices, np.int64)
