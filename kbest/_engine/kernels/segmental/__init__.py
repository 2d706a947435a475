"""The Viterbi pass of a semi-Markov model, over complete segments."""
