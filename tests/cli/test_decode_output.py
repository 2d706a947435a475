"""The output of `kbest decode`, against enumeration."""

import csv
import io
import itertools
from urllib.parse import unquote

import numpy as np
import pytest
from Bio import Align
from decode_example import (
    MODEL,
    SEQUENCES,
    SPECIAL_CHARACTER_LABEL,
    enumerate_paths,
    parse_jsonl,
    parse_tsv,
    write_fasta,
)

import kbest
from kbest.io import segments

pytestmark = pytest.mark.usefixtures("decode_directory")


def find_segments(labels):
    stops = list(itertools.accumulate(len(list(group)) for _, group in itertools.groupby(labels)))
    pairs = zip([0, *stops], stops, strict=False)
    return [[labels[start], start, stop] for start, stop in pairs if labels[start] is not None]


def compute_expected_rows(k):
    return [
        (name, rank, pytest.approx(np.log(probability)), *segment)
        for name, text in SEQUENCES.items()
        for rank, (probability, labels, _) in enumerate(enumerate_paths(text)[:k], 1)
        for segment in find_segments(labels)
    ]


@pytest.mark.parametrize("method", ["lazy", "tree", "matrix"])
def test_tsv_matches_enumeration(run_decode, method):
    header, *rows = parse_tsv(run_decode("-k", "4", "--method", method).out)
    assert header == ["id", "rank", "score", "label", "start", "stop"]
    assert [(a, int(b), float(c), d, int(e), int(f)) for a, b, c, d, e, f in rows] == compute_expected_rows(4)


def test_jsonl_matches_enumeration(run_decode):
    expected = [
        {
            "id": name,
            "length": len(text),
            "paths": [
                {"score": pytest.approx(np.log(probability)), "segments": find_segments(labels)}
                for probability, labels, _ in enumerate_paths(text)[:4]
            ],
        }
        for name, text in SEQUENCES.items()
    ]
    assert parse_jsonl(run_decode("-k", "4", "--format", "jsonl").out) == expected


def test_bed_contains_only_the_selected_label(run_decode):
    rows = [
        line.split()
        for line in run_decode("-k", "4", "--format", "bed", "--label", SPECIAL_CHARACTER_LABEL).out.splitlines()
    ]
    assert [[unquote(field) for field in row] for row in rows] == [
        [name, str(start), str(stop), f"{label}/{rank}"]
        for name, rank, _, label, start, stop in compute_expected_rows(4)
        if label == SPECIAL_CHARACTER_LABEL
    ]


def test_gff3_positions_are_one_based(run_decode):
    header, *lines = run_decode("-k", "4", "--format", "gff3").out.splitlines()
    rows = []
    for name, _, _, first, last, score, _, _, attributes in (line.split("\t") for line in lines):
        values = dict(pair.split("=") for pair in attributes.split(";"))
        label = unquote(values["Name"])
        rows.append((unquote(name), int(values["rank"]), float(score), label, int(first) - 1, int(last)))
    assert header == "##gff-version 3"
    assert rows == compute_expected_rows(4)


def test_differences_clips_later_paths_to_differing_intervals(run_decode):
    first, *others = enumerate_paths("ACGGT")[:8]
    expected = [find_segments(first[1])] + [
        find_segments([label if a != b else None for label, a, b in zip(labels, states, first[2], strict=True)])
        for _, labels, states in others
    ]
    record = parse_jsonl(run_decode("-k", "8", "--format", "jsonl", "--differences").out)[0]
    assert [path["segments"] for path in record["paths"]] == expected


def test_distinct_labellings_have_both_probabilities(run_decode):
    paths = enumerate_paths("ACGGT")
    total = sum(path[0] for path in paths)
    groups = {}
    for probability, labels, _ in paths:
        groups.setdefault(tuple(labels), []).append(probability / total)
    actual = parse_jsonl(run_decode("-k", "5", "--distinct", "--probabilities", "--format", "jsonl").out)[0]["paths"]
    assert [(path["segments"], path["probability"], path["labelling_probability"]) for path in actual] == [
        (find_segments(labels), pytest.approx(probabilities[0]), pytest.approx(sum(probabilities)))
        for labels, probabilities in list(groups.items())[:5]
    ]


