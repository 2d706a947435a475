"""Converts durations to and from the JSON model format."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import kbest.persistence.fields as fields
from kbest._support.arrays import Array
from kbest.definitions.durations import (
    MAX_DURATION,
    Duration,
    check_length_count,
    create_parametric_duration,
    get_parameters,
)
from kbest.definitions.length_families import LENGTH_FAMILIES
from kbest.definitions.tying import DurationStates
from kbest.persistence.fields import Document


def serialize_chain_durations(durations: Array | Sequence[Duration | None]) -> list[Any]:
    if isinstance(durations, np.ndarray):
        return fields.serialize_numbers(durations)
    return [None if duration is None else _serialize_duration(duration) for duration in durations]


def parse_chain_durations(items: list[Any]) -> Array | list[Duration | None]:
    if items and type(items[0]) is list:
        return fields.parse_matrix(items, "durations", len(items[0]))
    fields.check_list(items, {dict, type(None)}, "durations", "objects or null")
    check_length_count(sum(max(fields.get_field(item, "max_length", int), 0) for item in items if item is not None))
    return [None if item is None else _parse_duration(item) for item in items]


def serialize_hmm_durations(durations: tuple[DurationStates, ...]) -> list[Document]:
    return [_serialize_duration(duration) | {"states": list(states)} for states, duration in durations]


def parse_hmm_durations(items: list[Any]) -> list[DurationStates]:
    durations = []
    for item in fields.check_list(items, {dict}, "durations", "objects"):
        state_count = fields.get_field(item, "max_length", int) + 1
        states = fields.check_list(item.get("states"), {int}, "durations", "state indices", state_count)
        durations.append((tuple(states), _parse_duration({key: item[key] for key in item.keys() - {"states"}})))
    return durations


def _serialize_duration(duration: Duration) -> Document:
    if duration.family is None:
        return {"max_length": duration.size, "steps": list(map(list, duration.steps)), "leave": duration.leave}
    return {"family": duration.family, "max_length": duration.size, **get_parameters(duration)}


def _parse_duration(item: Document) -> Duration:
    size = fields.get_field(item, "max_length", int)
    if not 1 <= size <= MAX_DURATION:
        raise ValueError(f'"durations": "max_length" must be from 1 to {MAX_DURATION:,}, not {size}')
    if "family" in item:
        if (family := fields.get_field(item, "family", str)) not in LENGTH_FAMILIES:
            raise ValueError(f'"durations": "family" must be one of {", ".join(LENGTH_FAMILIES)}, not {family!r:.40}')
        names = list(LENGTH_FAMILIES[family].lower_bounds)
        fields.check_keys(item, ["family", "max_length", *names])
        values = fields.parse_numbers([item.get(name) for name in names], "durations")
        return create_parametric_duration(family, values.tolist(), size)
    fields.check_keys(item, ["max_length", "steps", "leave"])
    steps = fields.check_rows(fields.get_field(item, "steps", list), "steps", 3)
    sources, targets = (fields.parse_indices([step[end] for step in steps], "steps", size + 1) for end in (0, 1))
    probabilities = fields.parse_numbers([*(step[2] for step in steps), item.get("leave")], "durations")
    totals = np.bincount(np.append(sources, size - 1), probabilities, size)
    if not (probabilities.min() >= 0 and probabilities[-1] > 0 and np.allclose(totals, 1, rtol=0, atol=1e-6)):
        raise ValueError('"durations": the probabilities that leave each state of "steps" must sum to 1')
    *step_probabilities, leave = probabilities.tolist()
    return Duration(size, tuple(zip(sources.tolist(), targets.tolist(), step_probabilities, strict=True)), leave)
