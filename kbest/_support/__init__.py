"""Argument validation, resource limits and the thread pool."""
