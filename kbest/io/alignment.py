"""Reads multiple alignments through Easel, the library of HMMER.

Easel detects and parses the format. This module adds what Easel rejects: MSF, A3M, relaxed PHYLIP, the Clustal headers
of other programs, and Stockholm with invalid annotation.
"""

import io
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple
lazy from tempfile import TemporaryDirectory

lazy from pyhmmer import easel

from kbest.io.entries import normalize_text, read_prefix, split_entries
from kbest.io.fasta import Record, ThreeLinePolicy, parse_fasta_blocks
from kbest.io.output import COMPRESSED_SUFFIXES
from kbest.io.reading import get_input_name, read_blocks

FORMAT_NAMES = "Stockholm, aligned FASTA, A2M, A3M, Clustal, MSF, PHYLIP or SELEX"

# The patterns are compiled on first use, which shortens the start-up of every `kbest profile` command.
_STOCKHOLM_HEADER = rb"(?i)(?:[ \t]*(?:#[^\r\n]*+)?[\r\n])*?[ \t]*# *STOCKHOLM"
_STOCKHOLM_MARKUP = rb"\n[ \t]*#(?!=GF[ \t]+ID\b).*"
_STOCKHOLM_METADATA = rb"\n#=GF[ \t]+(AC|DE)[ \t]+(\S.*)"
_CLUSTAL_HEADER = rb"CLUSTAL|(?i:CLUSTAL|MUSCLE|PROBCONS|MSAPROBS|KALIGN|BIOPYTHON).*\n[ \t]*\n"
_PHYLIP_HEADER = rb"(?m)^[ \t]*[1-9]\d*[ \t]+[1-9]\d*(?:[ \t].*)?$"
_GAPPED_LINE = rb"[\r\n][A-Za-z]*+[.-]"
_ALIGNED_ROW = rb"[A-Za-z*?._~-]+"
_A3M_ANNOTATIONS = {"ss_pred", "ss_conf", "ss_dssp", "sa_dssp"}  # HH-suite writes these in the form of rows.
_FASTA_SUFFIXES = (".afa", ".fa", ".faa", ".fas", ".fasta", ".fna", ".mfa")
_A2M_SUFFIXES = (".a2m", ".a3m")
_A2M_INSERTS = b".abcdefghijklmnopqrstuvwxyz"
_IS_INSERT = bytes(byte in _A2M_INSERTS for byte in range(256))
_A2M_TRANSLATION = bytes.maketrans(b"Oo*", b"Xx-")  # Easel's A2M parser drops O and rejects *.


class NamedAlignment(NamedTuple):
    """The gapped `rows` of a multiple alignment. `name` is its ID, or else the stem of the file name."""

    name: str
    rows: list[Record]
    accession: str = ""
    description: str = ""


def read_alignments(path: str | os.PathLike[str]) -> Iterator[NamedAlignment]:
    """Yield the alignments of a file, which may be compressed. "-" is standard input."""
    file = Path("profile" if path == "-" else path)
    file = file.with_suffix("") if file.suffix.lower() in COMPRESSED_SUFFIXES else file
    for number, alignment in enumerate(
        _parse_alignments(read_blocks(path), get_input_name(path), file.suffix.lower()), 1
    ):
        yield alignment._replace(name=alignment.name or file.stem + (f"-{number}" if number > 1 else ""))


def read_single_alignment(path: str | os.PathLike[str]) -> NamedAlignment:
    """Return the alignment of a file that must have exactly one."""
    first, *others = islice(read_alignments(path), 2)
    if others:
        names = f"{first.name}, {others[0].name}, ..."
        raise ValueError(f"{get_input_name(path)} has several alignments ({names}): use build_all")
    return first


def convert_a2m_to_stockholm(text: bytes) -> bytes:
    """Return the rows with their insertions padded, and the match columns marked in an RF line."""
    _read_msa(text, "a2m").write(output := io.BytesIO(), "pfam")
    return output.getvalue()


