"""The components of `kbest._core`, the parallel list Viterbi decoder."""
