import itertools
import runpy
import sys
from pathlib import Path

import numpy as np

SCRIPT = Path(__file__).parents[2] / "examples" / "gene_finder.py"
CODONS = sorted({"".join(codon) for codon in itertools.product("ACGT", repeat=3)} - {"TAA", "TAG", "TGA"})


def generate_genome(rng, gene_count):
    """Return the sequence and {(strand, stop): start} of genes with a codon bias and a ribosome binding site."""
    usage = rng.dirichlet(np.ones(len(CODONS)))
    text, genes = "", {}
    for strand in rng.choice(["+", "-"], gene_count).tolist():
        text += "".join(rng.choice(list("ACGT"), rng.integers(50, 300)))
        site = "AGGAGG" + "".join(rng.choice(list("ACT"), rng.integers(5, 10)))
        gene = (
            "ATG" * rng.choice([1, 2], p=[0.9, 0.1])
            + "".join(rng.choice(CODONS, rng.integers(100, 400), p=usage))
            + "TAA"
        )
        if strand == "+":
            text += site + gene
            genes[strand, len(text)] = len(text) - len(gene) + 1
        else:
            genes[strand, len(text) + 1] = len(text) + len(gene)
            text += (site + gene)[::-1].translate(str.maketrans("ACGT", "TGCA"))
    return text + "ACGT" * 20, genes


def test_gene_finder_recovers_synthetic_genes_on_both_strands_and_skips_gaps(tmp_path, monkeypatch, capsys):
    text, true_genes = generate_genome(np.random.default_rng(0), 100)
    (tmp_path / "genome.fa").write_text(f">genome\n{text.lower()}ATG{'N' * 900}TAA\n")
    monkeypatch.setattr(sys, "argv", ["gene_finder.py", str(tmp_path / "genome.fa")])
    runpy.run_path(str(SCRIPT), run_name="__main__")
    predicted_genes = {}
    for line in capsys.readouterr().out.splitlines()[1:]:
        strand, stop, starts = line.split("\t")
        candidates = [item.split() for item in starts.split(", ")]
        probabilities = [float(probability.strip("()")) for _, probability in candidates]
        assert probabilities == sorted(probabilities, reverse=True) and sum(probabilities) < 1.01
        predicted_genes[strand, int(stop)] = [int(start) for start, _ in candidates]
    assert predicted_genes.keys() >= true_genes.keys()
    assert sum(predicted_genes[gene][:1] == [start] for gene, start in true_genes.items()) >= 85
    assert len(predicted_genes) <= 105
    for (strand, stop), starts in predicted_genes.items():
        codons = {text[start - 1 : start + 2] if strand == "+" else text[start - 3 : start] for start in starts}
        assert codons <= ({"ATG", "GTG", "TTG"} if strand == "+" else {"CAT", "CAC", "CAA"})
        assert all(abs(stop - start) % 3 == 2 for start in starts)
    assert max(map(len, predicted_genes.values())) > 1
    assert max(stop for _, stop in predicted_genes) <= len(text)
