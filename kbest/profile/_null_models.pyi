from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from kbest._engine.trellis.trellis import Trellis
from kbest.definitions.alphabet import Alphabet

DOMAIN_DTYPE: np.dtype[np.void]

@final
class NullModels:
    def __init__(
        self, match: NDArray[np.float64], background: NDArray[np.float64], alphabet: Alphabet, symbol_table: bytes
    ) -> None: ...
    def compute_background_scores(self, sequences: list[bytes]) -> NDArray[np.float64]: ...
    def find_domains(
        self, states: NDArray[Any], sequences: list[bytes], inner_state_count: int
    ) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.intp], NDArray[np.float64]]: ...
    def compute_expected_biases(self, trellises: list[Trellis], inner_state_count: int) -> NDArray[np.float64]: ...
