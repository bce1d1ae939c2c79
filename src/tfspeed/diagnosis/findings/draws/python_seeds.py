"""Find misuses of Python's and NumPy's global generators in code that is not traced."""

import ast
import inspect
import itertools
import random
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np
import tensorflow as tf

from tfspeed.compiler.ir import Kind, Map, families, walk
from tfspeed.diagnosis.findings import script
from tfspeed.diagnosis.findings.script import is_generator, last_name
from tfspeed.diagnosis.findings.subject import Examined, finding, losses_of
from tfspeed.internals import callers
from tfspeed.internals.data import datasets
from tfspeed.internals.frames import outwards
from tfspeed.internals.graph import python_calls
from tfspeed.internals.user_files import is_users
from tfspeed.place import Place
from tfspeed.report.entries import Finding

_SHUFFLES, _ROWS_COMPARED = ("shuffle", "permutation"), 16


def _is_seeding(called: Any) -> bool:
    return any(called is each for each in (np.random.seed, random.seed, np.random.set_state, random.setstate))


def _is_drawing(called: Any) -> bool:
    return (
        inspect.isroutine(called)
        and is_generator(getattr(called, "__self__", None))
        and not _is_seeding(called)
    )


def _names_any(code: CodeType, *names: str) -> bool:
    return is_users(code.co_filename) and any(name in code.co_names for name in names)


def reseeding_map(pipeline: Examined) -> Iterator[Finding]:
    for stage in walk(pipeline.root) if pipeline.trains else ():
        for op in stage.function.ops if isinstance(stage, Map) else ():
            if op.type in families.PYTHON:
                yield from _reseeding(python_calls.function_of(op.attr("token")), "example")


def reseeding_loader(loader: Any) -> Iterator[Finding]:
    return _reseeding(script.attribute(loader, "__getitem__"), "batch")


def _reseeding(callee: Any, unit: str) -> Iterator[Finding]:
    """Report a function that is called for each example or batch, and first sets one and the same seed."""
    owner, function = (callee.__self__, callee.__func__) if type(callee) is MethodType else (None, callee)
    if type(function) is not FunctionType or not _names_any(code := function.__code__, "seed"):
        return
    source, resolve = script.source_of(code.co_filename), script.resolver(function, owner)
    calls = list(script.calls_in(code, resolve))
    seedings = [call for called, call in calls if _is_seeding(called)]
    if len(seedings) != 1 or len(seedings[0].args) != 1:
        return
    [seeding], written = seedings, script.written(callee)
    module: Any = random if any(called is random.seed for called, _ in calls) else np.random
    # To shuffle by one seed is to keep one order, from which each batch takes its own part.
    own = (
        call for called, call in calls if _is_drawing(called) and called.__self__ is module.random.__self__
    )
    draws, seed = [call for call in own if last_name(call) not in _SHUFFLES], seeding.args[0]
    is_fixed = not isinstance(seed, ast.Attribute) and type(script.value_of(seed, resolve)) is int
    is_fixed &= written is not None and last_name(seed) not in script.names_in(written.tree, ast.Store)
    tests = (
        each.test
        for each in source.outwards(seeding)
        if isinstance(each, ast.If) and each.lineno >= code.co_firstlineno
    )
    is_certain = all(script.value_of(test, resolve) is not script.UNKNOWN for test in tests)
    if is_fixed and is_certain and any(draw.lineno > seeding.lineno for draw in draws):
        yield finding(
            "frozen-draw",
            "wrong",
            Place(code.co_filename, seeding.lineno),
            f"{ast.unparse(seeding)} runs for every {unit}, so the draws after it start again each time",
            f"every {unit} gets the same numbers",
            "Take this line out, and set the seed once, at the top of the script.",
        )


def shuffled_apart(x: Any, y: Any) -> Iterator[Finding]:
    """Report a caller of `fit` that has shuffled its inputs and its targets one after the other."""
    for frame in outwards(sys._getframe()) if x is not y else ():
        named = callers.named_calls(frame.f_code) if _names_any(frame.f_code, *_SHUFFLES) else ()
        if sum(names[-1] in _SHUFFLES for names, _ in named) < 2:
            continue
        resolve, source = script.resolver(frame), script.source_of(frame.f_code.co_filename)
        # Any call between the two may set the generator back, so that they match.
        calls = [each for _, each in script.calls_in(frame.f_code, resolve) if last_name(each) != "len"]
        for pair in itertools.pairwise(calls):
            if len({ast.unparse(each.func) for each in pair}) > 1 or pair[1].lineno >= frame.f_lineno:
                continue
            one, other = (resolve([_shuffled_by(each, source, resolve)]) for each in pair)
            if any(_is(first, x) and _is(second, y) for first, second in ((one, other), (other, one))):
                yield finding(
                    "misaligned-zip",
                    "wrong",
                    Place(frame.f_code.co_filename, pair[1].lineno),
                    "the inputs and their targets are shuffled one after the other, in two different orders",
                    "nearly every example gets the target of another",
                    "Draw one order for both: "
                    "`order = np.random.permutation(len(y)); x, y = x[order], y[order]`.",
                )


def slices_shuffled_apart(pipeline: Examined) -> Iterator[Finding]:
    match [[each for part in side for each in part.lineage.columns] for side in pipeline.sides]:
        case [[one], [other]] if one != other and one[0].kind is other[0].kind is Kind.SLICES:
            x, y = (datasets.source_tensors(stage.owner)[column] for stage, column in (one, other))
            yield from shuffled_apart(x, y) if losses_of(pipeline.model) else ()


def _shuffled_by(call: ast.Call, source: script.Source, resolve: script.Resolve) -> str:
    """Return the name of the array that is left in an order of this call's own drawing, if there is one."""
    if last_name(call) not in _SHUFFLES or call.keywords or len(call.args) != 1:
        return ""
    if not script.is_a_draw(call, resolve) or any(isinstance(e, ast.Call) for e in ast.walk(call.func)):
        return ""
    match source.parents[call], source.parents.get(source.parents[call]):
        case ast.Expr(), _ if _is_drawing(resolve(ast.unparse(call.func).split("."))):
            return getattr(call.args[0], "id", "") * (last_name(call) == "shuffle")
        case (ast.Assign(targets=[ast.Name(id=name)]), _) | (
            ast.Subscript(),
            ast.Assign(targets=[ast.Name(id=name)]),
        ):
            return name
    return ""


def _is(array: Any, given: Any) -> bool:
    """Return whether the array is what has been given, or has been copied into that tensor."""
    if type(array) is not np.ndarray or not isinstance(given, tf.Tensor):
        return array is given and given is not None
    return array.shape == given.shape and np.array_equal(array[:_ROWS_COMPARED], given[:_ROWS_COMPARED])
