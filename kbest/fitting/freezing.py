"""The parameters that `fit`'s `freeze` names."""

import dataclasses
from collections.abc import Iterable

import numpy as np

from kbest._support.arrays import Array, as_list
from kbest.definitions.tying import END, START, Tying
from kbest.emissions import Family
from kbest.fitting.protocol import TrainableModel

NO_TYING = Tying()


def parse_frozen_names(freeze: Iterable[str] | str, model: TrainableModel) -> frozenset[str]:
    """Validate `freeze`. A name that several columns share, such as "means", is expanded to each "COLUMN.means"."""
    names = [freeze] if isinstance(freeze, str) else as_list(freeze, "freeze")
    if not names:
        return frozenset()
    available = ["start", "transitions", *["end"] * (model.end is not None)]
    available += ["transition_coefficients"] * (model.transition_logit is not None)
    available += ["durations"] * bool(model.tying and model.tying.durations)
    available += ["emissions", *(get_parameters(model.emissions) if isinstance(model.emissions, Family) else ())]
    frozen: set[str] = set()
    for name in names:
        if not (matches := [item for item in available if name in (item, item.rpartition(".")[2])]):
            raise ValueError(f"freeze has {name!r}, but the model's parameters are {', '.join(map(repr, available))}")
        frozen.update(matches)
    return frozenset(frozen | {"transition_coefficients"} if "transitions" in frozen else frozen)


def create_frozen_tying(model: TrainableModel, frozen: frozenset[str]) -> Tying:
    """Return the model's tying, in which the start, transitions, end and emissions are also frozen if named."""
    tying, states = model.tying or NO_TYING, range(model.n_states)
    if not frozen:
        return tying
    transitions = list(tying.frozen_transitions)
    transitions += [(START, state) for state in states if "start" in frozen]
    transitions += [(state, END) for state in states if "end" in frozen]
    transitions += np.transpose(model.edges).tolist() if "transitions" in frozen else []
    is_family = isinstance(model.emissions, Family)
    freezes_emissions = "emissions" in frozen or (is_family and frozen >= get_parameters(model.emissions).keys())
    emissions = states if freezes_emissions else tying.frozen_emissions
    return Tying(tying.emissions, tying.transitions, emissions, transitions, tying.durations)


def get_parameters(family: Family) -> dict[str, Array]:
    """Return the state parameters of `family`, and the arrays that its states share."""
    fields = {field.name: getattr(family, field.name) for field in dataclasses.fields(family) if field.init}
    return family.get_state_parameters() | {name: value for name, value in fields.items() if type(value) is np.ndarray}


def restore_frozen_parameters(updated: Family, previous: Family, frozen: frozenset[str]) -> Family:
    """Return `updated` with the `frozen` parameters of `previous`."""
    values = {name: value for name, value in get_parameters(previous).items() if name in frozen}
    return updated.replace_state_parameters(values) if values else updated


def count_frozen_parameters(family: Family, frozen: frozenset[str]) -> int:
    """Return how many of `family.n_parameters` belong to the `frozen` parameters."""
    parameters = get_parameters(family).items() if frozen else ()
    return sum(
        _count_values(*find_parameter_owner(family, name), values) for name, values in parameters if name in frozen
    )


def find_parameter_owner(family: Family, name: str) -> tuple[Family, str]:
    """Return the family that has the parameter `name` as a field, and that field: "step.means" is a column's."""
    column, _, field = name.rpartition(".")
    members = {str(key): member for key, member in getattr(family, "families", {}).items()}
    return members.get(column, family), field


def _count_values(family: Family, name: str, values: Array) -> int:
    if name == "covariances":
        return values.size // values.shape[-1] * (values.shape[-1] + 1) // 2
    if name == "weights" and hasattr(family, "covariances"):  # of a mixture
        return values.size - len(values)
    if name == "probabilities" and family.get_symbol_columns():
        return int(np.count_nonzero(values) - np.count_nonzero(values.any(axis=-1)))
    return int(np.count_nonzero(values)) if name == "zero_probabilities" else values.size
