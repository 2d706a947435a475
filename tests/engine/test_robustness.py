"""Failed allocations, threads, forks, Ctrl-C, instruction sets and sizes past the limits."""

import contextlib
import gc
import itertools
import os
import pickle
import signal
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from instrumentation import expect_interrupt
from oracle import sample_problem

import kbest
from kbest._engine.support import cpu, memory
from kbest._support.threads import ordered_map, worker

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and processes")
measures_memory = pytest.mark.skipif(
    sys.platform != "linux" or os.environ.get("KBEST_SANITIZE") == "1",
    reason="needs Linux's memory accounting, without a sanitizer",
)


def read_all_attributes(paths):
    return paths.states, paths.labelling_mass, [(path.trace, path.segments, path.differences) for path in paths]


def run_stream(model, x):
    decoder = model.stream(3)
    return decoder.push(x[:7]), decoder.push(x[7:]), decoder.coalescence_points, decoder.finish().states


def run_simd_batches(*_):
    hmm, codes = kbest.HMM(np.full((3, 3), 1 / 3), np.full((3, 2), 0.5)), np.eye(20, 30, dtype=int)
    methods = hmm.decode_batch, hmm.best_paths, hmm.log_likelihood_batch, hmm.posteriors_batch, hmm.expected_counts
    return [method(codes, threads=1) for method in methods], hmm.fit(codes, max_iterations=2, threads=1)


def run_per_input_transitions(*_):
    chain, pair = kbest.Chain(np.zeros((3, 3))), (np.eye(50, 3), np.zeros((49, 3, 3)))
    return chain.decode(pair, 3), chain.posteriors_batch([pair] * 2, threads=1)


JOBS = {
    "lanes": run_simd_batches,
    "own_transitions": run_per_input_transitions,
    "lazy": lambda model, x: read_all_attributes(model.decode(x, 12)),
    "labellings": lambda model, x: read_all_attributes(model.decode(x, 8, distinct="labelling")),
    "outputs": lambda model, x: model.decode(x, 8, distinct="output", local=range(9, 12)).output_probabilities,
    "transcripts": lambda *_: kbest.ctc.decode(np.eye(9, 4), 3),
    "tree": lambda model, x: model.decode(x, 3, method="tree").states,
    "matrix": lambda model, x: model.decode(x, 3, method="matrix").states,
    "no_backtrack": lambda model, x: model.decode(x, 3, method="no_backtrack").scores,
    "stream": run_stream,
    "batch": lambda model, x: (model.decode_batch([x, x[:5]], 4, threads=1), model.best_paths([x], threads=1)),
    "posteriors": lambda model, x: model.posteriors(x, by="label"),
    "annotate": lambda model, x: (model.annotate(x), model.annotate(x, method="one_best")),
    "samples": lambda model, x: (model.sample_paths(x, 9, seed=0), model.sample_paths(x, 9, replace=False, seed=0)),
    "counts": lambda model, x: model.decode(x, 3, count=("b", model.segment_counts(x, "b").argmax())),
    "training": lambda model, x: (model.expected_counts([x], threads=1), model.generate(9, seed=0)),
}


def create_problem():
    problem = sample_problem(4, n=24, m=12, model_type="hmm", density=0.5, silent=True, masked=False)
    return problem.model, problem.x


@pytest.mark.parametrize("job", JOBS)
def test_allocation_failures_do_not_leak(job, any_table):
    gc.collect()
    memory.fail_allocation(-1)
    before = memory.count_allocated_arrays()
    for number in itertools.count():
        failed = True
        memory.fail_allocation(number)
        with contextlib.suppress(MemoryError):
            JOBS[job](*create_problem())
            failed = False
        assert failed == (memory.fail_allocation(-1) < 0)
        if not failed:
            break
    gc.collect()
    assert number > 10
    assert memory.count_allocated_arrays() == before


def test_repeated_calls_use_constant_memory():
    model, x = create_problem()
    for job in [*JOBS.values()] * 2:  # the model caches a few small workspaces
        job(model, x)
    memory.fail_allocation(-1)
    gc.collect()
    arrays = memory.count_allocated_arrays()
    for _ in range(1000):
        model.decode(x[:3], 2)
    tracemalloc.start()
    sizes = []
    for _ in range(2):
        for job in list(JOBS.values()) * 15:
            job(model, x)
        gc.collect()
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[1] - sizes[0] < 30_000  # Python's attribute cache fills a little
    assert memory.count_allocated_arrays() == arrays


def test_threads_can_share_model_and_iterator():
    def compute_results(model, x):
        return model.decode(x, 50).states.tolist(), model.posteriors(x).tolist(), model.annotate(x, count=("b", 3))

    model, x = create_problem()
    expected = compute_results(*create_problem())
    iterator = model.iter_paths(x)
    with ThreadPoolExecutor(8) as pool:
        assert all(actual == expected for actual in pool.map(compute_results, [model] * 64, [x] * 64))
        consumed_scores = list(pool.map(lambda _: [path.score for path in itertools.islice(iterator, 500)], range(8)))
    assert sorted(itertools.chain(*consumed_scores), reverse=True) == model.decode(x, 4000).scores.tolist()


@posix_only
@pytest.mark.filterwarnings("ignore:.*fork")
def test_fork_is_safe_after_threaded_call():
    model = kbest.load("membrane")
    xs = [model.generate(3000, seed=0)[0]] * 60
    expected = model.log_likelihood_batch(xs, threads=2).tolist()
    if not (child := os.fork()):
        signal.alarm(60)
        os._exit(model.log_likelihood_batch(xs, threads=2).tolist() != expected)
    assert os.waitpid(child, 0)[1] == 0


