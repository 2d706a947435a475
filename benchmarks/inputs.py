"""Seeded models and sequences."""

from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

import kbest
from kbest.io.fasta import read_fasta


@dataclass
class Case:
    """Inputs for an HMM. Peers receive `hmm` and `xs`; kbest receives `kbest_arguments` if set."""

    hmm: kbest.HMM
    xs: Any
    kbest_arguments: tuple | None = None

    @property
    def arguments(self):
        return self.kbest_arguments or (self.hmm, self.xs)

    @cached_property
    def codes(self):
        alphabet = self.hmm.alphabet
        return [np.asarray(x if alphabet is None else alphabet.encode(x), np.intp) for x in self.xs]

    @property
    def positions(self):
        return sum(map(len, self.xs))


@cache
def load_workload(name):
    with np.load(Path(__file__).parent / "workloads" / f"{name}.npz") as file:
        arguments = {key: file[key].tolist() for key in file}
    return kbest.HMM(**arguments, alphabet=kbest.PROTEIN if name == "membrane" else kbest.DNA)


def _create_two_labels(m):
    return ["ab"[2 * state // m] for state in range(m)]


@cache
def create_dense_hmm(m, symbols=100):
    rng = np.random.default_rng(m)
    emissions = rng.dirichlet(np.ones(symbols), m)
    return kbest.HMM(rng.dirichlet(np.ones(m), m), emissions, labels=_create_two_labels(m))


@cache
def create_sparse_hmm(m, shuffled):
    """Each state leads to itself and its two neighbours on each side, under a random numbering or not."""
    rng = np.random.default_rng(m)
    state_indices = rng.permutation(m) if shuffled else np.arange(m)
    sources = np.arange(m).repeat(5)
    targets = (sources + np.tile(np.arange(-2, 3), m)) % m
    edges = kbest.SparseTransitions(
        state_indices[sources], state_indices[targets], rng.dirichlet(np.ones(5), m).ravel()
    )
    labels = np.array(_create_two_labels(m))[np.argsort(state_indices)].tolist()
    return kbest.HMM(edges, rng.dirichlet(np.ones(20), m), labels=labels)


def create_two_state_dna_hmm():
    emissions = [[0.3, 0.2, 0.2, 0.3], [0.15, 0.35, 0.35, 0.15]]
    return kbest.HMM([[0.999, 0.001], [0.01, 0.99]], emissions, alphabet=kbest.DNA)


def create_disconnected_hmm():
    """Two copies of one model with no edges between them, so paths have similar scores and never coalesce."""
    half = create_two_state_dna_hmm()
    return kbest.HMM(np.kron(np.eye(2), half.transitions), np.tile(half.emissions, (2, 1)), alphabet=kbest.DNA)


def sample_codes(hmm, count, n):
    return Case(hmm, np.random.default_rng(n).integers(hmm.emissions.shape[1], size=(count, n)))


def as_chain(case):
    """Convert `case` to a Chain with a (batch, n, m) array of scores."""
    hmm = case.hmm
    chain = kbest.Chain(np.log(hmm.transitions), np.log(hmm.start))
    return Case(hmm, case.xs, (chain, np.log(hmm.emissions.T)[case.xs]))


def add_per_input_transitions(case):
    """As `as_chain`, where each input includes a matrix of log scores for each step."""
    chain, scores = as_chain(case).kbest_arguments
    steps = np.tile(chain.transitions, (len(scores), scores.shape[1] - 1, 1, 1))
    return Case(case.hmm, case.xs, (chain, list(zip(scores, steps, strict=True))))


def sample_ragged_codes(hmm, count, mean):
    """Sample inputs with negative binomial lengths, which approximate sentence lengths."""
    rng = np.random.default_rng(mean)
    lengths = rng.negative_binomial(2, 2 / (mean + 1), count) + 1
    return Case(hmm, [rng.integers(hmm.emissions.shape[1], size=n) for n in lengths])


def write_fasta(path, sequences):
    path.write_bytes(b"".join(b">s%d\n%s\n" % pair for pair in enumerate(sequences)))
    return path


def _sample_sequence(name, n, seed):
    return load_workload(name).generate(n, seed=seed)[0].encode()


class Inputs:
    """Real sequences where an option names a file, and otherwise samples from the workloads."""

    def __init__(self, options):
        self.options = options

    def scale_size(self, full, minimum=1):
        return max(minimum, full // 200) if self.options.quick else full

    @cached_property
    def proteome(self):
        """Proteins in random order, up to `--residues`."""
        rng = np.random.default_rng(0)
        residues_remaining = self.scale_size(self.options.residues, 10_000)
        if self.options.proteins:
            pool = [record.sequence for record in read_fasta(self.options.proteins) if record.sequence]
            source = (pool[i] for i in rng.permutation(len(pool)))
        else:
            lengths = 30 + rng.lognormal(5.7, 0.7, residues_remaining // 30).astype(int)
            source = (_sample_sequence("membrane", int(n), seed) for seed, n in enumerate(lengths))
        proteins = []
        while residues_remaining > 0 and (protein := next(source, None)):
            proteins.append(protein)
            residues_remaining -= len(protein)
        return proteins

    def sample_proteins(self, count):
        """Proteins of up to 1,000 residues, which keeps OpenFst within its memory."""
        short_proteins = [protein for protein in self.proteome if len(protein) <= 1000]
        return Case(load_workload("membrane"), short_proteins[: self.scale_size(count)])

    def sample_fragments(self, count, n):
        """Proteins joined and cut to one length, for the peers that need it."""
        text = b"".join(self.proteome)
        return Case(load_workload("membrane"), [text[i * n : (i + 1) * n] for i in range(self.scale_size(count))])

    @cached_property
    def titin(self):
        file = self.options.titin
        protein = next(read_fasta(file)).sequence if file else _sample_sequence("membrane", 34_350, 0)
        return protein[: self.scale_size(len(protein))]

    @cached_property
    def dna(self):
        file = self.options.dna
        text = next(read_fasta(file)).sequence if file else _sample_sequence("cpg", self.scale_size(1_877_426), 0)
        return text[: self.scale_size(len(text))]

    def sample_chromosome(self, n):
        """The DNA repeated to n bases, with 2% of them resampled so that the copies do not tie."""
        n = self.scale_size(n)
        rng = np.random.default_rng(0)
        text = np.resize(np.frombuffer(self.dna, np.uint8), n)
        text[rng.integers(n, size=n // 50)] = rng.choice(np.frombuffer(b"ACGT", np.uint8), n // 50)
        return text.tobytes()

    def sample_family(self, rows, columns=260):
        """An alignment the size of the protein kinase domain: 35% of residues changed, and one gap per row."""
        rng = np.random.default_rng(0)
        residues = np.frombuffer("".join(kbest.PROTEIN.symbols).encode(), np.uint8)
        ancestor = rng.choice(residues, columns)
        alignment = []
        for _ in range(rows):
            row = np.where(rng.random(columns) < 0.35, rng.choice(residues, columns), ancestor)
            start = rng.integers(10, columns - 20)
            row[start : start + rng.integers(1, 8)] = ord("-")
            alignment.append(row.tobytes())
        return alignment


@cache
def load_speech():
    """The log probabilities of each recorded sentence, the tokens of each, and the symbols."""
    with np.load(Path(__file__).parents[1] / "examples" / "speech.npz") as speech:
        frames = np.split(speech["log_probs"].astype(np.float32), speech["frame_offsets"][1:-1])
        tokens = np.split(speech["tokens"].astype(int), speech["token_offsets"][1:-1])
        return frames, tokens, speech["symbols"].tolist()


@cache
def sample_sentences(count, seed=0):
    """Sentences of speech drawn at random: the log probabilities of each, and the tokens of each."""
    frames, tokens, _ = load_speech()
    indices = np.random.default_rng(seed).integers(len(frames), size=count)
    return [frames[i] for i in indices], [tokens[i] for i in indices]


def sample_recording(count):
    """The same, with the log probabilities end to end."""
    frames, tokens = sample_sentences(count)
    return np.concatenate(frames), tokens
