"""Escapes IDs and labels so that each occupies exactly one field of the output."""

import re

_TSV_SPECIAL = re.compile(r'[\t\n\r"]')
_BED_SPECIAL = re.compile(r"[\s\x00-\x1f\x7f]|%(?=[0-9A-Fa-f]{2})|^#|^(?:t(?=rack$)|b(?=rowser$))")
_GFF3_ID_SPECIAL = re.compile(r"[^a-zA-Z0-9.:^*$@!+_?|-]")
_GFF3_VALUE_SPECIAL = re.compile(r"[\x00-\x1f\x7f%;=&,]")


def escape_tsv_field(text: str) -> str:
    """Quote a field that contains a tab, a line break or a quote, as csv, pandas and R expect."""
    return '"' + text.replace('"', '""') + '"' if _TSV_SPECIAL.search(text) else text


def escape_bed_field(text: str) -> str:
    """Percent-encode white space, and text that would be parsed as a comment, a track line or an escape sequence."""
    return _BED_SPECIAL.sub(_percent_encode, text)


def escape_gff3_id(text: str) -> str:
    """Percent-encode a sequence ID, for column 1 and `##sequence-region`."""
    return _GFF3_ID_SPECIAL.sub(_percent_encode, text)


def escape_gff3_value(text: str) -> str:
    """Percent-encode an attribute's value."""
    return _GFF3_VALUE_SPECIAL.sub(_percent_encode, text)


def escape_control_characters(text: str) -> str:
    """Escape control characters as `repr` does, so that a terminal does not interpret them."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def _percent_encode(match: re.Match[str]) -> str:
    return "".join(f"%{byte:02X}" for byte in match[0].encode("utf-8", "surrogateescape"))
