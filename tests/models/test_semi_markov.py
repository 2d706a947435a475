"""Chains with durations, checked against an enumeration of segmentations."""

import copy
import itertools
import math
import pickle
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np
import pytest
from instrumentation import trace_memory
from numpy.testing import assert_allclose
from scipy.special import logsumexp

import kbest
from kbest import Chain, Duration

NEG_INF = -np.inf
TABLE_WIDTH = 200  # represents a geometric tail to within rounding
# Each duration, and the probabilities of its lengths.
DURATIONS = [
    (None, [1]),
    (Duration.at_least(1, 0.5), 0.5 ** np.arange(1, TABLE_WIDTH)),
    (Duration.at_least(2, 0.5), [0, *0.5 ** np.arange(1, TABLE_WIDTH)]),
    (Duration.explicit({1: 0.25, 3: 0.75}), [0.25, 0, 0.75]),
    (Duration.explicit([0.2, 0.8], tail=0.5), [0.2, *0.8 * 0.5 ** np.arange(1, TABLE_WIDTH)]),
    (Duration.from_poisson(2, 3), [0.4, 0.4, 0.2]),
]


class Segmentation(NamedTuple):
    score: float
    parts: tuple  # (state, start, stop)
    states: tuple
    labelling: str
    segments: tuple


class Problem(NamedTuple):
    chain: Chain
    x: np.ndarray
    mask: np.ndarray | None
    table: np.ndarray
    paths: list  # all segmentations, best first

    @property
    def probabilities(self):
        scores = np.array([path.score for path in self.paths])
        return np.exp(scores - logsumexp(scores))


def enumerate_segmentations(chain, transitions, table, x, mask):
    n, m = len(x), chain.n_states
    scores = x if chain.columns is None else x[:, chain.columns]
    scores = scores if mask is None else np.where(mask, scores, NEG_INF)
    last_table = np.logaddexp.accumulate(table[:, ::-1], axis=1)[:, ::-1] if chain.censored else table
    paths = []

    def extend_segmentation(parts, start, score):
        for j, stop in itertools.product(range(m), range(start + 1, min(n, start + table.shape[1]) + 1)):
            total = score + (transitions[parts[-1][0], j] if parts else chain.start[j]) + scores[start:stop, j].sum()
            total += (last_table[j, stop - start - 1] + chain.end[j]) if stop == n else table[j, stop - start - 1]
            if total > NEG_INF and stop < n:
                extend_segmentation((*parts, (j, start, stop)), stop, total)
            elif total > NEG_INF:
                paths.append(create_segmentation(total, (*parts, (j, start, stop))))

    def create_segmentation(score, parts):
        segments = []
        for j, start, stop in parts:
            is_start = transitions[j, j] > NEG_INF and chain.durations[j] is not None
            if segments and segments[-1][0] == chain.labels[j] and not is_start:
                start = segments.pop()[1]
            segments.append((chain.labels[j], start, stop))
        states = tuple(j for j, start, stop in parts for _ in range(start, stop))
        return Segmentation(score, parts, states, "".join(chain.labels[j] for j in states), tuple(segments))

    extend_segmentation((), 0, 0.0)
    return sorted(paths, key=lambda path: -path.score)


def sample_problem(seed):
    rng = np.random.default_rng(seed)
    m, n = rng.integers(1, 4), rng.integers(1, 7)

    def sample_scores(*shape):
        scores = rng.integers(-2, 2, shape).astype(float) if seed % 3 == 0 else rng.normal(size=shape)
        return np.where(rng.random(shape) < 0.15, NEG_INF, scores)

    transitions, table = sample_scores(m, m), sample_scores(m, rng.integers(1, 5))
    durations = table
    if seed % 4 == 1:
        durations, rows = zip(*(DURATIONS[index] for index in rng.integers(len(DURATIONS), size=m)), strict=True)
        with np.errstate(divide="ignore"):
            table = np.log([np.pad(row, (0, TABLE_WIDTH - len(row))) for row in rows])
    options = {
        "start": sample_scores(m),
        "end": sample_scores(m),
        "labels": "abc"[:m] if rng.random() < 0.6 else "aba"[:m],
        "columns": rng.integers(2, size=m) if rng.random() < 0.3 else None,
        "durations": durations,
        "censored": bool(rng.integers(2)),
    }
    chain = Chain(transitions, **options)
    if rng.random() < 0.3:
        order = rng.permutation(m * m)
        chain = Chain.from_edges(*np.divmod(order, m), transitions.ravel()[order], n_states=m, **options)
    x = sample_scores(n, m if chain.columns is None else 2)
    mask = rng.random((n, m)) < 0.9 if rng.random() < 0.3 else None
    return Problem(chain, x, mask, table, enumerate_segmentations(chain, transitions, table, x, mask))


