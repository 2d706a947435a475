"""The statistical significance of a sequence's score under any HMM: log-odds, Z-scores and a threshold."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, SupportsBytes

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kbest._pickling.versioning import export_from
from kbest._support.arrays import Floats
from kbest._support.inputs import Inputs, add_input_index
from kbest.models.hmm import HMM

__all__ = [
    "DatabaseScores",
    "assess",
    "background_model",
    "log_odds",
    "log_odds_batch",
    "score_database",
    "threshold",
    "z_scores",
]

type SymbolSequence = ArrayLike | SupportsBytes

MIN_NULL_COUNT = 10  # the minimum number of null scores for a fit
MIN_WINDOW_SIZE = 150  # scores per window, if the database has that many
KNOT_COUNT = 40

TARGET_NULL_COUNT = 300  # Decoys supplement a small database up to this many null scores,
MAX_DECOY_SYMBOLS = 1_000_000  # within this limit on their total length.


@export_from("kbest.significance")
class DatabaseScores(NamedTuple):
    """The scores of a database, in its order.

    Attributes
    ----------
    bits, z, lengths : ndarray of shape (inputs,)
        The log-odds, the Z-score and the length of each input.
    threshold : float
        The minimum log-odds of a probable member, in bits.
    """

    bits: Floats
    z: Floats
    lengths: NDArray[np.int64]
    threshold: float

    @property
    def significant(self) -> NDArray[np.bool_]:
        """Shape (inputs,): whether `bits` reaches `threshold`."""
        return self.bits >= self.threshold


def background_model(hmm: HMM, frequencies: ArrayLike | None = None, *, mean_length: float | None = None) -> HMM:
    """Return a null model of independent symbols.

    Parameters
    ----------
    hmm : HMM
        The model whose alphabet is used.
    frequencies : array_like of shape (symbols,), optional
        The symbol probabilities. By default, uniform.
    mean_length : float, optional
        The mean of a geometric length distribution, for an `hmm` with end probabilities. By default, the null model
        is conditional on the length.

    Returns
    -------
    HMM

    Raises
    ------
    ValueError
        If `frequencies` is invalid, or `mean_length` is not finite and above 1.
    """
    n_symbols = hmm.emissions.shape[1]
    emissions = np.full(n_symbols, 1 / n_symbols) if frequencies is None else np.asarray(frequencies, float)
    if emissions.shape != (n_symbols,):
        raise ValueError(f"frequencies must have the shape ({n_symbols},), not {emissions.shape}")
    if mean_length is None:
        return HMM([[1.0]], [emissions], alphabet=hmm.alphabet)
    if not 1 < mean_length < math.inf:
        raise ValueError(f"mean_length must be finite and above 1, not {mean_length}")
    return HMM([[1 - 1 / mean_length]], [emissions], alphabet=hmm.alphabet, end=[1 / mean_length])


def log_odds(hmm: HMM, x: SymbolSequence, background: HMM) -> float:
    """Return log2 P(x | hmm) / P(x | background), each summed over all paths.

    Parameters
    ----------
    hmm : HMM
        The model of members.
    x : str, bytes or array_like of shape (n,)
        The sequence.
    background : HMM
        The null model, over the same alphabet.

    Returns
    -------
    float
        The log-odds in bits, or -inf if `hmm` cannot emit `x`.

    Raises
    ------
    InvalidInputError
        If `x` is invalid.
    ValueError
        If the alphabets differ.

    Examples
    --------
    >>> hmm = kbest.HMM([[1.0]], [[0.25, 0.75]], alphabet="ab")
    >>> round(kbest.significance.log_odds(hmm, "aaa", kbest.significance.background_model(hmm)), 6)
    -3.0
    """
    _check_background(hmm, background)
    return float(_convert_to_bits(hmm.log_likelihood(x), background.log_likelihood(x)))


def log_odds_batch(hmm: HMM, xs: Iterable[SymbolSequence], background: HMM, *, threads: int | None = None) -> Floats:
    """Return `log_odds` of each input.

    Parameters
    ----------
    hmm, background : HMM
        As in `log_odds`.
    xs : iterable
        The sequences, which are read once, lazily.
    threads : int, optional
        The number of threads. By default, one per core.

    Returns
    -------
    ndarray of shape (inputs,)

    Raises
    ------
    InvalidInputError, ValueError
        As in `log_odds`.
    """
    _check_background(hmm, background)
    return _score_inputs(hmm, xs, background, threads)[0]


def threshold(database_size: int, expected_members: float | None = None) -> float:
    """Return the log-odds from which a sequence is more probably a member than not.

    Parameters
    ----------
    database_size : int
        The number of sequences.
    expected_members : float, optional
        The prior number of members. By default 1, but at most one per 1,000 sequences, because null scores would
        often exceed the threshold of a small database.

    Returns
    -------
    float
        log2(database_size / expected_members), and at least 0.

    Raises
    ------
    ValueError
        If an argument is not positive.
    """
    if expected_members is None:
        expected_members = min(1, database_size / 1000)
    if not expected_members > 0 or database_size < 1:
        raise ValueError(
            f"database_size and expected_members must be positive, not {database_size} and {expected_members}"
        )
    return math.log2(max(1, database_size / expected_members))


def z_scores(scores: ArrayLike, lengths: ArrayLike, *, typical: ArrayLike | None = None, outlier: float = 4) -> Floats:
    """Standardize each score against the null scores of similar length.

    After Krogh, Brown, Mian, Sjölander and Haussler (1994), the mean and the standard deviation are estimated in
    windows of similar lengths and interpolated. Most scores in a window must be of non-members; `score_database`
    has no such requirement.

    Parameters
    ----------
    scores, lengths : array_like of shape (inputs,)
        The score and the length of each sequence.
    typical : array_like of bool, shape (inputs,), optional
        True for the scores to fit. By default, all.
    outlier : float, default 4
        Scores more than this many standard deviations from the mean are excluded from the fit.

    Returns
    -------
    ndarray of shape (inputs,)

    Raises
    ------
    ValueError
        If the shapes differ, a score is NaN, `outlier` is below 2, or fewer than 10 scores can be fitted.
    """
    if not outlier >= 2:
        raise ValueError(f"outlier must be at least 2 deviations, not {outlier}")
    scores, lengths = np.asarray(scores, dtype=float), np.asarray(lengths, dtype=float)
    is_null = np.ones(scores.shape, dtype=bool) if typical is None else np.asarray(typical, dtype=bool)
    if scores.ndim != 1 or not scores.shape == lengths.shape == is_null.shape:
        raise ValueError(
            f"scores, lengths, typical need one 1-D shape, not {(scores.shape, lengths.shape, is_null.shape)}"
        )
    if np.isnan(scores).any() or not np.isfinite(lengths).all():
        raise ValueError(
            f"the score or length at index {np.argmax(np.isnan(scores) | ~np.isfinite(lengths))} is NaN or infinite"
        )
    is_null = is_null & np.isfinite(scores)
    if is_null.sum() < MIN_NULL_COUNT:
        raise ValueError(
            f"z_scores requires at least {MIN_NULL_COUNT} typical scores, not {is_null.sum()}; "
            "use score_database, which adds decoys"
        )
    order = np.lexsort((scores[is_null], lengths[is_null]))
    x, y = lengths[is_null][order], scores[is_null][order]
    knots = np.unique(
        [lengths.min(), *np.quantile(x, np.linspace(0, 1, KNOT_COUNT + 1), method="nearest"), lengths.max()]
    )
    means, deviations = np.transpose([_fit_window(x, y, knot, outlier) for knot in knots])
    return (scores - np.interp(lengths, knots, means)) / np.interp(lengths, knots, deviations)


def score_database(
    hmm: HMM,
    xs: Iterable[Any],
    background: HMM,
    *,
    expected_members: float | None = None,
    threads: int | None = None,
) -> DatabaseScores:
    """Compute the log-odds and the Z-score of each input, and the threshold.

    Parameters
    ----------
    hmm, xs, background, threads
        As in `log_odds_batch`.
    expected_members : float, optional
        As in `threshold`.

    Returns
    -------
    DatabaseScores

    Raises
    ------
    InvalidInputError, ValueError
        As in `log_odds` and `threshold`.
    """
    threshold(1, expected_members)  # Validate before scoring.
    _check_background(hmm, background)
    bits, lengths = _score_inputs(hmm, xs, background, threads)
    return assess(hmm, bits, lengths, background, expected_members=expected_members, threads=threads)


def assess(
    hmm: HMM,
    bits: ArrayLike,
    lengths: ArrayLike,
    background: HMM,
    *,
    expected_members: float | None = None,
    threads: int | None = None,
) -> DatabaseScores:
    """Compute the Z-scores and the threshold of `score_database` from known log-odds.

    In the fit, each probable member is replaced by a decoy: a seeded sample of the same length from `background`.
    A small database is supplemented with more decoys.

    Parameters
    ----------
    hmm, background, expected_members, threads
        As in `score_database`.
    bits, lengths : array_like of shape (inputs,)
        The log-odds and the length of each input.

    Returns
    -------
    DatabaseScores
        `z` is NaN if `hmm` can emit fewer than 10 of the non-members and decoys.

    Raises
    ------
    ValueError
        If the alphabets differ, or `expected_members` is not positive.
    """
    _check_background(hmm, background)
    bits, lengths = np.asarray(bits, dtype=float), np.asarray(lengths, dtype=np.int64)
    cutoff = threshold(max(1, len(bits)), expected_members)
    if not len(bits):
        return DatabaseScores(bits, np.empty(0), lengths, cutoff)

    def score_decoys(decoys: Iterable[Any]) -> Floats:
        return _score_inputs(hmm, decoys, background, threads)[0]

    return DatabaseScores(bits, compute_z_with_decoys(bits, lengths, background, score_decoys), lengths, cutoff)


def compute_z_with_decoys(
    bits: Floats, lengths: NDArray[np.int64], background: HMM, score_decoys: Callable[[Iterable[Any]], ArrayLike]
) -> Floats:
    """Return the Z-scores of `assess` for any log-odds. `score_decoys` scores samples from `background`."""
    typical = np.isfinite(bits) & (bits < threshold(len(bits)))
    target_count = max(MIN_NULL_COUNT, min(TARGET_NULL_COUNT, MAX_DECOY_SYMBOLS / lengths.mean()))
    repeat_count = max(0, math.ceil((target_count - np.isfinite(bits).sum()) / len(bits)))
    decoy_lengths = np.sort(np.concatenate([lengths[~typical & (bits > -np.inf)], np.tile(lengths, repeat_count)]))
    decoys = (background.generate(length, seed=seed)[0] for seed, length in enumerate(decoy_lengths.tolist()))
    scores = np.concatenate([bits, score_decoys(decoys)])
    typical = np.concatenate([typical, np.isfinite(scores[len(bits) :])])
    if typical.sum() < MIN_NULL_COUNT:
        return np.where(np.isinf(bits), bits, np.nan)
    # Members are excluded already, so a wide outlier limit can retain the long tail of the null scores.
    return z_scores(scores, np.concatenate([lengths, decoy_lengths]), typical=typical, outlier=8)[: len(bits)]


def _check_background(hmm: HMM, background: HMM) -> None:
    if not isinstance(background, HMM):
        raise TypeError(f"background must be an HMM, not {type(background).__name__}: use background_model")
    if background.alphabet != hmm.alphabet or background.emissions.shape[1] != hmm.emissions.shape[1]:
        raise ValueError("hmm and background must have the same alphabet: use background_model(hmm)")


def _convert_to_bits(model: ArrayLike, background: ArrayLike) -> Floats:
    return np.subtract(model, np.where(np.equal(model, -np.inf), 0, background)) / math.log(2)


def _score_inputs(
    hmm: HMM, xs: Iterable[SymbolSequence], background: HMM, threads: int | None
) -> tuple[Floats, NDArray[np.int64]]:
    inputs = Inputs(xs, is_single_input=lambda shape: len(shape) == 1)
    lengths: list[int] = []
    background_scores: list[float] = []

    def iter_scored_inputs() -> Iterator[Any]:
        """Score each input under `background` as the batch of `hmm` consumes it, so that `xs` is read once."""
        for index, x in enumerate(inputs):
            try:
                background_scores.append(background.log_likelihood(x))
            except (ValueError, TypeError) as error:
                raise add_input_index(error, index) from None
            lengths.append(len(x))
            yield x

    model_scores = hmm.log_likelihood_batch(iter_scored_inputs(), threads=threads)
    return _convert_to_bits(model_scores, background_scores), np.array(lengths, np.int64)


def _fit_window(x: Floats, y: Floats, length: float, outlier: float) -> tuple[float, float]:
    """Return the mean and standard deviation at `length`, by local linear regression. `x` is sorted."""
    size = min(len(x), max(MIN_WINDOW_SIZE, 2 * len(x) // KNOT_COUNT))
    below, above = np.searchsorted(x, length, "left"), np.searchsorted(x, length, "right")
    first = int(np.clip((below + above - size) // 2, 0, len(x) - size))
    window = slice(np.searchsorted(x, x[first], "left"), np.searchsorted(x, x[first + size - 1], "right"))
    x, y = x[window] - length, y[window]

    # Initialize with Tukey's resistant line, which is robust to outliers.
    third = len(x) // 3
    x_range = np.median(x[-third:]) - np.median(x[:third])
    slope = (np.median(y[-third:]) - np.median(y[:third])) / x_range if x_range else 0.0
    distances = abs(y - slope * x - np.median(y - slope * x))
    deviation = 1.4826 * float(np.median(distances)) or float(distances.mean())
    floor = 1e-9 * max(1.0, abs(float(np.median(y))))  # Scores this close differ only by rounding.
    is_inlier = np.zeros(len(x), dtype=bool)
    for _ in range(20):
        previous, is_inlier = is_inlier, distances <= outlier * max(deviation, floor)
        if np.array_equal(is_inlier, previous):
            break
        offsets = x - x[is_inlier].mean()
        sum_of_squares = float(offsets[is_inlier] @ offsets[is_inlier]) or math.inf
        slope = float(offsets[is_inlier] @ y[is_inlier]) / sum_of_squares
        distances = abs(y - y[is_inlier].mean() - slope * offsets)
        deviation = math.sqrt(distances[is_inlier] @ distances[is_inlier] / (is_inlier.sum() - 2))
    # Inflate the deviation by the line's standard error, which grows with the distance from the window's centre.
    centre = x[is_inlier].mean()
    return y[is_inlier].mean() - slope * centre, max(deviation, floor) * math.sqrt(1 + centre**2 / sum_of_squares)
