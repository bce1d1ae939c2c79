"""Find a number that the script draws once, outside a map, and that the map uses as its augmentation.

A random search draws its settings in just that way. So the number must itself change the picture, and must
be neither drawn in a loop nor recorded.
"""

import ast
import functools
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfspeed.compiler.analysis.facts import batch_size
from tfspeed.compiler.ir import Map, families, walk
from tfspeed.diagnosis.findings import script
from tfspeed.diagnosis.findings.script import Source, Written, last_name
from tfspeed.diagnosis.findings.subject import Examined, dependents, finding
from tfspeed.internals.data import datasets
from tfspeed.place import Place
from tfspeed.report.entries import Finding

_ADJUSTING = families.names("Mul AddV2 Sub Pow AdjustContrastv2 AdjustSaturation AdjustHue")
_CHANGING = re.compile(r"adjust_\w+|flip_\w+|reverse|rot90|roll|crop_to_bounding_box")
_LOOPS = (ast.For, ast.While, ast.ListComp, ast.DictComp, ast.GeneratorExp)
_RECORDING = (ast.JoinedStr, ast.Dict, ast.Return)
_WRITING = re.compile(r"print|append|info|format|dict|str|repr|round|scalar|(log|write|save|dump|record)\w*")
_DEEPEST, _MOST_CHANNELS = 4, 4


def early_draw(pipeline: Examined) -> Iterator[Finding]:
    for stage in walk(pipeline.root) if pipeline.trains and pipeline.is_reread else ():
        parts = datasets.take_apart(stage.owner) if isinstance(stage, Map) else None
        # What the validation data gets too is a setting, and no augmentation.
        held_out = walk(pipeline.held_out) if pipeline.held_out and parts else ()
        others = [datasets.take_apart(each.owner) for each in held_out if isinstance(each, Map)]
        seen = {each.tree for other in others for each in _reached(other and other.callee, set())}
        for function in _reached(parts and parts.callee, seen):
            for name, value, draw in _drawn_names(function):
                if _steers_a_change(name, function) or (isinstance(stage, Map) and _is_applied(value, stage)):
                    yield finding(
                        "frozen-draw",
                        "wrong",
                        Place(function.file, draw.lineno),
                        f"{ast.unparse(name)} is drawn only once, outside the map that uses it",
                        "every example gets that same change, in every epoch",
                        "Draw it inside the map's function, as in `tf.random.uniform([], low, high)`.",
                    )


def _reached(callee: Any, seen: set[ast.FunctionDef | ast.Lambda]) -> Iterator[Written]:
    """Yield the user's function, and those that it calls by name."""
    if (function := script.written(callee)) is not None and function.tree not in seen:
        seen.add(function.tree)
        yield function
        for call in (each for each in ast.walk(function.tree) if isinstance(each, ast.Call)):
            yield from _reached(function.resolve(ast.unparse(call.func).split(".")), seen)


def _drawn_names(function: Written) -> Iterator[tuple[ast.expr, Any, ast.Call]]:
    """Yield each use of a name that has its value before the function runs, that value, and its draw."""
    source = script.source_of(function.file)
    for node in ast.walk(function.tree):
        if not (isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load)):
            continue
        value = function.defaults.get(text := ast.unparse(node), function.resolve(text.split(".")))
        if not issubclass(type(value), int | float | np.generic | np.ndarray | tf.Tensor):
            continue
        # A large array may be made-up data, or a code or filter that is meant to be fixed.
        if math.prod(getattr(value, "shape", ())) > _MOST_CHANNELS and "noise" not in text.lower():
            continue
        ways = list(_draws_behind(node, source, function))
        typed: list[Any] = [each.value for each in ways if isinstance(each, ast.Constant)]
        is_sure = all(ways) and not any(np.array_equal(np.asarray(value), each) for each in typed)
        if is_sure and (draw := next((each for each in ways if isinstance(each, ast.Call)), None)):
            yield node, value, draw


