"""`fit`: validates the options, runs the restarts and builds the result."""

import operator
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal, TypedDict, cast, get_args

import numpy as np
from numpy.typing import ArrayLike
lazy from tqdm import tqdm

from kbest._support.checks import as_integer, as_nonnegative_float, check_choice
from kbest._support.threads import reuse_threads
from kbest.errors import ConvergenceWarning
from kbest.fitting.freezing import parse_frozen_names
from kbest.fitting.loop import Step, run_until_converged
from kbest.fitting.methods import iter_adam_steps, iter_lbfgs_steps, iter_reestimation_steps
from kbest.fitting.parameterization import Estimate, Parameterization
from kbest.fitting.protocol import TrainableModel, check_trainable
from kbest.fitting.result import Fit
from kbest.fitting.training_set import TrainingSet

Method = Literal["baum_welch", "viterbi", "conditional"]
Start = Literal["free", "stationary"]
type Callback[Model] = Callable[[int, Model, float], object]

METHODS: tuple[Method, ...] = get_args(Method)
DEFAULT_MAX_ITERATIONS = 100
CONDITIONAL_ANCHOR = 30.0
"""Without any prior, conditional training overfits a small training set."""

_PACKAGE_PREFIX = os.path.dirname(os.path.dirname(__file__)) + os.sep


class OptimizerOptions[Model](TypedDict, total=False):
    """The keyword parameters of `fit` that `cross_validate` passes on."""

    method: Method
    start: Start
    freeze: Iterable[str]
    max_iterations: int | None
    tolerance: float
    pseudocount: float | None
    emission_pseudocount: ArrayLike | None
    anchor: float | None
    restarts: int
    batch_size: int | None
    learning_rate: float
    threads: int | None
    progress: bool
    callback: Callback[Model] | None


class FitOptions[Model = Any](OptimizerOptions[Model], total=False):
    """The keyword parameters of `fit`, for type annotations."""

    lengths: ArrayLike | Iterable[int] | None
    labellings: Iterable[Any] | None
    weights: ArrayLike | Iterable[float] | None
    seed: int | np.random.Generator | None


