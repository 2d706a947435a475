"""Length distributions, censoring, and copies of a builder."""

import copy
import itertools
import math
import pickle
from pathlib import Path

import numpy as np
import pytest
from scipy.special import logsumexp

from kbest import Duration, ModelBuilder, SparseTransitions
from kbest.building.migration import CountdownDuration
from kbest.definitions.durations import expand_length_scores
from kbest.emissions import Gaussian

DISTRIBUTIONS = [
    (Duration.at_least(1, 0.7), lambda n: 0.3 * 0.7 ** (n - 1), True),
    (Duration.at_least(3, 0.7), lambda n: 0.3 * 0.7 ** (n - 3) * (n >= 3), True),
    (Duration.explicit({4: 1}), lambda n: n == 4, True),
    (Duration.explicit([0.2, 0, 0.8]), lambda n: {1: 0.2, 3: 0.8}.get(n, 0), True),
    (Duration.explicit({2: 0.4, 5: 0.6}), lambda n: {2: 0.4, 5: 0.6}.get(n, 0), True),
    (Duration.explicit([0.2, 0.8], tail=0.5), lambda n: 0.2 if n == 1 else 0.8 * 0.5 ** (n - 1), True),
    (Duration.explicit({2: 0.4, 3: 0.6}, 0.5), lambda n: {1: 0, 2: 0.4}.get(n, 2.4 * 0.5**n), True),
    (Duration.chain(3, 0.6), lambda n: math.comb(n - 1, 2) * 0.4**3 * 0.6 ** (n - 3), False),
]


def build_single_segment_model(duration, *, has_end=True, censored=True, frozen=False):
    builder = ModelBuilder("a")
    builder.add_state("s", [1], duration=duration, censored=censored)
    builder.add_transition(builder.START, "s", 1)
    if has_end:
        builder.add_transition("s", builder.END, 1, frozen=frozen)
    return builder.build()


def compute_survival(length_probability, length):
    return math.fsum(map(length_probability, range(length, 200)))


@pytest.mark.parametrize(("duration", "length_probability", "is_single_path"), DISTRIBUTIONS)
@pytest.mark.parametrize("options", [{}, {"frozen": True}, {"has_end": False}, {"has_end": False, "censored": False}])
def test_segment_scores_its_length_probability_or_survival(duration, length_probability, is_single_path, options):
    hmm = build_single_segment_model(duration, **options)
    is_censored = options == {"has_end": False}
    for n in range(1, 9):
        expected = compute_survival(length_probability, n) if is_censored else float(length_probability(n))
        assert math.exp(hmm.log_likelihood("a" * n)) == pytest.approx(expected, abs=1e-15)
        if expected and is_single_path:
            assert len(hmm.decode("a" * n, 10)) == 1


@pytest.mark.parametrize("method", ["lazy", "tree", "matrix"])
@pytest.mark.parametrize("censored_states", ["pq", "p", ""])
def test_paths_match_enumerated_segmentations(method, censored_states):
    emissions = {"p": {"a": 0.7, "b": 0.3}, "q": {"a": 0.15, "b": 0.85}}
    lengths = {
        "p": lambda n: {1: 0.1, 2: 0.5}.get(n, 0.4 * 0.7 * 0.3 ** (n - 3)),
        "q": lambda n: {2: 0.35, 4: 0.65}.get(n, 0),
    }
    durations = {"p": Duration.explicit([0.1, 0.5, 0.4], tail=0.3), "q": Duration.explicit({2: 0.35, 4: 0.65})}
    builder = ModelBuilder("ab")
    for state, successor in "pq", "qp":
        builder.add_state(state, emissions[state], duration=durations[state], censored=state in censored_states)
        builder.add_transition(state, successor, 1)
    x = "abbabaab"
    expected = {}
    for labels in itertools.product("pq", repeat=len(x)):
        *segments, (last, n) = ((label, len(list(group))) for label, group in itertools.groupby(labels))
        probability = 0.5 * math.prod(lengths[label](length) for label, length in segments)
        probability *= compute_survival(lengths[last], n) if last in censored_states else lengths[last](n)
        if probability:
            emitted = math.prod(emissions[label][symbol] for label, symbol in zip(labels, x, strict=True))
            expected["".join(labels)] = math.log(probability * emitted)

    paths = builder.build().decode(x, 1000, method=method)
    assert len(paths) == len(expected)
    assert {path.labelling: path.score for path in paths} == pytest.approx(expected)


@pytest.mark.parametrize(("options", "boundary"), [({}, 10), ({"censored": False}, 8)])
def test_censoring_allows_a_last_segment_below_the_minimum_length(options, boundary):
    builder = ModelBuilder()
    for state, successor, mean in ("a", "b", 0), ("b", "a", 10):
        builder.add_state(state, Gaussian(mean, variances=1), duration=Duration.at_least(5, 0.9), **options)
        builder.add_transition(state, successor, 1)
    assert builder.build().decode([0] * 10 + [10] * 3)[0].labelling == "a" * boundary + "b" * (13 - boundary)


