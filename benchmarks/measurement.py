"""Time and memory measurement, and the resulting report rows."""

import gc
import itertools
import pickle
import subprocess
import sys
import time
import timeit
from functools import partial
from pathlib import Path

from report import Row

MB = 1e6
SHORT_CALL_SECONDS = 0.05  # Page faults can dominate shorter calls, so these always run several rounds.
MAX_REPEATED_CALL_SECONDS = 3
THREAD_ROUNDS, MIN_TWO_THREAD_SPEEDUP = 8, 1.8
MAX_SCALING_FACTOR = 15  # For ten times the input size, with a margin for cache misses.


class Bench:
    """Times kbest and peers identically: the minimum over several rounds. The first round supplies the result."""

    def __init__(self, request, rows):
        self.request = request
        self.rows = rows
        self.quick = request.config.option.quick
        self.budget = getattr(request.module, "TIME_BUDGET_SECONDS", 0.4)

    def time_call(self, run, record=False):
        """Return (seconds, result). A long call runs only once, so a JIT-compiled peer needs a warm-up call.

        One time in each test may be recorded, for `--benchmark-compare`.
        """
        start = time.perf_counter()
        result = run()
        first = time.perf_counter() - start
        if self.quick or first > MAX_REPEATED_CALL_SECONDS:
            return first, result
        calls = max(1, int(1e-3 / first))
        rounds = min(50, max(5 if first < SHORT_CALL_SECONDS else 1, int(self.budget / (first * calls))))
        if record:
            benchmark = self.request.getfixturevalue("benchmark")
            benchmark.pedantic(run, rounds=rounds, iterations=calls)
            best = benchmark.stats.stats.min
        else:
            best = min(timeit.repeat(run, gc.enable, number=calls, repeat=rounds)) / calls
        return min(first, best), result

    def time_fastest_peer(self, peers, case, check):
        """Return (seconds, name) of the fastest peer. `check` validates each peer's result."""
        times = []
        for peer in peers:
            run = peer(case)
            run()  # Warm-up, including JIT compilation.
            seconds, result = self.time_call(run)
            check(result, peer)
            times.append((seconds, peer.label))
        return min(times)

    def add_row(
        self, row_name, kbest_result, peer="", ratio="", target="", meets_target=None, note="", is_comparison=False
    ):
        verdict = "" if meets_target is None or self.quick else "yes" if meets_target else "**no**"
        marks = {mark.name for mark in self.request.node.iter_markers()}
        table = "jobs" if is_comparison and "headline" in marks else "methods" if "thesis" in marks else ""
        self.rows.append(
            Row(self.request.module.SECTION, row_name, kbest_result, peer, ratio, target, verdict, note, table)
        )

    def add_comparison(self, row_name, kbest_seconds, baseline_seconds, peer, target, note=""):
        ratio = baseline_seconds / kbest_seconds
        cells = (
            format_duration(kbest_seconds),
            f"{format_duration(baseline_seconds)} {peer}",
            f"{format_number(ratio)}x",
            f"{target}x" if target else "",
        )
        self.add_row(row_name, *cells, ratio >= target if target else None, note, is_comparison=True)

    def compare_thread_counts(self, row_name, run):
        """Return the results of `run(threads=)` on two threads and on one. They alternate, since the machine drifts."""
        results, times = {threads: run(threads=threads) for threads in (2, 1)}, {2: [], 1: []}
        for _, threads in itertools.product(range(1 if self.quick else THREAD_ROUNDS), times):
            times[threads].append(timeit.timeit(partial(run, threads=threads), gc.enable, number=1))
        self.add_comparison(f"{row_name}, 2 threads", min(times[2]), min(times[1]), "1 thread", MIN_TWO_THREAD_SPEEDUP)
        return results[2], results[1]

    def add_time_ratio(self, row_name, seconds, baseline_seconds, baseline_name, limit):
        """Compare two of kbest's own times: the target is a ratio of at most `limit`."""
        ratio = seconds / baseline_seconds
        cells = format_duration(seconds), f"{format_duration(baseline_seconds)} {baseline_name}"
        self.add_row(row_name, *cells, f"{format_number(ratio)}x the time", f"at most {limit:g}x", ratio <= limit)

    def add_limit_check(self, row_name, value, limit, unit):
        self.add_row(
            row_name, f"{format_number(value)}{unit}", target=f"at most {limit:g}{unit}", meets_target=value <= limit
        )


def add_scaling_row(bench, row_name, tenth, full_size):
    """Each of `tenth` and `full_size` is (seconds, bytes). Memory under 1 MB counts as 1 MB."""
    cells = [f"{format_duration(seconds)}, {peak / MB:.1f} MB" for seconds, peak in (full_size, tenth)]
    factors = full_size[0] / tenth[0], max(full_size[1], MB) / max(tenth[1], MB)
    ratio = f"{format_number(factors[0])}x the time, {format_number(factors[1])}x the memory"
    bench.add_row(
        row_name,
        cells[0],
        f"{cells[1]} at 1/10 size",
        ratio,
        f"at most {MAX_SCALING_FACTOR}x",
        max(factors) <= MAX_SCALING_FACTOR,
    )


def run_in_subprocess(job, *arguments, summary=None):
    """Run `job(*arguments)` under measure_process.py, and return its `seconds`, `peak` and `summary`."""
    command = [sys.executable, Path(__file__).with_name("measure_process.py")]
    request = pickle.dumps((job, arguments, summary))
    return pickle.loads(subprocess.run(command, input=request, stdout=subprocess.PIPE, check=True).stdout)


def format_number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def format_duration(seconds):
    units = (("s", 1), ("ms", 1e-3), ("µs", 1e-6))
    unit, size = next((pair for pair in units if seconds >= pair[1]), ("ns", 1e-9))
    return f"{format_number(seconds / size)} {unit}"
