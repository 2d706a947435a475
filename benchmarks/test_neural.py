"""Scores from a network: the CRF layer, lattices and a pitch tracker's band."""

from functools import partial
from itertools import pairwise

import numpy as np
import pytest
from inputs import sample_recording
from numpy.testing import assert_allclose

import kbest

SECTION = "Neural pipelines"
PITCHES, MAX_PITCH_STEP = 601, 50  # pYIN's defaults in librosa, from C2 to C7


def create_crf_layers(shape):
    """Return kbest's layer, pytorch-crf's with the same parameters, and (emissions, tags, mask) for a batch."""
    import torch
    import torchcrf

    from kbest.torch import CRF

    torch.manual_seed(0)
    count, n, m = shape
    kbest_layer, baseline_layer = CRF(m, batch_first=True), torchcrf.CRF(m, batch_first=True)
    baseline_layer.load_state_dict(kbest_layer.state_dict())
    mask = torch.ones(count, n, dtype=torch.bool)
    return kbest_layer, baseline_layer, (torch.randn(shape, requires_grad=True), torch.randint(m, (count, n)), mask)


@pytest.mark.parametrize(
    ("shape", "target"), [((32, 50, 17), 10), pytest.param((32, 200, 49), 25, marks=pytest.mark.headline)], ids=str
)
def test_crf_training_step_speed(bench, shape, target):
    kbest_layer, baseline_layer, (emissions, tags, mask) = create_crf_layers(shape)

    def run_training_step(crf):
        emissions.grad = None
        crf.zero_grad()
        loss = -crf(emissions, tags, mask)
        loss.backward()
        crf.transitions.data[0, 0] += 1e-3  # As in training, no step has the parameters of the last.
        return loss.item(), emissions.grad, crf.transitions.grad

    for actual, expected_value in zip(run_training_step(kbest_layer), run_training_step(baseline_layer), strict=True):
        assert_allclose(actual, expected_value, rtol=1e-3, atol=2e-3)  # pytorch-crf sums in float32.
    times = (
        bench.time_call(partial(run_training_step, kbest_layer), record=True)[0],
        bench.time_call(partial(run_training_step, baseline_layer))[0],
    )
    bench.add_comparison("CRF loss and gradient, {} x {} x {}".format(*shape), *times, "pytorch-crf", target)


@pytest.mark.parametrize("shape", [(32, 50, 17), (32, 200, 49)], ids=str)
def test_crf_top_10_speed(bench, shape):
    import torch

    kbest_layer, baseline_layer, (emissions, _, mask) = create_crf_layers(shape)
    with torch.no_grad():
        kbest_seconds, actual = bench.time_call(partial(kbest_layer.topk, emissions, 10, mask), record=True)
        baseline_seconds, best = bench.time_call(partial(baseline_layer.decode, emissions, mask))
        assert_allclose(
            actual.log_probabilities[0], baseline_layer(emissions, torch.tensor(best), mask, "none"), rtol=1e-4
        )
        assert_allclose(actual.log_probabilities[9], baseline_layer(emissions, actual.tags[9], mask, "none"), rtol=1e-4)
    bench.add_comparison(
        "CRF 10 best against one, {} x {} x {}".format(*shape), kbest_seconds, baseline_seconds, "pytorch-crf", 10
    )


def decode_lattice_with_numpy(scores, transitions):
    column, pointers = scores[0], []
    for step_scores, step in zip(scores[1:], transitions, strict=True):
        totals = column[:, None] + step
        pointers.append(totals.argmax(axis=0))
        column = totals.max(axis=0) + step_scores
    path = [column.argmax()]
    for pointer in reversed(pointers):
        path.append(pointer[path[-1]])
    return path[::-1]


