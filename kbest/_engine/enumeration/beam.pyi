from kbest._engine.pathset import PathSet
from kbest._engine.trellis.trellis import Trellis

def decode_in_beam(trellis: Trellis) -> PathSet | None: ...
