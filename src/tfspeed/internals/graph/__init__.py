"""The private names of TensorFlow's graphs and functions."""
