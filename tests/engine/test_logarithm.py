"""The portable logarithm, against exact decimals."""

from decimal import Decimal

import numpy as np

import kbest
from kbest._engine.support.logarithm import log


def test_logarithm_error_is_about_half_ulp():
    rng = np.random.default_rng(0)
    values = np.concatenate([rng.random(3000), 1 + rng.normal(size=1000) / 99, np.exp(-745 * rng.random(1000))])
    for value, actual in zip(values.tolist(), log(values).tolist(), strict=True):
        assert abs(Decimal(actual) - Decimal(value).ln()) <= Decimal(0.51 * abs(np.spacing(actual)))
    assert log(np.array([1, 0, 5e-324])).tolist() == [0, -np.inf, float((Decimal(2) ** -1074).ln())]


def test_tables_are_independent_of_numpy_log(monkeypatch):
    def compute_scores():
        hmm = kbest.HMM([[0.3, 0.6], [0.2, 0.7]], [[0.1, 0.9], [0.6, 0.4]], [0.3, 0.7], end=[0.1, 0.1])
        return hmm.decode([0, 1, 1], 8).scores.tolist()

    expected = compute_scores()
    monkeypatch.setattr(np, "log", None)
    assert compute_scores() == expected
