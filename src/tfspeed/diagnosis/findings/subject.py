"""A pipeline as the rules of the findings see it, and the helpers with which they word a finding."""

import inspect
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import tensorflow as tf

from tfspeed.compiler.analysis.facts import batch_size
from tfspeed.compiler.ir import Function, Op, Opaque, Shuffle, Stage, Trait, Value, families, walk
from tfspeed.compiler.ir.places import place_in_stack
from tfspeed.diagnosis import origins
from tfspeed.diagnosis.findings.lineage import Lineage, lineages
from tfspeed.internals.data import datasets
from tfspeed.internals.user_files import is_users
from tfspeed.place import Place, file_and_line, line_in_words
from tfspeed.report.entries import Finding

_IMAGES, _TARGETS = re.compile("image|img"), re.compile("mask|label|segment|box|keypoint|landmark")
_EXAMPLES_ASSUMED = 100_000


@dataclass(frozen=True)
class ElementPart:
    """One tensor of a pipeline's elements."""

    name: str  # its keys in a dict, or else its names in the last maps, if that is known
    dtype: tf.DType
    shape: tuple[int | None, ...] | None  # of one example
    lineage: Lineage
    column: int  # among all the tensors of an element


@dataclass(frozen=True)
class Examined:
    """A pipeline, and how the script reads it."""

    root: Stage
    place: Place | None  # of the call or the loop that reads it
    trains: bool
    recurs: bool = True  # whether it is read for more than one epoch
    is_reread: bool = False  # whether those epochs are known to come from this very dataset
    model: Any = field(default=None, repr=False)  # of the `fit` that reads it
    held_out: Stage | None = None  # that `fit`'s validation data

    @cached_property
    def sides(self) -> tuple[list[ElementPart], list[ElementPart]]:
        """The inputs and the targets, of a tuple that begins with them or of a dict that names them."""
        spec, lead = self.root.spec, int(bool(batch_size(self.root)))
        specs, paths = tf.nest.flatten(spec), _paths(spec)
        is_pair = isinstance(spec, tuple) and len(spec) in (2, 3)
        is_plain = all(isinstance(part, tf.TensorSpec | tf.RaggedTensorSpec) for part in specs)
        if not (is_pair or isinstance(spec, dict)) or not is_plain or len(paths) != len(specs):
            return [], []
        sides: tuple[list[ElementPart], list[ElementPart]] = [], []
        for at, (path, part, lineage) in enumerate(zip(paths, specs, lineages(self.root), strict=True)):
            name = " ".join(key for key in path if isinstance(key, str))
            shape = None if part.shape.rank is None else tuple(part.shape)[lead:]
            if is_pair and path[0] in (0, 1):
                name = name or (self._name_of_target() if path[0] else "")
                sides[path[0] == 1].append(ElementPart(name, part.dtype, shape, lineage, at))
            elif isinstance(spec, dict) and (_TARGETS.search(name) or _IMAGES.search(name)):
                sides[bool(_TARGETS.search(name))].append(ElementPart(name, part.dtype, shape, lineage, at))
        # Beside a class, a dict often carries boxes and masks that nothing reads.
        return ([], []) if not is_pair and any(part.shape == () for part in sides[1]) else sides

    def _name_of_target(self) -> str:
        """Return what the last maps call the second of their two arguments, while that keeps its form."""
        names = []
        for stage in (each for each in walk(self.root) if each.has(Trait.MAPS)):
            are_pairs = all(isinstance(each.spec, tuple) for each in (stage, stage.source))
            if not are_pairs or stage.spec[1:2] != stage.source.spec[1:2]:
                break
            code = getattr(datasets.take_apart(stage.owner), "code", None)
            names += [code.co_varnames[1]] if code and code.co_argcount == 2 else []
        return " ".join(names)

    def place_of(self, stage: Stage) -> Place | None:
        """Return the line that made the stage, or else the nearest one that is known."""
        nearby = (earlier.place for earlier in walk(stage))
        return line_that_made(stage) or next(filter(None, nearby), self.place)

    def stages_after(self, stage: Stage) -> list[Stage]:
        """Return the stages between this one and the reader, nearest first."""
        consumers = {source: later for later in walk(self.root) for source in later.inputs}
        found = []
        while stage in consumers:
            found.append(stage := consumers[stage])
        return found

    def is_read_again(self, stage: Stage) -> bool:
        return self.recurs or any(later.has(Trait.REPEATS) for later in self.stages_after(stage))


