import math
import pickle

import numpy as np
import pytest
import scipy.sparse
from hmmlearn.hmm import CategoricalHMM
from instrumentation import trace_memory

import kbest
from kbest import HMM, Tying
from kbest.fitting import batches, path_counts

METHODS = [
    {"method": "baum_welch"},
    {"method": "viterbi"},
    {"method": "conditional"},
    {"method": "conditional", "batch_size": 3},
]


def sample_distributions(rng, rows, columns):
    return rng.dirichlet(np.full(columns, 2.0), rows)


def create_random_hmm(rng, m=3, symbols=4, **options):
    return HMM(
        sample_distributions(rng, m, m),
        sample_distributions(rng, m, symbols),
        sample_distributions(rng, 1, m)[0],
        **options,
    )


def create_silent_hmm(rng):
    """States 1 and 3 are silent, and may come first, last, and one after the other."""
    rows = sample_distributions(rng, 4, 5)
    rows[1, 1] = rows[3, 3] = rows[1, 3] = 0
    rows /= rows.sum(axis=1, keepdims=True)
    silent = np.array([False, True, False, True])
    emissions = sample_distributions(rng, 4, 2) * ~silent[:, None]
    start = sample_distributions(rng, 1, 4)[0]
    return HMM(rows[:, :4], emissions, start, end=rows[:, 4], silent=silent, labels=["p", None, "q", None])


def sample_labelled_inputs(hmm, count, length):
    rng = np.random.default_rng(0)

    def sample_indices(rows):
        return (rows.cumsum(axis=-1)[..., :-1] < rng.random((*rows.shape[:-1], 1))).sum(axis=-1)

    steps = [sample_indices(np.tile(hmm.start, (count, 1)))]
    for _ in range(length - 1):
        steps.append(sample_indices(hmm.transitions[steps[-1]]))
    states = np.transpose(steps)
    return sample_indices(hmm.emissions[states]), np.array(hmm.labels)[states].tolist()


def enumerate_paths(hmm, x, labelling):
    """Yield (probability, trace) by depth-first search, for a model with end probabilities."""

    def extend_path(probability, trace, position):
        state = trace[-1]
        if not hmm.silent[state]:
            if position == len(x) or hmm.labels[state] not in (labelling[position] or hmm.labels):
                return
            probability *= hmm.emissions[state, x[position]]
            position += 1
        if position == len(x):
            yield probability * hmm.end[state], trace
        for target in np.flatnonzero(hmm.transitions[state]):
            yield from extend_path(probability * hmm.transitions[state, target], [*trace, target], position)

    for state in range(hmm.n_states):
        yield from extend_path(hmm.start[state], [state], 0)


def test_five_iterations_match_hmmlearn():
    rng = np.random.default_rng(0)
    hmm = create_random_hmm(rng, 4, 6)
    xs = [rng.integers(6, size=n) for n in (1, 7, 50, 300)]
    reference = CategoricalHMM(4, n_features=6, n_iter=5, tol=-np.inf, init_params="")
    reference.startprob_, reference.transmat_, reference.emissionprob_ = map(
        np.array, (hmm.start, hmm.transitions, hmm.emissions)
    )
    reference.fit(np.concatenate(xs)[:, None], [len(x) for x in xs])

    fit = hmm.fit(xs, max_iterations=5, tolerance=0)
    assert not fit.converged
    assert fit.history == pytest.approx(list(reference.monitor_.history), abs=1e-8)
    assert fit.model.start == pytest.approx(reference.startprob_, abs=1e-8)
    assert fit.model.transitions == pytest.approx(reference.transmat_, abs=1e-8)
    assert fit.model.emissions == pytest.approx(reference.emissionprob_, abs=1e-8)


