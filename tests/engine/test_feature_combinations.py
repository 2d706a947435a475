"""Durations, covariates, silent states and alignments, each with every segment and output method."""

import copy
import itertools
import pickle
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import oracle
import pytest
import segment_oracle
from instrumentation import store_full_table
from numpy.testing import assert_allclose
from oracle import NEG_INF
from scipy.special import log_softmax, logsumexp

import kbest
from kbest._engine.kernels import band
from kbest.ctc import WILDCARD, OneOf
from kbest.emissions import Gaussian
from kbest.errors import InvalidInputError, NoPathError

SEEDS = range(20)
CHUNKED_LENGTH = 210_001


class EnumeratedPath(NamedTuple):
    score: float
    cells: tuple  # for each position, (state, the start of its duration or None)
    segments: list

    @property
    def states(self):
        return [state for state, _ in self.cells]


def enumerate_paths(model, start, transitions, end, scores, durations=None):
    """Return every legal path, best first. `transitions[t]` leads out of position t, and `durations` is a table."""
    length, paths = len(scores), []
    lengths = np.zeros((model.n_states, 1)) if durations is None else durations
    is_censored = durations is not None and model.censored
    last_lengths = np.logaddexp.accumulate(lengths[:, ::-1], axis=1)[:, ::-1] if is_censored else lengths

    is_start = np.zeros(model.n_states, bool) if model.segment_starts is None else model.segment_starts
    if durations is not None:  # a state that can follow itself, directly or through the one silent state
        is_edge = transitions[0] > NEG_INF
        is_start = is_start | is_edge.diagonal() | (is_edge & is_edge.T & model.silent).any(axis=1)

    def extend_path(previous, cells, score):
        t = len(cells)
        if score == NEG_INF:
            return
        if t == length and end[previous] > NEG_INF:
            paths.append(EnumeratedPath(score + end[previous], cells, find_segments(cells)))
        for state in range(model.n_states):
            total = score + (start[state] if previous is None else transitions[max(t - 1, 0)][previous, state])
            if model.silent[state]:
                extend_path(state, cells, total)
                continue
            for stop in range(t + 1, min(length, t + lengths.shape[1]) + 1):
                gain = scores[t:stop, state].sum() + (last_lengths if stop == length else lengths)[state, stop - t - 1]
                extend_path(state, cells + ((state, None if durations is None else t),) * (stop - t), total + gain)

    def find_segments(cells):
        labels = [model.labels[state] for state, _ in cells]
        starts = [
            t
            for t, (state, origin) in enumerate(cells)
            if not t or labels[t] != labels[t - 1] or (is_start[state] and origin in (None, t))
        ]
        return [(labels[low], low, high) for low, high in itertools.pairwise([*starts, length])]

    extend_path(None, (), 0.0)
    return sorted(paths, key=lambda path: -path.score)


def sample_segment_options(rng, silent):
    labels = [None if is_silent else "abc"[rng.integers(3)] for is_silent in silent]
    return {
        "labels": labels,
        "blank_label": next(filter(None, labels)) if rng.random() < 0.6 else None,
        "segment_starts": (rng.random(len(silent)) < 0.3) & ~silent,
    }


def sample_scores(rng, *shape, density=0.8):
    return np.where(rng.random(shape) < density, rng.normal(size=shape), NEG_INF)


def create_chain_case(rng, length, has_durations=False):
    silent = np.array([False, rng.random() < (0.3 if has_durations else 1), False, False])[: rng.integers(3, 5)]
    m, options = len(silent), sample_segment_options(rng, silent)
    transitions, start, end = sample_scores(rng, m, m), rng.normal(size=m), rng.normal(size=m)
    transitions[silent, silent] = NEG_INF
    if has_durations:
        durations = sample_scores(rng, m, 3)
        durations[:, rng.integers(3)] = -1
        options |= {"durations": durations, "censored": rng.random() < 0.5 and not silent.any()}
        transitions[np.diag(rng.random(m) < 0.6)] = NEG_INF
    model, x = kbest.Chain(transitions, start, end=end, silent=silent, **options), rng.normal(size=(length, m))
    return model, x, lambda: enumerate_paths(model, start, [transitions] * length, end, x, options.get("durations"))


