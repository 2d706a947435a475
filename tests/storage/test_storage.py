import copy
import gzip
import json
import math
import random
import re
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

import kbest
from kbest import HMM, Chain, Tying, storage
from kbest.building.block_model import parse_block_model
from kbest.emissions import Gaussian, GaussianMixture, Markov, Poisson

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
BLOCKS = """\
# Modèle \x85 à tester { ;
header { alphabet ACGT; wildcards N; }
begin { trans hub: 0.25 rich: 0.75: 12; type 0; letter NULL; end 0; }
poor {
  trans poor hub; tied_trans rich;   # a forward reference
  only A:0.4:7 T:0.600001:9; label -;
}
rich { trans rich: 0.9 twin: 0.1; only A:0.1 C:0.4 G:0.4 T:0.1; label +; end 0; }
twin{trans hub:1 rich:0;tied_letter rich;label +;fix_trans 1;}
hub { type 0; letter NULL; trans poor: 0.5 rich: 0.5; end 0; }
"""


def create_models():
    rng = np.random.default_rng(0)
    matrix = rng.dirichlet(np.ones(3), 3)
    matrix[0] = [0, 1 / 3, 2 / 3]
    emissions = rng.dirichlet(np.ones(4), 3)
    scores = rng.normal(size=(4, 3, 3))
    scores[:, 0, 1] = scores[2, 1, 1] = -np.inf
    silent = np.array([False, True, False])
    names = ['a"\t\\', "é\u2028😀", "-inf"]
    return {
        "default": HMM(matrix, emissions),
        "names": HMM(matrix, emissions, alphabet=["to", "be", "or", "ö"], labels=names, states=names[::-1]),
        "scipy": HMM(scipy.sparse.csr_array(matrix), emissions, final=[True, False, True], labels=[7, 7, 9]),
        "edges": HMM(kbest.SparseTransitions(*matrix.nonzero(), matrix[matrix > 0]), emissions, alphabet="wxyz"),
        "tied": HMM(
            [[0.5, 0.25, 0], [0.5, 0, 0.5], [0.25, 0, 0.5]],
            [emissions[0], np.zeros(4), emissions[0]],
            [1, 0, 5e-324],
            end=[0.25, 0, 0.25],
            alphabet=kbest.DNA,
            silent=silent,
            labels=["p", None, "q"],
            tying=Tying([[0, 2]], [[(0, 0), (2, 2)]], [0], [(-1, 0), (1, 0)]),
        ),
        "gaussian": HMM(matrix, Gaussian(emissions[:, :2], covariances=[[2, 0.1], [0.1, 1]]), silent={0}),
        "mixture": HMM(matrix, GaussianMixture(emissions, -emissions, variances=emissions)),
        "poisson": HMM(matrix, Poisson([0, 2.5, 2.5]), tying=Tying([[1, 2]])),
        "markov": HMM(matrix, Markov(rng.dirichlet([1, 1], (3, 4))), alphabet=kbest.Alphabet("xy", {"n": "xy"})),
        "column names": HMM(matrix, Poisson(emissions[:, :2]), column_names=["b", "é"]),
        "columns": Chain(scores[2], columns=[4, 0, 4]),
        "chain": Chain(scores[2], [0, -np.inf, 1e30], end=[-np.inf, -0.0, 2], silent=silent),
        "steps": Chain(scores, labels="ppq"),
        "no steps": Chain(scores[:0]),
        "from edges": Chain.from_edges([2, 0], [0, 1], [0.5, -1], n_states=4),
        "edge steps": Chain.from_edges([2, 0], [0, 1], scores[:, 1, :2], n_states=3),
    }


def to_comparable(value):
    if scipy.sparse.issparse(value):
        return "scipy", to_comparable(value.toarray())
    if isinstance(value, kbest.SparseTransitions):
        return sorted(zip(*(column.tolist() for column in value), strict=True))
    return (value.shape, value.tobytes()) if isinstance(value, np.ndarray) else value


