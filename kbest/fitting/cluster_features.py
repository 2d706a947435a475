"""Transforms a family's rows to points whose Euclidean distances suit k-means."""

import numpy as np

from kbest._support.arrays import Floats
from kbest.emissions.observations import Support

_MAX_INDICATORS = 32  # of a categorical column; further symbols share them
_REGRESSION_FEATURES = "residual", "gradient", "gradient", "residual", "level", "residual", "magnitude", "magnitude"


def compute_column_features(values: Floats, supports: tuple[Support, ...], trial: int) -> Floats:
    """Give each column unit variance, on the scale that suits its support. Later trials weight them randomly."""
    columns = [_standardize(_transform_column(*pair, trial)) for pair in zip(values.T, supports, strict=True)]
    weights = np.random.default_rng(trial).exponential(size=len(columns)) if trial > 1 else np.ones(len(columns))
    return np.hstack([weight * column for weight, column in zip(weights, columns, strict=True)])


def compute_regression_features(values: Floats, response_count: int, trial: int) -> Floats:
    """Regimes differ in intercept, slopes or variance, so trials use different functions of the pooled residuals."""
    d = response_count
    responses, regressors = values[:, :d] - values[:, :d].mean(axis=0), _standardize_columns(values[:, d:])
    residuals = _standardize_columns(responses - regressors @ np.linalg.lstsq(regressors, responses, rcond=1e-8)[0])
    match _REGRESSION_FEATURES[trial % len(_REGRESSION_FEATURES)]:
        case "level":
            return _standardize_columns(responses)
        case "magnitude":
            return np.sqrt(abs(residuals))
        case "gradient" if regressors.size:  # of the squared error with respect to the slopes
            gradients = (residuals[:, :, None] * regressors[:, None, :_MAX_INDICATORS]).reshape(len(values), -1)
            return np.sign(gradients) * np.sqrt(abs(gradients))
        case _:
            return np.sign(residuals) * np.sqrt(abs(residuals))


def _transform_column(values: Floats, support: Support, trial: int) -> Floats:
    if isinstance(support, int):
        return np.eye(min(support, _MAX_INDICATORS))[values.astype(int) % _MAX_INDICATORS]
    if support == "angles":
        return np.column_stack([np.cos(values), np.sin(values)])
    if support in ("positive", "nonnegative"):
        logs = np.log(values, out=np.zeros(len(values)), where=values > 0)
        if values.any():  # the zeros may be one state's, or shared by all states
            positive_logs = logs[values > 0]
            resampled = np.random.default_rng(trial).choice(positive_logs, len(logs) - len(positive_logs))
            logs[values == 0] = resampled if trial % 4 > 1 else np.quantile(positive_logs, 0.01)
        return logs[:, None]
    if support == "counts":
        return np.sqrt(values)[:, None]
    return np.clip(values, *np.quantile(values, [0.01, 0.99]))[:, None]  # an outlier would be a cluster of its own


def _standardize(points: Floats) -> Floats:
    centred = points - points.mean(axis=0)
    return centred / (np.sqrt(centred.var(axis=0).sum()) or 1)


def _standardize_columns(points: Floats) -> Floats:
    centred = points - points[0]
    centred -= centred.mean(axis=0)
    deviations = centred.std(axis=0)
    return centred / np.where(deviations > 0, deviations, 1)
