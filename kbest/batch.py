"""The thread pool of the batch methods, for use in applications."""

from kbest._support.threads import ordered_map

__all__ = ["ordered_map"]
