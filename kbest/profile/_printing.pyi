import numpy as np
from numpy.typing import NDArray

type _Extent = tuple[int, int, int, int]
type _Rows = tuple[bytes, bytes, bytes, bytes]

def format_rows(
    states: bytes,
    best_states: bytes,
    match_characters: bytes,
    insert_characters: bytes,
    codes: bytes,
    consensus: bytes,
    marks: bytes,
    is_local: bool,
) -> tuple[_Extent, _Rows]: ...
def wrap_rows(
    extent: _Extent,
    rows: _Rows,
    profile_name: str,
    name: str,
    width: int,
    is_descending: bool,
    positions: NDArray[np.intp] | None,
) -> str: ...