@pytest.mark.parametrize("method", ["baum_welch", "viterbi"])
@pytest.mark.parametrize("seed", range(3))
def test_iteration_with_silent_states_and_partial_labels_matches_enumeration(method, seed, monkeypatch):
    monkeypatch.setattr(path_counts, "_COUNT_CHUNK_SIZE", 1 + 3 * seed)
    monkeypatch.setattr(batches, "_DECODE_CHUNK_BYTES", 2 + 4 * seed)
    hmm = create_silent_hmm(np.random.default_rng(seed))
    xs, weights = [[0], [1, 0, 0], [0, 1], [1, 1, 0]], [1, 0.5, 2, 3]
    labellings = [None, ["p", None, {"p", "q"}], "qp", [None, "q", None]]
    start, rows, emissions = np.zeros(4), np.zeros((4, 5)), np.zeros((4, 2))
    score = 0
    for x, labelling, weight in zip(xs, labellings, weights, strict=True):
        paths = list(enumerate_paths(hmm, x, labelling or [None] * len(x)))
        paths = [max(paths)] if method == "viterbi" else paths
        total = sum(probability for probability, _ in paths)
        score += weight * math.log(total)
        for probability, trace in paths:
            posterior = weight * probability / total
            start[trace[0]] += posterior
            np.add.at(rows, (trace, [*trace[1:], 4]), posterior)
            np.add.at(emissions, ([state for state in trace if not hmm.silent[state]], x), posterior)

    def estimate_probabilities(counts, previous):
        counts = np.where(counts.any(axis=-1, keepdims=True), counts + 0.25 * (previous > 0), previous)
        return counts / np.maximum(counts.sum(axis=-1, keepdims=True), 1e-300)

    fit = hmm.fit(xs, labellings=labellings, weights=weights, method=method, pseudocount=0.25, max_iterations=1)
    assert fit.history == pytest.approx([score])
    assert fit.model.start == pytest.approx(estimate_probabilities(start, hmm.start))
    assert fit.model.emissions == pytest.approx(estimate_probabilities(emissions, hmm.emissions))
    assert np.c_[fit.model.transitions, fit.model.end] == pytest.approx(
        estimate_probabilities(rows, np.c_[hmm.transitions, hmm.end])
    )


def create_tied_hmm():
    """Return a model with zeros, a partial tie, a tie within a row, frozen values and an unreachable state."""
    transitions = [
        [0.5, 0.3, 0.2, 0, 0],
        [0.1, 0.5, 0, 0.4, 0],
        [0.3, 0.3, 0.3, 0.1, 0],
        [0.25, 0.25, 0.5, 0, 0],
        [0.1, 0.2, 0, 0, 0.7],
    ]
    emissions = [[0.6, 0.3, 0.1], [0.2, 0.8, 0], [0.6, 0.3, 0.1], [0.2, 0.1, 0.7], [0.5, 0.3, 0.2]]
    tying = Tying([[0, 2]], [[(0, 0), (1, 1)], [(2, 0), (2, 1)]], [3], [(3, 2), (2, 3)])
    return HMM(transitions, emissions, [0.5, 0.3, 0.2, 0, 0], labels="pqqpp", tying=tying)


def sample_partly_labelled_inputs():
    rng = np.random.default_rng(1)
    xs, labellings = sample_labelled_inputs(create_tied_hmm(), 8, 30)
    return xs, [[label if rng.random() < 0.6 else None for label in labels] for labels in labellings]


@pytest.mark.parametrize("options", METHODS)
@pytest.mark.parametrize("extra", [{}, {"pseudocount": 1, "anchor": 2, "restarts": 2}])
def test_fit_preserves_zeros_ties_and_frozen_parameters(options, extra):
    hmm = create_tied_hmm()
    xs, labellings = sample_partly_labelled_inputs()
    model = hmm.fit(xs, labellings=labellings, max_iterations=6, **options, **extra).model
    transitions, emissions = model.transitions, model.emissions
    assert not transitions[hmm.transitions == 0].any() and not model.start[3:].any() and emissions[1, 2] == 0
    assert transitions[0, 0] == transitions[1, 1] != 0.5
    assert transitions[2, 0] == transitions[2, 1] != 0.3
    assert emissions[0].tolist() == emissions[2].tolist() != hmm.emissions[0].tolist()
    assert (transitions[3, 2], transitions[2, 3]) == (0.5, 0.1)
    assert emissions[3:].tolist() == hmm.emissions[3:].tolist()
    assert transitions[4].tolist() == hmm.transitions[4].tolist()
    assert transitions.sum(axis=1) == pytest.approx(1, abs=1e-12)
    assert (model.tying, model.labels) == (hmm.tying, hmm.labels)


