"""Synthetic output of a CTC network."""

import numpy as np


def compute_log_softmax(logits):
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def synthesize_frames(rng, tokens, n_symbols, margin):
    """Return frames of log probabilities in which blank frames precede each token."""
    frame_symbols = [symbol for token in tokens for symbol in [0] * rng.integers(1, 4) + [token] * rng.integers(1, 3)]
    return compute_log_softmax(
        rng.normal(size=(len(frame_symbols), n_symbols)) + margin * np.eye(n_symbols)[frame_symbols]
    )
