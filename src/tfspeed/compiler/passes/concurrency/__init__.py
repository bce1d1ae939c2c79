"""Passes that let parts of a pipeline run at the same time."""
