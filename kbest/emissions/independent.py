"""A family for each column."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from kbest._pickling.versioning import export_from
from kbest._support.arrays import Array
from kbest.definitions.alphabet import Alphabet
from kbest.emissions.columnwise import ColumnProduct
from kbest.emissions.family import Family, Statistics, are_compatible
from kbest.emissions.observations import Support
from kbest.emissions.safeguards import Safeguards
from kbest.emissions.schema import as_column_keys
from kbest.emissions.table import Table, check_distributions


@export_from("kbest.emissions")
@dataclass(frozen=True, eq=False)
class Independent(ColumnProduct):
    """One univariate family for each column. The columns are independent given the state.

    A state parameter is named by its column and its field, such as "step.means".

    Parameters
    ----------
    families : mapping of str or int to Family, or list of Family
        The family of each column, by name or by index. A list is for the columns 0, 1, and so on. A `Table` is a
        categorical column. The attribute is a read-only mapping.

    Raises
    ------
    TypeError
        If a value is not a family.
    ValueError
        If the families differ in their number of states, or one has several columns or depends on preceding rows.

    Examples
    --------
    >>> from kbest.emissions import Gamma, Independent, VonMises
    >>> family = Independent({"step": Gamma([0.1, 2], shapes=1), "angle": VonMises([3, 0], concentrations=1)})
    >>> kbest.HMM([[0.9, 0.1], [0.1, 0.9]], family).column_names
    ('step', 'angle')
    """

    families: Mapping[str | int, Any]  # of Family; the fields of its subclasses stay accessible without a cast

    if TYPE_CHECKING:

        def __init__(self, families: Mapping[Any, Family] | Sequence[Family]) -> None: ...

    def __post_init__(self) -> None:
        if not isinstance(self.families, Mapping | frozendict | Sequence) or not self.families:
            raise TypeError(f"families must be a non-empty dict or list of families, not {self.families!r:.80}")
        families = dict(enumerate(self.families) if isinstance(self.families, Sequence) else self.families)
        keys = as_column_keys(list(families), "the keys of families")
        for key, family in families.items():
            if not isinstance(family, Family):
                raise TypeError(f"families[{key!r}] must be a Family, not {family!r:.80}")
            is_nested = isinstance(family, Independent)
            if family.n_tracks != 1 or is_nested or type(family).read not in (Family.read, Table.read):
                cause = "must have one column, and must not depend on preceding rows"
                raise ValueError(f"families[{key!r}], a {type(family).__name__}, {cause}")
            if isinstance(family, Table):
                check_distributions(family.probabilities, f"families[{key!r}].probabilities")
        if len(sizes := set(map(len, families.values()))) > 1:
            raise ValueError(f"the families must have the same number of states, not {sorted(sizes)}")
        object.__setattr__(self, "families", frozendict(zip(keys, families.values(), strict=True)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Independent) and list(self.families.items()) == list(other.families.items())

    @property
    def n_tracks(self) -> int:
        return len(self.families)

    @property
    def n_parameters(self) -> int:
        return sum(family.n_parameters for family in self._members)

    @property
    def column_keys(self) -> tuple[str | int, ...]:
        return tuple(self.families)

    @property
    def supports(self) -> tuple[Support, ...]:
        return tuple(family.supports[0] for family in self._members)

    def get_symbol_columns(self) -> dict[int, Alphabet | None]:
        return {column: family.alphabet for column, family in enumerate(self._members) if isinstance(family, Table)}

    def updated(self, statistics: Statistics, safeguards: Safeguards) -> Independent:
        families, remaining = {}, iter(statistics)
        rounding = np.full(safeguards.scale.shape, safeguards.rounding)
        for column, (key, family) in enumerate(self.families.items()):
            frozen = frozenset(name.removeprefix(f"{key}.") for name in safeguards.frozen)
            floors = Safeguards(safeguards.pseudocount, safeguards.scale[column, None], rounding[column, None], frozen)
            part = tuple(itertools.islice(remaining, self._statistic_counts[column]))
            families[key] = family.updated(part, floors)
        updated = object.__new__(Independent)
        vars(updated).update(
            families=frozendict(families), _statistic_counts=self._statistic_counts, _state_count=len(self)
        )
        return updated

    def sample(self, states: Array, generator: np.random.Generator) -> Array:
        return np.column_stack([family.sample(states, generator) for family in self._members])

    def expected_statistics(self, source: Independent) -> Statistics:
        pairs = zip(self._members, source._members, strict=True)
        return self._combine_statistics([family.expected_statistics(other) for family, other in pairs])

    def compute_moments(self) -> tuple[Array, Array]:
        return _stack_moments(family.compute_moments() for family in self._members)

    def mix_moments(self, weights: Array) -> tuple[Array, Array]:
        return _stack_moments(family.mix_moments(weights) for family in self._members)

    def get_state_parameters(self) -> dict[str, Array]:
        return {
            f"{key}.{name}": rows
            for key, family in self.families.items()
            for name, rows in family.get_state_parameters().items()
        }

    def replace_state_parameters(self, parameters: Mapping[str, Array]) -> Self:
        changes: dict[str, dict[str, Array]] = {str(key): {} for key in self.families}
        for full_name, rows in parameters.items():
            key, _, name = full_name.rpartition(".")
            changes[key][name] = rows
        items = self.families.items()
        return type(self)({key: family.replace_state_parameters(changes[str(key)]) for key, family in items})

    def _has_same_structure(self, other: Self) -> bool:
        return self.column_keys == other.column_keys and all(
            map(are_compatible, self._members, other._members, strict=True)
        )

    def _compute_column_densities(self, column: int, values: Array) -> Array:
        return np.array(self._members[column].log_densities(self._as_member_block(column, values)), float)

    def _compute_column_statistics(self, column: int, values: Array, posteriors: Array) -> Statistics:
        return self._members[column].statistics(self._as_member_block(column, values), posteriors)

    def _combine_statistics(self, parts: list[Any]) -> Statistics:
        return tuple(itertools.chain.from_iterable(parts))

    def _as_member_block(self, column: int, values: Array) -> Array:
        return values.astype(np.intp) if isinstance(self._members[column], Table) else values[:, None]

    @functools.cached_property
    def _members(self) -> tuple[Any, ...]:
        return tuple(self.families.values())

    @functools.cached_property
    def _statistic_counts(self) -> list[int]:
        """The number of arrays in each column's statistics."""
        values, posteriors = np.ones(1), np.ones((1, len(self)))
        return [len(self._compute_column_statistics(column, values, posteriors)) for column in range(self.n_tracks)]


def _stack_moments(parts: Iterable[tuple[Array, Array]]) -> tuple[Array, Array]:
    means, variances = map(np.hstack, zip(*parts, strict=True))
    return means, variances
