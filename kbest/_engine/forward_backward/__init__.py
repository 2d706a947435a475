"""The forward-backward algorithm, and the other sum-product computations."""
