"""Estimating profiles: counts, priors, weights, the choice of columns, and Baum-Welch."""

import itertools
import math

import numpy as np
import pytest
from profile_examples import D, I, M, create_random_profile, generate_sequence, mutate_sequence, reverse_complement

import kbest
from kbest import profile
from kbest.profile import columns, priors, residues

ROWS = ["AC--GT", "ACTTGT", "A---GT", "AG--GA"]


def test_constant_prior_matches_closed_form():
    model = profile.build(ROWS, prior="constant", weights="none")
    assert (model.alphabet, model.columns.tolist()) == (kbest.DNA, [0, 1, 4, 5])
    counts = np.array([[4, 0, 0, 0], [0, 2, 1, 0], [0, 0, 4, 0], [1, 0, 0, 3]]) + 1
    np.testing.assert_allclose(model.match, counts / counts.sum(axis=1, keepdims=True))

    transition_counts = np.zeros((5, 3, 3))
    transition_counts[:, M, M] = 4, 3, 2, 4, 4
    transition_counts[1, M, D] = transition_counts[2, D, M] = transition_counts[2, M, I] = transition_counts[
        2, I, I
    ] = transition_counts[2, I, M] = 1
    transition_counts += priors.TRANSITION_PSEUDOCOUNTS
    transition_counts[4, :, D] = transition_counts[0, D, D] = 0
    np.testing.assert_allclose(model.transitions, transition_counts / transition_counts.sum(axis=2, keepdims=True))


def test_background_prior_matches_closed_form():
    background = np.array([0.1, 0.2, 0.3, 0.4])
    model = profile.build(ROWS, prior="background", pseudocount=2, background=background, weights=[1, 1, 1, 2])
    np.testing.assert_allclose(model.match[3], (np.array([2, 0, 0, 3]) + 2 * background) / 7)


def test_column_with_exactly_half_gaps_is_a_match_column():
    assert profile.build(["AAAA", "AA-A", "A--A", "A--A"]).columns.tolist() == [0, 1, 3]


@pytest.mark.parametrize("rule", ["half_gaps", "map"])
@pytest.mark.parametrize("first", [0, 110, 220])
def test_fragment_terminal_gaps_are_not_deletions(rule, first):
    rng = np.random.default_rng(0)
    ancestor = generate_sequence(rng, 300)
    full_rows = [mutate_sequence(rng, ancestor, 0.2) for _ in range(4)]
    fragments = [
        ("-" * first + mutate_sequence(rng, ancestor[first : first + 80], 0.2)).ljust(300, "-") for _ in range(6)
    ]
    assert len(profile.build(full_rows + fragments, match_columns=rule)) == 300

    transition_counts = np.zeros((301, 3, 3))
    transition_counts[:, M, M] = 4
    transition_counts[first + (first > 0) : first + 80 + (first == 220), M, M] += 6
    model = profile.build(full_rows + fragments, match_columns=rule, weights="none")
    np.testing.assert_allclose(model.transitions[1:], priors.estimate_transitions(transition_counts)[1:])


def test_lower_case_flank_is_excluded_from_match_columns():
    rows = ["." * 30 + "MKWVCHFY"] * 3 + ["a" * 30 + "MKWVCHFY"]
    assert profile.build(rows).columns.tolist() == list(range(30, 38))
    assert len(profile.build([row.upper() for row in rows])) == len(profile.build([row.lower() for row in rows])) == 38


def test_alphabet_detection_ignores_masked_bases():
    masked = profile.build([row.replace("C", "X", 1) for row in ROWS] + ["XXXXXX"] * 9)
    assert masked.alphabet == kbest.DNA
    np.testing.assert_array_equal(
        masked.match, profile.build([r.replace("C", "N", 1) for r in ROWS] + ["N" * 6] * 9).match
    )
    with pytest.raises(ValueError, match="'E' at position 1 is neither a gap nor in the alphabet ACGT"):
        profile.build([*ROWS, "AE--GT"])


