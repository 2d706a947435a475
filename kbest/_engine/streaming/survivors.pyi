from typing import final

from kbest._engine.thesis.tree import Tree

@final
class Survivors:
    def __init__(self, tree: Tree) -> None: ...
