"""Compare `kbest.profile` with pyhmmer's `hmmsearch` on a proteome. It prints the table of docs/profiles.md.

    python scripts/check_profiles.py human.fasta.gz RRM_1.hmm Pkinase.sto ...

From an alignment, kbest builds the profile, and HMMER searches with the file that kbest writes of it.
"""

import argparse
import random
import tempfile
from pathlib import Path

from pyhmmer import easel, plan7

from kbest import profile
from kbest.io.fasta import Record, read_fasta
from kbest.io.hmmer import is_hmmer_name

STRICT_EVALUE, LENIENT_EVALUE = 1e-3, 1e-2


def run_hmmsearch(path: Path, proteins: list[Record]) -> plan7.TopHits:
    with plan7.HMMFile(path) as file:
        hmm = file.read()
    texts = [easel.TextSequence(name=name, sequence=sequence.decode()) for name, sequence in proteins]
    return plan7.Pipeline(hmm.alphabet).search_hmm(hmm, easel.TextSequenceBlock(texts).digitize(hmm.alphabet))


def count_shared_hits(reference: dict[str, float], others: dict[str, float]) -> str:
    """Count the hits in `reference` below STRICT_EVALUE that are below LENIENT_EVALUE in `others`."""
    names = [name for name, evalue in reference.items() if evalue < STRICT_EVALUE]
    return f"{sum(others.get(name, 1) < LENIENT_EVALUE for name in names)} of {len(names)}"


def count_shared_domains(hmmer_hits: plan7.TopHits, kbest_hits: list[profile.Hit]) -> str:
    """Count HMMER's domains below STRICT_EVALUE that have at least half of their residues in one kbest domain."""
    by_name = {hit.id: hit.domains for hit in kbest_hits}
    reference = [domain.alignment for hit in hmmer_hits for domain in hit.domains if domain.i_evalue < STRICT_EVALUE]
    covered = 0
    for alignment in reference:
        start, stop = alignment.target_from - 1, alignment.target_to
        overlaps = (
            min(stop, domain.stop) - max(start, domain.start) for domain in by_name.get(alignment.target_name, ())
        )
        covered += any(2 * overlap >= stop - start for overlap in overlaps)
    return f"{covered} of {len(reference)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("proteome")
    parser.add_argument("families", nargs="+", type=Path, help="HMMER's models, or alignments")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    proteins = list(read_fasta(args.proteome))
    generator = random.Random(0)
    shuffled = [bytes(generator.sample(sequence, len(sequence))) for _, sequence in proteins]

    print("| Family | HMMER's hits | kbest's hits | HMMER's domains | Shuffled, E < 1 | E < 10 |")
    print("|---|--:|--:|--:|--:|--:|")
    for path in args.families:
        with tempfile.TemporaryDirectory() as directory:
            model = profile.load(path) if is_hmmer_name(path) else profile.build(path)
            model.save(model_path := Path(directory, "family.hmm"))
            hmmer_hits = run_hmmsearch(model_path, proteins)
        kbest_hits = model.search(proteins, domains=True, threads=args.threads)
        null_evalues = [hit.evalue for hit in model.search(shuffled, threads=args.threads)]
        hmmer_evalues, kbest_evalues = (
            {hit.name: hit.evalue for hit in hmmer_hits},
            {hit.id: hit.evalue for hit in kbest_hits},
        )
        cells = (
            count_shared_hits(hmmer_evalues, kbest_evalues),
            count_shared_hits(kbest_evalues, hmmer_evalues),
            count_shared_domains(hmmer_hits, kbest_hits),
        )
        counts = (sum(evalue < limit for evalue in null_evalues) for limit in (1, 10))
        print(f"| `{path.name}`", *cells, *counts, sep=" | ", end=" |\n", flush=True)


if __name__ == "__main__":
    main()
