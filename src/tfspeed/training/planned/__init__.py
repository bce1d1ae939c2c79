"""Carry out a plan in one `fit`."""
