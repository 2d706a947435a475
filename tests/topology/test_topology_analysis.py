import itertools
import math
import re
from collections import Counter, defaultdict

import numpy as np
import pytest

import kbest
from kbest.topology import confidence, consensus, group_paths, heaviest_group, largest_group, layout

METHODS = ["average", "majority", "position"]
WEIGHTS = [None, "path", "labelling"]


def build_paths(*weighted, k=None):
    """Return paths with exactly these (labelling, weight) pairs, each through its own states."""
    length = len(weighted[0][0])
    labels = [label for labelling, _ in weighted for label in labelling]
    sources = np.array([state for state in range(len(labels)) if (state + 1) % length])
    start = np.full(len(labels), -np.inf)
    start[::length] = np.log([weight for _, weight in weighted])
    chain = kbest.Chain.from_edges(
        sources, sources + 1, np.zeros(len(sources)), n_states=len(labels), start=start, labels=labels
    )
    return chain.decode(np.zeros((length, len(labels))), k or len(weighted))


def build_group(*weighted):
    (group,) = group_paths(build_paths(*weighted))
    return group


def decode_random_paths(seed, k=300):
    """Decode random scores with a small membrane grammar, whose two outside states give a labelling many paths."""
    n, h, c, i, outwards, o, far, inwards = range(8)
    transitions = np.full((8, 8), -np.inf)
    transitions[range(8), range(8)] = 0
    edges = [
        (n, h),
        (h, c),
        (c, o),
        (i, outwards),
        (outwards, o),
        (o, far),
        (far, o),
        (o, inwards),
        (inwards, i),
    ]
    transitions[tuple(zip(*edges, strict=True))] = 0
    start, end = np.full((2, 8), -np.inf)
    start[[n, i, o]] = end[[i, o]] = 0
    chain = kbest.Chain(transitions, start, end=end, labels=list("nhciMooM"))
    return chain.decode(np.random.default_rng(seed).normal(size=(16, 8)), k)


def get_topology_key(labelling):
    return layout(labelling).first_side, len(layout(labelling).helices)


def list_weighted_labellings(group, weights):
    """Return (labelling, weight) pairs, computed without `group.cuts`."""
    paths = group.paths
    labellings = [paths[rank].labelling for rank in group.ranks]
    if weights == "labelling":
        return list(dict(zip(labellings, paths.labelling_probabilities[group.ranks], strict=True)).items())
    path_weights = paths.probabilities[group.ranks] if weights else [1] * len(labellings)
    return list(zip(labellings, path_weights, strict=True))


def compute_weighted_mode(values, weights):
    """Return the value with the maximum total weight, or None for a tie."""
    totals = Counter()
    for value, weight in zip(values, weights, strict=True):
        totals[value] += weight
    (best, best_weight), (_, second) = [*totals.most_common(2), (None, 0)][:2]
    return None if math.isclose(best_weight, second) else best


@pytest.mark.parametrize("seed", range(10))
def test_groups_and_confidence_match_the_labellings(seed):
    paths = decode_random_paths(seed)
    expected = defaultdict(list)
    for rank, labelling in enumerate(paths.labellings):
        expected[get_topology_key(labelling)].append(rank)
    groups = group_paths(paths)
    assert [((g.first_side, g.helix_count), g.ranks.tolist()) for g in groups] == list(expected.items())
    for group in groups:
        for rank, helices in zip(group.ranks, group.helices.tolist(), strict=True):
            assert tuple(map(tuple, helices)) == layout(paths[rank].labelling).helices
    assert sum(group.mass for group in groups) == pytest.approx(paths.mass)
    counts = [get_topology_key(labelling)[1] for labelling in paths.labellings]
    second = next((rank for rank, count in enumerate(counts, 1) if count != counts[0]), None)
    assert confidence(paths) == (paths.mass, second)


def test_largest_group_can_differ_from_heaviest_group():
    groups = group_paths(build_paths(("iMoo", 6), ("oMii", 2), ("ooMi", 1), ("iiii", 0.5)))
    assert (largest_group(groups).first_side, largest_group(groups).size) == ("o", 2)
    assert (heaviest_group(groups).first_side, heaviest_group(groups).mass) == ("i", pytest.approx(6 / 9.5))


def test_group_mass_counts_duplicate_samples_once():
    samples = kbest.load("membrane").sample_paths("MKRLLAVILGAFVLIALFGVILWDG", 300, seed=0)
    assert samples.probabilities.sum() > 2 * samples.mass
    groups = group_paths(samples)
    assert sum(group.size for group in groups) == 300
    assert sum(group.mass for group in groups) == pytest.approx(samples.mass)


