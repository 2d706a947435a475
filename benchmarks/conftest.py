"""Options, one-thread settings, and the printed report. Run with `pytest benchmarks`."""

import os
from pathlib import Path

import pytest
lazy from inputs import Inputs
lazy from measurement import Bench
lazy from report import Run

# NumPy and JAX read these as they load, so the imports above are lazy.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1", JAX_ENABLE_X64="1")
os.environ.update(JAX_PLATFORMS="cpu", XLA_FLAGS="--xla_cpu_multi_thread_eigen=false")
CORES = sorted(os.sched_getaffinity(0))
ROWS = []


def pytest_addoption(parser):
    add = parser.getgroup("kbest").addoption
    add("--quick", action="store_true", help="tiny inputs: checks results; measurements are not meaningful")
    add("--proteins", type=Path, help="FASTA to draw proteins from; by default they are sampled")
    add("--dna", type=Path, help="FASTA whose first record is the DNA; by default 1.9 Mb are sampled")
    add("--titin", type=Path, help="FASTA with titin; by default 34,350 residues are sampled")
    add("--residues", type=int, default=500_000, help="size of the proteome (the human one has 11,400,000)")
    add("--results", type=Path, default=Path(__file__).parent / "results", help="directory for rows and plots")


@pytest.fixture(scope="session", autouse=True)
def one_core():
    """XLA starts a thread for each core that it may use, whatever its flags say."""
    os.sched_setaffinity(0, CORES[-1:])


@pytest.fixture
def two_cores(one_core):
    if len(CORES) < 2:
        pytest.skip("needs two cores")
    os.sched_setaffinity(0, CORES)
    yield
    os.sched_setaffinity(0, CORES[-1:])


@pytest.fixture(scope="session")
def inputs(pytestconfig):
    return Inputs(pytestconfig.option)


@pytest.fixture(scope="session")
def results(pytestconfig):
    pytestconfig.option.results.mkdir(parents=True, exist_ok=True)
    return pytestconfig.option.results


@pytest.fixture
def bench(request, results):
    return Bench(request, ROWS)


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    if ROWS:
        run = Run.from_rows(ROWS, config.option)
        run.save(config.option.results)
        terminalreporter.write(f"\n{run.format_all_rows()}\n")
