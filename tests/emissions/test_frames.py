"""Frames of pandas, polars and Arrow: missing values, groups, and categorical columns."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import kbest
from kbest import HMM, InvalidInputError
from kbest.emissions import Gaussian, Independent, Poisson, Table

TRANSITIONS = [[0.9, 0.1], [0.2, 0.8]]
WEATHER = Table([[0.8, 0.2], [0.3, 0.7]], alphabet=["dry", "wet"])
MIXED = HMM(
    TRANSITIONS, Independent({"count": Poisson([1, 6]), "level": Gaussian([0, 2], variances=1), "sky": WEATHER})
)
COLUMNS = {
    "site": ["a", "a", "a", "b", "b", "b"],
    "sky": ["dry", None, "wet", "wet", "dry", None],
    "count": [None, 0, 7, 5, None, 2],
    "level": [0.1, float("nan"), None, 2.5, 0.3, 1.0],
}
X = np.ma.masked_invalid(np.array([COLUMNS["count"], COLUMNS["level"], [0, None, 1, 1, 0, None]], float).T)
CONSTRUCTORS = {
    "pandas": pd.DataFrame,
    "pandas nullable": lambda columns: pd.DataFrame(columns).convert_dtypes(),
    "pandas arrow": lambda columns: pd.DataFrame(columns).convert_dtypes(dtype_backend="pyarrow"),
    "pandas categorical": lambda columns: pd.DataFrame(columns).astype({"sky": "category"}),
    "polars": pl.DataFrame,
    "polars categorical": lambda columns: pl.DataFrame(columns, schema_overrides={"sky": pl.Categorical}),
    "polars enum": lambda columns: pl.DataFrame(columns, schema_overrides={"sky": pl.Enum(["dry", "wet"])}),
    "arrow": pa.table,
    "arrow dictionary": lambda columns: pa.table(columns | {"sky": pa.array(columns["sky"]).dictionary_encode()}),
}
parametrize_constructors = pytest.mark.parametrize("create_frame", CONSTRUCTORS.values(), ids=CONSTRUCTORS)


def group_by_site(frame):
    return frame.groupby("site") if isinstance(frame, pd.DataFrame) else frame.group_by("site")


@parametrize_constructors
def test_null_and_nan_are_missing_and_strings_are_symbols(create_frame):
    frame = create_frame(COLUMNS)
    assert_allclose(MIXED.scores(frame), MIXED.scores(X))
    for column, (name, family) in enumerate(MIXED.emissions.families.items()):
        expected = HMM(TRANSITIONS, Independent([family])).log_likelihood(X[:, column])
        assert HMM(TRANSITIONS, family).log_likelihood(frame[name]) == pytest.approx(expected)
        assert HMM(TRANSITIONS, family, column_names=[name]).log_likelihood(frame) == pytest.approx(expected)


@parametrize_constructors
def test_groups_and_concatenated_frames_are_batches(create_frame):
    frame, expected = create_frame(COLUMNS), MIXED.log_likelihood_batch([X[:3], X[3:]])
    assert_allclose(MIXED.log_likelihood_batch(group_by_site(frame)), expected)
    assert_allclose(MIXED.log_likelihood_batch(frame, lengths=[3, 3]), expected)
    assert_allclose(MIXED.expected_counts(group_by_site(frame)).log_likelihoods, expected)
    assert MIXED.fit(group_by_site(frame), max_iterations=1).history == pytest.approx([expected.sum()])


@parametrize_constructors
def test_from_data_infers_alphabets_and_omits_group_keys(create_frame, tmp_path):
    frame = create_frame(COLUMNS)
    model = HMM.from_data(group_by_site(frame), 1)
    assert model.column_names == ("sky", "count", "level")
    assert [type(family) for family in model.emissions.families.values()] == [Table, Gaussian, Gaussian]
    model.save(tmp_path / "model.json")
    for loaded in kbest.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(model)):
        assert loaded.emissions.families["sky"].alphabet.symbols == ("dry", "wet")
        assert loaded.log_likelihood(frame) == model.log_likelihood(frame)
    for family in "table", "markov", "gaussian":
        assert HMM.from_data([frame], 1, family, column_names=["sky"]).alphabet.symbols == ("dry", "wet")
        assert HMM.from_data([frame["sky"]], 1, family).alphabet.symbols == ("dry", "wet")
    counts = HMM.from_data(frame, 1, {"count": "table"}, lengths=[3, 3])
    assert counts.emissions.families["count"].n_symbols == 8 and counts.column_names == ("count",)


def test_fit_does_not_adopt_a_group_key_as_a_column():
    groups = group_by_site(pd.DataFrame(COLUMNS)[["site", "level"]])
    assert HMM(TRANSITIONS, Gaussian([0, 2], variances=1)).fit(groups, max_iterations=1).model.column_names == (
        "level",
    )


def test_object_array_of_a_frame_is_read_by_position():
    assert_allclose(MIXED.scores(pd.DataFrame(COLUMNS)[list(MIXED.column_names)].to_numpy()), MIXED.scores(X))


def test_generated_array_is_an_input_in_the_order_of_the_columns():
    frame = pd.DataFrame(np.random.default_rng(0).normal([5, 0, -5], size=(50, 3)), columns=["rain", "unused", "flow"])
    model = HMM.from_data([frame], 1, "regression", covariates=["rain"], column_names=["rain", "flow"])
    x, _ = model.generate(50, seed=0, covariates=frame)
    assert_allclose(x[:, 0], frame["rain"])
    assert abs(x[:, 1].mean() + 5) < 1 and np.isfinite(model.log_likelihood(x))


@pytest.mark.parametrize("create_frame", [pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda frame: HMM.from_data([frame], 2, {"speed": "gamma"}), "unknown column 'speed'"),
        (lambda frame: HMM.from_data([frame], 2, {"sky": "gamma"}), "column 'sky' at position 0 is 'dry'"),
        (lambda frame: HMM.from_data([frame], 2, {"level": "poisson"}), "column 'level' at position 0 is 0.1"),
        (lambda frame: HMM.from_data([frame], 2, {"level": "table"}), "column 'level' at position 0 is 0.1"),
        (
            lambda frame: HMM.from_data(
                [frame], 2, "regression", covariates=["level"], column_names=["count", "level"]
            ),
            "column 'level' at position 1 is missing",
        ),
        (
            lambda frame: HMM([[1]], Independent({"site": Table([[1]], alphabet=["a"])})).decode(frame),
            "'b' in column 'site' at position 3",
        ),
    ],
)
def test_error_names_the_column_and_the_row(create_frame, run, message):
    with pytest.raises(InvalidInputError, match=message):
        run(create_frame(COLUMNS))


@pytest.mark.parametrize("dates", [pd.date_range("2020", periods=99), pd.date_range("2020", periods=99).astype(str)])
def test_dates_are_not_symbols_by_default(dates):
    with pytest.raises(InvalidInputError, match="column 'date'"):
        HMM.from_data([pd.DataFrame({"date": dates, "level": np.arange(99.0)})], 2)


def test_array_may_have_columns_after_the_selected_ones():
    x = np.random.default_rng(0).gamma(2, size=(50, 2))
    fit = HMM.from_data([x], 1, {0: "gamma"}).fit([x])
    assert fit.log_likelihood == pytest.approx(HMM.from_data([x[:, 0]], 1, "gamma").fit([x[:, 0]]).log_likelihood)


@pytest.mark.parametrize("convert", [np.asarray, pd.DataFrame])
def test_column_may_be_a_covariate_of_both_emissions_and_transitions(convert):
    x = convert(np.random.default_rng(0).normal(size=(50, 2)))
    fit = HMM.from_data([x], 2, "regression", covariates=[1], transition_covariates=[1]).fit([x], max_iterations=2)
    assert pickle.loads(pickle.dumps(fit.model)).log_likelihood(x) == pytest.approx(fit.log_likelihood)
    assert fit.model.emission_columns == (0, 1)


@pytest.mark.parametrize(("value", "message"), [("high", "is 'high'"), (None, "is missing")])
def test_from_data_rejects_an_invalid_transition_covariate(value, message):
    frame = pd.DataFrame({"level": np.arange(40.0), "wind": [1.5] * 39 + [value]})
    with pytest.raises(ValueError, match=f"column 'wind' at position 39 {message}"):
        HMM.from_data([frame], 2, transition_covariates=["wind"])


def test_groupby_is_not_one_input():
    groups = pd.DataFrame({"id": [0, 0, 1], "level": [1.0, 2.0, 3.0]}).groupby("id")
    with pytest.raises(ValueError, match="a groupby is a batch of inputs"):
        HMM([[1]], Gaussian([0], variances=1)).decode(groups)
