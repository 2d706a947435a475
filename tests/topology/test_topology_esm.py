import os
import pickle
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from topology_proteins import ADK, EMRE, GLYCOPHORIN, INSULIN, LAT, OMPA, OR1A1, PERFORIN, UBIQUITIN

from kbest.cli import main
from kbest.topology import load_model, predict, predict_batch
from kbest.topology.language_model import (
    DEFAULT_REVISION,
    DEFAULT_WEIGHTS,
    OVERLAP,
    WINDOW,
    LanguageModel,
    iter_windows,
)
from kbest.topology.network import encode_residues

requires_esm = pytest.mark.skipif(
    not os.environ.get("KBEST_TEST_ESM"), reason="downloads ESM-2: set KBEST_TEST_ESM=1, with torch and transformers"
)


def download_weights():
    """Return the cache directory that contains the pinned revision of ESM-2."""
    hub, names = pytest.importorskip("huggingface_hub"), ("config.json", "model.safetensors")
    paths = [hub.hf_hub_download(DEFAULT_WEIGHTS, name, revision=DEFAULT_REVISION) for name in names]
    return Path(paths[0]).parent


@pytest.mark.parametrize("length", [1, OVERLAP, OVERLAP + 1, WINDOW, WINDOW + 1, 1916, 1917, 34_350])
def test_windows_retain_each_residue_once_with_a_margin(length):
    actual = list(iter_windows(length))
    retained = [range(start, stop)[interval] for start, stop, interval in actual]
    assert [position for interval in retained for position in interval] == list(range(length))
    assert (len(actual) == 1) == (length <= WINDOW)
    for (start, stop, _), interval in zip(actual, retained, strict=True):
        assert stop - start <= WINDOW
        assert start == 0 or interval[0] - start >= OVERLAP // 2
        assert stop == length or stop - interval[-1] > OVERLAP // 2


def test_missing_torch_raises_import_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match="needs the packages torch and transformers"):
        LanguageModel()


def test_missing_directory_raises_value_error(tmp_path):
    with pytest.raises(ValueError, match="nowhere is not a directory"):
        load_model(f"esm:{tmp_path / 'nowhere'}")


@requires_esm
def test_known_proteins_have_the_expected_topology():
    actual = predict_batch([GLYCOPHORIN, INSULIN, UBIQUITIN, OMPA, OR1A1], model="esm", threads=2)
    keys = [(True, "o", 1), (True, "o", 0), (False, "i", 0), (True, "p", 8), (False, "o", 7)]
    assert [prediction.key for prediction in actual] == keys
    assert actual[1].cleavage == 24
    assert [predict(sequence, model="esm").key for sequence in (LAT, ADK)] == [(False, "o", 1), (False, "i", 0)]
    assert not predict("X" * 200, model="esm").helices


@requires_esm
def test_perforin_is_predicted_as_a_hairpin():
    assert predict(PERFORIN, model="esm").key == (True, "op", 2)


@requires_esm
def test_embeddings_match_the_reference_tokenizer():
    transformers = pytest.importorskip("transformers")
    sequence, source = INSULIN + "X", {"pretrained_model_name_or_path": DEFAULT_WEIGHTS, "revision": DEFAULT_REVISION}
    tokens = transformers.AutoTokenizer.from_pretrained(**source)(sequence, return_tensors="pt")
    expected = transformers.EsmModel.from_pretrained(**source)(**tokens).last_hidden_state[0, 1:-1]
    (actual,) = load_model("esm").language_model.embed(encode_residues(sequence))
    np.testing.assert_allclose(actual, expected.detach().numpy(), atol=1e-4)


@requires_esm
def test_cytosolic_protein_longer_than_a_window_is_labelled_inside():
    assert predict(UBIQUITIN * 14, model="esm").labelling == "i" * 14 * len(UBIQUITIN)


@requires_esm
def test_weights_load_from_a_directory(tmp_path, capsys):
    (tmp_path / "emre.fasta").write_text(f">emre\n{EMRE}\n")
    directory = download_weights()
    capsys.readouterr()
    command = ["phobius", "-short", str(tmp_path / "emre.fasta"), "--model"]
    results = [
        (main([*command, model]), *capsys.readouterr()) for model in ("esm", f"esm:{directory}", f"esm:{tmp_path}")
    ]
    assert results[0] == results[1]
    assert (results[0][0], results[0][1].split()[-3], results[0][2]) == (0, "4", "")
    assert results[2][0] == 1
    assert f"cannot load ESM-2 from {tmp_path}" in results[2][2]


@requires_esm
@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("byte_count", [0, 1000, 100_000])
def test_truncated_weights_file_raises_os_error(tmp_path, name, byte_count):
    directory = download_weights()
    shutil.copy(directory / "config.json", tmp_path)
    with (directory / "model.safetensors").open("rb") as file:
        (tmp_path / name).write_bytes(file.read(byte_count))
    with pytest.raises(OSError, match=r"(?s)cannot load ESM-2 from .*truncated"):
        load_model(f"esm:{tmp_path}")


@requires_esm
@pytest.mark.parametrize("setting", ["autocast", "device", "dtype"])
def test_torch_settings_of_the_caller_do_not_change_the_embeddings(setting):
    torch = pytest.importorskip("torch")
    (expected,) = load_model("esm").language_model.embed(encode_residues(EMRE))
    with ExitStack() as stack:
        if setting == "autocast":
            stack.enter_context(torch.autocast("cpu"))
        elif setting == "device":
            torch.set_default_device("meta")
            stack.callback(torch.set_default_device, None)
        else:
            torch.set_default_dtype(torch.bfloat16)
            stack.callback(torch.set_default_dtype, torch.float32)
        (actual,) = LanguageModel().embed(encode_residues(EMRE))
    np.testing.assert_array_equal(actual, expected)


@requires_esm
def test_pickle_excludes_the_language_model_weights():
    stored = pickle.dumps(load_model("esm"))
    assert len(stored) < 4_000_000
    assert b"kbest.topology." not in stored
    assert predict(EMRE, model=pickle.loads(stored)).labelling == predict(EMRE, model="esm").labelling
