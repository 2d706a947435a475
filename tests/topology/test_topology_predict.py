import dataclasses
import itertools
import json
import pickle
from collections import defaultdict

import numpy as np
import pytest
from topology_proteins import EMRE, GLYCOPHORIN, INSULIN, NDUC2, OMPA, PNUC, PSIF, UBIQUITIN

import kbest
from kbest.io.fasta import read_fasta
from kbest.topology import Network, Topology, decoder, load_model, predict, predict_batch
from kbest.topology.models import get_graph

BOTH_MODELS = pytest.mark.parametrize("model", [None, "membrane"])
TOY_LABELS = "nhcoMiMo" + "ncpBoBp" + "ncoBpBo"
TOY_EDGES = {0: [0, 1], 1: [2], 2: [3], 3: [3, 4, 7], 4: [4, 5], 5: [5, 6], 6: [6, 3], 7: [4, 7]}
TOY_EDGES |= {8: [8, 9], 9: [10], 10: [10, 11], 11: [11, 12], 12: [13], 13: [14], 14: [14, 11]}  # a barrel
TOY_EDGES |= {15: [15, 16], 16: [17], 17: [17, 18], 18: [19], 19: [19, 20], 20: [21], 21: [21]}  # a hairpin


def build_toy_model(seed, edges=TOY_EDGES, starts=(0, 3, 5, 8, 10, 15, 17)):
    rng, m = np.random.default_rng(seed), len(TOY_LABELS)
    transitions, start = np.zeros((m, m)), np.zeros(m)
    for source, targets in edges.items():
        transitions[source, targets] = rng.dirichlet(np.full(len(targets), 3))
    start[list(starts)] = rng.dirichlet(np.full(len(starts), 3))
    emissions = rng.dirichlet(np.full(20, 2), m)
    final = np.isin(range(m), [3, 4, 5, 6, 7, 12, 14, 21])
    return kbest.HMM(transitions, emissions, start, alphabet=kbest.PROTEIN, final=final, labels=list(TOY_LABELS))


def get_cleavage(labelling):
    return sum(map(labelling.count, "nhc"))


def enumerate_topologies(model, sequence, predicate):
    """{(signal peptide, side, helices or strands): {labelling: posterior}}, by walking every path."""
    codes = kbest.PROTEIN.encode(sequence)
    paths = [([state], model.start[state]) for state in np.flatnonzero(model.start)]
    for _ in codes[1:]:
        paths = [([*path, t], p * model.transitions[path[-1], t]) for path, p in paths for t in TOY_EDGES[path[-1]]]
    weights = defaultdict(lambda: defaultdict(float))
    for path, p in paths:
        labelling = "".join(TOY_LABELS[state] for state in path)
        if model.final[path[-1]] and predicate(labelling):
            helices = sum(label in "MB" for label, _ in itertools.groupby(labelling))
            side = labelling.lstrip("nhc")[0]
            key = labelling[0] == "n", "op" if side == "o" and "B" in labelling else side, helices
            weights[key][labelling] += p * model.emissions[path, codes].prod()
    total = sum(sum(group.values()) for group in weights.values())
    return {key: {y: p / total for y, p in group.items()} for key, group in weights.items()}


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(
    ("options", "predicate"),
    [
        ({}, lambda y: True),
        ({"signal_peptide": False}, lambda y: y[0] != "n"),
        ({"constraints": {5: "M"}}, lambda y: y[5] == "M"),
        ({"constraints": {0: {"n", "i"}}, "signal_peptide": False}, lambda y: y[0] == "i"),
    ],
)
def test_predict_agrees_with_enumeration(seed, options, predicate):
    model, sequence = build_toy_model(seed), EMRE[seed : seed + 8]
    expected = enumerate_topologies(model, sequence, predicate)
    mass = {key: sum(group.values()) for key, group in expected.items()}

    prediction = predict(sequence, model=model, alternatives=100, posteriors=True, **options)

    assert [t.key for t in (prediction, *prediction.alternatives)] == sorted(mass, key=mass.get, reverse=True)
    assert predict(sequence, model=model, alternatives=2, **options).alternatives == prediction.alternatives[:2]
    for topology in (prediction, *prediction.alternatives):
        assert topology.probability == pytest.approx(mass[topology.key], rel=1e-9)
        labellings, sites = expected[topology.key], defaultdict(float)
        for y, p in labellings.items():
            sites[get_cleavage(y)] += p
        cleaved = [y for y in labellings if get_cleavage(y) == max(sites, key=sites.get)]
        accuracy = {y: sum(p * sum(map(str.__eq__, y, z, strict=True)) for z, p in labellings.items()) for y in cleaved}
        assert accuracy[topology.labelling] == pytest.approx(max(accuracy.values()), rel=1e-9)
    assert prediction.signal_probability == pytest.approx(sum(p for key, p in mass.items() if key[0]), abs=1e-12)
    at_site = sum(p for group in expected.values() for y, p in group.items() if get_cleavage(y) == prediction.cleavage)
    assert prediction.cleavage_probability == (pytest.approx(at_site) if prediction.signal_peptide else None)
    for label, column in prediction.posteriors.items():
        by_position = [sum(p for g in expected.values() for y, p in g.items() if y[t] == label) for t in range(8)]
        assert column == pytest.approx(by_position, abs=1e-12)


