from typing import final

from kbest._support.arrays import Array
from kbest.inference.constraints import Mask
from kbest.topology.chains import Component
from kbest.topology.prediction import Prediction

MAX_UNCHUNKED_CROSSINGS: int
MIN_DUAL_HELICES: int
MIN_DUAL_PROBABILITY: float

@final
class ComponentPasses:
    def __init__(self, component: Component) -> None: ...

@final
class TopologyDecoder:
    def __init__(
        self, components: list[Component], topology_count: int, allows_signal: bool, with_posteriors: bool
    ) -> None: ...
    def decode(self, scores: Array, mask: Mask | None) -> Prediction: ...