def test_training_on_censored_segments_gives_the_kaplan_meier_estimate():
    builder = ModelBuilder("ab")
    builder.add_state("p", [1, 0], duration=Duration.explicit([0.3, 0.3, 0.4]))
    builder.add_state("q", [0, 1])
    builder.add_transition(builder.START, "p", 1)
    builder.add_transition("p", "q", 1)
    model = builder.build().fit(["ab", "aab", "aaab", "aa", "a"], pseudocount=0).model
    # Of the segments whose next position is observed, 1 in 4 ends at length 1, and 1 in 2 at length 2.
    probabilities = [math.exp(model.log_likelihood(x)) for x in ("ab", "aab", "aaab")]
    assert probabilities == pytest.approx([1 / 4, 3 / 8, 3 / 8])


def test_expansion_preserves_unnormalized_scores():
    log_scores = np.array([-np.inf, 3.0, -np.inf, -900.0, -1000.0, -np.inf])
    graph = expand_length_scores(log_scores)
    scores = dict(zip(zip(graph.sources, graph.targets, strict=True), graph.scores, strict=True))
    assert graph.size == 5
    for state in range(graph.size):
        prefix_score = graph.entry_score + sum(scores[source, source + 1] for source in range(state))
        assert prefix_score == pytest.approx(logsumexp(log_scores[state:]))
        assert prefix_score + scores.get((state, graph.size), -np.inf) == pytest.approx(log_scores[state])


def test_long_duration_builds_sparse_transitions():
    hmm = build_single_segment_model(Duration.at_least(5000, 0.5))
    assert isinstance(hmm.transitions, SparseTransitions)
    assert hmm.n_states == 5000


def test_training_pools_tied_durations():
    builder = ModelBuilder("ab")
    builder.add_state("p", [1, 0], duration=Duration.explicit({2: 0.5, 3: 0.5}, tail=0.5))
    builder.add_state("q", [0, 1], duration=Duration.explicit({2: 0.5, 3: 0.5}, tail=0.5))
    builder.tie_durations("p", "q")
    builder.add_transition(builder.START, "p", 1)
    builder.add_transition("p", "q", 1)
    builder.add_transition("q", builder.END, 1)
    model = builder.build().fit(["aabbb", "aaaabbb"]).model
    # One segment in four has length 2, and the other three take one self-transition in total.
    assert math.exp(model.log_likelihood("aaaabb")) == pytest.approx((0.75 * 0.25 * 0.75) * 0.25)


def test_chain_loops_stay_tied_when_exits_are_frozen():
    builder = ModelBuilder("ab")
    builder.add_state("p", [1, 0], duration=Duration.chain(2, 0.5))
    builder.add_state("q", [0, 1])
    builder.add_transition(builder.START, "p", 1)
    builder.add_transition("p", "q", 0.5, frozen=True)
    builder.add_transition("p", builder.END, 0.5)
    builder.add_transition("q", builder.END, 1)
    model = builder.build().fit(["a" * 10]).model
    assert model.states == ("p.1", "p.2", "p.exit", "q")
    assert np.diag(model.transitions)[:2] == pytest.approx([0.8, 0.8])
    assert model.transitions[2, 3] == 0.5


@pytest.mark.parametrize(
    ("released_fields", "expected"),
    [
        ((1, (), 1.0, False), Duration.explicit([1])),
        ((1, ((0, 0, 0.5),), 0.5, False), Duration.at_least(1, 0.5)),
        ((3, ((0, 1, 0.5), (1, 2, 1.0), (0, 0, 0.5)), 1.0, False), Duration.at_least(3, 0.5)),
        ((3, ((0, 2, 0.25), (0, 1, 0.75), (1, 2, 1.0)), 1.0, False), Duration.explicit({2: 0.25, 3: 0.75})),
        ((3, ((0, 2, 0.2), (0, 1, 0.8), (1, 2, 0.5), (1, 1, 0.5)), 1.0, True), Duration.explicit([0.2, 0.8], 0.5)),
    ],
)
def test_countdown_duration_migrates_to_the_same_distribution(released_fields, expected):
    assert CountdownDuration(*released_fields) == expected


def test_released_builder_pickle_builds_the_same_model():
    pickles = pickle.loads((Path(__file__).parents[1] / "data" / "pickles-0.3.1.pickle").read_bytes())
    released, x, scores, log_likelihood = pickle.loads(pickles["builder"])
    for builder in released, pickle.loads(pickle.dumps(released)):
        hmm = builder.build()
        np.testing.assert_allclose(hmm.decode(x, 5).scores, scores, rtol=1e-13)
        assert hmm.log_likelihood(x) == pytest.approx(log_likelihood, rel=1e-13)


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda builder: pickle.loads(pickle.dumps(builder))])
def test_builder_copy_is_equivalent_and_independent(clone):
    builder = ModelBuilder("ab")
    builder.add_state("p", [0.5, 0.5])
    builder.add_state("q", "p", duration=Duration.at_least(2, 0.5), censored=False)
    builder.add_transition(builder.START, "p", 1)
    builder.add_transition("p", "p", 0.5, tie="key")
    builder.add_transition("p", "q", 0.5, frozen=True)
    builder.add_transition("q", "p", 1)
    builder.freeze_transitions(builder.START)
    builder.freeze_durations("q")
    copied = clone(builder)
    actual = copied.build()
    copied.add_state("r", [1, 0])
    copied.freeze_emissions("p")
    expected = builder.build()
    for name in "states", "tying", "transitions", "emissions", "start", "final":
        np.testing.assert_equal(getattr(actual, name), getattr(expected, name))
