"""Atomic output files: a failure never leaves a partial file."""

import errno
import io
import os
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import BinaryIO, cast
lazy from compression import zstd

lazy from xopen import xopen

FilePath = str | os.PathLike[str]

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")


def to_bytes(text: str) -> bytes:
    """Encode as UTF-8, restoring any non-UTF-8 bytes of an ID from their surrogate escapes."""
    return text.encode("utf-8", "surrogateescape")


@contextmanager
def open_output(path: FilePath | None, *, inputs: Iterable[FilePath] = ()) -> Iterator[BinaryIO]:
    """Open `path` for writing bytes; None or "-" is standard output, and a name like x.gz is compressed.

    A file appears only when the block ends without an error. It keeps the permissions of the file that
    it replaces, and a symbolic link keeps pointing at it. Devices, pipes and open descriptors are written
    in place. A path that is one of `inputs` raises ValueError.
    """
    if path is None or path == "-":
        with _open_standard_output() as stream:
            yield stream
        return
    path = os.fspath(path)
    with _open_destination(path, inputs) as stream:
        if path.lower().endswith(".zst"):  # xopen writes no checksum in this format.
            with zstd.open(stream, "wb", options={zstd.CompressionParameter.checksum_flag: True}) as checksummed:
                yield cast(BinaryIO, checksummed)
        elif path.lower().endswith(COMPRESSED_SUFFIXES):
            with xopen(stream, "wb", threads=0, format=path.rpartition(".")[2].lower()) as compressed:
                yield compressed
        else:
            yield stream


@contextmanager
def _open_standard_output() -> Iterator[BinaryIO]:
    if isinstance(sys.stdout.buffer, io.RawIOBase):
        # Under PYTHONUNBUFFERED every record would cost a system call, which may be a partial write.
        with open(sys.stdout.fileno(), "w", closefd=False) as buffered, redirect_stdout(buffered):
            yield cast(BinaryIO, buffered.buffer)
    else:
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()


@contextmanager
def _open_destination(path: str, inputs: Iterable[FilePath]) -> Iterator[BinaryIO]:
    existing_stat = _stat_if_exists(path)
    if existing_stat and stat.S_ISREG(existing_stat.st_mode):
        for source in inputs:
            source_stat = _stat_if_exists(0 if source == "-" else source)
            if source_stat and os.path.samestat(existing_stat, source_stat):
                raise ValueError(f"{path} is also an input: choose a different output path")
    if not os.path.basename(path) or (
        existing_stat and (not stat.S_ISREG(existing_stat.st_mode) or _is_descriptor(path))
    ):
        with open(path, "ab") as stream:  # Appending preserves the content of a `>> log` redirection.
            yield stream
        return
    if existing_stat and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
    with _open_atomic_replacement(path, existing_stat) as stream:
        yield stream


@contextmanager
def _open_atomic_replacement(path: str, existing_stat: os.stat_result | None) -> Iterator[BinaryIO]:
    target = os.path.realpath(path)
    temporary_path = os.path.join(os.path.dirname(target), f".kbest-{os.urandom(6).hex()}.part")
    mode = stat.S_IMODE(existing_stat.st_mode) if existing_stat else 0o666
    try:
        with open(temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as stream:
            if existing_stat:
                with suppress(OSError, AttributeError):  # Not every user or system may set the group.
                    os.chown(temporary_path, -1, existing_stat.st_gid)
                os.chmod(temporary_path, mode)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(temporary_path, target)
    except BaseException as error:
        with suppress(OSError):
            os.unlink(temporary_path)
        if isinstance(error, OSError) and error.filename == temporary_path:
            error.filename = path
        raise


def _stat_if_exists(path: FilePath | int) -> os.stat_result | None:
    try:
        return os.stat(path)
    except FileNotFoundError:
        return None


def _is_descriptor(path: str) -> bool:
    """Whether a path like /dev/stdout or /dev/fd/3 names a file that the shell has already opened."""
    directory = os.path.dirname(path)
    if os.path.realpath(directory) == os.path.realpath("/dev/fd"):
        return True
    return os.path.islink(path) and _is_descriptor(os.path.join(directory, os.readlink(path)))
