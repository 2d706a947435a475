from typing import Any, final

from kbest._engine.trellis.trellis import ComputedSteps
from kbest._support.arrays import Array

MAX_LOGIT_EDGES: int

@final
class Logit:
    arguments: tuple[Array, Array, Array]
    def __init__(self, sources: Array, parameters: Array, log_masses: Array) -> None: ...

@final
class LogitSteps(ComputedSteps):
    logit: Logit
    covariates: Array
    base_edges: Array | None
    def __init__(
        self, logit: Logit, covariates: Array, base_edges: Array | None = None, occupancies: Array | None = None
    ) -> None: ...
    def take(self, edges: Array, axis: int) -> LogitSteps | Array: ...

def compute_logit_weights(logit: Logit, covariates: Array) -> Array: ...
def compute_log_normalizer(
    parameters: Array, covariates: Array, weights: Array, with_derivatives: bool
) -> tuple[float, Any, Any]: ...