def test_insertion_adjacent_to_deletion_counts_as_match():
    adjacent = profile.build(["AC-GT", "AC-GT", "A-CGT", "ACG-T"], weights="none", match_columns=[0, 1, 3, 4])
    np.testing.assert_allclose(adjacent.transitions, profile.build(["ACGT"] * 4, weights="none").transitions)


@pytest.mark.parametrize("seed", range(5))
def test_transition_counts_match_row_paths(seed):
    rng = np.random.default_rng(seed)
    is_occupied = rng.random((30, 150)) < rng.uniform(0, 1, 150)
    selected, weights = np.sort(rng.choice(150, 4 + 30 * seed, replace=False)), rng.uniform(0.1, 2, 30)
    transition_counts = np.zeros((len(selected) + 1, 3, 3))
    for row, weight in zip(is_occupied, weights, strict=True):
        path = "".join(
            "DM"[int(is_residue)] if column in selected else "I" * int(is_residue)
            for column, is_residue in enumerate(row)
        )
        state_types = ["MID".index(state_type) for state_type in f"M{path}M".replace("DI", "M").replace("ID", "M")]
        node = 0
        for a, b in itertools.pairwise(state_types):
            transition_counts[node, a, b] += weight
            node += b != I
    rows = ["".join(row) for row in np.where(is_occupied, "A", ".")]
    model = profile.build(rows, match_columns=selected, weights=weights)
    np.testing.assert_allclose(model.transitions[1:], priors.estimate_transitions(transition_counts)[1:])
    np.testing.assert_allclose(model.transitions[0, :D], priors.estimate_transitions(transition_counts)[0, :D])


def test_build_is_invariant_to_rna_case_gap_characters_stops_and_empty_rows():
    variant = [row.lower().replace("t", "u").replace("-", ".") for row in ROWS] + ["------"] * 3
    np.testing.assert_array_equal(profile.build(variant).match, profile.build(ROWS).match)
    with_stops = profile.build(["MKVL*", "MKI*-"])
    np.testing.assert_allclose(with_stops.transitions, profile.build(["MKVL", "MKI-"]).transitions)


def test_build_accepts_biopython_records_and_alphabet_name():
    from Bio.SeqRecord import Seq, SeqRecord

    model = profile.build([SeqRecord(Seq(row)) for row in ROWS], alphabet="protein")
    np.testing.assert_array_equal(model.match, profile.build(ROWS, alphabet=kbest.PROTEIN).match)
    assert model.match.shape == (4, 20)


def test_log_gamma_matches_lgamma():
    x = np.geomspace(1e-6, 1e9, 500)
    np.testing.assert_allclose(priors.compute_log_gamma(x), [math.lgamma(v) for v in x], rtol=1e-13, atol=1e-9)


def test_mixture_posterior_matches_sequential_update():
    symbols = [9, 9, 7, 17, 9]
    counts, likelihood = np.zeros(20), profile.BLOCKS9.weights.copy()
    for letter in symbols:
        posterior_alphas = profile.BLOCKS9.alphas + counts
        likelihood *= posterior_alphas[:, letter] / posterior_alphas.sum(axis=1)
        counts[letter] += 1
    posterior_alphas = profile.BLOCKS9.alphas + counts
    expected = likelihood @ (posterior_alphas / posterior_alphas.sum(axis=1, keepdims=True)) / likelihood.sum()
    np.testing.assert_allclose(profile.BLOCKS9.log_evidence(counts), np.log(likelihood.sum()))
    model = profile.build([kbest.PROTEIN.symbols[letter] for letter in symbols], weights="none")
    np.testing.assert_allclose(model.match[0], expected)


