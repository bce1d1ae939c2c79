"""Carry batches and decisions between the chief and the other workers."""
