"""Baum-Welch training of a profile on unaligned sequences."""

from functools import partial
from typing import NamedTuple

import numpy as np

from kbest._pickling.versioning import export_from
from kbest._support.threads import ordered_map
from kbest.inference.expected_counts import Counts
from kbest.profile import residues
from kbest.profile._counting import GAP
from kbest.profile.alignments import Alignments
from kbest.profile.architecture import StateMap
from kbest.profile.model import Profile
from kbest.profile.options import Mode, PriorName
from kbest.profile.priors import DirichletMixture, compute_entropy_scale, estimate_transitions, resolve_prior
from kbest.profile.records import Sequences, iter_named_sequences, parse_query
from kbest.profile.strands import orient_sequence
lazy from kbest.fitting.loop import iter_em_steps, run_until_converged

_ALIGNMENT_METADATA = ("accession", "description", "checksum")  # The other keys depend on the parameters.


@export_from("kbest.profile")
class Refinement(NamedTuple):
    """The result of `refine`.

    Attributes
    ----------
    profile : Profile
        The re-estimated profile.
    history : list of float
        The weighted mean log-likelihood of a sequence before each iteration.
    converged : bool
        Whether training reached `tolerance`.
    """

    profile: Profile
    history: list[float]
    converged: bool


def refine(
    profile: Profile,
    sequences: Sequences,
    *,
    mode: Mode = "local",
    prior: PriorName | DirichletMixture | None = None,
    pseudocount: float | None = None,
    weights: residues.Weights = "position",
    max_iterations: int = 20,
    tolerance: float = 0.01,
    threads: int | None = None,
) -> Refinement:
    """Re-estimate a profile from unaligned sequences by Baum-Welch. The number of columns does not change.

    Parameters
    ----------
    profile : Profile
        The initial parameters. To retain its information, include the sequences that it was built from.
    sequences : mapping or iterable
        Members of the family, as in `Profile.search`. DNA is read on the strand that aligns best to `profile`.
    mode : {"local", "global"}, default "local"
        The alignment mode.
    prior, pseudocount, weights
        As in `build`. Position-based weights come from the best alignments to `profile`.
    max_iterations : int, default 20
        The iteration limit.
    tolerance : float, default 0.01
        Training stops when an iteration changes the mean log-likelihood by less than this, in nats.
    threads : int, optional
        The number of threads. By default, one per core.

    Returns
    -------
    Refinement

    Raises
    ------
    InvalidInputError
        If a sequence is invalid.
    ValueError
        If an option is invalid, or `sequences` is empty.
    """
    mixture = resolve_prior(prior, pseudocount, profile.alphabet, profile.background)
    states = StateMap(len(profile), mode)
    xs = _parse_sequences(profile, sequences)
    explicit_weights = residues.resolve_weights(weights, len(xs))
    best_alignments = list(ordered_map(partial(profile.align, mode=mode), xs, threads))
    xs = [orient_sequence(alignments.sequence, alignments.strand) for alignments in best_alignments]
    sequence_weights = (
        residues.compute_position_weights(_build_match_rows(best_alignments), len(profile.alphabet))
        if explicit_weights is None
        else explicit_weights
    )

    def run_e_step(profile: Profile) -> tuple[Counts, float]:
        counts = profile.hmm(mode).expected_counts(xs, weights=sequence_weights, threads=threads)
        return counts, float(np.average(counts.log_likelihoods, weights=sequence_weights))

    def run_m_step(profile: Profile, counts: Counts) -> Profile:
        emission_counts = counts.emissions[: len(profile)]
        scale = compute_entropy_scale(emission_counts, mixture, profile.background) if explicit_weights is None else 1.0
        transition_counts = states.arrange_by_node(profile.hmm(mode), counts.start, counts.transitions, counts.end)
        transitions = estimate_transitions(scale * transition_counts)
        if states.local:  # Local paths skip the ends of the profile, so they have no counts for them.
            transitions[[0, -1]] = profile.transitions[[0, -1]]
        return Profile(
            mixture.posterior_mean(scale * emission_counts),
            transitions,
            alphabet=profile.alphabet,
            background=profile.background,
            name=profile.name,
            columns=profile.columns,
            metadata={key: value for key, value in profile.metadata.items() if key in _ALIGNMENT_METADATA},
        )

    result = run_until_converged(iter_em_steps(profile, run_e_step, run_m_step), max_iterations, tolerance)
    return Refinement(result.model, result.history, result.converged)


def _parse_sequences(profile: Profile, sequences: Sequences) -> list[bytes]:
    xs = [x for _, x in iter_named_sequences(sequences, lambda row: parse_query(row, profile.alphabet).residues)]
    if not xs:
        raise ValueError("sequences is empty: refine requires at least one sequence")
    return xs


def _build_match_rows(best_alignments: list[Alignments]) -> list[bytes]:
    """Return each sequence's codes in the match columns, according to its best alignment."""
    profile = best_alignments[0].profile
    table = residues.build_code_table(profile.alphabet)
    rows = []
    for alignments in best_alignments:
        states = alignments.paths[0].states
        codes = np.frombuffer(orient_sequence(alignments.sequence, alignments.strand).translate(table), np.uint8)
        row = np.full(len(profile) + 1, GAP, dtype=np.uint8)  # The last index receives the unmatched residues.
        row[np.minimum(states, len(profile))] = codes
        rows.append(row[:-1].tobytes())
    return rows
