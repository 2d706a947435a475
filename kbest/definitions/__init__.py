"""The components of a model definition: alphabets, labels, transitions, durations and tying."""
