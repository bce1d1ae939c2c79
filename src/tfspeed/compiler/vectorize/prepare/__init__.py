"""Rewrite a function of one example into an equivalent one that is easier to batch."""
