import bz2
import gzip
import lzma
import random

import pytest
from instrumentation import trace_memory
from xopen import xopen

from kbest.io import reading
from kbest.io.fasta import parse_fasta_blocks, read_fasta
from kbest.io.model_bytes import read_model_bytes
from kbest.io.three_line import read_three_line

CLEAN = b">sp|P1|A first one\nMKV\nLA\n>b\nGG*G\n>empty\n>c\nW\n"
RECORDS = [("sp|P1|A", b"MKVLA"), ("b", b"GG*G"), ("empty", b""), ("c", b"W")]
BOM = b"\xef\xbb\xbf"
FILE_VARIANTS = {
    "clean": CLEAN,
    "crlf": CLEAN.replace(b"\n", b"\r\n"),
    "cr": CLEAN.replace(b"\n", b"\r"),
    "no last newline": CLEAN.rstrip(),
    "byte-order mark": BOM + CLEAN,
    "joined files with marks": CLEAN.replace(b">", BOM + b">"),
    "blank lines": b"\n \n" + CLEAN.replace(b"\n", b"\n\n\t\n"),
    "indented": b"  " + CLEAN.replace(b"\n", b"\n  "),
    "spaces": CLEAN.replace(b"MKV", b"M K\tV ").replace(b">b", b"> b\t"),
    "no-break space in a header": CLEAN.replace(b"A first", b"A\xc2\xa0first"),
    "comments": b"# a > b\n" + CLEAN.replace(b"\n", b"\n;>x\n #y\n!z\n"),
    "stops": CLEAN.replace(b"LA", b"LA*").replace(b"W", b"W\n* ").replace(b"empty", b"empty\n*"),
    "gzip": gzip.compress(CLEAN),
    "gzip in members": gzip.compress(CLEAN[:22]) + gzip.compress(CLEAN[22:]),
    "bzip2": bz2.compress(CLEAN),
    "xz": lzma.compress(CLEAN),
}


@pytest.fixture
def read_records(tmp_path):
    def read_records(content, **options):
        (tmp_path / "input").write_bytes(content)
        return list(read_fasta(tmp_path / "input", **options))

    return read_records


@pytest.mark.parametrize("form", FILE_VARIANTS)
def test_file_variants_parse_identically_for_all_block_sizes(read_records, monkeypatch, form):
    for size in [1, 2, 3, 5, 8, 13, 1000]:
        monkeypatch.setattr(reading, "BLOCK_BYTES", size)
        assert read_records(FILE_VARIANTS[form]) == RECORDS


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst"])
@pytest.mark.parametrize("form", ["comments", "blank lines", "byte-order mark"])
def test_uncompressed_text_is_read_whatever_its_suffix(tmp_path, form, suffix):
    (tmp_path / f"x.{suffix}").write_bytes(FILE_VARIANTS[form])
    assert list(read_fasta(tmp_path / f"x.{suffix}")) == RECORDS


def test_only_one_trailing_stop_is_removed(read_records):
    assert read_records(b">a\nM**\n>b\nM**") == [("a", b"M*"), ("b", b"M*")]
    assert read_records(b">a\nM*\n>b\nM*", keep_stop=True) == [("a", b"M*"), ("b", b"M*")]


def test_final_dot_is_a_stop_unless_the_record_has_dot_gaps(read_records):
    assert read_records(b">a\nMK..\n>b\nM.KV.\n>c\nMKV.") == [("a", b"MK.."), ("b", b"M.KV."), ("c", b"MKV")]


def test_parse_fasta_blocks_matches_read_fasta():
    assert [record for block in parse_fasta_blocks([FILE_VARIANTS["stops"]], "text") for record in block] == RECORDS
    assert list(parse_fasta_blocks([b">a\nM*"], "text", keep_stop=True)) == [[("a", b"M*")]]


def test_ids_are_preserved_exactly(read_records):
    records = read_records(b">caf\xc3\xa9\nA\n>caf\xe9 x\nA\n>\nA\n>>a>b\nA\n")
    assert [record.id for record in records] == ["café", "caf\udce9", "unnamed_3", ">a>b"]


def test_title_line_is_skipped_with_a_warning(read_records):
    with pytest.warns(UserWarning, match="before the first '>'"):
        assert read_records(b"My proteins\n" + CLEAN) == RECORDS


