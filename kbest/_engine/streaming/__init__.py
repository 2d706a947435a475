"""Online Viterbi decoding and filtering of an input that arrives in chunks."""