def fit[Model: TrainableModel](
    hmm: Model,
    xs: Iterable[Any],
    *,
    lengths: ArrayLike | Iterable[int] | None = None,
    labellings: Iterable[Any] | None = None,
    method: Method = "baum_welch",
    start: Start = "free",
    freeze: Iterable[str] = (),
    max_iterations: int | None = None,
    tolerance: float = 1e-3,
    pseudocount: float | None = None,
    emission_pseudocount: ArrayLike | None = None,
    anchor: float | None = None,
    weights: ArrayLike | Iterable[float] | None = None,
    restarts: int = 0,
    seed: int | np.random.Generator | None = 0,
    batch_size: int | None = None,
    learning_rate: float = 0.03,
    threads: int | None = None,
    progress: bool = False,
    callback: Callback[Model] | None = None,
) -> Fit[Model]:
    """Train a new model from `hmm`, preserving its zeros, ties and frozen parameters.

    Parameters
    ----------
    hmm : HMM
        The starting model. If it has no `column_names`, the result takes those of the first frame in `xs`.
    xs : iterable of inputs
        A batch, as for `decode_batch`. A re-iterable source other than a list or an array is read on each pass, with
        bounded memory. It must yield the same inputs in the same order each time.
    lengths : array_like of int, optional
        The length of each input of a padded or concatenated array.
    labellings : iterable, optional
        A labelling or None for each input. Each item of a labelling is a label, a set of labels or None.
    method : {"baum_welch", "viterbi", "conditional"}, default "baum_welch"
        "conditional" maximizes P(labellings | inputs).
    start : {"free", "stationary"}, default "free"
        With "stationary", the start probabilities are the stationary distribution of the transitions.
    freeze : list of str, default ()
        The parameters that keep their values and do not count in `n_parameters`: "start", "transitions", "end",
        "transition_coefficients", "durations" (gamma and Poisson), "emissions", or a family's, such as "means".
        "step.means" is that of one column.
    max_iterations : int, optional
        The iteration limit of each run. The default is 100, with a warning if it is reached.
    tolerance : float, default 1e-3
        Stop when an iteration gains fewer nats than this, in units of the mean weight. 0 runs every iteration.
    pseudocount : float, optional
        Added to the count of each non-zero probability. By default nothing is added, but no probability falls
        below 1e-9. 0 gives unconstrained maximum likelihood.
    emission_pseudocount : float or array_like, optional
        Replaces `pseudocount` for emissions. For a table it is broadcast to (states, symbols).
    anchor : float, optional
        The prior's weight: each distribution also counts this many observations drawn from `hmm`. The default is
        30 times the mean weight in conditional training without a pseudocount, and otherwise 0.
    weights : array_like, shape (inputs,), optional
        An input of weight w counts as w copies.
    restarts : int, default 0
        Additional runs from random perturbations of `hmm`; a family is reinitialized by clustering. The best wins.
    seed : int or numpy.random.Generator, default 0
        Seeds the restarts and the mini-batches.
    batch_size : int, optional
        Train conditionally by Adam on mini-batches of this size instead of by L-BFGS. An iteration is then one epoch.
    learning_rate : float, default 0.03
        Adam's initial rate.
    threads : int, optional
        By default, every core that the process may use.
    progress : bool, default False
        Show a progress bar.
    callback : callable, optional
        Called after each iteration with its number, its new model and its entry of `history`. A true result stops
        the run.

    Returns
    -------
    Fit

    Raises
    ------
    InvalidInputError, NoPathError
        If an input is invalid or has no path. `.index` identifies it.

    Warns
    -----
    ConvergenceWarning
        If `max_iterations` was not passed and training did not converge within 100 iterations.
    """
    _check_method(method, batch_size, start)
    iteration_limit = (
        DEFAULT_MAX_ITERATIONS if max_iterations is None else as_integer(max_iterations, "max_iterations", 1)
    )
    restarts, learning_rate = as_integer(restarts, "restarts", 0), as_nonnegative_float(learning_rate, "learning_rate")
    pseudocount = None if pseudocount is None else as_nonnegative_float(pseudocount, "pseudocount")
    anchor = None if anchor is None else as_nonnegative_float(anchor, "anchor")
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be a function of (iteration, model, log-likelihood), not {callback!r}")
    check_trainable(hmm)
    inputs = xs if isinstance(xs, TrainingSet) else TrainingSet(hmm, xs, lengths, labellings, weights, threads)
    if anchor is None:
        has_prior = pseudocount is not None or emission_pseudocount is not None
        anchor = CONDITIONAL_ANCHOR * inputs.weight_scale if method == "conditional" and not has_prior else 0.0
    frozen = parse_frozen_names(freeze, inputs.model)
    parameterization = Parameterization(
        inputs, pseudocount, emission_pseudocount, anchor, frozen, start == "stationary"
    )
    rng: Any = np.random.default_rng(seed) if restarts or batch_size else None

    iter_steps: Callable[[Estimate], Iterator[Step[Estimate]]]
    if method != "conditional":
        iter_steps = partial(iter_reestimation_steps, parameterization, inputs, method == "viterbi")
    else:
        _check_conditional(parameterization, inputs)
        if batch_size is None:
            iter_steps = partial(iter_lbfgs_steps, parameterization, inputs)
        else:
            iter_steps = partial(
                iter_adam_steps, parameterization, inputs, batch_size, learning_rate, iteration_limit, rng
            )

    def call_with_model(iteration: int, estimate: Estimate, log_likelihood: float) -> object:
        assert callback is not None
        return callback(iteration, cast(Model, parameterization.get_model(estimate)), log_likelihood)

    total = iteration_limit * (1 + restarts)
    with reuse_threads(), _report_progress(None if callback is None else call_with_model, progress, total) as report:
        runs = (
            run_until_converged(iter_steps(point), iteration_limit, tolerance, report, inputs.weight_scale)
            for point in parameterization.iter_starting_points(restarts, rng)
        )
        best = max(runs, key=operator.attrgetter("objective"))
    if max_iterations is None and not best.converged and len(best.history) == iteration_limit:
        message = (
            f"training did not converge in the default max_iterations={iteration_limit}: the last iteration gained "
            f"{best.history[-1] - best.history[-2]:.3g} nats; pass max_iterations, or a tolerance above {tolerance:g}"
        )
        warnings.warn(ConvergenceWarning(message), skip_file_prefixes=(_PACKAGE_PREFIX,))
    # Scoring the final model takes another pass, which is deferred if the inputs are immutable.
    model = parameterization.get_model(best.model)
    score = partial(inputs.compute_log_likelihood, model)
    sizes = parameterization.count_parameters(), inputs.count_scored_positions()
    return Fit(cast(Model, model), best.history, best.converged, *sizes, score if inputs.is_text() else score())


def _check_conditional(parameterization: Parameterization, inputs: TrainingSet) -> None:
    if not inputs.is_labelled:
        raise ValueError("conditional training needs labellings: pass labellings=, or use another method")
    if inputs.model.transition_logit:
        raise ValueError("conditional training does not support transition_covariates: use another method")
    if parameterization.durations and parameterization.durations.groups:
        raise ValueError(
            "conditional training does not change a gamma or Poisson duration: "
            "train it by another method, and then pass freeze=['durations']"
        )
    if parameterization.family:
        raise ValueError(
            "conditional training changes only transitions and symbol tables: "
            "train this family by another method, and then freeze every state's emissions"
        )


def _check_method(method: str, batch_size: int | None, start: str) -> None:
    check_choice("method", method, METHODS)
    check_choice("start", start, get_args(Start))
    if method == "conditional" and start == "stationary":
        raise ValueError('conditional training does not support start="stationary": use another method')
    if batch_size is not None:
        if method != "conditional":
            raise ValueError(f"batch_size is for conditional training only: omit it with method={method!r}")
        as_integer(batch_size, "batch_size", 1)


@contextmanager
def _report_progress(callback: Callback[Any] | None, progress: bool, total: int) -> Iterator[Callback[Any] | None]:
    """Yield `callback`, wrapped so that it also updates a progress bar if `progress` is true."""
    if not progress:
        yield callback
        return

    def report_iteration(iteration: int, estimate: Estimate, log_likelihood: float) -> object:
        bar.set_postfix_str(f"log-likelihood {log_likelihood:,.3f}", refresh=False)
        bar.update()
        return callback is not None and callback(iteration, estimate, log_likelihood)

    with tqdm(total=total, unit=" iterations") as bar:
        yield report_iteration
