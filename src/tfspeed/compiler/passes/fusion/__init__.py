"""Passes that make the calls of functions fewer and cheaper."""
