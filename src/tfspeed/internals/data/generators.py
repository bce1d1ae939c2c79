"""Reach the iterators that `from_generator` keeps for a user's generator, and its own conversion of a row."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from tensorflow.python.data.util import nest
from tensorflow.python.ops import script_ops

from tfspeed.internals.graph import python_calls

_spare_numbers = itertools.count(-1, -1)  # TensorFlow counts its iterators from zero up.


class GeneratorState:
    """Stands for what TensorFlow holds of one `from_generator`. Its iterators are named by numbers."""

    def __init__(self, advance: Callable[..., Any], state: Any, structure: Any) -> None:
        self._advance, self._state, self._structure = advance, state, structure

    @classmethod
    def of(cls, token: bytes) -> "GeneratorState | None":
        """Return the state behind the token of the call that gives the next element, if it is as expected."""
        advance = python_calls.function_of(token)
        held = inspect.getclosurevars(advance).nonlocals if inspect.isfunction(advance) else {}
        if advance is None or not {"generator_state", "output_types", "flattened_shapes"} <= held.keys():
            return None
        return cls(advance, held["generator_state"], held["output_types"])

    def iterator(self, number: int) -> Any:
        """Return the iterator of this number. The first time, that calls the user's code."""
        return self._state.get_iterator(number)

    def replace_iterator(self, number: int, iterator: Iterator[Any]) -> None:
        self._state._iterators[number] = iterator

    def flattening(self) -> Callable[[Any], Sequence[Any]]:
        """Return a function that gives a row's parts, and raises ValueError or TypeError for a wrong one."""
        structure = self._structure
        members = structure.values() if type(structure) is dict else structure
        if not nest.is_nested(structure):
            return lambda row: (row,)

        def in_general(row: Any) -> Sequence[Any]:
            return list(nest.flatten_up_to(structure, row))

        if type(structure) not in (tuple, dict) or any(map(nest.is_nested, members)):
            return in_general
        if type(structure) is tuple:
            return lambda row: row if type(row) is tuple and len(row) == len(structure) else in_general(row)
        keys, names = structure.keys(), sorted(structure)
        return lambda row: (
            [row[n] for n in names] if type(row) is dict and row.keys() == keys else in_general(row)
        )

    def converted(self, row: Any) -> list[np.ndarray]:
        """Return a row's arrays as TensorFlow itself makes them, or raise its error."""
        self.replace_iterator(number := next(_spare_numbers), iter([row]))
        try:
            return list(map(script_ops.FuncRegistry._convert, self._advance(number)))
        finally:
            self._state.iterator_completed(number)
