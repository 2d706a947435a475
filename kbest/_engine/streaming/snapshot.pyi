from contextlib import AbstractContextManager
from typing import final

from kbest._engine.list_viterbi.tree import Tree
from kbest._engine.pathset import PathSet

@final
class SnapshotRegistry:
    def __init__(self, tree: Tree) -> None: ...

@final
class PathSnapshot(PathSet):
    def __init__(self, registry: SnapshotRegistry, lock: AbstractContextManager[object]) -> None: ...
