"""The pickle format of the public classes, and the migration of released pickles."""
