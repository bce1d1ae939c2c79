"""Read, scale and split the examples on which `compress` calibrates and scores a model."""
