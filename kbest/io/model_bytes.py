"""Reads the bytes of a model file, with a limit on its decompressed size."""

import codecs
import math
import os

from kbest.io.reading import read_blocks

_BASE_LIMIT_BYTES = 1 << 25  # A file may decompress to this size, plus _MAX_COMPRESSION_RATIO times its size.
_MAX_COMPRESSION_RATIO = 100


def read_model_bytes(path: str | os.PathLike[str]) -> bytes:
    """Return the decompressed content, without a byte-order mark."""
    limit = _BASE_LIMIT_BYTES + _MAX_COMPRESSION_RATIO * os.path.getsize(path) if os.path.isfile(path) else math.inf
    blocks = read_blocks(os.path.join(os.curdir, path) if path == "-" else path, "the file")  # never standard input
    data = bytearray(next(blocks, b"").removeprefix(codecs.BOM_UTF8))
    # Check the first block, so that a genome passed as the model is not read entirely.
    if data.startswith(b">"):
        raise ValueError("the file is FASTA, not a model: check the order of the arguments")
    if data.startswith(b"HMMER"):
        raise ValueError(
            "the file is in HMMER's format, which is for `kbest profile` and `kbest.profile.load`; "
            "for other uses, save the profile under a name that ends in .json"
        )
    if data.startswith((b"# STOCKHOLM", b"CLUSTAL")):
        raise ValueError("the file is an alignment, not a model: `kbest profile build` makes one from it")
    if b"\0" in data:
        raise ValueError("the file is binary or UTF-16, not a model: a model file must be UTF-8 text")
    for block in blocks:
        data += block
        if len(data) > limit:
            raise ValueError(f"the decompressed size exceeds {limit:,} bytes; if it is a model, decompress it first")
    return bytes(data)
