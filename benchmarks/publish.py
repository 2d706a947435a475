"""Runs the benchmarks and writes the results page: python benchmarks/publish.py [--to DIRECTORY] [pytest options]"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

from report import Run, format_results_page

from kbest._engine.support.cpu import AVAILABLE

BENCHMARK_DIRECTORY = Path(__file__).parent


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--to", type=Path, default=BENCHMARK_DIRECTORY.parent / "docs" / "results", help="directory for the page"
    )
    options, pytest_arguments = parser.parse_known_args()
    results_directory = BENCHMARK_DIRECTORY / "results"
    widest_first = [simd for simd in reversed(AVAILABLE) if simd != "baseline"] or ["baseline"]
    for simd in widest_first:
        marks = "not slow" if simd == widest_first[0] else "headline and not slow"
        command = [
            sys.executable,
            "-m",
            "pytest",
            BENCHMARK_DIRECTORY,
            "-m",
            marks,
            f"--results={results_directory}",
            *pytest_arguments,
        ]
        if subprocess.run(command, env={**os.environ, "KBEST_SIMD": simd}, check=False).returncode:
            sys.exit("A benchmark failed, so the page is not written.")
    options.to.mkdir(parents=True, exist_ok=True)
    (options.to / "results.md").write_text(
        format_results_page([Run.load(results_directory, simd) for simd in widest_first]), "utf-8"
    )
    for plot in results_directory.glob("*-against-k.png"):
        shutil.copy(plot, options.to)


if __name__ == "__main__":
    main()
