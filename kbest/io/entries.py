"""Prepares text for the parsers of HMMER and Easel, which accept neither a byte-order mark nor CR line ends."""

import codecs
import re
from collections.abc import Iterable, Iterator
from itertools import chain

_PREFIX_BYTES = 1024
_MAX_TERMINATOR_BYTES = 1024  # of the line that ends an entry
# Text that directly follows `//` starts the next entry: the files were concatenated without a newline.
_TERMINATOR = re.compile(rb"//(?:[ \t/][^\r\n]*[\r\n]|(?=[^ \t/]))")


def read_prefix(blocks: Iterator[bytes]) -> bytes:
    """Consume and return the first blocks of a file, without its byte-order mark and leading whitespace."""
    prefix = b""
    while len(prefix) < _PREFIX_BYTES and (block := next(blocks, b"")):
        prefix = (prefix + block).removeprefix(codecs.BOM_UTF8).lstrip()
    return prefix


def normalize_text(data: bytes) -> bytes:
    """Return `data` as valid UTF-8 with LF line ends."""
    data = data if data.isascii() else data.decode("utf-8", "replace").replace("\ufeff", "").encode()
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data


def split_entries(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the normalized text up to each line `//`, and then the remainder, unless it has only comments."""
    buffer = bytearray()
    for block in chain(blocks, [b"\n"]):
        offset = max(len(buffer) - _MAX_TERMINATOR_BYTES, 0)
        buffer += block
        while terminator := _TERMINATOR.search(buffer, offset):
            start, offset = terminator.span()
            if buffer[max(start - _MAX_TERMINATOR_BYTES, 0) : start].rstrip(b" \t").endswith((b"\n", b"\r")):
                yield normalize_text(b"".join([memoryview(buffer)[:start], b"//\n"])).lstrip()
                del buffer[:offset]
                offset = 0
    remainder = normalize_text(bytes(buffer))
    if re.search(rb"(?m)^[ \t]*(?:[^\s#]|# *STOCKHOLM)", remainder):
        yield remainder
