"""Versions of a model's train step: compiled, grouped, or in another precision."""
