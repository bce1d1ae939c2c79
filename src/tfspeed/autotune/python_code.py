"""Find the Python functions and generators that a pipeline calls."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tfspeed.compiler.ir import Function, Kind, Op, Stage, families, place_of_op, walk
from tfspeed.internals.graph import python_calls
from tfspeed.internals.user_files import is_users
from tfspeed.place import Place


@dataclass(frozen=True, eq=False)
class PythonCall:
    """Stands for a Python function or a generator in a pipeline."""

    op: Op
    stage: Stage

    @property
    def is_generator(self) -> bool:
        return self.op.type == Kind.GENERATOR.op

    def part(self, name: str) -> Op:
        """Return the op by which a generator starts ("init"), goes on ("next") or ends ("finalize")."""
        [body] = self.op.functions[f"{name}_func"]
        return next(op for op in body.all_ops() if op.type in families.PYTHON)

    @property
    def token(self) -> bytes:
        return bytes((self.part("init") if self.is_generator else self.op).attr("token"))

    @property
    def code(self) -> Any:
        """Return what the user passed to TensorFlow."""
        return (python_calls.generator_of if self.is_generator else python_calls.function_of)(self.token)

    @property
    def place(self) -> Place | None:
        return place_of_callable(self.code) or place_of_op(self.op) or self.stage.place

    def elements(self, *arguments: Any) -> Iterator[Any]:
        """Yield one epoch of a generator, converted and checked by TensorFlow's own code."""
        start, advance, finish = (
            python_calls.function_of(self.part(name).attr("token")) for name in ("init", "next", "finalize")
        )
        if start is None or advance is None or finish is None:
            raise LookupError("the dataset that held this generator is gone")
        number = start(*arguments)
        try:
            yield from iter(functools.partial(advance, number), None)
        finally:
            with contextlib.suppress(KeyError):  # The generator failed before its first element.
                finish(number)


def calls_in(root: Stage) -> list[PythonCall]:
    """Return the pipeline's Python calls, in the order of the data."""
    stages = reversed(list(walk(root)))
    return [PythonCall(op, s) for s in stages for f in s.functions.values() for op in _python_ops(f)]


def _python_ops(function: Function) -> Iterator[Op]:
    for op in function.ops:
        if op.type == Kind.GENERATOR.op or op.type in families.PYTHON:
            yield op
        else:
            for body in op.bodies:
                yield from _python_ops(body)


def place_of_callable(code: Callable[..., Any] | None) -> Place | None:
    while isinstance(code, functools.partial):
        code = code.func
    for candidate in (code, getattr(type(code), "__call__", None)):  # noqa: B004  The method is wanted.
        if (found := getattr(inspect.unwrap(candidate), "__code__", None)) and is_users(found.co_filename):  # type: ignore[arg-type]
            return Place(found.co_filename, found.co_firstlineno)
    return None
