"""The values of the string options, as types and as tuples for validation and for the command line."""

from typing import Literal, get_args

Mode = Literal["local", "global"]
Strand = Literal["both", "+", "-"]
Filter = Literal["none", "hmmer"]
Cutoff = Literal["gathering", "trusted", "noise"]
ColumnRule = Literal["half_gaps", "map"]
PriorName = Literal["blocks9", "background", "constant"]
AlignmentFormat = Literal["stockholm", "a2m"]

MODES = get_args(Mode)
STRANDS = get_args(Strand)
FILTERS = get_args(Filter)
COLUMN_RULES = get_args(ColumnRule)
PRIORS = get_args(PriorName)
ALIGNMENT_FORMATS = get_args(AlignmentFormat)