def test_blocks9_is_the_published_mixture(shared_data):
    table = np.loadtxt(shared_data / "profiles" / "blocks9.tsv", skiprows=1)
    np.testing.assert_array_equal(profile.BLOCKS9.alphas, table[:, 1:])
    np.testing.assert_allclose(profile.BLOCKS9.weights, table[:, 0], rtol=1e-5)


def test_position_weights_match_closed_form():
    rows = [b"GYVGS", b"GFDGF", b"GYDGF", b"GYQGG"]
    weights = residues.compute_position_weights(residues.encode_rows("abcd", rows, kbest.PROTEIN), 20)
    np.testing.assert_allclose(weights / weights.sum(), [4 / 15, 4 / 15, 3 / 15, 4 / 15])


def test_position_weights_downweight_similar_sequences():
    rng = np.random.default_rng(0)
    ancestor = generate_sequence(rng, 100)
    family = [mutate_sequence(rng, ancestor, 0.4) for _ in range(5)]
    baseline = profile.build(family)
    np.testing.assert_allclose(profile.build(family + family[:1] * 50).match, baseline.match)

    redundant = family + [mutate_sequence(rng, family[0], 0.01) for _ in range(50)]
    weighted, unweighted = (profile.build(redundant, weights=w) for w in ("position", "none"))
    score_differences = [model.log_odds(family[0]) - model.log_odds(family[1]) for model in (weighted, unweighted)]
    assert score_differences[0] < score_differences[1] / 3


def test_position_weights_keep_a_long_profile_at_the_target_entropy():
    rng = np.random.default_rng(1)
    ancestor = generate_sequence(rng, 200)
    for size in (2, 100):
        model = profile.build([mutate_sequence(rng, ancestor, 0.1) for _ in range(size)])
        bits = np.sum(model.match * np.log2(model.match / model.background), axis=1).mean()
        assert bits == pytest.approx(0.59, abs=0.005)


def score_column_selection(is_occupied, weights, match_scores, selection):
    total = match_scores[list(selection)].sum()
    for left, right in itertools.pairwise([-1, *selection, len(is_occupied)]):
        counts = np.zeros((3, 3))
        for row, weight in zip(is_occupied.T, weights, strict=True):
            first, last = (M if j in (-1, len(is_occupied)) or row[j] else D for j in (left, right))
            for a, b in itertools.pairwise([first, *[I] * row[left + 1 : right].sum(), last]):
                counts[a, b] += weight
        total += (
            priors.compute_log_beta(counts + columns.PSEUDOCOUNTS) - priors.compute_log_beta(columns.PSEUDOCOUNTS)
        ).sum()
    return total


@pytest.mark.parametrize("seed", range(8))
def test_map_columns_match_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    width = 1 + seed % 7
    is_occupied = rng.random((width, 6)) < rng.uniform(0.1, 1, (width, 1))
    weights, match_scores = rng.uniform(0.2, 2, 6), rng.normal(0, 3, width)
    selections = [m for size in range(1, width + 1) for m in itertools.combinations(range(width), size)]
    best = max(score_column_selection(is_occupied, weights, match_scores, selection) for selection in selections)
    selected = columns.select_map_columns(is_occupied, weights, match_scores)
    assert score_column_selection(is_occupied, weights, match_scores, selected) == pytest.approx(best)


def test_map_selects_conserved_columns_with_majority_gaps():
    rows = ["MKVLWCHWCDEAG"] * 4 + ["MKVL-----DEAG"] * 6
    assert len(profile.build(rows, weights="none")) == 8
    assert len(profile.build(rows, weights="none", match_columns="map")) == 13


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([], {}, "no sequences"),
        (["--", ".."], {}, "no residues"),
        ({"a": "ACGT", "b": "ACG"}, {}, "not aligned: 'b' has 3 columns"),
        ({"a": "MKVL", "b": "MK7L"}, {}, "'b': the symbol '7' at position 2"),
        (["A----A---", "-C----C--", "--G----G-"], {}, "more than half gaps"),
        (ROWS, {"prior": "blocks9"}, "for proteins"),
        (ROWS, {"prior": "laplace"}, "prior must be one of"),
        (ROWS, {"pseudocount": 0}, "must be positive"),
        (ROWS, {"weights": [1, 2]}, "4 sequences"),
        (ROWS, {"weights": [1, 1, 1, -1]}, "weights must be from 0"),
        (ROWS, {"match_columns": [3, 1]}, "ascending column indices"),
        (ROWS, {"background": [1, 0, 0, 0]}, "above 0"),
    ],
)
def test_invalid_input_error_names_the_cause(rows, options, message):
    with pytest.raises(ValueError, match=message):
        profile.build(rows, **options)


