"""The stated limits, and the memory check made before large work starts."""

from kbest._support.machine import get_available_memory

MAX_STATES = 10_000_000
MAX_COLUMNS = 1_000_000_000  # of a Chain's scores
ROW_MAXIMUM = -(2**31)  # as a Chain's column, the maximum of each row; an invalid index into any array of scores
MAX_EDGES = 1_000_000_000
MAX_LENGTH = 10**11
MAX_SCORE = 1e38  # log scores of a Chain must be below it, so that no sum overflows
MAX_PATHS = 1_000_000_000  # returned by one call; k itself may be larger where fewer paths exist
MAX_PATHS_WITHIN = 1_000_000  # for `within` with no k

_UNCHECKED_BYTES = 128 << 20


def require_memory(byte_count: float, advice: str) -> None:
    """Raise MemoryError if `byte_count` is unavailable, since overcommit would let the OS kill the process later."""
    if byte_count >= _UNCHECKED_BYTES and byte_count > (available := get_available_memory()):
        raise MemoryError(f"{byte_count / 1e9:,.1f} GB required, but {available / 1e9:,.1f} GB is available: {advice}")
