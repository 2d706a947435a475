import importlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import kbest
from kbest.topology import LABELS, Network, load_model, predict
from kbest.topology.network import Weights

SEQUENCE = "MKRSTEDKRG" + "LLIVAFLLGVIALWLVFAGI" + "SNDPEG" + "WIALLVFGAMILVGLYLLV" + "RRKKEASDQ"
TRUTH = "???iiiiiii" + "M" * 20 + "o" * 6 + "M" * 19 + "iiiiii???"


@pytest.fixture
def scripts(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).resolve().parents[2] / "scripts" / "membrane")
    names = "architecture", "calibration", "ensembles", "proteins", "homology", "targets", "training_examples"
    return SimpleNamespace(**{name: importlib.import_module(name) for name in names})


def test_bundled_hmm_matches_the_script_architecture(scripts):
    built, bundled = scripts.architecture.build_untrained_hmm(), kbest.load("membrane")
    assert (built.states, built.labels) == (bundled.states, bundled.labels)
    assert set(zip(*built.edges, strict=True)) == set(zip(*bundled.edges, strict=True))


def test_calibrated_network_predicts_with_the_signal_offset(scripts):
    odds = []
    for offset in (0, 1):
        network = scripts.calibration.Calibration(scale=0.9, signal=offset).apply(load_model())
        probability = predict(SEQUENCE, model=network).signal_probability
        odds.append(probability / (1 - probability))
    assert odds[1] / odds[0] == pytest.approx(np.e)


@pytest.mark.parametrize("loose", [False, True])
def test_label_mask_allows_only_the_true_topology(scripts, loose):
    model = scripts.architecture.build_untrained_hmm()
    allowed = scripts.targets.build_label_mask(scripts.proteins.Protein("p", SEQUENCE, TRUTH, "tmbed"), loose=loose)
    mask = allowed[:, [LABELS.index(label) for label in model.labels]]
    joint = model.segment_counts(SEQUENCE, "M", constraints=mask, by_first_label=True)
    assert joint[model.label_names.index("i"), 2] == pytest.approx(1)


def test_barrel_mask_allows_only_the_true_strand_count(scripts):
    chain, truth = scripts.architecture.build_untrained_chain(), "?" * 30 + ("B" * 9 + "o" * 6 + "B" * 11 + "iii") * 2
    protein = scripts.proteins.Protein("p", "A" * len(truth), truth, "tmbed")
    mask = scripts.training_examples.make_examples([protein], {}, chain)["p"].mask
    assert chain.segment_counts(np.zeros(mask.shape), "B", constraints=mask)[4] == pytest.approx(1)


def test_hairpin_example_requires_hairpin_states(scripts):
    truth = "?" * 10 + "o" * 20 + "B" * 9 + "iiii" + "B" * 8 + "o" * 20
    proteins = [scripts.proteins.Protein("p", "A" * len(truth), truth, "tmbed")]
    assert not scripts.training_examples.make_examples(proteins, {}, scripts.architecture.build_untrained_chain())
    chain = scripts.architecture.build_untrained_chain(hairpin=True)
    mask = scripts.training_examples.make_examples(proteins, {}, chain)["p"].mask
    best = chain.decode(np.zeros(mask.shape), constraints=mask)[0]
    assert [label for label, _, _ in best.segments][-5:] == list("oBpBo")


def test_remove_hairpin_gives_the_default_graph_and_preserves_scores(scripts):
    full_network = Network.load(Path(kbest.__file__).parent / "topology" / "esm.json")
    assert full_network.chain.states == scripts.architecture.build_untrained_chain(hairpin=True).states
    teacher, student = importlib.import_module("distillation").remove_hairpin(full_network), load_model().chain
    np.testing.assert_array_equal(teacher.chain.edges, student.edges)
    np.testing.assert_array_equal(teacher.chain.columns, student.columns)
    embeddings = (
        np.random.default_rng(0).normal(0, 0.2, (len(SEQUENCE), len(full_network.projection))).astype(np.float32)
    )
    full_network.language_model = teacher.language_model = SimpleNamespace(embed=lambda codes: [embeddings])
    scores = teacher.scores(SEQUENCE)
    np.testing.assert_allclose(scores, full_network.scores(SEQUENCE)[:, : scores.shape[1]], atol=1e-4)


