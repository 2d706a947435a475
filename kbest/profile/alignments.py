"""Presents paths through a profile as alignments. All attributes but the scores are computed on first use."""

import functools
import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from kbest._pickling.versioning import export_from
from kbest.inference.paths import Paths
from kbest.io.escaping import escape_control_characters
from kbest.io.gaps import UngappedSequence, remove_gaps
from kbest.profile._printing import format_rows, wrap_rows
from kbest.profile.architecture import FLANK_LOOP, LocalCore
from kbest.profile.options import Mode
from kbest.profile.parameters import ProfileParameters
from kbest.profile.records import Query, get_gap_characters
from kbest.profile.residues import build_code_table
from kbest.profile.strands import orient_sequence

# `*` has no lower case. Gaps are residues only in pickles of 0.2 and 0.3.
_UNKNOWN_AS_X = bytes.maketrans(b"-.*", b"XXX")
_PICKLED_ATTRIBUTES = ("profile", "sequence", "mode", "paths", "stretch", "strand", "_gap_characters")


@export_from("kbest.profile")
class Alignments(Sequence["Alignment"]):
    """The best alignments of one sequence, in descending order of probability. `Profile.align` creates them.

    No two alignments match the same residues to the same columns.

    Attributes
    ----------
    profile : Profile
    sequence : bytes
        The sequence as given, without its stop codon.
    mode : {"local", "global"}
    paths : Paths
        The paths over the residues of `sequence[stretch]`; on the strand "-", over their reverse complement.
    stretch : slice
        The interval of `sequence` that was aligned.
    strand : {"+", "-"}
    """

    def __init__(
        self,
        profile: ProfileParameters,
        sequence: bytes,
        mode: Mode,
        paths: Paths,
        stretch: slice,
        strand: str,
        gap_characters: bytes = b"",
    ) -> None:
        self.profile = profile
        self.sequence = sequence
        self.mode = mode
        self.paths = paths
        self.stretch = stretch
        self.strand = strand
        self._gap_characters = gap_characters

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _PICKLED_ATTRIBUTES}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Discard the caches in pickles of 0.2 and 0.3, and supply the attributes that they lack."""
        state = {"stretch": slice(0, None), "strand": "+", "_gap_characters": b""} | state
        vars(self).update({name: state[name] for name in _PICKLED_ATTRIBUTES})

    def __len__(self) -> int:
        return len(self.paths)

    @overload
    def __getitem__(self, index: int) -> Alignment: ...
    @overload
    def __getitem__(self, index: slice) -> list[Alignment]: ...
    def __getitem__(self, index: int | slice) -> Alignment | list[Alignment]:
        if isinstance(index, slice):
            return [Alignment(self, rank) for rank in range(len(self))[index]]
        return Alignment(self, range(len(self))[index])

    def __iter__(self) -> Iterator[Alignment]:
        return (Alignment(self, rank) for rank in range(len(self)))

    def __repr__(self) -> str:
        return f"<{len(self)} {self.mode} alignments to {self.profile.name!r}>"

    def __str__(self) -> str:
        return self.format()

    @property
    def probabilities(self) -> NDArray[np.float64]:
        """Shape (k,): the posterior probability of each, among all alignments in `stretch` and on `strand`."""
        return self.paths.probabilities

    @property
    def mass(self) -> float:
        """The sum of `probabilities`."""
        return self.paths.mass

    @property
    def border_probabilities(self) -> NDArray[np.float64]:
        """Shape (k,): the total probability of all alignments with the same first and last residue as each."""
        if self.mode == "global":
            return np.ones(len(self))
        profile = self.profile
        core = LocalCore(profile.match, profile.transitions, profile.background, profile.alphabet)
        hmm = core.build_hmm(1 - FLANK_LOOP, multihit_probability=0)
        label = hmm.label_names.index("domain")
        matches = (np.flatnonzero(path.states < len(profile)) for path in self.paths)
        segments = [(label, positions[0], positions[-1] + 1) for positions in matches]
        return hmm.decode(self._residues).segment_probabilities(segments)

    @cached_property
    def bits(self) -> NDArray[np.float64]:
        """Shape (k,): the log-odds of each alignment against the background."""
        background = self.profile.background_hmm(self.mode).log_likelihood(self._residues)
        return (self.paths.scores - background) / math.log(2)

    @property
    def columns(self) -> NDArray[np.int32]:
        """Shape (k, len(sequence)): the match column of each position, or -1."""
        return self._convert_states_to_columns(self.paths.states)

    def format(self, name: str = "sequence", width: int = 60, domain: int | None = None) -> str:
        """Return all the alignments as text.

        Parameters
        ----------
        name, width, domain
            As in `Alignment.format`.

        Returns
        -------
        str

        Raises
        ------
        ValueError
            If `width` is less than 1.
        """
        return "\n".join(alignment.format(name, width, domain) for alignment in self)

    @cached_property
    def _ungapped(self) -> UngappedSequence:
        """The residues of `stretch`, with their positions in `sequence` if it has gaps."""
        if not self._gap_characters:
            return UngappedSequence(self.sequence[self.stretch], None)
        residues, positions = remove_gaps(self.sequence[self.stretch], self._gap_characters)
        return UngappedSequence(residues, None if positions is None else positions + self.stretch.start)

    @cached_property
    def _residues(self) -> bytes:
        """The symbols that `paths` emit."""
        return orient_sequence(self._ungapped.residues, self.strand)

    @cached_property
    def _format_arguments(self) -> tuple[bytes, bytes, bytes, bytes, bytes, bytes, bool]:
        """The arguments of `format_rows` that all the alignments share."""
        profile, text = self.profile, self._residues.translate(_UNKNOWN_AS_X)
        cases = (text.upper(), text.lower()) if profile.alphabet.ignore_case else (text, text)
        code_table, marks = _build_format_tables(profile)
        best_states, codes = self.paths[0].states.tobytes(), self._residues.translate(code_table)
        return best_states, *cases, codes, profile.consensus.encode(), marks, self.mode == "local"

    def _convert_states_to_columns(self, states: NDArray) -> NDArray[np.int32]:
        columns = np.where(states < len(self.profile), states.astype(np.int32, copy=False), np.int32(-1))
        columns = columns if self.strand == "+" else columns[..., ::-1]
        if columns.shape[-1] == len(self.sequence):
            return columns
        padded, positions = np.full((*states.shape[:-1], len(self.sequence)), -1, np.int32), self._ungapped.positions
        padded[..., self.stretch if positions is None else positions] = columns
        return padded


@export_from("kbest.profile")
class Alignment:
    """One item of `Alignments`.

    Coordinates are 0-based and half-open, and index the sequence as given, on either strand.

    Attributes
    ----------
    rank : int
        The index in its `Alignments`: 0 for the best.
    """

    def __init__(self, owner: Alignments, rank: int) -> None:
        self._owner = owner
        self.rank = rank

    def __getstate__(self) -> dict[str, Any]:
        return {"_owner": self._owner, "rank": self.rank}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._owner, self.rank = state["_owner"], state["rank"]

    def __repr__(self) -> str:
        return f"<Alignment of residues {self.start}:{self.stop} to columns {self.profile_start}:{self.profile_stop}>"

    def __str__(self) -> str:
        return self.format()

    @property
    def profile(self) -> ProfileParameters:
        """The profile that the sequence is aligned to."""
        return self._owner.profile

    @property
    def score(self) -> float:
        """ln P(sequence, alignment)."""
        return float(self._owner.paths.scores[self.rank])

    @property
    def bits(self) -> float:
        """The log-odds of this alignment against the background, without a correction for composition."""
        return float(self._owner.bits[self.rank])

    @property
    def probability(self) -> float:
        """The posterior probability, among all alignments of this domain."""
        return self._owner.paths[self.rank].probability

    @property
    def strand(self) -> str:
        """The strand: "+" for the sequence as given, "-" for its reverse complement."""
        return self._owner.strand

    @cached_property
    def columns(self) -> NDArray[np.int32]:
        """Shape (len(sequence),): the match column of each position, or -1 for an insertion, a flank or a gap."""
        return self._owner._convert_states_to_columns(self._owner.paths[self.rank].states)

    @cached_property
    def pairs(self) -> NDArray[np.intp]:
        """Shape (matches, 2): the position of each matched residue, and its column."""
        positions = np.flatnonzero(self.columns >= 0)
        return np.stack([positions, self.columns[positions]], axis=1)

    @property
    def start(self) -> int:
        """The position of the first aligned residue."""
        return self._owner._ungapped.map_interval(*self._layout[0][:2])[0]

    @property
    def stop(self) -> int:
        """The position after the last aligned residue."""
        return self._owner._ungapped.map_interval(*self._layout[0][:2])[1]

    @property
    def profile_start(self) -> int:
        """The first aligned match column."""
        return self._layout[0][2]

    @property
    def profile_stop(self) -> int:
        """The match column after the last aligned one."""
        return self._layout[0][3]

    @property
    def profile_row(self) -> str:
        """The consensus, with `.` opposite an inserted residue."""
        return self._layout[1][0].decode()

    @property
    def sequence_row(self) -> str:
        """The residues of the strand, in lower case where they are inserted, with `-` for a deleted column."""
        return self._layout[1][2].decode()

    def format(self, name: str = "sequence", width: int = 60, domain: int | None = None) -> str:
        """Return the alignment as text, with 1-based inclusive positions, which descend on the strand "-".

        Parameters
        ----------
        name : str, default "sequence"
            The label of the sequence's row.
        width : int, default 60
            The number of columns per block.
        domain : int, optional
            A domain number for the title.

        Returns
        -------
        str
            `|` marks the consensus, `+` a positive score, and `^` a difference from the best alignment.

        Raises
        ------
        ValueError
            If `width` is less than 1.
        """
        if width < 1:
            raise ValueError(f"width must be at least 1, not {width}")
        name = escape_control_characters(name)
        extent, rows = self._layout
        title = (
            f"{name}  {f'domain {domain}  ' if domain else ''}rank {self.rank + 1}  "
            f"probability {self.probability:.4g}  bits {self.bits:.2f}  "
            f"residues {format_residue_range(self)}  columns {extent[2] + 1}-{extent[3]}"
        )
        profile_name, positions = escape_control_characters(self.profile.name), self._owner._ungapped.positions
        return title + wrap_rows(extent, rows, profile_name, name, width, self.strand == "-", positions)

    @cached_property
    def _layout(self) -> tuple[tuple[int, int, int, int], tuple[bytes, bytes, bytes, bytes]]:
        """The extent and the printed rows. If there are gaps, the extent indexes the owner's `_ungapped.positions`."""
        owner = self._owner
        extent, rows = format_rows(owner.paths[self.rank].states.tobytes(), *owner._format_arguments)
        start, stop, profile_start, profile_stop = extent
        low = owner.stretch.start if owner._ungapped.positions is None else 0
        high = low + len(owner._residues)
        start, stop = (low + start, low + stop) if owner.strand == "+" else (high - stop, high - start)
        return (start, stop, profile_start, profile_stop), rows


