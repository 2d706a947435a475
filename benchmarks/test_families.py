"""An EM step of each one-column family, relative to the Gaussian's. A step is a fifth of a fit of five."""

from functools import partial

import numpy as np
import pytest
from measurement import format_duration

import kbest
from kbest.emissions import Gamma, Gaussian, NegativeBinomial, Regression, StudentT, VonMises

SECTION = "Emission families"
TIME_BUDGET_SECONDS = 0.3
STEPS = 5
TRANSITIONS = 0.9 * np.eye(3) + 0.1 / 3
FAMILIES = {
    "Student's t": StudentT([0, 2, 4], 1, 4),
    "negative binomial": NegativeBinomial([2, 10, 50], 3),
    "negative binomial with large counts": NegativeBinomial([200, 3000, 50_000], 3),
    "gamma": Gamma([1, 3, 9], 2),
    "gamma with zeros": Gamma([1, 3, 9], 2, 0.3),
    "von Mises": VonMises([0, 2, 4], 2),
    "autoregression": Regression([0, 1, 2], lag_coefficients=[[0.5], [0.2], [-0.3]], variances=1),
}


def time_em_step(bench, family, n, record=False):
    model = kbest.HMM(TRANSITIONS, family)
    x, _ = model.generate(n, seed=0)
    seconds, fit = bench.time_call(partial(model.fit, [x], max_iterations=STEPS, tolerance=0, threads=1), record=record)
    # From the true model, twice the gain is at most about chi-squared, with under 20 degrees of freedom.
    assert np.diff(fit.history).min() > -1e-6 and 0 < fit.log_likelihood - model.log_likelihood(x) < 30
    return seconds / STEPS


@pytest.mark.parametrize("name", FAMILIES)
def test_em_step_relative_to_gaussian(bench, name):
    n = 2000 if bench.quick else 1_000_000
    gaussian_seconds = time_em_step(bench, Gaussian([0, 2, 4], variances=1), n)
    seconds = time_em_step(bench, FAMILIES[name], n, record=True)
    row_name = f"{name}, 3 states, {n:,} positions, EM step ({format_duration(seconds / n)} per position)"
    bench.add_limit_check(row_name, seconds / gaussian_seconds, 4, "x the Gaussian's")
