"""Readers and writers of file formats. This package imports none of its modules."""
