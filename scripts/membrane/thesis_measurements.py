"""The per-protein measurements of the thesis's experiments."""

import itertools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

import kbest
from kbest import topology
from kbest.topology.measures import compute_max_shift, has_min_overlap

KS = (1, 10, 100, 1000)
GROUP_KS = KS[1:]
DUAL_KS = (*KS, 10_000)
TRIALS = (1, 2, 3)
TAUS = np.arange(6)
MEASURES = (*(f"BBM-{tau}" for tau in TAUS), "Phobius")
DECODERS = {"1-best": "one_best", "optimal accuracy": "optimal_accuracy"}
METHODS = ("average", "majority", "position")
WEIGHTS = (None, "path", "labelling")

Correctness = NDArray[np.bool_]  # One boolean for each of MEASURES.


@dataclass(frozen=True)
class GroupResult:
    has_helix_count: bool
    has_topology: bool


@dataclass(frozen=True)
class TopPaths:
    """The measurements of the k best paths, for one k."""

    any_correct: Correctness
    mass: float
    labelling_mass: float
    recoverable: int
    one_helix_count: bool
    largest: GroupResult
    heaviest: GroupResult
    consensus: dict[tuple[str, str | None], Correctness]
    smoothed: dict[tuple[str, str | None], int]


@dataclass(frozen=True)
class Result:
    top: dict[int, TopPaths]
    decoders: dict[str, Correctness]
    samples: dict[tuple[int, int], Correctness]  # by (trial, k)


def measure_protein(model: kbest.HMM, sequence: str, labelling: str, seed: int) -> Result:
    truth = topology.layout(labelling)
    x = model.prepare(sequence)
    samples = {}
    for trial in TRIALS:
        # Any prefix of a sample without replacement is also such a sample.
        sampled = model.sample_paths(x, max(KS), replace=False, seed=seed * len(TRIALS) + trial)
        correctness = _evaluate_paths(topology.group_paths(sampled), truth)
        samples |= {(trial, k): correctness[:k].any(axis=0) for k in KS}
    return Result(
        {k: _measure_top_paths(model, x, truth, k) for k in KS},
        {name: _evaluate_labelling(model.annotate(x, method=method), truth) for name, method in DECODERS.items()},
        samples,
    )


def decode_without_signal_peptide(model: kbest.HMM, sequence: str) -> dict[int, kbest.Paths]:
    """Return the best paths for each of DUAL_KS, with signal peptides disabled as in section 6.4."""
    return {k: model.decode(sequence, k, constraints={0: {"i", "o"}}) for k in DUAL_KS}


def _measure_top_paths(model: kbest.HMM, x: object, truth: topology.HelixLayout, k: int) -> TopPaths:
    paths = model.decode(x, k)
    groups = topology.group_paths(paths)
    heaviest = topology.heaviest_group(groups)
    merged = {
        (method, weights): topology.consensus(heaviest, method, weights=weights)
        for method, weights in itertools.product(METHODS, WEIGHTS)
        if k in GROUP_KS
    }
    mass, second_count_rank = topology.confidence(paths)
    return TopPaths(
        any_correct=_evaluate_paths(groups, truth).any(axis=0),
        mass=mass,
        labelling_mass=paths.labelling_mass,
        recoverable=len(model.decode(x, k, method="no_backtrack", extra=True)),
        one_helix_count=second_count_rank is None,
        largest=_evaluate_group(topology.largest_group(groups), truth),
        heaviest=_evaluate_group(heaviest, truth),
        consensus={key: _evaluate_labelling(result.labelling, truth) for key, result in merged.items()},
        smoothed={key: result.smoothed for key, result in merged.items()},
    )


def _evaluate_labelling(labelling: str, truth: topology.HelixLayout) -> Correctness:
    return np.append(topology.bbm_distance(labelling, truth) <= TAUS, topology.phobius_correct(labelling, truth))


def _evaluate_group(group: topology.Group, truth: topology.HelixLayout) -> GroupResult:
    first = group.paths[group.ranks[0]].labelling
    return GroupResult(group.helix_count == len(truth.helices), topology.same_topology(first, truth))


def _evaluate_paths(groups: list[topology.Group], truth: topology.HelixLayout) -> Correctness:
    """Return a boolean array of shape (paths, measures)."""
    correctness = np.zeros((sum(group.size for group in groups), len(MEASURES)), bool)
    for group in groups:
        if _evaluate_group(group, truth).has_topology:
            correctness[group.ranks, :-1] = compute_max_shift(group.helices, truth.helices)[:, None] <= TAUS
            correctness[group.ranks, -1] = has_min_overlap(group.helices, truth.helices)
    return correctness
