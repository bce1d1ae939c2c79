"""Turn a function of one example into a function of a batch."""