@pytest.mark.parametrize("width", [None, 5], ids=["default", "with embeddings"])
def test_trainable_network_matches_exported_loss_and_finite_differences(scripts, width):
    torch = pytest.importorskip("torch", reason="training needs PyTorch")
    torch.manual_seed(0)
    training, chain = importlib.import_module("train_network"), scripts.architecture.build_untrained_chain()
    tails = {"short": 0, "long": 300}
    proteins = [
        scripts.proteins.Protein(name, SEQUENCE + "S" * n, TRUTH + "i" * n, "tmbed") for name, n in tails.items()
    ]
    examples = list(scripts.training_examples.make_examples(proteins, {}, chain).values())
    for example in examples if width else []:
        example.embeddings = np.random.default_rng(0).normal(1, 2, (len(example.codes), width)).astype(np.float32)
    trainable = training.TrainableNetwork(
        chain, scripts.training_examples.TrainingConfig({}, 1, 8, 5, 0, 0, 0, 0), examples
    ).eval()
    trainable.output.data *= 20

    def compute_loss():
        network, total = trainable.to_network(), 0
        embeddings = {len(example.codes): [example.embeddings] for example in examples}
        network.language_model = SimpleNamespace(embed=lambda codes: embeddings[len(codes)])
        for example in examples:
            x = network.scores(example.protein.sequence)
            total += network.chain.log_likelihood(x) - network.chain.log_likelihood(x, constraints=example.mask)
        return total

    assert trainable.backward([training.AugmentedExample(e, 1.0, e.codes, e.mask) for e in examples]) == pytest.approx(
        compute_loss(), rel=1e-4
    )
    for name, parameter in trainable.named_parameters():
        if name != "uniprot":
            norm = float(parameter.grad.norm())
            parameter.data += 1e-3 * parameter.grad / norm
            increased_loss = compute_loss()
            parameter.data -= 2e-3 * parameter.grad / norm
            assert (increased_loss - compute_loss()) / 2e-3 == pytest.approx(norm, rel=0.05), name


def test_training_set_excludes_homologs_of_the_held_out_fold(scripts, shared_data, tmp_path):
    held_out, retained = (scripts.proteins.read_fold(shared_data, fold)[0].id for fold in (0, 1))
    (tmp_path / "relatives.tsv").write_text(f"{held_out}\t1afoA\n{retained}\t1b9uA\nsp|P69937|GDX_ECOLI\t1c17M\n")
    (tmp_path / "dual-relatives.tsv").write_text("")
    proteins = scripts.homology.select_training_set(shared_data, tmp_path, 0)
    assert {protein.fold for protein in proteins} == {1, 2, 3, 4, None}
    assert {"1afoA", "1b9uA", "1c17M"} & {protein.id for protein in proteins} == {"1b9uA"}


def test_average_networks_returns_the_mean_scores(scripts):
    rng, chain = np.random.default_rng(0), scripts.architecture.build_untrained_chain()
    c, m, embeddings = 4, chain.columns.max() + 1, rng.normal(size=(len(SEQUENCE), 5)).astype(np.float32)
    shapes = (21, c), (9, c), (5, 3 * c, c), (5, c), (2 * c, c), (c, m), (21, m)
    members = [
        Network(chain, Weights(*(rng.normal(0, 0.3, shape) for shape in shapes)), projection=rng.normal(size=(5, c)))
        for _ in range(3)
    ]
    joined = scripts.ensembles.average_networks(members)
    for network in (*members, joined):
        network.language_model = SimpleNamespace(embed=lambda codes: [embeddings])
    expected = np.mean([member.scores(SEQUENCE) for member in members], axis=0)
    np.testing.assert_allclose(joined.scores(SEQUENCE), expected, atol=1e-4)


def test_self_distillation_has_zero_gradient(scripts):
    torch = pytest.importorskip("torch", reason="training needs PyTorch")
    torch.manual_seed(0)
    training, distillation = map(importlib.import_module, ("train_network", "distillation"))
    protein = scripts.proteins.Protein("p", SEQUENCE, "?" * len(SEQUENCE), "ecoli")
    distillation_target = distillation.create_distillation_example(load_model(), protein)
    assert distillation_target.group == ("distilled", "helical")
    config = scripts.training_examples.TrainingConfig({}, 1, 8, 5, 0, 0, 0, 0)
    trainable = training.TrainableNetwork(
        scripts.architecture.build_untrained_chain(), config, [distillation_target]
    ).eval()

    def compute_gradient_norms(example):
        trainable.zero_grad()
        trainable.backward([training.AugmentedExample(example, 2.0, example.codes, None)])
        return np.array([float(parameter.grad.norm()) for parameter in (trainable.output, trainable.edges)])

    assert (
        compute_gradient_norms(distillation.create_distillation_example(trainable.to_network(), protein))
        < 1e-3 * compute_gradient_norms(distillation_target)
    ).all()


def test_distillation_set_excludes_homologs_of_the_held_out_fold(scripts, shared_data, tmp_path):
    held_out, retained = (scripts.proteins.read_fold(shared_data, fold)[0] for fold in (0, 1))
    (tmp_path / "bacterial-relatives.tsv").write_text(f"{held_out.id}\ta\n{retained.id}\tb\n")
    for table in "membrane-relatives", "dual-relatives", "families":
        (tmp_path / f"{table}.tsv").write_text("")
    sequences = {"a": "MA", "b": "MC", "copy": held_out.sequence}
    candidates = [scripts.proteins.Protein(name, x, "?" * len(x), "ecoli") for name, x in sequences.items()]
    assert [
        student.id for student in scripts.homology.select_distillation_set(shared_data, tmp_path, 0, candidates)
    ] == ["b"]
