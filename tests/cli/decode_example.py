"""The model and the records that the tests of `kbest decode` share."""

import csv
import io
import itertools
import json

import kbest

SPECIAL_CHARACTER_LABEL = 'b\t"x";%41=/'
MODEL = kbest.HMM(
    [[0.71, 0.17, 0.12], [0.23, 0.58, 0.19], [0.31, 0.07, 0.62]],
    [[0.41, 0.13, 0.17, 0.29], [0.11, 0.43, 0.37, 0.09], [0.19, 0.21, 0.53, 0.07]],
    [0.47, 0.33, 0.2],
    alphabet=kbest.DNA,
    labels=["a", SPECIAL_CHARACTER_LABEL, SPECIAL_CHARACTER_LABEL],
)
SEQUENCES = {"one": "ACGGT", '"t;w%41o/../': "GCTA", "#three": "T"}


def write_fasta(sequences):
    with open("in.fa", "w") as file:
        file.writelines(f">{name} description\n{text}\n" for name, text in sequences.items())


def parse_tsv(text):
    return list(csv.reader(io.StringIO(text), "excel-tab"))


def parse_jsonl(text):
    return [json.loads(line) for line in text.splitlines()]


def enumerate_paths(text):
    """(probability, labels, states) of all paths, best first, from the definition."""
    paths = []
    for states in itertools.product(range(3), repeat=len(text)):
        transition_probability = MODEL.start[states[0]] * MODEL.transitions[states[:-1], states[1:]].prod()
        emission_probability = MODEL.emissions[states, ["ACGT".index(letter) for letter in text]].prod()
        paths.append((transition_probability * emission_probability, [MODEL.labels[state] for state in states], states))
    return sorted(paths, reverse=True)
