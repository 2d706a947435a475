"""The batch formats that `fit` and `cross_validate` accept, and what a `Fit` reports."""

import math
import pickle
import weakref

import numpy as np
import pytest
from instrumentation import trace_memory

import kbest
from kbest import HMM, Tying
from kbest.emissions import Gaussian, Markov
from kbest.fitting import training_set

TRANSITIONS = [[0.8, 0.2], [0.3, 0.7]]
TABLE = HMM(TRANSITIONS, [[0.6, 0.3, 0.1], [0.1, 0.3, 0.6]], alphabet="abc")
MODELS = {
    "table": TABLE,
    "markov": HMM(TRANSITIONS, Markov(np.random.default_rng(0).dirichlet([3] * 3, (2, 3))), alphabet="abc"),
    "gaussian": HMM(TRANSITIONS, Gaussian([0, 2], variances=1)),
}
LENGTHS = [9, 4, 12, 1, 7]
XS = [np.random.default_rng(n).integers(3, size=n) for n in LENGTHS]


class Source:
    """Yields its items on each pass, reusing one buffer."""

    def __init__(self, items):
        self.items = items

    def __iter__(self):
        buffer = np.zeros(max(map(len, self.items)), self.items[0].dtype)
        for item in self.items:
            buffer[: len(item)] = item
            yield buffer[: len(item)]


def create_batch_formats():
    pyarrow, pandas = pytest.importorskip("pyarrow"), pytest.importorskip("pandas")
    padded = np.array([np.pad(x, (0, 12 - len(x)), constant_values=-1) for x in XS])
    return [
        ([x.tolist() for x in XS], None),
        (iter(Source(XS)), None),
        (Source(XS), None),
        (Source(padded), LENGTHS),
        (padded, LENGTHS),
        (np.concatenate(XS), LENGTHS),
        (np.concatenate(XS)[:, None], np.array(LENGTHS)),
        ([x[:, None] for x in XS], None),
        (dict(enumerate(XS)).values(), None),
        (pyarrow.array([x.tolist() for x in XS]), None),
        ([pyarrow.array(x) for x in XS], None),
        ([pandas.Series(x, index=x, dtype="Int64") for x in XS], None),
    ]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("method", ["baum_welch", "viterbi"])
def test_fit_is_independent_of_batch_format(name, method, monkeypatch):
    monkeypatch.setattr(training_set, "_MAX_BUFFERED_VALUES", 10)
    options = {"method": method, "max_iterations": 2, "weights": [1, 0, 2, 1, 3], "threads": 1}
    expected = MODELS[name].fit(XS, **options)
    for xs, lengths in create_batch_formats():
        actual = MODELS[name].fit(xs, lengths=lengths, **options)
        assert [*actual.history, actual.bic] == pytest.approx([*expected.history, expected.bic])


def test_cross_validation_is_independent_of_batch_format():
    options = {"folds": 2, "max_iterations": 2}
    expected = kbest.cross_validate(TABLE, XS, **options).scores
    for xs, lengths in create_batch_formats():
        assert kbest.cross_validate(TABLE, xs, lengths=lengths, **options).scores == pytest.approx(expected)


