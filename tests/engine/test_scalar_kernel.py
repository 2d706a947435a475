"""The vector kernels against the scalar kernel, which is selected by a band that covers all states."""

import numpy as np
import oracle
import pytest


@pytest.mark.parametrize("m", [2, 3, 5, 8, 13, 33, 70])
def test_vector_kernels_match_scalar_kernel(m, any_table):
    compared = 0
    for seed in range(12):
        problem = oracle.sample_problem(seed, n=200, m=m, density=[1, 0.5, 0.1][seed % 3])
        model = problem.model
        vector = model.prepare(problem.x, constraints=problem.constraints)
        scalar = vector.with_band(np.zeros(200, np.int32), np.full(200, m, np.int32))
        assert model.log_likelihood(scalar) == pytest.approx(model.log_likelihood(vector), rel=1e-12)
        if not oracle.has_path(problem):
            continue
        compared += 1
        expected, actual = model.decode(scalar, 20), model.decode(vector, 20)
        assert np.array_equal(actual.scores, expected.scores) and np.array_equal(actual.states, expected.states)
        for by in ("state", "label"):
            np.testing.assert_allclose(model.posteriors(vector, by=by), model.posteriors(scalar, by=by), atol=1e-10)
    assert compared > 3
