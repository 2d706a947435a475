"""Alignment files and HMMER's files."""

import gzip
import io
import re
import shutil
import subprocess

import numpy as np
import pyhmmer
import pytest
from profile_examples import ROWS, STOCKHOLM, D, I, M, create_random_profile, generate_sequence, mutate_sequence

import kbest
from kbest import profile
from kbest.io.alignment import read_single_alignment

FILES = {
    "fasta": "".join(f">{name} a protein\n{row[:10]}\n{row[10:]}\n" for name, row in ROWS.items()),
    "stockholm": STOCKHOLM,
    "clustal": "CLUSTAL O(1.2.4) multiple sequence alignment\n\n\n"
    + "".join(f"{name:8}{row[:10]}\n" for name, row in ROWS.items())
    + "        *:*:** *  \n\n"
    + "".join(f"{name:8}{row[10:]}\n" for name, row in ROWS.items())
    + "        *****:**:**:\n",
    "msf": "!!AA_MULTIPLE_ALIGNMENT 1.0\n\n family.msf  MSF: 22  Type: P  Check: 0 ..\n\n"
    + "".join(f" Name: {name}  Len: 22  Check: 0  Weight: 1.00\n" for name in ROWS)
    + "\n//\n\n        1        15\n"
    + "".join(f"{name:8}{row[:10]} {row[10:15]}\n".replace("-", ".") for name, row in ROWS.items())
    + "\n        16\n"
    + "".join(f"  {name:6}{row[15:]}\n" for name, row in ROWS.items()),
    "phylip": " 3 22\n"
    + "".join(f"{name:10}{row[:10]} {row[10:15]}\n" for name, row in ROWS.items())
    + "\n"
    + "".join(f"{'':10}{row[15:]}\n" for row in ROWS.values()),
    "sequential phylip": "3 22\n" + "".join(f"{name:10}{row[:15]}\n{row[15:]}\n" for name, row in ROWS.items()),
    "relaxed phylip": "3 22\n" + "".join(f"{name} {row}\n" for name, row in ROWS.items()),
    "selex": "".join(f"{name:8}{row}\n" for name, row in ROWS.items()),
    "a2m": ">one\nMKWVCHFY..DEPGNRTLIAQS\n>two\nMKWICHFYaaDEPGNKTLIAQS\n>three\nMRWVCH-Y..DEPGNRTLVAQT\n",
    "a3m": "#20\t1\n>ss_pred\nCCCHHHHHHHHHHHHHHCCC\n>ss_conf\n99999999999999999999\n"
    ">one\nMKWVCHFYDEPGNRTLIAQS\n>two\nMKWICHFYaaDEPGNKTLIAQS\n>three\nMRWVCH-YDEPGNRTLVAQT\n",
}
FILE_VARIANTS = {
    "plain": lambda data: data,
    "windows": lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"),
    "old mac": lambda data: data.replace(b"\n", b"\r"),
    "padded": lambda data: b"\n" + data.replace(b"\n", b"  \n") + b"\n\n",
    "trimmed": lambda data: data.replace(b"  \n", b"\n").rstrip(),
    "gzip": gzip.compress,
}


@pytest.mark.parametrize("file_format", FILES)
@pytest.mark.parametrize("variant", FILE_VARIANTS)
@pytest.mark.parametrize("block_bytes", [7, 1000])
def test_all_formats_parse_to_equal_rows(tmp_path, monkeypatch, file_format, variant, block_bytes):
    monkeypatch.setattr("kbest.io.reading.BLOCK_BYTES", block_bytes)
    (tmp_path / "family").write_bytes(FILE_VARIANTS[variant](FILES[file_format].encode()))
    rows = read_single_alignment(tmp_path / "family").rows
    assert {name: row.decode().upper().replace(".", "-") for name, row in rows} == ROWS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not an alignment"),
        ("3 22\none MKW\n", "not a valid PHYLIP"),
        ("Dear all,\nhere is the family.\n", "not an alignment"),
        (FILES["stockholm"].removesuffix("//\n"), "truncated"),
        (FILES["stockholm"] * 2, "several alignments"),
        (FILES["stockholm"].replace("AQT", "A"), "'three' has 20 columns and 'one' has 22"),
        (FILES["stockholm"].replace("two", "one"), "duplicate seq name one"),
        (FILES["stockholm"].replace("two\t", "two"), "'two' has 10 columns"),
        ("# STOCKHOLM 1.0\n//\n", "no alignment data"),
        ("CLUSTAL W\n\n", "no alignment data"),
        (FILES["clustal"].replace("two     DEP", "four    DEP"), "not a valid Clustal.*'two' has 10 columns"),
        (FILES["fasta"].replace("AQT", "A"), "not aligned: 'three'"),
    ],
)
def test_invalid_alignment_is_rejected(tmp_path, text, message):
    (tmp_path / "family").write_text(text)
    with pytest.raises(ValueError, match=message):
        profile.build(tmp_path / "family")


