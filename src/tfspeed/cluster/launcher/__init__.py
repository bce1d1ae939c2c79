"""Start and supervise a job's workers. Imports no TensorFlow."""