LONG_RUNNING_CALLS = {
    "decode": lambda model, x: model.decode(x, 10),
    "tree": lambda model, x: model.decode(x, 10, method="tree"),
    "labellings": lambda model, x: model.decode(x, 10, distinct="labelling"),
    "sums": lambda model, x: model.log_likelihood(x),
    "samples": lambda model, x: model.sample_paths(x, 1),
    "one_best": lambda model, x: model.annotate(x, method="one_best"),
    "batch": lambda model, x: model.decode_batch([x] * 3, threads=2),
    "training": lambda model, x: model.expected_counts([x] * 3, threads=2),
}


@posix_only
@pytest.mark.parametrize("job", LONG_RUNNING_CALLS)
def test_sigint_interrupts_long_computation(job):
    model = kbest.HMM(np.full((1000, 1000), 1e-3), np.ones((1000, 1)), alphabet="x")
    threads = threading.active_count()
    with expect_interrupt(0.3):
        LONG_RUNNING_CALLS[job](model, "x" * 30_000_000)
    assert threading.active_count() == threads


@posix_only
def test_sigint_interrupts_a_batch_if_system_calls_restart():
    """polars installs such a handler. A task that the signal does not cancel ends by itself, and fails the test."""
    was_cancelled = []
    signal.siginterrupt(signal.SIGINT, False)
    try:
        with expect_interrupt(0.1):
            list(ordered_map(lambda _: was_cancelled.append(worker.stop.wait(10)), range(2), threads=2))
    finally:
        signal.siginterrupt(signal.SIGINT, True)
    assert was_cancelled == [True, True]


def run_python(code, working_directory, **environment):
    tests = os.path.dirname(os.path.dirname(__file__))
    code = f"import sys; sys.path.append({tests!r})\nimport numpy as np, kbest\n{code}"
    return subprocess.check_output(
        [sys.executable, "-c", code], cwd=working_directory, env=os.environ | environment, text=True
    )


def test_instruction_sets_give_bitwise_identical_results(tmp_path):
    code = """
import hashlib, oracle
digest = hashlib.sha256()
for seed in range(60):
    problem = oracle.sample_problem(seed, n=300, m=2 + seed, density=[1, 0.5, 0.15][seed % 3], masked=False)
    for paths in problem.model.decode_batch([problem.x], 30, on_error="return"):
        if isinstance(paths, kbest.Paths):
            digest.update(paths.scores.tobytes() + paths.states.tobytes())
print(kbest.SIMD, digest.hexdigest())
"""
    names, digests = zip(*(run_python(code, tmp_path, KBEST_SIMD=name).split() for name in cpu.AVAILABLE), strict=True)
    assert names == cpu.AVAILABLE
    assert len(set(digests)) == 1


def test_oversized_requests_raise_immediately():
    chain = kbest.Chain(np.zeros((2, 2)))
    with pytest.raises((MemoryError, ValueError), match="paths"):
        chain.decode(np.zeros((100, 2)), 10**30)
    with pytest.raises(MemoryError, match="fewer paths"):
        chain.sample_paths(np.zeros((10**6, 2)), 10**9)


@measures_memory
def test_requests_above_memory_limit_raise(tmp_path):
    code = """
import resource
resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
chain, x = kbest.Chain(np.zeros((2, 2))), np.zeros((500_000, 2))
for job in (lambda: chain.decode(x, 10**8), lambda: chain.decode(x, 10**4).states):
    try:
        job()
    except MemoryError as error:
        print(error)
"""
    lines = run_python(code, tmp_path, OPENBLAS_NUM_THREADS="1").splitlines()
    assert "fewer paths" in lines[0]
    assert ".segments" in lines[1]


def test_cell_count_may_exceed_32_bit_index():
    m, n = 4096, 2**19 + 999
    emissions = np.tile([0.5, 0.5], (m, 1))
    emissions[m - 1] = 0.1, 0.9
    ring = kbest.SparseTransitions(np.arange(m), (np.arange(m) + 1) % m, np.ones(m))
    x = np.zeros(n, np.uint8)
    x[n - 1 :: -m] = 1
    paths = kbest.HMM(ring, emissions).decode(x)
    assert np.array_equal(paths[0].states, (np.arange(n) - n) % m)
    assert paths.scores[0] == pytest.approx(np.log([0.9, 0.5, 1 / m]) @ [x.sum(), n - x.sum(), 1], rel=1e-12)


def test_rounding_error_is_bounded_on_long_inputs():
    model = kbest.HMM([[0.9, 0.1], [0.3, 0.7]], [[0.7, 0.3], [0.2, 0.8]], [1, 0], alphabet="xy")
    n = 20_000_000
    assert model.decode("x" * n, 3).scores[0] == pytest.approx(n * np.log(0.63) - np.log(0.9), abs=1e-6)


def test_only_compiled_instruction_sets_are_selected(tmp_path):
    code = """if True:
        import importlib.util
        find = importlib.util.find_spec
        importlib.util.find_spec = lambda name, *rest: None if ".avx" in name else find(name, *rest)
        import kbest
        print(kbest.SIMD, kbest.Chain([[0]]).decode([[2]])[0].score)
    """
    environment = {name: value for name, value in os.environ.items() if name != "KBEST_SIMD"}
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True)
    assert output.split() == ["baseline", "2.0"]


def test_prepared_input_has_repr_and_rejects_pickling():
    prepared = kbest.Chain(np.zeros((2, 2))).prepare(np.zeros((1500, 2)))
    assert repr(prepared) == "<Prepared input: 1,500 positions>"
    with pytest.raises(TypeError, match="use the input itself"):
        pickle.dumps(prepared)
