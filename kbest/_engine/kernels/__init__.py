"""One step of the Viterbi, forward or backward recursion, in three semirings."""
