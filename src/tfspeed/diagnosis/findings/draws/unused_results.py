"""Find a transformation whose result the script drops. No dataset or tensor is changed in place."""

import ast
import itertools
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, Literal

import tensorflow as tf

from tfspeed.compiler.analysis.facts import batch_size
from tfspeed.compiler.ir import Function, Map, Op, Trait, edit, families, place_of_op, walk
from tfspeed.compiler.ir.read import read
from tfspeed.diagnosis import origins
from tfspeed.diagnosis.findings import script
from tfspeed.diagnosis.findings.draws import fates
from tfspeed.diagnosis.findings.draws.fates import Fate
from tfspeed.diagnosis.findings.draws.randomness import is_random
from tfspeed.diagnosis.findings.lineage import is_stateless_draw
from tfspeed.diagnosis.findings.subject import Examined, alters_examples, dependents, finding, name_of_draw
from tfspeed.internals.data import datasets
from tfspeed.internals.data.side_tables import SideTable, can_be_a_key
from tfspeed.internals.frames import module_of, outwards
from tfspeed.internals.graph import graphs
from tfspeed.internals.keras.keras_models import all_layers
from tfspeed.internals.user_files import is_users
from tfspeed.place import Place
from tfspeed.report.entries import Finding

_COSTS: dict[str, tuple[Literal["wrong", "slow"], str]] = {
    "map": ("wrong", "its function is applied to no example"),
    "filter": ("wrong", "no example is left out"),
    "shuffle": ("wrong", "the examples are not shuffled"),
    "concatenate": ("wrong", "the other examples are not added"),
    "take": ("wrong", "all the examples are read"),
    "skip": ("wrong", "no example is skipped"),
    "shard": ("wrong", "all the examples are read"),
    "batch": ("wrong", "the examples are not batched"),
    "repeat": ("wrong", "the data is not repeated"),
    "cache": ("slow", "nothing is cached"),
    "prefetch": ("slow", "nothing is read ahead"),
}
# A notebook's cell often calls these only to show their result, and so does the script made of it.
_SHOWN, _MOST_SHOWN = ("take", "skip", "shard", "batch", "repeat"), 10
_CHAINED = ("map", "filter", "shuffle", "concatenate", "cache", "prefetch", "batch", "padded_batch", "repeat")
_OF_IMAGES = re.compile(
    r"(tf|tensorflow|(keras\.)?ops)\."
    r"(image\.(?!decode_)\w+|(math\.)?(cast|divide|multiply|subtract|add|clip\w*|reverse|flip|roll))"
)
_CHANGING_LAYERS = ("Random", "RandAugment", "Rescaling", "Normalization", "Dropout", "Gaussian")


_BY_A_CONDITION, _NOT_AUGMENTED = "a condition leaves it out", "the training is not augmented at all"


@dataclass(frozen=True)
class _Loss:
    """Says where and how the script loses a result."""

    place: Place
    is_named: bool
    by_a_flag: bool  # whether it would be read if a condition were otherwise


@dataclass(frozen=True)
class _Dropped:
    method: str
    function: CodeType | None
    loss: _Loss


_dropped: SideTable[dict[_Dropped, None]] = SideTable()  # by the datasets behind the result
# By a layer's input: the layer's class, its id, and the loss.
_dropped_by_layers: weakref.WeakKeyDictionary[Any, tuple[str, int, _Loss]] = weakref.WeakKeyDictionary()


def _loss(frame: FrameType, chained: tuple[str, ...], augments: Callable[[], bool]) -> _Loss | None:
    """Return where the result of the frame's call is lost. A flag counts only for an augmentation's."""
    callee = ""
    for caller in outwards(frame):
        code, scope = caller.f_code, caller.f_globals
        if code.co_qualname == "DatasetV2.apply":
            continue
        if not is_users(code.co_filename):
            return None
        if (fate := fates.fate_of_call(caller, chained, callee)) is Fate.RETURNED:
            callee = code.co_name
            continue
        is_script = scope.get("__name__") == "__main__" and scope.get("__file__") == code.co_filename
        is_final = is_script and code.co_name == "<module>" and code.co_filename.endswith(".py")
        unread, place = (Fate.UNREAD, *[Fate.LEFT] * is_final), Place(code.co_filename, caller.f_lineno)
        if fate is Fate.DROPPED or fate in unread:
            return _Loss(place, fate in unread, False)
        is_left_out = augments() and fates.fate_of_call(caller, chained, callee, heeds_flags=True) in unread
        return _Loss(place, True, True) if is_left_out else None
    return None