@pytest.fixture(scope="module")
def all_problems():
    return list(map(sample_problem, range(160)))


@pytest.fixture(scope="module")
def problems(all_problems):
    return [problem for problem in all_problems if problem.paths]


def assert_same_paths(paths, expected):
    """`expected` must be complete, so that ties cannot select other paths."""
    assert_allclose(paths.scores, [path.score for path in expected], atol=1e-9)
    actual = Counter((tuple(path.states.tolist()), path.labelling, tuple(path.segments)) for path in paths)
    assert actual == Counter((path.states, path.labelling, path.segments) for path in expected)


def sum_by_key(problem, get_keys):
    sums = defaultdict(float)
    for path, probability in zip(problem.paths, problem.probabilities, strict=True):
        for key in get_keys(path):
            sums[key] += probability
    return sums


def compute_marginals(problem, paths, n):
    marginals = np.zeros((n, problem.chain.n_states))
    for (t, state), probability in sum_by_key(problem._replace(paths=paths), lambda p: enumerate(p.states)).items():
        marginals[t, state] = probability
    return marginals


@pytest.mark.parametrize("method", ["lazy", "tree"])
def test_every_rank_matches_enumeration(all_problems, method):
    for chain, x, mask, _, expected in all_problems:
        if not expected:
            assert chain.log_likelihood(x, constraints=mask) == NEG_INF
            with pytest.raises(kbest.NoPathError):
                chain.decode(x, method=method, constraints=mask)
            continue
        paths = chain.decode(x, len(expected) + 1, method=method, constraints=mask)
        assert_same_paths(paths, expected)
        assert paths.states.dtype == np.uint8
        assert paths.states.tolist() == [path.states.tolist() for path in paths] == [p.trace.tolist() for p in paths]
        assert_allclose(chain.decode(x, 3, method=method, constraints=mask).scores, paths.scores[:3], atol=1e-9)


@pytest.mark.parametrize("distinct", ["labelling", "output"])
def test_distinct_results_match_enumeration(problems, distinct):
    def get_key(path):
        return path.labelling if distinct == "labelling" else tuple(label for label, *_ in path.segments)

    for problem in problems:
        best = {get_key(path): path.score for path in reversed(problem.paths)}
        paths = problem.chain.decode(problem.x, 5000, distinct=distinct, constraints=problem.mask)
        assert len(paths) == len(best)
        assert {get_key(path): path.score for path in paths} == pytest.approx(best)
        sums, probabilities = sum_by_key(problem, lambda path: [get_key(path)]), f"{distinct}_probabilities"
        assert_allclose(getattr(paths[:5], probabilities), [sums[get_key(path)] for path in paths[:5]], atol=1e-9)


def test_local_paths_differ_in_one_interval_of_states_or_segment_starts(problems):
    for chain, x, mask, _, expected in problems:
        if isinstance(chain.durations, tuple) or min(-np.diff([p.score for p in expected[:2]]), default=1) < 1e-9:
            continue
        cells = [[(j, start) for j, start, stop in path.parts for _ in range(start, stop)] for path in expected]
        differs = (np.array(cells) != cells[0]).any(axis=2)
        interval_counts = (np.diff(differs.astype(int), prepend=0) == 1).sum(axis=1)
        paths = chain.decode(x, 5000, local=True, constraints=mask)
        assert_same_paths(paths, list(itertools.compress(expected, interval_counts <= 1)))
        assert all(len(path.differences) == 1 for path in paths[1:])


