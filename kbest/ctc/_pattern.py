"""Compiles a regular expression to the Chain of the CTC alignments whose text matches it."""

import functools
import re

import interegular
import numpy as np
from interegular.fsm import State, TransitionKey
from interegular.patterns import InvalidSyntax, Unsupported

from kbest._support.arrays import Array
from kbest.models.chain import Chain

# Valid syntax that interegular interprets differently from `re`, and the replacement of each.
_UNSUPPORTED_SYNTAX = {
    r"\(\?[=!]": "omit the lookahead",
    r"\(\?#": "omit the comment",
    r"(?:[*+?]|\{[\d,]+\})\+": "omit the + of the possessive quantifier",
    r"\{\}": r"write \{\}",
    r"\[\^?\]": r"write \] for a ] in a character class",
}
# The last two alternatives skip escapes and character classes, whose contents are not operators.
_SYNTAX_SCANNER = re.compile(
    "|".join([*(f"({syntax})" for syntax in _UNSUPPORTED_SYNTAX), r"\\.", r"\[(?:\\.|[^]\\])*\]"]), re.DOTALL
)


@functools.lru_cache(maxsize=8)
def build_pattern_chain(pattern: str, symbols: tuple[str, ...], blank: int) -> Chain:
    """Return a chain with one path for each matching alignment. Its labels are the symbols' indices.

    An emitting state is a pair of an automaton state and the symbol that led to it. It continues with any other symbol
    through two chains of silent states, which collect the lower and the higher symbols, so the edges are linear in the
    number of symbols.
    """
    table, is_final = _build_automaton(pattern, symbols, blank)
    if not is_final.any():
        raise ValueError(f"no sequence of symbols matches the pattern {pattern!r}")
    origins, arc_symbols = np.nonzero(table >= 0)
    keys, arc_targets = np.unique(table[origins, arc_symbols] * len(symbols) + arc_symbols, return_inverse=True)
    nodes, state_symbols = np.divmod(keys, len(symbols))
    m = len(keys)
    states = np.arange(m)
    prefixes, suffixes = states + m, states + 2 * m  # silent
    linked = np.flatnonzero(nodes[:-1] == nodes[1:])
    edges = [
        (states, states),
        (states, prefixes),
        (states, suffixes),
        (prefixes[linked], prefixes[linked + 1]),
        (suffixes[linked + 1], suffixes[linked]),
    ]
    arc_keys, padded_nodes = origins * len(symbols) + arc_symbols, np.append(nodes, -1)
    lower, higher = np.searchsorted(keys, arc_keys) - 1, np.searchsorted(keys, arc_keys, side="right")
    for silent_states, neighbours in ((prefixes, lower), (suffixes, higher)):
        exists = padded_nodes[neighbours] == origins
        edges.append((silent_states[neighbours[exists]], arc_targets[exists]))
    sources, targets = np.concatenate(edges, axis=1)
    start, end = np.full((2, 3 * m), -np.inf)
    start[arc_targets[origins == 0]] = end[states[is_final[nodes]]] = 0
    labels = np.tile(state_symbols, 3)
    return Chain.from_edges(
        sources,
        targets,
        np.zeros(len(sources)),
        n_states=3 * m,
        start=start,
        end=end,
        silent=np.arange(3 * m) >= m,
        labels=labels,
        columns=labels,
        blank_label=blank,
    )


def _check_syntax(pattern: str) -> None:
    for match in _SYNTAX_SCANNER.finditer(pattern):
        if match.lastindex:
            cure = list(_UNSUPPORTED_SYNTAX.values())[match.lastindex - 1]
            raise ValueError(
                f"the pattern {pattern!r} has an unsupported element, {match[0]!r} at position {match.start()}: {cure}"
            )


def _expand_shorthands(pattern: str, symbols: tuple[str, ...]) -> str:
    r"""Replace each class that uses \w, \d or \s by the characters that it matches: interegular's are ASCII only."""
    characters = sorted(set("".join(symbols)))

    def expand_class(match: re.Match[str]) -> str:
        if not re.search(r"\\[dswDSW]", match[0]):
            return match[0]
        members = "".join(filter(re.compile(match[0]).fullmatch, characters))
        return f"[{re.escape(members)}]" if members else f"[^{re.escape(''.join(characters))}]"

    return _SYNTAX_SCANNER.sub(expand_class, pattern)


def _build_automaton(pattern: str, symbols: tuple[str, ...], blank: int) -> tuple[Array, Array]:
    """Return a deterministic automaton that starts in state 0: (states, symbols) successors or -1, and final flags."""
    try:
        re.compile(pattern)
        _check_syntax(pattern)
        automaton = interegular.parse_pattern(_expand_shorthands(pattern, symbols)).to_fsm()
    except (re.PatternError, InvalidSyntax) as error:
        raise ValueError(f"the pattern {pattern!r} is not a valid regular expression: {error}") from None
    except Unsupported as error:
        raise ValueError(
            f"the pattern {pattern!r} has an unsupported element, {error}: omit anchors such as ^ and $, since the "
            "full text must match, and write characters without \\u escapes"
        ) from None
    class_indices: dict[tuple[TransitionKey, ...], int] = {}  # symbols whose characters the pattern treats alike
    symbol_classes = [
        class_indices.setdefault(tuple(map(automaton.alphabet.__getitem__, symbol)), len(class_indices))
        for symbol in (*symbols[:blank], "", *symbols[blank + 1 :])
    ]
    states, state_indices, rows = [automaton.initial], {automaton.initial: 0}, []
    for source in states:  # a breadth-first search
        row = []
        for characters in class_indices:
            target: State | None = source
            for character in characters:
                target = None if target is None else automaton.map.get(target, {}).get(character)
            if target is not None and state_indices.setdefault(target, len(states)) == len(states):
                states.append(target)
            row.append(-1 if target is None else state_indices[target])
        rows.append(row)
    return np.array(rows)[:, symbol_classes], np.array([state in automaton.finals for state in states])
