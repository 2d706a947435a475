"""The internal interface through which batches, streams and training use a model."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from kbest._engine.trellis.graph import Graph
from kbest._engine.trellis.reader import Reader
from kbest._engine.trellis.trellis import Trellis
from kbest.definitions.labels import LabelEncoder


class TrellisBuilder(NamedTuple):
    """A model's graph, reader and label encoder, and the functions that turn its inputs into trellises."""

    graph: Graph
    reader: Reader
    label_encoder: LabelEncoder
    # The only valid input length, if the model's transitions vary by step.
    required_length: int | None
    # build(x, constraints=None, count=None, copy_input=False) validates one input.
    build: Callable[..., Trellis]
    # read_stream_chunk(x, first_position, context, copy_input) also returns the context for the next chunk.
    read_stream_chunk: Callable[[Any, int, Any, bool], tuple[Trellis, Any]]
    # is_single_input(shape) returns whether a numeric array is one input, as opposed to a batch.
    is_single_input: Callable[[tuple[int, ...]], bool]
    # select_columns(xs) puts the columns of a data frame in the model's order.
    select_columns: Callable[[Any], Any]


class TrellisModel(Protocol):
    """A model, as the algorithms see it."""

    @property
    def trellis_builder(self) -> TrellisBuilder: ...