def compute_segment_probability(text, label, position, labels):
    """Return, by enumeration, the probability of the segment of `labels` that contains `position`."""
    (segment,) = [row for row in find_segments(labels) if row[0] == label and row[1] <= position < row[2]]
    paths = enumerate_paths(text)
    return sum(path[0] for path in paths if segment in find_segments(path[1])) / sum(path[0] for path in paths)


@pytest.mark.parametrize("options", [[], ["--differences"], ["--label", "a"]])
def test_every_format_has_the_probability_of_each_segment(run_decode, options):
    write_fasta({"one": "ACGGT"})
    paths, total = enumerate_paths("ACGGT"), sum(path[0] for path in enumerate_paths("ACGGT"))

    def get_output(format):
        return run_decode("-k", "8", "--probabilities", "--format", format, *options).out

    rows = list(csv.DictReader(io.StringIO(get_output("tsv")), dialect="excel-tab"))
    ranked = [paths[int(row["rank"]) - 1] for row in rows]
    expected = [
        compute_segment_probability("ACGGT", row["label"], int(row["start"]), labels)
        for row, (_, labels, _) in zip(rows, ranked, strict=True)
    ]
    assert len(set(expected)) > 2
    assert [float(row["segment_probability"]) for row in rows] == pytest.approx(expected)
    assert [float(row["probability"]) for row in rows] == pytest.approx([path[0] / total for path in ranked])
    (record,) = parse_jsonl(get_output("jsonl"))
    assert [p for path in record["paths"] for p in path["segment_probabilities"]] == pytest.approx(expected)
    assert [float(line.split("\t")[5]) for line in get_output("gff3").splitlines()[1:]] == pytest.approx(expected)
    assert [bed.score for bed in Align.parse(io.StringIO(get_output("bed")), "bed")] == [
        round(1000 * p) for p in expected
    ]


def test_mean_posteriors_match_enumeration(run_decode):
    paths = enumerate_paths("ACGGT")
    total = sum(path[0] for path in paths)
    expected = [
        sum(weight * labels[start:stop].count(label) for weight, labels, _ in paths) / total / (stop - start)
        for label, start, stop in find_segments(paths[0][1])
    ]
    record = parse_jsonl(run_decode("--mean-posteriors", "--format", "jsonl").out)[0]
    assert record["paths"][0]["mean_posteriors"] == pytest.approx(expected)
    header, first, *_ = parse_tsv(run_decode("--mean-posteriors").out)
    assert (header[-1], float(first[-1])) == ("mean_posterior", pytest.approx(expected[0]))


def test_log_probability_does_not_underflow_on_long_input(run_decode):
    text = "ACGGT" * 1000
    write_fasta({"long": text})
    (path,) = parse_jsonl(run_decode("--probabilities", "--format", "jsonl").out)[0]["paths"]
    assert path["probability"] == 0
    assert path["log_probability"] == pytest.approx(path["score"] - MODEL.log_likelihood(text))


@pytest.mark.parametrize(("options", "positions"), [([], range(5)), (["--region", "one:4-9"], range(3, 5))])
def test_local_writes_each_interval_with_its_cost(run_decode, options, positions):
    best, *others = enumerate_paths("ACGGT")
    expected = [(0, find_segments(best[1]))]
    for probability, labels, states in others:
        changed = np.flatnonzero(np.not_equal(states, best[2]))
        if np.ptp(changed) < len(changed) and set(changed) & set(positions):
            changed_segments = find_segments(
                [label if position in changed else None for position, label in enumerate(labels)]
            )
            expected.append((pytest.approx(np.log(best[0] / probability)), changed_segments))
    records = parse_jsonl(run_decode("--local", "-k", "12", "--format", "jsonl", *options).out)
    assert [(path["cost"], path["segments"]) for path in records[0]["paths"]] == expected[:12]
    assert len(records) == (1 if options else 3)


def test_every_format_has_the_cost(run_decode):
    def get_last_line(format):
        return run_decode("--local", "-k", "2", "--format", format).out.splitlines()[-1]

    cost = np.log(enumerate_paths("T")[0][0] / enumerate_paths("T")[1][0])
    assert float(get_last_line("tsv").split("\t")[-1]) == pytest.approx(cost)
    assert float(get_last_line("gff3").split(";cost=")[1]) == pytest.approx(cost)
    assert get_last_line("bed").endswith(f"/2/{round(cost, 3)}")


