"""Context managers that measure memory, override the table budgets, or send SIGINT."""

import os
import signal
import threading
import tracemalloc
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import pytest

from kbest._engine.kernels import table


@contextmanager
def trace_memory():
    """Yield an object whose `peak_bytes` is set on exit."""
    usage = SimpleNamespace()
    tracemalloc.start()
    try:
        yield usage
        usage.peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@contextmanager
def override_table_budgets(*budgets):
    previous_budgets = table.set_budgets(*budgets)
    try:
        yield
    finally:
        table.set_budgets(*previous_budgets)


def store_full_table():
    """A table without checkpoints is never cut into chunks."""
    return override_table_budgets(1e12, 128 << 10)


@contextmanager
def expect_interrupt(delay_seconds):
    """Assert that SIGINT interrupts the block. The timer can send it only if the block releases the GIL."""
    send_signal = partial(os.kill, os.getpid()) if os.name == "posix" else signal.raise_signal
    timer = threading.Timer(delay_seconds, send_signal, [signal.SIGINT])
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            yield
    finally:
        timer.cancel()
        timer.join()
