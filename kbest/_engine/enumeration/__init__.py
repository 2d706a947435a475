"""k-best enumeration of paths and labellings from one Viterbi pass."""
