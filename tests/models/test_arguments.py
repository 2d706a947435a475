"""Conversion and validation of arguments, and of arrays from every library."""

import copy
import pickle

import numpy as np
import pytest
import scipy.sparse
from small_models import EMISSIONS, TWO_STATE_HMM

import kbest


def test_label_posteriors_with_a_count_do_not_depend_on_the_rest_of_the_batch():
    chain, x = kbest.Chain(np.zeros((2, 2))), np.random.default_rng(0).normal(size=(4, 2))
    options = {"by": "label", "count": kbest.SegmentCount(0, 2)}
    too_short, actual = chain.posteriors_batch([x[:1], x], on_error="return", **options)
    assert isinstance(too_short, kbest.NoPathError)
    np.testing.assert_allclose(actual, chain.posteriors(x, **options))


def test_set_of_state_indices_is_not_parsed_as_boolean_mask():
    assert kbest.HMM(np.eye(2), EMISSIONS, final={0, 1}).final.tolist() == [True, True]
    assert kbest.HMM(np.eye(2), EMISSIONS, final=[False, True]).final.tolist() == [False, True]
    assert kbest.HMM(np.eye(2), EMISSIONS, final=[1, 1]).final.tolist() == [True, True]
    for options in ({"final": [0, 1]}, {"silent": np.array([1, 0])}):
        with pytest.raises(ValueError, match=r"ambiguous: pass the mask \[.*\], or the index set \{0, 1\}"):
            kbest.HMM(np.eye(2), EMISSIONS, **options)


def test_mask_copy_is_read_only_and_stream_copy_raises():
    assert not copy.deepcopy(TWO_STATE_HMM.mask({0: "a"}, 3)).rows.flags.writeable
    with pytest.raises(TypeError, match="stream cannot be copied"):
        copy.copy(TWO_STATE_HMM.stream())


def test_biopython_sequence_is_read_as_text(monkeypatch):
    from Bio.Seq import Seq

    monkeypatch.setattr(Seq, "__iter__", lambda _: pytest.fail("iterated by character"), raising=False)
    assert TWO_STATE_HMM.log_likelihood(Seq("ACGTN")) == TWO_STATE_HMM.log_likelihood("ACGTN")


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: TWO_STATE_HMM.decode({0, 1}), TypeError, "must be an ordered"),
        (lambda: TWO_STATE_HMM.decode(np.array(3)), ValueError, r"shape \(\)"),
        (lambda: TWO_STATE_HMM.decode([b"A", 0]), ValueError, "symbol 0 at position 1"),
        (lambda: TWO_STATE_HMM.decode("AC", count=2), TypeError, "must be a SegmentCount"),
        (lambda: TWO_STATE_HMM.decode_batch({"AC": "GT"}), TypeError, "not a mapping"),
        (lambda: TWO_STATE_HMM.decode_batch(["AC", None], lengths=[1, 1]), TypeError, "input 1: .* must be a sequence"),
        (lambda: kbest.HMM([[1]], [[1]], tying={}), TypeError, "kbest.Tying"),
    ],
)
def test_invalid_argument_raises_expected_type_and_message(call, error, message):
    with pytest.raises(error, match=message):
        call()


CHAIN = kbest.Chain(np.zeros((2, 2)))
SCORES = np.array([[0.0, 1], [2, 0], [0, 3]])


def test_masked_symbol_is_marginalized():
    total = np.logaddexp.reduce([TWO_STATE_HMM.log_likelihood([3, code, 3]) for code in range(4)])
    masked = np.ma.array([3, 99, 3], mask=[0, 1, 0])
    for x in (masked, np.ma.array(list("T?T"), mask=[0, 1, 0]), [3, np.ma.masked, 3], masked[:, None]):
        assert TWO_STATE_HMM.log_likelihood(x) == pytest.approx(total, rel=1e-14)
    np.testing.assert_allclose(TWO_STATE_HMM.log_likelihood_batch(np.ma.stack([masked] * 9)), total, rtol=1e-14)
    assert TWO_STATE_HMM.expected_counts([masked] * 9).emissions.sum() == pytest.approx(18)
    with pytest.raises(ValueError, match="code 99 at position 1"):
        TWO_STATE_HMM.decode(np.ma.array(masked.data, mask=[1, 0, 0]))
    with pytest.raises(ValueError, match="code 4 at position 0"):
        kbest.HMM(np.eye(2), EMISSIONS).decode(np.array([4]))


