"""A model of each family, and densities by SciPy that share no code with the families."""

import itertools
from dataclasses import dataclass

import numpy as np
from scipy import stats
from scipy.special import logsumexp

import kbest
from kbest.emissions import Bernoulli, Family, Gaussian, GaussianMixture, Markov, Poisson

FAMILY_NAMES = [
    "one track", "diagonal", "spherical", "full", "tied",
    "mixture one track", "mixture diagonal", "mixture spherical", "mixture full", "mixture tied",
    "poisson one track", "poisson", "bernoulli", "markov", "own",
]  # fmt: skip
MULTIVARIATE_NAMES = [name for name in FAMILY_NAMES if "one track" not in name and name not in ("markov", "own")]


@dataclass
class NegativeBinomial(Family):
    means: np.ndarray
    size: float = 4.0

    values = "counts"

    def log_densities(self, x):
        return stats.nbinom.logpmf(x, self.size, self.size / (self.size + self.means))

    def statistics(self, x, posteriors):
        return posteriors.sum(axis=0), posteriors.T @ x[:, 0]

    def updated(self, statistics, safeguards):
        return NegativeBinomial(statistics[1] / statistics[0], self.size)

    def sample(self, states, generator):
        return generator.negative_binomial(self.size, self.size / (self.size + self.means[states]))


def create_family(name, m=3, d=3, seed=0, separation=1.5):
    """Create the example family `name`. `separation` scales the distance between its states."""
    rng = np.random.default_rng(seed)
    offsets = separation * np.arange(m)
    if name == "markov":
        return Markov(rng.dirichlet(np.full(3, 3 / separation), (m, 3, 3)))
    if name == "own":
        return NegativeBinomial((1 + offsets) ** 2)
    if name == "bernoulli":
        return Bernoulli(np.where(np.eye(m, d), 0.9, 0.1) + rng.uniform(-0.05, 0.05, (m, d)))
    feature_shape = () if "one track" in name else (d,)
    if "poisson" in name:
        return Poisson(((1 + offsets) ** 2 * rng.uniform(0.9, 1.1, (*feature_shape, m))).T)
    leading_shape = (m, 2) if "mixture" in name else (m,)
    means = (rng.normal(0, 0.3, (*feature_shape, *leading_shape[::-1])) + offsets).T
    if "full" in name or "tied" in name:
        roots = rng.normal(0, 0.4, (*leading_shape[: len(leading_shape) - ("tied" in name)], d, d))
        covariance_arguments = {"covariances": roots @ roots.swapaxes(-1, -2) + 0.4 * np.eye(d)}
    else:
        covariance_arguments = {
            "variances": rng.uniform(0.5, 1.5, leading_shape if "spherical" in name else means.shape)
        }
    if "mixture" not in name:
        return Gaussian(means, **covariance_arguments)
    means[:, 1] += separation / 2.5
    return GaussianMixture(rng.dirichlet([20, 20], m), means, **covariance_arguments)


def create_sticky_transitions(m, stay=0.9):
    return np.full((m, m), (1 - stay) / m) + stay * np.eye(m)


def create_model(name, m=3, **options):
    return kbest.HMM(create_sticky_transitions(m), create_family(name, m, **options))


def compute_reference_densities(emissions, x):
    """Return (n, m) log densities, computed per element by SciPy. Masked values are marginalized."""
    if isinstance(emissions, Markov):
        return np.array([_compute_markov_log_densities(emissions, x, t) for t in range(len(x))])
    rows = np.ma.asarray(x).reshape(len(x), -1)
    return np.array(
        [
            [_compute_log_density(emissions, j, row.data, ~np.ma.getmaskarray(row)) for j in range(len(emissions))]
            for row in rows
        ]
    )


def _compute_log_density(emissions, state, row, observed):
    d = len(row)
    if not observed.any():
        return 0.0
    if isinstance(emissions, NegativeBinomial):
        return stats.nbinom.logpmf(row[0], emissions.size, emissions.size / (emissions.size + emissions.means[state]))
    if isinstance(emissions, Poisson):
        return stats.poisson.logpmf(row[observed], np.ravel(emissions.rates[state])[observed]).sum()
    if isinstance(emissions, Bernoulli):
        return stats.bernoulli.logpmf(row[observed], np.ravel(emissions.probabilities[state])[observed]).sum()

    def compute_normal_density(index):
        if emissions.covariances is None:
            covariance = np.eye(d) * emissions.variances[index]
        else:
            covariance = emissions.covariances[index[: emissions.covariances.ndim - 2]]
        return stats.multivariate_normal.logpdf(
            row[observed], np.ravel(emissions.means[index])[observed], covariance[observed][:, observed]
        )

    if isinstance(emissions, Gaussian):
        return compute_normal_density((state,))
    return logsumexp(
        [compute_normal_density((state, k)) for k in range(emissions.weights.shape[1])], b=emissions.weights[state]
    )


def _compute_markov_log_densities(emissions, x, t):
    s = emissions.probabilities.shape[-1]
    *context_codes, last = (
        range(s) if u < 0 or x[u] is np.ma.masked else [x[u]] for u in range(t - emissions.order, t + 1)
    )
    table = emissions.probabilities.reshape(len(emissions), *[s] * emissions.order, s)
    return np.log(
        np.mean([table[:, *context][:, last].sum(axis=1) for context in itertools.product(*context_codes)], axis=0)
    )


def mask_randomly(x, fraction=0.25, seed=0):
    """Mask a random fraction of `x`, with invalid values under the mask."""
    mask = np.random.default_rng(seed).random(x.shape) < fraction
    return np.ma.array(np.where(mask, np.nan if x.dtype.kind == "f" else -7, x), mask=mask)


def get_parameter_arrays(emissions):
    """Return the public parameter arrays, by name."""
    return {name: value for name, value in vars(emissions).items() if isinstance(value, np.ndarray) and name[0] != "_"}