@pytest.mark.parametrize("options", METHODS[:3])
def test_objective_is_nondecreasing(options):
    xs, labellings = sample_partly_labelled_inputs()
    history = (
        create_tied_hmm().fit(xs, labellings=labellings, max_iterations=25, tolerance=0, anchor=0, **options).history
    )
    assert min(np.diff(history)) > -1e-9
    assert history[-1] > history[0] + 1


@pytest.mark.parametrize("options", METHODS)
@pytest.mark.parametrize("extra", [{}, {"restarts": 1}, {"weights": [1e-30, 1e30]}])
def test_default_fit_keeps_nonzero_probabilities_positive(options, extra):
    hmm = create_tied_hmm()
    model = hmm
    for _ in range(3):
        model = model.fit([[0] * 9, [0, 0]], labellings=["p" * 9, "pq"], max_iterations=20, **options, **extra).model
    for name in ("start", "transitions", "emissions"):
        assert np.array_equal(getattr(model, name) > 0, getattr(hmm, name) > 0)


def test_default_fit_is_maximum_likelihood_with_probability_floor():
    coin = HMM([[1]], [[0.4, 0.3, 0.3]])
    assert coin.fit([[0, 0, 0, 1]]).model.emissions[0] == pytest.approx([0.75, 0.25, 1e-9], rel=1e-8)
    for options in {"pseudocount": 0}, {"emission_pseudocount": 0}:
        assert coin.fit([[0, 0, 0, 1]], **options).model.emissions.tolist() == [[0.75, 0.25, 0]]


def test_tied_transition_counts_are_aggregated():
    tying = Tying(transitions=[[(0, 0), (1, 1)]])
    hmm = HMM([[0.5, 0.25, 0.25], [0.25, 0.5, 0.25], [0.5, 0.5, 0]], np.eye(3), alphabet="abc", tying=tying)
    model = hmm.fit(["aaaabbacabc"], max_iterations=1).model
    # a loops 3 times and leaves 3 times; b loops once and leaves twice.
    assert model.transitions[0] == pytest.approx([4 / 9, 5 / 9 * 2 / 3, 5 / 9 / 3])
    assert model.transitions[1] == pytest.approx([5 / 9 / 2, 4 / 9, 5 / 9 / 2])


def test_fit_recovers_generating_parameters():
    truth = HMM([[0.95, 0.05], [0.1, 0.9]], [[0.6, 0.3, 0.1], [0.05, 0.25, 0.7]])
    start_model = HMM([[0.7, 0.3], [0.3, 0.7]], [[0.4, 0.3, 0.3], [0.3, 0.3, 0.4]])
    fit = start_model.fit(sample_labelled_inputs(truth, 10, 3000)[0], max_iterations=300)
    assert fit.converged
    assert fit.model.transitions == pytest.approx(truth.transitions, abs=0.015)
    assert fit.model.emissions == pytest.approx(truth.emissions, abs=0.015)


def test_conditional_training_matches_scipy_optimum():
    from scipy.optimize import minimize
    from scipy.special import softmax

    rng = np.random.default_rng(2)
    xs, labellings = sample_labelled_inputs(create_random_hmm(rng, 4, 3, labels="ppqq"), 12, 8)

    def compute_objective(model):
        joint = sum(map(model.labelling_log_likelihood, xs, labellings, strict=True))
        prior = sum(np.log(table).sum() for table in (model.start, model.transitions, model.emissions))
        return joint - sum(map(model.log_likelihood, xs)) + 0.5 * prior

    def create_model(logits):
        transitions, emissions = softmax(logits[:4].reshape(2, 2), 1), softmax(logits[4:10].reshape(2, 3), 1)
        return HMM(transitions, emissions, softmax(logits[10:]), labels="pq")

    best = -minimize(lambda logits: -compute_objective(create_model(logits)), np.zeros(12), tol=1e-3).fun
    options = {"labellings": labellings, "method": "conditional", "pseudocount": 0.5}
    fit = create_model(np.zeros(12)).fit(xs, tolerance=1e-8, **options)
    assert fit.converged
    assert compute_objective(fit.model) == pytest.approx(best, abs=1e-4)
    batched = create_model(np.zeros(12)).fit(xs, batch_size=4, max_iterations=60, learning_rate=0.1, **options)
    assert compute_objective(batched.model) == pytest.approx(best, abs=0.05)


