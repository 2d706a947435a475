"""Forced alignment by words, against enumeration of the frames' symbols."""

import itertools

import numpy as np
import pytest

import kbest

TOKENS, WORDS = [1, 2, 3, 1], [0, 0, -1, 1]


def test_word_segment_probabilities_match_enumeration():
    x = np.random.default_rng(0).normal(size=(7, 4))
    x[range(7), [1, 0, 2, 3, 0, 1, 0]] += 4
    total, masses = 0, {}
    for symbols in itertools.product(range(4), repeat=len(x)):
        runs = [[t for t, _ in run] for key, run in itertools.groupby(enumerate(symbols), lambda pair: pair[1]) if key]
        if [symbols[run[0]] for run in runs] == TOKENS:
            total += (weight := np.exp(x[range(len(x)), symbols].sum()))
            for word in (0, runs[0][0], runs[1][-1] + 1), (1, runs[3][0], runs[3][-1] + 1):
                masses[word] = masses.get(word, 0) + weight
    path = kbest.ctc.chain(TOKENS, words=WORDS).decode(x)[0]
    assert path.segments == [(0, 0, 3), (-1, 3, 5), (1, 5, 6), (-1, 6, 7)]
    assert path.segment_probabilities[::2] == pytest.approx([masses[word] / total for word in path.segments[::2]])


def test_words_requires_one_integer_per_token():
    with pytest.raises(ValueError, match=r"words must have shape \(4,\)"):
        kbest.ctc.chain(TOKENS, words=[0, 1])
    with pytest.raises(ValueError, match="index of each token's word"):
        kbest.ctc.chain(TOKENS, words=["an", "an", "", "a"])
