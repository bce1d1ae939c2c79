"""The private names of Keras."""
