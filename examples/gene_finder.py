"""Finds the genes of a bacterial genome, by unsupervised training on it, and lists each gene's likely starts.

    python examples/gene_finder.py genome.fasta [--compare]

Positions are 1-based. With --compare, it prints its agreement with Prodigal, which requires pyrodigal.
"""

import argparse
import re

import numpy as np

import kbest
from kbest.io.fasta import read_fasta

ITERATION_COUNT = 4
ORDER = 5  # of the Markov chains
UPSTREAM_LENGTH = 20  # bases before a start codon that may contain the ribosome binding site
WITHIN = 7  # the maximum cost of an alternative, in nats
MAX_GENE_LENGTH, MIN_START_PROBABILITY = 30_000, 0.001
AFTER_START, STOP = b"(?<=[AGT]TG)", b"T(?=AA|AG|GA)"

# A gene's segment leaves out its start and stop codons, so that neighbours may share those bases.
INTERGENIC, FIRST, BASE_1, BASE_2, BASE_3, LAST = range(6)
REVERSE_STATES = [INTERGENIC, 6, 7, 8, 9, 10]  # the same states on the reverse strand
transitions = np.full((11, 11), -np.inf)
transitions[INTERGENIC, [INTERGENIC, FIRST]] = 0, np.log(1 / 300)
transitions[[FIRST, BASE_1, BASE_2, BASE_3, LAST], [BASE_2, BASE_2, BASE_3, BASE_1, INTERGENIC]] = 0
transitions[BASE_2, LAST] = np.log(1 / 15)
transitions[np.ix_(REVERSE_STATES, REVERSE_STATES)] = transitions[:6, :6].T
CHAIN = kbest.Chain(transitions, labels="." + "+" * 5 + "-" * 5)


def encode_kmers(bases, size):
    """Return the index of the k-mer of `size` bases that ends at each position."""
    return sum(np.roll(bases, offset) << 2 * offset for offset in range(size))


def estimate_log_conditionals(kmers, weights, size):
    """Return log P(last base | preceding bases) for each k-mer."""
    counts = 1 + np.bincount(kmers, weights, 4**size).reshape(-1, 4)
    return np.log(counts / counts.sum(axis=1, keepdims=True)).ravel()


def compute_scores(dna, posteriors):
    """Return (bases, states) log odds against intergenic DNA, estimated from the previous iteration's posteriors."""
    text = dna + dna[::-1].translate(bytes.maketrans(b"ACGT", b"TGCA"))
    codes = kbest.DNA.encode(text)
    bases = (codes % 4).astype(np.int16)
    after_start, stop = (np.array([hit.start() for hit in re.finditer(x, text)], int) for x in (AFTER_START, STOP))
    scores, start_scores = np.full((len(text), 6), 0.016), np.full(len(text), -np.inf)
    start_scores[after_start] = 3  # Initially, the only evidence for a gene is a long open reading frame.
    if posteriors is not None:
        weights = np.vstack([posteriors[:, :6], posteriors[::-1, REVERSE_STATES]])
        context, triplets = encode_kmers(bases, ORDER + 1), encode_kmers(bases, 3)
        intergenic, background = (
            estimate_log_conditionals(context, weights[:, INTERGENIC], ORDER + 1),
            estimate_log_conditionals(triplets, None, 3),
        )
        for states in [FIRST, BASE_1], [BASE_2], [BASE_3, LAST]:
            coding = estimate_log_conditionals(context, weights[:, states].sum(axis=1), ORDER + 1)
            scores[:, states] = (coding - intergenic)[context, None]
        kmers = [triplets[after_start - offset] for offset in range(1, UPSTREAM_LENGTH + 4)]
        start_scores[after_start] = sum(
            (estimate_log_conditionals(x, weights[after_start, FIRST], 3) - background)[x] for x in kmers
        )
    scores[:, FIRST] += start_scores
    scores[np.isin(np.arange(len(text)), stop - 1, invert=True), LAST] = -np.inf
    scores[stop + 2, BASE_3:] = scores[codes > 3] = -np.inf  # No gene contains a stop codon or an unknown base.
    scores[:, INTERGENIC] = 0
    forward, backward = np.split(scores, 2)
    return np.hstack([forward, backward[::-1, 1:]])


def find_genes(dna):
    """Return {(strand, stop position): [(probability, start position), ...]}, in descending probability."""
    dna = b"N" + dna.upper() + b"N"  # Keeps genes off the ends, and makes indices 1-based positions.
    posteriors = None
    for _ in range(ITERATION_COUNT):
        posteriors = CHAIN.posteriors(compute_scores(dna, posteriors))
    paths = CHAIN.decode(compute_scores(dna, posteriors), local=True, within=WITHIN)

    def get_gene_ends(strand, low, high):
        return (low - 3, high + 2) if strand == "+" else (high + 2, low - 3)

    genes = {(gene[0], get_gene_ends(*gene)[1]): [] for gene in paths[0].segments if gene[0] != "."}
    segments = set(paths[0].segments)
    for path in paths[1:]:
        ((low, high),) = path.differences
        segments.update(path.segments_between(low - MAX_GENE_LENGTH, high + MAX_GENE_LENGTH))
    segments = [gene for gene in segments if (gene[0], get_gene_ends(*gene)[1]) in genes]
    rows = np.array([(CHAIN.label_names.index(strand), low, high) for strand, low, high in segments], int)
    probabilities = paths.segment_probabilities(rows.reshape(-1, 3))
    for probability, gene in sorted(zip(probabilities, segments, strict=True), reverse=True):
        if probability >= MIN_START_PROBABILITY:
            start, stop = get_gene_ends(*gene)
            genes[gene[0], stop].append((probability, start))
    return genes


def compare_with_prodigal(dna, genes):
    import pyrodigal

    prodigal = pyrodigal.GeneFinder()
    prodigal.train(dna)
    baseline_genes = [
        ("+", g.end, g.begin) if g.strand > 0 else ("-", g.begin, g.end) for g in prodigal.find_genes(dna)
    ]
    starts = {(strand, stop): start for strand, stop, start in baseline_genes}
    shared = starts.keys() & genes.keys()
    print(f"{len(genes):,} genes, with {len(shared) / len(starts):.1%} of Prodigal's {len(starts):,} stops")
    for count in (1, 3):
        fraction = np.mean([starts[key] in [start for _, start in genes[key][:count]] for key in shared])
        print(f"its start is among our first {count} in {fraction:.1%} of these")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("fasta")
    parser.add_argument("--compare", action="store_true")
    args = parser.parse_args()
    records = list(read_fasta(args.fasta))
    if len(records) != 1:
        parser.error(f"expected one complete chromosome, but {args.fasta} has {len(records)} records")
    genes = find_genes(records[0].sequence)
    if args.compare:
        compare_with_prodigal(records[0].sequence, genes)
    else:
        print("strand", "stop", "starts", sep="\t")
        for (strand, stop), starts in genes.items():
            print(strand, stop, ", ".join(f"{start} ({probability:.3f})" for probability, start in starts), sep="\t")