@pytest.mark.parametrize("options", METHODS)
def test_large_anchor_preserves_initial_parameters(options):
    xs, labellings = sample_partly_labelled_inputs()
    model = create_tied_hmm().fit(xs, labellings=labellings, anchor=1e7, max_iterations=30, **options).model
    assert model.emissions == pytest.approx(create_tied_hmm().emissions, abs=2e-3)


def test_emission_pseudocount_broadcasts_per_symbol():
    fit = HMM([[1]], [[0.5, 0.25, 0.25]]).fit([[0, 0]], emission_pseudocount=[1, 2, 5])
    assert fit.model.emissions[0] == pytest.approx([0.3, 0.2, 0.5])


@pytest.mark.parametrize("method", ["baum_welch", "viterbi"])
def test_ambiguity_code_count_is_distributed_over_members(method):
    hmm = HMM([[1]], [[0.1, 0.2, 0.3, 0.4]], alphabet=kbest.DNA)
    model = hmm.fit(["cR"], method=method, pseudocount=0, max_iterations=1).model
    assert model.emissions[0] == pytest.approx([0.125, 0.5, 0.375, 0])


@pytest.mark.parametrize("options", METHODS[:3])
def test_integer_weights_equal_repeated_inputs_for_any_thread_count(options):
    xs, labellings = sample_partly_labelled_inputs()
    weights = [2, 0, 1, 3, 1, 1, 0, 2]
    copies = np.repeat(np.arange(8), weights)
    options = {
        **options,
        "max_iterations": 1 if options["method"] != "conditional" else 200,
        "tolerance": 1e-9,
    }
    weighted = create_tied_hmm().fit(xs, labellings=labellings, weights=weights, anchor=5, threads=1, **options)
    copied = create_tied_hmm().fit(
        (xs[i] for i in copies), labellings=[labellings[i] for i in copies], anchor=5, threads=3, **options
    )
    assert weighted.history[0] == pytest.approx(copied.history[0])
    assert weighted.model.transitions == pytest.approx(copied.model.transitions, abs=1e-4)


def test_seeded_restarts_escape_saddle_point_reproducibly():
    xs = ["aaaaaaaabbbbbbbb", "bbbbbbbbbaaaaaaa"]
    symmetric = HMM(np.full((2, 2), 0.5), np.full((2, 2), 0.5), alphabet="ab")
    first, repeated, other = (symmetric.fit(xs, restarts=3, seed=seed) for seed in (1, 1, 2))
    assert first.history[-1] > symmetric.fit(xs).history[-1] + 5
    assert first.history == repeated.history != other.history


@pytest.mark.parametrize("create_layout", [np.array, scipy.sparse.csr_array, "edges"])
def test_zero_transitions_are_removed_in_every_layout(create_layout):
    matrix = np.full((3, 3), 1 / 3)
    transitions = (
        kbest.SparseTransitions(*matrix.nonzero(), matrix.ravel())
        if create_layout == "edges"
        else create_layout(matrix)
    )
    fit = HMM(transitions, np.eye(3)).fit([[2, 1, 1, 2, 0, 2]], max_iterations=3, tolerance=0, pseudocount=0)
    assert type(fit.model.transitions) is type(transitions)
    actual = dict(zip(zip(*fit.model.edges, strict=True), fit.model.edge_probabilities, strict=True))
    assert actual == pytest.approx({(0, 2): 1, (1, 1): 0.5, (1, 2): 0.5, (2, 0): 0.5, (2, 1): 0.5})


