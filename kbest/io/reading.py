"""Reads the bytes of a file or of standard input, compressed or not. All readers use it."""

import io
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from typing import cast

lazy from xopen import xopen

BLOCK_BYTES = 1 << 18
# Text is read as it is, whatever its suffix, which also avoids importing xopen. "BZh" starts bzip2.
_TEXT_START = re.compile(rb"[>{#]|\xef\xbb\xbf|(?!BZh)[\t-\r -~]{4}")


def get_input_name(path: str | os.PathLike[str]) -> str:
    return "standard input" if path == "-" else os.fspath(path)


def read_blocks(path: str | os.PathLike[str], name: str | None = None) -> Iterator[bytes]:
    """Yield the content as it arrives. "-" is standard input.

    Corrupt compressed data raises ValueError. The message uses `name`, if given, instead of the path.
    """
    source = sys.stdin.fileno() if path == "-" else path
    with open(source, "rb", closefd=path != "-") as file, ExitStack() as stack:
        stream: io.BufferedIOBase = file
        if not _TEXT_START.match(file.peek(4)):
            stream = cast(io.BufferedIOBase, stack.enter_context(xopen(file, "rb", threads=0)))
        try:
            if stream is not file and not file.peek(1):  # The gzip module would treat this as valid and empty.
                raise EOFError("the file is empty")
            while block := stream.read1(BLOCK_BYTES):
                yield block
        except MemoryError:
            raise
        except Exception as error:  # Each decompressor has its own exception class.
            raise ValueError(f"{name or get_input_name(path)} is corrupt or truncated: {error}") from error