def test_second_count_rank_ignores_the_first_side():
    weighted = ("iMoo", 4), ("oMii", 3), ("iiii", 1)
    assert confidence(build_paths(*weighted)).second_count_rank == 3
    assert confidence(build_paths(*weighted, k=2)) == (pytest.approx(7 / 8), None)


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("seed", range(6))
def test_consensus_matches_a_reference_implementation(seed, weights):
    for group in group_paths(decode_random_paths(seed)):
        labellings, path_weights = zip(*list_weighted_labellings(group, weights), strict=True)
        helices = np.array([layout(text).helices for text in labellings], int).reshape(len(labellings), -1, 2)
        results = {method: consensus(group, method, weights=weights) for method in METHODS}
        for labelling, _ in results.values():
            assert get_topology_key(labelling) == (group.first_side, group.helix_count)
            assert re.fullmatch("(n+h+c+o+|i+|o+)(M+(i+|o+))*", labelling)
            assert not re.search("iM+i|oM+o", labelling)

        actual = np.array(layout(results["average"].labelling).helices).reshape(-1, 2)
        assert np.all(abs(actual - np.average(helices, axis=0, weights=path_weights)) <= 0.5 + 1e-9)
        if not results["majority"].smoothed:
            for index, (start, stop) in enumerate(layout(results["majority"].labelling).helices):
                starts, stops = helices[:, index].T
                assert compute_weighted_mode(starts, path_weights) in (start, None)
                assert compute_weighted_mode(stops - starts, path_weights) in (stop - start, None)
        votes = [compute_weighted_mode(column, path_weights) for column in zip(*labellings, strict=True)]
        if None not in votes:
            assert ("".join(votes) == results["position"].labelling) == (not results["position"].smoothed)


def test_weights_option_changes_the_consensus():
    weighted = ("iMMooo", 5), *[("iiMMoo", 3)] * 2, *[("iiiMMo", 1)] * 3
    group = build_group(*weighted)
    assert consensus(group, "majority").labelling == "iiiMMo"
    assert consensus(group, "majority", weights="path").labelling == "iiMMoo"
    # Only one path of the second labelling is listed, but both count towards its probability.
    (top_two,) = group_paths(build_paths(*weighted, k=2))
    assert consensus(top_two, "majority", weights="path").labelling == "iMMooo"
    assert consensus(top_two, "majority", weights="labelling").labelling == "iiMMoo"


def test_majority_consensus_splits_overlapping_helices_equally():
    # The commonest first helix is 1-8, and the commonest second one 5-12.
    group = build_group(("iMMMMMMMoMMii", 4), ("iMMMoMMMMMMMi", 3), ("iiMooMMMMMMMi", 2))
    assert consensus(group, "majority", weights="path") == ("iMMMMMoMMMMMi", 1)


def test_position_consensus_splits_merged_helices_at_the_maximum_loop_vote():
    group = build_group(("iMMoMMMMMi", 2), ("iMMMMoMMMi", 4), ("iMMMMMMoMi", 3))
    assert consensus(group, "position", weights="path") == ("iMMMMoMMMi", 1)


def test_position_consensus_restores_a_missing_helix():
    group = build_group(("iMMooooo", 4), ("iiiMMooo", 3), ("iiiiiMMo", 3.5))
    assert consensus(group, "position", weights="path") == ("iiiMMooo", 1)


@pytest.mark.parametrize("method", METHODS)
def test_consensus_keeps_a_signal_peptide_with_majority_weight(method):
    group = build_group(("nhhcooMMi", 5), ("ooooooMMi", 1), ("ooooooMMi", 1))
    assert consensus(group, method).labelling == "ooooooMMi"
    assert consensus(group, method, weights="path").labelling == "nhhcooMMi"


def test_consensus_truncates_the_signal_peptide_before_the_first_helix():
    group = build_group(("nhhhhhcoMMi", 3), ("oMMiiiiiiii", 2))
    assert consensus(group, weights="path") == ("nhhcoMMiiii", 1)


def test_consensus_preserves_the_topology_of_random_paths():
    rng = np.random.default_rng(0)
    for _ in range(60):
        cuts = [np.sort(rng.choice(np.arange(1, 12), 8, replace=False)) for _ in range(4)]
        labellings = ["".join(np.repeat(list("iMoMiMoMi"), np.diff(c, prepend=0, append=12))) for c in cuts]
        group = build_group(*zip(labellings, rng.random(4), strict=True))
        for method, weights in itertools.product(METHODS, WEIGHTS):
            labelling = consensus(group, method, weights=weights).labelling
            assert (len(labelling), re.sub(r"(.)\1+", r"\1", labelling)) == (12, "iMoMiMoMi")


def test_invalid_arguments_raise_descriptive_errors():
    group = build_group(("iMo", 1))
    with pytest.raises(ValueError, match="method must be"):
        consensus(group, "median")
    with pytest.raises(ValueError, match="weights must be"):
        consensus(group, weights="paths")
    with pytest.raises(ValueError, match="label '\\+'"):
        group_paths(build_paths(("+i", 1)))
    with pytest.raises(ValueError, match="path 1 has an invalid topology"):
        group_paths(build_paths(("iMo", 2), ("iMi", 1)))