@pytest.mark.parametrize("options", METHODS)
def test_no_path_error_reports_input_index_and_position(options):
    hmm = HMM(np.full((2, 2), 0.5), [[0.5, 0.5], [0, 1]], alphabet="ab", labels="pq")
    labellings = ["qq", "pq", None, "ppq", "pp"]
    with pytest.raises(kbest.NoPathError, match="input 3") as caught:
        hmm.fit(["aa", "ab", "a", "bba", "ba"], labellings=labellings, weights=[0, 1, 1, 1, 1], **options)
    assert (caught.value.index, caught.value.position) == (3, 2)


def test_callback_stops_training_and_progress_bar_is_printed(capsys):
    calls = []

    def stop_at_third_iteration(iteration, model, log_likelihood):
        calls.append((model, log_likelihood))
        return iteration == 3

    fit = create_tied_hmm().fit(sample_partly_labelled_inputs()[0], callback=stop_at_third_iteration, progress=True)
    assert [value for _, value in calls] == fit.history and len(calls) == 3
    assert fit.model is calls[-1][0] and not fit.converged
    assert "log-likelihood" in capsys.readouterr().err


@pytest.mark.parametrize("progress", [False, True])
def test_callback_is_called_even_if_it_is_an_empty_container(progress):
    class Recorder(list):
        def __call__(self, iteration, model, log_likelihood):
            self.append(log_likelihood)

    recorder = Recorder()
    fit = create_tied_hmm().fit(
        sample_partly_labelled_inputs()[0], max_iterations=2, callback=recorder, progress=progress
    )
    assert recorder == fit.history


@pytest.mark.parametrize(
    ("xs", "options", "message"),
    [
        ([], {}, "no inputs"),
        (["ab", "az"], {}, "input 1.*'z'"),
        (["ab", "ab", "az"], {"weights": [0, 1, 1]}, "input 2.*'z'"),
        (["ab", ""], {}, "input 1.*empty"),
        (["ab"], {"labellings": ["p"]}, "input 0.*2 symbols but 1 labels"),
        (["ab"], {"labellings": ["pz"]}, "input 0.*'z'"),
        (["ab"], {"labellings": ["pp", "pp"]}, "more labellings than the 1 inputs"),
        (["ab"], {"method": "conditional"}, "needs labellings"),
        (["ab"], {"method": "conditional", "labellings": [None]}, "needs labellings"),
        (["ab"], {"method": "gibbs"}, "method must be"),
        (["ab"], {"weights": [-1]}, r"weights\[0\] is -1"),
        (["ab"], {"weights": [0]}, "every weight is 0"),
        (["ab"], {"weights": [1, 1]}, "shape"),
        (["ab"], {"pseudocount": math.nan}, "pseudocount"),
        (["ab"], {"emission_pseudocount": [1, 1, 1]}, "shape"),
        pytest.param(["ab"], {"emission_pseudocount": 1e308}, "overflow", marks=pytest.mark.filterwarnings("ignore")),
        pytest.param(["a", "a"], {"weights": [1e308] * 2}, "overflow", marks=pytest.mark.filterwarnings("ignore")),
        (["ab"], {"max_iterations": 0}, "max_iterations"),
        (["ab"], {"batch_size": 2}, "conditional training only"),
    ],
)
def test_invalid_argument_raises_value_error(xs, options, message):
    with pytest.raises(ValueError, match=message):
        HMM([[1]], [[0.5, 0.5]], alphabet="ab", labels="p").fit(xs, **options)


def test_invalid_batch_type_raises_type_error():
    hmm = HMM([[1]], [[0.5, 0.5]], alphabet="ab")
    for xs, message in [("abab", "list"), (["a", {"a", "b"}], "input 1.*order"), ([hmm.prepare("a")], "prepared")]:
        with pytest.raises(TypeError, match=message):
            hmm.fit(xs)


def test_viterbi_training_counts_transitions_without_lookup_table():
    m = 300
    ring = 0.5 * (np.eye(m) + np.roll(np.eye(m), 1, axis=1))
    model = HMM(ring, np.eye(m)).fit([[298, 298, 298, 299, 0], [299, 299]], method="viterbi").model
    assert model.transitions[298, 298:] == pytest.approx([2 / 3, 1 / 3])
    assert model.transitions[299, [299, 0]] == pytest.approx([0.5, 0.5])
    assert model.transitions[:298].tolist() == ring[:298].tolist()


