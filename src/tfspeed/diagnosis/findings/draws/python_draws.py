"""Find numbers that Python or NumPy draws while code is traced, which then stay the same for ever.

AutoGraph shows each call in the code that it converts. Other code, such as a layer's `call`, is read instead.
"""

import inspect
import itertools
import linecache
import re
import sys
import weakref
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any

import tensorflow as tf

from tfspeed.adapters import frameworks
from tfspeed.compiler.ir.places import place_in_stack
from tfspeed.diagnosis.findings import script
from tfspeed.diagnosis.findings.script import is_generator
from tfspeed.diagnosis.findings.subject import finding
from tfspeed.internals import callers
from tfspeed.internals.graph import autograph, graphs
from tfspeed.internals.user_files import is_users
from tfspeed.place import Place
from tfspeed.report.entries import Finding

_OF_A_SEED = re.compile(r"seed|_?state\(", re.IGNORECASE)
_OWN_GENERATOR = re.compile(r"(RandomState|default_rng|Random)\(\s*\w")
_BEGINS = re.compile(r"\b(def|lambda)\b")
_LINES_AROUND = 4
# Code that names one of these knows whether it is traced, or cannot be.
_EAGER_NAMES = ("executing_eagerly", "inside_function", "numpy")
_noted: weakref.WeakKeyDictionary[tf.Graph, list[Place]] = weakref.WeakKeyDictionary()


def note_call(function: Any) -> None:
    """Note that traced code calls this function, which may draw from one of Python's generators."""
    if is_generator(getattr(function, "__self__", None)) and tf.inside_function():
        _note(filter(None, [place_in_stack(graphs.current_stack())]))


def note_unconverted(callee: object) -> None:
    """Note the draws in a function or layer that traced code calls, and that AutoGraph leaves as it is."""
    if tf.inside_function():
        _note(_written_in(callee, set()))


def _note(places: Iterable[Place]) -> None:
    for place in places:
        graph = tf.compat.v1.get_default_graph()
        while hasattr(graph, "outer_graph"):
            _noted.setdefault(graph, []).append(place)
            graph = graph.outer_graph


def _written_in(callee: Any, seen: set[object]) -> Iterator[Place]:
    """Yield the lines that draw in the user's function or layer, and in those that it calls by name."""
    keras = sys.modules.get("keras")
    if keras is not None and issubclass(type(callee), keras.Layer):
        from tfspeed.internals.keras.keras_models import all_layers

        for layer in all_layers(callee):
            is_lambda = isinstance(layer, keras.layers.Lambda)
            yield from _written_in(layer.function if is_lambda else script.attribute(layer, "call"), seen)
        return
    owner, function = (callee.__self__, callee.__func__) if type(callee) is MethodType else (None, callee)
    function = autograph.as_written(function)
    if type(function) is not FunctionType or (function, id(owner)) in seen:
        return
    seen.add((function, id(owner)))
    code: CodeType = function.__code__
    if not is_users(code.co_filename) or any(name in code.co_names for name in _EAGER_NAMES):
        return
    resolve = script.resolver(function, owner)
    for names, start in callers.named_calls(code):
        holder, called = resolve(names[:-1]) if names[1:] else None, resolve(names)
        if is_generator(holder) or (
            inspect.isroutine(called) and is_generator(getattr(called, "__self__", 0))
        ):
            places = [Place(code.co_filename, start[0])]
        else:
            places = list(_written_in(called, seen))
        if places and not script.is_switched_off(code.co_filename, start, resolve):
            yield from places


def in_graph(graph: tf.Graph, code: str, unit: str) -> Iterator[Finding]:
    """Report the draws that were noted while the graph was traced."""
    return _findings(_noted.get(graph, ()), code, unit)


def in_model(model: Any) -> Iterator[Finding]:
    framework = frameworks.of(model)
    is_traced = framework.RUNS_ON_TENSORFLOW or (frameworks.name_of(model) == "jax" and model.jit_compile)
    if is_traced and framework.cure_for_eager_step(model) is None:
        steps = model, script.attribute(model, "train_step")
        yield from _findings((place for step in steps for place in _written_in(step, set())), "step", "step")


def _findings(places: Iterable[Place], code: str, unit: str) -> Iterator[Finding]:
    for place in dict.fromkeys(places):
        if not _is_meant_to_be_fixed(place):
            yield finding(
                "frozen-draw",
                "wrong",
                place,
                f"Python or NumPy draws this number only once, while the {code} is traced",
                f"every {unit} gets that same number",
                "Draw it with TensorFlow, as in `tf.random.uniform([], low, high)`, or in a layer with "
                "keras.random and a SeedGenerator.",
            )


def _is_meant_to_be_fixed(place: Place) -> bool:
    """Return whether the number is a seed, a weight's first value, or comes from a seed of its own."""
    lines = linecache.getlines(place.file)
    line, later = "".join(lines[place.line - 1 : place.line]), lines[place.line : place.line + _LINES_AROUND]
    # A generator that is made outside the traced function is there to draw again and again.
    earlier = reversed(lines[max(place.line - _LINES_AROUND, 0) : place.line])
    if any(map(_OWN_GENERATOR.search, itertools.takewhile(lambda each: not _BEGINS.search(each), earlier))):
        return True
    name = re.match(r"\s*(\w+) *=", line)
    use = name and re.search(rf"(seed *= *|Variable\(){name[1]}\b", "".join(later))
    return bool(use or _OF_A_SEED.search(line) or _OWN_GENERATOR.search(line) or "Variable(" in line)
