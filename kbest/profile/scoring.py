"""Scores a sequence in bits, over any number of domains and both strands, with a correction for composition.

The local model and its null model are those of HMMER 3 (Eddy 2008, PLoS Comput Biol 4:e1000069). Their expected flank
length follows the sequence length, so the null distribution of scores is nearly independent of the length.
"""

import math
from collections.abc import Collection, Sized
from functools import cached_property, lru_cache
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kbest import significance
from kbest._support.arrays import Floats
from kbest.definitions.alphabet import DNA
from kbest.models.hmm import HMM
from kbest.profile._null_models import NullModels
from kbest.profile.architecture import FLANK_LOOP, LocalCore
from kbest.profile.calibration import Calibration, fit_calibration, generate_decoys
from kbest.profile.parameters import ProfileParameters
from kbest.profile.residues import build_code_table
from kbest.profile.strands import orient_sequence

MIN_HIT_BITS = 2.0  # Lower scores are common by chance: they are not corrected, and report no domains.
BIAS_PRIOR = -8.0  # log2 prior odds of the biased null model, as in HMMER
DNA_BIAS_PRIOR = -2.0  # Unlike proteomes, most genomes differ strongly from the background.
# The best path's estimate of the bias suffices if it is below this fraction of the score above STRONG_HIT_BITS.
MAX_BIAS_FRACTION = 0.2
STRONG_HIT_BITS = 20.0
SCORED_FLANK = 1000  # residues on each side of a domain's best path that count for its score and bias
ALIGNED_FLANK = 30  # residues on each side, beyond the profile's length, that its other alignments may use

_MULTIHIT_PROBABILITY = 0.5
_MODELS_PER_OCTAVE = 2  # Sequences of similar lengths share a model.
# A sum's rounding error depends on whether it ran in SIMD lanes. Rounding gives equal sequences equal scores.
_SCORE_DECIMALS = 8
_LN2 = math.log(2)

type _Integers = NDArray[np.intp]


class DomainRegion(NamedTuple):
    """A domain with the flanks that its alignments may use. Positions index the residues of the strand "+"."""

    start: int
    stop: int
    strand: str
    bits: float


class Scores(NamedTuple):
    """The `bits` of each sequence of a batch, and by index, the sorted `regions` that score at least MIN_HIT_BITS."""

    bits: Floats
    regions: dict[int, list[DomainRegion]]