@pytest.mark.parametrize(
    "call",
    [
        lambda: kbest.Chain(np.ma.log([[0.5, 0], [1, 1]])),
        lambda: kbest.Chain(list(np.ma.log([[0.5, 0], [1, 1]]))),
        lambda: kbest.HMM(np.ma.masked_equal(np.eye(2), 0), EMISSIONS),
        lambda: CHAIN.decode(np.ma.masked_equal(SCORES, 1)),
        lambda: CHAIN.decode_batch(np.ma.masked_equal([SCORES], 1)),
        lambda: CHAIN.decode(SCORES, constraints=np.ma.array(np.ones((3, 2), bool), mask=SCORES == 1)),
    ],
)
def test_masked_scores_and_parameters_are_rejected(call):
    with pytest.raises(ValueError, match=r"(\[0, 1\]|position 0 in column 1) is masked"):
        call()


@pytest.mark.parametrize("method", ["decode_batch", "best_paths", "log_likelihood_batch", "expected_counts"])
@pytest.mark.parametrize("x", [np.array([[0], [3], [1]]), np.array([0, 3, 1]), [0, 3, 1]])
def test_batch_methods_reject_single_input(method, x):
    with pytest.raises(ValueError, match=r"is one input.* pass \[x\], or give lengths="):
        getattr(TWO_STATE_HMM, method)(x)


def test_lengths_split_concatenated_array():
    concatenated = np.array([0, 3, 1, 2, 2])
    expected = TWO_STATE_HMM.log_likelihood_batch([concatenated[:2], concatenated[2:]])
    for x in (concatenated, concatenated[:, None]):
        assert np.array_equal(TWO_STATE_HMM.log_likelihood_batch(x, lengths=[2, 3]), expected)
    assert CHAIN.best_paths(SCORES, lengths=iter([1, 2])).offsets.tolist() == [0, 1, 3]
    with pytest.raises(ValueError, match="must add up to 5"):
        TWO_STATE_HMM.decode_batch(concatenated, lengths=[2, 2])
    with pytest.raises(ValueError, match=r"lengths .* mask.sum\(axis=1\)"):
        CHAIN.decode_batch([SCORES], lengths=np.ones((1, 3), bool))
    with pytest.raises(TypeError, match="lengths must be integers"):
        CHAIN.decode_batch([SCORES], lengths=[2.5])


def test_best_paths_returns_record_with_requested_dtype():
    best = CHAIN.best_paths([SCORES], dtype=np.int64)
    assert best.states.dtype == np.int64 and best.states.tolist() == CHAIN.decode(SCORES).states[0].tolist()
    for operation in (len, iter, lambda record: record[0]):
        with pytest.raises(TypeError):
            operation(best)
    with pytest.raises(ValueError, match="for 200 states, not int8"):
        kbest.Chain(np.zeros((200, 200))).best_paths([], dtype=np.int8)


def test_sparse_emissions_are_accepted_and_sparse_scores_are_rejected():
    assert kbest.HMM(np.eye(2), scipy.sparse.csr_array(EMISSIONS)).emissions.tolist() == EMISSIONS
    with pytest.raises(TypeError, match="the input is a sparse matrix"):
        CHAIN.decode(scipy.sparse.csr_array(SCORES))


def test_tensors_of_each_float_dtype_are_accepted():
    torch = pytest.importorskip("torch")
    expected = CHAIN.decode(SCORES, 3).scores
    chain = kbest.Chain(torch.nn.Parameter(torch.tensor(CHAIN.transitions.copy())), labels=torch.tensor([7, 8]))
    for dtype in (torch.float64, torch.bfloat16, torch.float16):
        x = torch.tensor(SCORES, dtype=dtype, requires_grad=True)
        assert np.array_equal(chain.decode(x, 3).scores, expected)
        assert np.array_equal(chain.decode(list(x), 3).scores, expected)
        assert np.array_equal(chain.decode_batch(x[None], 3, lengths=torch.tensor([3]))[0].scores, expected)
    tags = torch.tensor([8, 7, 7])
    assert chain.labelling_log_likelihood(SCORES, tags) == CHAIN.labelling_log_likelihood(SCORES, [1, 0, 0])
    assert chain.decode(SCORES, constraints={0: tags[0]})[0].labelling[0] == 8