def create_duration_case(rng, length):
    return create_chain_case(rng, length, has_durations=True)


def create_covariate_case(rng, length):
    transitions, start = rng.dirichlet([2] * 3, 3), rng.dirichlet([2] * 3)
    transitions[0] = 0.7, 0.3, 0
    coefficients, x = rng.normal(size=(3, 3, 1)), rng.normal(size=(length, 2))
    model = kbest.HMM(
        transitions,
        Gaussian([-1, 0, 1], variances=0.5),
        start,
        transition_covariates=[1],
        transition_coefficients=coefficients,
        **sample_segment_options(rng, np.zeros(3, bool)),
    )
    steps = log_softmax(oracle.log(transitions) + coefficients[..., 0] * np.roll(x[:, 1], -1)[:, None, None], axis=2)
    scores = -((x[:, :1] - [-1, 0, 1]) ** 2) - np.log(np.pi) / 2
    return model, x, lambda: enumerate_paths(model, np.log(start), steps, np.zeros(3), scores)


def create_alignment_case(rng, length):
    items = [1, 2, WILDCARD, OneOf([1], [2, 1]), OneOf([2], []), OneOf([WILDCARD], [1], [])]
    transcript = [items[index] for index in rng.integers(len(items), size=rng.integers(1, 4))]
    model = kbest.ctc.chain(transcript, free_ends=bool(rng.integers(2)))
    x = log_softmax(rng.normal(size=(length, 3)), axis=1)
    scores = np.where(model.columns == kbest.Chain.ROW_MAXIMUM, x.max(axis=1, keepdims=True), x[:, model.columns % 3])
    transitions = np.full((model.n_states, model.n_states), NEG_INF)
    transitions[*model.edges] = model.edge_scores
    return model, x, lambda: enumerate_paths(model, model.start, [transitions] * length, model.end, scores)


@pytest.fixture(params=["silent", "durations", "covariates", "alignment", "banded alignment"])
def create_case(request, monkeypatch):
    """A function of (rng, length) that returns a model, an input, and a function that enumerates their paths."""
    if request.param == "banded alignment":
        monkeypatch.setattr(band, "MIN_STATES", 2)
    factories = {"silent": create_chain_case, "durations": create_duration_case, "covariates": create_covariate_case}
    return factories.get(request.param, create_alignment_case)


def generate_cases(create_case):
    """Yield (model, x, options, paths), where `options` may have constraints and a count that `paths` satisfy."""
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        model, x, list_paths = create_case(rng, 1 + seed % 4)
        paths, options = list_paths(), {}
        if not paths:
            with pytest.raises(NoPathError):
                model.decode(x, 2, distinct="output")
            continue
        retained = paths[rng.integers(len(paths))]
        if rng.random() < 0.4:
            mask = options["constraints"] = rng.random((len(x), model.n_states)) < 0.8
            mask[range(len(x)), retained.states] = True
            paths = [path for path in paths if mask[range(len(x)), path.states].all()]
        if rng.random() < 0.4:
            label = retained.segments[-1][0]
            options["count"] = label, (count := segment_oracle.count_segments(retained.segments, label))
            paths = [path for path in paths if segment_oracle.count_segments(path.segments, label) == count]
        yield model, x, options, paths


def get_output(model, path):
    return tuple(label for label, _, _ in path.segments if label != model.blank_label)


def test_outputs_match_enumeration(create_case, any_table):
    for model, x, options, paths in generate_cases(create_case):
        groups, log_z = defaultdict(list), logsumexp([path.score for path in paths])
        for path in paths:
            groups[get_output(model, path)].append(path.score)
        assert_allclose(model.log_likelihood(x, **options), log_z, atol=1e-10)
        assert_allclose(model.decode(x, 20, **options).scores, [path.score for path in paths[:20]], atol=1e-10)
        for result in (
            model.decode(x, 20, distinct="output", **options),
            *model.decode_batch([x] * 2, 20, distinct="output", **get_batch_options(options, 2)),
        ):
            assert_allclose(result.scores, [scores[0] for scores in groups.values()][:20], atol=1e-10)
            assert_allclose(result.scores, [groups[output][0] for output in result.outputs], atol=1e-10)
            expected = [np.exp(logsumexp(groups[output]) - log_z) for output in result.outputs]
            assert_allclose(result.output_probabilities, expected, atol=1e-10)
            assert_allclose(pickle.loads(pickle.dumps(result)).output_probabilities, expected, atol=1e-10)


