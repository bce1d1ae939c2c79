"""Follow random numbers and examples through a function."""

import os
from collections.abc import Callable, Iterable

import tensorflow as tf

from tfspeed.compiler.ir import families
from tfspeed.compiler.ir.effects import DRAWS_IN_ORDER, Effect, effect_of
from tfspeed.compiler.ir.ops import Function, Op, Value
from tfspeed.internals.user_files import is_users


def dependents(
    function: Function, start: Iterable[Value], stops: Callable[[Op], bool] = lambda _: False
) -> set[Value]:
    """Return the values whose contents, and not only whose shapes, depend on `start`."""
    found = set(start)
    for op in function.ops:
        if op.type not in families.SHAPE_QUERIES and not stops(op) and not found.isdisjoint(op.inputs):
            found.update(op.outputs)
    return found


def alters_examples(function: Function, draw: Op, stops: Callable[[Op], bool] = lambda _: False) -> bool:
    """Return whether a result mixes the draw with the function's arguments, as an augmentation does."""
    mixed = dependents(function, draw.outputs, stops) & dependents(function, function.arguments)
    return not mixed.isdisjoint(function.results)


def is_random(op: Op) -> bool:
    of_generator = op.type == "RngReadAndSkip" or (
        op.type.startswith("Stateful") and op.type not in families.CALLS
    )
    effect = effect_of(op)
    random = of_generator or (
        bool(effect & (Effect.RANDOM | DRAWS_IN_ORDER)) and not effect & Effect.UNLISTED
    )
    return random and all(value.dtype != tf.variant for value in op.outputs[:1])


def name_of_draw(op: Op) -> str:
    """Return the name of the function or layer that the user called for this draw, such as random_flip."""
    frames = list(op.traceback or ())
    last = max((number for number, frame in enumerate(frames) if is_users(frame.filename)), default=-1)
    for frame in frames[last + 1 :]:
        for name in (frame.name, os.path.basename(frame.filename).removesuffix(".py")):
            if "rand" in name and name not in ("random", "random_ops", "stateless_random_ops"):
                return str(name)
    return "a random draw"