def align_query(
    profile: ProfileParameters,
    query: Query,
    interval: tuple[int, int] | None,
    strand: str,
    k: int | None = None,
    mode: Mode = "local",
    **options: Any,
) -> Alignments:
    """Align an `interval` of `query.residues`, or all of them. `options` are passed to `HMM.decode`."""
    residue_slice = row_slice = slice(*interval or (0, None))
    gap_characters = get_gap_characters(profile.alphabet) if query.positions is not None else b""
    if interval:
        row_slice = slice(*UngappedSequence(query.residues, query.positions).map_interval(*interval))
    paths = profile.hmm(mode).decode(orient_sequence(query.residues[residue_slice], strand), k, **options)
    return Alignments(profile, query.row, mode, paths, row_slice, strand, gap_characters)


def format_residue_range(alignment: Alignment) -> str:
    """Return "first-last", 1-based, in the direction of the strand."""
    first, last = alignment.start + 1, alignment.stop
    return f"{first}-{last}" if alignment.strand == "+" else f"{last}-{first}"


@functools.lru_cache(maxsize=4)
def _build_format_tables(profile: ProfileParameters) -> tuple[bytes, bytes]:
    """Return the code table, and the mark of each (column, symbol): `|` for the consensus, `+` for a positive score."""
    marks = np.where(profile.match > profile.background, b"+", b" ")
    marks[np.arange(len(profile)), profile.match.argmax(axis=1)] = b"|"
    return build_code_table(profile.alphabet), marks.tobytes()
