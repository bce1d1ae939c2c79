"""Make the variables of a first step ahead of it. TensorFlow traces a function twice if it makes any."""

from typing import Any

import keras

from tfspeed.internals.keras import model_graph


def build_for_step(model: keras.Model, batch: Any, trains: bool) -> None:
    """Build the optimizer and the metrics as Keras's own step would, for a model that is a built graph."""
    if (graph := model_graph.functional(model)) is None:
        return
    optimizer, metrics = model.optimizer, model._compile_metrics
    if trains and not optimizer.built and model.trainable_weights:
        with keras.name_scope(optimizer.name, caller=optimizer):
            optimizer.build(model.trainable_weights)
        optimizer.built = True
    targets = keras.utils.unpack_x_y_sample_weight(batch)[1]
    is_simple = len(graph.outputs) == 1 and not any(
        map(keras.tree.is_nested, (graph._outputs_struct, targets))
    )
    # What "accuracy" stands for follows from the last axes of the targets and the output.
    if metrics is not None and not metrics.built and is_simple and targets is not None:
        [output] = graph.outputs
        if None not in output.shape[1:]:
            metrics.build(targets, output)
