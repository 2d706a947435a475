"""Symbol distributions that are conditioned on the preceding symbols."""

import functools
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from kbest._engine.support.logarithm import log
from kbest._pickling.versioning import export_from
from kbest._support.arrays import Array, as_array
from kbest._support.checks import as_integer
from kbest.definitions.alphabet import Alphabet, as_alphabet
from kbest.emissions.family import Statistics
from kbest.emissions.safeguards import divide_or_default
from kbest.emissions.table import Table, check_distributions, sum_rows

MAX_ORDER = 24


@export_from("kbest.emissions")
@dataclass(frozen=True, eq=False)
class Markov(Table):
    """A distribution over s symbols for each of m states, conditioned on the preceding `order` symbols.

    The context may cross state boundaries. If a context symbol is ambiguous, missing or before the start of the input,
    the probability is the mean over its possible values.

    Parameters
    ----------
    probabilities : array_like of shape (m, s, ..., s) or (m, s ** order, s)
        `probabilities[state, a, b, c]` is the probability of c after a and b.
    order : int, optional
        The context length, from 0 to 24. By default it is inferred from the shape.
    alphabet : Alphabet, str or sequence of str, optional
        The symbols. By default they are those of the `HMM`.

    Raises
    ------
    ValueError
        If the shape does not match `order` and `alphabet`, or a distribution does not sum to 1.

    Examples
    --------
    >>> kbest.emissions.Markov(np.full((3, 4, 4, 4), 0.25)).order
    2
    """

    order: int = None  # type: ignore[assignment]  # inferred in __post_init__

    if TYPE_CHECKING:

        def __init__(
            self,
            probabilities: ArrayLike,
            order: int | None = None,
            *,
            alphabet: Alphabet | Iterable[str] | None = None,
        ) -> None: ...

    def __post_init__(self) -> None:
        object.__setattr__(self, "alphabet", as_alphabet(self.alphabet))
        shape = as_array(self.probabilities, "probabilities").shape
        s = len(self.alphabet) if self.alphabet else shape[-1] if shape else 0
        if self.order is None:
            object.__setattr__(self, "order", infer_order(shape, s))
        object.__setattr__(self, "order", check_order(self.order))
        shapes = ("states", *[s] * self.order, s), ("states", s**self.order, s)
        check_distributions(self._set_array("probabilities", *shapes), "probabilities")

    def read(self, x: Any, before: Array | None = None) -> Array:
        """Return the (n, order + 1) windows of codes that end at each position."""
        history = np.full(self.order, self.n_codes) if before is None else before[1:]
        codes = np.concatenate([history, super().read(x)], dtype=np.min_scalar_type(self.n_codes), casting="unsafe")
        shape = len(codes) - self.order, self.order + 1
        return np.ndarray(shape, codes.dtype, codes.tobytes(), strides=codes.strides * 2)

    def log_densities(self, x: Array) -> Array:
        cells, ambiguous = self._find_cells(x)
        densities = self._log_table.take(cells, axis=0)
        if len(ambiguous):
            windows, inverse = _find_unique_rows(x[ambiguous])
            window_indices, _, probabilities = self._expand_windows(windows)
            densities[ambiguous] = log(sum_rows(window_indices, probabilities, len(windows)))[inverse]
        return densities

    def statistics(self, x: Array, posteriors: Array) -> Statistics:
        """Return each symbol's count in each context. An ambiguous window is divided among its possible values."""
        cells, ambiguous = self._find_cells(x)
        size = len(self._table)
        cells[ambiguous] = size
        counts = sum_rows(cells, posteriors, size + 1)[:size]
        if len(ambiguous):
            windows, inverse = _find_unique_rows(x[ambiguous])
            window_indices, cells, probabilities = self._expand_windows(windows)
            weights = sum_rows(inverse, posteriors[ambiguous], len(windows))
            totals = sum_rows(window_indices, probabilities, len(windows))
            counts += sum_rows(cells, probabilities * divide_or_default(weights, totals, 0.0)[window_indices], size)
        return (self._distribute_marginal_counts(counts).T.reshape(self.probabilities.shape),)

    def sample(self, states: Array, generator: np.random.Generator) -> Array:
        s, context_count = self.n_symbols, self.n_symbols**self.order
        cumulative = self.probabilities.cumsum(axis=-1)
        bounds = (cumulative / cumulative[..., -1:]).ravel().data
        random_prefixes = [int(generator.integers(s ** (self.order - t))) * s**t for t in range(self.order)]
        codes, context = [], 0
        for t, (state, uniform) in enumerate(zip(states.tolist(), generator.random(len(states)).tolist(), strict=True)):
            row = (state * context_count + context + (random_prefixes[t] if t < self.order else 0)) * s
            codes.append(bisect_right(bounds, uniform, row, row + s) - row)
            context = (context * s + codes[-1]) % context_count
        return np.array(codes)

    @functools.cached_property
    def _table(self) -> Array:
        """(cells, states) probabilities, where a cell is a context and a symbol.

        After the full table come its marginals over the first 1, 2, ..., `order` symbols of the context. They serve
        the start of an input, which would otherwise take up to s ** order cells per position.
        """
        tables = [np.ascontiguousarray(self.probabilities.reshape(len(self), -1).T)]
        for _ in range(self.order):
            tables.append(tables[-1].reshape(self.n_symbols, -1, len(self)).mean(axis=0))
        return np.concatenate(tables)

    @functools.cached_property
    def _log_table(self) -> Array:
        return log(self._table)

    @functools.cached_property
    def _offsets(self) -> Array:
        """The first cell of each table in `_table`, and then the number of cells."""
        return np.cumsum([0, *(self.n_symbols**length for length in range(self.order + 1, 0, -1))])

    @functools.cached_property
    def _members(self) -> Array:
        """(codes, symbols): whether each code, including that of a missing symbol, can be each symbol."""
        s = self.n_symbols
        return np.vstack([np.eye(s), *([self.alphabet.members()] if self.alphabet else []), np.ones(s)]) > 0

    def _find_cells(self, windows: Array) -> tuple[Array, Array]:
        """Return each window's cell, and the indices of the windows that match several cells. Their cell is 0."""
        cells, is_ambiguous = np.zeros(len(windows), np.intp), np.zeros(len(windows), bool)
        for codes in windows.T:
            cells *= self.n_symbols
            cells += codes
            is_ambiguous |= codes >= self.n_symbols
        ambiguous = np.flatnonzero(is_ambiguous)
        if len(ambiguous):
            offsets, suffixes = self._strip_unknown_prefixes(windows[ambiguous])
            is_resolved = suffixes.max(axis=1) < self.n_symbols
            cells[ambiguous] = is_resolved * (offsets + suffixes @ self.n_symbols ** np.arange(self.order, -1, -1))
            ambiguous = ambiguous[~is_resolved]
        return cells, ambiguous

    def _strip_unknown_prefixes(self, windows: Array) -> tuple[Array, Array]:
        """Return the offset of each window's marginal table, and the windows with 0 for their leading wildcards."""
        is_stripped = np.logical_and.accumulate(self._members.all(axis=1)[windows], axis=1)
        is_stripped[:, -1] = False
        return self._offsets[is_stripped.argmin(axis=1)], np.where(is_stripped, 0, windows)

    def _expand_windows(self, windows: Array) -> tuple[Array, Array, Array]:
        """Return, for each cell that a window matches, the window's index, the cell, and its (states,) probability."""
        offsets, windows = self._strip_unknown_prefixes(windows)
        window_indices, cells = np.arange(len(windows)), np.zeros(len(windows), np.intp)
        for codes in windows.T:
            context_counts = np.bincount(window_indices)
            parents, symbols = np.nonzero(self._members[codes[window_indices]])
            window_indices, cells = window_indices[parents], cells[parents] * self.n_symbols + symbols
        cells += offsets[window_indices]
        return window_indices, cells, self._table[cells] / context_counts[window_indices, None]

    def _distribute_marginal_counts(self, counts: Array) -> Array:
        """Return the full table's counts, after dividing each marginal cell's among the cells that it averages."""
        offsets, s = self._offsets, self.n_symbols
        if counts[offsets[1] :].any():
            ratios = np.zeros((1, len(self)))
            for level in range(self.order, 0, -1):
                cells = slice(offsets[level], offsets[level + 1])
                ratios = np.tile((ratios + divide_or_default(counts[cells], self._table[cells], 0.0)) / s, (s, 1))
            counts[: offsets[1]] += ratios * self._table[: offsets[1]]
        return counts[: offsets[1]]


def infer_order(shape: tuple[int, ...], symbol_count: int) -> int:
    """Return the lowest order whose probabilities can have this shape."""
    orders = (order for order in range(MAX_ORDER + 1) if shape[1:] == (symbol_count**order, symbol_count))
    return next(orders, max(len(shape) - 2, 0))


def check_order(order: int) -> int:
    return as_integer(order, "order", 0, MAX_ORDER)


def _find_unique_rows(windows: Array) -> tuple[Array, Array]:
    """Return the distinct rows, and each row's index among them."""
    keys = windows.view(f"V{windows[0].nbytes}").ravel()
    _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return windows[first_indices], inverse
