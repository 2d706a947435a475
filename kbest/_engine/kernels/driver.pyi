from typing import final

from kbest._engine.trellis.rows import RowBuffer

@final
class RecursionDriver:
    def __new__(cls, buffer: RowBuffer | None = None) -> RecursionDriver: ...
