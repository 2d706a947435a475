"""Clusters positions into initial states, and estimates the data's scale."""

import math

import numpy as np

from kbest._support.arrays import Array, Floats
from kbest.emissions import Family, Regression, Safeguards, Table
from kbest.emissions.columnwise import ColumnProduct
from kbest.emissions.safeguards import divide_or_default
from kbest.fitting._clustering import measure_features, run_lloyd, seed_centroids
from kbest.fitting.cluster_features import compute_column_features, compute_regression_features
from kbest.fitting.tables import Indices

CONTEXT_LENGTHS = (1, 25, 1, 5, 1, 125, 25, 5)
"""The window length of the histograms in each trial of initialization."""

_CODES_PER_STATE, _MAX_CODES = 4, 128  # the codebook that quantizes values for histograms
_MAX_HISTOGRAM_WIDTH = 32
_MAX_K_MEANS_ITERATIONS = 20


def create_safeguards(sample: Array, pseudocount: float | None) -> Safeguards:
    observed_counts = None if type(sample) is np.ndarray else np.ma.count(sample.reshape(len(sample), -1), axis=0)
    scales, rounding, _ = measure_features(forward_fill(sample), observed_counts)
    return Safeguards(pseudocount, np.maximum(scales, np.sqrt(rounding)), rounding)


def forward_fill(rows: Array) -> Floats:
    """Replace each missing value by the preceding one, or at the start by the feature's first observed value."""
    rows = rows.reshape(len(rows), -1)
    if type(rows) is np.ndarray:
        return np.asarray(rows, float)
    values = np.array(np.ma.filled(rows, 0), float)
    is_observed = ~np.ma.getmaskarray(rows)
    indices = np.where(is_observed, np.arange(len(rows))[:, None], is_observed.argmax(axis=0))
    return np.take_along_axis(values, np.maximum.accumulate(indices), axis=0)


def cluster_states(family: Family, rows: Array, state_count: int, trial: int, rng: np.random.Generator) -> Indices:
    """Cluster single values, or the histograms of the values around each position, depending on `trial`.

    Histograms separate states that differ only in variance or in composition.
    """
    values, context_length = forward_fill(rows), CONTEXT_LENGTHS[trial % len(CONTEXT_LENGTHS)]
    if isinstance(family, Table):
        bigrams = values[:, -1] + (values.max() + 1) * values[:, -2:][:, 0]  # unigrams if the family has order 0
        points = _compute_histograms(np.unique(bigrams, return_inverse=True)[1], context_length, rng)
    else:
        points = _compute_points(family, values, trial)
        if context_length > 1:
            codes = run_k_means(points, min(_CODES_PER_STATE * state_count, _MAX_CODES), rng)
            points = _compute_histograms(codes, context_length, rng)
    return sort_clusters(run_k_means(points, state_count, rng), values, state_count)


def cluster_randomly(row_count: int, state_count: int, rng: np.random.Generator) -> Indices:
    """Cut the rows into a few random segments for each state."""
    segment_count = state_count * int(rng.integers(1, 6))
    boundaries = np.sort(rng.integers(row_count, size=segment_count - 1))
    return (rng.permutation(segment_count) % state_count)[np.searchsorted(boundaries, np.arange(row_count), "right")]


def _compute_points(family: Family, values: Floats, trial: int) -> Floats:
    if isinstance(family, Regression):
        return compute_regression_features(values, family.n_tracks - family.n_covariates, trial)
    if isinstance(family, ColumnProduct) or family.values in ("positive", "nonnegative", "angles"):
        return compute_column_features(values, family.supports, trial)
    points = np.sqrt(values) if family.values == "counts" else values
    scales, _, medians = measure_features(points)
    return (points - medians) / scales


def sort_clusters(clusters: Indices, values: Floats, cluster_count: int) -> Indices:
    """Renumber `clusters` in ascending order of their mean in the first feature."""
    sums, sizes = np.bincount(clusters, values[:, 0], cluster_count), np.bincount(clusters, minlength=cluster_count)
    return divide_or_default(sums, sizes, np.inf).argsort(kind="stable").argsort()[clusters]


def _compute_histograms(codes: Indices, length: int, rng: np.random.Generator) -> Floats:
    """Count each code in a sliding window. With many codes, return a random projection of the counts."""
    code_count = codes.max() + 1
    is_narrow = code_count <= _MAX_HISTOGRAM_WIDTH
    embedding = np.eye(code_count) if is_narrow else rng.standard_normal((code_count, _MAX_HISTOGRAM_WIDTH))
    phases = np.arange(-(length // 2 + 1), len(codes) + length // 2) % (2 * len(codes))
    mirrored = codes[np.minimum(phases, 2 * len(codes) - 1 - phases)]
    sums = embedding.take(mirrored, axis=0).cumsum(axis=0)
    return sums[length:] - sums[:-length]


def run_k_means(points: Floats, k: int, rng: np.random.Generator) -> Indices:
    """Return each point's cluster. Some clusters are empty if fewer than `k` points are distinct."""
    points = np.ascontiguousarray(points, float)
    first = int(rng.integers(len(points)))
    if k == 1:
        return np.zeros(len(points), np.intp)
    seeds = seed_centroids(points, first, rng.random((k - 1, 2 + int(math.log(k)))))
    return run_lloyd(points, points.take(seeds, axis=0), _MAX_K_MEANS_ITERATIONS)
