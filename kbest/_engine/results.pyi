from typing import Any, final

from kbest._engine.pathset import PathSet
from kbest._engine.trellis.input_chunk import InputChunk
from kbest._engine.trellis.trellis import Trellis
from kbest._support.arrays import Array
from kbest.definitions.labels import LabelEncoder

class Result:
    _path_set: PathSet
    _trellis: Trellis | None
    _label_encoder: LabelEncoder
    offset: int
    _repeats: bool
    _ranks: range | None
    def __init__(
        self,
        path_set: PathSet,
        encoder: LabelEncoder,
        trellis: Trellis | None = None,
        offset: int = 0,
        repeats: bool = False,
        ranks: range | None = None,
        cache: dict[str, Any] | None = None,
    ) -> None: ...
    @property
    def _cache(self) -> dict[str, Any]: ...
    @property
    def states(self) -> Array: ...
    def _require_states(self) -> PathSet: ...

@final
class PathsFactory[Kind: Result]:
    encoder: LabelEncoder
    def __init__(self, result_type: type[Kind], encoder: LabelEncoder) -> None: ...
    def create_paths(self, paths: PathSet, trellis: Trellis, repeats: bool) -> Kind: ...
    def create_batch_paths(self, path_sets: list[PathSet | None], inputs: InputChunk) -> list[Kind | None]: ...
