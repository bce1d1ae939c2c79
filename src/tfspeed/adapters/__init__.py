"""A Keras model as its script trains it: its calls, its input, its state and its train function."""
