"""Alphabets: from text or tokens to integer codes."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, SupportsBytes

import numpy as np
lazy from numpy.typing import ArrayLike

from kbest._pickling.versioning import export_from
from kbest._support.arrays import INPUT_NAME, Array, as_array
from kbest._support.checks import check_ordered
from kbest.errors import InvalidInputError

_AMINO_ACIDS = "ACDEFGHIKLMNPQRSTVWY"
# Aliases that files use for a stop, a gap or a masked base: (required symbols, optional symbols, aliases).
_ALIASES = [
    (set(_AMINO_ACIDS), set("BJOUXZ*"), {".": "*", "-": "X"}),
    (set("ACG"), set("TUN"), dict.fromkeys("Xx-.", "N")),
]


@export_from("kbest")
class Alphabet:
    """The symbols of an HMM, in the order of its emission columns.

    Parameters
    ----------
    symbols : str or iterable of str
        A string of one-character symbols, or a list of tokens.
    ambiguity : mapping of str to iterable of str, optional
        Ambiguity codes, each with the symbols that it represents. Their integer codes follow the symbols'. With
        ambiguity codes, an amino-acid alphabet also reads `.` as `*` and `-` as `X`, and a nucleotide alphabet reads
        `X`, `-` and `.` as `N`.
    ignore_case : bool, default False
        Whether upper and lower case are the same symbol.

    Raises
    ------
    ValueError
        If a symbol is empty or repeated, or an ambiguity code represents an unknown symbol.

    Examples
    --------
    >>> kbest.Alphabet("HT", {"?": "HT"}).encode("TH?").tolist()
    [1, 0, 2]
    """

    def __init__(
        self, symbols: Iterable[str], ambiguity: Mapping[str, Iterable[str]] | None = None, ignore_case: bool = False
    ) -> None:
        check_ordered(symbols, "an alphabet")
        if not isinstance(ambiguity, Mapping | None) or not all(isinstance(key, str) for key in ambiguity or ()):
            raise TypeError(f"ambiguity must map letters to symbols, like {{'N': 'ACGT'}}, not {ambiguity!r:.60}")
        symbol_list = list(symbols)
        for index, symbol in enumerate(symbol_list):
            if not isinstance(symbol, str) or not symbol:
                raise ValueError(f"alphabet[{index}] is {symbol!r}, but symbols must be non-empty strings")
        if not symbol_list:
            raise ValueError("the alphabet is empty")
        self._symbols = tuple(map(str, symbol_list))
        self._ambiguity = {
            key: _as_members(value) for key, value in (ambiguity or {}).items() if key not in symbol_list
        }
        self._ignore_case = bool(ignore_case)

        self._codes: dict[str, int] = {}
        for code, symbol in enumerate([*self._symbols, *self._ambiguity]):
            for variant in {symbol, symbol.lower(), symbol.upper()} if ignore_case else {symbol}:
                if self._codes.setdefault(variant, code) != code:
                    raise ValueError(f"the alphabet lists {symbol!r} twice")
        for letter, members in self._ambiguity.items():
            if not members or len(set(members)) < len(members) or not set(members) <= set(self._symbols):
                raise ValueError(f"{letter!r} must represent distinct symbols of the alphabet, not {members!r}")
        for required, optional, aliases in _ALIASES:
            if self._ambiguity and required <= set(self._symbols) <= required | optional:
                alias_codes = {
                    variant: self._codes[canonical]
                    for variant, canonical in aliases.items()
                    if canonical in self._codes
                }
                self._codes = alias_codes | self._codes
        self._has_only_characters = all(len(symbol) == 1 for symbol in self._symbols)
        self._dtype = np.dtype(np.uint8 if len(self._symbols) + len(self._ambiguity) <= 256 else np.int32)

    @property
    def symbols(self) -> tuple[str, ...]:
        """The symbols, without the ambiguity codes."""
        return self._symbols

    @property
    def ambiguity(self) -> Mapping[str, Sequence[str]]:
        """The symbols that each ambiguity code represents."""
        return frozendict(self._ambiguity)

    @property
    def ignore_case(self) -> bool:
        """Whether upper and lower case are the same symbol."""
        return self._ignore_case

    def with_symbols(self, extra: Iterable[str]) -> Alphabet:
        """Return this alphabet with more symbols.

        Parameters
        ----------
        extra : str or iterable of str
            The symbols to append. An ambiguity code among them becomes an ordinary symbol.

        Returns
        -------
        Alphabet

        Raises
        ------
        ValueError
            If a symbol is already in the alphabet.
        """
        return Alphabet([*self._symbols, *extra], self._ambiguity, self._ignore_case)

    def encode(self, x: ArrayLike | Iterable[str] | SupportsBytes) -> Array:
        """Convert a sequence to integer codes.

        Parameters
        ----------
        x : str, bytes, iterable of str, or array_like of int
            Text, tokens, or integer codes, which are only validated.

        Returns
        -------
        ndarray, shape (n,)
            The codes: uint8, or int32 if there are more than 256.

        Raises
        ------
        InvalidInputError
            If a symbol or code is not in the alphabet.
        """
        return self._encode_sequence(x)

    def _encode_sequence(self, x: Any) -> Array:
        if hasattr(x, "__bytes__") and not hasattr(x, "__array__"):  # such as Biopython's Seq
            x = bytes(x)
        if isinstance(x, bytes | bytearray):
            try:
                x = x.decode()
            except UnicodeDecodeError as error:
                position = len(x[: error.start].decode())
                raise InvalidInputError(f"byte {x[error.start]:#x}", position, "is not valid UTF-8") from None
        if isinstance(x, str):
            return self._encode_text(x)
        if not hasattr(x, "__array__"):
            check_ordered(x, "an input")
            x = list(x)
        tokens = x if isinstance(x, list) else np.asarray(x)
        if getattr(tokens, "ndim", 1) != 1 or not len(tokens) or not isinstance(tokens[0], str | bytes):
            return check_codes(tokens, len(self._tokens))
        if isinstance(tokens[0], bytes):
            tokens = [token.decode() if isinstance(token, bytes) else token for token in tokens]
        try:
            return np.fromiter(map(self._codes.__getitem__, tokens), self._dtype, len(tokens))
        except KeyError as error:
            raise self._create_symbol_error(error.args[0], list(tokens).index(error.args[0])) from None

    def decode(self, codes: ArrayLike) -> str | list[str]:
        """Convert integer codes to symbols.

        Parameters
        ----------
        codes : array_like of int, shape (n,)

        Returns
        -------
        str or list of str
            Text, or a list if any token of the alphabet is longer than one character.

        Raises
        ------
        InvalidInputError
            If a code is out of range.
        """
        tokens = self._tokens
        codes = check_codes(codes, len(tokens))
        if self._has_only_characters and len(letters := "".join(tokens)) == len(tokens):
            return codes_to_string(codes, letters)
        return [tokens[code] for code in codes.tolist()]

    def members(self) -> Array:
        """Return the symbols of each ambiguity code as a matrix.

        Returns
        -------
        ndarray, shape (ambiguity codes, symbols)
            1 where the code represents the symbol, and 0 elsewhere.
        """
        rows = [[symbol in members for symbol in self._symbols] for members in map(set, self._ambiguity.values())]
        return np.array(rows, float).reshape(len(rows), len(self))

    def ascii_codes(self) -> list[int]:
        """Return the lookup table from bytes to codes.

        Returns
        -------
        list of int
            The code of each of the 256 byte values, or -1 if it is not in the alphabet.
        """
        return [
            self._codes.get(chr(byte), -1) if byte < 128 and self._has_only_characters else -1 for byte in range(256)
        ]

    @functools.cached_property
    def _tokens(self) -> tuple[str, ...]:
        """The token of each code."""
        return (*self._symbols, *self._ambiguity)

    @functools.cached_property
    def _translation(self) -> bytes:
        return bytes(code % 256 for code in self.ascii_codes())

    def _encode_text(self, text: str) -> Array:
        if not self._has_only_characters:
            raise InvalidInputError("the alphabet has multi-character tokens: pass a list of tokens, not a string")
        if text.isascii() and len(self._tokens) < 256:
            codes = text.encode().translate(self._translation)
            if (position := codes.find(255)) >= 0:
                raise self._create_symbol_error(text[position], position)
            return np.frombuffer(codes, np.uint8)
        return self.encode(list(text))

    def _create_symbol_error(self, symbol: Any, position: int) -> ValueError:
        symbol_repr = repr(str(symbol) if isinstance(symbol, str) else symbol)
        symbol_text = f" {''.join(self._symbols)!r}" if self._has_only_characters and len(self) <= 40 else ""
        is_text = self._has_only_characters and isinstance(symbol, str) and len(symbol) > 1
        advice = ": pass one input as a string, and several to a batch method" if is_text else ""
        return InvalidInputError(
            f"the symbol {symbol_repr:.60}", position, f"is not in the alphabet{symbol_text}{advice}"
        )

    def __getstate__(self) -> dict[str, Any]:
        return {"_symbols": self._symbols, "_ambiguity": self._ambiguity, "_ignore_case": self._ignore_case}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Alphabet.__init__(self, state["_symbols"], state["_ambiguity"], state["_ignore_case"])

    def __len__(self) -> int:
        return len(self._symbols)

    def __iter__(self) -> Iterator[str]:
        return iter(self._symbols)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Alphabet) and self._get_key() == other._get_key()

    def __hash__(self) -> int:
        return hash(self._get_key())

    def _get_key(self) -> tuple[Any, ...]:
        return self._symbols, tuple(self._ambiguity.items()), self._ignore_case

    def __repr__(self) -> str:
        return (
            f"Alphabet({''.join(self._symbols)!r})"
            if self._has_only_characters
            else f"<Alphabet of {len(self)} tokens>"
        )


def as_alphabet(value: Alphabet | Iterable[str] | None) -> Alphabet | None:
    return value if isinstance(value, Alphabet | None) else Alphabet(value)


def _as_members(value: Iterable[str]) -> Sequence[str]:
    """Return single-character members as a string, so that equal alphabets compare equal."""
    members = tuple(sorted(value) if isinstance(value, set | frozenset) else value)
    return "".join(members) if all(isinstance(symbol, str) and len(symbol) == 1 for symbol in members) else members


def check_codes(x: Any, code_count: int) -> Array:
    """Return validated integer codes of shape (n,). Shape (n, 1), as hmmlearn uses, is also accepted."""
    codes = as_array(x, INPUT_NAME)
    if codes.ndim == 2 and codes.shape[1] == 1:
        codes = codes[:, 0]
    if codes.ndim != 1:
        raise InvalidInputError(f"the input must be one sequence of symbols, but it has shape {codes.shape}")
    if not len(codes):
        return np.zeros(0, np.uint8)
    if codes.dtype.kind not in "iu":
        raise InvalidInputError(f"codes must be integers, but the input has dtype {codes.dtype}")
    if codes.min() < 0 or codes.max() >= code_count:
        position = int(np.argmax((codes < 0) | (codes.astype(np.uint64) >= code_count)))
        raise InvalidInputError(f"the code {codes[position]}", position, f"is outside 0 to {code_count - 1}")
    return codes.astype(np.uint8 if code_count <= 256 else np.int32)


def codes_to_string(codes: Array, characters: str) -> str:
    """Return the string of `characters[code]` for each code."""
    if codes.dtype == np.uint8 and characters.isascii():
        return codes.tobytes().translate(characters.encode()[:256].ljust(256)).decode("ascii")
    code_points = np.array([ord(letter) for letter in characters], "<u4")
    return code_points[codes].tobytes().decode("utf-32-le", "surrogatepass")


DNA = Alphabet(
    "ACGT",
    {
        "N": "ACGT", "U": "T", "R": "AG", "Y": "CT", "S": "CG", "W": "AT", "K": "GT", "M": "AC",
        "B": "CGT", "D": "AGT", "H": "ACT", "V": "ACG",
    },
    ignore_case=True,
)  # fmt: skip

PROTEIN = Alphabet(
    _AMINO_ACIDS, {"B": "DN", "Z": "EQ", "J": "IL", **dict.fromkeys("XUO*", _AMINO_ACIDS)}, ignore_case=True
)

_DNA_CHARACTERS = bytes(letter for letter, code in enumerate(DNA.ascii_codes()) if code >= 0)
_MIN_DNA_LENGTH = 20
_DNA_SAMPLE_LENGTH = 100_000


def is_mostly_bases(sequence: bytes) -> bool:
    """Return whether at least 90% of the residues, excluding gaps and unknowns, are in ACGTUN."""
    residues = sequence.translate(None, b"-.~_?Xx*")
    return bool(residues) and 10 * len(residues.translate(None, b"ACGTUNacgtun")) <= len(residues)


def check_not_dna(sequence: bytes) -> None:
    """Reject nucleotides as a protein model's input, where every base would be read as an amino acid."""
    if len(sequence) < _MIN_DNA_LENGTH or sequence[:_MIN_DNA_LENGTH].translate(None, _DNA_CHARACTERS):
        return
    prefix = sequence[:_DNA_SAMPLE_LENGTH].upper().replace(b"U", b"T")
    base_count = sum(base in prefix for base in b"ACGT")
    if base_count > 2 and not prefix.translate(None, _DNA_CHARACTERS) and is_mostly_bases(prefix):
        raise InvalidInputError("the model is for proteins, but the sequence is DNA or RNA: translate it first")
