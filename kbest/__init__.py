"""Exact k-best decoding of hidden Markov models."""

# Lazy imports keep start-up short, and let the command install its Ctrl-C handler before NumPy loads.
from kbest._pickling.migration import install_importer as _install_importer
lazy from kbest import batch as batch
lazy from kbest import ctc, emissions, profile, significance, tagging, topology
lazy from kbest import fitting as fitting
lazy from kbest import io as io
lazy from kbest import plot as plot
lazy from kbest import storage as storage
lazy from kbest import torch as torch
lazy from kbest._pickling.versioning import restore_object as restore_object
lazy from kbest.building.builder import ModelBuilder
lazy from kbest.definitions.alphabet import DNA, PROTEIN, Alphabet
lazy from kbest.definitions.durations import Duration
lazy from kbest.definitions.transitions import SparseTransitions
lazy from kbest.definitions.tying import Tying
lazy from kbest.errors import ConvergenceWarning, InvalidInputError, NoPathError
lazy from kbest.fitting import Fit
lazy from kbest.fitting.cross_validation import CrossValidation, cross_validate
lazy from kbest.inference.constraints import Mask
lazy from kbest.inference.expected_counts import Counts, SemiMarkovCounts
lazy from kbest.inference.paths import BestPaths, Path, Paths
lazy from kbest.inference.segment_counts import SegmentCount
lazy from kbest.inference.stream import Stream
lazy from kbest.models.base import Model
lazy from kbest.models.chain import Chain
lazy from kbest.models.dag import Dag, DagPath, DagPaths
lazy from kbest.models.hmm import HMM
lazy from kbest.models.lattice import Lattice
lazy from kbest.models.series_methods import Forecast
lazy from kbest.storage import load

try:
    from kbest._engine.support.cpu import ACTIVE as SIMD
except ModuleNotFoundError:
    raise ImportError(f"the kbest in {__path__[0]} is not compiled: run 'pip install .' in the checkout") from None

_install_importer()

__version__ = "0.4.1"

__all__ = [
    "DNA",
    "HMM",
    "PROTEIN",
    "SIMD",
    "Alphabet",
    "BestPaths",
    "Chain",
    "ConvergenceWarning",
    "Counts",
    "CrossValidation",
    "Dag",
    "DagPath",
    "DagPaths",
    "Duration",
    "Fit",
    "Forecast",
    "InvalidInputError",
    "Lattice",
    "Mask",
    "Model",
    "ModelBuilder",
    "NoPathError",
    "Path",
    "Paths",
    "SegmentCount",
    "SemiMarkovCounts",
    "SparseTransitions",
    "Stream",
    "Tying",
    "cross_validate",
    "ctc",
    "emissions",
    "load",
    "profile",
    "significance",
    "tagging",
    "topology",
]


def __dir__() -> list[str]:
    """Omit `plot` and `torch`, which `help(kbest)` would import although their dependencies are optional."""
    return [*__all__, *(name for name in globals() if name.startswith("__"))]