def _draws_behind(
    value: ast.expr, source: Source, function: Written, depth: int = 0
) -> Iterator[ast.Call | ast.Constant | None]:
    """Yield, for each way in which the script may come by the value, its draw or constant, or else None."""
    match value:
        case ast.Constant():
            yield value
        case ast.Call() if script.is_a_draw(value, function.resolve):
            is_own = any(isinstance(each, ast.Call) for each in ast.walk(value.func))  # has a fixed seed
            yield None if is_own or _is_in_a_loop(value, source) else value
        case ast.Name() | ast.Attribute() if depth < _DEEPEST:
            for each in _bindings(value, source):
                yield from _draws_behind(each, source, function, depth + 1) if each else [None]
        case ast.IfExp(body=one, orelse=other):
            for each in (one, other):
                yield from _draws_behind(each, source, function, depth)
        case ast.BinOp() | ast.Compare() | ast.UnaryOp() | ast.Call():
            operands: list[ast.AST] = [*ast.iter_child_nodes(value)]
            if isinstance(value, ast.Call):
                converts = re.fullmatch(r"int|bool|float\d*|astype|constant|cast|numpy", last_name(value))
                operands = [getattr(value.func, "value", value.func), *value.args[:1]] if converts else []
            found = (
                _draws_behind(each, source, function, depth)
                for each in operands
                if isinstance(each, ast.expr)
            )
            drawn = (ways for ways in map(list, found) if {type(each) for each in ways} == {ast.Call})
            yield next((ways[0] for ways in drawn), None)
        case _:
            yield None


def _is_in_a_loop(draw: ast.Call, source: Source) -> bool:
    """Return whether a loop holds the draw, or a call of the function that does, as in a search."""
    names = {each.name for each in source.outwards(draw) if isinstance(each, ast.FunctionDef)}
    calls = (draw, *(each for each in source.calls if last_name(each) in names))
    return any(isinstance(each, _LOOPS) for call in calls for each in source.outwards(call))


@functools.lru_cache(maxsize=8)
def _mentions(source: Source) -> dict[str, list[ast.AST]]:
    """Return the file's names and attributes by their last words."""
    found: dict[str, list[ast.AST]] = {}
    for node in (each for each in source.parents if isinstance(each, ast.Name | ast.Attribute)):
        found.setdefault(last_name(node), []).append(node)
    return found


def _bindings(name: ast.Name | ast.Attribute, source: Source) -> Iterator[ast.expr | None]:
    """Yield each expression that the name is given, with None for one that is not known."""
    text, kinds = ast.unparse(name), ast.ClassDef if isinstance(name, ast.Attribute) else script.SCOPES
    for scope in (each for each in source.outwards(name) if isinstance(each, kinds)):
        nodes = [
            node
            for node in _mentions(source)[last_name(name)]
            if type(node) is type(name)
            and next((each for each in source.outwards(node) if isinstance(each, kinds)), None) is scope
            and (isinstance(node, ast.Name) or ast.unparse(node) == text)
        ]
        stores = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
        is_function = isinstance(scope, ast.FunctionDef | ast.Lambda)
        given = list(_arguments_for(text, scope, source)) if is_function else []
        if stores or given:
            is_recorded = isinstance(name, ast.Name) and any(_is_recorded(each, source) for each in nodes)
            values = [*given, *(_assigned(store, source) for store in stores)]
            yield from [None] if is_recorded else values
            return
    yield None


def _assigned(store: ast.AST, source: Source) -> ast.expr | None:
    return parent.value if isinstance(parent := source.parents[store], ast.Assign) else None


