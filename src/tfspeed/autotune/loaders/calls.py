"""Find the Python calls in a pipeline, and what is known of those that `pure-python` has let through."""

import contextlib
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tfspeed.compiler.ir import edit, families
from tfspeed.compiler.ir.kinds import Kind
from tfspeed.compiler.ir.ops import LOADER, REPEATABLE, Function, Op
from tfspeed.compiler.ir.places import is_users, place_of_op
from tfspeed.compiler.ir.stages import Stage, walk
from tfspeed.internals.graph import python_calls
from tfspeed.place import Place
from tfspeed.runtime.loaders.examination import Examination
from tfspeed.runtime.loaders.gate import Gate
from tfspeed.runtime.loaders.workers import Workers

GENERATOR = Kind.GENERATOR.op


@dataclass(frozen=True, eq=False)
class PythonCall:
    """A Python function in a pipeline, or a generator."""

    op: Op
    stage: Stage

    @property
    def is_generator(self) -> bool:
        return self.op.type == GENERATOR

    def part(self, name: str) -> Op:
        """The op by which a generator starts a pass ("init"), goes on ("next") or ends it ("finalize")."""
        [body] = self.op.functions[f"{name}_func"]
        return next(op for op in body.all_ops() if op.type in families.PYTHON)

    @property
    def token(self) -> bytes:
        return bytes((self.part("init") if self.is_generator else self.op).attr("token"))

    @property
    def code(self) -> Any:
        """What the user passed to TensorFlow."""
        return (python_calls.generator_of if self.is_generator else python_calls.function_of)(self.token)

    @property
    def place(self) -> Place | None:
        return place_of_callable(self.code) or place_of_op(self.op) or self.stage.place

    def elements(self, *arguments: Any) -> Iterator[Any]:
        """A pass over a generator, converted and checked by TensorFlow's own code."""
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


@dataclass(frozen=True, eq=False)
class Loader:
    """A call that may be treated as free of side effects. Its op carries its number."""

    call: PythonCall
    examination: Examination
    gate: Gate
    family: list["Loader"]  # every loader of one search, which keeps them alive
    # The tokens that probes call instead. In comparing, equal inputs get equal draws.
    for_timing: bytes = b""
    for_comparing: bytes = b""
    workers: Workers | None = None

    def probed_as(self, token: bytes, timing: Callable[..., Any], comparing: Callable[..., Any]) -> "Loader":
        """With these functions for probes, to be called as `token`'s is."""
        first, second = (
            python_calls.register_beside(token, self.gate.through(f)) for f in (timing, comparing)
        )
        return replace(self, for_timing=first, for_comparing=second)


_loaders: weakref.WeakValueDictionary[int, Loader] = weakref.WeakValueDictionary()
_numbers = itertools.count(1)


def marked(op: Op, loader: Loader, repeatable: bool) -> Op:
    loader.family.append(loader)
    _loaders[number := next(_numbers)] = loader
    return op.with_attrs(**{LOADER: number, REPEATABLE: repeatable})


def marks_for(loader: Loader, repeatable: bool) -> dict[object, Callable[[Op], Op]]:
    """How to mark each of a loader's ops, by its `done`."""
    call = loader.call
    if not call.is_generator:
        return {call.op.done: lambda op: marked(op, loader, repeatable)}
    token = call.part("next").attr("token")
    advance = python_calls.function_of(token)
    assert advance is not None
    going_on = loader.probed_as(token, advance, advance)

    def plain(op: Op) -> Op:
        return op.with_attrs(**{REPEATABLE: False})

    return {
        call.op.done: plain,
        call.part("init").done: lambda op: marked(op, loader, False),
        call.part("next").done: lambda op: marked(op, going_on, False),
        call.part("finalize").done: plain,
    }


def with_marks(stage: Stage, marks: Mapping[object, Callable[[Op], Op]]) -> Stage:
    def mark(op: Op) -> Op:
        return marks[op.done](op) if op.done in marks else op

    return replace(stage, functions={name: edit.with_each_op(f, mark) for name, f in stage.functions.items()})


def loader_of(op: Op) -> Loader | None:
    return _loaders.get(op.attr(LOADER))


def for_probe(op: Op, exact: bool) -> Op:
    """A marked op as a probe may run it."""
    if (loader := loader_of(op)) is None:
        return op
    return op.with_attrs(token=loader.for_comparing if exact else loader.for_timing)


def calls_in(root: Stage) -> list[PythonCall]:
    """In the order of the data."""
    stages = reversed(list(walk(root)))
    return [
        PythonCall(op, s) for s in stages for function in s.functions.values() for op in _python_ops(function)
    ]


def _python_ops(function: Function) -> Iterator[Op]:
    for op in function.ops:
        if op.type == GENERATOR or op.type in families.PYTHON:
            yield op
        else:
            for body in op.bodies:
                yield from _python_ops(body)


def workers_in(root: Stage) -> list[Workers]:
    ops = (op for stage in walk(root) for function in stage.functions.values() for op in function.all_ops())
    return list({loader.workers for loader in map(loader_of, ops) if loader and loader.workers})


def place_of_callable(code: Callable[..., Any] | None) -> Place | None:
    while isinstance(code, functools.partial):
        code = code.func
    for candidate in (code, getattr(type(code), "__call__", None)):  # noqa: B004  The method is wanted.
        if (found := getattr(inspect.unwrap(candidate), "__code__", None)) and is_users(found.co_filename):  # type: ignore[arg-type]
            return Place(found.co_filename, found.co_firstlineno)
    return None