def get_batch_options(options, input_count):
    return {name: [value] * input_count if name == "constraints" else value for name, value in options.items()}


def test_summaries_and_samples_match_enumeration(create_case, any_table):
    for model, x, options, paths in generate_cases(create_case):
        segmentations = [(path.segments, path.score) for path in paths]
        results = model.decode(x, 2, distinct="output", **options), model.sample_paths(x, 2, seed=0, **options)
        for path in itertools.chain(*results):
            assert any(path.segments == segments and np.isclose(path.score, score) for segments, score in segmentations)
            summary = path.summarize_segments(0.7)
            keys = "probability", "overlap_probability", *segment_oracle.QUANTILE_KEYS
            expected = [segment_oracle.summarize_by_enumeration(segmentations, *row, 0.7) for row in path.segments]
            assert_allclose(np.column_stack([summary[key] for key in keys]), expected, atol=1e-10)


@pytest.mark.parametrize("distinct", ["path", "output"])
def test_alternatives_per_segment_match_enumeration(create_case, distinct):
    for model, x, options, paths in generate_cases(create_case):
        if len(paths) > 1 and np.isclose(paths[0].score, paths[1].score):
            continue  # the alternatives depend on which of the tied paths is first
        best, results = paths[0], model.decode_per_segment(x, 8, distinct, **options)
        for result, (_, start, stop) in zip(results, best.segments, strict=True):
            scores = {get_output(model, best): best.score}
            for rank, path in enumerate(paths):
                if oracle.is_local_alternative(path.cells, best.cells, range(start, stop)):
                    scores.setdefault(rank if distinct == "path" else get_output(model, path), path.score)
            expected = list(scores.values())[:8]
            assert_allclose(result.scores, expected, atol=1e-10)
            local = model.decode(x, 8, distinct=distinct, local=range(start, stop), **options)
            assert_allclose(local.scores, expected, atol=1e-10)


def test_copies_and_files_give_equal_results(create_case, tmp_path):
    for model, x, options, _ in itertools.islice(generate_cases(create_case), 12):
        model.save(tmp_path / "model.json")
        expected = model.decode(x, 5, distinct="output", **options)
        copies = copy.copy(model), copy.deepcopy(model), pickle.loads(pickle.dumps(model))
        for duplicate in (*copies, kbest.load(tmp_path / "model.json")):
            actual = duplicate.decode(x, 5, distinct="output", **options)
            assert_allclose(actual.scores, expected.scores, atol=1e-12)
            assert actual.outputs == expected.outputs
            assert [path.segments for path in actual] == [path.segments for path in expected]


def test_empty_input_is_rejected(create_case):
    model, x, _ = create_case(np.random.default_rng(0), 1)
    for method, arguments in (model.decode, ()), (model.decode_per_segment, (2,)), (model.posteriors, ()):
        with pytest.raises(InvalidInputError, match="empty"):
            method(x[:0], *arguments)


@pytest.mark.parametrize("create_case", [create_chain_case, create_duration_case, create_covariate_case])
def test_chunked_passes_equal_sequential_passes(create_case):
    model, x, _ = create_case(np.random.default_rng(1), CHUNKED_LENGTH)
    with store_full_table():
        expected = model.decode(x, 3, threads=1)
    # Sums of a short window are sequential. The models forget its ends within 1,000 positions.
    window_posteriors = model.posteriors(x[100_000:150_000])[1000:-1000]
    for threads in 1, 2:
        actual = model.decode(x, 3, threads=threads)
        assert_allclose(actual.scores, expected.scores, rtol=1e-12)
        assert np.array_equal(actual.states, expected.states)
        assert np.array_equal(actual.segment_table(), expected.segment_table())
        assert np.abs(model.posteriors(x, threads=threads)[101_000:149_000] - window_posteriors).max() < 1e-8
