"""Reads and writes the profiles of HMMER3 and Pfam through pyhmmer, as NumPy arrays."""

import functools
import io
import os
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple
lazy from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import NDArray
lazy from pyhmmer import easel, plan7

from kbest.definitions.alphabet import DNA, PROTEIN, Alphabet
from kbest.io.entries import read_prefix, split_entries
from kbest.io.escaping import escape_control_characters
from kbest.io.output import COMPRESSED_SUFFIXES
from kbest.io.reading import get_input_name, read_blocks

_LEADING_COMMENTS = re.compile(rb"\A(?:#.*\s+)+")  # HMMER misreads the header after a short comment.
CUTOFFS = ("gathering", "trusted", "noise")

# pyhmmer can set these fields only through `HMM.__setstate__`. The flags are p7H_STATS, p7H_COMPO, and so on.
_STATE_FIELDS = {  # metadata key: state key, flag, dtype
    "statistics": ("evparam", 1 << 7, np.float32),
    "composition": ("compo", 1 << 14, np.float32),
    "alignment_map": ("map", 1 << 8, np.intc),
    "checksum": ("checksum", 1 << 15, np.uint32),
}


class HmmerModel(NamedTuple):
    """`match` has shape (length, symbols). `transitions` has shape (length + 1, 7): MM, MI, MD, IM, II, DM, DD.

    `metadata` has the optional fields of the file: "accession", "description", the `CUTOFFS`, "max_length" (MAXL),
    "checksum" (CKSUM), "composition" (COMPO), "alignment_map" (MAP: 0, then the 1-based column of each node),
    and "statistics" (STATS: the location and slope of the MSV, Viterbi and Forward null distributions).
    """

    name: str
    alphabet: Alphabet
    match: NDArray[np.float64]
    transitions: NDArray[np.float64]
    background: NDArray[np.float64]
    metadata: dict[str, Any]


class NotHmmerError(ValueError):
    """The file is in none of HMMER's formats."""


def is_hmmer_name(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).lower().endswith(tuple(f".hmm{suffix}" for suffix in ("", *COMPRESSED_SUFFIXES)))


def read_hmmer_models(path: str | os.PathLike[str]) -> Iterator[HmmerModel]:
    """Yield each model of a text or binary file, which may be compressed. "-" is standard input.

    Insert emissions are omitted: HMMER also scores an inserted residue as background.
    """
    name, blocks = get_input_name(path), read_blocks(path)
    prefix = read_prefix(blocks)
    blocks = chain([prefix], blocks)
    model_count = 0
    if not prefix.startswith(b"{"):  # Loading a JSON profile does not import pyhmmer.
        for entry in [b"".join(blocks)] if b"\0" in prefix else split_entries(blocks):
            # On a file object with an unknown header, pyhmmer reads freed memory. On a path it does not.
            with TemporaryDirectory() as directory:
                (entry_path := Path(directory, "entry.hmm")).write_bytes(_LEADING_COMMENTS.sub(b"", entry))
                try:
                    file = plan7.HMMFile(entry_path)
                except ValueError, EOFError:
                    if not model_count:
                        break
                    problem = f"model {model_count + 1} has no header"
                    raise ValueError(f"{name} is not a valid HMMER3 file: {problem}") from None
                for model in _parse_models(file, name):
                    model_count += 1
                    yield model
    if not model_count:
        raise NotHmmerError(f"{name} is not a HMMER3 file: it has no 'HMMER3' header")


def write_hmmer_model(model: HmmerModel, output: BinaryIO) -> None:
    """Write `model` in the text format."""
    to_pyhmmer(model).write(text := io.BytesIO())
    output.write(text.getvalue())


