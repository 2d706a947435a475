"""Arguments, inputs, constraints and results through the public interface."""

import itertools
import pickle
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse
from hmmlearn.hmm import CategoricalHMM, GaussianHMM
from oracle import enumerate_paths, has_path, sample_problem

import kbest

T = [[0.9, 0.1], [0.2, 0.8]]
E = [[0.1, 0.4, 0.4, 0.1], [0.3, 0.2, 0.2, 0.3]]
DNA_MODEL = kbest.HMM(T, E, alphabet=kbest.DNA, labels="+-")
CHAIN = kbest.Chain(np.log(T), labels=["in", "out"])


def test_import_loads_no_dependency_except_numpy(tmp_path):
    code = (
        "import sys, numpy; before = set(sys.modules); import kbest; kbest.load('membrane').decode('MKV');"
        "print(*{name.split('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).split()
    assert [name for name in loaded if "cython" not in name and name != "numpy"] == ["kbest"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kbest.HMM([[0.9, 0.2], [0.2, 0.8]], E), "transitions row 0 sums to 1.1"),
        (lambda: kbest.HMM(T, E, end=[0, 0.5]), "row 1, with its end probability, sums to 1.5"),
        (lambda: kbest.HMM(T, [[0.5, 0.4], [1, 0]], states="pq"), r"emissions row 0 \(state 'p'\)"),
        (lambda: kbest.HMM([[np.nan, 1], [0, 1]], E), r"transitions\[0, 0\] is NaN"),
        (lambda: kbest.HMM(T, E, [1.5, -0.5]), r"start\[0\] is 1.5"),
        (lambda: kbest.HMM(np.eye(3), E), r"shape \(2, 2\), not \(3, 3\)"),
        (lambda: kbest.HMM(T, E, alphabet="ABC"), r"emissions must have shape \(states, 3\)"),
        (lambda: kbest.HMM(T, E, alphabet="ABCA"), "'A' twice"),
        (lambda: kbest.HMM(T, E, labels="abc"), "each of the 2 states"),
        (lambda: kbest.HMM(T, E, states="aa"), "both named 'a'"),
        (lambda: kbest.HMM(T, E, end=[0, 0], final=[True, True]), "not both"),
        (lambda: kbest.HMM(T, E, final=[False, False]), "no path can stop"),
        (lambda: kbest.Chain([[0, np.inf], [0, 0]]), r"transitions\[0, 1\] is inf"),
        (lambda: kbest.Chain(np.zeros((3, 3)), silent=[1, 2], states="abc"), "cycle: '[bc]' -> '[bc]'"),
        (lambda: kbest.Chain.from_edges([0, 1, 0], [1, 1, 1], [0, 0, 0], n_states=2), "edges 0 and 2"),
        (lambda: kbest.Chain.from_edges([0], [2], [0], n_states=2), r"targets\[0\] is 2"),
        (lambda: kbest.Chain.from_edges([0], [0], [0], n_states=10**10), "1 to 10,000,000 states"),
        (lambda: DNA_MODEL.decode("ACEGT"), "'E' at position 2"),
        (lambda: DNA_MODEL.decode("ACéGT"), "'é' at position 2"),
        (lambda: DNA_MODEL.decode(b"AC\xffT"), "position 2"),
        (lambda: DNA_MODEL.decode([0, -1]), "-1 at position 1"),
        (lambda: DNA_MODEL.decode(np.array([0, 256])), "256 at position 1"),
        (lambda: DNA_MODEL.decode(np.array([0.0, 1.0])), "must be integers"),
        (lambda: DNA_MODEL.decode(np.zeros((3, 2), int)), r"shape \(3, 2\)"),
        (lambda: DNA_MODEL.decode(""), "empty"),
        (lambda: DNA_MODEL.decode([]), "empty"),
        (lambda: DNA_MODEL.decode(np.broadcast_to(np.uint8(0), 10**12)), "at most 100,000,000,000 positions"),
        (lambda: DNA_MODEL.decode("A", 0), "at least 1"),
        (lambda: DNA_MODEL.decode("A", within=float("nan")), "within"),
        (lambda: DNA_MODEL.decode("A", method="beam"), "'beam'"),
        (lambda: DNA_MODEL.decode("AC", constraints={2: "+"}), "constraint at 2 is outside"),
        (lambda: DNA_MODEL.decode("AC", constraints={1: "?"}), "'\\?' at position 1"),
        (lambda: DNA_MODEL.decode("AC", constraints=np.zeros((2, 2))), "True or False"),
        (lambda: DNA_MODEL.labelling_log_likelihood("AC", "+"), "1 positions, but the input has 2"),
        (lambda: DNA_MODEL.decode(CHAIN.prepare([[0, 0]])), "another model"),
        (lambda: kbest.HMM(T, E).decode("AC"), "no alphabet"),
        (lambda: kbest.HMM(T, E, alphabet=["a", "bb", "c", "d"]).decode("ac"), "list of tokens"),
        (lambda: CHAIN.decode([[0, 0], [0, np.nan]]), "state 1 at position 1 is NaN"),
        (lambda: CHAIN.posteriors(np.float32([[0, np.inf]])), "state 1 at position 0 is inf"),
        (lambda: CHAIN.decode(np.zeros((4, 3))), r"shape \(n, 2\)"),
        (lambda: CHAIN.decode(np.zeros((0, 2))), "empty"),
        (lambda: kbest.Chain(np.zeros((3, 2, 2))).decode(np.zeros((3, 2))), "3 steps, for 4 positions"),
        (lambda: kbest.HMM.from_hmmlearn(GaussianHMM()), "kbest.Chain"),
    ],
)
def test_errors_report_cause_and_position(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_all_input_types_give_identical_scores():
    expected = DNA_MODEL.decode("ACGTT", 5).scores.tolist()
    codes = np.array([0, 1, 2, 3, 3])
    forms = [
        "acgtu", b"ACGTT", bytearray(b"ACGTT"), list("ACGTT"), iter("ACGTT"), np.array(list("ACGTT")),
        np.str_("ACGTT"), codes.tolist(), tuple(codes), codes[:, None], np.repeat(codes, 2)[::2],
        codes[::-1].copy()[::-1], *(codes.astype(dtype) for dtype in ["u1", "i1", "i2", "i4", ">i4", "u8"]),
    ]  # fmt: skip
    for x in forms:
        assert DNA_MODEL.decode(x, 5).scores.tolist() == expected

    scores = np.random.default_rng(0).integers(-9, 9, (40, 2)).astype(float)
    expected = CHAIN.decode(scores, 5).scores.tolist()
    unaligned = np.frombuffer(b"." + scores.tobytes(), float, offset=1).reshape(40, 2)
    for x in [
        scores.tolist(), np.asfortranarray(scores), np.repeat(scores, 2, axis=1)[:, ::2], scores[::-1].copy()[::-1],
        unaligned, memoryview(scores), *(scores.astype(dtype) for dtype in ["f4", "f2", ">f8", "i4"]),
    ]:  # fmt: skip
        assert CHAIN.decode(x, 5).scores.tolist() == expected
        assert CHAIN.log_likelihood(x) == pytest.approx(CHAIN.log_likelihood(scores))


def test_ambiguous_symbol_marginalizes_over_members():
    for symbol, members in {"R": "AG", "n": "ACGT"}.items():
        total = np.logaddexp.reduce([DNA_MODEL.log_likelihood(f"C{base}G") for base in members])
        assert DNA_MODEL.log_likelihood(f"C{symbol}G") == pytest.approx(total)
    counts = DNA_MODEL.expected_counts(["R"]).emissions
    np.testing.assert_allclose(counts, [[0.1, 0, 0.4, 0], [0.3, 0, 0.2, 0]])
    proteins = kbest.HMM([[1]], np.full((1, 20), 0.05), alphabet=kbest.PROTEIN)
    assert proteins.log_likelihood("X*UObzJ") == pytest.approx(3 * np.log(0.1))
    extended_model = kbest.HMM([[1]], [[0.2, 0.2, 0.2, 0.1, 0.3]], alphabet=kbest.DNA.with_symbols("N"))
    assert extended_model.log_likelihood("nY") == pytest.approx(np.log(0.3 * 0.3))


def test_large_token_alphabet_matches_chain():
    rng = np.random.default_rng(0)
    words = [f"w{word_index}" for word_index in range(5000)]
    model = kbest.HMM(T, rng.dirichlet(np.ones(5000), 2), alphabet=words)
    tokens, _ = model.generate(50, seed=0)
    scores = np.log(model.emissions.T[[words.index(token) for token in tokens]])
    chain = kbest.Chain(np.log(T), np.log([0.5, 0.5]))
    assert model.decode(tokens, 9).scores.tolist() == chain.decode(scores, 9).scores.tolist()


def test_sparse_and_imported_models_match_hmmlearn():
    peer = CategoricalHMM(2)
    peer.startprob_, peer.transmat_, peer.emissionprob_ = np.array([0.3, 0.7]), np.array(T), np.array(E)
    x, _ = peer.sample(500, random_state=0)
    score, states = peer.decode(x)
    for model in (kbest.HMM.from_hmmlearn(peer), kbest.HMM(scipy.sparse.csr_array(T), E, [0.3, 0.7])):
        assert model.decode(x).scores[0] == pytest.approx(score)
        assert np.array_equal(model.decode(x)[0].states, states)
        np.testing.assert_allclose(model.posteriors(x), peer.predict_proba(x), atol=1e-10)
    with pytest.raises(TypeError, match="from_edges"):
        kbest.Chain(scipy.sparse.eye(2))


def test_models_are_immutable_and_copy_arrays():
    transitions = np.array(T)
    model = kbest.HMM(transitions, E)
    transitions[:] = 0
    assert model.transitions.tolist() == T
    with pytest.raises(ValueError, match="read-only"):
        model.emissions[0, 0] = 1
    with pytest.raises(AttributeError):
        model.start = [1, 0]


def test_models_and_results_round_trip_through_pickle():
    checked = 0
    for seed in range(60):
        problem = sample_problem(seed, masked=False)
        if enumerate_paths(problem):
            model = pickle.loads(pickle.dumps(problem.model))
            assert np.array_equal(model.transitions, problem.model.transitions)
            paths, expected = pickle.loads(pickle.dumps(model.decode(problem.x, 5))), model.decode(problem.x, 5)
            assert [path.trace.tolist() for path in paths] == [path.trace.tolist() for path in expected]
            assert paths.labellings == problem.model.decode(problem.x, 5).labellings
            assert paths.probabilities.tolist() == expected.probabilities.tolist()
            assert paths.labelling_mass == expected.labelling_mass
            checked += 1
    assert checked > 30
    assert len(pickle.dumps(CHAIN.decode(np.zeros((100_000, 2)), 3).drop_input())) < 110_000
    assert pickle.loads(pickle.dumps(kbest.NoPathError(4, 2))).position == 4


def test_results_are_independent_of_input_buffer():
    x = np.random.default_rng(0).normal(size=(9, 2))
    expected, paths = CHAIN.decode(x.copy(), 4).probabilities, CHAIN.decode(x, 4)
    x[:] = np.nan
    assert paths.probabilities.tolist() == expected.tolist()


def iterate_runs(values):
    start = 0
    for value, group in itertools.groupby(values):
        stop = start + len(list(group))
        yield value, start, stop
        start = stop


@pytest.mark.parametrize("m", [3, 300])
def test_segments_and_differences_match_states(m):
    checked = 0
    for seed in range(12 if m == 3 else 3):
        problem = sample_problem(seed, n=150, m=m, model_type="hmm", density=0.9 if m == 3 else 0.03, masked=False)
        if not has_path(problem):
            continue
        for paths in (problem.model.decode(problem.x, 40), problem.model.sample_paths(problem.x, 5, seed=0)):
            assert paths.states.dtype == (np.uint8 if m == 3 else np.uint16)
            changed = []
            for rank, path in enumerate(paths):
                assert path.states.dtype == np.int32
                assert list(path.labelling) == [problem.model.labels[state] for state in paths.states[rank]]
                assert path.segments == list(iterate_runs(path.labelling))
                differs = list(iterate_runs(paths.states[rank] != paths.states[0]))
                assert path.differences == [(start, stop) for is_different, start, stop in differs if is_different]
                for interval in path.differences if rank else [(0, 150)]:
                    changed += [(rank, *segment) for segment in path.segments_between(*interval)]
            table = paths.segment_table(differences=True).tolist()
            assert [(rank, paths.label_names[label], *span) for rank, label, *span in table] == changed
        checked += 1
    assert checked >= (6 if m == 3 else 2)


def test_slicing_returns_paths():
    paths = DNA_MODEL.decode("ACGCGTTA", 9)
    sliced = paths[1::3]
    assert np.array_equal(sliced.states, paths.states[1::3])
    assert sliced.mass == pytest.approx(paths.probabilities[1::3].sum())
    assert sliced.labellings == paths.labellings[1::3]
    assert sliced[-1].score == paths[7].score
    assert set(sliced.segment_table()[:, 0]) == {0, 1, 2}
    assert CHAIN.decode([[1, 0]])[0].labelling == ("in",)


def test_constraints_accept_positions_and_ranges():
    constraints = {range(1, 5): {"+", "-"}, range(3, 6): "-", 0: ["+"]}
    labellings = DNA_MODEL.decode("ACGTAC", 100, constraints=constraints).labellings
    assert sorted(labellings) == ["+++---", "++----", "+-+---", "+-----"]
    both = DNA_MODEL.mask({1: "+"}, 6) & DNA_MODEL.labelling_mask(["+", None, {"-"}, "-", "-", "-"])
    assert DNA_MODEL.decode("ACGTAC", 9, constraints=both).labellings == ["++----"]
    for method in (DNA_MODEL.decode, DNA_MODEL.posteriors, DNA_MODEL.annotate, DNA_MODEL.iter_paths):
        with pytest.raises(kbest.NoPathError) as exception_info:
            method("ACGTAC", constraints={range(6): "-", 4: "+"})
        assert exception_info.value.position == 4


def test_negative_infinity_and_minimum_float_exclude_states():
    chain = kbest.Chain(np.zeros((2, 2)), end=[-np.inf, 0])
    assert chain.decode([[5, 0]], 9).states.tolist() == [[1]]
    lowest = np.finfo(float).min
    assert chain.decode([[lowest, 0], [0, 1]]).scores.tolist() == [1]
    assert chain.log_likelihood([[lowest, 0], [0, 1]]) == pytest.approx(1)


def test_decode_supports_70000_states():
    m = 70_000
    order = np.random.default_rng(0).permutation(m)
    chain = kbest.Chain.from_edges(order, np.roll(order, -1), np.zeros(m), n_states=m)
    x = np.zeros((4, m), np.float32)
    x[2, order[-1]] = 1
    paths = chain.decode(x, 2)
    assert paths.states.dtype == np.uint32
    assert paths.states[0].tolist() == order[[-3, -2, -1, 0]].tolist()
    assert chain.log_likelihood(x) == pytest.approx(np.log(m - 1 + np.e))
