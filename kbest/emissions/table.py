"""A table of symbol probabilities."""

import functools
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import numpy as np

from kbest._engine.support.logarithm import log
from kbest._pickling.versioning import export_from
from kbest._support.arrays import Array, as_array_with_mask, is_array, is_masked, raise_on_invalid
from kbest._support.checks import check_length, check_ordered
from kbest._support.predicates import is_in_range
from kbest.definitions.alphabet import Alphabet, as_alphabet, check_codes
from kbest.emissions.family import Family, Statistics
from kbest.emissions.safeguards import Safeguards, divide_or_default
from kbest.errors import InvalidInputError
lazy from kbest._engine.forward_backward.sampling import draw_from_rows

SUM_TOLERANCE = 1e-5


@export_from("kbest.emissions")
@dataclass(frozen=True, eq=False)
class Table(Family):
    """A categorical distribution over symbols for each state.

    An `HMM` also accepts the array itself, and its `emissions` attribute is that array.

    Parameters
    ----------
    probabilities : array_like, shape (states, symbols)
        The probability of each symbol in each state.
    alphabet : Alphabet, str or list of str, optional
        The symbols. Without it, an input consists of integer codes.

    Raises
    ------
    ValueError
        If `probabilities` has the wrong shape, or a value outside [0, 1].
    """

    probabilities: Any
    _: KW_ONLY
    alphabet: Alphabet | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "alphabet", as_alphabet(self.alphabet))
        n_symbols = len(self.alphabet) if self.alphabet else "symbols"
        check_probabilities(self._set_array("probabilities", ("states", n_symbols)), "probabilities")

    @classmethod
    def from_validated(cls, probabilities: Array, alphabet: Alphabet | None) -> Self:
        """Wrap a model's own array without validating or copying it.

        Parameters
        ----------
        probabilities : ndarray, shape (states, symbols)
            Validated, read-only probabilities.
        alphabet : Alphabet or None
            The symbols.

        Returns
        -------
        Table
        """
        table = cls.__new__(cls)
        vars(table).update(probabilities=probabilities, alphabet=alphabet)
        return table

    @property
    def n_symbols(self) -> int:
        """The number of symbols, without ambiguity codes."""
        return self.probabilities.shape[-1]

    @property
    def n_codes(self) -> int:
        """The number of symbols and ambiguity codes. A missing symbol has the code `n_codes`."""
        return self.n_symbols + (len(self.alphabet.ambiguity) if self.alphabet else 0)

    @property
    def n_parameters(self) -> int:
        return int(np.count_nonzero(self.probabilities) - np.count_nonzero(self.probabilities.any(axis=-1)))

    @property
    def supports(self) -> tuple[int]:
        return (self.n_codes,)

    def read(self, x: Any, before: Array | None = None) -> Array:
        return encode_symbols(self.alphabet, self.n_codes, x)

    def get_symbol_columns(self) -> dict[int, Alphabet | None]:
        return {0: self.alphabet}

    def compute_moments(self) -> tuple[Array, Array]:
        """Symbols have no mean or variance, so both are NaN."""
        return np.full((len(self), 1), np.nan), np.full((len(self), 1), np.nan)

    def log_densities(self, x: Array) -> Array:
        return log(np.hstack([self.code_probabilities, np.ones((len(self), 1))]).T[self.as_block(x)])

    def statistics(self, x: Array, posteriors: Array) -> Statistics:
        return (self.to_symbol_counts(sum_rows(self.as_block(x), posteriors, self.n_codes + 1)),)

    def updated(self, statistics: Statistics, safeguards: Safeguards) -> Self:
        return replace(self, probabilities=safeguards.probabilities(statistics[0], self.probabilities))

    def sample(self, states: Array, generator: np.random.Generator) -> Array:
        rows = np.ascontiguousarray(states, np.int32)
        return draw_from_rows(np.cumsum(self.probabilities, axis=1), rows, generator.bit_generator).astype(np.int64)

    def expected_statistics(self, source: Self) -> Statistics:
        return (source.probabilities,)

    @functools.cached_property
    def code_probabilities(self) -> Array:
        """The (states, codes) probabilities. That of an ambiguity code is the sum over its members."""
        table = self.probabilities
        if not (self.alphabet and self.alphabet.ambiguity):
            return table
        # A matrix product would round differently on each CPU.
        return np.hstack([table, *(table[:, row > 0].cumsum(axis=1)[:, -1:] for row in self.alphabet.members())])

    def to_symbol_counts(self, counts: Array) -> Array:
        """Distribute each ambiguity code's count over its members, in proportion to their probabilities.

        Parameters
        ----------
        counts : ndarray, shape (codes, states)
            The count of each code.

        Returns
        -------
        ndarray, shape (states, symbols)
        """
        unambiguous, ambiguous = counts[: self.n_symbols].T, counts[self.n_symbols : self.n_codes]
        if not self.alphabet or not ambiguous.any():
            return unambiguous
        per_probability = divide_or_default(ambiguous, self.code_probabilities.T[self.n_symbols :], 0.0)
        return unambiguous + self.probabilities * (per_probability.T @ self.alphabet.members())

    def as_block(self, x: Array) -> Array:
        return x


