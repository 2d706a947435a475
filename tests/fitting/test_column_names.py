"""A model that was trained on a frame matches later frames by column name."""

import copy
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import kbest
from kbest import HMM, InvalidInputError
from kbest.emissions import Gaussian

NAMES = ("speed", "angle")
START = HMM([[0.9, 0.1], [0.1, 0.9]], Gaussian([[0, 3], [3, 0]], variances=1))
NAMED = copy.replace(START, column_names=NAMES)
X = START.generate(60, seed=0)[0]
COLUMNS = {"speed": X[:, 0], "angle": X[:, 1]}
SHUFFLED_COLUMNS = {"angle": X[:, 1], "site": ["north"] * len(X), "speed": X[:, 0]}
parametrize_libraries = pytest.mark.parametrize("create_frame", [pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch])


def decode_stream(model, x):
    stream = model.stream()
    stream.push(x[:25])
    stream.push(x[25:])
    return stream.finish().scores


OPERATIONS = {
    "decode": lambda model, x: model.decode(x, 2).scores,
    "prepare": lambda model, x: model.posteriors(model.prepare(x)),
    "scores": lambda model, x: model.scores(x),
    "stream": decode_stream,
    "list": lambda model, x: model.log_likelihood_batch([x, x]),
    "generator": lambda model, x: model.log_likelihood_batch(iter([x])),
    "padded": lambda model, x: model.log_likelihood_batch([x, x], lengths=[20, 40]),
    "concatenated": lambda model, x: model.best_paths(x, lengths=[20, 40]).states,
    "counts": lambda model, x: model.expected_counts([x]).transitions,
    "concatenated counts": lambda model, x: model.expected_counts(x, lengths=[20, 40]).transitions,
    "fit": lambda model, x: model.fit([x], max_iterations=2).history,
    "concatenated fit": lambda model, x: model.fit(x, lengths=[20, 40], max_iterations=2).history,
    "cross_validate": lambda model, x: kbest.cross_validate(model, [x[:30], x[30:]], folds=2, max_iterations=2).scores,
}


@parametrize_libraries
@pytest.mark.parametrize("operation", OPERATIONS)
def test_reordered_frame_equals_array_in_model_order(create_frame, operation):
    run_operation = OPERATIONS[operation]
    assert_allclose(run_operation(NAMED, create_frame(SHUFFLED_COLUMNS)), run_operation(START, X))


@parametrize_libraries
def test_training_takes_column_names_from_the_first_frame(create_frame):
    frame, shuffled = create_frame(COLUMNS), create_frame(SHUFFLED_COLUMNS)
    fit = START.fit(iter([frame, shuffled]), max_iterations=2)
    assert fit.history == pytest.approx(START.fit([X, X], max_iterations=2).history)
    models = [
        fit.model,
        pickle.loads(pickle.dumps(fit.model)),
        START.fit(frame, lengths=[20, 40], max_iterations=1).model,
        HMM.from_data([frame], 1),
        HMM.from_data(frame, 1, lengths=[20, 40]),
    ]
    assert {model.column_names for model in models} == {NAMES}
    assert START.column_names is START.fit([X], max_iterations=1).model.column_names is None


def test_from_data_selects_explicit_column_names():
    model = HMM.from_data([pd.DataFrame(SHUFFLED_COLUMNS)], 1, column_names=NAMES)
    assert model.emissions == HMM.from_data([X], 1).emissions and model.column_names == NAMES


def test_missing_or_duplicate_column_raises_with_input_index():
    with pytest.raises(InvalidInputError, match="input 1: the frame has no columns named 'angle'"):
        NAMED.decode_batch([X, pd.DataFrame(X, columns=["speed", "heading"])])
    with pytest.raises(InvalidInputError, match="2 columns named 'speed'"):
        NAMED.decode(pd.DataFrame(X[:, [0, 0, 1]], columns=["speed", "speed", "angle"]))


def test_default_integer_labels_match_by_name_or_by_position():
    frame = pd.DataFrame(X)
    assert NAMED.log_likelihood(frame) == pytest.approx(START.log_likelihood(X))
    model = START.fit([frame], max_iterations=1).model
    assert model.log_likelihood(frame[[1, 0]]) == pytest.approx(model.log_likelihood(X))


def test_symbol_table_selects_its_column():
    coin = HMM([[1]], [[0.9, 0.1]], column_names=["toss"])
    assert coin.log_likelihood(pd.DataFrame({"other": [1, 1], "toss": [0, 1]})) == pytest.approx(np.log(0.09))


@pytest.mark.parametrize("column_names", ["ab", [0, 1], ["a"], ["a", "a"], {"a", "b"}])
def test_invalid_column_names_are_rejected(column_names):
    with pytest.raises((TypeError, ValueError), match="column_names"):
        copy.replace(START, column_names=column_names)