def test_sums_match_enumeration(problems, any_table):
    for problem in problems:
        chain, x, mask, _, expected = problem
        assert chain.log_likelihood(x, constraints=mask) == pytest.approx(logsumexp([p.score for p in expected]))
        marginals = compute_marginals(problem, expected, len(x))
        assert_allclose(chain.posteriors(x, constraints=mask), marginals, atol=1e-9)
        by_label = marginals @ (np.array(chain.labels)[:, None] == chain.label_names)
        assert_allclose(chain.posteriors(x, by="label", constraints=mask), by_label, atol=1e-9)
        labelling = expected[-1].labelling
        total = logsumexp([path.score for path in expected if path.labelling == labelling])
        assert chain.labelling_log_likelihood(x, labelling, constraints=mask) == pytest.approx(total)
        annotation = chain.annotate(x, constraints=mask)
        accuracies = {
            path.labelling: by_label[range(len(x)), list(map(chain.label_names.index, path.labelling))].sum()
            for path in expected
        }
        assert accuracies[annotation] == pytest.approx(max(accuracies.values()))
        assert chain.annotate(x, method="one_best", constraints=mask) in accuracies


def test_segment_probabilities_and_summaries_survive_pickling(problems):
    for problem in problems:
        sums = sum_by_key(problem, lambda path: path.segments)
        paths = problem.chain.decode(problem.x, 3, constraints=problem.mask)
        for path in (*paths, *pickle.loads(pickle.dumps(paths))):
            assert_allclose(path.segment_probabilities, [sums[segment] for segment in path.segments], atol=1e-9)
            overlaps = [
                sum_by_key(problem, lambda other: [label in other.labelling[start:stop]])[True]  # noqa: B023
                for label, start, stop in path.segments
            ]
            assert_allclose(path.summarize_segments()["overlap_probability"], overlaps, atol=1e-9)


def test_segment_counts_match_enumeration(problems):
    for problem in problems:
        chain, x, mask, _, expected = problem
        counts = [[label for label, *_ in path.segments].count("a") for path in expected]
        distribution = chain.segment_counts(x, "a", constraints=mask)
        assert_allclose(distribution, np.bincount(counts, problem.probabilities, len(distribution)), atol=1e-9)
        selected = [path for path, count in zip(expected, counts, strict=True) if count == counts[-1]]
        options = {"constraints": mask, "count": kbest.SegmentCount("a", counts[-1])}
        assert_same_paths(chain.decode(x, 5000, **options), selected)
        assert_allclose(chain.posteriors(x, **options), compute_marginals(problem, selected, len(x)), atol=1e-9)


def test_samples_follow_the_posterior(problems):
    for problem in problems[:40]:
        chain, x, mask, _, expected = problem
        assert len(chain.sample_paths(x, 5000, replace=False, seed=0, constraints=mask)) == len(expected)
        frequencies = np.eye(chain.n_states)[chain.sample_paths(x, 2000, seed=0, constraints=mask).states].mean(axis=0)
        assert_allclose(frequencies, compute_marginals(problem, expected, len(x)), atol=0.05)


def test_expected_counts_match_enumeration(problems):
    for problem in problems:
        chain, x, mask, table, expected = problem
        counts = chain.expected_counts([x, x], constraints=[mask, mask], weights=[0.25, 0.75])
        start, edges, end, emissions, _ = pickle.loads(pickle.dumps(counts))
        marginals = compute_marginals(problem, expected, len(x))
        assert_allclose([start, end], marginals[[0, -1]], atol=1e-9)
        by_column = marginals if chain.columns is None else marginals @ np.eye(2)[chain.columns]
        assert_allclose(emissions[0] + emissions[1], by_column, atol=1e-9)
        sums = sum_by_key(problem, lambda path: itertools.pairwise(j for j, *_ in path.parts))
        assert_allclose(edges, [sums[edge] for edge in zip(*chain.edges, strict=True)], atol=1e-9)

        lengths = np.zeros(table.shape)
        for (j, first, stop), probability in sum_by_key(problem, lambda path: path.parts).items():
            longer = slice(stop - first - 1, None if chain.censored and stop == len(x) else stop - first)
            lengths[j, longer] += probability * np.exp(table[j, longer] - logsumexp(table[j, longer]))
        actual = pickle.loads(pickle.dumps(counts)).durations
        for j, duration in enumerate(chain.durations):
            size = max(duration.size, 2) if isinstance(duration, Duration) else actual.shape[1]
            row = np.append(lengths[j, : size - 1], lengths[j, size - 1 :].sum()) * (duration is not None)
            assert_allclose(actual[j], np.pad(row, (0, actual.shape[1] - size)), atol=1e-9)
    assert Chain([[0]]).expected_counts([[[0]]]).durations is None


