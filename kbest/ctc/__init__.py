"""Inference on the output of a network trained with connectionist temporal classification (CTC)."""

from kbest.ctc._alignment import align_batch, chain
from kbest.ctc._alignment_graph import BLANK_LABEL
from kbest.ctc._decoding import Transcript, decode, decode_batch
from kbest.ctc._transcript import WILDCARD, OneOf

__all__ = ["BLANK_LABEL", "WILDCARD", "OneOf", "Transcript", "align_batch", "chain", "decode", "decode_batch"]
