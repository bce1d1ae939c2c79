"""The examples on which `compress` calibrates and scores a model."""