def test_batches_match_single_inputs(problems):
    for chain, x, mask, _, _ in problems:
        xs, options = [x, x.astype(np.float32), x], {} if mask is None else {"constraints": [mask] * 3}
        paths = chain.decode(x, 4, constraints=mask)
        assert chain.decode_batch(xs, 4, **options)[2].states.tolist() == paths.states.tolist()
        assert chain.best_paths(xs, **options).states[-len(x) :].tolist() == paths.states[0].tolist()
        assert_allclose(chain.log_likelihood_batch(xs, **options), chain.log_likelihood(x, constraints=mask), atol=1e-5)
        assert_allclose(chain.posteriors_batch(xs, **options)[2], chain.posteriors(x, constraints=mask))


def test_streams_and_filter_treat_the_last_segment_as_censored(problems):
    for problem in problems:
        chain, x, mask, table, expected = problem
        transitions = np.full((chain.n_states,) * 2, NEG_INF)
        transitions[chain.edges] = chain.edge_scores
        options = {name: getattr(chain, name) for name in ("start", "labels", "columns", "durations")}
        open_chain = Chain(transitions, end=np.zeros(chain.n_states), censored=True, **options)
        stream, final, filtered = chain.stream(3, filtering=True), [], chain.filter(x, constraints=mask)
        for t in range(len(x)):
            final += stream.push(x[t : t + 1], None if mask is None else mask[t : t + 1]).tolist()
            prefix_mask = None if mask is None else mask[: t + 1]
            prefixes = enumerate_segmentations(open_chain, transitions, table, x[: t + 1], prefix_mask)
            assert_allclose(
                [stream.filtered, filtered[t]], compute_marginals(problem, prefixes, t + 1)[[t, t]], atol=1e-9
            )
            assert stream.peek().scores[0] == pytest.approx(prefixes[0].score)
        paths = stream.finish()
        assert_allclose(paths.scores, [path.score for path in expected[:3]], atol=1e-9)
        best = [path.states for path in expected if path.score > expected[0].score - 1e-9]
        assert (*final, *paths.states[0].tolist()) in best


def test_copies_pickles_and_files_retain_the_durations(problems, tmp_path):
    for chain, x, mask, _, expected in problems[:50]:
        chain.save(tmp_path / "chain.json")
        for restored in (copy.copy(chain), pickle.loads(pickle.dumps(chain)), kbest.load(tmp_path / "chain.json")):
            assert restored.censored == chain.censored
            np.testing.assert_equal(restored.durations, chain.durations)
            assert_same_paths(restored.decode(x, 5000, constraints=mask), expected)