def test_data_frames_and_arrow_arrays_are_accepted():
    pandas, arrow = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    frame = pandas.DataFrame(SCORES, dtype="Float64")
    assert CHAIN.log_likelihood(frame) == CHAIN.log_likelihood(SCORES)
    frame.iloc[1, 1] = None
    with pytest.raises(ValueError, match=r"position 1 in column 1 is <NA>"):
        CHAIN.decode(frame)
    expected = TWO_STATE_HMM.log_likelihood_batch(["AC", "GGT"])
    for xs in (arrow.array(["AC", "GGT"]), arrow.array([[0, 1], [2, 2, 3]]), pandas.Series(["AC", "GGT"])):
        assert np.array_equal(TWO_STATE_HMM.log_likelihood_batch(xs), expected)


UNIFORM = [[0.5, 0.5]] * 2
INVALID_CALLS = {
    "labels must be an ordered": lambda: kbest.HMM(UNIFORM, UNIFORM, labels={0: "a", 1: "b"}),
    "states must be an ordered": lambda: kbest.HMM(UNIFORM, UNIFORM, states={"a", "b"}),
    "alphabet must be an ordered": lambda: kbest.HMM(UNIFORM, UNIFORM, alphabet={"T": 1, "H": 0}),
    "labelling must be an ordered": lambda: CHAIN.labelling_mask({0: 1, 1: 1}),
    "its emissions are over": lambda: kbest.HMM(UNIFORM, kbest.emissions.Table(UNIFORM, alphabet="HT"), alphabet="TH"),
    "ambiguity must map": lambda: kbest.Alphabet("AB", True),
    "one-hot": lambda: CHAIN.labelling_log_likelihood(SCORES, np.eye(2, dtype=int)[[0, 1, 1]]),
    "is -inf, but it must contain True or False": lambda: kbest.Mask([[1, -np.inf]]),
    "rows must be integers": lambda: kbest.Mask([[True]], [0.5]),
    "frozen_emissions must be an integer, not True": lambda: kbest.Tying(frozen_emissions=[True, False]),
    "each group of emissions must be a list": lambda: kbest.Tying(emissions=[0, 1]),
    "each group of transitions must be a list": lambda: kbest.Tying(transitions=[(0, 1)]),
    "a separate argument": lambda: kbest.ModelBuilder("HT").tie_emissions(["a", "b"]),
    "transitions must be a sequence": lambda: kbest.Lattice([[0], [1]], None),
    "blank must be an integer": lambda: kbest.ctc.chain([1], blank=None),
    "an input must be a sequence": lambda: TWO_STATE_HMM.decode(None),
    "a batch method": lambda: TWO_STATE_HMM.decode(["ACGT", "GG"]),
    "k must be an integer": lambda: CHAIN.decode(SCORES, SCORES),
    "within must be a number": lambda: CHAIN.decode(SCORES, within="2"),
    "a list of constraints": lambda: CHAIN.decode_batch([SCORES], constraints=CHAIN.mask({}, 3)),
    "does not use posteriors": lambda: CHAIN.annotate(SCORES, method="viterbi", posteriors=SCORES),
    "length must be from 0": lambda: CHAIN.mask({}, 10**13),
    "n must be an integer": lambda: TWO_STATE_HMM.generate(1e3),
    "an integer or a slice": lambda: CHAIN.decode(SCORES)[[0]],
    "ranks must be a range": lambda: CHAIN.decode(SCORES).segment_table(ranks=[0]),
    "ranks must not be negative": lambda: CHAIN.decode(SCORES).segment_table(ranks=range(-1, 0)),
    "iterator of paths cannot be": lambda: pickle.dumps(CHAIN.iter_paths(SCORES)),
    "max_iterations must be an integer": lambda: TWO_STATE_HMM.fit(["AC"], max_iterations=2.5),
    "is nan, but each input needs": lambda: kbest.cross_validate(TWO_STATE_HMM, ["AC"] * 3, groups=[1, 2, np.nan]),
    "n_components must be from 1 to 256": lambda: kbest.HMM.from_data(
        [SCORES], 2, "gaussian_mixture", n_components=10**9
    ),
    "at most 2,048 features": lambda: kbest.HMM.from_data([np.zeros((2, 5000))], 2, covariance="full"),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_argument_error_names_the_parameter(message):
    with pytest.raises((TypeError, ValueError), match=message):
        INVALID_CALLS[message]()


def test_mask_and_operator_accepts_array_on_either_side():
    mask, array = kbest.Chain(np.zeros((2, 2))).mask({0: 1}, 2), np.array([[True, True], [True, False]])
    assert (mask & array).tolist() == (array & mask).tolist() == [[False, True], [True, False]]


def test_mask_is_accepted_as_labelling():
    assert CHAIN.labelling_log_likelihood(SCORES, CHAIN.labelling_mask([0, 1, 1])) == pytest.approx(3)


def test_symbol_family_accepts_string_alphabet():
    for family in kbest.emissions.Table, kbest.emissions.Markov:
        rows = [[0.2, 0.8]] if family is kbest.emissions.Table else [[[0.2, 0.8]] * 2]
        assert kbest.HMM([[1]], family(rows, alphabet="HT")).log_likelihood("TT") == pytest.approx(np.log(0.64))


def test_frame_with_permuted_axis_labels_is_rejected():
    import pandas as pd

    transitions = pd.DataFrame([[0.9, 0.1], [0.2, 0.8]], index=["rain", "sun"], columns=["rain", "sun"])
    emissions = pd.DataFrame([[0.3, 0.7], [0.6, 0.4]], index=["rain", "sun"], columns=["H", "T"])
    assert kbest.HMM(transitions, emissions, alphabet="HT", states=["rain", "sun"]).transitions[1, 0] == 0.2
    for name, build in {
        "transitions": lambda: kbest.HMM(transitions, UNIFORM, states=["sun", "rain"]),
        "transitions is": lambda: kbest.Chain(transitions.iloc[:, ::-1]),
        "emissions": lambda: kbest.HMM(transitions, emissions, alphabet="TH"),
        "start": lambda: kbest.HMM(transitions, emissions, pd.Series({"sun": 0.7, "rain": 0.3})),
        "'a'": lambda: kbest.ModelBuilder("TH").add_state("a", emissions.loc["sun"]),
    }.items():
        with pytest.raises(ValueError, match=f"{name} .*read positionally"):
            build()


def test_duration_reads_lengths_from_series_index():
    import pandas as pd

    explicit = kbest.Duration.explicit
    assert explicit(pd.Series([5, 3, 5, 5]).value_counts(normalize=True)) == explicit({5: 0.75, 3: 0.25})
    assert explicit(pd.Series([0.75, 0.25])) == explicit({1: 0.75, 2: 0.25})


@pytest.mark.parametrize(
    "model, valid, invalid",
    [
        (TWO_STATE_HMM, "ACG", "AC!"),
        (TWO_STATE_HMM, "ACG", b"AC\xff"),
        (TWO_STATE_HMM, [0, 1, 2], [0, 1, 99]),
        (CHAIN, SCORES, [[0, 0], [0, 0], [0, np.nan]]),
        (CHAIN, SCORES, np.ma.masked_equal(SCORES, 3)),
    ],
)
def test_invalid_input_error_has_index_and_position_in_every_context(model, valid, invalid):
    stream = model.stream()
    stream.push(valid)
    for call, index, position in [
        (lambda: model.decode(invalid), None, 2),
        (lambda: model.posteriors_batch([valid, invalid]), 1, 2),
        (lambda: stream.push(invalid), None, 5),
        (lambda: stream.push(valid, {1: "unknown"}), None, 4),
    ]:
        with pytest.raises(kbest.InvalidInputError, match=f"at position {position} ") as caught:
            call()
        assert (caught.value.index, caught.value.position) == (index, position)


def test_stream_does_not_rewrite_a_token_that_resembles_a_position():
    stream = kbest.HMM([[1]], [[1]], alphabet=["word"]).stream()
    stream.push(["word"] * 3)
    with pytest.raises(kbest.InvalidInputError, match="'at position 7' at position 3 "):
        stream.push(["at position 7"])