def test_empty_file_has_no_records(read_records):
    assert read_records(b"") == read_records(b"\n\n# nothing\n") == []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"MKVLA\n", "no line starts with '>'"),
        (CLEAN.decode().encode("utf-16"), "UTF-16"),
        (b"@read\nACGT\n+\n>>>>\n", "FASTQ"),
        (gzip.compress(CLEAN)[:-12], "truncated"),
        (gzip.compress(CLEAN)[:-8] + bytes(8), "corrupt"),
    ],
    ids=["no header", "utf-16", "fastq", "truncated", "wrong checksum"],
)
def test_non_fasta_file_is_rejected_with_its_name(read_records, content, message):
    with pytest.raises(ValueError, match=f"input .*{message}"):
        read_records(content)


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst"])
@pytest.mark.parametrize("reader", [read_fasta, read_three_line, read_model_bytes])
def test_readers_reject_truncated_compressed_files(tmp_path, reader, suffix):
    rng = random.Random(0)
    path = tmp_path / f"x.{suffix}"
    with xopen(path, "wt", threads=0) as file:
        file.writelines(f"# {rng.randbytes(50).hex()}\n" for _ in range(2000))
    full_content = path.read_bytes()
    list(reader(path))
    for size in (0, 3, len(full_content) // 2, len(full_content) - 1):
        path.write_bytes(full_content[:size])
        with pytest.raises(ValueError, match="truncated"):
            list(reader(path))


PROTEIN = b"MSWIILVIAGLLEVVWAVGLKYTHGFSRLT"
LABELS = b"OOMMMMMMMMMMMMMMMMMMIIIIIIIIII"


@pytest.mark.parametrize(
    "body",
    [
        PROTEIN + b"\n" + LABELS,
        PROTEIN + b"*\r\n\r\n" + LABELS + b" ",
        PROTEIN + b"\n" + b"I" * 30,
        PROTEIN + b"\n" + b"U" * 5 + b"H" * 20 + b"2" * 5,
        PROTEIN + b"\n" + b" ".join([b"i"] * 30),
        b"\n".join([PROTEIN[:20], PROTEIN[20:], LABELS[:20], LABELS[20:]]),
    ],
    ids=["deeptmhmm", "with a stop", "globular", "tmbed", "spaced", "wrapped"],
)
def test_three_line_labels_are_stripped_from_the_sequence(read_records, monkeypatch, body):
    content = b">a\n" + body + b"\n>short\nMKV\nSSI\n>plain\nMK\nVL\n>b\n" + body
    for size in [1, 7, 1000]:
        monkeypatch.setattr(reading, "BLOCK_BYTES", size)
        assert read_records(content) == [("a", PROTEIN), ("short", b"MKV"), ("plain", b"MKVL"), ("b", PROTEIN)]
    with pytest.raises(ValueError, match="record a has a line of labels"):
        read_records(content, three_line="refuse")


@pytest.mark.parametrize(
    "content",
    [
        PROTEIN + b"\n" + b"C" * 10 + b"H" * 10 + b"E" * 10,
        PROTEIN + b"\n" + b"." * 10 + b"H" * 20,
        b"ACGTTGCAGT\n----++++++",
        PROTEIN + b"\n" + LABELS + b"\n>cut\n" + PROTEIN + b"\n" + LABELS[:-7],
        PROTEIN + b"\n" + LABELS[:-7],
    ],
    ids=["secondary structure", "dots", "islands", "too few", "too few at first"],
)
def test_ambiguous_label_line_is_rejected(read_records, content):
    with pytest.raises(ValueError, match=r"second line of record .* looks like labels"):
        read_records(b">a\n" + content)


@pytest.mark.parametrize(
    "lines",
    [
        [PROTEIN, PROTEIN[::-1]],
        [PROTEIN + b"I" * 30],
        [PROTEIN, b"H" * 10],
        [b"K" * 30, b"I" * 30],
        [b"ACGTTGCAGT" * 3, b"N" * 30],
        [b"ACGUUGCAGU" * 3, b"U" * 30],
    ],
)
def test_low_complexity_sequence_is_not_detected_as_labels(read_records, lines):
    assert read_records(b"\n".join([b">a", *lines])) == [("a", b"".join(lines))]


@pytest.mark.parametrize("line_end", [b"\n", b""])
def test_long_record_is_buffered_without_a_copy(tmp_path, line_end):
    (tmp_path / "long").write_bytes(b">a\n" + (b"ACGT" * 20 + line_end) * 200_000 + b"\n>b\nA\n")
    with trace_memory() as usage:
        lengths = [len(record.sequence) for record in read_fasta(tmp_path / "long")]
    assert lengths == [16_000_000, 1]
    assert usage.peak_bytes < 1.3 * lengths[0]


@pytest.mark.filterwarnings("ignore:.*before the first")
@pytest.mark.parametrize(
    ("name", "dialect"),
    [
        ("aster.pro", "fasta"),
        ("aster_blast.pro", "fasta-blast"),
        ("aster_pearson.pro", "fasta-pearson"),
        ("dups.fasta", "fasta"),
        ("f002", "fasta"),
        ("flowers.pro.gz", "fasta"),
    ],
)
def test_real_files_match_biopython(shared_data, name, dialect):
    from Bio import SeqIO

    path = shared_data / "fasta" / name
    with (gzip.open if name.endswith(".gz") else open)(path, "rt") as stream:
        expected = [(record.id, bytes(record.seq)) for record in SeqIO.parse(stream, dialect)]
    assert list(read_fasta(path)) == expected != []


@pytest.mark.parametrize("second_line", [b"MKW" + b"-" * 17, b"-" * 20, b"MK" + b"." * 17 + b"W"])
def test_long_gap_is_not_detected_as_labels(tmp_path, second_line):
    lines = [b"MKWICHFYDEPGNKTLIAQS", second_line]
    (tmp_path / "gapped.fa").write_bytes(b"\n".join([b">a", *lines]))
    assert list(read_fasta(tmp_path / "gapped.fa")) == [("a", b"".join(lines))]