class Scorer:
    """Scores ungapped sequences against one profile. It is thread-safe.

    The sequences of a batch share one HMM, so their lengths must have the same `classify_lengths`.
    """

    def __init__(self, profile: ProfileParameters) -> None:
        self.profile = profile
        self._core = LocalCore(profile.match, profile.transitions, profile.background, profile.alphabet)
        symbol_table = build_code_table(profile.alphabet)
        self._null_models = NullModels(profile.match, profile.background, profile.alphabet, symbol_table)
        self._inner_state_count = 2 * len(profile) - 1  # the local match and insert states, which the flanks follow
        self._bias_prior = DNA_BIAS_PRIOR if profile.alphabet == DNA else BIAS_PRIOR
        self._hmms: dict[float, HMM] = {}
        self._calibrations: dict[str, Calibration] = {}

    def score_batch(self, sequences: list[bytes], mode: str, strands: str, domains: bool = False) -> Scores:
        """Score `sequences`. The result has regions only if `domains`."""
        if mode == "global":
            scores = [self._score_global(_orient_batch(sequences, strand)) for strand in strands]
            return Scores(np.logaddexp2.reduce(scores) - math.log2(len(strands)), {})
        by_strand = [self._score_strand(sequences, strand, domains) for strand in strands]
        return by_strand[0] if len(strands) == 1 else _merge_strand_scores(sequences, *by_strand)

    def compute_uncorrected_bits(self, sequences: list[bytes], strands: str = "+") -> Floats:
        """Return the local scores before the correction for composition."""
        if len(strands) > 1:
            plus, minus = (self.compute_uncorrected_bits(sequences, strand) for strand in strands)
            return _combine_strand_bits(sequences, plus, minus)
        batch, lengths = _orient_batch(sequences, strands), get_lengths(sequences)
        return self._convert_to_bits(self._get_hmm(lengths[0]).log_likelihood_batch(batch, threads=1), batch, lengths)

    def compute_viterbi_bits(self, sequences: list[bytes]) -> Floats:
        """Return the best paths' scores as in HMMER's Viterbi filter, where every residue has a flank's loop cost."""
        lengths = get_lengths(sequences)
        paths = self._get_hmm(lengths[0]).best_paths(sequences, threads=1)
        domain_lengths = np.add.reduceat(paths.states < self._inner_state_count, paths.offsets[:-1])
        loop_costs = domain_lengths * math.log1p(-_quantize_exit_probability(lengths[0]))
        return self._convert_to_bits(paths.scores + loop_costs, sequences, lengths)

    def get_calibration(self, strands: str) -> Calibration:
        """Return the null distribution of local scores on `strands`, which is fitted on first use."""
        if strands not in self._calibrations:
            decoy_bits = self.compute_uncorrected_bits(generate_decoys(self.profile), strands)
            self._calibrations[strands] = fit_calibration(self.profile, decoy_bits)
        return self._calibrations[strands]

    def _get_hmm(self, length: int) -> HMM:
        exit_probability = _quantize_exit_probability(length)
        if exit_probability not in self._hmms:
            self._hmms[exit_probability] = self._core.replace_flanks(
                self._template_hmm, exit_probability, _MULTIHIT_PROBABILITY
            )
        return self._hmms[exit_probability]

    @cached_property
    def _template_hmm(self) -> HMM:
        return self._core.build_hmm(1 - FLANK_LOOP, _MULTIHIT_PROBABILITY)

    def _convert_to_bits(self, log_likelihoods: Floats, subsequences: list[bytes], lengths: _Integers) -> Floats:
        """Return the scores of sequences of these `lengths`, whose domains all lie in these `subsequences`."""
        log_odds = log_likelihoods - self._null_models.compute_background_scores(subsequences)
        exit_probability = _quantize_exit_probability(lengths[0])
        no_domain = get_lengths(subsequences) * math.log1p(-exit_probability) + math.log(exit_probability)
        exact_entry = np.log(_compute_exit_probability(lengths) / exit_probability)
        return (log_odds.round(_SCORE_DECIMALS) - no_domain + exact_entry) / _LN2 + _compute_no_domain_bits(lengths)

    def _score_strand(self, sequences: list[bytes], strand: str, domains: bool) -> Scores:
        batch = _orient_batch(sequences, strand)
        bits = self.compute_uncorrected_bits(batch)
        if not (indices := np.flatnonzero(bits >= MIN_HIT_BITS).tolist()):
            return Scores(bits, {})
        bits[indices], regions = self._score_hits([batch[index] for index in indices], bits[indices], strand, domains)
        return Scores(bits, {indices[index]: found for index, found in regions.items()})

    def _score_hits(self, hits: list[bytes], raw_bits: Floats, strand: str, domains: bool) -> Scores:
        """Correct the `raw_bits` of `hits`, which are oriented as `strand`."""
        hmm = self._get_hmm(len(hits[0]))
        states = hmm.best_paths(hits, threads=1).states
        # These arrays have an item for each domain of the best paths.
        indices, starts, stops, biases = self._null_models.find_domains(states, hits, self._inner_state_count)
        lengths = get_lengths(hits)[indices]
        # The best path estimates the bias. Use expected counts only if the bias could change the significance.
        is_bias_small = np.bincount(indices, biases.clip(0)) < MAX_BIAS_FRACTION * (raw_bits - STRONG_HIT_BITS)
        needs_counts = ~is_bias_small[indices]

        scores = raw_bits[indices]
        lows, highs = _extend_intervals(indices, starts, stops, lengths, SCORED_FLANK)
        needs_sum = domains & ~needs_counts & (highs - lows < lengths)
        for selected in needs_counts, needs_sum:
            if intervals := list(compress(zip(indices.tolist(), lows.tolist(), highs.tolist(), strict=True), selected)):
                subsequences = [hits[index][low:high] for index, low, high in intervals]
                if selected is needs_counts:
                    log_likelihoods, biases[selected] = self._compute_expected_biases(hmm, subsequences)
                else:
                    log_likelihoods = hmm.log_likelihood_batch(subsequences, threads=1)
                scores[selected] = self._convert_to_bits(log_likelihoods, subsequences, lengths[selected])
        scores, bits = self._correct_bias(scores, biases), self._correct_bias(raw_bits, np.bincount(indices, biases))
        # A biased region elsewhere must not cancel a true domain.
        np.maximum.at(bits, indices[needs_counts], scores[needs_counts])

        regions: dict[int, list[DomainRegion]] = {}
        if domains:
            lows, highs = _extend_intervals(indices, starts, stops, lengths, ALIGNED_FLANK + len(self.profile))
            if strand == "-":
                lows, highs = lengths - highs, lengths - lows
            for index, low, high, score in sorted(
                zip(*(x.tolist() for x in (indices, lows, highs, scores)), strict=True)
            ):
                if score >= MIN_HIT_BITS:
                    regions.setdefault(index, []).append(DomainRegion(low, high, strand, score))
        return Scores(bits, regions)

    def _score_global(self, sequences: list[bytes]) -> Floats:
        hmm, background = self.profile.hmm("global"), self.profile.background_hmm("global")
        bits = np.array([significance.log_odds(hmm, residues, background) for residues in sequences])
        if (is_hit := bits >= MIN_HIT_BITS).any():
            _, biases = self._compute_expected_biases(hmm, list(compress(sequences, is_hit)))
            bits[is_hit] = self._correct_bias(bits[is_hit], biases)
        return bits

    def _compute_expected_biases(self, hmm: HMM, subsequences: list[bytes]) -> Floats:
        """Return two rows: the log-likelihoods of `subsequences`, and the biases of their domains."""
        state_count = self._inner_state_count if "flank" in hmm.label_names else hmm.n_states
        trellises = [hmm.trellis_builder.build(residues) for residues in subsequences]
        return self._null_models.compute_expected_biases(trellises, state_count)

    def _correct_bias(self, bits: Floats, biases: Floats) -> Floats:
        """Return `bits` against a mixture of the background and the biased null model."""
        return bits - np.logaddexp2(0, biases + self._bias_prior)


