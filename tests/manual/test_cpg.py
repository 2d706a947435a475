import runpy
from pathlib import Path

import numpy as np
import pytest

import kbest
from kbest.cli import main

SCRIPT = Path(__file__).parents[2] / "scripts" / "train_cpg.py"


def generate_dna(seed, length, cpg_rate):
    """Return random DNA whose only CpGs are inserted at `cpg_rate`."""
    rng = np.random.default_rng(seed)
    text = "".join(rng.choice(list("ACGT"), length)).replace("CG", "CA")
    return "".join("CG" if rng.random() < 2 * cpg_rate else text[i : i + 2] for i in range(0, length, 2))


BACKGROUND = generate_dna(0, 2000, 0.005)
ISLAND = generate_dna(1, 1000, 0.11)


@pytest.fixture(scope="module")
def model():
    return kbest.load("cpg")


def test_decode_command_reports_the_island_and_excludes_the_gap(tmp_path, capsys):
    (tmp_path / "in.fa").write_text(f">chr\n{BACKGROUND}{ISLAND}{BACKGROUND}{'N' * 5000}{BACKGROUND.lower()}")
    assert main(["decode", "cpg", str(tmp_path / "in.fa"), "--label", "+", "--format", "bed"]) == 0
    name, start, stop, label = capsys.readouterr().out.split()
    assert (name, label) == ("chr", "+/1")
    assert [int(start), int(stop)] == pytest.approx([2000, 3000], abs=100)


@pytest.mark.parametrize("gap", ["N" * 20, "n" * 150, "N" * 5000], ids=len)
def test_all_paths_label_exactly_the_gap_as_n(model, gap):
    paths = model.decode(ISLAND + gap + ISLAND, 100)
    assert len(paths) == 100
    for path in paths:
        assert [segment for segment in path.segments if segment[0] == "N"] == [("N", 1000, 1000 + len(gap))]
        assert all(stop <= 1000 or start >= 1000 + len(gap) for start, stop in path.differences)


@pytest.mark.parametrize("uncalled", ["N", "nnn"])
def test_short_run_of_n_does_not_split_an_island(model, uncalled):
    assert set(model.decode(ISLAND + uncalled + ISLAND)[0].labelling[100:-100]) == {"+"}
    assert "+" not in model.decode(BACKGROUND + uncalled + BACKGROUND)[0].labelling


def test_all_n_input_has_one_path(model):
    assert [path.labelling for path in model.decode("N" * 1000, 10)] == ["N" * 1000]


def test_other_ambiguity_codes_are_neither_gaps_nor_islands(model):
    assert set(model.decode(BACKGROUND + "RYSWKMBDHVu" + BACKGROUND)[0].labelling) == {"-"}
    either = np.logaddexp(model.log_likelihood("ACAT"), model.log_likelihood("ACGT"))
    assert model.log_likelihood("ACRT") == pytest.approx(either)


def test_training_script_reproduces_the_bundled_model_and_generalizes(model, shared_data):
    script = runpy.run_path(str(SCRIPT))
    regions = [script["read_region"](bed) for bed in sorted((shared_data / "dna").glob("*.cpg.bed"))]
    np.testing.assert_allclose(script["train_model"](regions).transitions, model.transitions, rtol=1e-9)
    for training_region, test_region in [regions, regions[::-1]]:
        _, _, f1 = script["evaluate_model"](script["train_model"]([training_region]), test_region)
        assert f1 >= 0.8