def _draws(dataset: tf.data.Dataset) -> bool:
    parts = datasets.take_apart(dataset)
    types = (
        kind for traced in (parts.functions.values() if parts else ()) for kind in graphs.op_types(traced)
    )
    return any("Random" in kind for kind in types)


def _has_random_layers(model: Any) -> bool:
    return model is not None and any(type(each).__name__.startswith("Rand") for each in all_layers(model))


def _is_augmented(pipeline: Examined) -> bool:
    """Return whether the training gets any random change. Whoever leaves out one of several means to."""
    functions = (stage.function for stage in walk(pipeline.root) if isinstance(stage, Map))
    draws = ((each, op) for each in functions for op in each.ops if is_random(op) or is_stateless_draw(op))
    return _has_random_layers(pipeline.model) or any(itertools.starmap(alters_examples, draws))


def note_dataset(dataset: tf.data.Dataset) -> None:
    """Note a dataset that is being made, if no path through the script reads it."""
    frame = sys._getframe()
    while frame.f_back is not None and not is_users(frame.f_back.f_code.co_filename):
        frame = frame.f_back
    caller, method = frame.f_back, frame.f_code.co_name
    if caller is None or method not in _COSTS or (method in _SHOWN and _may_be_shown(frame, caller)):
        return
    if (loss := _loss(caller, _CHAINED, lambda: method == "map" and _draws(dataset))) is None:
        return
    source: Any = frame.f_locals.get("self")
    function = getattr(frame.f_locals.get("map_func", frame.f_locals.get("predicate")), "__code__", None)
    # A map that only prints is a look at the shapes.
    if not isinstance(source, tf.data.Dataset) or (function and "print" in function.co_names):
        return
    dropped = _Dropped(method, function, loss)
    # Other datasets that get a name and no use are spare parts, such as a test set or the labels alone.
    parts_kept = len({len(tf.nest.flatten(each.element_spec)) for each in (source, dataset)}) == 1
    if loss.is_named and not (method in ("map", "shuffle") and parts_kept):
        return
    while can_be_a_key(source := datasets.unwrapped(source)):
        _dropped.set(source, {**(_dropped.get(source) or {}), dropped: None})
        if loss.is_named or (parts := datasets.take_apart(source)) is None or len(parts.inputs) != 1:
            break
        [source] = parts.inputs


def _may_be_shown(frame: FrameType, caller: FrameType) -> bool:
    code = caller.f_code
    is_in_a_cell = code.co_name.startswith("<") and caller.f_globals.get("__file__") != code.co_filename
    count = frame.f_locals.get("count") if frame.f_code.co_name == "take" else None
    return is_in_a_cell or (type(count) is int and count <= _MOST_SHOWN)


def unused_stage(pipeline: Examined) -> Iterator[Finding]:
    stages, reported = list(walk(pipeline.root)), set[Place]()
    for dropped in dict.fromkeys(each for stage in stages for each in _dropped.get(stage.owner) or ()):
        others = (
            datasets.take_apart(s.owner) for s in stages if origins.library_call(s.owner) == dropped.method
        )
        if any(parts is not None and parts.code is dropped.function for parts in others):
            continue  # The script has made the same call again, and kept that.
        is_shuffled = dropped.method == "shuffle" and any(stage.has(Trait.SHUFFLES) for stage in stages)
        loss = dropped.loss
        if dropped.method in _SHOWN and not pipeline.trains:
            continue
        if dropped.method == "batch" and batch_size(pipeline.root):
            continue
        if loss.is_named and (
            is_shuffled or not pipeline.trains or (loss.by_a_flag and _is_augmented(pipeline))
        ):
            continue
        kind, cost = _COSTS[dropped.method]
        if loss.place in reported:
            continue  # A line has one finding of a code, and a wrong one must not give way to a slow one.
        if kind == "wrong":
            reported.add(loss.place)
        fate = (
            "nothing reads the name that this line gives it" if loss.is_named else "this line throws it away"
        )
        fate = _BY_A_CONDITION if loss.by_a_flag else fate
        cause = f"{dropped.method}() returns a new dataset, and {fate}"
        cure = f"Go on with the result, as in `dataset = dataset.{dropped.method}(...)`."
        yield finding("unused-result", kind, loss.place, cause, cost, cure)


