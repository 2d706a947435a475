"""Small profiles and families for the profile tests, and a reference that lists every alignment."""

import itertools
import math

import numpy as np

import kbest
from kbest.profile import Profile

M, I, D = range(3)  # noqa: E741
AMINO_ACIDS = "ACDEFGHIKLMNPQRSTVWY"
ROWS = {"one": "MKWVCHFY--DEPGNRTLIAQS", "two": "MKWICHFYAADEPGNKTLIAQS", "three": "MRWVCH-Y--DEPGNRTLVAQT"}
STOCKHOLM = (
    "# STOCKHOLM 1.0\n#=GF ID family\n\n"
    + "".join(f"{name:8}{row[:10]}\n" for name, row in ROWS.items())
    + "#=GC RF xxxxxxxx..\n\n"
    + "".join(f"{name}\t{row[10:]}\n" for name, row in ROWS.items())
    + "//\n"
)


def create_random_profile(rng, length):
    transitions = rng.uniform(0.1, 1, (length + 1, 3, 3))
    transitions[:, I, D] = transitions[:, D, I] = transitions[-1, :, D] = 0
    return Profile(
        rng.dirichlet(np.ones(4), length),
        transitions / transitions.sum(axis=2, keepdims=True),
        alphabet=kbest.DNA,
        background=rng.dirichlet(np.full(4, 10)),
    )


def generate_sequence(rng, length, symbols=AMINO_ACIDS):
    return "".join(rng.choice(list(symbols), length))


def mutate_sequence(rng, text, rate, symbols=AMINO_ACIDS):
    return "".join(rng.choice(list(symbols)) if rng.random() < rate else letter for letter in text)


def reverse_complement(text):
    return text[::-1].translate(str.maketrans("ACGT", "TGCA"))


def sample_background(rng, model, length):
    return "".join(rng.choice(model.alphabet.symbols, length, p=model.background))


def _compute_link_probability(transitions, node, next_node, inserted):
    """Return the probability of the path between two match states, through insert or delete states."""
    if inserted and next_node > node + 1:
        return 0.0
    if inserted:
        return transitions[node, M, I] * transitions[node, I, I] ** (inserted - 1) * transitions[node, I, M]
    state_types = [M, *[D] * (next_node - node - 1), M]
    return math.prod(transitions[node + step, a, b] for step, (a, b) in enumerate(itertools.pairwise(state_types)))


def _compute_occupancy(transitions, node):
    """Return the probability that a global path visits the match state of `node`."""
    routes = [(*route, M) for route in itertools.product([M, D], repeat=node - 1)]
    step = transitions.copy()
    step[:, M, M] += step[:, M, I]
    return sum(math.prod(step[k, a, b] for k, (a, b) in enumerate(itertools.pairwise((M, *r)))) for r in routes)


def enumerate_alignments(profile, text, mode, flank_loop):
    """{matched (residue, column) pairs: weight}, from the definition. Global weights are probabilities."""
    codes = ["ACGT".index(letter) for letter in text]
    weights = {}
    for size in range(1, min(len(text), len(profile)) + 1):
        for residues, columns in itertools.product(
            itertools.combinations(range(len(text)), size), itertools.combinations(range(len(profile)), size)
        ):
            pairs = tuple(zip(residues, columns, strict=True))
            weight = profile.background[codes].prod()
            weight *= math.prod(profile.match[j, codes[i]] / profile.background[codes[i]] for i, j in pairs)
            if mode == "global":
                stops = [(-1, -1), *pairs, (len(text), len(profile))]
            else:
                stops = pairs
                weight *= _compute_occupancy(profile.transitions, columns[0] + 1)
                weight *= flank_loop ** (len(text) - (residues[-1] - residues[0] + 1))
            for (i, j), (next_i, next_j) in itertools.pairwise(stops):
                weight *= _compute_link_probability(profile.transitions, j + 1, next_j + 1, next_i - i - 1)
            if weight:
                weights[pairs] = weight
    return weights