@pytest.mark.parametrize(("penalty", "offset"), [(0, 0), (-900, 0), (-1e4, 0), (0, -1e7), (-900, 1e7)])
def test_extreme_scores_give_the_path_sums_of_the_chain(penalty, offset):
    """The penalty underflows in scaled arithmetic, and the offset exceeds the limit of tabulated scores."""
    chain, components = get_graph(build_toy_model(0))
    topology_decoder, rng = decoder.TopologyDecoder(components, 4, True, False), np.random.default_rng(0)
    for length in (40, 9, 60):  # The decoder reuses its buffers.
        scores = rng.normal(size=(length, chain.n_states))
        scores[rng.random(scores.shape) < 0.3] += penalty
        prediction = topology_decoder.decode(scores + offset * (np.arange(length) == 3)[:, None], None)
        log_z = chain.log_likelihood(scores)
        for topology in (prediction, *prediction.alternatives):
            component = components[("p" in topology.key[1]) + (topology.key[1] == "op")]
            count = kbest.SegmentCount(component.crossing_label, topology.key[2], topology.labelling[0])
            expected = np.exp(component.chain.log_likelihood(scores, count=count) - log_z)
            assert topology.probability == pytest.approx(expected, rel=1e-6)
        expected = np.exp(chain.log_likelihood(scores, constraints={0: "n"}) - log_z)
        assert prediction.signal_probability == pytest.approx(expected, rel=1e-6, abs=1e-100)


@pytest.mark.parametrize("score", [np.nan, np.inf])
def test_invalid_score_is_rejected(score):
    chain, components = get_graph(build_toy_model(0))
    scores = np.zeros((9, chain.n_states))
    scores[4, 12] = score
    with pytest.raises(kbest.InvalidInputError, match="4"):
        decoder.TopologyDecoder(components, 1, True, False).decode(scores, None)


@BOTH_MODELS
def test_fields_equal_those_derived_from_the_labelling(model):
    for prediction in predict_batch([GLYCOPHORIN, PNUC, OMPA, INSULIN[:24], "M"], model=model, alternatives=12):
        assert list(vars(prediction)) == [field.name for field in dataclasses.fields(prediction)]
        for topology in (prediction, *prediction.alternatives):
            expected = Topology.from_labelling(topology.labelling, topology.probability)
            assert repr(list(vars(topology).items())[:6]) == repr(list(vars(expected).items()))


def test_dual_agrees_with_enumeration(monkeypatch):
    monkeypatch.setattr(decoder, "MIN_DUAL_HELICES", 1)  # Five residues cannot contain three helices.
    expected_flags = []
    for seed in range(60):
        model, sequence = build_toy_model(seed), EMRE[seed : seed + 5]
        groups = enumerate_topologies(model, sequence, lambda y: y[0] != "n")
        (_, first), (p, second) = sorted(((sum(g.values()), key) for key, g in groups.items()), reverse=True)[:2]
        expected_flags.append(0 < first[2] == second[2] and {first[1], second[1]} == {"i", "o"} and p >= 0.1)
        for signal_peptide in (True, False):
            prediction = predict(sequence, model=model, alternatives=0, signal_peptide=signal_peptide)
            assert prediction.dual == (expected_flags[-1] and bool(prediction.helices))
    assert 0 < sum(expected_flags) < len(expected_flags)


def test_dual_requires_several_helices():
    assert predict(EMRE).dual
    single_pass = predict("MSS" + "LAVILGAFVLIALFGVILWL" + "SS", signal_peptide=False)
    assert {single_pass.key, single_pass.alternatives[0].key} == {(False, "i", 1), (False, "o", 1)}
    assert single_pass.alternatives[0].probability > decoder.MIN_DUAL_PROBABILITY
    assert not single_pass.dual


def test_known_dual_topology_proteins_are_flagged(shared_data):
    records = read_fasta(shared_data / "proteins" / "dual-topology.fasta")
    assert [predict(record.sequence).dual for record in records] == [True] * 5