@pytest.mark.parametrize("seed", range(40))
def test_segment_kernel_matches_list_viterbi_across_blocks(seed):
    rng = np.random.default_rng(seed)
    m, n, width = rng.integers(1, 11), rng.integers(15, 200), rng.choice([2, 15, 16, 17, 32, 33, 49, 70])
    forbidden = [NEG_INF, -1e30][seed % 2]
    table = np.where(rng.random((m, width)) < 0.3, forbidden, rng.normal(size=(m, width)))
    table[:, 0], table[1:, rng.integers(1, width) :] = -3, [forbidden, 0][seed % 3 == 0]
    x = rng.normal(size=(n, m)) + 2 * np.eye(m)[np.arange(n) // width % m]
    x[:, 1:][rng.random((n, m - 1)) < 0.02] = forbidden
    x[rng.integers(n)] -= 1e12 * (seed % 5 == 0)
    chain = Chain(rng.normal(size=(m, m)) - 2, durations=table, censored=seed % 4 < 2)
    x = np.asfortranarray(x, np.float32) if seed % 7 == 0 else x
    constraints = {range(10, 12): 0}
    paths, expected = (chain.decode(x, 20, method=method, constraints=constraints) for method in ("lazy", "tree"))
    assert_allclose(paths.log_probabilities, expected.log_probabilities, atol=1e-8)
    if np.diff(expected.log_probabilities[:2]) < -1e-6:
        assert paths[0].segments == expected[0].segments


@pytest.mark.parametrize("seed", range(12))
def test_distinct_and_local_searches_on_segments_match_the_expanded_table(seed):
    rng = np.random.default_rng(seed)
    m, n, width = rng.integers(2, 6), rng.integers(50, 1500), rng.choice([3, 17, 40])
    transitions, table = rng.normal(size=(m + 1, m + 1)) - 2, rng.normal(size=(m + 1, width))
    transitions[m] = transitions[:, m] = NEG_INF
    if not (has_ties := seed % 4 == 0):  # adjacent segments of one state can swap their lengths, at the same score
        np.fill_diagonal(transitions, NEG_INF)
    x = rng.normal(size=(n, m + 1)) + 2 * np.eye(m + 1)[np.arange(n) // width % m]
    labels, options = "abcab"[:m], {"censored": seed % 2 == 0, "blank_label": "a" if seed % 3 == 0 else None}
    chain = Chain(transitions[:m, :m], labels=labels, durations=table[:m], **options)
    # The segment kernel does not support silent states, so an unreachable one selects the expanded table.
    start = [*[0] * m, NEG_INF]
    reference = Chain(transitions, start, labels=[*labels, None], silent={m}, durations=table, **options)
    for distinct, local in itertools.product(["path", "labelling", "output"], {False, not has_ties}):
        search = {"distinct": distinct, "local": local, "constraints": {range(10, 12): "a"}}
        actual, expected = chain.decode(x[:, :m], 15, **search), reference.decode(x, 15, **search)
        assert_allclose(actual.scores, expected.scores, rtol=0, atol=1e-8)
        assert has_ties or np.array_equal(actual.states, expected.states)


@pytest.mark.parametrize("length", [15, 16, 17, 32, 33, 49])
def test_fixed_length_segments_can_end_anywhere_in_a_block(length):
    table = np.where(np.arange(1, length + 1) == length, -1.0, NEG_INF)
    paths = Chain([[0]], durations=[table]).decode(np.ones((16 * length, 1)), 2)
    assert paths.scores.tolist() == [16 * length - 16]
    assert paths[0].segments == [(0, start, start + length) for start in range(0, 16 * length, length)]


@pytest.mark.parametrize("bonus", [3, 40, 900])
def test_unnormalized_sums_match_a_recursion_over_segments(bonus):
    rng = np.random.default_rng(0)
    transitions, x = rng.normal(size=(3, 3)), rng.normal(size=(300, 3))
    table = rng.normal(size=(3, 20)) + bonus * np.arange(1, 21) / 20
    sums, entries = np.cumsum([np.zeros(3), *x], axis=0), np.zeros((301, 3))
    for stop in range(1, 301):
        starts = np.arange(max(stop - 20, 0), stop)
        exits = logsumexp(entries[starts] + sums[stop] - sums[starts] + table.T[stop - starts - 1], axis=0)
        entries[stop] = logsumexp(exits[:, None] + transitions, axis=0)
    chain = Chain(transitions, durations=table)
    counts, segment_counts = chain.expected_counts([x]), chain.segment_counts(x, 0)
    assert_allclose([chain.log_likelihood(x), *counts.log_likelihoods], logsumexp(exits), rtol=1e-12)
    assert_allclose(counts.durations @ np.arange(1, 21), chain.posteriors(x).sum(axis=0))
    assert counts.durations[0].sum() == pytest.approx(segment_counts @ np.arange(len(segment_counts)))


def test_silent_states_join_segments():
    transitions = [[NEG_INF, NEG_INF, 0], [NEG_INF, NEG_INF, NEG_INF], [0, -1, NEG_INF]]
    durations = [Duration.explicit({2: 1}), None, None]
    chain = Chain(transitions, [0, NEG_INF, NEG_INF], silent={2}, labels="ab-", durations=durations)
    [path] = chain.decode(np.zeros((5, 3)), 5)
    assert (path.score, path.trace.tolist()) == (-1, [0, 0, 2, 0, 0, 2, 1])
    assert path.segments == [("a", 0, 2), ("a", 2, 4), ("b", 4, 5)]
    assert_allclose(chain.posteriors(np.zeros((5, 3))), np.eye(3)[path.states])
    assert_allclose(chain.expected_counts([np.zeros((5, 3))]).durations, [[0, 2], [0, 0], [0, 0]])
    assert repr(chain) == "<Chain: 3 states, 3 transitions, 2 labels>"


def test_memory_is_independent_of_the_product_of_length_and_max_length():
    rng = np.random.default_rng(0)
    n, m, width = 4000, 12, 300
    chain, x = Chain(np.full((m, m), -3), durations=np.full((m, width), -6)), rng.normal(size=(n, m))
    mask = np.column_stack([np.ones(n, bool), rng.random((n, m - 1)) < 0.7])
    with trace_memory() as usage:
        assert chain.posteriors(x, constraints=mask).shape == chain.mask(mask, n).shape == (n, m)
        assert mask[range(n), chain.decode(x, constraints=mask).states[0]].all()
    assert usage.peak_bytes < n * m * width * 8 / 6


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"durations": np.zeros((3, 4))}, ValueError, r"shape \(2, max_length\), not \(3, 4\)"),
        ({"durations": np.zeros((2, 0))}, ValueError, "1 to 1,000,000 columns"),
        ({"durations": np.broadcast_to(0.0, (2, 10**9))}, ValueError, "1 to 1,000,000 columns"),
        ({"durations": [[0, 0], [0, math.nan]]}, ValueError, r"durations\[1, 1\] is NaN"),
        ({"durations": [None]}, ValueError, "each of the 2 states, not 1"),
        ({"durations": [None, [0.0]]}, TypeError, r"durations\[1\] must be a Duration or None"),
        ({"durations": Duration.at_least(2, 0)}, TypeError, "one item for each state"),
        ({"durations": [None, Duration.chain(2, 0.5)]}, ValueError, r"durations\[1\] has several paths"),
        ({"durations": [None, Duration.at_least(2, 0)], "silent": {1}}, ValueError, "state 1 is silent"),
        ({"censored": True}, ValueError, "pass durations"),
        ({"durations": [None, None], "censored": "no"}, TypeError, "censored must be True or False"),
        ({"durations": [None, None], "censored": True, "silent": {1}, "end": [0, 0]}, ValueError, "silent state 1"),
    ],
)
def test_invalid_durations_are_rejected(options, error, message):
    with pytest.raises(error, match=message):
        Chain([[0, 0], [0, NEG_INF]], **options)


