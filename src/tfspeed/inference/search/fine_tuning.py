"""Train a rewritten model briefly, on the original's loss or else towards the original's outputs."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfspeed.experiment.budget import Budget
from tfspeed.inference.data.preparation import PreparedModel
from tfspeed.inference.scoring.metrics import are_probabilities, losses_of, per_output
from tfspeed.internals.keras import model_graph

_WARM_UP = 0.05
_STEPS_AN_EPOCH = 400  # aimed for, with batches of 16 to 128


class FineTuner:
    """Trains rewritten copies of one model, each on the same batches."""

    def __init__(self, model: PreparedModel, epochs: int, budget: Budget) -> None:
        original, training = model.source, model.splits.training
        assert training is not None
        self._budget, self._inputs = budget, training.x
        self._losses = losses_of(original) if training.y else [None] * len(original.output_names)
        self._targets: list[Any] = list(training.y or self._losses)
        if None in self._losses:  # Those outputs are distilled from the original's.
            for i, output in enumerate(original.predict(training.x)):
                if self._losses[i] is None:
                    self._targets[i] = output
                    self._losses[i] = "kl_divergence" if are_probabilities(output) else "mean_squared_error"
        weights = per_output(model_graph.compiled_loss_weights(original.model), original.output_names)
        self._loss_weights = [1.0 if weight is None else weight for weight in weights]

        count, rng = len(training), np.random.default_rng(0)
        size = original.inputs[0].shape[0] or min(max(count // _STEPS_AN_EPOCH, 16), 128)
        total = epochs * max(count // size, 1) * size
        order = np.concatenate([rng.permutation(count) for _ in range(math.ceil(total / count))])
        self._rows_by_step = order[:total].reshape(-1, size)

    def fit(self, model: Any, rate: float, *callbacks: Any) -> Any:
        """Train and return `model`, which must be our own copy. Raise OutOfTime once the budget is spent."""

        def as_outputs(items: Sequence[Any]) -> Any:
            return keras.tree.pack_sequence_as(model.output, list(items))

        def batch_of(rows: tf.Tensor) -> Any:
            return keras.tree.lists_to_tuples(keras.tree.map_structure(lambda a: tf.gather(a, rows), data))

        x = keras.tree.pack_sequence_as(model_graph.input_structure(model), list(self._inputs))
        with tf.device("CPU"):
            data = keras.tree.map_structure(tf.constant, (x, as_outputs(self._targets)))
        # Not a generator: TensorFlow can deadlock when it closes one that it is still reading ahead in.
        batches = tf.data.Dataset.from_tensor_slices(self._rows_by_step).map(batch_of)

        steps = len(self._rows_by_step)
        warm_up = int(_WARM_UP * steps) + 1
        schedule = keras.optimizers.schedules.CosineDecay(
            0.0, max(steps - warm_up, 1), warmup_target=rate, warmup_steps=warm_up
        )
        model.trainable = True  # a base that was frozen has been changed too
        losses, weights = as_outputs(self._losses), as_outputs(self._loss_weights)
        model.compile(keras.optimizers.Adam(schedule), losses, loss_weights=weights)
        in_time = keras.callbacks.LambdaCallback(
            on_train_batch_begin=lambda batch, logs: self._budget.check()
        )
        model.fit(batches, shuffle=False, callbacks=[in_time, *callbacks], verbose=0)
        return model
