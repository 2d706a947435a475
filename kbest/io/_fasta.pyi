from collections.abc import Callable
from typing import Any, final

@final
class FastaParser:
    title: bytes
    header_count: int
    def __init__(
        self,
        record_type: type[tuple[str, bytes]],
        keep_stop: bool,
        comment_characters: bytes,
        strip_labels: Callable[[str, bytes, int], bytes] | None,
    ) -> None: ...
    def feed(self, block: bytes) -> list[Any]: ...
    def close(self) -> Any: ...

def ends_with_dot_stop(sequence: bytes) -> bool: ...
