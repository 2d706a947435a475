from typing import final

from kbest._engine.trellis.trellis import Trellis

@final
class PrecisionMonitor:
    score_offset: float
    def add_chunk(self, trellis: Trellis) -> None: ...
    def check_score(self, score: float, length: int) -> None: ...
