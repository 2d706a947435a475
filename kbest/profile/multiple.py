"""Writes alignments to one profile as a multiple alignment."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator

from kbest._support.checks import check_choice
from kbest.io.alignment import convert_a2m_to_stockholm
from kbest.io.escaping import escape_control_characters
from kbest.io.output import open_output
from kbest.profile.alignments import Alignment, format_residue_range
from kbest.profile.options import ALIGNMENT_FORMATS, AlignmentFormat


def write_alignment(
    alignments: Iterable[tuple[str, Alignment]], path: str | os.PathLike[str], format: AlignmentFormat = "stockholm"
) -> None:
    """Write alignments to one profile as the rows of a multiple alignment.

    Parameters
    ----------
    alignments : iterable of (str, Alignment)
        Each becomes a row named `name/first-last`, whose description has its rank and probability.
    path : str or path-like
        The output file.
    format : {"stockholm", "a2m"}, default "stockholm"
        The file format.

    Raises
    ------
    ValueError
        If the alignments are to different profiles, or `format` is invalid.
    """
    with open_output(path) as output:
        output.writelines(format_multiple_alignment(alignments, format))


def format_multiple_alignment(alignments: Iterable[tuple[str, Alignment]], format: AlignmentFormat) -> Iterator[bytes]:
    """Yield the text of `write_alignment` in chunks."""
    check_choice("format", format, ALIGNMENT_FORMATS)
    if format == "a2m":
        yield from _format_a2m_records(alignments)
    elif text := b"".join(_format_a2m_records(alignments)):
        yield convert_a2m_to_stockholm(text)


def _format_a2m_records(alignments: Iterable[tuple[str, Alignment]]) -> Iterator[bytes]:
    name_counts: Counter[str] = Counter()
    profile = None
    for name, alignment in alignments:
        profile = profile or alignment.profile
        if alignment.profile is not profile:
            raise ValueError(f"alignments must all be to one profile, but {name!r} is aligned to another")
        name = "_".join(escape_control_characters(name).split())
        prefix = "_" * name.startswith(("#", "/"))  # Stockholm would parse these as markup.
        name = f"{prefix}{name}/{format_residue_range(alignment)}"
        name_counts[name] += 1
        name += f".{name_counts[name]}" if name_counts[name] > 1 else ""
        row = "-" * alignment.profile_start + alignment.sequence_row + "-" * (len(profile) - alignment.profile_stop)
        row = row.replace("O", "X").replace("o", "x")  # In A2M, O is not a residue.
        yield f">{name} rank={alignment.rank + 1} probability={alignment.probability:.4g}\n{row}\n".encode()
