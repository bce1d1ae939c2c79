"""The patches of the libraries that turn a script's calls into events for the participants."""

import collections
import functools
import inspect
import math
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import FrameType
from typing import Any, get_args

from tfspeed.adapters.calls import Method, ModelCall, is_dataset
from tfspeed.adapters.frameworks import plain_loops
from tfspeed.compiler.analysis.access_pattern import ASSUMED_EPOCHS
from tfspeed.failures import Guard
from tfspeed.internals import callers
from tfspeed.internals.frames import is_building_a_model, is_keras, module_of
from tfspeed.internals.graph import autograph
from tfspeed.internals.patches import Original
from tfspeed.place import Place
from tfspeed.session.dispatch import Dispatcher, is_ours
from tfspeed.session.participant import PEEK_REQUESTS, CompiledCall, DatasetRead, Library, Participant, Patch

# After each read begins, the participants are shown so many calls of a tf.function that needs no new trace.
_CALLS_SHOWN, _MOST_FUNCTIONS = 8, 256


class Hooks:
    """Holds the replacements that `patches` lists. Each is given the library's own function as `original`."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._calls: collections.Counter[Method] = collections.Counter()
        self._unwatched: Callable[[], Any] = _nothing  # a weak reference to the latest iterator
        self._model_calls = 0  # under way
        self._shown: dict[int, tuple[int, float]] = {}  # the traces and calls of each tf.function, by its id
        self._dataset_class: type = type(None)
        self._other_loops = plain_loops.TrainingLoops(PEEK_REQUESTS)
        self._freeing_guard = Guard("preparing to free an iterator", "The end of an epoch may take longer.")

    def patches(self, library: Library) -> Iterator[Patch]:
        """Yield the owner, the name and the replacement of each function that is patched."""
        module = sys.modules[library]
        if library == "keras":
            yield module.Optimizer, "apply", self._update
        if library in ("keras", "tf_keras"):
            for method in get_args(Method):
                yield module.Model, method, functools.partial(self._model_call, method)
        for owner, name in plain_loops.gradient_functions(library):
            yield owner, name, functools.partial(self._other_gradient, library)
        if library != "tensorflow":
            return
        self._dataset_class = module.data.Dataset
        yield module.data.Dataset, "__init__", self._make_dataset
        yield module.data.Dataset, "__iter__", self._iterate
        yield autograph.iterator_class(), "__next__", self._next
        yield autograph.loop_module(), autograph.LOOP_FUNCTION, self._loop_in_graph
        yield type(module.function(len)), "__call__", self._call_compiled
        yield module.distribute.Strategy, "experimental_distribute_dataset", self._distribute
        yield module.distribute.Strategy, "distribute_datasets_from_function", self._distribute_each
        yield module.GradientTape, "__enter__", self._enter_tape
        yield module.GradientTape, "gradient", self._gradient

    def _model_call(self, method: Method, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        caller = _caller()
        if is_ours() or is_keras(caller) or (bound := _bound(original, args, kwargs)) is None:
            return original(*args, **kwargs)
        arguments = dict(bound.arguments)
        arguments.update(arguments.pop("kwargs", {}))
        model, place = arguments.pop("self"), Place(caller.f_code.co_filename, caller.f_lineno)
        call = ModelCall(method, model, arguments, place, self._calls[method], caller)
        self._calls[method] += 1
        self._model_calls += 1
        try:
            return self._dispatcher.around(
                Participant.around_model_call, call, lambda made: original(made.model, **made.arguments)
            )
        finally:
            self._model_calls -= 1

    def _make_dataset(self, original: Original, dataset: Any, /, *args: Any, **kwargs: Any) -> None:
        if not is_ours():
            self._dispatcher.notify(Participant.on_dataset, dataset)
        original(dataset, *args, **kwargs)

    def _iterate(self, original: Original, dataset: Any) -> Any:
        if is_ours():
            return self._new_iterator(original, dataset)
        caller = _caller()
        if is_keras(caller) and is_building_a_model(caller) and _has_seeded_layers(dataset):
            # Their later draws depend on how far this iterator reads ahead, and on when it is freed.
            return original(dataset)
        self._shown.clear()
        use, holder = "keras" if is_keras(caller) else "loop", callers.holder_of_iterator()
        read = DatasetRead(dataset, caller, use, holder=holder, by_iterator=True)
        if use == "loop" and not module_of(caller).startswith("tfspeed."):
            read = replace(read, dataset=self._chosen(read))
        if read.dataset is not dataset:
            return self._started(iter(read.dataset))
        iterator = self._dispatcher.around(
            Participant.around_iterator, read, lambda _: self._new_iterator(original, dataset)
        )
        if use == "loop":
            self._other_loops.note_iterator(iterator, caller)
        return self._started(iterator)

    def _new_iterator(self, original: Original, dataset: Any) -> Any:
        from tfspeed.internals.data import datasets

        iterator = original(dataset)
        with self._freeing_guard:
            datasets.free_in_background_if_safe(dataset, iterator)
        return iterator

    def _loop_in_graph(self, original: Original, dataset: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_ours():
            dataset = self._chosen(DatasetRead(dataset, _caller(), "loop", may_stop=True, in_graph=True))
        return self._started(original(dataset, *args, **kwargs))

    def _call_compiled(self, original: Original, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_ours():
            return original(function, *args, **kwargs)
        has_dataset = False
        for value in (*args, *kwargs.values()) if kwargs else args:  # A plain loop costs a step the least.
            has_dataset = has_dataset or self._dataset_class in type(value).__mro__
        if has_dataset and not _ignores_errors(function):
            chosen = functools.partial(self._chosen_for_function, caller=_caller())
            args, kwargs = tuple(map(chosen, args)), {name: chosen(value) for name, value in kwargs.items()}
        if self._model_calls:
            result = original(function, *args, **kwargs)
            return self._started(result) if has_dataset else result
        traces = function.experimental_get_tracing_count()
        earlier, calls = self._shown.get(id(function), (0, 0))
        if calls >= _CALLS_SHOWN and traces == earlier and not has_dataset:
            return original(function, *args, **kwargs)
        if not self._dispatcher.wants_every_call:
            if len(self._shown) > _MOST_FUNCTIONS:
                self._shown.clear()
            if traces != earlier:  # One that is traced again after it had settled is shown from then on.
                calls = -math.inf if calls >= _CALLS_SHOWN and traces else min(calls, 0)
            self._shown[id(function)] = traces, calls + bool(traces)
        result = self._dispatcher.around(
            Participant.around_compiled_call,
            CompiledCall(function, args, kwargs),
            lambda made: original(made.function, *made.args, **made.kwargs),
        )
        return self._started(result) if has_dataset else result

    def _distribute(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        caller = _caller()
        if is_ours() or is_keras(caller) or (bound := _bound(original, args, kwargs)) is None:
            return original(*args, **kwargs)
        bound.arguments["dataset"] = self._chosen_for_replicas(bound.arguments["dataset"], caller)
        return self._started(original(*bound.args, **bound.kwargs))

    def _distribute_each(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        caller = _caller()
        if is_ours() or (bound := _bound(original, args, kwargs)) is None:
            return original(*args, **kwargs)
        make = bound.arguments["dataset_fn"]
        bound.arguments["dataset_fn"] = lambda context: self._chosen_for_replicas(make(context), caller)
        return self._started(original(*bound.args, **bound.kwargs))

    def _next(self, original: Original, iterator: Any) -> Any:
        is_unwatched, others = iterator is self._unwatched(), self._other_loops
        if self._model_calls or (is_unwatched and not others.is_following) or is_ours():
            return original(iterator)
        is_watched = not is_unwatched and self._dispatcher.ask(Participant.on_next, iterator)
        if others.is_following and others.note_request(iterator):
            self._dispatcher.notify(Participant.on_other_step, iterator)
        if self._dispatcher.overriding(Participant.around_next):
            return self._dispatcher.around(Participant.around_next, iterator, original)
        self._unwatched = _nothing if is_watched else weakref.ref(iterator)
        return original(iterator)

    def _other_gradient(self, library: Library, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        if not (self._model_calls or is_ours()):
            self._other_loops.note_gradient(library)
            self._dispatcher.notify(Participant.on_other_gradient, library)
        return original(*args, **kwargs)

    def _enter_tape(self, original: Original, tape: Any) -> Any:
        if not is_ours():
            self._dispatcher.notify(Participant.on_tape, _caller())
        return original(tape)

    def _gradient(self, original: Original, tape: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_ours():
            return original(tape, *args, **kwargs)
        sources = kwargs.get("sources", args[1:2])
        return self._dispatcher.around(
            Participant.around_gradient, sources, lambda _: original(tape, *args, **kwargs)
        )

    def _update(self, original: Original, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_ours():
            return original(optimizer, *args, **kwargs)
        return self._dispatcher.around(
            Participant.around_update, optimizer, lambda _: original(optimizer, *args, **kwargs)
        )

    def _chosen(self, read: DatasetRead) -> Any:
        """Return the dataset that the participants want to be read in place of the script's."""
        return self._dispatcher.fold(Participant.before_read, read).dataset

    def _chosen_for_function(self, value: Any, caller: FrameType) -> Any:
        return self._chosen(DatasetRead(value, caller, "loop", may_stop=True)) if is_dataset(value) else value

    def _chosen_for_replicas(self, dataset: Any, caller: FrameType) -> Any:
        read = DatasetRead(dataset, caller, "distribution", ASSUMED_EPOCHS, may_stop=True, distributed=True)
        return self._chosen(read) if is_dataset(dataset) else dataset

    def _started(self, result: Any) -> Any:
        """Tell the participants what the call that began a read has returned, and pass that on."""
        if not is_ours():
            self._dispatcher.notify(Participant.after_read, result)
        return result


def _nothing() -> None:
    return None


def _caller() -> FrameType:
    """Return the frame that called the patched function. The replacement and its wrapper lie between."""
    return sys._getframe(3)


def _has_seeded_layers(dataset: Any) -> bool:
    from tfspeed.internals.data import outlines

    with Guard("looking for a pipeline's seeds", "Keras's first batch is read as written."):
        return bool(outlines.seed_variables(dataset))
    return True


def _ignores_errors(function: Any) -> bool:
    """Return whether the tf.function may add `ignore_errors` to its argument, which no search could see."""
    return "ignore_errors" in getattr(getattr(function.python_function, "__code__", None), "co_names", ())


_signature = functools.cache(inspect.signature)


def _bound(
    function: Original, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> inspect.BoundArguments | None:
    try:
        return _signature(function).bind(*args, **kwargs)
    except TypeError:
        return None  # It is the script's mistake, for the real function to report.