def test_viterbi_training_counts_long_path_with_bounded_memory():
    x = "ACGGCTTA" * 250_000
    hmm = create_random_hmm(np.random.default_rng(0), 2, 4, alphabet=kbest.DNA)
    with trace_memory() as usage:
        hmm.fit([x], method="viterbi", max_iterations=1)
    assert usage.peak_bytes < 6 * len(x)


def test_trained_model_equals_model_constructed_from_its_arrays():
    start = kbest.HMM([[0.9, 0.1], [0.2, 0.8]], [[0.4, 0.3, 0.2, 0.1], [0.1, 0.2, 0.3, 0.4]], alphabet=kbest.DNA)
    x = "AACANGTTTGTTACAAC"
    trained = start.fit([x], max_iterations=3).model
    rebuilt = kbest.HMM(trained.transitions, trained.emissions, trained.start, alphabet=kbest.DNA)
    assert trained.decode(x, 9).scores.tolist() == rebuilt.decode(x, 9).scores.tolist()
    assert trained.log_likelihood(x) > start.log_likelihood(x)
    for array in trained.transitions, trained.emissions, trained.start, trained.edge_probabilities:
        with pytest.raises(ValueError, match="WRITEABLE"):
            array.flags.writeable = True
    with pytest.raises(ValueError, match="prepared by another model"):
        trained.decode(start.prepare(x))


@pytest.mark.parametrize("create_layout", [np.array, scipy.sparse.csr_array, scipy.sparse.coo_matrix])
def test_trained_model_is_immutable_and_round_trips(create_layout, tmp_path):
    matrix, x = np.array([[0.7, 0], [0, 0.6]]), [0, 1, 1, 0, 0]  # edges that need no sorting
    hmm = HMM(create_layout(matrix), [[0.6, 0.4], [0.2, 0.8]], end=[0.3, 0.4], tying=Tying(frozen_emissions=[1]))
    trained = hmm.fit([x], max_iterations=2).model
    trained.save(tmp_path / "trained.json")
    for model in trained, pickle.loads(pickle.dumps(trained)), kbest.load(tmp_path / "trained.json"):
        assert model.decode(x, 2).scores.tolist() == trained.decode(x, 2).scores.tolist()
        assert (model.tying, scipy.sparse.issparse(model.transitions)) == (hmm.tying, create_layout is not np.array)
        for array in *model.edges, model.edge_probabilities, model.end:
            with pytest.raises(ValueError, match="WRITEABLE"):
                array.flags.writeable = True


def test_alphabet_encoding_round_trips():
    words = kbest.Alphabet(["up", "x", "y"], {"either": "xy"})
    for alphabet, x in (kbest.DNA, "ANT"), (words, ["either", "up"]), (kbest.Alphabet("xy", {"xy": "xy"}), ["xy", "x"]):
        assert alphabet.decode(alphabet.encode(x)) == alphabet.decode(alphabet.encode(x).tolist()) == x
    for code in -1, 200:
        with pytest.raises(ValueError, match=f"code {code} at position 1"):
            kbest.DNA.decode(np.array([0, code]))


def test_default_anchor_prevents_conditional_overfitting():
    emissions = sample_distributions(np.random.default_rng(0), 2, 12)
    truth = kbest.HMM([[0.9, 0.1], [0.1, 0.9]], emissions)
    (x, states), (test_input, test_states) = (truth.generate(n, seed=n) for n in (60, 2000))

    def compute_loss(model):
        return model.log_likelihood(test_input) - model.labelling_log_likelihood(test_input, test_states)

    def train_model(**options):
        return truth.fit([x], labellings=[states], method="conditional", max_iterations=30, **options).model

    assert compute_loss(train_model()) < 1.5 * compute_loss(truth)
    assert compute_loss(train_model(anchor=0)) == compute_loss(train_model(pseudocount=0)) > 2 * compute_loss(truth)
