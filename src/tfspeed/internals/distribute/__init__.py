"""The private names of tf.distribute, and of TensorFlow's servers."""
