"""Reads the `.model` syntax of Phobius and TMHMM: blocks of `name { statement; ... }`."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from kbest.building.builder import ModelBuilder
from kbest.building.numbering import Name
from kbest.definitions.alphabet import PROTEIN, Alphabet
from kbest.models.hmm import HMM

_TOKEN_PATTERN = re.compile(r"[{};:]|[^{};: \t\f\v]+")
_SUM_TOLERANCE = 1e-4  # The files print about six digits.
_STATE_KEYS = {"trans", "tied_trans", "only", "tied_letter", "letter", "label", "end", "type"}
_TRAINING_KEYS = {"fix_trans", "fix_letter"}


class _Statement(NamedTuple):
    line: int
    tokens: list[str]

    def create_error(self, message: str) -> ValueError:
        return ValueError(f"line {self.line}: {message}")

    def get_single_token(self) -> str:
        if len(self.tokens) != 1:
            raise self.create_error(f"expected one value, not {len(self.tokens)}")
        return self.tokens[0]

    def parse_number(self, token: str) -> float:
        try:
            value = float(token)
        except ValueError:
            value = math.nan
        if not 0 <= value < math.inf:
            raise self.create_error(f"expected a number of at least 0, not {token!r:.40}")
        return value

    def parse_entries(self) -> dict[str, float | None]:
        """Parse entries of the forms `name`, `name: probability` and `name: probability: count`."""
        entries: dict[str, float | None] = {}
        tokens = self.tokens[::-1]
        while tokens:
            name = tokens.pop()
            numbers: list[float] = []
            while len(tokens) >= 2 and tokens[-1] == ":" and len(numbers) < 2:
                tokens.pop()
                numbers.append(self.parse_number(tokens.pop()))
            if name == ":":
                raise self.create_error("unexpected ':'")
            if name in entries:
                raise self.create_error(f"{name!r} is listed twice")
            entries[name] = numbers[0] if numbers else None
        return entries

    def parse_distribution(self) -> dict[str, float]:
        probabilities = {}
        for name, probability in self.parse_entries().items():
            if probability is None:
                raise self.create_error(f"{name!r} has no probability")
            probabilities[name] = probability
        total = sum(probabilities.values())
        if abs(total - 1) > _SUM_TOLERANCE:
            raise self.create_error(f"the probabilities sum to {total:.7g}, not 1")
        return probabilities


class _Block(NamedTuple):
    line: int
    statements: dict[str, _Statement]

    def parse_flag(self, key: str, default: bool) -> bool:
        statement = self.statements.get(key)
        return default if statement is None else statement.parse_number(statement.get_single_token()) != 0

    def is_silent(self) -> bool:
        letter = self.statements.get("letter")
        if letter is not None and letter.get_single_token() != "NULL":
            raise letter.create_error("only `letter NULL` is supported; specify emissions with `only`")
        return letter is not None or not self.parse_flag("type", True)


def parse_block_model(text: str) -> HMM:
    """Return the model, with its tied and frozen parameters. Distributions are rescaled to sum to exactly 1."""
    blocks = _parse_blocks(text)
    for name in ("header", "begin"):
        if name not in blocks:
            raise ValueError(f"not a model: it is not JSON, and has no `{name}` block")
    alphabet = _parse_alphabet(blocks.pop("header"))
    for name, block in blocks.items():
        for key, statement in block.statements.items():
            if key not in _STATE_KEYS | _TRAINING_KEYS:
                raise statement.create_error(f"unknown statement {key!r:.40} in {name!r}")
    builder = ModelBuilder(alphabet)
    # `begin` is a state only if it is the target of a transition.
    is_begin_reachable = any(
        "begin" in block.statements["trans"].tokens for block in blocks.values() if "trans" in block.statements
    )
    _add_states(builder, blocks)
    if is_begin_reachable:
        builder.add_state("begin", final=False)
        builder.add_transition(builder.START, "begin", 1.0)
    _add_transitions(builder, blocks, "begin" if is_begin_reachable else builder.START)
    return builder.build(normalise=True)


def _tokenize(text: str) -> Iterator[tuple[int, str]]:
    # Not str.splitlines, which also breaks at Latin-1's 0x85, in the middle of a comment.
    for line_number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        for token in _TOKEN_PATTERN.findall(line.partition("#")[0]):
            yield line_number, token


def _parse_blocks(text: str) -> dict[str, _Block]:
    blocks: dict[str, _Block] = {}
    tokens = _tokenize(text)
    for line, name in tokens:
        if name == ";":
            continue
        if next(tokens, (line, ""))[1] != "{" or name in "{}:":
            expected = "`name {`" if blocks else "a model, in JSON or in blocks of `name { ... }`"
            raise ValueError(f"line {line}: expected {expected}, not {name!r:.40}")
        if name in blocks:
            raise ValueError(f"line {line}: {name!r} was already defined on line {blocks[name].line}")
        blocks[name] = _Block(line, _parse_statements(tokens, line, name))
    return blocks


def _parse_statements(tokens: Iterator[tuple[int, str]], first_line: int, name: str) -> dict[str, _Statement]:
    statements: dict[str, _Statement] = {}
    current: _Statement | None = None
    for line, token in tokens:
        if token == "}":
            return statements
        if token == "{":
            break
        if token == ";":
            current = None
        elif current is not None:
            current.tokens.append(token)
        elif token in statements:
            raise ValueError(f"line {line}: {name!r} has a duplicate {token!r} statement")
        else:
            current = statements[token] = _Statement(line, [])
    raise ValueError(f"line {first_line}: the block {name!r} has no closing brace")


def _parse_alphabet(header: _Block) -> Alphabet:
    if "alphabet" not in header.statements:
        raise ValueError(f"line {header.line}: the header has no alphabet")
    symbols = header.statements["alphabet"].get_single_token()
    wildcards = header.statements["wildcards"].get_single_token() if "wildcards" in header.statements else ""
    # Real proteins contain residue codes that these files do not list, such as O and *.
    ambiguity = dict(PROTEIN.ambiguity) if sorted(symbols) == sorted(PROTEIN.symbols) else {}
    ambiguity.update({letter: symbols for letter in wildcards if letter not in symbols})
    characters = symbols + wildcards
    return Alphabet(symbols, ambiguity, ignore_case=characters.isascii() and characters == characters.upper())


def _resolve_ties(blocks: dict[str, _Block], key: str) -> dict[str, str]:
    """Map each block to the one that defines its values, at the end of its chain of `key` statements."""
    representatives = {name: name for name, block in blocks.items() if key not in block.statements}
    for name in blocks:
        visited = set()
        while name not in representatives:
            visited.add(name)
            statement = blocks[name].statements[key]
            name = statement.get_single_token()
            if name not in blocks:
                raise statement.create_error(f"the state {name!r} is undefined")
            if name in visited:
                raise statement.create_error(f"{name!r} is tied to itself, through `{key}`")
        representatives.update(dict.fromkeys(visited, representatives[name]))
    return representatives


def _get_required_statement(blocks: dict[str, _Block], name: str, key: str) -> _Statement:
    if key not in blocks[name].statements:
        raise ValueError(f"line {blocks[name].line}: {name!r} has no `{key}` statement")
    return blocks[name].statements[key]


def _add_states(builder: ModelBuilder, blocks: dict[str, _Block]) -> None:
    representatives = _resolve_ties(blocks, "tied_letter")
    rows: dict[str, dict[str, float]] = {}
    for name, block in blocks.items():
        if name == "begin":
            continue
        if block.is_silent():
            builder.add_state(name, final=block.parse_flag("end", True))
            continue
        representative = representatives[name]
        if representative not in rows:
            rows[representative] = _get_required_statement(blocks, representative, "only").parse_distribution()
        label = block.statements["label"].get_single_token() if "label" in block.statements else None
        builder.add_state(name, rows[representative], label, final=block.parse_flag("end", True))
        builder.tie_emissions(representative, name)
        if block.parse_flag("fix_letter", False):
            builder.freeze_emissions(name)


def _add_transitions(builder: ModelBuilder, blocks: dict[str, _Block], begin: Name) -> None:
    representatives = _resolve_ties(blocks, "tied_trans")
    rows: dict[str, list[float]] = {}
    for name, block in blocks.items():
        if name != "begin" and not block.statements.keys() & {"trans", "tied_trans"}:
            continue  # a terminal state
        source = begin if name == "begin" else name
        statement, representative = _get_required_statement(blocks, name, "trans"), representatives[name]
        if representative not in rows:
            rows[representative] = list(
                _get_required_statement(blocks, representative, "trans").parse_distribution().values()
            )
        targets = statement.parse_entries()
        if len(targets) != len(rows[representative]):
            raise statement.create_error(
                f"{len(targets)} transitions are tied to the {len(rows[representative])} of {representative!r}"
            )
        for index, (target, probability) in enumerate(zip(targets, rows[representative], strict=True)):
            if target not in blocks:
                raise statement.create_error(f"the transition target {target!r} is undefined")
            frozen = block.parse_flag("fix_trans", False)
            builder.add_transition(source, target, probability, tie=(representative, index), frozen=frozen)
