"""The rows of a run, as a table of everything and as the results page."""

import json
import platform
from dataclasses import asdict, dataclass
from importlib.metadata import packages_distributions, version
from itertools import groupby
from sys import modules

import cpuinfo
from threadpoolctl import threadpool_info

import kbest

SIMD_NAMES = {"avx512": "AVX-512", "avx2": "AVX2", "baseline": "SSE2 or NEON"}
PEERS = [
    "numpy",
    "hmmlearn",
    "kaldifst",
    "dynamax",
    "jax",
    "pyhmmer",
    "torch",
    "torchcrf",
    "ctc_segmentation",
    "numba",
    "hirschberg_viterbi",
    "librosa",
    "pyctcdecode",
    "sentencepiece",
    "statsmodels",
    "torchaudio",
]


@dataclass
class Row:
    section: str
    row_name: str
    kbest_result: str
    peer: str
    ratio: str
    target: str
    verdict: str
    note: str
    table: str  # The table of the results page that it goes into: "jobs", "methods" or none.


@dataclass
class Run:
    """One run of pytest, on one instruction set."""

    simd: str
    setting: str
    rows: list[Row]

    @classmethod
    def from_rows(cls, rows, options):
        distributions = packages_distributions()
        used = [distributions[module][0] for module in PEERS if module in modules]
        blas = {
            f"{pool['internal_api']} ({pool['architecture']})" for pool in threadpool_info() if "architecture" in pool
        }
        files = {name: getattr(options, name) for name in ("proteins", "dna", "titin")}
        cpu = cpuinfo.get_cpu_info().get("brand_raw")
        lines = [
            *(["**A quick run: these measurements are not meaningful.**"] if options.quick else []),
            f"kbest {kbest.__version__} on {cpu}, Python {platform.python_version()}.",
            "With " + ", ".join([*(f"{name} {version(name)}" for name in used), *sorted(blas)]) + ".",
            "Inputs: " + ", ".join(f"{name} {path.name if path else 'sampled'}" for name, path in files.items()) + ".",
        ]
        return cls(kbest.SIMD, "\n".join(lines), rows)

    def save(self, directory):
        (directory / f"{self.simd}.json").write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, directory, simd):
        saved = json.loads((directory / f"{simd}.json").read_text())
        return cls(simd, saved["setting"], [Row(**row) for row in saved["rows"]])

    def format_all_rows(self):
        cells = []
        for section, rows in groupby(self.rows, lambda row: row.section):
            cells.append([f"**{section}**", *[""] * 6])
            cells += [[r.row_name, r.kbest_result, r.peer, r.ratio, r.note, r.target, r.verdict] for r in rows]
        verdicts = [row.verdict for row in self.rows if row.verdict]
        listing = format_table(["Work", SIMD_NAMES[self.simd], "Peer", "Ratio", "Notes", "Target", "Met"], cells)
        return f"{self.setting}\n\n{listing}\n\n{verdicts.count('yes')} of {len(verdicts)} targets are met."

    def select_rows(self, name):
        return [row for row in self.rows if row.table == name]


def format_table(heading, rows):
    return "\n".join("| " + " | ".join(cells) + " |" for cells in [heading, ["---"] * len(heading), *rows])


def format_results_page(runs):
    """Each run gives a column of the table of jobs. Everything else is from the first."""
    first = runs[0]
    jobs = [
        [rows[0].row_name, rows[0].peer, *(f"{row.kbest_result}, **{row.ratio}**" for row in rows), rows[0].note]
        for rows in zip(*(run.select_rows("jobs") for run in runs), strict=True)
    ]
    methods = [[row.row_name, row.kbest_result, row.note] for row in first.select_rows("methods")]
    parts = [
        "# Results",
        f"[How these were measured](../benchmarks.md).\n{first.setting}",
        "## Real jobs",
        "The bold figure is the other tool's time over kbest's, in the same run.",
        format_table(["Job", "Other tool", *(f"kbest, {SIMD_NAMES[run.simd]}" for run in runs), "Notes"], jobs),
        "## The 1,000 best paths, by method",
        f"`matrix`, `tree` and `no_backtrack` are the thesis's, and `lazy` is the default. {SIMD_NAMES[first.simd]}.",
        format_table(["Method and input", "CPU time", "Peak memory beyond the input"], methods),
        "The plots redraw the thesis's figures 5.1 and 5.2.",
        "![CPU time against k](time-against-k.png)",
        "![Peak memory against k](memory-against-k.png)",
    ]
    return "\n\n".join(parts) + "\n"
