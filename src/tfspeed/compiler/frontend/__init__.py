"""From a Dataset to the IR."""
