"""The result types of `predict`."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kbest._pickling.versioning import export_from
from kbest.topology.labels import OUTSIDE, PERIPLASM, STRAND, find_cleavage, find_crossings, find_first_side


@export_from("kbest.topology")
@dataclass(frozen=True)
class Topology:
    """A labelling, with the posterior probability of all labellings that have the same `key`.

    Positions are 0-based and half-open, and index the input sequence including any gaps.

    Attributes
    ----------
    labelling : str
        One label for each position.
    helices : tuple of (int, int)
        The (start, stop) of each transmembrane helix.
    n_terminus : {"i", "o", "p"}
        The side of the mature N-terminus. Only a barrel has "p".
    signal_peptide : bool
        Whether there is a signal peptide.
    cleavage : int or None
        The position at which the signal peptide stops, or None if there is none.
    probability : float
        The posterior probability of the topology.
    """

    labelling: str
    helices: tuple[tuple[int, int], ...]
    n_terminus: str
    signal_peptide: bool
    cleavage: int | None
    probability: float

    @staticmethod
    def from_labelling(labelling: str, probability: float) -> Topology:
        """Derive the other fields from a labelling.

        Parameters
        ----------
        labelling : str
            One of `LABELS` for each position.
        probability : float
            The probability to store.

        Returns
        -------
        Topology
        """
        cleavage = find_cleavage(labelling)
        # Only a sequence that ends inside its signal peptide has no side.
        side = find_first_side(labelling) or OUTSIDE
        return Topology(labelling, find_crossings(labelling), side, cleavage is not None, cleavage, probability)

    @property
    def strands(self) -> tuple[tuple[int, int], ...]:
        """The (start, stop) of each strand of a barrel."""
        return find_crossings(self.labelling, STRAND)

    @property
    def key(self) -> tuple[bool, str, int]:
        """The tuple (signal peptide, first side, helix or strand count). Strands that start outside have side "op"."""
        side = OUTSIDE + PERIPLASM if self.strands and self.n_terminus == OUTSIDE else self.n_terminus
        return self.signal_peptide, side, len(self.helices or self.strands)

    def to_dict(self) -> dict[str, Any]:
        """Convert the fields to JSON-serializable values.

        Returns
        -------
        dict
            The attributes and `strands`, by name.
        """
        return {
            "labelling": self.labelling,
            "helices": [list(helix) for helix in self.helices],
            "strands": [list(strand) for strand in self.strands],
            "n_terminus": self.n_terminus,
            "signal_peptide": self.signal_peptide,
            "cleavage": self.cleavage,
            "probability": self.probability,
        }


@export_from("kbest.topology")
@dataclass(frozen=True)
class Prediction(Topology):
    """The most probable `Topology` of a protein, and its alternatives.

    Attributes
    ----------
    alternatives : tuple of Topology
        The next most probable topologies, in descending order.
    dual : bool
        Whether there are 3 helices or more and, with signal peptides disabled, the top two topologies are the two
        orientations of 3 helices or more, each with probability 0.1 or more.
    posteriors : dict of str to ndarray of shape (n,), or None
        The probability of each label at each position, if requested. It is 0 at a gap.
    signal_probability : float or None
        The probability of a signal peptide, over all topologies.
    cleavage_probability : float or None
        The probability of a signal peptide that stops exactly at `cleavage`, or None if none is predicted.
    """

    alternatives: tuple[Topology, ...] = ()
    dual: bool = False
    posteriors: dict[str, np.ndarray] | None = field(default=None, repr=False, compare=False)
    signal_probability: float | None = None
    cleavage_probability: float | None = None

    def to_dict(self) -> dict[str, Any]:
        """Convert the fields to JSON-serializable values.

        Returns
        -------
        dict
            The attributes and `strands`, by name, without `posteriors`.
        """
        return super().to_dict() | {
            "signal_probability": self.signal_probability,
            "cleavage_probability": self.cleavage_probability,
            "dual": self.dual,
            "alternatives": [alternative.to_dict() for alternative in self.alternatives],
        }
