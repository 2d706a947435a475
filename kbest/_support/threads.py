"""Splits items into chunks and maps a function over them on threads, which Ctrl-C cancels."""

import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
lazy from concurrent.futures import Future, ThreadPoolExecutor

from kbest._support.checks import as_integer
from kbest._support.machine import count_available_cpus


class _WorkerState(threading.local):
    # Python delivers signals only to the main thread, so kernels in a worker thread poll this.
    stop: threading.Event | None = None
    # The number of threads on which this thread's kernels may process one long input.
    budget: int | None = None
    # This thread's idle pools by size, inside `reuse_threads`.
    pools: dict[int, _Pool] | None = None


worker = _WorkerState()

_SIGNAL_POLL_SECONDS = 0.05
_MIN_THREADED_LENGTH = 1 << 14  # no kernel splits a shorter input


def resolve_thread_count(threads: int | None) -> int:
    """Return `threads`, or by default the number of CPUs available to this process."""
    return count_available_cpus() if threads is None else as_integer(threads, "threads", 1)


def get_thread_budget() -> int:
    """Return the number of threads for one long input."""
    return worker.budget or 1


def run_on_threads[*Arguments, Result](
    threads: int | None, length: int, function: Callable[[*Arguments], Result], *arguments: *Arguments
) -> Result:
    """Call `function`, whose kernels may split an input of `length` positions over `threads` threads.

    The default is every available CPU, or inside `ordered_map`, the threads that it has left unused.
    """
    if threads is None and length < _MIN_THREADED_LENGTH:
        return function(*arguments)
    return _call_with_budget(resolve_thread_count(worker.budget if threads is None else threads), function, *arguments)


def _call_with_budget[*Arguments, Result](
    budget: int, function: Callable[[*Arguments], Result], *arguments: *Arguments
) -> Result:
    previous, worker.budget = worker.budget, budget
    try:
        return function(*arguments)
    finally:
        worker.budget = previous


def split_by_cost[Item](items: Iterable[Item], cost: Callable[[Item], float], max_cost: float) -> Iterator[list[Item]]:
    """Yield lists of consecutive items, each ending once its cost reaches `max_cost`. No yielded list is retained."""
    items = iter(items)

    def read_chunk() -> list[Item]:
        chunk, total_cost = [], 0.0
        for item in items:
            chunk.append(item)
            if (total_cost := total_cost + cost(item)) >= max_cost:
                break
        return chunk

    return iter(read_chunk, [])


def map_sequence[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], threads: int
) -> Iterable[Result]:
    """Like `ordered_map`, with less overhead for a single item."""
    return (
        [_call_with_budget(threads, function, items[0])] if len(items) == 1 else ordered_map(function, items, threads)
    )


def ordered_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], threads: int | None = None
) -> Iterator[Result]:
    """Apply a function to each item on a thread pool, and yield the results in order.

    Parameters
    ----------
    function : callable
        Called with one item.
    items : iterable
        Read lazily, about two items per thread ahead of the results.
    threads : int, optional
        The number of threads. By default, every CPU available to the process.

    Returns
    -------
    iterator
        The results. Exhausting or closing it stops the threads.

    Raises
    ------
    ValueError
        If `threads` is below 1. Exceptions from `function` propagate.
    """
    threads = resolve_thread_count(threads)
    items = iter(items)
    head = deque(itertools.islice(items, 2 if threads > 1 else 0))
    is_sequential = len(head) < 2
    items = itertools.chain((head.popleft() for _ in range(len(head))), items)
    if is_sequential:  # a single item may use all threads
        yield from map(lambda item: _call_with_budget(threads, function, item), items)
        return

    idle_pools = worker.pools
    pool = (idle_pools or {}).pop(threads, None) or _Pool(threads)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.executor.submit(_call_with_budget, 1, function, item))
            if len(pending) > 2 * threads:
                yield _wait_for_result(pending.popleft())
        while pending:
            yield _wait_for_result(pending.popleft())
    except BaseException:
        pool.cancel()
        raise
    if idle_pools is None or idle_pools.setdefault(threads, pool) is not pool:
        pool.cancel()


def _wait_for_result[Result](future: Future[Result]) -> Result:
    """Wait with a timeout, since Ctrl-C does not end a wait if a library such as polars has set SA_RESTART."""
    while not future.done():
        with contextlib.suppress(TimeoutError):
            future.exception(_SIGNAL_POLL_SECONDS)
    return future.result()


@contextlib.contextmanager
def reuse_threads() -> Iterator[None]:
    """Let this thread's calls of `ordered_map` share their threads, instead of starting and joining them each time."""
    idle_pools: dict[int, _Pool] = {}
    previous, worker.pools = worker.pools, idle_pools
    try:
        yield
    finally:
        for pool in idle_pools.values():
            pool.cancel()
        worker.pools = previous


class _Pool:
    def __init__(self, threads: int) -> None:
        self._stop = threading.Event()
        self.executor = ThreadPoolExecutor(threads, initializer=setattr, initargs=(worker, "stop", self._stop))

    def cancel(self) -> None:
        """Interrupt the running tasks, and wait for the threads to end."""
        self._stop.set()
        self.executor.shutdown(cancel_futures=True)
