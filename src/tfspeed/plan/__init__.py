"""A plan holds what a search decided, for other runs to apply. Nothing here imports TensorFlow."""