def encode_symbols(alphabet: Alphabet | None, n_codes: int, x: Any) -> Array:
    """Validate the input `x` and return its codes. A missing symbol has the code `n_codes`."""
    if not is_array(x):
        check_ordered(x, "an input")
    if hasattr(x, "__len__") and getattr(x, "ndim", None) != 0:
        check_length(len(x))
    if alphabet is None and isinstance(x, str | bytes | bytearray):
        raise InvalidInputError("this HMM has no alphabet, so its input must be integer codes, not text")
    if not hasattr(x, "__len__") and not hasattr(x, "__array__"):
        x = list(x)
    if is_array(x) or is_masked(x):
        x, missing = as_array_with_mask(x, "the input")
        if missing is not None:
            return _encode_with_missing(alphabet, n_codes, x, missing)
    codes = alphabet.encode(x) if alphabet else check_codes(x, n_codes)
    check_length(len(codes))
    return codes


def _encode_with_missing(alphabet: Alphabet | None, n_codes: int, x: Array, missing: Array) -> Array:
    """Replace masked values by a valid symbol before encoding, so that errors report the original positions."""
    placeholder = alphabet.symbols[0] if alphabet and x.dtype.kind in "OSU" else 0
    codes = encode_symbols(alphabet, n_codes, np.where(missing, placeholder, x))
    return np.where(missing.ravel(), n_codes, codes.astype(np.int32))


def check_probabilities(array: Array, name: str) -> Array:
    if not is_in_range(array, 0, 1 + SUM_TOLERANCE):
        raise_on_invalid(array, ~((array >= 0) & (array <= 1 + SUM_TOLERANCE)), name, "which is not a probability")
    return array


def check_distributions(array: Array, name: str) -> None:
    """Raise ValueError unless `array` holds probabilities that sum to 1 along its last axis."""
    sums = check_probabilities(array, name).sum(axis=-1)
    raise_on_invalid(sums, abs(sums - 1) > SUM_TOLERANCE, f"the sum of {name}", "not 1")


def check_row_sums(name: str, sums: Array, exempt: Array, state_names: Sequence[object], note: str = "") -> None:
    """Raise ValueError for the first state that is not `exempt` and whose row of `name` does not sum to 1."""
    if is_in_range(sums, 1 - SUM_TOLERANCE, 1 + SUM_TOLERANCE):
        return
    for row in np.flatnonzero((abs(sums - 1) > SUM_TOLERANCE) & ~exempt)[:1].tolist():
        state = "" if state_names[row] == row else f" (state {state_names[row]!r})"
        raise ValueError(f"{name} row {row}{state}{note} sums to {sums[row]:.9g}, not 1")


def sum_rows(indices: Array, rows: Array, size: int) -> Array:
    """Return the (size, width) sums of `rows`, grouped by `indices`."""
    return np.stack([np.bincount(indices, column, size) for column in rows.T], axis=1, dtype=float)
