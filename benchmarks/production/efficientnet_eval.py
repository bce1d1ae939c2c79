"""EfficientNet's evaluation input (Tan and Le, 2019): a central crop that is decoded in part, and resized."""

import tensorflow as tf

from benchmarks.production import efficientnet


def build() -> tf.data.Dataset:
    return efficientnet.build(is_training=False)
