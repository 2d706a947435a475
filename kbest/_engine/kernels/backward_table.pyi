from kbest._engine.kernels.table import CheckpointedTable
from kbest._engine.trellis.trellis import Trellis

class BackwardTable(CheckpointedTable):
    def __init__(self, trellis: Trellis) -> None: ...