def test_equal_length_a2m_is_detected_by_suffix(tmp_path):
    path = tmp_path / "family.a2m.gz"
    path.write_bytes(gzip.compress(b">one\nMKaWVCO\n>two\nMKWVcC*\n"))
    assert read_single_alignment(path) == ("family", [("one", b"MKaWV.CX"), ("two", b"MK.WVcC-")], "", "")
    path.write_bytes(b">one\nMKaWVC\n>two\nMKWV\n")
    with pytest.raises(ValueError, match="'two' has 4 match columns and 'one' has 5"):
        read_single_alignment(path)


def test_phylip_accepts_strict_and_relaxed_names(tmp_path):
    for names, gap in [(["0123456789", "E_coli_K12"], ""), (["a_rather_long_name", "b"], " ")]:
        (tmp_path / "family").write_text("2 12\n" + "".join(f"{name}{gap}MKWVCHFY-DEP\n" for name in names))
        assert read_single_alignment(tmp_path / "family").rows == [(name, b"MKWVCHFY-DEP") for name in names]


def test_each_alignment_of_a_file_is_built(tmp_path):
    (tmp_path / "seeds.sto").write_text(STOCKHOLM + "# STOCKHOLM 1.0\nrow GATTACA\n//\n")
    assert [(item.name, len(item)) for item in profile.build_all(tmp_path / "seeds.sto")] == [
        ("family", 20),
        ("seeds-2", 7),
    ]


def test_stop_codon_in_last_column_preserves_row_length(tmp_path):
    (tmp_path / "family").write_text(">one\nMKWV*\n>two\nMKWVC\n>three\nMKW*-\n")
    assert profile.build(tmp_path / "family").columns.tolist() == [0, 1, 2, 3]


def build_hmmer_model(name, text, alphabet_name="amino"):
    alphabet = getattr(pyhmmer.easel.Alphabet, alphabet_name)()
    rows = [pyhmmer.easel.TextSequence(name="row", sequence=text)]
    alignment = pyhmmer.easel.TextMSA(name=name, sequences=rows).digitize(alphabet)
    hmm = pyhmmer.plan7.Builder(alphabet).build_msa(alignment, pyhmmer.plan7.Background(alphabet))[0]
    hmm.accession = f"PF{len(text):05}.7"
    data = io.BytesIO()
    hmm.write(data)
    return hmm, data.getvalue()


@pytest.mark.parametrize(("alphabet_name", "text"), [("amino", "MKWVCHFYDE"), ("dna", "GATTACAGT"), ("rna", "GAUUACA")])
def test_load_preserves_hmmer_parameters(tmp_path, alphabet_name, text):
    hmm, data = build_hmmer_model("family", text, alphabet_name)
    hmm.write(binary := io.BytesIO(), binary=True)
    for content in (
        *(save(data) for save in FILE_VARIANTS.values()),
        binary.getvalue(),
        gzip.compress(binary.getvalue()),
    ):
        (tmp_path / "family.hmm").write_bytes(content)
        model = profile.load(tmp_path / "family.hmm")
        assert (model.name, len(model)) == ("family", len(text))
        np.testing.assert_allclose(model.match, np.array(hmm.match_emissions)[1:], atol=1e-4)
        seven = model.transitions[:, [M, M, M, I, I, D, D], [M, I, D, M, I, M, D]]
        np.testing.assert_allclose(seven, np.array(hmm.transition_probabilities), atol=1e-4)
    assert model.align(text, mode="global")[0].columns.tolist() == list(range(len(text)))


def test_one_of_several_hmmer_models_must_be_named(tmp_path):
    path = tmp_path / "library.hmm"
    path.write_bytes(build_hmmer_model("first", "MKWVC")[1] + build_hmmer_model("second", "HFYDEPG")[1])
    assert [model.name for model in profile.read_hmmer(path)] == ["first", "second"]
    assert {profile.load(path, name=name).name for name in ("second", "PF00007", "PF00007.7")} == {"second"}
    with pytest.raises(ValueError, match=r"several models \(first, second"):
        profile.load(path)
    with pytest.raises(ValueError, match="no model with the name or accession 'third'"):
        profile.load(path, name="third")
    for truncated in (path.read_bytes()[:900], gzip.compress(path.read_bytes())[:400]):
        path.write_bytes(truncated)
        with pytest.raises(ValueError, match=r"library\.hmm"):
            profile.load(path)


def test_duplicate_model_names_are_rejected(tmp_path):
    path = tmp_path / "library.hmm"
    path.write_bytes(build_hmmer_model("twin", "MKWVC")[1] + build_hmmer_model("twin", "HFYDEPG")[1])
    with pytest.raises(ValueError, match="two models with the name or accession 'twin'"):
        profile.load(path, name="twin")
    with pytest.raises(ValueError, match="two models named 'twin'"):
        list(profile.read_hmmer(path))
    assert len(profile.load(path, name="PF00007")) == 7


