"""`from_data` and `fit` with their defaults reach the log-likelihoods that other packages and textbooks report."""

import numpy as np
import pytest

import kbest


@pytest.mark.parametrize(("start", "expected", "count"), [("free", -328.5275, 11), ("stationary", -329.4603, 9)])
def test_earthquakes_match_zucchini_and_macdonald(shared_data, start, expected, count):
    x = np.loadtxt(shared_data / "timeseries" / "earthquakes.txt")
    fit = kbest.HMM.from_data([x], 3, family="poisson").fit([x], start=start)
    assert fit.log_likelihood == pytest.approx(expected, abs=0.005)
    assert fit.n_parameters == count


def test_elk_match_movehmm(shared_data):
    tracks = pytest.importorskip("pandas").read_csv(shared_data / "timeseries" / "elk.csv").groupby("ID")
    family = {"step": "gamma", "angle": "von_mises"}
    fit = kbest.HMM.from_data(tracks, 2, family=family, transition_covariates=["dist_water"]).fit(tracks)
    assert fit.log_likelihood == pytest.approx(-1884.7466, abs=0.05)
    assert fit.n_parameters == 15


def test_federal_funds_rate_matches_statsmodels():
    x = np.array(pytest.importorskip("statsmodels.tsa.regime_switching.tests.test_markov_regression").fedfunds)
    fit = kbest.HMM.from_data([x], 2, family="regression", lags=1, covariance="tied").fit([x], start="stationary")
    assert fit.log_likelihood == pytest.approx(-264.711, abs=0.05)
    assert fit.n_parameters == 7
