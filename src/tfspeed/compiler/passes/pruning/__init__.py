"""Passes that leave out work, or data, that the result does not need."""
