"""Intercept a script's writes to files."""
