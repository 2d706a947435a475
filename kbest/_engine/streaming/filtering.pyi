from typing import final

import numpy as np
from numpy.typing import NDArray

from kbest._engine.trellis.graph import Graph
from kbest._engine.trellis.trellis import Trellis

@final
class ForwardPass:
    def __init__(self, graph: Graph, semiring: int) -> None: ...

@final
class Filter:
    def __init__(self, graph: Graph) -> None: ...
    def feed(self, trellis: Trellis) -> None: ...
    def compute_distribution(self) -> NDArray[np.float64]: ...

def compute_filtered(trellis: Trellis, by_label: bool) -> NDArray[np.float64]: ...
def compute_forward_increments(trellis: Trellis) -> NDArray[np.float64]: ...
