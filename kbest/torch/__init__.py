"""A CRF layer for PyTorch, with k-best decoding and marginals, and forced alignment. Requires the package `torch`."""

from kbest.torch._crf import CRF, TopK
from kbest.torch._forced_align import forced_align

__all__ = ["CRF", "TopK", "forced_align"]