def test_unknown_or_out_of_range_region_is_rejected(run_decode):
    assert "no record has the ID chr1" in run_decode("--local", "--region", "chr1:1-2", status=1).err
    assert (
        "record #three: --region starts at 2, but the length is 1"
        in run_decode("--local", "--region", "2-3", status=1).err
    )


def test_text_format_is_one_based_and_wraps_lines(run_decode):
    kbest.HMM([[0.5, 0.5]] * 2, [[0.75, 0.25], [0.2, 0.8]], alphabet="xy", labels=["a", "\x1b"]).save("model.json")
    write_fasta({"short": "xxy", "long": "xy" * 30})
    lines = run_decode("-k", "2", "--format", "text").out.splitlines()
    assert lines[:3] == [
        "short, length 3",
        f"   1  score {np.log(0.5**3 * 0.75**2 * 0.8):.2f}     a 1-2  \\x1b 3",
        f"   2  cost {np.log(0.8 / 0.25):.2f}       a 1-3",
    ]
    assert max(map(len, lines)) <= 100
    assert "".join(lines).count("\\x1b 60") == 2


def test_within_does_not_require_k(run_decode):
    scores = np.log([path[0] for path in enumerate_paths("ACGGT")])
    actual = parse_jsonl(run_decode("--within", "2", "--format", "jsonl").out)[0]["paths"]
    assert [path["score"] for path in actual] == pytest.approx(scores[scores >= scores[0] - 2])


def test_no_backtrack_writes_only_scores(run_decode):
    expected = pytest.approx(np.log([path[0] for path in enumerate_paths("ACGGT")[:3]]))
    header, *rows = parse_tsv(run_decode("-k", "3", "--method", "no_backtrack").out)
    assert header == ["id", "rank", "score"]
    assert [float(score) for name, _, score in rows if name == "one"] == expected
    record = parse_jsonl(run_decode("-k", "3", "--method", "no_backtrack", "--format", "jsonl").out)[0]
    assert [path["score"] for path in record["paths"]] == expected


@pytest.mark.parametrize(
    "options", [["--format", "jsonl"], ["--differences", "--probabilities"], ["--method=no_backtrack"]]
)
def test_chunked_output_equals_unchunked_output(run_decode, monkeypatch, options):
    full_output = run_decode("-k", "100", *options).out
    monkeypatch.setattr(segments, "CHUNK_ROW_COUNT", 12)
    monkeypatch.setattr(kbest.Paths, "states", property(lambda _: pytest.fail("built the (k, n) array")))
    assert run_decode("-k", "100", *options).out == full_output


@pytest.mark.parametrize("option", ["--local", "--differences"])
def test_label_filter_includes_replacing_segments(run_decode, option):
    write_fasta({"one": "AATGGCGG"})
    full_output, filtered_output = (
        parse_jsonl(run_decode(option, "-k", "40", "--format", "jsonl", *label_options).out)[0]["paths"]
        for label_options in ([], ["--label=a"])
    )
    was_a = {t for label, start, stop in full_output[0]["segments"] if label == "a" for t in range(start, stop)}
    expected = [
        [row for row in path["segments"] if row[0] == "a" or was_a & {*range(*row[1:])}] for path in full_output
    ]
    assert [path["segments"] for path in filtered_output] == expected
    assert [] in expected and any(row[0] != "a" for rows in expected for row in rows)


@pytest.mark.parametrize("options", [[], ["--format", "bed"], ["--format", "gff3", "--label", "a"]])
def test_best_paths_of_short_records_match_the_general_decoder(run_decode, options):
    """The labels of MODEL, but every visit to state 1 starts a segment. `--within` selects the general decoder."""
    arguments = {"alphabet": kbest.DNA, "labels": MODEL.labels, "segment_starts": [False, True, False]}
    kbest.HMM(MODEL.transitions, MODEL.emissions, MODEL.start, **arguments).save("model.json")
    rng = np.random.default_rng(0)
    write_fasta(SEQUENCES | {f"r{n}": "".join(rng.choice(list("ACGT"), n)) for n in range(1, 40)})
    assert run_decode(*options).out == run_decode(*options, "-k", "1", "--within", "1").out != ""
