"""The patches of TensorFlow and Keras that last for a whole script, in one table.

Each swaps a dataset for its faster version, passes a model's call through the participants, or lets the
observer look.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any, cast

from tfspeed.adapters.calls import ModelCall, is_dataset
from tfspeed.internals import callers
from tfspeed.internals.frames import is_keras, without_our_frames
from tfspeed.internals.graph import autograph
from tfspeed.internals.patches import owner_of
from tfspeed.place import Place
from tfspeed.session import loops
from tfspeed.session.chain import CallChain, is_ours
from tfspeed.session.input_optimizer import InputOptimizer, Use

# Changes the arguments of a call, given the frame that makes it.
Swap = Callable[[InputOptimizer, dict[str, Any], FrameType], None]
# A distributed dataset is read by a training loop whose length we cannot see.
_ASSUMED_PASSES = 10


def _iterate(uses: InputOptimizer, call: dict[str, Any], caller: FrameType) -> None:
    reading = loops.reading_at(caller)
    if reading is not None and not is_keras(caller):
        use = Use("loop", 1, reading.steps, may_stop=reading.may_stop, recurs=not reading.built_here)
        call["self"] = uses.for_loop(call["self"], replace(use, holder=callers.holder_of_iterator()), caller)


def _loop_compiled(uses: InputOptimizer, call: dict[str, Any], caller: FrameType) -> None:
    name = autograph.LOOP_DATASET
    call[name] = uses.for_loop(call[name], Use("loop", 1, may_stop=True), caller)


def _call_compiled(uses: InputOptimizer, call: dict[str, Any], caller: FrameType) -> None:
    def faster(value: object) -> object:
        return uses.for_loop(value, Use("loop", 1, may_stop=True), caller) if is_dataset(value) else value

    # A stage that the function adds to its argument is hidden from the search.
    if "ignore_errors" in getattr(getattr(call["self"].python_function, "__code__", None), "co_names", ()):
        return
    call["args"] = tuple(map(faster, call.get("args", ())))
    call["kwds"] = {name: faster(value) for name, value in call.get("kwds", {}).items()}


def _distribute(uses: InputOptimizer, call: dict[str, Any], caller: FrameType) -> None:
    if is_dataset(call["dataset"]) and not is_keras(caller):
        call["dataset"] = uses.for_loop(call["dataset"], _DISTRIBUTED, caller)


def _distribute_each(uses: InputOptimizer, call: dict[str, Any], caller: FrameType) -> None:
    make = call["dataset_fn"]

    def make_faster(context: object) -> object:
        dataset = make(context)
        return uses.for_loop(dataset, _DISTRIBUTED, caller) if is_dataset(dataset) else dataset

    call["dataset_fn"] = make_faster


_DISTRIBUTED = Use("distribution", _ASSUMED_PASSES, may_stop=True, distributed=True)


@dataclass(frozen=True)
class Hook:
    library: str
    owner: Callable[[Any], Any]  # from the library: a module, or a class that has or inherits the method
    method: str
    # A function; or the name of the observer's method that stands in, if it has one; or None for a method of
    # a model, whose calls go through the participants.
    how: Swap | str | None = None
    only_given_a_dataset: bool = False  # for a method that is called on every step


def _compiled(tf: Any) -> type:
    return type(tf.function(len))


# A later hook of the same method is put around an earlier one.
HOOKS = (
    Hook("keras", lambda keras: keras.Model, "fit"),
    Hook("keras", lambda keras: keras.Model, "evaluate"),
    Hook("keras", lambda keras: keras.Model, "predict"),
    Hook("keras", lambda keras: keras.Optimizer, "apply", "updating"),
    Hook("tensorflow", lambda tf: tf.data.Dataset, "__init__", "dataset_made"),
    Hook("tensorflow", lambda _: autograph.iterator_class(), "__next__", "next_element"),
    Hook("tensorflow", lambda tf: tf.GradientTape, "__enter__", "recording"),
    Hook("tensorflow", lambda tf: tf.GradientTape, "gradient", "gradient"),
    Hook("tensorflow", lambda _: autograph.loop_module(), autograph.LOOP_FUNCTION, "looping"),
    Hook("tensorflow", _compiled, "__call__", "call_compiled"),
    Hook("tensorflow", lambda tf: tf.data.Dataset, "__iter__", _iterate),
    Hook("tensorflow", lambda _: autograph.loop_module(), autograph.LOOP_FUNCTION, _loop_compiled),
    Hook("tensorflow", _compiled, "__call__", _call_compiled, only_given_a_dataset=True),
    Hook("tensorflow", lambda tf: tf.distribute.Strategy, "experimental_distribute_dataset", _distribute),
    Hook(
        "tensorflow", lambda tf: tf.distribute.Strategy, "distribute_datasets_from_function", _distribute_each
    ),
)


def install(library: str, uses: InputOptimizer, chain: CallChain) -> None:
    with uses.guard():
        for hook in HOOKS:
            if hook.library != library or (
                isinstance(hook.how, str) and not hasattr(uses.observer, hook.how)
            ):
                continue
            holder = hook.owner(sys.modules[library])
            owner = owner_of(holder, hook.method)
            original = vars(owner)[hook.method]
            if hook.how is None:
                wrapper = _chained(original, hook, uses, chain)
            elif isinstance(hook.how, str):
                wrapper = _observed(original, getattr(uses.observer, hook.how))
            else:
                wrapper = _swapping(original, hook, hook.how, uses)
            setattr(owner, hook.method, functools.wraps(original)(wrapper))


def _observed(original: Callable[..., Any], stand_in: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs) if is_ours() else stand_in(original, *args, **kwargs)
        except BaseException as error:
            error.__traceback__ = without_our_frames(error.__traceback__)
            raise

    return wrapper


def _swapping(
    original: Callable[..., Any], hook: Hook, swap: Swap, uses: InputOptimizer
) -> Callable[..., Any]:
    signature = inspect.signature(original)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        given = args[:1]
        wanted = not hook.only_given_a_dataset or any(map(is_dataset, (*args, *kwargs.values())))
        if wanted and not is_ours():
            with uses.guard():
                if (call := _bound(signature, args, kwargs)) is not None:
                    swap(uses, call.arguments, sys._getframe(1))
                    args, kwargs = call.args, call.kwargs
        try:
            # An optimized dataset has its own way of starting a pass.
            swapped = hook.method == "__iter__" and args[0] is not given[0]
            result = iter(args[0]) if swapped else original(*args, **kwargs)
            if wanted and not is_ours():
                uses.observer.started(result)
            if hook.method == "__iter__" and not swapped:
                uses.spare_the_wait(args[0], result)
            return result
        except BaseException as error:
            error.__traceback__ = without_our_frames(error.__traceback__)
            raise

    return wrapper


def _chained(
    original: Callable[..., Any], hook: Hook, uses: InputOptimizer, chain: CallChain
) -> Callable[..., Any]:
    signature = inspect.signature(original)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1)
        try:
            if is_ours() or is_keras(caller) or (bound := _bound(signature, args, kwargs)) is None:
                return original(*args, **kwargs)
            arguments = dict(bound.arguments)
            arguments.update(arguments.pop("kwargs", {}))
            model, place = arguments.pop("self"), Place(caller.f_code.co_filename, caller.f_lineno)
            call = ModelCall(
                cast(Any, hook.method), model, arguments, place, chain.counts[hook.method], caller
            )
            return chain.run(call, lambda made: original(made.model, **made.arguments))
        except BaseException as error:
            error.__traceback__ = without_our_frames(error.__traceback__)
            raise

    return wrapper


def _bound(
    signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> inspect.BoundArguments | None:
    try:
        return signature.bind(*args, **kwargs)
    except TypeError:
        return None  # The script's mistake, for the real method to report.
