"""Measure where a training step's time goes."""
