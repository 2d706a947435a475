"""Two small models of DNA shared by several test modules."""

import numpy as np

import kbest

EMISSIONS = [[0.3, 0.2, 0.2, 0.3], [0.2, 0.3, 0.3, 0.2]]
TWO_STATE_HMM = kbest.HMM([[0.99, 0.01], [0.01, 0.99]], EMISSIONS, alphabet=kbest.DNA, labels="ab")
SILENT_STATE_HMM = kbest.HMM(
    [[0, 0, 1], [0, 0, 1], [0.5, 0.5, 0]],
    [*EMISSIONS, [0] * 4],
    [0, 0, 1],
    alphabet=kbest.DNA,
    labels="abc",
    silent=[2],
)


def sample_dna(n):
    return kbest.DNA.decode(np.random.default_rng(0).integers(0, 4, n, np.uint8))
