"""The overheads of training: short inputs, discrete rows, and the scaling to two threads."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kbest
from kbest.emissions import Bernoulli, Gaussian, Poisson

SECTION = "Training and threads"
TIME_BUDGET_SECONDS = 0.2
ITERATIONS = 20


def create_transitions(m):
    return 0.9 * np.eye(m) + 0.1 / m


def create_model(family_name, means):
    family = Gaussian(means, variances=1) if family_name == "Gaussian" else Poisson(means)
    return kbest.HMM(create_transitions(len(means)), family)


def train_model(model, xs, threads=1, iterations=ITERATIONS):
    return model.fit(xs, max_iterations=iterations, tolerance=0, pseudocount=0, threads=threads).history


def train_hmmlearn(family_name, means, x, implementation):
    from hmmlearn import hmm as hmmlearn

    m, options = len(means), {"n_iter": ITERATIONS, "tol": -np.inf, "init_params": "", "implementation": implementation}
    if family_name == "Gaussian":
        peer = hmmlearn.GaussianHMM(m, covars_prior=0, **options)
        peer.means_, peer.covars_ = means[:, None].copy(), np.ones((m, 1))
    else:
        peer = hmmlearn.PoissonHMM(m, **options)
        peer.lambdas_ = means[:, None].copy()
    peer.startprob_, peer.transmat_ = np.full(m, 1 / m), create_transitions(m)
    return list(peer.fit(x[:, None]).monitor_.history)


@pytest.mark.parametrize(("m", "n"), [(2, 100), (3, 500), (4, 3000)])
@pytest.mark.parametrize("family_name", ["Gaussian", "Poisson"])
def test_short_input(bench, family_name, m, n):
    means = 1 + 3.0 * np.arange(m)
    x = create_model(family_name, means).generate(n, seed=0)[0]
    seconds, actual = bench.time_call(lambda: train_model(create_model(family_name, 1.1 * means), [x]), record=True)
    times = []
    for implementation in "log", "scaling":
        baseline_seconds, expected = bench.time_call(
            partial(train_hmmlearn, family_name, 1.1 * means, x, implementation)
        )
        assert_allclose(actual, expected, rtol=1e-9)
        times.append(baseline_seconds)
    row_name = f"{ITERATIONS} EM iterations, {family_name}, {m} states, {n:,} positions, with construction"
    bench.add_comparison(row_name, seconds, min(times), "hmmlearn", 3)


def test_bernoulli_against_table(bench):
    m, d, n = 5, 10, 5000 if bench.quick else 500_000
    probabilities = np.random.default_rng(0).uniform(0.05, 0.95, (m, d))
    model = kbest.HMM(create_transitions(m), Bernoulli(probabilities))
    x = model.generate(n, seed=0)[0]
    codes, rows = x @ 2 ** np.arange(d), np.arange(2**d)[:, None] >> np.arange(d) & 1
    table_model = kbest.HMM(create_transitions(m), np.exp(model.scores(rows)).T)
    seconds, actual = bench.time_call(partial(train_model, model, [x]), record=True)
    baseline_seconds, expected = bench.time_call(partial(train_model, table_model, [codes]))
    assert actual[0] == pytest.approx(expected[0], rel=1e-9)  # later, the table has more free parameters
    row_name = f"{ITERATIONS} EM iterations, Bernoulli, {m} states, d = {d}, {n:,} positions"
    bench.add_comparison(row_name, seconds, baseline_seconds, "kbest's table on coded rows", 0.8)


def test_fit_on_two_threads(bench, two_cores):
    count, n = 50 if bench.quick else 2000, 200
    model = create_model("Gaussian", 3.0 * np.arange(8))
    xs = list(model.generate(count * n, seed=0)[0].reshape(count, n))
    row_name = f"10 EM iterations, Gaussian, 8 states, {count:,} x {n} positions"
    assert_allclose(*bench.compare_thread_counts(row_name, partial(train_model, model, xs, iterations=10)), rtol=1e-12)


@pytest.mark.parametrize("method", ["decode_batch", "best_paths"])
def test_tagger_on_two_threads(bench, two_cores, method):
    count, n, m = 200 if bench.quick else 20_000, 25, 17
    rng = np.random.default_rng(0)
    chain, xs = kbest.Chain(rng.normal(size=(m, m))), list(rng.normal(size=(count, n, m)))
    row_name = f"`{method}`, a tagger's scores, {count:,} x {n} x {m}"
    results = bench.compare_thread_counts(row_name, partial(getattr(chain, method), xs))
    assert_array_equal(
        *(result.scores if method == "best_paths" else [paths.scores[0] for paths in result] for result in results)
    )
