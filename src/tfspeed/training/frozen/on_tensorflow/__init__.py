"""Cut a step that TensorFlow has traced, and a tf.data pipeline before it."""
