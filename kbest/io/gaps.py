"""Alignment gaps are not residues: they are removed before scoring, and results are mapped back to the given row."""

import copy
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kbest.errors import InvalidInputError, NoPathError

GAP_CHARACTERS = b"-."


class UngappedSequence(NamedTuple):
    """The `residues` of a row, and the position of each in that row. `positions` is None if the row has no gaps."""

    residues: bytes
    positions: NDArray[np.intp] | None

    def map_interval(self, start: int, stop: int) -> tuple[int, int]:
        """Return the interval of the row that runs from residue `start` through residue `stop - 1`."""
        if self.positions is None:
            return start, stop
        return int(self.positions[start]), int(self.positions[stop - 1]) + 1

    def find_residues(self, region: range) -> range:
        """Return the indices of the residues that lie in `region` of the row."""
        if self.positions is None:
            return region
        return range(*np.searchsorted(self.positions, [region.start, region.stop]).tolist())

    def map_error(self, error: Exception) -> Exception:
        """Return `error` with its position moved from the residues to the row, and without its index in a batch."""
        if not isinstance(error, InvalidInputError | NoPathError) or error.position is None:
            return error
        position = self.map_interval(error.position, error.position + 1)[0]
        return copy.replace(error, position=position, index=None)


def remove_gaps(row: bytes, gap_characters: bytes = GAP_CHARACTERS) -> UngappedSequence:
    if not any(character in row for character in gap_characters):  # Far faster than a copy of a chromosome.
        return UngappedSequence(row, None)
    residues = row.translate(None, gap_characters)
    return UngappedSequence(residues, np.flatnonzero(~np.isin(np.frombuffer(row, np.uint8), list(gap_characters))))
