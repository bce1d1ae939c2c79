"""The private names of tf.data."""
