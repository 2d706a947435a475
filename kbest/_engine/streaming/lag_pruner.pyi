from typing import final

from kbest._engine.list_viterbi.tree import Tree

@final
class LagPruner:
    def __init__(self, tree: Tree) -> None: ...