def get_arguments(model):
    names = ["transitions", "start", "end", "silent", "labels", "states"]
    if isinstance(model, HMM):
        names += ["emissions", "final", "alphabet", "tying", "edge_probabilities", "column_names"]
    else:
        names += ["edge_scores", "columns"]
    return (
        type(model),
        list(map(to_comparable, model.edges)),
        {name: to_comparable(getattr(model, name)) for name in names},
    )


def load_text(tmp_path, text, encoding="utf-8"):
    (tmp_path / "model").write_bytes(text.encode(encoding))
    return kbest.load(tmp_path / "model")


@pytest.mark.parametrize("name", create_models())
@pytest.mark.parametrize("file_name", ["model.json", "model.json.gz"])
def test_save_and_load_preserve_every_argument_bitwise(name, file_name, tmp_path):
    model = create_models()[name]
    model.save(tmp_path / file_name)
    assert get_arguments(kbest.load(str(tmp_path / file_name))) == get_arguments(model)


def test_files_are_strict_json_with_equal_rows_stored_once():
    for model in create_models().values():
        assert json.loads(storage.dumps(model), parse_constant=pytest.fail) == storage.to_document(model)
    assert storage.to_document(create_models()["tied"])["emission_row"] == [0, 1, 0]


def test_version_1_files_load():
    """Never regenerate these files: they represent the files that users have."""
    hmm = kbest.load(DATA_DIRECTORY / "hmm-version-1.json")
    assert hmm.log_likelihood("aR") == pytest.approx(math.log(0.1 * 0.5 * 0.4 * 0.25 * (1 + 0.25 + 0.25)))
    assert hmm.tying == Tying([[0, 2]], [[(0, 0), (2, 2)]], [0], [(1, 0)])
    assert (hmm.states, hmm.labels) == (("left", "hub", "right"), ("p", None, "q"))
    chain = kbest.load(DATA_DIRECTORY / "chain-version-1.json")
    assert chain.decode(np.zeros((3, 2)), 9).scores.tolist() == [4.5, -0.25]


def test_version_2_files_load():
    """Never regenerate these files."""
    hmm = kbest.load(DATA_DIRECTORY / "gaussian-version-2.json")
    assert hmm.emissions == Gaussian([[0, 1], [5, 6]], variances=[1, 4])
    assert hmm.log_likelihood([[0, 1]]) == pytest.approx(-math.log(math.tau))
    assert kbest.load(DATA_DIRECTORY / "columns-version-2.json").decode([[0, 9, 1]], 9).scores.tolist() == [1, 0]


def test_lowest_sufficient_version_is_written():
    documents = {name: storage.to_document(model) for name, model in create_models().items()}
    versions = {name: document["version"] for name, document in documents.items() if document["version"] != 1}
    assert versions == {"gaussian": 2, "mixture": 2, "poisson": 2, "markov": 2, "columns": 2, "column names": 3}
    for name, key in ("columns", "columns"), ("column names", "column_names"):
        with pytest.raises(ValueError, match=f"unknown key '{key}'"):
            storage.from_document(documents[name] | {"version": versions[name] - 1})


@pytest.mark.parametrize(
    ("family", "message"),
    [
        ({"name": "os.system"}, "name must be one of"),
        ({"name": "poisson"}, '"rates" is missing'),
        ({"name": "poisson", "rates": [1, 2, 3], "means": [1]}, "unknown key 'means'"),
        ({"name": "poisson", "rates": [[1], [2, 3], [4]]}, "entry 1 has 2 values"),
        ({"name": "poisson", "rates": [1, 2]}, "2 states.*3"),
        ({"name": "gaussian", "means": [1, 2, 3], "variances": [1, 0, 1]}, "must be positive"),
    ],
)
def test_invalid_family_error_names_the_cause(family, message):
    with pytest.raises(ValueError, match=message):
        storage.from_document(storage.to_document(create_models()["poisson"]) | {"family": family})


def test_documented_examples_load(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "model-format.md").read_text(encoding="utf-8")
    texts = re.findall(r"^```(?:json)?\n([{h].*?)^```", page, re.DOTALL | re.MULTILINE)
    assert [load_text(tmp_path, text).states for text in texts] == [("fair", "bent"), ("rich", "poor")]


