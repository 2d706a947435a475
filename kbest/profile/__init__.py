"""Profile HMMs of sequence families: build one, search with it, and list the k best alignments."""

from kbest.profile.alignments import Alignment, Alignments
from kbest.profile.loading import load, read_hmmer
from kbest.profile.model import Profile
from kbest.profile.priors import BLOCKS9, DirichletMixture
from kbest.profile.ranking import Domain, Hit
lazy from kbest.profile.building import build, build_all
lazy from kbest.profile.multiple import write_alignment
lazy from kbest.profile.refinement import Refinement, refine

__all__ = [
    "BLOCKS9",
    "Alignment",
    "Alignments",
    "DirichletMixture",
    "Domain",
    "Hit",
    "Profile",
    "Refinement",
    "build",
    "build_all",
    "load",
    "read_hmmer",
    "refine",
    "write_alignment",
]
