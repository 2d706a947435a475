"""Long inputs and large models take no more memory than they need."""

import pickle
import sys
import threading

import numpy as np
import pytest
from instrumentation import trace_memory
from oracle import enumerate_paths, sample_problem
from small_models import EMISSIONS, SILENT_STATE_HMM, TWO_STATE_HMM, sample_dna

import kbest
from kbest._engine.support import memory
from kbest._support import limits, machine
from kbest.inference import decoding


def test_silent_state_visit_takes_about_one_byte():
    n = 200_000
    assert len(pickle.dumps(SILENT_STATE_HMM.decode(sample_dna(n)).drop_input())) < 2.2 * n


def test_labelling_search_frees_superseded_candidates(monkeypatch):
    """In the traceback, each change point scores better than the previous one, so each one is queued."""
    n = 4_000_000
    chain = kbest.Chain([[0, 0], [-np.inf, 0]], [0, -np.inf], end=[-np.inf, 0])
    x = np.broadcast_to(np.array([0, 1e-3], np.float32), (n, 2))
    hmm = kbest.HMM([[0.999, 0.001], [0, 1]], np.full((2, 4), 0.25), [1, 0], alphabet="ACGT", final=[False, True])
    monkeypatch.setattr(memory, "require_memory", lambda *_: pytest.fail("over 128 MB were allocated"))
    for model, sequence in (chain, x), (hmm, "A" * n):
        paths = model.decode(sequence, 5, distinct="labelling")
        assert [path.segments[0][2] for path in paths] == [1, 2, 3, 4, 5]


def test_one_best_frees_pruned_hypotheses(monkeypatch):
    x, hmm = sample_dna(8_000_000), kbest.HMM([[0.9, 0.1], [0.99, 0.01]], EMISSIONS, alphabet="ACGT", labels="ab")
    monkeypatch.setattr(memory, "require_memory", lambda *_: pytest.fail("over 128 MB were allocated"))
    actual = hmm.annotate(x, method="one_best")
    # Each state is its own label, so the most probable labelling is that of a best path.
    assert hmm.labelling_log_likelihood(x, actual) == pytest.approx(hmm.decode(x).scores[0], abs=1e-5)


def test_one_best_matches_viterbi_with_100000_labels():
    m, rng = 100_000, np.random.default_rng(0)
    chain = kbest.Chain.from_edges(np.arange(m), rng.permutation(m), rng.normal(size=m), n_states=m)
    x = rng.normal(size=(3, m))
    assert chain.annotate(x, method="one_best") == chain.decode(x)[0].labelling


def test_oversized_results_are_rejected_before_allocation(monkeypatch):
    paths = TWO_STATE_HMM.decode(sample_dna(1_000_000), 1000)
    monkeypatch.setattr(limits, "get_available_memory", lambda: 5e8)
    with pytest.raises(MemoryError, match="segments"):
        _ = paths.labellings
    with pytest.raises(MemoryError, match="shorter"):
        TWO_STATE_HMM.generate(10**10)
    by_step = np.zeros((100_000, 2)), np.zeros((99_999, 2, 2))
    with pytest.raises(MemoryError, match="smaller count"):
        kbest.Chain(np.zeros((2, 2))).log_likelihood(by_step, count=kbest.SegmentCount(0, 300))


