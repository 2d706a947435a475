"""The `kbest` command. Each subcommand is a module with `add_arguments(parser)` and `run_command(args)`."""

import argparse
import gc
import importlib
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from types import ModuleType

from kbest import __version__
from kbest.cli.common import UsageError, format_error, print_diagnostic

COMMANDS = {
    "decode": "list the k best paths of each sequence",
    "topology": "predict membrane topology and signal peptides, with alternatives",
    "tmhmm": "predict membrane topology, with the options and the output of TMHMM",
    "phobius": "predict membrane topology, with the options and the output of Phobius",
    "train": "fit a model to sequences",
    "profile": "build a profile HMM, search with it, or list the k best alignments",
}
SIGNAL_EXIT_STATUS_BASE = 128  # Shells report termination by a signal as 128 plus its number.
SIGPIPE = 13  # Missing from `signal` on Windows.
# Sent by `kill`, terminals and job schedulers. Windows has only the first.
TERMINATION_SIGNALS = ("SIGTERM", "SIGHUP", "SIGQUIT", "SIGXCPU", "SIGUSR1", "SIGUSR2")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line and return its exit status."""
    _replace_closed_streams()
    try:
        # Termination raises SystemExit, so that a temporary output file is removed.
        with _exit_on_signals(TERMINATION_SIGNALS, sys.exit), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print_diagnostic(f"warning: {message}")
            status = _dispatch_command(sys.argv[1:] if argv is None else list(argv), owns_process=argv is None)
            sys.stdout.flush()
            return status
    except KeyboardInterrupt:
        return SIGNAL_EXIT_STATUS_BASE + signal.SIGINT
    except BrokenPipeError:
        return SIGNAL_EXIT_STATUS_BASE + SIGPIPE
    except (ValueError, OSError, MemoryError, ImportError) as error:
        print_diagnostic(f"error: {format_error(error)}")
        return 1
    finally:
        _drop_unwritable_output()


def _dispatch_command(argv: list[str], owns_process: bool) -> int:
    parser = argparse.ArgumentParser(prog="kbest", description="Exact k-best decoding of hidden Markov models.")
    parser.add_argument("--version", action="version", version=f"kbest {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    command_name = next((argument for argument in argv if not argument.startswith("-")), None)
    for name, summary in COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if name == command_name:  # Import only this one: some pipelines start a process per protein.
            with _suspend_garbage_collection() if owns_process else nullcontext():
                command = _import_command(name)
            command.add_arguments(subparser)
    args = parser.parse_args(_expand_bare_distinct(argv) if command_name == "decode" else argv)
    try:
        return command.run_command(args)
    except UsageError as error:
        commands.choices[args.command].error(str(error))


def _import_command(name: str) -> ModuleType:
    """Exit immediately on SIGINT during the import, because NumPy may turn a KeyboardInterrupt into an ImportError."""
    with _exit_on_signals(["SIGINT"], os._exit):
        return importlib.import_module(f"kbest.cli.{name}")


@contextmanager
def _suspend_garbage_collection() -> Iterator[None]:
    """Imports allocate many objects and little garbage, so collection only delays start-up and exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _expand_bare_distinct(argv: list[str]) -> list[str]:
    """Give a bare --distinct its default value, or argparse would consume a following MODEL or FASTA as the value."""
    return [
        "--distinct=labelling" if argument == "--distinct" and next_argument not in ("path", "labelling") else argument
        for argument, next_argument in zip(argv, [*argv[1:], ""], strict=True)
    ]


def _replace_closed_streams() -> None:
    """Python sets a closed stream to None. Replace it by one that discards messages, but fails for data."""
    placeholders = [("stdin", os.O_WRONLY, "r"), ("stdout", os.O_RDONLY, "w"), ("stderr", os.O_WRONLY, "w")]
    for name, flags, mode in placeholders:
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, flags), mode))


@contextmanager
def _exit_on_signals(names: Sequence[str], exit_function: Callable[[int], object]) -> Iterator[None]:
    """Call `exit_function` on the named signals. Ignored signals, as under `nohup`, stay ignored."""
    with ExitStack() as stack:
        for number in (getattr(signal, name) for name in names if hasattr(signal, name)):
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                previous = signal.signal(number, lambda number, _: exit_function(SIGNAL_EXIT_STATUS_BASE + number))
                stack.callback(signal.signal, number, previous)
        yield


def _drop_unwritable_output() -> None:
    """Prevent Python from flushing to a closed pipe or a full disk again at exit, which prints an error."""
    try:
        sys.stdout.flush()
    except OSError:
        with suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
