"""Converts the emissions of hmmlearn models."""

from typing import Any

import numpy as np

from kbest.emissions.gaussian import Gaussian
from kbest.emissions.gaussian_mixture import GaussianMixture
from kbest.emissions.poisson import Poisson

_HINT = "For other emissions, write a kbest.emissions.Family, or pass their log-likelihoods to a kbest.Chain"


def convert_emissions(model: Any) -> Any:
    """Return a family or a table. The model type is identified by its attributes, to avoid importing hmmlearn."""
    name = type(model).__name__
    has_emissions = any(hasattr(model, key) for key in ("emissionprob_", "lambdas_", "means_"))
    if not (has_emissions and hasattr(model, "transmat_") and hasattr(model, "startprob_")):
        raise ValueError(
            f"this {name} is not fitted, or is not a CategoricalHMM, GaussianHMM, GMMHMM or PoissonHMM. {_HINT}"
        )
    if hasattr(model, "emissionprob_"):
        if np.any(np.asarray(getattr(model, "n_trials", 1)) != 1):
            raise ValueError(f"this {name} can be converted only if n_trials is 1, not {model.n_trials}. {_HINT}")
        return model.emissionprob_
    if hasattr(model, "lambdas_"):
        return Poisson(model.lambdas_)
    keyword = "covariances" if model.covariance_type in ("full", "tied") else "variances"
    if hasattr(model, "weights_"):
        return GaussianMixture(model.weights_, model.means_, **{keyword: model.covars_})
    covariances = np.asarray(model._covars_)  # The public covars_ has the wrong shape after a spherical fit.
    if model.covariance_type == "spherical":
        covariances = covariances.reshape(len(covariances), -1)[:, 0]
    return Gaussian(model.means_, **{keyword: covariances})