@pytest.mark.parametrize(("alphabet_name", "symbols"), [("amino", "ACDEFGHIKLMNPQRSTVWY"), ("dna", "ACGT")])
def test_hmmsearch_accepts_saved_profile(tmp_path, alphabet_name, symbols):
    rng = np.random.default_rng(0)
    ancestor = generate_sequence(rng, 80, symbols)
    model = profile.build([mutate_sequence(rng, ancestor, 0.2, symbols) for _ in range(6)], name="my family")
    model.save(tmp_path / "family.hmm")
    with pyhmmer.plan7.HMMFile(tmp_path / "family.hmm") as file:
        hmm = file.read()
    hmm.validate(1e-4)
    member = generate_sequence(rng, 150, symbols) + mutate_sequence(rng, ancestor, 0.2, symbols)
    targets = pyhmmer.easel.TextSequenceBlock([pyhmmer.easel.TextSequence(name="member", sequence=member)])
    (hit,) = pyhmmer.plan7.Pipeline(hmm.alphabet).search_hmm(hmm, targets.digitize(hmm.alphabet))
    assert hmm.name == "my_family"
    assert hit.score == pytest.approx(model.log_odds(member, strand="+"), rel=0.02)
    loaded = profile.load(tmp_path / "family.hmm")
    np.testing.assert_allclose(loaded.match, model.match, atol=1e-4)
    np.testing.assert_allclose(loaded.transitions, model.transitions, atol=1e-4)


def test_saved_statistics_approximate_hmmer_calibration(tmp_path):
    hmm, data = build_hmmer_model("family", generate_sequence(np.random.default_rng(1), 70))
    (tmp_path / "hmmer.hmm").write_bytes(data)
    loaded = profile.load(tmp_path / "hmmer.hmm")
    profile.Profile(loaded.match, loaded.transitions, alphabet=loaded.alphabet).save(tmp_path / "kbest.hmm.gz")
    with pyhmmer.plan7.HMMFile(io.BytesIO(gzip.decompress((tmp_path / "kbest.hmm.gz").read_bytes()))) as file:
        actual, expected = (np.array(item.evalue_parameters.as_vector()) for item in (file.read(), hmm))
    np.testing.assert_allclose(actual[::2], expected[::2], atol=0.7)
    np.testing.assert_allclose(actual[1::2], expected[1::2], atol=1e-3)


def test_load_and_save_preserve_accession_and_cutoffs(tmp_path):
    hmm, _ = build_hmmer_model("family", "MKWVCHFYDE")
    hmm.cutoffs.gathering, hmm.description = (25, 21), "a family"
    with open(tmp_path / "first.hmm", "wb") as file:
        hmm.write(file)
    profile.load(tmp_path / "first.hmm").save(tmp_path / "second.hmm")
    with pyhmmer.plan7.HMMFile(tmp_path / "second.hmm") as file:
        copy = file.read()
    assert (copy.accession, copy.description, copy.cutoffs.gathering) == ("PF00010.7", "a family", (25, 21))


def test_hmmer_export_rejects_custom_background(tmp_path):
    with pytest.raises(ValueError, match="default background"):
        create_random_profile(np.random.default_rng(0), 3).save(tmp_path / "family.hmm")
    assert not list(tmp_path.iterdir())


def test_load_reads_json_with_hmm_suffix(tmp_path):
    profile.build(ROWS).hmm("global").save(tmp_path / "family.hmm")
    assert len(profile.load(tmp_path / "family.hmm")) == 20


