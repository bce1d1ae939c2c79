"""Read what this machine has, how it is set up and how busy it is. Nothing here imports TensorFlow."""
