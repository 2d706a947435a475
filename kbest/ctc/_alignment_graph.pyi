from typing import Any

from kbest._support.arrays import Array

BLANK_LABEL: int

class TranscriptGraph:
    def __init__(self, tokens: Any, blank: int) -> None: ...
    @property
    def n_tokens(self) -> int: ...
    def build_arrays(
        self, words: Array | None, free_ends: bool, wildcard_penalty: float
    ) -> tuple[Array, Array, Array, Array, Array, Array, Array]: ...
