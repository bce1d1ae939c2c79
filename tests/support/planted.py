"""A clock that moves only by the costs that a test plants."""

import numpy as np
import tensorflow as tf

NOW = [0.0]


def spend(seconds):
    NOW[0] += seconds
    return np.float32(0)


def in_graph(seconds):
    return tf.ensure_shape(tf.numpy_function(lambda: spend(seconds), [], tf.float32), [])