def test_ambiguous_a3m_requires_suffix(tmp_path):
    for name in ("rows", "rows.a3m", "rows.fasta"):
        (tmp_path / name).write_text(">one\nMKaWVC\n>two\nMKWVgC\n")
    assert [row.sequence for row in read_single_alignment(tmp_path / "rows.a3m").rows] == [b"MKaWV.C", b"MK.WVgC"]
    assert [row.sequence for row in read_single_alignment(tmp_path / "rows.fasta").rows] == [b"MKaWVC", b"MKWVgC"]
    with pytest.raises(ValueError, match="could be A3M or aligned FASTA"):
        read_single_alignment(tmp_path / "rows")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.sto", "# x\n# STOCKHOLM 1.0\n#=GF ID fam\na ACDEF\nb ACDE-\n//"),
        ("a", "# x\n" * 500 + "# STOCKHOLM 1.0\na ACDEF\nb ACDE-\n//"),
        ("a", "# STOCKHOLM 1.0\n#=GF CC http://x\na ACDEF\nb ACDE-\n  // end\n# x\n"),
        ("a.sto.gz", "# STOCKHOLM 1.0\na ACDEF\nb ACDE-\n//\n"),
        ("a", "2 5 I\na         ACDEF\nb         ACDE-\n"),
        ("a", "2 5 I\na ACDEF\nb ACDE-\n"),
        ("a.slx", "#=RF xxxxx\na    ACDEF\nb    ACDE \n"),
        ("a", "a  AC\nb  AC\n\na  DEF\nb  DE\n"),
        ("a", "NEW (1.0) multiple sequence alignment\n\na ACDEF\nb ACDE-\n  ****\n"),
        ("a", " a.msf MSF: 5 Type: P ..\n Name: a\n Name: b\n//\n\na ACD\nb ACD\n\na EF\nb E\n"),
    ],
)
def test_format_variant_is_parsed(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    rows = read_single_alignment(tmp_path / name).rows
    assert [(row.id, row.sequence.replace(b".", b"-")) for row in rows] == [("a", b"ACDEF"), ("b", b"ACDE-")]


def test_selex_spaces_are_gaps(tmp_path):
    (tmp_path / "family").write_text("muscle AC EF\nb      ACDEW\n")
    assert read_single_alignment(tmp_path / "family").rows == [("muscle", b"AC.EF"), ("b", b"ACDEW")]


def test_hmmer_file_may_have_comments_and_indented_terminators(tmp_path):
    first, second = build_hmmer_model("first", "MKWVC")[1], build_hmmer_model("second", "HFYDEPG")[1]
    path = tmp_path / "library.hmm"
    path.write_bytes(b"# x\n" + first.replace(b"\n//", b"\n  // x") + b"# x\n" + second + b"# x\n")
    assert [model.name for model in profile.read_hmmer(path)] == ["first", "second"]
    for corrupt_tail, message in [(second.removesuffix(b"//\n"), "truncated"), (b"text\n", "no header")]:
        path.write_bytes(first + corrupt_tail)
        with pytest.raises(ValueError, match=message):
            list(profile.read_hmmer(path))


def test_load_and_save_preserve_the_optional_fields(tmp_path):
    data = build_hmmer_model("family", "GATTACAGT", "dna")[1]
    (tmp_path / "first.hmm").write_bytes(data)
    profile.load(tmp_path / "first.hmm").save(tmp_path / "second.hmm")
    pattern = rb"(?m)^ *(?:MAXL|CKSUM|MAP|COMPO|STATS) .*"
    assert len(re.findall(pattern, data)) == 7
    assert re.findall(pattern, (tmp_path / "second.hmm").read_bytes()) == re.findall(pattern, data)


@pytest.mark.parametrize(
    ("rows", "alphabet_name"), [(["MKW..Vx*", "MKWbjV-_"], "amino"), (["GAU.ACAn", "GATtAXR-"], "dna")]
)
def test_built_profile_has_easels_checksum(rows, alphabet_name):
    sequences = [pyhmmer.easel.TextSequence(name=str(index), sequence=row) for index, row in enumerate(rows)]
    msa = pyhmmer.easel.TextMSA(sequences=sequences).digitize(getattr(pyhmmer.easel.Alphabet, alphabet_name)())
    model = profile.build(rows, alphabet=kbest.DNA if alphabet_name == "dna" else kbest.PROTEIN)
    assert model.metadata["checksum"] == msa.checksum()


def test_estimated_max_length_is_slightly_above_hmmers(tmp_path):
    data = build_hmmer_model("family", generate_sequence(np.random.default_rng(0), 200, "ACGT"), "dna")[1]
    (tmp_path / "family.hmm").write_bytes(data)
    model = profile.load(tmp_path / "family.hmm")
    expected = model.metadata.pop("max_length")
    model.save(tmp_path / "family.hmm")
    assert expected <= profile.load(tmp_path / "family.hmm").metadata["max_length"] <= 1.15 * expected


@pytest.mark.skipif(not shutil.which("nhmmer"), reason="HMMER's programs are not installed")
def test_nhmmer_and_hmmalign_accept_a_built_profile(tmp_path):
    member = generate_sequence(np.random.default_rng(0), 80, "ACGT")
    rows = [
        f"{name} {member[:40]}{insert}{member[40:]}\n" for name, insert in zip("abc", ["..", "tt", ".."], strict=True)
    ]
    (tmp_path / "family.sto").write_text(f"# STOCKHOLM 1.0\n{''.join(rows)}//\n")
    (tmp_path / "target.fa").write_text(f">member\n{member}\n")
    profile.build(tmp_path / "family.sto").save(tmp_path / "family.hmm")
    for command, expected in [(["nhmmer"], b">> member"), (["hmmalign", "--mapali", "family.sto"], b"tt")]:
        assert expected in subprocess.check_output([*command, "family.hmm", "target.fa"], cwd=tmp_path)
