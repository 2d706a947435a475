"""Models from named states and length distributions."""
