"""The trellis that every kernel reads: graphs, emission scores, step weights and input readers."""
