"""Ranks the spliced isoforms of short genes, each with a model trained on other genes.

    python examples/isoforms.py smallgenes.tar.gz

The archive is the Korf lab's set of C. elegans genes from WormBase (MIT licence), each as FASTA and GFF3.
"""

import sys
import tarfile
from collections import defaultdict
from typing import NamedTuple

import numpy as np

import kbest

FLANK_LENGTH = 99  # bases on each side of a gene
MIN_EXON_LENGTH, MIN_INTRON_LENGTH, MAX_LENGTH = 15, 30, 2000
DONOR_OFFSETS, ACCEPTOR_OFFSETS = np.arange(-3, 7), np.arange(-10, 2)  # from an intron's start, and from its stop
MARKOV_ORDER = 3
FOLD_COUNT, K = 5, 100


class Gene(NamedTuple):
    name: str
    codes: np.ndarray
    isoforms: list  # each annotated isoform's introns, as a tuple of (start, stop)


def read_genes(path):
    with tarfile.open(path) as archive:
        texts = {member.name: archive.extractfile(member).read().decode() for member in archive if member.isfile()}
    for name in sorted(name for name in texts if name.endswith(".fa")):
        header, *lines = texts[name].splitlines()
        introns = defaultdict(set)
        for row in (line.split("\t") for line in texts[name.removesuffix(".fa") + ".gff3"].splitlines()):
            if row[1:3] == ["WormBase", "intron"]:
                introns[row[8]].add((int(row[3]) - 1, int(row[4])))
        isoforms = [tuple(sorted(intervals)) for intervals in introns.values()]
        yield Gene(header[1:].split()[0], kbest.DNA.encode("".join(lines)).astype(int), isoforms)


def encode_contexts(codes):
    """Return the index of each base together with the bases before it."""
    return np.convolve(codes, 4 ** np.arange(MARKOV_ORDER + 1))[: len(codes)]


def estimate_log_probabilities(values, size, group_size):
    """Count `values` with a pseudocount of 1, and normalize within each group of consecutive values."""
    counts = 1.0 + np.bincount(np.ravel(values), minlength=size).reshape(-1, group_size)
    return np.log(counts / counts.sum(axis=1, keepdims=True)).ravel()


def estimate_length_scores(lengths):
    """Return the log probability of each length, by a kernel density estimate of the log lengths."""
    grid = np.arange(1, MAX_LENGTH + 1)
    density = np.exp(-0.5 * ((np.log(grid)[:, None] - np.log(lengths)) / 0.08) ** 2).sum(axis=1) / grid + 1e-6
    return np.append(-np.inf, np.log(density / density.sum()))


class SpliceModel:
    """Splice-site weight matrices, Markov chains of exons and introns, and length distributions, as log odds."""

    def __init__(self, genes):
        sites, contexts, lengths = defaultdict(list), defaultdict(list), defaultdict(list)
        for gene in genes:
            for isoform in gene.isoforms[:1]:
                bounds = [FLANK_LENGTH, *np.ravel(isoform), len(gene.codes) - FLANK_LENGTH]
                for index, context in enumerate(np.split(encode_contexts(gene.codes), bounds)[1:-1]):
                    contexts[index % 2].extend(context)
                    lengths[index % 2].append(max(len(context), 1))
                sites["donor"] += [gene.codes[start + DONOR_OFFSETS] for start, _ in isoform]
                sites["acceptor"] += [gene.codes[stop + ACCEPTOR_OFFSETS] for _, stop in isoform]
        background = estimate_log_probabilities(np.concatenate([gene.codes for gene in genes]), 4, 4)
        self.donor, self.acceptor = (
            np.array(
                [estimate_log_probabilities(column, 4, 4) - background for column in np.transpose(sites[category])]
            )
            for category in ("donor", "acceptor")
        )
        exon, intron = (
            estimate_log_probabilities(contexts[category], 4 ** (MARKOV_ORDER + 1), 4) for category in (0, 1)
        )
        self.intron_odds = intron - exon
        self.exon_lengths, self.intron_lengths = map(estimate_length_scores, (lengths[0], lengths[1]))

    def build_splice_graph(self, codes):
        """Node 2p is an intron's start at position p, and node 2p + 1 an exon's. Each intron's edge has a label."""
        first, last = FLANK_LENGTH, len(codes) - FLANK_LENGTH
        positions = np.arange(first, last)
        donors = positions[(codes[positions] == 2) & (codes[positions + 1] == 3)]  # GT
        acceptors = positions[(codes[positions - 2] == 0) & (codes[positions - 1] == 2)]  # AG

        def list_intervals(starts, stops, min_length):
            lengths = stops - starts[:, None]
            rows, columns = np.nonzero((lengths >= min_length) & (lengths <= MAX_LENGTH))
            return starts[rows], stops[columns]

        def score_sites(matrix, positions, offsets):
            return matrix[np.arange(len(offsets)), codes[positions[:, None] + offsets]].sum(axis=1)

        exon_starts, exon_stops = list_intervals(np.union1d(first, acceptors), np.append(donors, last), MIN_EXON_LENGTH)
        starts, stops = list_intervals(donors, acceptors, MIN_INTRON_LENGTH)
        prefix_sums = np.append(0, self.intron_odds[encode_contexts(codes)].cumsum())
        # The weight matrices score the bases at an intron's ends.
        scores = prefix_sums[stops + ACCEPTOR_OFFSETS[0]] - prefix_sums[starts + DONOR_OFFSETS[-1] + 1]
        scores += score_sites(self.donor, starts, DONOR_OFFSETS) + score_sites(self.acceptor, stops, ACCEPTOR_OFFSETS)
        return kbest.Dag(
            np.append(2 * exon_starts + 1, 2 * starts),
            np.append(2 * exon_stops, 2 * stops + 1),
            np.append(self.exon_lengths[exon_stops - exon_starts], scores + self.intron_lengths[stops - starts]),
            labels=[None] * len(exon_starts) + list(zip(starts.tolist(), stops.tolist(), strict=True)),
            start=2 * first + 1,
            end=2 * last,
        )


def rank_annotated_isoforms(genes):
    """Yield, for each gene, the 1-based ranks of its annotated isoforms among the K best, by cross-validation."""
    for fold in range(FOLD_COUNT):
        model = SpliceModel([gene for index, gene in enumerate(genes) if index % FOLD_COUNT != fold])
        for gene in genes[fold::FOLD_COUNT]:
            outputs = model.build_splice_graph(gene.codes).decode(K).outputs
            yield [rank for rank, introns in enumerate(outputs, 1) if introns in gene.isoforms]


if __name__ == "__main__":
    genes = list(read_genes(sys.argv[1]))
    ranks = list(rank_annotated_isoforms(genes))
    for limit in 1, 10, K:
        count = sum(min(gene_ranks, default=np.inf) <= limit for gene_ranks in ranks)
        print(f"an annotated isoform is among the first {limit}: {count} of {len(genes)} genes")
    alternative_count = sum(len(set(gene.isoforms)) > 1 for gene in genes)
    print(
        f"two are among the first {K}: {sum(len(each) > 1 for each in ranks)} of the {alternative_count} with several"
    )