def test_unsupported_transitions_and_sizes_are_rejected():
    with pytest.raises(ValueError, match="vary by step"):
        Chain(np.zeros((4, 2, 2)), durations=np.zeros((2, 2)))
    with pytest.raises(ValueError, match="sum to at most 10,000,000, not 11,000,000"):
        Chain(np.zeros((11, 11)), durations=np.broadcast_to(0.0, (11, 10**6)))
    chain = Chain(np.zeros((2, 2)), durations=np.zeros((2, 2)))
    with pytest.raises(kbest.InvalidInputError, match="its own transitions"):
        chain.decode((np.zeros((3, 2)), np.zeros((2, 2))))
    for x in (np.zeros((0, 2)), np.zeros((3, 4))):
        with pytest.raises(kbest.InvalidInputError):
            chain.decode(x)


@pytest.mark.parametrize(
    ("durations", "message"),
    [
        ([[0], [0, 0]], "entry 1 has 2 values"),
        ([None, 3], "objects or null"),
        ([None, {"family": "weibull", "max_length": 5}], "must be one of gamma, poisson"),
        ([None, {"family": "gamma", "max_length": 5, "mean": 2}], "expected numbers, not None"),
        ([None, {"family": "poisson", "max_length": 10**9, "mean": 2}], "at most 10,000,000"),
        ([None, {"max_length": 2, "steps": [[0, 1, 0.5]], "leave": 1}], "must sum to 1"),
    ],
)
def test_invalid_durations_in_a_file_are_rejected(durations, message):
    document = kbest.storage.to_document(Chain(np.zeros((2, 2)), durations=np.zeros((2, 1))))
    with pytest.raises(ValueError, match=message):
        kbest.storage.from_document(document | {"durations": durations})


def test_mass_of_samples_counts_each_segmentation_of_a_repeated_state():
    samples = kbest.Chain([[0]], durations=np.zeros((1, 3))).sample_paths(np.zeros((3, 1)), 200, seed=0)
    assert len({tuple(path.segments) for path in samples}) == 4
    assert samples.mass == pytest.approx(1)