def get_lengths(sequences: Collection[Sized]) -> _Integers:
    return np.fromiter(map(len, sequences), np.intp, len(sequences))


def classify_lengths(lengths: ArrayLike) -> Floats:
    """Return a number for each length, which is equal for the lengths that share an HMM."""
    return np.rint(_MODELS_PER_OCTAVE * np.log2(lengths))


def _orient_batch(sequences: list[bytes], strand: str) -> list[bytes]:
    return sequences if strand == "+" else [orient_sequence(residues, strand) for residues in sequences]


def _extend_intervals(
    indices: _Integers, starts: _Integers, stops: _Integers, lengths: _Integers, flank: int
) -> tuple[_Integers, _Integers]:
    """Extend each interval by `flank` on both sides, at most halfway to an adjacent one with the same index."""
    lows, highs = np.maximum(starts - flank, 0), np.minimum(stops + flank, lengths)
    is_adjacent, middles = indices[:-1] == indices[1:], (stops[:-1] + starts[1:]) // 2
    np.maximum(lows[1:], middles, out=lows[1:], where=is_adjacent)
    np.minimum(highs[:-1], middles, out=highs[:-1], where=is_adjacent)
    return lows, highs


def _compute_exit_probability(lengths: ArrayLike) -> Floats:
    """Return a flank's exit probability. With two domains expected, three flanks divide a sequence's length."""
    return 3 / np.add(lengths, 3)


@lru_cache(maxsize=1024)
def _quantize_exit_probability(length: int) -> float:
    """Return the exit probability of the cached HMM that serves sequences of this `length`."""
    return float(_compute_exit_probability(2 ** (float(classify_lengths(length)) / _MODELS_PER_OCTAVE)))


def _compute_no_domain_bits(lengths: _Integers) -> Floats:
    """Return the score of a single flank of each length against the geometric null model."""
    exit_probabilities = _compute_exit_probability(lengths)
    loop_scores = lengths * (np.log1p(-exit_probabilities) + np.log1p(1 / lengths))
    return (np.log(exit_probabilities * (lengths + 1)) + loop_scores) / _LN2


def _merge_strand_scores(sequences: list[bytes], plus: Scores, minus: Scores) -> Scores:
    """Return the scores on both strands, from those on each."""
    regions = {}
    for index in plus.regions.keys() | minus.regions.keys():
        on_either = plus.regions.get(index, []) + minus.regions.get(index, [])
        regions[index] = sorted(x._replace(bits=x.bits - 1) for x in on_either if x.bits - 1 >= MIN_HIT_BITS)
    return Scores(_combine_strand_bits(sequences, plus.bits, minus.bits), regions)


def _combine_strand_bits(sequences: list[bytes], plus: Floats, minus: Floats) -> Floats:
    """Sum over domains on either strand or both. Two strands halve the prior probability of each domain position."""
    both = plus + minus - _compute_no_domain_bits(get_lengths(sequences))
    return np.logaddexp2(np.logaddexp2(plus, minus), both - 1) - 1
