"""Passes for work on values whose shape differs from one example to the next."""
