"""Emission families, from the user's array to the result, compared with hmmlearn's and dynamax's own models.

An EM step is a fifth of a fit of five, with all that the call does before and after them.
"""

from functools import cache, partial

import numpy as np
import pytest
from jobs import return_result
from measurement import MB, run_in_subprocess
from numpy.testing import assert_allclose

import kbest
from kbest.emissions import Gaussian, GaussianMixture, Poisson

SECTION = "Emission families"
TIME_BUDGET_SECONDS = 0.1
STEPS = 5
COMPONENTS = 3
# (family, states, features, inputs, positions in each, target against hmmlearn)
WORKLOADS = [
    ("diag", 4, 1, 1, 1_000_000, 10),
    ("poisson", 3, 1, 1, 1_000_000, 3),
    ("diag", 10, 13, 500, 200, 6),
    ("diag", 8, 40, 1, 20_000, 6),
    ("full", 8, 6, 1, 100_000, 6),
    ("full", 5, 40, 1, 5_000, 6),
    ("mixture", 5, 5, 1, 30_000, 6),
    ("mixture", 5, 39, 50, 200, 6),
]
HEADLINES = [WORKLOADS[2]]
NAMES = {
    "diag": "Gaussian",
    "full": "Gaussian with full covariance",
    "poisson": "Poisson",
    "mixture": "Gaussian mixture",
}


@cache
def create_workload(family_name, m, d, count, n):
    """A model, and (count, n, d) samples of it."""
    rng = np.random.default_rng(0)
    shape = (m, COMPONENTS, d) if family_name == "mixture" else (m, d)
    means, variances = rng.normal(0, 3 / d**0.5, shape), rng.uniform(0.5, 1.5, shape)
    roots = rng.normal(0, d**-0.5, (m, d, d))
    family = {
        "poisson": lambda: Poisson(rng.uniform(1, 20, shape)),
        "diag": lambda: Gaussian(means, variances=variances),
        "full": lambda: Gaussian(means, covariances=roots @ roots.swapaxes(1, 2) + np.eye(d)),
        "mixture": lambda: GaussianMixture(rng.dirichlet([9] * COMPONENTS, m), means, variances=variances),
    }[family_name]()
    model = kbest.HMM(0.9 * np.eye(m) + 0.1 * rng.dirichlet([5] * m, m), family)
    return model, model.generate(count * n, seed=0)[0].reshape(count, n, d)


def create_hmmlearn_model(family_name, model, implementation):
    from hmmlearn import hmm as hmmlearn

    family, options = model.emissions, {"n_iter": STEPS, "tol": -np.inf, "init_params": ""}
    options.update(n_components=model.n_states, implementation=implementation)
    if family_name == "poisson":
        peer = hmmlearn.PoissonHMM(**options)
        peer.lambdas_ = family.rates.copy()
    else:
        peer = hmmlearn.GaussianHMM(covariance_type=family_name, covars_prior=0, **options)
        if family_name == "mixture":
            peer = hmmlearn.GMMHMM(n_mix=COMPONENTS, **options)
            peer.weights_ = family.weights.copy()
        peer.n_features, peer.means_ = family.n_tracks, family.means.copy()
        peer.covars_ = np.array(family.covariances if family_name == "full" else family.variances)
    peer.startprob_, peer.transmat_ = model.start.copy(), model.transitions.copy()
    return peer


def prepare_hmmlearn_call(job, family_name, model, xs, implementation):
    joined, lengths = np.concatenate(xs), [xs.shape[1]] * len(xs)
    if job == "decode":
        return partial(create_hmmlearn_model(family_name, model, implementation).predict, joined, lengths)
    return lambda: np.array(
        create_hmmlearn_model(family_name, model, implementation).fit(joined, lengths).monitor_.history
    )