def _parse_alignments(blocks: Iterator[bytes], name: str, suffix: str) -> Iterable[NamedAlignment]:
    prefix = read_prefix(blocks)
    content: Iterable[bytes] = chain([prefix], blocks)
    is_fasta = prefix.startswith(b">") or b"\0" in prefix[:64]  # The FASTA reader reports binary files and UTF-16.
    if not is_fasta and not re.match(_STOCKHOLM_HEADER, prefix):  # Those two formats are streamed.
        content = [prefix := normalize_text(b"".join(content)) + b"\n"]
    if re.match(_STOCKHOLM_HEADER, prefix):
        return (_parse_stockholm(entry, name) for entry in split_entries(content))
    if not is_fasta and not re.search(rb"\n[ \t]*>", prefix):
        return _parse_interleaved(prefix, name, suffix)
    # Gapped rows are not 3-line records, although a long gap can resemble a line of labels.
    three_line: ThreeLinePolicy = "as_letters" if re.search(_GAPPED_LINE, prefix) else "drop_labels"
    row_blocks = parse_fasta_blocks(content, name, keep_stop=True, three_line=three_line)
    rows = [row for block in row_blocks for row in block if row.id not in _A3M_ANNOTATIONS]
    return [NamedAlignment("", _pad_insertions(rows, name, suffix))]


def _parse_stockholm(entry: bytes, name: str) -> NamedAlignment:
    """Pass only the ID and the rows to Easel, which would reject the file for invalid annotation."""
    if not entry.endswith(b"//\n"):
        raise ValueError(f"{name} is truncated: each alignment must end with a line '//'")
    text = b"# STOCKHOLM 1.0" + re.sub(_STOCKHOLM_MARKUP, b"", b"\n" + entry)
    words: dict[bytes, list[str]] = {b"AC": [], b"DE": []}
    for tag, line in re.findall(_STOCKHOLM_METADATA, entry):
        words[tag] += line.decode().split()
    alignment = _parse_with_easel(text, name, "Stockholm", "stockholm")
    return alignment._replace(accession="".join(words[b"AC"][:1]), description=" ".join(words[b"DE"]))


def _parse_interleaved(text: bytes, name: str, suffix: str) -> list[NamedAlignment]:
    """Parse the formats whose lines have a name and residues."""
    if (header := re.search(rb"\bMSF: *(\d+)", text)) and b"\n//" in text:
        return [_parse_msf(text, name, int(header[1]))]
    if re.match(_PHYLIP_HEADER, text):
        starts = [header.start() for header in re.finditer(_PHYLIP_HEADER, text)]
        return [_parse_phylip(text[start:stop], name) for start, stop in zip(starts, [*starts[1:], None], strict=True)]
    with suppress(ValueError):
        return _parse_as_file(text, suffix)
    if re.match(_CLUSTAL_HEADER, text):
        # Easel requires its own header, and a conservation line after the last block.
        body = re.sub(rb"(?m)^[ \t*:.]+$", b"", text.partition(b"\n")[2])
        text = b"CLUSTAL W multiple sequence alignment\n\n" + body + b"\n\n"
        return [_parse_with_easel(text, name, "Clustal", "clustal")]
    with suppress(ValueError):  # Easel parses SELEX with spaces as gaps, but does not detect it.
        alignment = _parse_as_file(text, "", "selex")[0]
        if all(re.fullmatch(_ALIGNED_ROW, row.sequence) for row in alignment.rows):
            return [alignment]
    raise ValueError(f"{name} is not an alignment: expected {FORMAT_NAMES}")


def _parse_as_file(text: bytes, suffix: str, easel_format: Any = None) -> list[NamedAlignment]:
    """Parse a temporary file. On a file object, pyhmmer crashes if detection fails, and rejects multi-block SELEX."""
    with TemporaryDirectory() as directory:
        (path := Path(directory, f"alignment{suffix}")).write_bytes(text)
        with easel.MSAFile(path, easel_format) as file:
            if alignments := list(map(_from_msa, file)):
                return alignments
    raise ValueError("the file has no sequences")


def _parse_msf(text: bytes, name: str, column_count: int) -> NamedAlignment:
    """Convert to Stockholm, by removing rulers and spaces. GCG omits the trailing gaps of the last block's rows."""
    body = re.sub(rb"(?m)^[ \t\d]+$", b"", text.partition(b"\n//")[2]).rstrip()
    lines = [(b"".join(words[:1]), b"".join(words[1:])) for words in map(bytes.split, body.splitlines())]
    lengths: Counter[bytes] = Counter()
    for row_name, residues in lines:
        lengths[row_name] += len(residues)
    if max(lengths.values(), default=0) == column_count:
        for index in range(len(lines))[::-1]:
            row_name, residues = lines[index]
            if not row_name:
                break
            lines[index] = row_name, residues + b"." * (column_count - lengths[row_name])
    text = b"\n".join([b"# STOCKHOLM 1.0", *(b" ".join(line).strip() for line in lines), b"//\n"])
    return _parse_with_easel(text, name, "MSF", "stockholm")