def test_overlapping_constraints_take_under_three_bytes_per_position():
    n = 2_000_000
    with trace_memory() as usage:
        mask = TWO_STATE_HMM.mask({range(5, n // 2): "a", range(0, n, 3): {"a", "b"}, range(n - 1, 7, -2): "b"}, n)
    assert usage.peak_bytes < 3 * n
    expected = np.ones((n, 2), bool)
    expected[5 : n // 2, 1] = expected[n - 1 : 7 : -2, 0] = False
    assert np.array_equal(mask, expected)


def test_concurrent_segment_reads_do_not_interfere(monkeypatch):
    """The memory check releases the GIL while a path is being read."""
    paths = SILENT_STATE_HMM.decode("AC" * 2_100_000, 3)
    expected = paths[2].segments_between(0, 10)

    def read_concurrently(*_):
        thread = threading.Thread(target=lambda: seen.append(paths[2].segments_between(0, 10)))
        thread.start()
        thread.join()

    seen = []
    monkeypatch.setattr(memory, "require_memory", read_concurrently)
    table = paths.segment_table(ranks=range(1, 2))
    assert seen and all(actual == expected for actual in seen)
    monkeypatch.undo()
    assert np.array_equal(table, paths.segment_table(ranks=range(1, 2)))


def test_batch_results_are_not_views_of_a_shared_buffer():
    chain, xs = kbest.Chain(np.zeros((3, 3))), np.zeros((200, 20, 3))
    assert all(rows.base is None for rows in chain.posteriors_batch(xs))
    assert all(paths.states.base is None for paths in chain.decode_batch(xs))


def test_only_mutable_input_is_copied(tmp_path, monkeypatch):
    chain, x = kbest.Chain(np.zeros((4, 4))), np.random.default_rng(0).normal(size=(50_000, 4))
    np.save(tmp_path / "scores.npy", x)
    expected = chain.decode(x).scores
    monkeypatch.setattr(limits, "_UNCHECKED_BYTES", 1e6)
    monkeypatch.setattr(limits, "get_available_memory", lambda: 1e6)
    assert chain.decode(np.load(tmp_path / "scores.npy", mmap_mode="r")).scores == expected
    view = x.view()
    view.flags.writeable = False
    for mutable in (view, np.load(tmp_path / "scores.npy", mmap_mode="r+")):
        with pytest.raises(MemoryError, match="stores a copy"):
            chain.decode(mutable)


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups exist only on Linux")
@pytest.mark.parametrize(
    "process_cgroups, files",
    [
        (
            "0::/slurm/job_7/step_0",
            {
                "slurm/job_7/memory.max": "3000",
                "slurm/job_7/memory.stat": "file 5 anon 1000",
                "slurm/job_7/step_0/memory.max": "max",
                "cpu.max": "50000 100000",
            },
        ),
        (
            "0::/my job/step 0\n",
            {
                "my job/memory.max": "9000",
                "my job/memory.stat": "anon 1000\nfile 8000\nshmem 6000",
                "my job/cpu.max": "1 1",
            },
        ),
        (
            "4:memory:/a b\n2:cpu:/a b",
            {
                "memory/a b/memory.limit_in_bytes": "9000",
                "memory/a b/memory.stat": "shmem 1 total_rss 1000 total_shmem 6000",
                "cpu/a b/cpu.cfs_quota_us": "1",
                "cpu/a b/cpu.cfs_period_us": "1",
            },
        ),
        (
            "4:memory:/job\n2:cpu,cpuacct:/docker/a",
            {
                "memory/job/memory.limit_in_bytes": "2000",
                "cpu/cpu.cfs_quota_us": "100000",
                "cpu/cpu.cfs_period_us": "100000",
            },
        ),
    ],
)
def test_cgroup_limits_bound_memory_and_cpus(process_cgroups, files, tmp_path, monkeypatch):
    for name, text in {"cgroup": process_cgroups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "PROCESS_CGROUP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "_read_cpu_quotas", machine._read_cpu_quotas.__wrapped__)
    assert (machine.get_available_memory(), machine.count_available_cpus()) == (2000, 1)


HUGE_INPUT_CALLS = {
    "posteriors": lambda chain, x: chain.posteriors(x),
    "posteriors of a pair": lambda chain, x: chain.posteriors((x, np.zeros((2, 2))), by="label"),
    "posteriors_batch": lambda chain, x: chain.posteriors_batch([x[: 10**7]] * 100),
    "padded posteriors_batch": lambda chain, x: chain.posteriors_batch(x.reshape(100, -1, 2)),
    "filter": lambda chain, x: chain.filter(x),
    "annotate": lambda chain, x: chain.annotate(x),
    "sample_paths": lambda chain, x: chain.sample_paths(x, 10),
    "mask": lambda chain, x: chain.mask({0: 0}, len(x)),
}


@pytest.mark.parametrize("name", HUGE_INPUT_CALLS)
def test_oversized_result_is_rejected_before_the_input_is_read(name, monkeypatch):
    monkeypatch.setattr(limits, "get_available_memory", lambda: 1e9)
    x = np.broadcast_to(np.nan, (10**9, 2))  # reading it would raise InvalidInputError
    with pytest.raises(MemoryError, match=r"split the|fewer paths"):
        HUGE_INPUT_CALLS[name](kbest.Chain(np.zeros((2, 2))), x)


def test_huge_k_is_rejected_only_if_that_many_labellings_exist(monkeypatch):
    monkeypatch.setattr(limits, "get_available_memory", lambda: 2e9)
    monkeypatch.setattr(memory, "require_memory", lambda *_: pytest.fail("over 128 MB were allocated"))
    chain, x = kbest.Chain(np.zeros((4, 4)), labels="aabb"), np.random.default_rng(0).normal(size=(60, 4))
    for model, sequence in (chain, x), (TWO_STATE_HMM, sample_dna(2000)):
        with pytest.raises(MemoryError, match="fewer paths"):
            model.decode(sequence, 10**9, distinct="labelling")
    # 4**6 * 2**54 paths, but only 2**6 labellings.
    assert len(chain.decode(x, 10**9, distinct="labelling", constraints={range(6, 60): "a"})) == 64


def test_labelling_count_bound_never_exceeds_enumeration(monkeypatch):
    monkeypatch.setattr(decoding, "_MAX_UNCOUNTED_K", 1)
    monkeypatch.setattr(decoding, "_BOUND_SAMPLES", 6)
    above_sample_count = 0
    for seed in range(100):
        problem = sample_problem(seed, n=5)
        trellis = problem.model.prepare(problem.x, constraints=problem.constraints)
        bound = decoding._bound_labelling_count(trellis, 10**9)
        assert bound <= len(set(map(problem.get_labelling, enumerate_paths(problem))))
        above_sample_count += bound > 6
    assert above_sample_count > 3


def test_lattice_constraints_on_unique_labels_take_linear_memory():
    n = 5000
    labels = np.arange(3 * n).reshape(n, 3).tolist()
    lattice = kbest.Lattice(np.zeros((n, 3)), np.zeros((n - 1, 3, 3)), labels)
    with trace_memory() as usage:
        log_z = lattice.log_likelihood(constraints={t: set(labels[t][1:]) for t in range(0, n, 10)})
    assert log_z == pytest.approx(500 * np.log(2) + 4500 * np.log(3))
    assert usage.peak_bytes < 1000 * n