def to_pyhmmer(model: HmmerModel) -> Any:
    """Return `model` as a `pyhmmer.plan7.HMM`."""
    name = "_".join(escape_control_characters(model.name).split()) or "profile"  # HMMER reads one word.
    hmm: Any = plan7.HMM(_create_easel_alphabet(model.alphabet), len(model.match), name)
    match, metadata = np.asarray(hmm.match_emissions), model.metadata
    match[0, 0], match[1:] = 1, model.match
    np.asarray(hmm.insert_emissions)[:] = model.background
    np.asarray(hmm.transition_probabilities)[:] = model.transitions
    hmm.set_composition()
    hmm.set_consensus(None)
    hmm.accession, hmm.description = metadata.get("accession"), metadata.get("description")
    for cutoff in CUTOFFS:
        setattr(hmm.cutoffs, cutoff, metadata.get(cutoff))

    state = hmm.__getstate__() | {"max_length": metadata.get("max_length", -1)}
    for key, (state_key, flag, dtype) in _STATE_FIELDS.items():
        if key in metadata:
            values = np.array(metadata[key], dtype)
            state[state_key] = values.ravel() if values.ndim else values.item()
            state["flags"] |= flag
    result = plan7.HMM(hmm.alphabet, hmm.M, name)
    result.__setstate__(state)
    return result


def digitize_sequences(sequences: Iterable[bytes], alphabet: Alphabet) -> list[Any]:
    """Return a `pyhmmer.easel.DigitalSequence` for each of the ungapped `sequences`, named by its index."""
    easel_alphabet, table = _create_easel_alphabet(alphabet), build_easel_code_table(alphabet)
    return [
        easel.DigitalSequence(easel_alphabet, name=str(index), sequence=sequence.translate(table))
        for index, sequence in enumerate(sequences)
    ]


@functools.cache
def build_easel_code_table(alphabet: Alphabet) -> bytes:
    """Return Easel's digital code of each byte. A character that Easel lacks becomes the unknown residue."""
    symbols = "ACDEFGHIKLMNPQRSTVWY-BJZOUX*~" if alphabet == PROTEIN else "ACGT-RYMKSWHBVDN*~"
    codes = {symbol: code for code, symbol in enumerate(symbols)}
    codes = {"U": codes["T"], "X": len(symbols) - 3, ".": codes["-"], "_": codes["-"]} | codes
    return bytes(codes.get(chr(byte).upper(), codes["X"]) for byte in range(256))


def _create_easel_alphabet(alphabet: Alphabet) -> Any:
    return easel.Alphabet.amino() if alphabet == PROTEIN else easel.Alphabet.dna()


def _parse_models(file: Any, name: str) -> Iterator[HmmerModel]:
    try:
        with file:
            if (first := file.read()) is None:  # pyhmmer reports a missing `//` as the end of the file.
                raise ValueError("a model is truncated")
            yield from map(_from_pyhmmer, chain([first], file))
    except (ValueError, EOFError) as error:
        raise ValueError(f"{name} is not a valid HMMER3 file: {str(error).strip()}") from error


def _from_pyhmmer(hmm: Any) -> HmmerModel:
    if not (hmm.alphabet.is_amino() or hmm.alphabet.is_nucleotide()):
        raise ValueError(f"the alphabet of the model {hmm.name!r} must be protein, DNA or RNA")
    hmm.creation_time = None  # `__getstate__` would parse the DATE line, which is free text.
    state = hmm.__getstate__()
    metadata = {
        "accession": hmm.accession,
        "description": hmm.description,
        "max_length": state["max_length"] if state["max_length"] > 0 else None,
        **{cutoff: getattr(hmm.cutoffs, cutoff) for cutoff in CUTOFFS},
    }
    for key, (state_key, flag, dtype) in _STATE_FIELDS.items():
        if state["flags"] & flag:
            metadata[key] = np.array(state[state_key], dtype).tolist()
    if "statistics" in metadata:
        metadata["statistics"] = np.reshape(metadata["statistics"], (3, 2)).tolist()
    return HmmerModel(
        hmm.name,
        PROTEIN if hmm.alphabet.is_amino() else DNA,
        np.array(hmm.match_emissions, dtype=float)[1:],
        np.array(hmm.transition_probabilities, dtype=float),
        np.array(plan7.Background(hmm.alphabet).residue_frequencies, dtype=float),
        {key: value for key, value in metadata.items() if value is not None},
    )
