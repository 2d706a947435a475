from typing import final

from kbest._engine.list_viterbi.back_pointers import BackPointers
from kbest._engine.trellis.trellis import Trellis

@final
class PointerMatrix(BackPointers):
    def __init__(self, trellis: Trellis) -> None: ...