@pytest.mark.parametrize("options", [{}, {"method": "conditional"}, {"method": "conditional", "batch_size": 2}])
def test_iterable_source_accepts_labellings(options, monkeypatch):
    monkeypatch.setattr(training_set, "_MAX_BUFFERED_VALUES", 10)
    labellings = [x // 2 for x in XS]
    cached, streamed = (
        TABLE.fit(xs, labellings=Source(labellings), max_iterations=3, **options) for xs in (XS, Source(XS))
    )
    assert streamed.history == pytest.approx(cached.history, rel=0.03 if "batch_size" in options else 1e-9)
    assert streamed.history[-1] > streamed.history[0]


def test_lengths_apply_to_label_array():
    expected = kbest.cross_validate(TABLE, XS, labellings=[x // 2 for x in XS], max_iterations=2).scores
    for xs in np.array([np.pad(x, (0, 12 - len(x)), constant_values=-1) for x in XS]), np.concatenate(XS):
        options = {"lengths": LENGTHS, "labellings": xs // 2, "max_iterations": 2}
        assert kbest.cross_validate(TABLE, xs, **options).scores == pytest.approx(expected)
        assert TABLE.fit(xs, **options).n_positions == sum(LENGTHS)


@pytest.mark.parametrize("name", MODELS)
def test_single_input_is_rejected_as_batch(name):
    column = XS[0][:, None]
    for xs in column, XS[0], XS[0].tolist(), column.tolist(), list(column):
        for train in HMM.fit, kbest.cross_validate:
            with pytest.raises(ValueError, match=r"pass \[x\]"):
                train(MODELS[name], xs)
    assert MODELS[name].fit(column.tolist(), lengths=[1] * len(column)).n_positions == len(column)


@pytest.mark.parametrize("method", ["baum_welch", "viterbi"])
def test_masked_symbol_adds_no_counts(method):
    coin = HMM([[1]], [[0.5, 0.5]], alphabet="HT")
    for x in np.ma.array([0, 9, 1, 0], mask=[0, 1, 0, 0]), np.ma.masked_equal(list("H?TH"), "?"):
        assert coin.fit([x], method=method).model.emissions[0] == pytest.approx([2 / 3, 1 / 3])


@pytest.mark.parametrize("name", ["table", "gaussian"])
@pytest.mark.parametrize("method", ["baum_welch", "viterbi"])
def test_fit_streams_iterable_input_with_bounded_memory(name, method, monkeypatch):
    monkeypatch.setattr(training_set, "_MAX_BUFFERED_VALUES", 5000)
    source = Source([np.random.default_rng(0).integers(3, size=5000)] * 100)
    MODELS[name].fit(XS, method=method)  # so that lazy imports are not traced
    with trace_memory() as usage:
        MODELS[name].fit(source, method=method, max_iterations=1, threads=1)
    assert usage.peak_bytes < 100 * 5000 * 8 / 4


def test_source_that_changes_between_passes_is_rejected():
    class ExhaustedSource:
        items = iter(XS)

        def __iter__(self):
            return self.items

    class ShuffledSource:
        rng = np.random.default_rng(0)

        def __iter__(self):
            return iter(self.rng.permutation([x[:4] for x in XS if len(x) > 3]))

    for source, weights in (ExhaustedSource(), None), (ShuffledSource(), [1, 2, 3, 4]):
        with pytest.raises(ValueError, match="iterated again"):
            TABLE.fit(source, weights=weights)
    assert TABLE.fit(ShuffledSource()).history == pytest.approx(TABLE.fit(list(ShuffledSource())).history)


@pytest.mark.parametrize("method", ["baum_welch", "viterbi"])
def test_invalid_value_reports_original_index_and_position(method):
    bad = np.r_[np.zeros(5000), np.nan]
    with pytest.raises(ValueError, match="input 2: the value at position 5000 is NaN"):
        MODELS["gaussian"].fit([bad, np.ones(3), bad], weights=[0, 1, 1], method=method)


@pytest.mark.parametrize("method", ["baum_welch", "viterbi"])
def test_information_criteria_describe_returned_model(method):
    hmm = HMM([[0.8, 0.2], [0, 1]], TABLE.emissions, alphabet="abc", tying=Tying(frozen_emissions=[1]))
    xs = ["aabcc", "abc"]
    for inputs in xs, [hmm.alphabet.encode(x) for x in xs]:
        fit = hmm.fit(inputs, weights=[1, 2], max_iterations=1, method=method)
        expected = fit.model.log_likelihood(xs[0]) + 2 * fit.model.log_likelihood(xs[1])
        for copy in pickle.loads(pickle.dumps(fit)), fit:
            # One start, one transition and two emissions are free.
            assert (copy.n_parameters, copy.log_likelihood) == (4, pytest.approx(expected))
            assert (copy.aic, copy.bic) == pytest.approx((8 - 2 * expected, 4 * math.log(11) - 2 * expected))


def test_fit_result_does_not_reference_mutable_inputs():
    xs = [XS[0].astype(float)]
    fit, input_reference = MODELS["gaussian"].fit(xs), weakref.ref(xs.pop())
    assert input_reference() is None and fit.log_likelihood == pytest.approx(fit.model.log_likelihood(XS[0]))
    texts = ["abc"]
    fit = TABLE.fit(texts)
    texts[0] = "ccc"
    assert fit.log_likelihood == pytest.approx(fit.model.log_likelihood("abc"))
