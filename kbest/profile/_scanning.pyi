from collections.abc import Callable, Iterator
from typing import Any, final

TYPICAL: int
IRREGULAR: int
REJECTED: int
PASSED: int
OVERFLOWED: int

def read_rows(
    items: Iterator[Any], index: int, max_length: int, convert_item: Callable[[int, Any], tuple[str, bytes]]
) -> tuple[list[Any], list[str | bytes]]: ...
def find_irregular_rows(rows: list[str | bytes], flag_table: bytes, max_length: int) -> list[int]: ...

@final
class MsvFilter:
    def __init__(self, profile: Any, code_table: bytes, is_reversed: bool) -> None: ...
    def classify_rows(self, rows: list[str | bytes], min_score: float, max_length: int) -> list[tuple[int, int]]: ...
