"""Run an unmodified script under tfspeed. Importing this package imports no TensorFlow."""
