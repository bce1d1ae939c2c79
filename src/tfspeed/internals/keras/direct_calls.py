"""Call the trace that a tf.function would pick, without the Python by which it picks one each time."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.framework.ops import EagerTensor

from tfspeed.internals.keras import step_traces

# The first calls trace and compile, which the job's clock tells by comparing them with the next.
_USUAL_CALLS = 5
_MOST_SHAPES = 4096
_Route = tuple[Any, Sequence[int]]  # a trace, and the place of each of its inputs in the flattened argument


class DirectCalls:
    """Stands in for `usual`, a function of one argument that calls a tf.function with `reduce_retracing`.

    Each new trace of such a function is wider than all before it, so the one that has served some shapes goes
    on serving them. It is the very same trace, whose kernels hold the places of seeded draws.
    """

    def __init__(self, usual: Callable[[Any], Any], trace_for: Callable[[Any], Any], by_shape: bool) -> None:
        """`trace_for` gives the trace that has just served an argument, or None if it may not be called."""
        self._usual, self._trace_for, self._by_shape = usual, trace_for, by_shape
        self._routes: dict[object, _Route] = {}
        self._structure: Any = None
        self._usual_calls = 0
        self.is_possible = True
        self.count = 0

    def __call__(self, argument: Any) -> Any:
        if self._usual_calls < _USUAL_CALLS:
            self._usual_calls += 1
            return self._usual(argument)
        if not self.is_possible or tf.config.functions_run_eagerly():
            return self._usual(argument)
        parts = tf.nest.flatten(argument)
        if not self._is_plain(argument, parts):
            self.is_possible = False
            return self._usual(argument)
        key = tuple(None if part is None else self._kind_of(part) for part in parts)
        if (route := self._routes.get(key)) is None:
            result = self._usual(argument)
            self._learn(key, argument, parts)
            return result
        trace, places = route
        given, self.count = [parts[place] for place in places], self.count + 1
        return trace._call_flat(given, trace.captured_inputs)

    def _kind_of(self, part: Any) -> object:
        return part._datatype_enum(), self._by_shape and part._shape_tuple()

    def _is_plain(self, argument: Any, parts: Sequence[Any]) -> bool:
        """Return whether the argument holds only dense tensors, and is nested like the earlier ones."""
        if not all(part is None or type(part) is EagerTensor for part in parts):
            return False
        if self._structure is None:
            self._structure = tf.nest.map_structure(lambda _: 0, argument)
        try:
            tf.nest.assert_same_structure(self._structure, argument)
        except (TypeError, ValueError):
            return False
        return True

    def _learn(self, key: object, argument: Any, parts: Sequence[Any]) -> None:
        places = {id(part): place for place, part in enumerate(parts) if part is not None}
        # A tensor that stands in two places does not show which of them feeds which input.
        if len(self._routes) >= _MOST_SHAPES or len(places) < sum(part is not None for part in parts):
            return
        if (trace := self._trace_for(argument)) is not None:
            inputs = step_traces.flattened(trace, argument)
            if all(id(given) in places for given in inputs):
                self._routes[key] = trace, [places[id(given)] for given in inputs]
                return
        self.is_possible = False