def _is_recorded(use: ast.AST, source: Source) -> bool:
    parent = source.parents[use]
    is_inside = isinstance(parent, ast.Tuple | ast.List | ast.FormattedValue | ast.keyword)
    match around := source.parents[parent] if is_inside else parent:
        case (
            ast.BinOp(left=ast.Constant(value=str()))
            | ast.Subscript(ctx=ast.Store())
            | ast.Assign(targets=[ast.Subscript()])
        ):
            return True
    return isinstance(around, _RECORDING) or bool(_WRITING.fullmatch(last_name(around)))


def _arguments_for(name: str, scope: Any, source: Source) -> Iterator[ast.expr | None]:
    """Yield what each call in the file gives a function for this parameter, if it has one of that name."""
    outer, names = source.parents[scope], [each.arg for each in scope.args.args]
    if name not in names:
        return
    is_method = isinstance(outer, ast.ClassDef) and isinstance(scope, ast.FunctionDef)
    called = getattr(outer if is_method and scope.name == "__init__" else scope, "name", None)
    defaults = dict(zip(reversed(names), reversed(scope.args.defaults), strict=False))
    partials = (each for each in source.calls if last_name(each) == "partial" and len(each.args) == 1)
    calls = {each: each.args for each in source.calls if last_name(each) == called}
    calls |= {each: [] for each in partials if last_name(each.args[0]) == called}
    for call, arguments in calls.items():
        given = dict(zip(names[is_method:], arguments, strict=False))
        yield (defaults | given | {each.arg or "": each.value for each in call.keywords}).get(name)
    if not calls:
        yield defaults.get(name)


def _steers_a_change(name: ast.expr, function: Written) -> bool:
    """Return whether the name says how far a function of tf.image changes a picture, or whether it does."""
    source, node = script.source_of(function.file), name
    while isinstance(parent := source.parents[node], ast.keyword | ast.Compare | ast.UnaryOp | ast.IfExp):
        if isinstance(parent, ast.IfExp) and node is not script.branches(parent, function.resolve)[0]:
            break
        node = parent  # type: ignore[assignment]
    if (
        isinstance(node, ast.Compare)
        and sum(not isinstance(e, ast.Constant) for e in (node.left, *node.comparators)) > 1
    ):
        return False  # It may be a chance, to which another draw is compared.
    if isinstance(parent, ast.Assign) and isinstance(copy := parent.targets[0], ast.Name):
        later = (each for each in ast.walk(function.tree) if isinstance(each, ast.Name))
        uses = [each for each in later if each.id == copy.id and each.lineno > parent.lineno]
        is_kept = all(isinstance(each.ctx, ast.Load) for each in uses)
        is_kept &= not script.is_left_out(parent, source, function.resolve)
        return is_kept and any(_steers_a_change(each, function) for each in uses)
    is_test = last_name(parent) == "cond" or (isinstance(parent, ast.If | ast.IfExp) and node is parent.test)
    calls = [each for each in (ast.walk(parent) if is_test else [parent]) if isinstance(each, ast.Call)]
    if is_test and any("rand" in ast.unparse(each.func).lower() for each in calls):
        return False
    is_reached = not script.is_left_out(parent, source, function.resolve)
    return is_reached and any(_CHANGING.fullmatch(last_name(each)) for each in calls)


def _is_applied(value: Any, stage: Map) -> bool:
    """Return whether the map's first result is a picture that this very number has brightened or the like."""
    function, number = stage.function, np.asarray(value)
    if number.dtype.kind != "f":
        return False
    of_examples, least_rank = dependents(function, function.arguments), 2 + bool(batch_size(stage))
    types = _ADJUSTING if number.size <= _MOST_CHANNELS else ("AddV2",)
    for op in (each for each in function.ops if each.type in types):
        constants = [each.constant for each in op.inputs if each.constant is not None]
        if (
            any(each in of_examples and (each.shape.rank or 0) >= least_rank for each in op.inputs)
            and any(each.shape == number.shape and np.allclose(each, number, 1e-6, 0) for each in constants)
            and function.results[0] in dependents(function, op.outputs)
        ):
            return True
    return False
