"""Measure a model's quality and its latency."""
