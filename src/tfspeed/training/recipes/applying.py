"""Change the arguments and the learning rate of a `fit` by a recipe, on one device or on several."""

import math
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from tfspeed.adapters import inputs
from tfspeed.adapters.calls import ModelCall
from tfspeed.adapters.inputs import FitInput
from tfspeed.plan.settings import Plan, Recipe
from tfspeed.refusal import Refusal
from tfspeed.training import callbacks
from tfspeed.training.recipes import rates


def with_batch_size(call: ModelCall, plan: Plan, replicas: int = 1) -> tuple[ModelCall, float]:
    """Return the call with the recipe's batch size for each replica, and that as a multiple of the script's.

    Raises Refusal where the script rules the recipe out.
    """
    recipe = plan.recipe
    if (recipe.changes_rates or replicas > 1) and (why := callbacks.own_schedule(call.model, call.arguments)):
        raise why
    if recipe.optimizer != "script":
        rates.require_replaceable(call.model.optimizer)
    growth = growth_to(recipe.batch_size, call.arguments, plan.tuned_for.batch_size)
    return with_larger_batches(call, growth * replicas), growth


def growth_to(size: int, arguments: Mapping[str, Any], assumed: int) -> float:
    """Return `size` as a multiple of the script's batch size, which is `assumed` if it does not show."""
    if not size:
        return 1.0
    data = _resizable(arguments)
    written = data.batch_size or assumed
    if data.kind == "dataset" and (not written or size % written):
        raise Refusal("own-batches", f"batch_size must be a multiple of the pipeline's {written or 'own'}")
    return size / written


def _resizable(arguments: Mapping[str, Any]) -> FitInput:
    if (data := FitInput(arguments)).kind not in ("arrays", "dataset"):
        raise Refusal("own-batches", f"a {type(data.x).__name__} makes its own batches")
    return data


def with_larger_batches(call: ModelCall, growth: float) -> ModelCall:
    """Return the call with batches `growth` times as large. An epoch reads no more examples than before."""
    if growth == 1:
        return call
    if (data := _resizable(call.arguments)).kind == "dataset":
        call = call.with_arguments(x=merged(data.x, int(growth)))
    else:
        call = call.with_arguments(batch_size=round((data.batch_size or 0) * growth))
        if data.arguments.get("validation_steps"):  # which would otherwise cover other examples
            call = call.with_arguments(validation_batch_size=_validation_batch_size(data))
    if not (steps := data.step_limit):
        return call
    # An epoch over all the data must stay one: Keras would make the next of the batch that is left over.
    reads_all = steps >= (data.length or math.inf)
    steps = FitInput(call.arguments).length if reads_all else max(int(steps / growth), 1)
    return call.with_arguments(steps_per_epoch=steps)


def _validation_batch_size(data: FitInput) -> int | None:
    if size := data.arguments.get("validation_batch_size") or data.arguments.get("batch_size"):
        return int(size)
    x = keras.utils.unpack_x_y_sample_weight(data.split_off_validation().get("validation_data"))[0]
    held_out = FitInput({"x": x, "steps_per_epoch": data.arguments["validation_steps"]})
    return held_out.batch_size if held_out.kind == "arrays" else None


def merged(dataset: tf.data.Dataset, count: int) -> tf.data.Dataset:
    """Join each `count` batches into one. Unlike `rebatch`, this keeps the dataset's length known."""
    if count == 1:
        return dataset
    if not inputs.has_steady_shapes(dataset.element_spec):
        raise Refusal("varying-shapes", "batches of different shapes cannot be joined")

    def with_length(*parts: Any) -> Any:
        batch = parts if type(dataset.element_spec) is tuple else parts[0]
        return batch, tf.shape(tf.nest.flatten(batch)[0])[0]

    def joined(batches: Any, lengths: tf.Tensor) -> Any:
        real = tf.sequence_mask(lengths)
        return tf.nest.map_structure(lambda part: tf.boolean_mask(part, real), batches)

    return dataset.map(with_length).padded_batch(count).map(joined).prefetch(1)


def shortened(call: ModelCall, epochs: int) -> ModelCall:
    """Return the call with at most this many epochs, unless that is 0."""
    if not epochs:
        return call
    given = call.arguments
    last = min(given.get("initial_epoch", 0) + epochs, given.get("epochs", 1))
    if (every := given.get("validation_freq", 1)) != 1:
        # The script may read the last epoch's validation from the history.
        validated = every if isinstance(every, list) else range(every, last, every)
        call = call.with_arguments(validation_freq=[*validated, last])
    return call.with_arguments(epochs=last)


def schedule(call: ModelCall, recipe: Recipe, growth: float, replicas: int = 1) -> tuple[str, float] | None:
    """Return the name and the peak of the recipe's schedule, or None where the script's rate stays."""
    if recipe.schedule == "script" and not recipe.learning_rate and growth * replicas == 1:
        return None
    optimizer = call.model.optimizer
    for_one = recipe.learning_rate or float(optimizer.learning_rate) * rates.rate_scaling(optimizer, growth)
    name = "warm-up" if recipe.schedule == "script" and replicas > 1 else recipe.schedule
    return name, for_one * rates.rate_scaling(optimizer, replicas)
