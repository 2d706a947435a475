"""Time-series models, from the user's data to the fitted model, compared with statsmodels."""

from pathlib import Path

import numpy as np
import pytest

import kbest

SECTION = "Time series"
TIME_BUDGET_SECONDS = 1.0
ELK_PATH = Path(__file__).resolve().parents[2] / "shared" / "data" / "timeseries" / "elk.csv"
MOVEHMM_LOG_LIKELIHOOD = -1884.7466
TOLERANCE_NATS = 0.05


@pytest.fixture
def rates():
    """The quarterly federal funds rate, from statsmodels's own tests."""
    return np.array(pytest.importorskip("statsmodels.tsa.regime_switching.tests.test_markov_regression").fedfunds)


def time_statsmodels(bench, rates):
    """Return the seconds and the log-likelihood of its switching autoregression, without standard errors."""
    from statsmodels.tsa.regime_switching.markov_regression import MarkovRegression

    return bench.time_call(lambda: MarkovRegression(rates[1:], 2, exog=rates[:-1]).fit(cov_type="none").llf)


@pytest.mark.headline
def test_switching_autoregression(bench, rates):
    def fit_model():
        model = kbest.HMM.from_data([rates], 2, family="regression", lags=1, covariance="tied")
        return model.fit([rates], start="stationary", threads=1).log_likelihood

    seconds, actual = bench.time_call(fit_model, record=True)
    baseline_seconds, expected = time_statsmodels(bench, rates)
    assert actual == pytest.approx(expected, abs=TOLERANCE_NATS)
    row_name = "fit a switching autoregression to the federal funds rate, with `from_data`"
    bench.add_comparison(row_name, seconds, baseline_seconds, "statsmodels", 3)


def test_movement_model(bench, rates):
    if not ELK_PATH.exists():
        pytest.skip("needs the real data sets in ../shared/data")
    frame = pytest.importorskip("pandas").read_csv(ELK_PATH)

    def fit_model():
        tracks, family = frame.groupby("ID"), {"step": "gamma", "angle": "von_mises"}
        model = kbest.HMM.from_data(tracks, 2, family=family, transition_covariates=["dist_water"])
        return model.fit(tracks, threads=1).log_likelihood

    seconds, actual = bench.time_call(fit_model, record=True)
    assert actual == pytest.approx(MOVEHMM_LOG_LIKELIHOOD, abs=TOLERANCE_NATS)
    row_name = "fit elk tracks with a transition covariate, with `from_data`"
    note = "statsmodels has no such model: its time is for the federal funds rate"
    bench.add_comparison(row_name, seconds, time_statsmodels(bench, rates)[0], "statsmodels", 1, note)
