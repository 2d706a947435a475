"""The step of the passes that compute a band, compiled once for each instruction set."""