def unused_draws(function: Function, pipeline: Examined) -> Iterator[Finding]:
    """Report an augmentation inside a map that reaches no result."""
    live = edit.ancestry(function.ops, values=function.results)
    unused = [
        op for op in function.ops if op not in live and (op.type in families.DRAWS or is_stateless_draw(op))
    ]
    of_examples = dependents(function, function.arguments)
    used_lines = {place_of_op(op) for op in live} if unused else set()
    for op in unused:
        place, name = place_of_op(op), name_of_draw(op, "")
        is_applied = not of_examples.isdisjoint(dependents(function, op.outputs))
        if place in used_lines or not (name and is_applied):
            continue
        cause, cost = f"the result of {name} is never used", "no example gets that change"
        if _may_be_returned(op):
            if _is_augmented(pipeline):
                continue
            cause, cost = f"{name} is computed, but {_BY_A_CONDITION}", _NOT_AUGMENTED
        cure = f"Keep the result and pass it on, as in `image = {name}(image, ...)`, or do not compute it."
        yield finding("unused-result", "wrong", place, cause, cost, cure)


def dropped_changes(traced: graphs.Traced, code: CodeType | None) -> Iterator[Finding]:
    """Report a statement of a map that only calls a function of TensorFlow's, and drops its result."""
    if code is None or not is_users(code.co_filename):
        return
    source, lines = script.source_of(code.co_filename), {line for *_, line in code.co_lines()}
    bare = (
        call for call in source.calls if call.lineno in lines and isinstance(source.parents[call], ast.Expr)
    )
    calls = [call for call in bare if _OF_IMAGES.fullmatch(ast.unparse(call.func))]
    # Only a statement that has run has left ops behind.
    ops = read(traced, itertools.count(1)).all_ops() if calls else ()
    places = set(map(place_of_op, ops))
    for call in calls:
        if (place := Place(code.co_filename, call.lineno)) in places:
            name = ast.unparse(call.func)
            cause, cure = (
                f"the result of {name} is never used",
                f"Keep it, as in `image = {name}(image, ...)`.",
            )
            yield finding("unused-result", "wrong", place, cause, "no example gets that change", cure)


def _may_be_returned(op: Op) -> bool:
    """Return whether some path through the source makes use of the op, so that a condition has decided."""
    frames = list(op.traceback or ())
    start = max((at for at, frame in enumerate(frames) if "structured_function" in frame.filename), default=0)
    found = [
        fates.fate_in_a_trace(each.filename, each.lineno)
        for each in frames[start:]
        if is_users(each.filename)
    ]
    return bool(found) and all(fate is not None and fate >= Fate.RETURNED for fate in found)


def note_layer(layer: Any, inputs: Any) -> None:
    """Note a layer that is being called on a model's tensor, if the script never reads the result."""
    names = [type(each).__name__ for each in getattr(layer, "layers", [layer])]
    if not (names and all(name.startswith(_CHANGING_LAYERS) for name in names)) or tf.nest.is_nested(inputs):
        return
    # A Sequential calls its layers too, when the script adds one.
    frames = (each for each in outwards(sys._getframe()) if not module_of(each).startswith("tfspeed."))
    caller = next(each for each in frames if each.f_code.co_name not in ("__call__", "error_handler"))
    if (loss := _loss(caller, (), lambda: names[0].startswith("Rand"))) is not None:
        _dropped_by_layers[inputs] = names[0], id(layer), loss


def unused_layer(model: Any) -> Iterator[Finding]:
    layers = getattr(model, "layers", ()) if _dropped_by_layers else ()
    used = {id(each) for layer in layers for each in tf.nest.flatten(getattr(layer, "output", None))}
    for tensor, (name, layer, loss) in list(_dropped_by_layers.items()):
        if (
            id(tensor) in used
            and layer not in map(id, layers)
            and not (loss.by_a_flag and _has_random_layers(model))
        ):
            cause = f"the result of the {name} layer is never used"
            cause += f", since {_BY_A_CONDITION}" * loss.by_a_flag
            cost = "the model does not hold that layer"
            cure = "Keep the result, and give it to the next layer, as in `x = layer(x)`."
            yield finding("unused-result", "wrong", loss.place, cause, cost, cure)
