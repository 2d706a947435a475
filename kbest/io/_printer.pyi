from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

FIELDS: tuple[str, ...]

class TemplatePrinter:
    def __init__(
        self,
        labels: Iterable[bytes],
        statistics: Sequence[str],
        *,
        before_path: str = "",
        segment: str = "",
        between_segments: str = "",
        after_path: str = "",
        between_paths: str = "",
    ) -> None: ...
    def render_paths(
        self,
        record_id: bytes | list[bytes],
        ranks: range,
        statistics: list[list[Any]],
        rows: NDArray[np.int64],
        values: list[Any] | None,
    ) -> bytes: ...
