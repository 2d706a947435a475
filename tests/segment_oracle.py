"""Reference segments under `segment_starts`, and random models that have them."""

import copy
import itertools

import numpy as np
import oracle

import kbest

QUANTILE_KEYS = ["start_low", "start_high", "stop_low", "stop_high"]


def sample_problem(seed, **options):
    """Return `oracle.sample_problem`, with random `segment_starts` for two seeds in three."""
    problem = oracle.sample_problem(seed, **options)
    model = problem.model
    starts = (np.random.default_rng([seed, 1]).random(model.n_states) < 0.4 * (seed % 3 > 0)) & ~model.silent
    if isinstance(model, kbest.HMM):
        return problem._replace(model=copy.replace(model, segment_starts=starts))
    options = {"end": model.end, "silent": model.silent, "labels": model.labels, "segment_starts": starts}
    return problem._replace(model=kbest.Chain(model.transitions, model.start, **options))


def find_segments(model, states):
    labels = [model.labels[state] for state in states]
    starts = [t for t, state in enumerate(states) if not t or labels[t] != labels[t - 1] or model.segment_starts[state]]
    return [(labels[start], start, stop) for start, stop in itertools.pairwise([*starts, len(states)])]


def enumerate_segmentations(problem):
    """Return (segments, score) for every legal path."""
    return [
        (find_segments(problem.model, problem.get_emitting_states(trace)), score)
        for trace, score in oracle.enumerate_paths(problem).items()
    ]


def count_segments(segments, label):
    return sum(segment[0] == label for segment in segments)


def summarize_by_enumeration(segmentations, label, start, stop, level):
    """Return the probability, the overlap probability and the four quantiles."""
    scores = np.array([score for _, score in segmentations])
    log_weights = scores - np.logaddexp.reduce(scores)
    covering = np.array(
        [
            [(name == label, low, high) for name, low, high in segments for _ in range(low, high)]
            for segments, _ in segmentations
        ]
    )[:, start:stop]
    has_label = covering[..., 0] == 1
    is_exact = (covering[:, 0] == (True, start, stop)).all(axis=1)
    probabilities = [np.exp(log_weights[mask]).sum() for mask in (is_exact, has_label.any(axis=1))]
    if not has_label.any():
        return [*probabilities, start, start, stop, stop]
    log_odds = np.array(
        [np.logaddexp.reduce(scores[mask]) - np.logaddexp.reduce(scores[~mask]) for mask in has_label.T]
    )
    anchor = np.argmax(log_odds >= min(log_odds.max() - 1e-9, np.log(1e17)))
    scores, boundaries = scores[has_label[:, anchor]], covering[has_label[:, anchor], anchor, 1:]
    weights = np.exp(scores - np.logaddexp.reduce(scores))
    return probabilities + [
        np.argmax(np.bincount(positions, weights).cumsum() >= quantile - 1e-10)
        for positions in boundaries.T
        for quantile in ((1 - level) / 2, (1 + level) / 2)
    ]
