"""Runs the script for the thesis's experiments on a few synthetic proteins."""

import gzip
import importlib
import sys
from pathlib import Path

import numpy as np
import pytest

import kbest
from kbest.topology import bbm_correct, phobius_correct

SCRIPTS = Path(__file__).resolve().parents[2] / "scripts" / "membrane"
HELIX = "LLAVILGAFVLIALFGVILW"
SEQUENCE = "MKRKS" + HELIX + "DGSNE" + HELIX + "RKRKA"
TRUTH = "i" * 7 + "M" * 19 + "o" * 4 + "M" * 20 + "i" * 5


@pytest.fixture
def import_script(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    return importlib.import_module


def test_correctness_matches_the_measures_of_each_path(import_script):
    model = kbest.load("membrane")
    result = import_script("thesis_measurements").measure_protein(model, SEQUENCE, TRUTH, seed=0)
    correctness = [
        [*(bbm_correct(labelling, TRUTH, tau) for tau in range(6)), phobius_correct(labelling, TRUTH)]
        for labelling in model.decode(SEQUENCE, 1000).labellings
    ]
    for k, top in result.top.items():
        assert top.any_correct.tolist() == np.any(correctness[:k], axis=0).tolist()
    assert result.top[1].any_correct.sum() < result.top[1000].any_correct.sum()


def test_only_the_missing_hmms_are_trained(import_script, tmp_path, monkeypatch):
    train, seeds = import_script("train"), []
    monkeypatch.setattr(train, "select_training_set", lambda *_: [])
    monkeypatch.setattr(train, "select_network_training_set", lambda *_: [])
    monkeypatch.setattr(train, "compute_family_sizes", lambda *_: {})
    monkeypatch.setattr(train, "train_hmm", lambda model, examples, seed: seeds.append(seed) or model)
    kbest.load("membrane").save(tmp_path / "hmm-fold1.json")
    import_script("thesis").load_held_out_models(tmp_path, tmp_path)
    assert seeds == [0, 2, 3, 4, 5]
    assert {path.name for path in tmp_path.iterdir()} == {f"hmm-{name}.json" for name in train.RUNS}


def test_command_writes_every_table_and_figure(import_script, tmp_path, monkeypatch):
    thesis, model = import_script("thesis"), kbest.load("membrane")
    labels = TRUTH.translate(str.maketrans("ioM", "12H"))
    signal_record = f">a\nMKWVTFISLLFLFSSAYS{'DGSNE' + HELIX}RK\n{'S' * 18}22222{'H' * 20}11\n"
    folds = [signal_record, f">b\n{SEQUENCE}\n{labels}\n", ">c\nMKDE\n1111\n", "", ""]
    for directory in ("topology", "proteins"):
        (tmp_path / directory).mkdir()
    for fold, text in enumerate(folds):
        (tmp_path / "topology" / f"tmbed-fold{fold}.3line.gz").write_bytes(gzip.compress(text.encode()))
    duals = "".join(f">sp|{accession}|\n{SEQUENCE[:35]}\n" for accession in thesis.DUAL_PROTEINS.values())
    (tmp_path / "proteins" / "dual-topology.fasta").write_text(duals)
    for name in import_script("train").RUNS:
        model.save(tmp_path / f"hmm-{name}.json")
    # Rendering seven figures would take longer than all the other topology tests.
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda _, path, **__: path.touch())
    monkeypatch.setattr(sys, "argv", ["thesis.py", str(tmp_path), str(tmp_path), str(tmp_path / "out")])

    thesis.main()

    tables = (tmp_path / "out" / "tables.md").read_text()
    for number in ["5.1", "5.2", "5.5", "5.6", "5.7", "6.1", "6.2", "6.3", "6.6", "6.7"]:
        assert f"## Table {number}" in tables
    assert "data set II: proteins right, of 1\n" in tables
    figures = sorted(path.stem.removeprefix("figure-") for path in (tmp_path / "out").glob("*.png"))
    assert figures == ["5.3", "5.4", "5.5", "6.1", "6.2", "6.3", "6.4"]
