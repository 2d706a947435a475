import math
import pickle

import pytest

from kbest import Duration, ModelBuilder, Tying


def create_two_state_builder():
    builder = ModelBuilder("ab")
    builder.add_state("x", [0.5, 0.5])
    builder.add_state("y", {"b": 1}, label="Y")
    builder.add_transition("x", "x", 0.75)
    builder.add_transition("x", "y", 0.25)
    builder.add_transition("y", "x", 1)
    return builder


def test_build_creates_the_specified_arrays():
    hmm = create_two_state_builder().build()
    assert hmm.states == ("x", "y")
    assert hmm.labels == ("x", "Y")
    assert hmm.transitions.tolist() == [[0.75, 0.25], [1, 0]]
    assert hmm.emissions.tolist() == [[0.5, 0.5], [0, 1]]
    assert hmm.start.tolist() == [0.5, 0.5]
    assert hmm.end is None and hmm.final is None and hmm.tying is None


def test_trace_includes_leading_and_trailing_silent_states():
    builder = ModelBuilder("ab")
    builder.add_transition(builder.START, "before", 1)
    builder.add_transition("before", "x", 1)
    builder.add_transition("x", "before", 0.4)
    builder.add_transition("x", "after", 0.6)
    builder.add_transition("after", builder.END, 1)
    builder.add_state("after")
    builder.add_state("x", [0.2, 0.8])
    builder.add_state("before")
    (path,) = builder.build().decode("ab", 5)
    assert path.trace.tolist() == [2, 1, 2, 1, 0]
    assert path.score == pytest.approx(math.log(0.2 * 0.4 * 0.8 * 0.6))


def test_silent_state_is_not_final_by_default():
    builder = ModelBuilder("a")
    builder.add_state("x", [1])
    builder.add_state("hub")
    builder.add_transition("x", "hub", 1)
    builder.add_transition("hub", "x", 1)
    assert builder.build().log_likelihood("aaa") == pytest.approx(0)


def test_silent_cycle_error_names_the_states():
    builder = create_two_state_builder()
    builder.add_state("ping")
    builder.add_state("pong")
    builder.add_transition("ping", "pong", 1)
    builder.add_transition("pong", "ping", 1)
    with pytest.raises(ValueError, match=r"ping.*pong|pong.*ping"):
        builder.build()


def test_normalise_converts_counts_to_probabilities():
    builder = ModelBuilder(["yes", "no"])
    builder.add_state("x", [3, 1])
    builder.add_transition("x", "x", 9)
    builder.add_transition("x", builder.END, 1)
    hmm = builder.build(normalise=True)
    assert hmm.log_likelihood(["yes", "no"]) == pytest.approx(math.log(0.75 * 0.9 * 0.25 * 0.1))
    with pytest.raises(ValueError, match="emissions of 'x' sum to 4"):
        builder.build()


def test_ties_and_freezes_are_recorded():
    builder = create_two_state_builder()
    builder.add_state("z", "x", duration=Duration.at_least(2, 0.5))
    builder.add_transition("z", "y", 0.75)
    builder.add_transition("z", "x", 0.25)
    builder.tie_transitions("x", "z")
    builder.freeze_emissions("y")
    builder.freeze_transitions("y")
    builder.freeze_durations("z")
    tying = builder.build().tying
    assert tying == Tying([[0, 2, 3]], [[(0, 0), (4, 1)], [(0, 1), (4, 0)]], [1], [(1, 0), (3, 3)])
    assert pickle.loads(pickle.dumps(tying)) == tying


def test_overlapping_ties_merge():
    assert Tying([[4, 1], [2, 3], [7], [3, 4], [5, 6]]).emissions == ((1, 2, 3, 4), (5, 6))


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda b: b.add_state("x", [1, 0]), "already has a state 'x'"),
        (lambda b: b.add_state("z", [1, 0, 0]), r"'z' must have shape \(2,\)"),
        (lambda b: b.add_state("z", [1.5, -0.5]), "'z' emits 'b' with probability -0.5"),
        (lambda b: b.add_state("z", {"c": 1}), "'c', which is not a symbol"),
        (lambda b: b.add_state("z", "w"), "'w', which is not an earlier"),
        (lambda b: b.add_state("z", label="Z"), "silent"),
        (lambda b: b.add_state("z", [1, 0], censored=False), "censored=False requires a duration"),
        (lambda b: b.add_state("z", [1, 0], final=False), "'z' has no outgoing transition"),
        (lambda b: b.add_transition("x", "y", 0.25), "already added"),
        (lambda b: b.add_transition("x", "w", 0), "undefined state 'w'"),
        (lambda b: b.add_transition("y", "y", 0.5), "out of 'y' sum to 1.5"),
        (lambda b: b.add_transition("y", "y", math.nan), "at least 0, not nan"),
        (lambda b: b.add_transition(b.END, "x", 1), "END cannot be a source"),
        (lambda b: b.add_transition(b.START, b.END, 1), "must emit at least one"),
        (lambda b: b.tie_emissions("x", "y"), "'x' and 'y' are tied but differ"),
        (lambda b: b.tie_transitions("x", "y"), "transition counts differ"),
        (lambda b: b.freeze_emissions("w"), "emissions of 'w'"),
        (lambda b: b.freeze_durations("x"), "duration of 'x'"),
        (lambda b: Duration.explicit([0.5, 0.4]), "sum to 0.9"),
        (lambda b: Duration.explicit({0: 1}), "length must be from 1"),
        (lambda b: Duration.at_least(10**9, 0.5), "length must be from 1"),
        (lambda b: Duration.chain(2, 1), "below 1"),
    ],
)
def test_invalid_definition_error_names_the_cause(invalid_call, message):
    builder = create_two_state_builder()
    with pytest.raises(ValueError, match=message):
        invalid_call(builder)
        builder.build()


def test_inconsistent_transition_ties_are_rejected():
    builder = ModelBuilder("a")
    for name in "xyz":
        builder.add_state(name, [1])
    for source, target, tie in ["xx1", "xy2", "yy1", "yz3", "zz2", "zx4"]:
        builder.add_transition(source, target, 0.5, tie=tie)
    with pytest.raises(ValueError, match="'x' and 'y' share a tied transition"):
        builder.build()
