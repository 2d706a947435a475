import json
import re
from pathlib import Path

import numpy as np
import pytest

import kbest
from kbest.topology import Network, load_model, predict

VERSION_1 = Path(__file__).parents[1] / "data" / "network-version-1.json"


def test_version_1_file_loads():
    """Never rewrite this file. Its weights add 0.5 to M everywhere, and 2 more at a leucine."""
    network = load_model(VERSION_1)
    np.testing.assert_array_equal(network.scores("KLK"), [[0, 0.5, 0], [0, 2.5, 0], [0, 0.5, 0]])
    assert predict("KLLLK", model=network).helices[0] == (1, 4)


def test_version_2_file_loads():
    """Never rewrite this file. Its columns are M, i and o; i has 1 more everywhere, and retains 3/4 of that offset."""
    network = load_model(VERSION_1.with_name("network-version-2.json"))
    np.testing.assert_array_equal(network.scores("KL" * 200)[:2], [[0.5, 0.875, 0.25], [2.5, 0.875, 0.25]])
    assert predict("KLLLK", model=network).labelling == "iMMMi"


@pytest.mark.parametrize("name", ["network.json", "network.json.gz"])
def test_save_and_load_round_trip(tmp_path, name):
    load_model(VERSION_1).save(tmp_path / name)
    assert predict("KLLLK", model=tmp_path / name) == predict("KLLLK", model=VERSION_1)


def test_save_preserves_silent_states(tmp_path):
    sources, targets = [0, 0, 3, 1, 1, 2], [0, 3, 1, 1, 2, 2]
    ends = {"start": [0, -np.inf, 0, -np.inf], "end": [0, -np.inf, 0, -np.inf]}
    chain = kbest.Chain.from_edges(
        sources, targets, np.zeros(6), n_states=4, silent=np.arange(4) == 3, labels=[*"iMo", None], **ends
    )
    weights = load_model(VERSION_1).weights
    wider = {name: np.pad(getattr(weights, name), ((0, 0), (0, 1))) for name in ("output", "emissions")}
    Network(chain, weights._replace(**wider)).save(tmp_path / "network.json")
    assert predict("KLLLK", model=tmp_path / "network.json").labelling == "iMMMo"


def test_failed_save_preserves_the_existing_file(tmp_path):
    network, path = load_model(VERSION_1), tmp_path / "network.json"
    path.write_text("old")
    network.weights.output[0, 0] = np.nan
    with pytest.raises(ValueError, match="JSON"):
        network.save(path)
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "kbest-topology-network-3"}, "upgrade kbest"),
        ({"far_columns": [3]}, '"far_columns" must be in the range 0 to 2'),
        ({"projection": [[0, 0]]}, '"projection" must have the shape (1, 1)'),
        ({"biases": None}, "lacks the key 'biases'"),
        ({"biases": [[0, 0]]}, '"biases" must have the shape (1, 1)'),
        ({"output": [["a"]]}, '"output" must be an array'),
        ({"output": [[0, 1e99, 0]]}, '"output" must be finite'),
        ({"filters": [[[0]] * 3] * 60}, "1 to 12 layers"),
        ({"start": {"7": 0}}, '"start" must map'),
        ({"edges": [[0], [1]]}, "three lists"),
        ({"labels": ["i", "o", "M"]}, "may not"),
        ({"labels": ["i", "o"]}, "labels"),
    ],
)
def test_invalid_file_raises_a_descriptive_error(tmp_path, change, message):
    document = json.loads(VERSION_1.read_text()) | change
    (tmp_path / "bad.json").write_text(json.dumps({key: value for key, value in document.items() if value}))
    with pytest.raises(ValueError, match=re.escape(message)):
        load_model(tmp_path / "bad.json")


def test_truncated_file_error_includes_the_path(tmp_path):
    (tmp_path / "cut.json").write_bytes(VERSION_1.read_bytes()[:200])
    with pytest.raises(ValueError, match=r"cut\.json: corrupt or truncated"):
        Network.load(tmp_path / "cut.json")
