import copy
from importlib import import_module

import numpy as np
import pytest
from topology_proteins import ADK, ALBUMIN, LAT, OMPA, OR1A1

from kbest._engine.support.cpu import AVAILABLE
from kbest.io.fasta import read_fasta
from kbest.topology import Network, Weights, load_model, predict
from kbest.topology._kernels import kernels
from kbest.topology.network import encode_residues


def compute_expected_scores(network, sequence):
    weights, codes, n = network.weights, encode_residues(sequence), len(sequence)
    distances = np.arange(n)[:, None]
    proximities = np.exp(-np.hstack([distances / [2, 8, 25, 80], distances[::-1] / [2, 8, 25, 80]]))
    features = np.hstack([proximities * (proximities > 1e-5), np.full((n, 1), np.log(min(n, 1500) / 300) / 2)])
    np.testing.assert_allclose(kernels.compute_position_features(n), features, rtol=1e-6)
    hidden = weights.residues[codes].astype(float) + features @ weights.places
    for layer, (filters, bias) in enumerate(zip(weights.filters, weights.biases, strict=True)):
        if layer == kernels.CONTEXT_LAYER:
            hidden = hidden + np.concatenate([hidden.mean(axis=0), hidden.max(axis=0)]) @ weights.context
        dilation = 2**layer
        windows = [[hidden[s] if 0 <= s < n else 0 * bias for s in (t - dilation, t, t + dilation)] for t in range(n)]
        hidden = hidden + np.maximum(np.reshape(windows, (n, -1)) @ filters + bias, 0)
    expected = hidden @ weights.output + weights.emissions[codes]
    far = expected[:, network.far_columns]
    retained_fractions = np.maximum(network.far_floors, min(kernels.MAX_FAR_RESIDUES / n, 1))
    expected[:, network.far_columns] = far + (far.mean(axis=1)[:, None] - far) * (1 - retained_fractions)
    expected[kernels.MAX_SIGNAL_LENGTH :, network.chain.columns[np.isin(network.chain.labels, list("nhc"))]] = -np.inf
    return expected


@pytest.mark.parametrize("length", [1, 5, 6, 7, 31, 346, 1730])
def test_network_agrees_with_a_loop_over_residues(length):
    network, sequence = load_model(), ("XB" + OMPA * 5)[:length]
    np.testing.assert_allclose(network.scores(sequence), compute_expected_scores(network, sequence), atol=1e-4)


@pytest.mark.parametrize(("channel_count", "layer_count"), [(1, 4), (5, 1), (17, 12), (48, 4)])
@pytest.mark.parametrize("instruction_set", AVAILABLE)
def test_kernels_support_any_shape(instruction_set, channel_count, layer_count, monkeypatch):
    monkeypatch.setattr("kbest.topology.network.kernels", import_module(f"kbest.topology._kernels.{instruction_set}"))
    default, rng, c = load_model(), np.random.default_rng(0), channel_count
    m = default.weights.output.shape[1]
    shapes = (21, c), (9, c), (layer_count, 3 * c, c), (layer_count, c), (2 * c, c), (c, m), (21, m)
    weights = Weights(*(rng.normal(size=shape) / (2 * c) for shape in shapes))
    network = Network(default.chain, weights, far_columns=default.far_columns)
    for sequence in (OMPA[:3], OMPA[:211]):
        np.testing.assert_allclose(network.scores(sequence), compute_expected_scores(network, sequence), atol=1e-4)


def test_reassigned_weights_of_another_shape_are_rejected():
    network = copy.copy(load_model())
    network.weights = network.weights._replace(biases=network.weights.biases[:1])
    with pytest.raises(ValueError, match="expected 192 float32 values, not 32"):
        network.scores(OMPA)


def test_ompa_is_predicted_as_a_barrel():
    prediction = predict(OMPA)
    assert (prediction.n_terminus, prediction.cleavage, prediction.helices) == ("p", 21, ())
    middles = 32, 59, 73, 101, 117, 146, 159, 186  # a residue in each of its eight strands
    assert all(start <= middle < stop for (start, stop), middle in zip(prediction.strands[:8], middles, strict=True))


def test_olfactory_receptor_has_seven_helices():
    assert predict(OR1A1).key == (False, "o", 7)


def test_regression_proteins_have_the_expected_features(shared_data):
    expected = dict.fromkeys(["OMPF_ECOLI", "LAMB_ECOLI", "BAMA_ECOLI"], (True, False, True))
    expected |= dict.fromkeys(["MGAT1_HUMAN", "DPP4_HUMAN"], (False, True, False))
    expected |= dict.fromkeys(["MDH_ECOLI", "TRXB_ECOLI"], (False, False, False))
    records = (
        record for name in ("ecoli", "human") for record in read_fasta(shared_data / f"proteins/{name}.fasta.gz")
    )
    predictions = {
        name: predict(record.sequence) for record in records if (name := record.id.split("|")[2]) in expected
    }
    assert {name: (p.signal_peptide, bool(p.helices), bool(p.strands)) for name, p in predictions.items()} == expected


@pytest.mark.parametrize("length", [100, 1000, 4000, 30_000])
def test_signal_peptide_is_independent_of_protein_length(length):
    polar = "".join(np.random.default_rng(length).choice(list("DEKRNQSTGP"), length))
    prediction = predict(ALBUMIN[:60] + polar, alternatives=0)
    assert (prediction.key, prediction.cleavage) == ((True, "o", 0), 18)


@pytest.mark.parametrize(("sequence", "key"), [(LAT, (False, "o", 1)), (ADK, (False, "i", 0))], ids=["LAT", "Adk"])
def test_signal_anchor_and_cytosolic_enzyme_have_no_signal_peptide(sequence, key):
    assert predict(sequence).key == key
