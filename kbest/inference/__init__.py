"""The algorithms behind the methods of a model, and their results."""