@BOTH_MODELS
def test_known_proteins_have_the_expected_topology(model):
    glycophorin = predict(GLYCOPHORIN, model=model)
    assert glycophorin.key == (True, "o", 1)
    assert glycophorin.helices[0] == pytest.approx((91, 114), abs=4)
    insulin = predict(INSULIN, model=model)
    assert (insulin.key, insulin.cleavage) == ((True, "o", 0), 24)
    assert predict(UBIQUITIN, model=model).labelling == "i" * len(UBIQUITIN)


@BOTH_MODELS
def test_both_emre_orientations_rank_highest(model):
    prediction = predict(EMRE, model=model, signal_peptide=False)
    assert {prediction.key, prediction.alternatives[0].key} == {(False, "i", 4), (False, "o", 4)}


def test_default_probabilities_are_ratios_of_path_sums():
    network, prediction = load_model(), predict(GLYCOPHORIN, alternatives=12)
    chain, scores = network.chain, network.scores(GLYCOPHORIN)
    assert len(prediction.alternatives) == 12
    for topology in (prediction, *prediction.alternatives):
        count = kbest.SegmentCount("B" if topology.strands else "M", topology.key[2], topology.labelling[0])
        states = np.array([("barrel" in name or name[0] == "B") == bool(topology.strands) for name in chain.states])
        log_probability = chain.log_likelihood(
            scores, count=count, constraints=np.tile(states, (len(scores), 1))
        ) - chain.log_likelihood(scores)
        assert topology.probability == pytest.approx(np.exp(log_probability), rel=1e-6)


@BOTH_MODELS
@pytest.mark.parametrize("sequence", ["M", "x", "MK", "MB*ZJUO"])
def test_short_and_ambiguous_sequences_have_no_features(model, sequence):
    prediction = predict(sequence, model=model)
    assert len(prediction.labelling) == len(sequence)
    assert not prediction.helices
    assert not prediction.signal_peptide


@BOTH_MODELS
def test_run_of_unknown_residues_is_not_a_helix(model):
    assert predict("X" * 3000, model=model).key[::2] == (False, 0)
    assert not predict(UBIQUITIN + "X" * 100 + UBIQUITIN, model=model).helices
    assert predict(GLYCOPHORIN + "X" * 100, model=model).key == (True, "o", 1)


@pytest.mark.parametrize("sequence", [PNUC, NDUC2, EMRE], ids=["PnuC", "NDUC2", "EmrE"])
def test_rank_1_is_the_most_probable(sequence):
    prediction = predict(sequence)
    probabilities = [topology.probability for topology in (prediction, *prediction.alternatives)]
    assert probabilities == sorted(probabilities, reverse=True)
    assert predict(sequence, alternatives=0).labelling == prediction.labelling


def test_protein_without_a_helix_is_not_dual():
    prediction = predict(PSIF)
    assert (prediction.key, prediction.dual) == ((True, "o", 0), False)


@BOTH_MODELS
def test_chunked_decoding_approximates_unchunked_decoding(model, monkeypatch):
    sequence, options = EMRE * 14, {"model": model, "alternatives": 2, "constraints": {700: "M"}}
    chunked = predict(sequence, **options)
    assert len(chunked.helices) > decoder.MAX_UNCHUNKED_CROSSINGS
    monkeypatch.setattr(decoder, "MAX_UNCHUNKED_CROSSINGS", 1000)
    unchunked = predict(sequence, **options)
    for actual, exact in zip((chunked, *chunked.alternatives), (unchunked, *unchunked.alternatives), strict=True):
        assert (actual.key, actual.probability, actual.labelling[700]) == (exact.key, exact.probability, "M")
    # The identical repeats are nearly tied for which of them lacks a helix.
    agrees = [(a == "M") == (b == "M") for a, b in zip(chunked.labelling, unchunked.labelling, strict=True)]
    assert np.mean(agrees) > 0.9


def test_chunked_decoding_bounds_the_segment_count(monkeypatch):
    counts, annotate = [], kbest.Chain.annotate

    def record_annotate(chain, x, *, count=None, **options):
        counts.append(count.count if count else 0)
        return annotate(chain, x, count=count, **options)

    monkeypatch.setattr(kbest.Chain, "annotate", record_annotate)
    assert len(predict(EMRE * 60).helices) > 200
    assert max(counts) <= decoder.MAX_UNCHUNKED_CROSSINGS


