"""Validates and copies the probabilities and the emissions that `HMM` receives."""

from dataclasses import replace
from typing import Any

import numpy as np

from kbest._support.arrays import Array, as_floats, as_states, check_shape, make_read_only
from kbest.definitions.alphabet import Alphabet
from kbest.definitions.transitions import SparseTransitions
from kbest.emissions.family import COMPATIBILITY_MESSAGE, Family, are_compatible, concatenate_families
from kbest.emissions.table import SUM_TOLERANCE, Table, check_probabilities


def as_probabilities(value: Any, name: str, shape: tuple[int | str, ...]) -> Array:
    return check_probabilities(as_floats(value.toarray() if hasattr(value, "tocoo") else value, name, shape), name)


def parse_emissions(value: Any, alphabet: Alphabet | None) -> tuple[Array | Family, Alphabet | None]:
    """Return a copied table or a family, and the alphabet, which a symbol family may supply."""
    if isinstance(value, (list, tuple)) and value and isinstance(value[0], Family):
        for index, family in enumerate(value):
            if not are_compatible(value[0], family):
                raise ValueError(f"emissions[{index}] must be the same family as emissions[0], {COMPATIBILITY_MESSAGE}")
        value = concatenate_families(value)
    if isinstance(value, Table):
        if alphabet and value.alphabet and alphabet.symbols != value.alphabet.symbols:
            raise ValueError(f"the model has {alphabet!r}, but its emissions are over {value.alphabet!r}")
        alphabet = alphabet or value.alphabet
        if type(value) is not Table:
            return value if value.alphabet is alphabet else replace(value, alphabet=alphabet), alphabet
        value = value.probabilities
    if not isinstance(value, Family):
        return as_probabilities(value, "emissions", ("states", len(alphabet) if alphabet else "symbols")), alphabet
    if alphabet is not None:
        raise ValueError(f"{type(value).__name__} emits numbers, so the model takes no alphabet: omit alphabet=")
    return value, None


def parse_transitions(value: Any, state_count: int) -> tuple[Any, SparseTransitions]:
    """Return a copy in the form that was passed, and the non-zero edges."""
    if hasattr(value, "tocoo"):
        check_shape(value, "transitions", (state_count, state_count))
        copied, coo = value.copy(), value.tocoo(copy=True)
        coo.sum_duplicates()
        sources, targets = (make_read_only(states.astype(np.int32)) for states in (coo.row, coo.col))
        probabilities = as_floats(coo.data, "transitions", ("E",))
        for edge in np.flatnonzero(~((probabilities >= 0) & (probabilities <= 1 + SUM_TOLERANCE)))[:1]:
            entry = f"transitions[{sources[edge]}, {targets[edge]}]"
            raise ValueError(f"{entry} is {probabilities[edge]}, which is not a probability")
    elif isinstance(value, SparseTransitions):
        sources = as_states(value.sources, "sources", state_count)
        targets = as_states(value.targets, "targets", state_count)
        check_shape(targets, "targets", sources.shape)
        probabilities = as_probabilities(value.probabilities, "probabilities", sources.shape)
        copied = SparseTransitions(sources, targets, probabilities)
    else:
        copied = as_probabilities(value, "transitions", (state_count, state_count))
        targets, sources = copied.T.nonzero()  # in the graph's edge order, which saves it a sort
        return copied, SparseTransitions(sources, targets, copied[sources, targets])
    nonzero = slice(None) if probabilities.all() else probabilities > 0
    return copied, SparseTransitions(sources[nonzero], targets[nonzero], probabilities[nonzero])
