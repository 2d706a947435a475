"""Runs a function on each input of a batch, on threads."""

from collections.abc import Callable, Iterable
from typing import Any

from kbest._support.inputs import add_input_index
from kbest._support.threads import ordered_map, split_by_cost

_CHUNK_FRAMES = 10_000  # long enough to amortize the dispatch to a thread


def map_inputs[Item, Result](
    read: Callable[..., tuple[Item, int]],
    process: Callable[[Item], Result],
    arguments: Iterable[tuple[Any, ...]],
    threads: int | None,
    on_error: str,
) -> list[Result | Exception]:
    """Return `process(item)` for each input, or with on_error="return" its error.

    `read` runs in the calling thread, and converts one tuple of `arguments` to an item and its number of frames. The
    first argument is the input, or the exception that replaces it.
    """

    def read_item(x: Any, *rest: Any) -> tuple[Item | Exception, int]:
        try:
            return (x, 1) if isinstance(x, Exception) else read(x, *rest)
        except (ValueError, TypeError) as error:
            return error, 1

    def process_item(item: Item | Exception) -> Result | Exception:
        try:
            return item if isinstance(item, Exception) else process(item)
        except ValueError as error:
            return error.with_traceback(None)

    chunks = split_by_cost((read_item(*row) for row in arguments), lambda pair: pair[1], _CHUNK_FRAMES)
    results: list[Result | Exception] = []
    for chunk in ordered_map(lambda chunk: [process_item(item) for item, _ in chunk], chunks, threads):
        for result in chunk:
            if on_error == "raise" and isinstance(result, Exception):
                raise add_input_index(result, len(results))
            results.append(result)
    return results
