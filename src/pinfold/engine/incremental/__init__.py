"""Incremental runs: leaving out the items that an earlier run has finished."""
