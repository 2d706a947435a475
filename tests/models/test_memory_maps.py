"""A result retains a read-only memory map without a copy, and detects that its file was rewritten."""

import itertools
import pickle

import numpy as np
import pytest

import kbest

CHAIN = kbest.Chain(np.zeros((4, 4)), labels="aabb")
GAUSSIAN_HMM = kbest.HMM(np.full((4, 4), 0.25), kbest.emissions.Gaussian(np.eye(4), variances=np.ones((4, 4))))
READERS = {
    "log_probabilities": lambda paths: paths.log_probabilities,
    "labelling_probabilities": lambda paths: paths.labelling_probabilities,
    "segment_probabilities": lambda paths: paths.segment_probabilities([[0, 0, 1]]),
    "summarize_segments": lambda paths: paths.summarize_segments([[0, 0, 1]]),
    "pickle": pickle.dumps,
}


def open_maps(path, x):
    np.save(path, x)
    return np.load(path, mmap_mode="r"), np.load(path, mmap_mode="r+")


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("method", ["decode", "sample_paths", "decode_per_segment"])
def test_a_change_off_the_best_path_raises(method, reader, tmp_path):
    x, writable = open_maps(tmp_path / "x.npy", np.random.default_rng(0).normal([9, 0, 0, 0], size=(40_000, 4)))
    paths = getattr(CHAIN, method)(x, 2, constraints={5: "a"})
    writable[1234, 3] += 0.5
    with pytest.raises(ValueError, match="input changed after decoding"):
        READERS[reader](paths[0] if method == "decode_per_segment" else paths)


@pytest.mark.parametrize("model", [CHAIN, GAUSSIAN_HMM])
@pytest.mark.parametrize(
    ("order", "dtype", "index"),
    [("C", "f8", np.s_[:, :4]), ("F", "f4", np.s_[:, 4:]), ("C", "f4", np.s_[::-1, ::2]), ("F", "f8", np.s_[1::2, :4])],
)
def test_probabilities_are_correct_or_raise_in_every_layout(model, order, dtype, index, tmp_path):
    original = np.random.default_rng(0).normal(size=(200_003, 8)).astype(dtype, order=order)
    x, writable = (array[index] for array in open_maps(tmp_path / "x.npy", original))
    expected = model.decode(original[index]).log_probabilities
    assert model.decode(x).log_probabilities == expected
    paths = model.decode(x)
    writable[-1, -2:] = writable[-1, :-3:-1].copy()
    try:
        assert paths.log_probabilities == expected  # the input was copied
    except ValueError as error:
        assert "input changed after decoding" in str(error)


def test_an_iterator_raises_before_it_decodes_again(tmp_path):
    x, writable = open_maps(tmp_path / "x.npy", np.random.default_rng(0).normal(size=(40_000, 4)))
    iterator = CHAIN.iter_paths(x)
    writable[0] += 1
    with pytest.raises(ValueError, match="input changed after decoding"):
        list(itertools.islice(iterator, 100))