@pytest.mark.parametrize(
    ("sequence", "message"),
    [("ATGgcn" * 200_000, "DNA or RNA"), (b"AUGC" * 100, "DNA or RNA"), ("MK" * 50_001, "at most 100,000")],
    ids=["DNA", "RNA", "long"],
)
def test_nucleotide_or_overlong_sequence_is_rejected(sequence, message):
    with pytest.raises(ValueError, match=message):
        predict(sequence)


def test_length_one_has_two_topologies():
    prediction = predict("M")
    assert sorted(topology.labelling for topology in (prediction, *prediction.alternatives)) == ["i", "o"]
    assert prediction.probability + prediction.alternatives[0].probability == pytest.approx(1)


def test_titin_is_labelled_inside(shared_data):
    titin = "".join((shared_data / "proteins" / "titin.fasta").read_text().splitlines()[1:])
    prediction = predict(titin)
    assert prediction.labelling == "i" * len(titin)
    assert len(prediction.alternatives) == 4


def test_prediction_is_independent_of_case_and_string_type():
    assert predict(EMRE.lower()) == predict(EMRE.encode()) == predict(EMRE)


def test_predictions_pickle_and_serialise():
    prediction = predict(EMRE)
    assert pickle.loads(pickle.dumps(prediction)) == prediction
    record = json.loads(json.dumps(prediction.to_dict()))
    assert Topology.from_labelling(record["labelling"], record["probability"]).key == prediction.key
    assert [other["labelling"] for other in record["alternatives"]] == [t.labelling for t in prediction.alternatives]


@pytest.mark.parametrize("threads", [1, 3])
def test_batch_equals_single(threads):
    sequences, constraints = [EMRE, INSULIN, "M", GLYCOPHORIN] * 3, [{0: "i"}, None, None, {100: "o"}] * 3
    expected = [predict(x, constraints=c, alternatives=2) for x, c in zip(sequences, constraints, strict=True)]
    assert predict_batch(iter(sequences), constraints=constraints, alternatives=2, threads=threads) == expected


def test_chunked_batch_preserves_order_and_error_index():
    sequences = [EMRE[:length] for length in range(10, 81)]
    assert predict_batch(sequences, threads=2) == [predict(sequence) for sequence in sequences]
    sequences[40] = sequences[60] = "MK1"
    with pytest.raises(ValueError, match="input 40: "):
        predict_batch(sequences, threads=2)


def test_batch_reports_invalid_inputs():
    with pytest.raises(ValueError, match=r"input 1: .*position 2"):
        predict_batch([EMRE, "MK1"])
    first, second = predict_batch(["", EMRE], on_error="return")
    assert isinstance(first, ValueError)
    assert second == predict(EMRE)
    with pytest.raises(TypeError, match="list of inputs"):
        predict_batch(EMRE)
    with pytest.raises(TypeError, match="values"):
        predict_batch({"EmrE": EMRE})
    with pytest.raises(ValueError, match="more inputs than constraints"):
        predict_batch([EMRE, EMRE], constraints=[None])


def test_invalid_arguments_raise_errors():
    with pytest.raises(ValueError, match="empty"):
        predict("")
    with pytest.raises(ValueError, match="alternatives"):
        predict(EMRE, alternatives=-1)
    with pytest.raises(kbest.NoPathError):
        predict(EMRE, constraints={10: "i", 11: "o"})
    with pytest.raises(kbest.NoPathError):
        predict(INSULIN, constraints={0: "n"}, signal_peptide=False)


def test_forced_signal_peptide_is_not_dual():
    prediction = predict(EMRE, constraints={0: "n"})
    assert prediction.signal_peptide
    assert not prediction.dual


def test_invalid_label_grammar_is_rejected():
    with pytest.raises(ValueError, match="labels M, i and o"):
        load_model("cpg")
    with pytest.raises(ValueError, match="start in M"):
        load_model(build_toy_model(0, starts=(3, 4)))
    with pytest.raises(ValueError, match="from c to i"):
        load_model(build_toy_model(0, edges=TOY_EDGES | {2: [3, 5]}))
    with pytest.raises(ValueError, match="edges between its barrel states"):
        load_model(build_toy_model(0, edges=TOY_EDGES | {12: [13, 3]}))


def test_models_load_from_files(tmp_path):
    load_model().save(tmp_path / "network.json")
    assert isinstance(load_model(tmp_path / "network.json"), Network)
    assert predict(EMRE, model=tmp_path / "network.json") == predict(EMRE)
    build_toy_model(0).save(tmp_path / "toy.json")
    assert predict(EMRE, model=str(tmp_path / "toy.json")) == predict(EMRE, model=build_toy_model(0))
    with pytest.raises(ValueError, match="not a topology network"):
        Network.load(tmp_path / "toy.json")
