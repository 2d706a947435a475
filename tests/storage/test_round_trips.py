"""Round trips of every family through files and pickles, and detection of corrupt compressed files."""

import itertools
import pickle
from pathlib import Path

import numpy as np
import pytest

import kbest
from kbest import HMM, Alphabet, storage
from kbest.emissions import Bernoulli, Gaussian, GaussianMixture, Markov, Poisson


def generate_families(rng):
    """Yield every option of every family. Sizes of 1, and equal sizes, make shapes ambiguous."""
    for m, feature_shape in itertools.product((1, 2, 3), ((), (1,), (2,), (3,))):
        d = max(feature_shape, default=1)
        yield Poisson(rng.random((m, *feature_shape)))
        yield Bernoulli(rng.random((m, *feature_shape)))
        for shape in (m,), (m, 1), (m, 2):
            means, roots = rng.normal(size=(*shape, *feature_shape)), rng.normal(size=(*shape, d, d))
            covariances = roots @ roots.mT + np.eye(d)
            for options in (
                {"variances": 2},
                {"variances": 1 + rng.random(shape)},
                {"variances": 1 + rng.random((*shape, d))},
                {"covariances": covariances},
                {"covariances": covariances[..., 0, :, :]},
            ):
                if len(shape) == 1:
                    yield Gaussian(means, **options)
                else:
                    yield GaussianMixture(rng.dirichlet(np.ones(shape[1]), m), means, **options)
    for m, s, order in itertools.product((1, 2), (1, 2, 3), range(4)):
        probabilities = rng.dirichlet(np.ones(s), (m, *[s] * order))
        for alphabet in None, Alphabet("abc"[:s], {"n": "abc"[:s]}):
            yield Markov(probabilities, order, alphabet=alphabet)
            yield Markov(probabilities.reshape(m, -1, s), order, alphabet=alphabet)


def test_every_family_option_round_trips_through_file_and_pickle(tmp_path):
    families = list(generate_families(np.random.default_rng(0)))
    assert len(families) == 300
    for family in families:
        hmm = HMM(np.eye(len(family)), family)
        (tmp_path / "model.json").write_text(storage.dumps(hmm))
        assert kbest.load(tmp_path / "model.json").emissions == family
        assert pickle.loads(pickle.dumps(family)) == family


def test_released_order_0_markov_file_loads():
    hmm = kbest.load(Path(__file__).parents[1] / "data" / "markov-order-0-version-2.json")
    assert hmm.emissions == Markov([[0.2, 0.3, 0.5], [0.6, 0.2, 0.2]], order=0)
    assert hmm.log_likelihood([0]) == pytest.approx(np.log(0.4))
    assert storage.to_document(hmm)["version"] == 2


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst"])
def test_every_bit_flip_raises_or_loads_the_same_model(suffix, tmp_path):
    hmm, path = HMM([[0.9, 0.1], [0.2, 0.8]], Gaussian([0.125, 3.75], variances=2)), tmp_path / f"model.json.{suffix}"
    hmm.save(path)
    data, expected, error_count = path.read_bytes(), storage.to_document(hmm), 0
    for bit in range(8 * len(data)):
        corrupt = bytearray(data)
        corrupt[bit // 8] ^= 1 << bit % 8
        with path.open("r+b") as file:
            file.write(corrupt)
        try:
            loaded = kbest.load(path)
        except ValueError:
            error_count += 1
        else:
            assert storage.to_document(loaded) == expected, f"bit {bit}"
    assert error_count > 6 * len(data)
