"""The null distribution of local scores, which gives Z-scores and E-values (Eddy 2008)."""

import math
import random
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from kbest._support.arrays import Floats
from kbest.profile.parameters import ProfileParameters

DECOY_COUNT = 400
DECOY_LENGTH = 128
TAIL_MASS = 0.04  # the fraction of null scores that is modelled by an exponential tail


class Calibration(NamedTuple):  # Pickles of 0.3.1 name this class.
    """The moments of the null scores, and their tail: P(at least s bits) = exp(-slope (s - location))."""

    mean: float
    deviation: float
    location: float
    slope: float

    def compute_z_scores(self, bits: ArrayLike) -> Floats:
        return np.subtract(bits, self.mean) / self.deviation

    def compute_p_values(self, bits: ArrayLike) -> Floats:
        return np.exp(-self.slope * np.maximum(np.subtract(bits, self.location), 0))


def fit_calibration(profile: ProfileParameters, decoy_bits: ArrayLike) -> Calibration:
    """Fit the scores of `generate_decoys`, so that a Z-score and a P-value do not depend on the database."""
    scores = np.asarray(decoy_bits)
    scores, slope = scores[np.isfinite(scores)], _compute_tail_slope(profile)
    if len(scores) < 2 or scores.std() < 1e-6:  # The profile equals the background, or has many zero probabilities.
        return Calibration(math.nan, math.nan, float(scores.max(initial=0)), slope)
    # The quantile of a fitted Gumbel distribution has less variance than the sample quantile.
    gumbel_slope = _fit_gumbel_slope(scores)
    tail_start = fit_gumbel_location(scores, gumbel_slope) - math.log(-math.log1p(-TAIL_MASS)) / gumbel_slope
    return Calibration(float(scores.mean()), float(scores.std()), tail_start + math.log(TAIL_MASS) / slope, slope)


def generate_decoys(profile: ProfileParameters) -> list[bytes]:
    """Return seeded random sequences from the background."""
    # Python's generator, unlike NumPy's, imports quickly and guarantees the same stream in every version.
    draws = np.fromiter(iter(random.Random(0).random, None), float, DECOY_COUNT * DECOY_LENGTH)
    codes = np.searchsorted(np.cumsum(profile.background)[:-1], draws, "right")
    text = np.array(profile.alphabet.symbols, "S1")[codes].tobytes()
    return [text[start : start + DECOY_LENGTH] for start in range(0, len(text), DECOY_LENGTH)]


def fit_gumbel_location(scores: ArrayLike, slope: float) -> float:
    """Return the maximum likelihood location of a Gumbel distribution with a known `slope`."""
    scores = np.asarray(scores)
    scores = scores[np.isfinite(scores)]
    return -float(np.logaddexp.reduce(-slope * scores) - math.log(len(scores))) / slope if len(scores) else 0.0


def compute_gumbel_p_values(z: Floats) -> Floats:
    """Return the survival function of a standardized Gumbel distribution at `z`."""
    with np.errstate(over="ignore"):
        return -np.expm1(-np.exp(-(z * math.pi / math.sqrt(6) + np.euler_gamma)))


def _compute_tail_slope(profile: ProfileParameters) -> float:
    """Return ln 2 plus HMMER's edge correction, which decreases with the profile's total relative entropy."""
    is_nonzero = profile.match > 0
    bits = float(profile.match[is_nonzero] @ np.log2((profile.match / profile.background)[is_nonzero]))
    return math.log(2) + 1.44 / max(bits, 1)


def _fit_gumbel_slope(scores: Floats) -> float:
    """Return the maximum likelihood slope, by damped fixed-point iteration."""
    scores, scale = scores - scores.min(), scores.std()
    for _ in range(30):
        scale = (scale + scores.mean() - np.average(scores, weights=np.exp(-scores / scale))) / 2
    return float(1 / scale)