def test_load_ignores_byte_order_mark_and_crlf(tmp_path):
    model = create_models()["tied"]
    text = "\n" + storage.dumps(model).replace("\n", "\r\n")
    assert get_arguments(load_text(tmp_path, text, "utf-8-sig")) == get_arguments(model)


def test_failed_save_preserves_the_existing_file(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError("disk full")

    (tmp_path / "model.json").write_text("old")
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(OSError, match="disk full"):
        create_models()["default"].save(tmp_path / "model.json")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_load_resolves_bundled_names_only_for_strings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    create_models()["default"].save("membrane")
    assert kbest.load("membrane").alphabet == kbest.PROTEIN
    assert kbest.load(Path("membrane")).n_states == kbest.load("./membrane").n_states == 3
    with pytest.raises(FileNotFoundError, match="membrane"):
        kbest.load("membrain")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 4, "novelty": 1}, "version is 4.*upgrade"),
        ({"format": "other"}, "not a kbest model"),
        ({"lables": []}, "unknown key 'lables'"),
        ({"start": [1, 0]}, '"start": expected 3 numbers'),
        ({"start": [1, 0, "0"]}, "\"start\": expected numbers, not '0'"),
        ({"start": [10**400, 0, 0]}, "too large"),
        ({"start": [1, 1, 0]}, "start"),
        ({"transitions": [[0, 3, 1]]}, "3 is not from 0 to 2"),
        ({"transitions": [[0, -1, 1]]}, "-1 is not from 0 to 2"),
        ({"transitions": [[0, 1, 1], [0, 1, 1]]}, "0 -> 1 appears twice"),
        ({"tying": {"emissions": [[0, 5]]}}, "state 5"),
    ],
)
def test_invalid_document_error_names_the_cause(change, message, tmp_path):
    with pytest.raises(ValueError, match=f"model: .*{message}"):
        load_text(tmp_path, json.dumps(storage.to_document(create_models()["tied"]) | change))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a model"),
        (">a\nACGT\n", "FASTA"),
        ("{\0}\0", "UTF-16"),
        ("some notes", "line 1: expected a model"),
        ('{\n"format": ', "line 2"),
        ('{"version": 1, "version": 2}', "twice"),
        pytest.param("[" * 200_000, "nested|line 1", id="nested"),
    ],
)
def test_non_model_file_error_names_the_cause(text, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load_text(tmp_path, text)


def test_small_file_cannot_cause_a_large_allocation(tmp_path):
    m = 30_000
    chain = {
        "format": "kbest-model",
        "version": 1,
        "type": "chain",
        "states": list(range(m)),
        "transitions": [],
    }
    assert storage.from_document(chain).transitions is None
    with pytest.raises(ValueError, match="steps"):
        storage.from_document(chain | {"steps": 10**12})
    with pytest.raises(ValueError, match="would expand"):
        storage.from_document(chain | {"type": "hmm", "emissions": [[1 / m] * m], "emission_row": [0] * m})
    alphabet = {"symbols": ["a"], "ambiguity": {str(code): "a" for code in range(m)}}
    with pytest.raises(ValueError, match="ambiguity"):
        storage.from_document(chain | {"type": "hmm", "emissions": [[1]] * m, "alphabet": alphabet})
    (tmp_path / "bomb.gz").write_bytes(gzip.compress(b" " * (1 << 20)) * 64)
    with pytest.raises(ValueError, match=r"size exceeds [\d,]+ bytes"):
        kbest.load(tmp_path / "bomb.gz")


def test_mutated_document_loads_or_raises_value_error():
    rng = random.Random(0)
    invalid_values = [
        None,
        True,
        -1,
        0,
        1,
        2,
        10**30,
        0.5,
        -0.5,
        math.nan,
        math.inf,
        "",
        "a",
        "-inf",
        [],
        [[]],
        [0],
        {},
    ]
    documents = [storage.to_document(model) for model in create_models().values()]
    error_count = 0
    for _ in range(2500):
        document = container = copy.deepcopy(rng.choice(documents))
        while True:
            key = rng.choice(list(container) if isinstance(container, dict) else range(len(container)))
            if not (isinstance(container[key], dict | list) and container[key]) or rng.random() < 0.25:
                break
            container = container[key]
        if rng.random() < 0.2:
            del container[key]
        else:
            container[key] = rng.choice(invalid_values)
        try:
            model = storage.from_document(document)
        except ValueError:
            error_count += 1
        else:
            assert get_arguments(storage.from_document(storage.to_document(model))) == get_arguments(model)
    assert 1000 < error_count < 2500


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_block_syntax_loads_with_any_line_ending(newline, tmp_path):
    hmm = load_text(tmp_path, BLOCKS.replace("\n", newline), "latin-1")
    assert (hmm.states, hmm.labels) == (("poor", "rich", "twin", "hub"), ("-", "+", "+", None))
    assert hmm.start.tolist() == [0, 0.75, 0, 0.25]
    assert hmm.transitions.tolist() == [[0.9, 0, 0, 0.1], [0, 0.9, 0.1, 0], [0, 0, 0, 1], [0.5, 0.5, 0, 0]]
    assert hmm.emissions[0] == pytest.approx([0.4, 0, 0, 0.6], abs=1e-6)
    assert hmm.final.tolist() == [True, False, True, False]
    assert hmm.tying == Tying([[1, 2]], [[(0, 0), (1, 1)], [(0, 3), (1, 2)]], [], [(2, 1), (2, 3)])
    assert hmm.log_likelihood("cN") == pytest.approx(math.log((0.75 + 0.25 * 0.5) * 0.4 * 0.1))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("tied_trans rich", "tied_trans poor", "line 5: 'poor' is tied to itself"),
        ("tied_letter rich", "tied_letter nobody", "line 9: the state 'nobody' is undefined"),
        ("trans poor hub", "trans poor", "line 5: 1 transitions are tied to the 2 of 'rich'"),
        ("twin: 0.1", "twin: 0.2", "line 8: the probabilities sum to 1.1"),
        ("twin: 0.1", "twin: x", "line 8: expected a number"),
        ("twin: 0.1", "twine: 0.1", "line 8: the transition target 'twine' is undefined"),
        ("label -;", "order 2;", "line 6: unknown statement 'order'"),
        ("label -;\n}", "label -;", "line 4: the block 'poor' has no closing brace"),
        ("twin{", "rich{", "line 9: 'rich' was already defined on line 8"),
        ("C:0.4", "Z:0.4", "'rich' emits 'Z'"),
    ],
)
def test_invalid_block_error_names_the_line(old, new, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load_text(tmp_path, BLOCKS.replace(old, new), "latin-1")


def test_block_model_allows_transitions_to_begin_and_terminal_states(tmp_path):
    hmm = load_text(
        tmp_path,
        """header { alphabet ab; } begin { trans x:0.75 y:0.25; type 0; }
        x { trans begin:1; only a:1; end 0; } y { only b:1; }""",
    )
    assert hmm.log_likelihood("aab") == pytest.approx(math.log(0.75 * 0.75 * 0.25))


def test_mutated_block_model_loads_or_raises_value_error():
    rng = random.Random(0)
    tokens = re.findall(r"[\w.]+|.|\n", BLOCKS)
    error_count = 0
    for _ in range(400):
        mutated = tokens.copy()
        for _ in range(rng.randint(1, 2)):
            mutated[rng.randrange(len(tokens))] = rng.choice([*tokens, "", "nan", "1e999", "-1"])
        try:
            assert isinstance(parse_block_model("".join(mutated)), HMM)
        except ValueError:
            error_count += 1
    assert 120 < error_count < 400


@pytest.mark.parametrize("symbols", [["a", "b", "c"], ["a", "b", "ab"], ["on", "off", "idle"]])
def test_ambiguity_code_with_a_symbol_list_round_trips(tmp_path, symbols):
    hmm = HMM([[1]], [[0.1, 0.2, 0.7]], alphabet=kbest.Alphabet(symbols, {"?": symbols[:2]}))
    hmm.save(tmp_path / "model.json")
    loaded = kbest.load(tmp_path / "model.json")
    assert {loaded.alphabet} == {hmm.alphabet}
    assert loaded.log_likelihood(["?"]) == pytest.approx(math.log(0.3))
