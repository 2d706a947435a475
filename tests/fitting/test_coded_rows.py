"""Training evaluates each distinct discrete row only once."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import kbest
from kbest.emissions import Bernoulli, Poisson, emission_model
from kbest.errors import InvalidInputError, NoPathError

TRANSITIONS = [[0.8, 0.1, 0.1], [0.2, 0.8, 0], [0.3, 0.3, 0.4]]
BITS = np.random.default_rng(0).uniform(0.1, 0.9, (3, 9))
MODELS = {
    "bits": kbest.HMM(TRANSITIONS, Bernoulli(BITS)),
    "certain bits": kbest.HMM(TRANSITIONS, Bernoulli([[0, 0.5], [1, 0.2], [0.3, 1]])),
    "counts": kbest.HMM(TRANSITIONS, Poisson([1, 5, 20])),
    "underflow": kbest.HMM(TRANSITIONS, Poisson([1, 5, 2000])),
    "tied": kbest.HMM(TRANSITIONS, Poisson([4, 9, 4]), tying=kbest.Tying(emissions=[[0, 2]])),
    "silent": kbest.HMM([[0.8, 0.2, 0], [0.3, 0, 0.7], [0.1, 0.2, 0.7]], Poisson([1, 1, 7]), silent={1}),
}


@pytest.mark.parametrize("name", MODELS)
def test_coded_rows_match_densities_by_position(name, monkeypatch):
    model = MODELS[name]
    xs = [model.generate(length, seed=length)[0] for length in (1, 40, 41, 5000)]
    options = {"weights": [2, 0, 0.5, 1], "max_iterations": 4, "tolerance": 0}
    actual = model.fit(xs, **options)
    monkeypatch.setattr(emission_model, "supports_coding", lambda family: False)
    expected = model.fit(xs, **options)
    assert_allclose(actual.history, expected.history, rtol=1e-11)
    assert_allclose(actual.model.transitions, expected.model.transitions, atol=1e-10)
    for field, values in expected.model.emissions.get_state_parameters().items():
        assert_allclose(getattr(actual.model.emissions, field), values, atol=1e-9)


def test_errors_identify_the_input():
    model, zeros = kbest.HMM(TRANSITIONS, Bernoulli([0, 0, 0])), np.zeros(2000, int)
    for value, error_type in (1, NoPathError), (2, InvalidInputError):
        with pytest.raises(error_type) as caught:
            model.fit([zeros, np.array([0, 0, value])], freeze=["emissions"])
        assert (caught.value.index, caught.value.position) == (1, 2)
