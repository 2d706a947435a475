"""The result of training."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from kbest._pickling.versioning import export_from
lazy from kbest.fitting.summary import format_summary


@export_from("kbest")
@dataclass(frozen=True)
class Fit[Model = Any]:
    """The result of `HMM.fit`. `print` shows a summary of it, with the parameters by state.

    Parameters
    ----------
    model : HMM
        The trained model.
    history : list of float
        The weighted log-likelihood at the start of each iteration of the best run. It is the score of the best paths
        in Viterbi training, and log P(labellings | inputs) in conditional training.
    converged : bool
        Whether training stopped because an iteration gained less than `tolerance`.
    n_parameters : int
        The number of free parameters. Zero and frozen parameters do not count, and a tied group counts once.
    n_positions : float
        The weighted total length of the inputs, without the first `lags` rows on which a `Regression` conditions.
    """

    model: Model
    history: list[float]
    converged: bool
    n_parameters: int = 0
    n_positions: float = math.nan
    _score: float | Callable[[], float] = field(default=math.nan, repr=False, compare=False)

    @property
    def log_likelihood(self) -> float:
        """The weighted sum of log P(x), or of log P(x, labelling), under `model`, for every training method."""
        if callable(score := self._score):
            object.__setattr__(self, "_score", score := score())
        return score

    @property
    def aic(self) -> float:
        """Akaike's information criterion. Among models of the same inputs, lower is better."""
        return 2 * self.n_parameters - 2 * self.log_likelihood

    @property
    def bic(self) -> float:
        """The Bayesian information criterion, which penalizes each parameter by log(`n_positions`)."""
        return math.log(self.n_positions) * self.n_parameters - 2 * self.log_likelihood

    def __str__(self) -> str:
        return format_summary(self)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_score": self.log_likelihood}
