"""`kbest decode --summary` and `--distinct-outputs`, against enumeration of all paths."""

import itertools
from collections import Counter
from urllib.parse import unquote

import numpy as np
import pytest
from decode_example import MODEL, SEQUENCES, enumerate_paths, parse_jsonl, parse_tsv, write_fasta

COLUMNS = ["segment_probability", "overlap_probability", "start_low", "start_high", "stop_low", "stop_high"]

pytestmark = pytest.mark.usefixtures("decode_directory")


def enumerate_outputs(sequence):
    """Return the best path's probability and the total probability of each output."""
    best, totals = Counter(), Counter()
    for weight, labels, _ in enumerate_paths(sequence):
        output = tuple(label for label, _ in itertools.groupby(labels))
        best[output], totals[output] = max(best[output], weight), totals[output] + weight
    return best, {output: total / totals.total() for output, total in totals.items()}


def list_summaries(sequence, k):
    summaries = [path.summarize_segments() for path in MODEL.decode(sequence, k)]
    return np.vstack(
        [np.column_stack([summary["probability"], *map(summary.get, COLUMNS[1:])]) for summary in summaries]
    )


def test_distinct_outputs_match_enumeration(run_decode):
    records = parse_jsonl(run_decode("--distinct-outputs", "-k", "4", "--probabilities", "--format", "jsonl").out)
    for record, sequence in zip(records, SEQUENCES.values(), strict=True):
        best, totals = enumerate_outputs(sequence)
        outputs = [tuple(label for label, _, _ in path["segments"]) for path in record["paths"]]
        assert outputs == [output for output, _ in best.most_common(4)]
        actual = [path["output_probability"] for path in record["paths"]]
        assert actual == pytest.approx([totals[output] for output in outputs])


def test_every_format_writes_the_summary_of_each_path(run_decode):
    write_fasta({"one": "ACGGTCAT"})
    expected = list_summaries("ACGGTCAT", 3)
    assert (expected[:, 2] < expected[:, 3]).any()

    def run_format(name):
        return run_decode("--summary", "-k", "3", "--format", name).out

    header, *rows = parse_tsv(run_format("tsv"))
    assert header[-6:] == COLUMNS
    np.testing.assert_allclose(np.array([row[-6:] for row in rows], float), expected)
    summaries = [
        summary for path in parse_jsonl(run_format("jsonl"))[0]["paths"] for summary in path["segment_summaries"]
    ]
    np.testing.assert_allclose([[summary[name] for name in COLUMNS] for summary in summaries], expected)
    bed_rows = parse_tsv(run_format("bed"))
    np.testing.assert_allclose(np.array([row[6:] for row in bed_rows], float), expected)
    assert [int(row[4]) for row in bed_rows] == (1000 * expected[:, 1]).round().tolist()
    attributes = [dict(pair.split("=") for pair in row[8].split(";")) for row in parse_tsv(run_format("gff3"))[1:]]
    actual = [[float(unquote(pairs[name])) for name in COLUMNS] for pairs in attributes]
    np.testing.assert_allclose(actual, expected + np.array([0, 0, 1, 1, 0, 0]))
    _, overlap, *bounds = expected[0]
    assert "({:.2g}; starts {:g}-{:g}, ends {:g}-{:g})".format(overlap, *np.add(bounds, [1, 1, 0, 0])) in run_format(
        "text"
    )


def test_intervals_index_the_row_with_its_gaps(run_decode):
    write_fasta({"one": "--" + "-".join("ACGGTCAT")})
    expected = list_summaries("ACGGTCAT", 1)
    expected[:, 2:] = 2 * expected[:, 2:] + [2, 2, 1, 1]
    _, *rows = parse_tsv(run_decode("--summary").out)
    np.testing.assert_allclose(np.array([row[-6:] for row in rows], float), expected)


@pytest.mark.parametrize(
    "options", [["--distinct-outputs", "--method", "tree"], ["--summary", "--method", "no_backtrack"]]
)
def test_incompatible_method_is_a_usage_error(run_decode, options):
    assert options[0] in run_decode(*options, status=2).err