def test_lattice_speed(bench, inputs):
    rng = np.random.default_rng(0)
    n = inputs.scale_size(5000, 50)
    sizes = np.where(rng.random(n) < 0.02, 60, rng.integers(2, 9, n))
    scores = [rng.normal(size=size) for size in sizes]
    transitions = [rng.normal(size=shape) for shape in pairwise(sizes)]
    kbest_seconds, states = bench.time_call(lambda: kbest.Lattice(scores, transitions).decode(100).states, record=True)
    baseline_seconds, path = bench.time_call(partial(decode_lattice_with_numpy, scores, transitions))
    assert len(states) == 100 and states[0].tolist() == path
    bench.add_comparison(
        f"Lattice of {n:,} steps, 100 best against one", kbest_seconds, baseline_seconds, "NumPy loop", 3
    )


def decode_banded_viterbi(x, band):
    """`band[source, voicing, d]` leads to the pitch d - MAX_PITCH_STEP above the source's."""
    n, m = x.shape
    table, best = x.copy(), np.empty((2, PITCHES + 2 * MAX_PITCH_STEP))
    for t in range(1, n):
        best[:] = -np.inf
        for source in range(m):
            for voicing in range(2):
                score, weights, out = table[t - 1, source], band[source, voicing], best[voicing, source % PITCHES :]
                for d in range(len(weights)):
                    out[d] = max(out[d], score + weights[d])
        table[t] += best[:, MAX_PITCH_STEP:-MAX_PITCH_STEP].ravel()
    path = np.full(n, table[-1].argmax())
    for t in range(n - 1, 0, -1):
        voicing, pitch = divmod(path[t], PITCHES)
        top = -np.inf
        for source in range(m):
            d = pitch - source % PITCHES + MAX_PITCH_STEP
            if 0 <= d <= 2 * MAX_PITCH_STEP and table[t - 1, source] + band[source, voicing, d] > top:
                top, path[t - 1] = table[t - 1, source] + band[source, voicing, d], source
    return path


def test_banded_pitch_model_speed(bench, inputs):
    import numba

    gaps = abs(np.arange(PITCHES)[:, None] - np.arange(PITCHES))
    local = np.maximum(1 - gaps / (MAX_PITCH_STEP + 1), 0)
    with np.errstate(divide="ignore"):
        transitions = np.log(np.kron([[0.99, 0.01], [0.01, 0.99]], local / local.sum(axis=1, keepdims=True)))
    padded = np.pad(
        transitions.reshape(-1, 2, PITCHES), [(0, 0), (0, 0), (MAX_PITCH_STEP, MAX_PITCH_STEP)], constant_values=-np.inf
    )
    band = np.array([rows[:, source % PITCHES :][:, : 2 * MAX_PITCH_STEP + 1] for source, rows in enumerate(padded)])
    x = np.random.default_rng(0).normal(size=(inputs.scale_size(862, 10), 2 * PITCHES))
    chain, loop = kbest.Chain(transitions), numba.njit(decode_banded_viterbi, fastmath={"nnan", "nsz"})
    loop(x[:2], band)
    kbest_seconds, states = bench.time_call(lambda: chain.decode(x)[0].states, record=True)
    baseline_seconds, path = bench.time_call(partial(loop, x, band))
    assert states.tolist() == path.tolist()
    bench.add_comparison(f"pYIN's 1,202 states, {len(x)} frames", kbest_seconds, baseline_seconds, "numba band loop", 2)


@pytest.mark.parametrize("method", ["decode", "log_likelihood"])
def test_column_major_overhead(bench, inputs, method):
    """The scores of a CTC graph's states, gathered by the user."""
    log_probs, sentences = sample_recording(inputs.scale_size(12, 2))
    ctc = kbest.ctc.chain(np.concatenate(sentences))
    chain = kbest.Chain.from_edges(*ctc.edges, ctc.edge_scores, n_states=ctc.n_states, start=ctc.start, end=ctc.end)
    by_column = log_probs[:, ctc.columns]
    assert by_column.flags.f_contiguous
    run = chain.log_likelihood if method == "log_likelihood" else lambda x: chain.decode(x).scores[0]
    (slow, actual), (fast, expected_value) = (
        bench.time_call(partial(run, x)) for x in (by_column, by_column.copy("C"))
    )
    assert actual == expected_value
    bench.add_limit_check(
        "{}, column-major over row-major, {:,} x {:,}".format(method, *by_column.shape), slow / fast, 1.5, "x"
    )
