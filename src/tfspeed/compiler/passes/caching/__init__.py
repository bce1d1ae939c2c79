"""Passes that keep results from one epoch for the next."""
