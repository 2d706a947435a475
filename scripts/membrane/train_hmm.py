"""Trains the plain HMM: labelled Baum-Welch, then conditional maximum likelihood."""

import numpy as np
from training_examples import HMM_SAMPLE_COUNTS, Example, sample_epoch

import kbest

BAUM_WELCH_STEPS = 6
CONDITIONAL_EPOCHS = 4
ANCHOR = 600.0  # pseudocounts that regularize conditional training towards the Baum-Welch model

# An HMM has no global context, so it needs more negative examples than the network to keep false helices rare.
EXTRA_PROTEINS = {"globular": 1800, "secreted": 1100}


def train_hmm(model: kbest.HMM, examples: list[Example], seed: int) -> kbest.HMM:
    rng = np.random.default_rng(seed)
    sampled = [example for _ in range(2) for example, _ in sample_epoch(examples, HMM_SAMPLE_COUNTS, rng)]
    model = model.fit(
        [example.protein.sequence for example in sampled],
        labellings=[example.mask for example in sampled],
        max_iterations=BAUM_WELCH_STEPS,
        tolerance=0,
        pseudocount=1.0,
        threads=1,
    ).model
    for category, count in EXTRA_PROTEINS.items():
        sampled += [example for example in examples if example.protein.category == category][:count]
    return model.fit(
        [example.protein.sequence for example in sampled],
        labellings=[example.sample_mask(rng) for example in sampled],
        method="conditional",
        max_iterations=CONDITIONAL_EPOCHS,
        tolerance=0,
        batch_size=32,
        learning_rate=0.03,
        anchor=ANCHOR,
        seed=seed,
        threads=1,
    ).model