def _parse_phylip(text: bytes, name: str) -> NamedAlignment:
    """Parse relaxed PHYLIP, whose names end at a space, or else the strict form, whose names have a fixed width."""
    header, *lines = text.splitlines()
    lines = [line for line in lines if line.strip()]
    row_count, column_count = map(int, header.split()[:2])
    if row_count * column_count > len(text):
        raise ValueError(f"{name} is not a valid PHYLIP alignment: too short for {row_count} rows of {column_count}")
    first_block = [line.split(None, 1) for line in lines[:row_count]]
    numbered_lines = [b"%-10d%s" % (index, words[-1]) for index, words in enumerate(first_block)]
    later_lines = [b"\n" * (index % row_count == 0) + line for index, line in enumerate(lines[row_count:])]
    with suppress(ValueError):
        rows = _from_msa(_read_msa(b"\n".join([header, *numbered_lines, *later_lines, b""]), "phylip")).rows
        names = [words[0].decode() for words in first_block]
        return NamedAlignment("", [Record(name, row.sequence) for name, row in zip(names, rows, strict=True)])
    with suppress(ValueError):
        return _parse_as_file(text, "")[0]
    with suppress(ValueError):
        return _parse_with_easel(text, name, "PHYLIP", "phylips")
    return _parse_with_easel(text, name, "PHYLIP", "phylip")


def _pad_insertions(rows: list[Record], name: str, suffix: str) -> list[Record]:
    """Align the insertions of A2M and A3M, which are in lower case and may lack the gaps in the other rows."""
    if len({len(row.sequence) for row in rows}) < 2 and suffix not in _A2M_SUFFIXES:
        if suffix not in _FASTA_SUFFIXES and _is_possibly_a3m([row.sequence for row in rows]):
            raise ValueError(f"{name} could be A3M or aligned FASTA: pass it as a file named *.a3m or *.fasta")
        return rows
    texts = [row.sequence.rstrip(b"\0").translate(_A2M_TRANSLATION) for row in rows]
    match_counts = [len(text.translate(None, _A2M_INSERTS)) for text in texts]
    if len(set(match_counts)) > 1 and suffix in _A2M_SUFFIXES:
        row, count = next(pair for pair in zip(rows, match_counts, strict=True) if pair[1] != match_counts[0])
        raise ValueError(f"{name}: {row.id!r} has {count} match columns and {rows[0].id!r} has {match_counts[0]}")
    if len(set(match_counts)) != 1 or not match_counts[0]:
        return rows
    padded = _parse_with_easel(b"".join(b">%d\n%s\n" % pair for pair in enumerate(texts)), name, "A2M", "a2m")
    return [Record(row.id, padded_row.sequence) for row, padded_row in zip(rows, padded.rows, strict=True)]


def _is_possibly_a3m(texts: list[bytes]) -> bool:
    """Return whether rows of equal length have equal insertion counts, at different positions."""
    if not texts or texts[0] in (texts[0].upper(), texts[0].lower()) or any(b"." in text for text in texts):
        return False
    patterns = {text.translate(_IS_INSERT) for text in texts}
    return len(patterns) > 1 and len({pattern.count(1) for pattern in patterns}) == 1


def _parse_with_easel(text: bytes, name: str, format_name: str, easel_format: str) -> NamedAlignment:
    try:
        return _from_msa(_read_msa(text, easel_format))
    except (ValueError, EOFError) as error:
        cause = str(error).removeprefix("Could not parse file: ")
    detail = _describe_length_mismatch(text) if easel_format in ("stockholm", "clustal") else ""
    raise ValueError(f"{name} is not a valid {format_name} alignment: {cause}{detail}")


def _describe_length_mismatch(text: bytes) -> str:
    """Name a row whose length differs from the first row's, which Easel's message does not."""
    lengths: Counter[str] = Counter()
    for row, residues in re.findall(r"\n *([^\s#/]\S*)[ \t]*(\S*)", text.decode()):
        lengths[row] += len(residues)
    rows = iter(lengths.items())
    first, width = next(rows, ("", 0))
    return next((f" ({row[:60]!r} has {n} columns and {first!r} has {width})" for row, n in rows if n != width), "")


def _read_msa(text: bytes, easel_format: Any) -> Any:
    with easel.MSAFile(io.BytesIO(text), easel_format) as file:
        if (msa := file.read()) is None:
            raise ValueError("the file has no sequences")
        return msa


def _from_msa(msa: Any) -> NamedAlignment:
    return NamedAlignment(msa.name, list(map(Record, msa.names, map(str.encode, msa.alignment), strict=True)))
