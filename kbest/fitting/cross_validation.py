"""Cross-validation: each input is scored by a model that was trained without it and its group."""

import heapq
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Unpack

import numpy as np
from numpy.typing import ArrayLike

from kbest._pickling.versioning import export_from
from kbest._support.arrays import Floats, as_list
from kbest._support.checks import as_integer
from kbest._support.inputs import add_input_index, zip_with_inputs
from kbest.fitting.protocol import TrainableModel, check_trainable
from kbest.fitting.result import Fit
from kbest.fitting.tables import Indices
from kbest.fitting.training import OptimizerOptions, fit
from kbest.fitting.training_set import TrainingSet, create_labelling_mask, materialize_iterator

Folds = int | Literal["leave_one_out"]


@export_from("kbest")
@dataclass(frozen=True)
class CrossValidation[Model = Any]:
    """The result of `cross_validate`.

    Parameters
    ----------
    scores : ndarray, shape (inputs,)
        Each input's score under the model that was trained without it.
    folds : ndarray, shape (inputs,)
        The fold in which each input was held out.
    fits : list of Fit
        For each fold, the result of training on the other folds.
    mean : float
        The weighted mean of `scores`.
    """

    scores: Floats
    folds: Indices
    fits: list[Fit[Model]]
    mean: float


def assign_folds(
    n: int, folds: Folds = 5, *, groups: Iterable[Hashable] | None = None, seed: int | None = 0
) -> Indices:
    """Return the fold index of each of `n` inputs. A group stays in one fold, and folds have similar sizes.

    With "leave_one_out" each input, or each group, is a fold, in order of first appearance.
    """
    group_indices: dict[Hashable, int] = {}
    keys = (
        range(n)
        if groups is None
        else map(_validate_group, zip_with_inputs(range(n), as_list(groups, "groups"), "groups"))
    )
    input_groups = np.array([group_indices.setdefault(key, len(group_indices)) for key in keys], dtype=np.intp)
    description = f"{len(group_indices)} {'inputs' if groups is None else 'groups'}"
    if len(group_indices) < 2:
        raise ValueError(f"cannot cross-validate with {description}: pass at least 2")
    if folds == "leave_one_out":
        return input_groups
    if isinstance(folds, str) or not 2 <= as_integer(folds, "folds") <= len(group_indices):
        raise ValueError(
            f"with {description}, folds must be 2 to {len(group_indices)} or 'leave_one_out', not {folds!r}"
        )

    sizes = np.bincount(input_groups)
    shuffled = np.random.default_rng(seed).permutation(len(sizes))
    group_folds = np.empty(len(sizes), dtype=np.intp)
    fold_sizes = [(0, fold) for fold in range(folds)]
    for group in shuffled[np.argsort(-sizes[shuffled], kind="stable")]:  # in descending order of size
        fold_size, smallest_fold = fold_sizes[0]
        group_folds[group] = smallest_fold
        heapq.heapreplace(fold_sizes, (fold_size + int(sizes[group]), smallest_fold))
    return group_folds[input_groups]


def _validate_group(pair: tuple[int, Any]) -> Hashable:
    index, group = pair
    if not isinstance(group, Hashable) or group != group:  # NaNs would be grouped by object identity
        raise ValueError(f"groups[{index}] is {group!r:.60}, but each input needs a hashable group that is not NaN")
    return group


def cross_validate[Model: TrainableModel](
    hmm: Model,
    xs: Iterable[Any],
    *,
    folds: Folds = 5,
    groups: Iterable[Hashable] | None = None,
    lengths: ArrayLike | Iterable[int] | None = None,
    labellings: Iterable[Any] | None = None,
    weights: ArrayLike | Iterable[float] | None = None,
    score: Callable[[Model, Any, Any], float] | None = None,
    seed: int | None = 0,
    **options: Unpack[OptimizerOptions[Any]],
) -> CrossValidation[Model]:
    """Train from `hmm` once per fold, and score that fold's held-out inputs.

    Parameters
    ----------
    hmm : HMM
        The starting model.
    xs : iterable of inputs
        A batch.
    folds : int or "leave_one_out", default 5
        The number of folds, or one fold per group.
    groups : iterable of hashable, optional
        Each input's group. A group stays in one fold. By default each input is its own group.
    lengths, labellings, weights : optional
        As for `kbest.fitting.fit`.
    score : callable, optional
        `score(model, x, labelling)`. The default is log P(x), log P(x, labelling) for a labelled input, or
        log P(labelling | x) in conditional training. It is -inf for an input with no path.
    seed : int, default 0
        Seeds the fold assignment and training.
    **options
        Passed to `kbest.fitting.fit`.

    Returns
    -------
    CrossValidation

    Raises
    ------
    ValueError
        If there are fewer groups than folds.
    InvalidInputError, NoPathError
        If a training input is invalid or has no path. `.index` identifies it.

    Examples
    --------
    >>> coin = kbest.HMM([[1]], [[0.5, 0.5]], alphabet="HT")
    >>> result = kbest.cross_validate(coin, ["H", "H", "T", "T"], folds="leave_one_out")
    >>> np.exp(result.scores).round(3).tolist()
    [0.333, 0.333, 0.333, 0.333]
    """
    check_trainable(hmm)
    if score is not None and not callable(score):
        raise TypeError(f"score must be a function of (model, x, labelling), not {score!r}")
    training_set = TrainingSet(hmm, materialize_iterator(xs), lengths, labellings, weights, options.get("threads"))
    weights = training_set.weights
    input_folds = assign_folds(len(weights), folds, groups=groups, seed=seed)
    # A weight of 0 excludes an input without changing the indices that errors report.
    fits = [
        fit(hmm, training_set.replace_weights(weights * (input_folds != fold)), seed=seed, **options)
        for fold in range(input_folds.max() + 1)
    ]
    score = score or partial(_compute_default_score, is_conditional=options.get("method") == "conditional")
    scores = np.empty(len(weights))
    for index, (x, labelling) in enumerate(zip_with_inputs(training_set.inputs, training_set.labellings, "labellings")):
        try:
            scores[index] = score(fits[input_folds[index]].model, x, labelling)
        except ValueError as error:
            raise add_input_index(error, index) from error
    mean = float(np.average(scores[weights > 0], weights=weights[weights > 0]))
    return CrossValidation(scores, input_folds, fits, mean)


def _compute_default_score(model: TrainableModel, x: Any, labelling: Any, *, is_conditional: bool) -> float:
    log_joint = model.log_likelihood(x, constraints=create_labelling_mask(model, labelling, len(x)))
    return log_joint - model.log_likelihood(x) if is_conditional and log_joint > -np.inf else log_joint
