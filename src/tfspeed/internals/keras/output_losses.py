"""Average the logged loss of each output as Keras does, in a model with several.

It weighs a batch by its size as traced. That is known for batches like the first, and counts as 1 for others.
Our steps are traced for any size, so the same weights have to be given.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfspeed.internals.patches import patched


def may_have_several(model: keras.Model) -> bool:
    """Return whether the model may have several outputs. A subclass's are unknown before its first step."""
    return model._compile_loss is not None and len(getattr(model, "outputs", None) or ()) != 1


def weight_of(rows: Any, usual_rows: int) -> tf.Tensor:
    return tf.where(tf.equal(rows, usual_rows), float(usual_rows), 1.0)


def weighted(model: keras.Model, weight: Callable[[], Any]) -> contextlib.AbstractContextManager[None]:
    """Weigh the outputs' losses in the step being traced, but not in an inner tf.function, which lives on."""
    graph = tf.compat.v1.get_default_graph()

    def update(original: Callable[..., Any], metric: Any, values: Any, sample_weight: Any = None) -> Any:
        of_an_output = any(metric is own for own in getattr(model._compile_loss, "metrics", ()))
        if of_an_output and sample_weight is None and tf.compat.v1.get_default_graph() is graph:
            sample_weight = weight()
        return original(metric, values, sample_weight=sample_weight)

    return patched((keras.metrics.Mean, "update_state", update))
