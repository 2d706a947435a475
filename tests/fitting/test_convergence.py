"""Where training starts and stops: rare regimes, the scale of the weights, and the iteration limit."""

import warnings

import numpy as np
import pytest

import kbest
from kbest import HMM
from kbest.emissions import Gaussian

TRANSITIONS = [[0.9, 0.1], [0.2, 0.8]]
TABLE = HMM(TRANSITIONS, [[0.6, 0.3, 0.1], [0.1, 0.3, 0.6]])
GAUSSIAN = HMM(TRANSITIONS, Gaussian([0, 2], variances=[1, 1e-3]))


@pytest.mark.parametrize(("rare_means", "input_count"), [([100], 1), ([5], 1), ([-60, 100], 2000)])
def test_from_data_finds_regimes_outside_its_sample(rare_means, input_count, monkeypatch):
    monkeypatch.setattr("kbest.fitting.initialization._WINDOW_COUNT", 10)
    rng = np.random.default_rng(0)
    means = np.repeat(np.tile([0.0, 10.0], 200), 100)
    for start, mean in zip([12_300, 31_000], rare_means, strict=False):
        means[start : start + 100] = mean
    xs = np.split(np.ma.array(1e-6 * rng.normal(means), mask=np.arange(len(means)) % 5000 > 4700), input_count)
    model = HMM.from_data(xs, 2 + len(rare_means)).fit(xs, max_iterations=3).model
    assert 1e6 * model.emissions.means == pytest.approx(sorted([0, 10, *rare_means]), abs=0.4)


@pytest.mark.parametrize(
    ("hmm", "options"),
    [
        (GAUSSIAN, {}),
        (GAUSSIAN, {"method": "viterbi"}),
        (TABLE, {}),
        (TABLE, {"method": "conditional"}),
        (TABLE, {"method": "conditional", "batch_size": 2}),
    ],
)
@pytest.mark.parametrize("scale", [1e-200, 1 / 15_000, 1e6])
def test_weight_scale_only_multiplies_the_log_likelihood(hmm, options, scale):
    xs, labellings = zip(*(hmm.generate(60, seed=seed) for seed in range(4)), strict=True)
    options = options | {"max_iterations": 20, "tolerance": 0.02}
    options["labellings"] = labellings if options.get("method") == "conditional" else None
    weights, reported = np.array([1, 0, 3, 2]), []
    expected = hmm.fit(xs, weights=weights, **options)
    actual = hmm.fit(xs, weights=scale * weights, callback=lambda *step: reported.append(step[2]), **options)
    assert reported == actual.history
    assert np.divide(actual.history, scale) == pytest.approx(expected.history)
    assert actual.log_likelihood / scale == pytest.approx(expected.log_likelihood)
    assert actual.model.transitions == pytest.approx(expected.model.transitions)


def test_default_iteration_limit_warns_at_the_call_site():
    xs = [np.random.default_rng(0).integers(3, size=300)]
    with pytest.warns(kbest.ConvergenceWarning, match="max_iterations=100") as records:
        fit = TABLE.fit(xs, tolerance=1e-9)
    assert (len(fit.history), fit.converged, records[0].filename) == (100, False, __file__)
    with warnings.catch_warnings(action="error"):
        assert not TABLE.fit(xs, tolerance=1e-9, max_iterations=100).converged
        assert not TABLE.fit(xs, callback=lambda *_: True).converged
        assert TABLE.fit(xs, tolerance=1).converged
