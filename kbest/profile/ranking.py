"""The results of a search."""

import math
from typing import NamedTuple

from kbest._pickling.versioning import export_from


@export_from("kbest.profile")
class Domain(NamedTuple):
    """One domain of a `Hit`.

    Attributes
    ----------
    bits, evalue : float
        The score and the E-value that the sequence would have with only this domain.
    start, stop : int
        The 0-based, half-open interval of its best alignment, in the sequence as given.
    strand : {"+", "-"}
    profile_start, profile_stop : int
        The 0-based, half-open interval of match columns.
    """

    bits: float
    evalue: float
    start: int
    stop: int
    strand: str
    profile_start: int
    profile_stop: int


@export_from("kbest.profile")
class Hit(NamedTuple):
    """The scores of one sequence of a database.

    Attributes
    ----------
    id : str
        The name of the sequence, or its index if it has none.
    bits : float
        The log-odds against the background.
    z : float
        The number of standard deviations above the mean score of unrelated sequences.
    significant : bool
        Whether `bits` reaches the threshold of the search.
    length : int
        The length of the sequence as given, with its gaps and without its stop codon.
    position : int
        The index of the sequence in the database.
    evalue : float
        The expected number of unrelated sequences with at least this score, in a database of this size.
    domains : tuple of Domain
        Filled by `search(..., domains=True)`.
    """

    id: str
    bits: float
    z: float
    significant: bool
    length: int
    position: int
    evalue: float = math.nan
    domains: tuple[Domain, ...] = ()