@pytest.mark.parametrize("mode", ["local", "global"])
def test_refine_step_matches_enumerated_expected_counts(mode):
    model, texts, weights = create_random_profile(np.random.default_rng(1), 4), ["GATTA", "CAT"], [1.0, 2.5]
    texts = [text if model.align(text, mode=mode).strand == "+" else reverse_complement(text) for text in texts]
    symbols, transition_counts = np.zeros((4, 4)), np.zeros((5, 3, 3))
    for text, weight in zip(texts, weights, strict=True):
        for alignment in model.align(text, 10**6, mode=mode, strand="+"):
            posterior_weight = weight * alignment.probability
            for residue, column in alignment.pairs:
                symbols[column, "ACGT".index(text[residue])] += posterior_weight
            cells = zip(alignment.profile_row, alignment.sequence_row, strict=True)
            state_types = [
                I if profile_symbol == "." else D if sequence_symbol == "-" else M
                for profile_symbol, sequence_symbol in cells
            ]
            state_types, node = (
                ([M, *state_types, M], 0) if mode == "global" else (state_types, alignment.profile_start + 1)
            )
            for a, b in itertools.pairwise(state_types):
                transition_counts[node, a, b] += posterior_weight
                node += b != I
    step = profile.refine(model, texts, mode=mode, prior="constant", weights=weights, max_iterations=1)
    np.testing.assert_allclose(step.profile.match, (symbols + 1) / (symbols + 1).sum(axis=1, keepdims=True))
    nodes = slice(1, None) if mode == "global" else slice(1, -1)
    np.testing.assert_allclose(step.profile.transitions[nodes], priors.estimate_transitions(transition_counts)[nodes])


@pytest.mark.parametrize(("mode", "flank"), [("local", 60), ("global", 0)])
def test_refine_improves_held_out_scores(mode, flank):
    rng = np.random.default_rng(2)
    ancestor = generate_sequence(rng, 60)

    def sample_member():
        return generate_sequence(rng, flank) + mutate_sequence(rng, ancestor, 0.3) + generate_sequence(rng, flank)

    start = profile.build([mutate_sequence(rng, ancestor, 0.3)])
    refined = profile.refine(start, [sample_member() for _ in range(20)], mode=mode)
    assert refined.converged
    assert refined.history[-1] > refined.history[0]
    assert refined.profile.consensus.upper() == ancestor
    for unseen in (sample_member() for _ in range(5)):
        assert refined.profile.log_odds(unseen, mode=mode) > start.log_odds(unseen, mode=mode) + 20


def test_refine_accepts_either_strand():
    rng = np.random.default_rng(3)
    ancestor = generate_sequence(rng, 60, "ACGT")
    start, members = profile.build([ancestor]), [mutate_sequence(rng, ancestor, 0.1, "ACGT") for _ in range(4)]
    reversed_strand = profile.refine(start, [*members[:2], *map(reverse_complement, members[2:])])
    np.testing.assert_allclose(reversed_strand.profile.match, profile.refine(start, members).profile.match)


def test_refine_error_names_invalid_sequence():
    with pytest.raises(ValueError, match="sequence 'b'"):
        profile.refine(profile.build(ROWS), {"a": "ACGT", "b": "AC!T"})