def prepare_dynamax_call(job, family_name, model, xs):
    """Compiled beforehand. For training it is one step, since its priors make later steps diverge."""
    dynamax = pytest.importorskip("dynamax.hidden_markov_model", reason="dynamax is not installed")
    import jax

    family, sizes = model.emissions, (model.n_states, xs.shape[2])
    if family_name == "poisson":
        peer, initial_values = dynamax.PoissonHMM(*sizes), {"emission_rates": family.rates}
    elif family_name == "full":
        peer = dynamax.GaussianHMM(*sizes)
        initial_values = {"emission_means": family.means, "emission_covariances": family.covariances}
    else:
        peer = dynamax.DiagonalGaussianHMM(*sizes)
        initial_values = {"emission_means": family.means, "emission_scale_diags": family.variances**0.5}
        if family_name == "mixture":
            peer = dynamax.DiagonalGaussianMixtureHMM(sizes[0], COMPONENTS, sizes[1])
            initial_values["emission_weights"] = family.weights
    initial_values.update(initial_probs=model.start, transition_matrix=model.transitions)
    parameters, properties = peer.initialize(**jax.device_put(initial_values))

    def run_em_step(parameters, xs):
        statistics, log_likelihoods = jax.vmap(partial(peer.e_step, parameters))(xs)
        state = peer.initialize_m_step_state(parameters, properties)
        return log_likelihoods.sum(), peer.m_step(parameters, properties, statistics, state)[0]

    decode_inputs = jax.vmap(lambda parameters, x: (peer.most_likely_states(parameters, x),), in_axes=(None, 0))
    compiled, data = jax.jit(decode_inputs if job == "decode" else run_em_step), jax.device_put(xs.astype(float))
    return lambda: np.ravel(jax.block_until_ready(compiled(parameters, data))[0])


def decode_inputs(model, xs):
    return model.decode(xs[0])[0].states if len(xs) == 1 else model.best_paths(xs, threads=1).states


def train_model(model, xs, steps=STEPS):
    return np.array(model.fit(xs, max_iterations=steps, tolerance=0, pseudocount=0, threads=1).history)


def time_kbest(bench, job, family_name, m, d, count, n):
    """Return the model, the inputs, the row name, and kbest's time and result."""
    if bench.quick:
        count, n = min(count, 10), min(n, 2000)
    model, xs = create_workload(family_name, m, d, count, n)
    seconds, kbest_output = bench.time_call(
        partial(decode_inputs if job == "decode" else train_model, model, xs), record=True
    )
    row_name = f"{NAMES[family_name]}, {m} states, d = {d}, {count} x {n:,} positions, {job}"
    return model, xs, row_name, seconds / (1 if job == "decode" else STEPS), kbest_output


@pytest.mark.parametrize("job", ["decode", "EM step"])
@pytest.mark.parametrize(
    ("family_name", "m", "d", "count", "n", "target"),
    [pytest.param(*workload, marks=[pytest.mark.headline] if workload in HEADLINES else []) for workload in WORKLOADS],
)
def test_speed_against_hmmlearn(bench, job, family_name, m, d, count, n, target):
    model, xs, row_name, kbest_seconds, kbest_output = time_kbest(bench, job, family_name, m, d, count, n)
    times = []
    for implementation in "log", "scaling":
        seconds, expected = bench.time_call(prepare_hmmlearn_call(job, family_name, model, xs, implementation))
        assert_allclose(kbest_output, expected, rtol=1e-9)
        times.append(seconds)
    bench.add_comparison(row_name, kbest_seconds, min(times) / (1 if job == "decode" else STEPS), "hmmlearn", target)


@pytest.mark.slow
@pytest.mark.parametrize("job", ["decode", "EM step"])
@pytest.mark.parametrize("workload", WORKLOADS, ids=str)
def test_speed_against_dynamax(bench, job, workload):
    model, xs, name, kbest_seconds, kbest_output = time_kbest(bench, job, *workload[:5])
    call = prepare_dynamax_call(job, workload[0], model, xs)
    call()
    seconds, expected = bench.time_call(call)
    assert_allclose(kbest_output[: len(expected)], expected, rtol=1e-6)
    bench.add_comparison(name, kbest_seconds, seconds, "dynamax", 2)


class Recordings:
    """Regenerates its inputs on each iteration, like a file reader."""

    def __init__(self, count, n):
        self.count, self.n = count, n

    def __iter__(self):
        return (np.random.default_rng(seed).normal(size=self.n) for seed in range(self.count))


def train_on_recordings(m, count, n):
    return train_model(kbest.HMM(np.full((m, m), 1 / m), Gaussian(np.arange(m), variances=1)), Recordings(count, n), 2)


@pytest.mark.slow
@pytest.mark.parametrize(("m", "count", "n", "megabytes"), [(4, 100, 250_000, 50), (32, 1, 3_000_000, 150)])
def test_training_peak_memory(bench, m, count, n, megabytes):
    run = run_in_subprocess(train_on_recordings, m, count, n // 100 if bench.quick else n, summary=return_result)
    assert run.summary[1] > run.summary[0]
    row_name = f"fit, {m} states, a source of {count} x {n:,} ({8 * count * n / MB:.0f} MB)"
    bench.add_limit_check(row_name, run.peak / MB, megabytes, " MB")
