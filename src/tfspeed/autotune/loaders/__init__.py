"""Decide whether a Python loader may be rewritten under `pure-python`, and whether workers help it."""
