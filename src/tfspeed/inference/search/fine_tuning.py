"""A short training of a rewritten model, on the original's loss or else towards the original's outputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfspeed.experiment.budget import Budget
from tfspeed.inference.data.examples import Examples
from tfspeed.inference.scoring.measures import are_probabilities, losses_of, per_output
from tfspeed.inference.sources import SourceModel
from tfspeed.internals.keras import infer_keras

_WARM_UP = 0.05
_STEPS_AN_EPOCH = 400  # aimed for, with batches of 16 to 128


@dataclass(frozen=True)
class Lesson:
    examples: Examples  # with a target for each output
    losses: tuple[Any, ...]
    weights: tuple[float, ...]
    batch_size: int
    steps: int


def lesson_for(original: SourceModel, training: Examples, epochs: int) -> Lesson:
    losses = losses_of(original) if training.y else [None] * len(original.output_names)
    targets: list[Any] = list(training.y or losses)
    weights = per_output(infer_keras.compiled_loss_weights(original.model), original.output_names)
    if None in losses:
        for number, output in enumerate(original.predict(training.x)):
            if losses[number] is None:
                targets[number] = output
                losses[number] = "kl_divergence" if are_probabilities(output) else "mean_squared_error"
    batch_size = original.inputs[0].shape[0] or min(max(len(training) // _STEPS_AN_EPOCH, 16), 128)
    return Lesson(
        Examples(training.x, tuple(targets)),
        tuple(losses),
        tuple(1.0 if weight is None else weight for weight in weights),
        batch_size,
        epochs * max(len(training) // batch_size, 1),
    )


def fine_tune(model: Any, lesson: Lesson, rate: float, budget: Budget, callbacks: Sequence[Any] = ()) -> Any:
    """Trains `model`, which must be our own copy. Raises OutOfTime."""

    def as_outputs(items: Sequence[Any]) -> Any:
        return keras.tree.pack_sequence_as(model.output, list(items))

    # Not a generator: TensorFlow can deadlock when it closes one that it is still reading ahead in.
    count, size = len(lesson.examples), lesson.batch_size
    rng, epochs = np.random.default_rng(0), math.ceil(lesson.steps * size / count)
    order = np.concatenate([rng.permutation(count) for _ in range(epochs)])[: lesson.steps * size]
    x = keras.tree.pack_sequence_as(infer_keras.input_structure(model), list(lesson.examples.x))
    with tf.device("CPU"):
        whole = keras.tree.map_structure(tf.constant, (x, as_outputs(lesson.examples.y or ())))
    batches = tf.data.Dataset.from_tensor_slices(order.reshape(-1, size)).map(
        lambda rows: keras.tree.lists_to_tuples(keras.tree.map_structure(lambda a: tf.gather(a, rows), whole))
    )

    warm_up = int(_WARM_UP * lesson.steps) + 1
    schedule = keras.optimizers.schedules.CosineDecay(
        0.0, max(lesson.steps - warm_up, 1), warmup_target=rate, warmup_steps=warm_up
    )
    model.trainable = True  # a base that was frozen has been changed too
    model.compile(
        keras.optimizers.Adam(schedule), as_outputs(lesson.losses), loss_weights=as_outputs(lesson.weights)
    )
    in_time = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda batch, logs: budget.check())
    model.fit(batches, shuffle=False, callbacks=[in_time, *callbacks], verbose=0)
    return model
