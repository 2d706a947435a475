"""Converts a profile to HMMER's representation."""

import math

import numpy as np
lazy from pyhmmer import plan7

from kbest._support.arrays import Floats
from kbest.definitions.alphabet import DNA, PROTEIN
from kbest.io.hmmer import HmmerModel, digitize_sequences, to_pyhmmer
from kbest.profile.architecture import DELETE, INSERT, MATCH
from kbest.profile.calibration import DECOY_LENGTH, fit_gumbel_location, generate_decoys
from kbest.profile.priors import get_default_background
from kbest.profile.scoring import Scorer

# HMMER's seven transitions, in its order.
HMMER_SOURCES = [MATCH, MATCH, MATCH, INSERT, INSERT, DELETE, DELETE]
HMMER_TARGETS = [MATCH, INSERT, DELETE, MATCH, INSERT, MATCH, DELETE]

_BACKGROUND_TOLERANCE = 1e-4
_MAX_LENGTH_TAIL = 1e-7  # the probability that a domain is longer than MAXL: hmmbuild's --w_beta
_FILTER_DECOY_COUNT = 100  # enough to fit a Gumbel distribution with a known slope


def to_hmmer_model(scorer: Scorer) -> HmmerModel:
    """Convert `scorer.profile`, and compute the fields that HMMER requires and that its metadata lacks."""
    profile = scorer.profile
    if profile.alphabet not in (PROTEIN, DNA):
        raise ValueError(f"HMMER requires the alphabet kbest.PROTEIN or kbest.DNA, not {profile.alphabet!r}")
    if not np.allclose(profile.background, get_default_background(profile.alphabet), 0, _BACKGROUND_TOLERANCE):
        raise ValueError("HMMER requires the default background: build the profile without background=")
    transitions, metadata = profile.transitions[:, HMMER_SOURCES, HMMER_TARGETS], dict(profile.metadata)
    model = HmmerModel(profile.name, profile.alphabet, profile.match, transitions, profile.background, metadata)
    if "statistics" not in metadata:
        metadata["statistics"] = _fit_statistics(scorer, model)
    if "max_length" not in metadata and profile.alphabet == DNA:
        metadata["max_length"] = _estimate_max_length(profile.transitions)
    if profile.columns is not None:
        metadata["alignment_map"] = [0, *(profile.columns + 1).tolist()]
    return model


def _fit_statistics(scorer: Scorer, model: HmmerModel) -> list[tuple[float, float]]:
    """Return the location and slope of the MSV, Viterbi and Forward null scores. The last two equal HMMER's scores."""
    hmm, decoys = to_pyhmmer(model), generate_decoys(scorer.profile)[:_FILTER_DECOY_COUNT]
    background = plan7.Background(hmm.alphabet)
    background.L = DECOY_LENGTH
    msv_filter = hmm.to_profile(background, L=DECOY_LENGTH).to_optimized().msv_filter
    msv_bits = [(msv_filter(x) - background.null1(x)) / math.log(2) for x in digitize_sequences(decoys, model.alphabet)]
    viterbi_bits = scorer.compute_viterbi_bits(decoys)
    _, _, forward_location, slope = scorer.get_calibration("+")
    locations = fit_gumbel_location(msv_bits, slope), fit_gumbel_location(viterbi_bits, slope), forward_location
    return [(location, slope) for location in locations]


def _estimate_max_length(transitions: Floats) -> int:
    """Return MAXL, which `nhmmer` requires: a Chernoff bound on the number of residues that the profile emits."""
    insert_loops = np.minimum(transitions[:, INSERT, INSERT], 0.999)
    exponents = -math.log(max(insert_loops.max(), 0.01)) * np.linspace(0.01, 0.99, 50)
    growth = np.exp(exponents)
    # The moment-generating function of the paths into a node's match and delete states, divided by exp(log_scale).
    match, delete, log_scale = np.ones_like(growth), np.zeros_like(growth), np.zeros_like(growth)
    for node, loop in zip(transitions[1:].tolist(), insert_loops[1:].tolist(), strict=True):
        match = match * growth
        insert = match * node[MATCH][INSERT] * growth * (1 - loop) / (1 - loop * growth)
        match, delete = (
            match * node[MATCH][MATCH] + insert + delete * node[DELETE][MATCH],
            match * node[MATCH][DELETE] + delete * node[DELETE][DELETE],
        )
        total = match + delete
        match, delete, log_scale = match / total, delete / total, log_scale + np.log(total)
    return math.ceil(np.min((log_scale - math.log(_MAX_LENGTH_TAIL)) / exponents))
