"""The E step on inputs that training prepares once, against one that builds a model and reads them each time."""

import dataclasses
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kbest
from kbest.emissions import Gaussian, Poisson, family_batch, reader
from kbest.fitting.single_group import SingleGroupCounter

TRANSITIONS = np.array([[0.8, 0.15, 0.05], [0, 0.9, 0.1], [0.2, 0.1, 0.7]])
MODEL = kbest.HMM(TRANSITIONS, Gaussian([0, 3, 6], variances=1))


def get_values(fit):
    model = fit.model
    arrays = fit.history, model.start, model.transitions, *model.emissions.get_state_parameters().values()
    return np.concatenate([[fit.log_likelihood], *map(np.ravel, arrays)])


@pytest.mark.parametrize("lengths", [[90], [20] * 9 + [1, 70]], ids=["one", "lanes"])
@pytest.mark.parametrize(
    ("model", "options"),
    [
        (MODEL, {"start": "stationary"}),
        (MODEL, {"restarts": 1, "anchor": 2, "freeze": ["variances"]}),
        (kbest.HMM(0.9 * TRANSITIONS, Poisson([1, 4, 9]), end=[0.1] * 3), {}),
        (kbest.HMM(TRANSITIONS, MODEL.emissions, final={0, 2}), {"pseudocount": 0}),
        (kbest.HMM(TRANSITIONS, Gaussian([0, 3, 50], variances=1)), {"pseudocount": 0}),  # edges reach 0
        (kbest.HMM(TRANSITIONS, Gaussian([0, 3, 6], variances=1e-3)), {}),  # log space
        (kbest.HMM(TRANSITIONS, Gaussian([0, 3, 6], variances=1e-8)), {}),  # row offsets
    ],
)
def test_single_group_matches_a_model_per_iteration(model, options, lengths, monkeypatch):
    x = np.abs(MODEL.generate(sum(lengths), seed=0)[0]).round()
    options = options | {
        "max_iterations": 4,
        "tolerance": 0,
        "lengths": lengths,
        "weights": 1 + np.arange(len(lengths)),
    }
    actual = model.fit(x, **options)
    monkeypatch.setattr(SingleGroupCounter, "create", lambda model, inputs: None)
    assert_allclose(get_values(actual), get_values(model.fit(x, **options)), rtol=1e-10)


def test_later_iterations_change_no_earlier_model():
    x, models = MODEL.generate(80, seed=1)[0], [MODEL]
    fit = MODEL.fit([x], max_iterations=4, tolerance=0, callback=lambda _, model, __: models.append(model))
    assert_allclose([model.log_likelihood(x) for model in models], [*fit.history, fit.log_likelihood], rtol=1e-12)


@pytest.mark.parametrize("retained_cells", [0, 500])
def test_groups_match_one_group_on_any_thread_count(retained_cells, monkeypatch):
    lengths = [*range(1, 30), 150, *[20] * 15]
    x, options = MODEL.generate(sum(lengths), seed=2)[0], {"lengths": lengths, "max_iterations": 2}
    expected = get_values(MODEL.fit(x, **options))
    monkeypatch.setattr(reader, "_CELLS_PER_GROUP", 150)
    monkeypatch.setattr(family_batch, "_MAX_GROUP_CELLS", 300)
    monkeypatch.setattr(family_batch, "_MAX_RETAINED_CELLS", retained_cells)
    monkeypatch.setattr(SingleGroupCounter, "create", lambda model, inputs: None)
    actual = get_values(MODEL.fit(x, threads=1, **options))
    assert_allclose(actual, expected, rtol=1e-11)
    assert_array_equal(get_values(MODEL.fit(x, threads=3, **options)), actual)


def test_subclass_of_a_compiled_family_receives_float_blocks():
    @dataclasses.dataclass(frozen=True, eq=False)
    class Tempered(Gaussian):
        def log_densities(self, x):
            assert x.dtype == np.float64
            return super().log_densities(x) / 2

    scores = kbest.HMM([[1]], Tempered([0], variances=1)).scores(np.array([2]))
    assert scores.item() == pytest.approx(-1 - math.log(math.tau) / 4)