def _paths(spec: Any) -> list[tuple[object, ...]]:
    """Return the keys and positions that lead to each part of a spec, in the order of `tf.nest.flatten`."""
    if not isinstance(spec, dict | tuple | list):
        return [()]
    inner = sorted(spec.items()) if isinstance(spec, dict) else enumerate(spec)
    return [(key, *path) for key, part in inner for path in _paths(part)]


def is_reshuffle(stage: Stage) -> bool:
    """Return whether the stage is a `shuffle` or a `global_shuffle` with another order in each epoch."""
    if isinstance(stage, Opaque):
        return datasets.reshuffles_globally(stage.owner)
    reshuffles = isinstance(stage, Shuffle) and bool(stage.arguments["reshuffle_each_iteration"])
    return reshuffles and stage.number("buffer_size") != 1


def losses_of(model: Any) -> str:
    """Return the names of the losses that compare a model's outputs with the targets, in lower case.

    There are none where the script has a step of its own, which may do anything with its batches.
    """
    step = getattr(type(model), "train_step", None)
    if step is None or is_users(inspect.unwrap(getattr(step, "python_function", step)).__code__.co_filename):
        return ""
    given = filter(None, tf.nest.flatten(getattr(model, "loss", None)))
    names = (
        each if isinstance(each, str) else getattr(each, "__name__", type(each).__name__) for each in given
    )
    return " ".join(names).lower()


def compares_classes(model: Any) -> bool:
    return any(name in losses_of(model) for name in ("crossentropy", "hinge", "focal"))


def compares_numbers(model: Any) -> bool:
    """Return whether all that is known of the losses says that the targets are measurements."""
    losses = losses_of(model)
    return "entropy" not in losses and any(name in losses for name in ("mse", "mae", "mean", "huber"))


def dependents(
    function: Function, start: Iterable[Value], stops: Callable[[Op], bool] = lambda _: False
) -> set[Value]:
    """Return the values whose contents, and not only whose shapes, depend on `start`."""
    found = set(start)
    for op in function.ops:
        if op.type not in families.SHAPE_QUERIES and not stops(op) and not found.isdisjoint(op.inputs):
            found.update(op.outputs)
    return found


def alters_examples(function: Function, draw: Op, stops: Callable[[Op], bool] = lambda _: False) -> bool:
    """Return whether a result mixes the draw with the function's arguments, as an augmentation does."""
    mixed = dependents(function, draw.outputs, stops) & dependents(function, function.arguments)
    return not mixed.isdisjoint(function.results)


def name_of_draw(op: Op, otherwise: str = "a random draw") -> str:
    """Return the name of the function or layer that the user called for this op, such as random_flip."""
    frames = list(op.traceback or ())
    last = max((number for number, frame in enumerate(frames) if is_users(frame.filename)), default=-1)
    for frame in frames[last + 1 :]:
        for name in (frame.name, os.path.basename(frame.filename).removesuffix(".py")):
            if (
                "rand" in name
                and not name.startswith("get_")
                and name not in ("random", "random_ops", "stateless_random_ops")
            ):
                return str(name)
    return otherwise


def line_that_made(stage: Stage) -> Place | None:
    return place_in_stack(origins.stack_of(stage.owner)) or stage.place


def whole_shuffle(stage: Stage) -> str:
    """Return the call that shuffles all of the stage's elements."""
    return f"shuffle({stage.length if stage.length > 0 else _EXAMPLES_ASSUMED})"


def mention(words: str, place: Place | None) -> str:
    return words if place is None else f"{words} ({line_in_words(place)})"


def finding(
    code: str, kind: Literal["wrong", "slow"], place: Place | None, cause: str, cost: str, cure: str
) -> Finding:
    return Finding(code, kind, *file_and_line(place), cause, cost, cure)
