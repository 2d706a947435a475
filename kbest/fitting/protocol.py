"""What training requires of a model. `kbest.HMM` implements it."""

from collections.abc import Iterable
from typing import Any, Protocol, Self

from kbest._support.arrays import Array
from kbest.definitions.tying import Tying
from kbest.emissions import Family
from kbest.emissions.emission_model import EmissionModel
from kbest.inference.constraints import Mask
lazy from kbest.emissions.transition_logit import TransitionLogit


class TrainableModel(Protocol):
    """An immutable model with start, transition, end and emission parameters. `kbest.HMM` documents the members."""

    n_states: int
    silent: Array
    start: Array
    edge_probabilities: Array
    end: Array | None
    emissions: Any
    tying: Tying | None
    emission_model: EmissionModel

    @property
    def states(self) -> tuple[Any, ...]: ...
    @property
    def edges(self) -> tuple[Array, Array]: ...
    @property
    def transitions(self) -> Any: ...
    @property
    def transition_logit(self) -> TransitionLogit | None: ...
    @property
    def stationary_distribution(self) -> Array: ...
    def replace_parameters(
        self,
        start: Array,
        transitions: Array,
        end: Array,
        emissions: Array | Family,
        transition_coefficients: Array | None = None,
        tying: Tying | None = None,
    ) -> TrainableModel: ...
    def __replace__(self, **changes: Any) -> Self: ...
    def labelling_mask(self, labelling: Any) -> Mask: ...
    def log_likelihood(self, x: Any, *, constraints: Mask | None = None) -> float: ...
    def log_likelihood_batch(self, xs: Any, *, constraints: Iterable[Any] | None, threads: int) -> Array: ...
    def decode_batch(self, xs: Any, k: int, *, constraints: Iterable[Any] | None, threads: int) -> list[Any]: ...


def check_trainable(model: object) -> None:
    if not hasattr(model, "replace_parameters"):
        raise TypeError(f"only an HMM can be trained, but hmm is a {type(model).__name__}")
