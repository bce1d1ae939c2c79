"""Represent a pipeline as a tree of frozen stages, one for each dataset op."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from tfspeed.compiler.ir.kinds import Kind, Trait, kind_of
from tfspeed.compiler.ir.ops import CACHED, CacheSpec, Function, Op
from tfspeed.internals.data import datasets
from tfspeed.place import Place

UNKNOWN_LENGTH, ENDLESS = int(tf.data.UNKNOWN_CARDINALITY), int(tf.data.INFINITE_CARDINALITY)
# Batching takes about two milliseconds an op, and nothing can interrupt it.
MOST_OPS = 1500
_MOST_LISTED = 3  # equal branches, as with one for each class


@dataclass(frozen=True, eq=False, kw_only=True)
class Stage:
    """Stands for one dataset op. A rewrite makes new stages, and shares those that it leaves alone."""

    op: str
    inputs: tuple["Stage", ...] = ()
    spec: Any = field(repr=False)
    arguments: Mapping[str, Any] = field(default_factory=dict, repr=False)
    functions: Mapping[str, Function] = field(default_factory=dict, repr=False)
    name: str | None = None
    place: Place | None = None
    # The user's object, for what it holds: arrays, the state of a shuffle, the contents of a cache.
    owner: tf.data.Dataset | None = field(default=None, repr=False)
    # Stages with the same tag give the same elements. Only the user's stages and their stand-ins have one.
    tag: int | None = None
    length: int = UNKNOWN_LENGTH
    too_large: bool = False  # its function has too many ops to be rewritten
    direct: bool = False  # tf.data calls its function as it is, on the CPU

    @property
    def source(self) -> "Stage":
        [only] = self.inputs
        return only

    @cached_property
    def kind(self) -> Kind:
        return kind_of(self.op)

    def has(self, traits: Trait) -> bool:
        """Return whether its kind has any of these traits."""
        return bool(self.kind.traits & traits)

    def all_ops(self) -> Iterator[Op]:
        """Yield the ops of its functions, and of every function that those call."""
        return (op for function in self.functions.values() for op in function.all_ops())

    def number(self, argument: str) -> int:
        return int(self.arguments[argument])

    def reading(self, source: "Stage") -> "Stage":
        """Return the stage, which hands its elements on as they are, behind another source."""
        return replace(self, inputs=(source,), spec=source.spec)

    def with_arguments(self, **arguments: Any) -> "Stage":
        return replace(self, arguments={**self.arguments, **arguments})


class Source(Stage):
    """Stands for a source that holds no state, and is never rebuilt."""


class Opaque(Stage):
    """Stands for an unknown dataset and all behind it. It is used as it is, and no probe reads it."""


class Map(Stage):
    @property
    def function(self) -> Function:
        return self.functions["f"]

    @property
    def parallel(self) -> bool:
        return "num_parallel_calls" in self.arguments


class Filter(Stage):
    @property
    def function(self) -> Function:
        return self.functions["predicate"]


class Batch(Stage):
    @property
    def size(self) -> int:
        return self.number("batch_size")

    @property
    def drops_remainder(self) -> bool:
        return bool(self.arguments["drop_remainder"])


class PaddedBatch(Batch):
    pass


class Shuffle(Stage):
    @property
    def keeps_state(self) -> bool:
        """Return whether a new shuffle with the same arguments would give other orders than this one must."""
        seeded = self.number("seed") or self.number("seed2")
        return bool(seeded) == bool(self.arguments["reshuffle_each_iteration"])


_CLASSES: Mapping[Kind, type[Stage]] = {
    Kind.MAP: Map,
    Kind.PARALLEL_MAP: Map,
    Kind.FILTER: Filter,
    Kind.BATCH: Batch,
    Kind.PARALLEL_BATCH: Batch,
    Kind.PADDED_BATCH: PaddedBatch,
    Kind.SHUFFLE: Shuffle,
}


def class_of(op: str) -> type[Stage]:
    return _CLASSES.get(kind_of(op), Stage)


def after(source: Stage, kind: Kind, spec: Any = None, **arguments: Any) -> Stage:
    """Return a new stage that reads `source`; by default its elements look the same."""
    return class_of(kind.op)(
        op=kind.op, inputs=(source,), spec=source.spec if spec is None else spec, arguments=arguments
    )


def mapped(source: Stage, function: Function, place: Place | None, spec: Any = None) -> Map:
    """Return a new serial map."""
    return Map(
        op=Kind.MAP.op,
        inputs=(source,),
        spec=results_spec(function) if spec is None else spec,
        arguments={"preserve_cardinality": True},
        functions={"f": function},
        place=place,
    )


def with_function(stage: Stage, source: Stage, function: Function) -> Stage:
    """Return a map with the settings of `stage`."""
    return replace(stage, inputs=(source,), functions={"f": function}, spec=results_spec(function))


def in_parallel(stage: Stage) -> Stage:
    arguments = {"preserve_cardinality": True, "num_parallel_calls": tf.data.AUTOTUNE}
    return replace(stage, op=Kind.PARALLEL_MAP.op, arguments={**arguments, "deterministic": "true"})


def in_series(stage: Stage) -> Stage:
    return replace(stage, op=Kind.MAP.op, arguments={"preserve_cardinality": True})


def results_spec(function: Function) -> tuple[tf.TensorSpec, ...]:
    return tuple(value.spec for value in function.results)


def stacked_spec(spec: Any, size: int | None = None) -> tuple[tf.TensorSpec, ...]:
    leading = tf.TensorShape([size])
    return tuple(
        tf.TensorSpec(leading.concatenate(part.shape), part.dtype) for part in datasets.flat_specs(spec)
    )


def walk(root: Stage) -> Iterator[Stage]:
    """Yield every stage, each before its inputs."""
    waiting = [root]
    while waiting:
        yield (stage := waiting.pop())
        waiting.extend(reversed(stage.inputs))


def ops_in(root: Stage) -> Iterator[Op]:
    """Yield the ops of every stage in a pipeline."""
    return (op for stage in walk(root) for op in stage.all_ops())


def caches_in(root: Stage) -> list[CacheSpec]:
    return [op.cache for op in ops_in(root) if op.cache]


def substitute(root: Stage, old: Stage, new: Stage) -> Stage:
    """Return the pipeline with `new`, which gives the same elements, under the tag and spec of `old`."""
    untouched = set(walk(old))

    def untagged(stage: Stage) -> Stage:
        if stage in untouched:
            return stage
        return replace(stage, inputs=tuple(map(untagged, stage.inputs)), tag=None, length=UNKNOWN_LENGTH)

    def rebuilt(stage: Stage) -> Stage:
        if stage is old:
            return replace(untagged(new), tag=old.tag, length=old.length, spec=old.spec)
        inputs = tuple(map(rebuilt, stage.inputs))
        return stage if inputs == stage.inputs else replace(stage, inputs=inputs)

    return rebuilt(root)


def describe(stage: Stage) -> str:
    """Return a pipeline in one line, such as "slices | shuffle(100) | batch(32) | map"."""
    sources: Sequence[str] = [describe(source) for source in stage.inputs]
    if len(sources) > 1:
        runs = ((text, len(list(equal))) for text, equal in itertools.groupby(sources))
        listed = (f"{n} x ({text})" if n > _MOST_LISTED else ", ".join([text] * n) for text, n in runs)
        return f"{label(stage)}({', '.join(listed)})"
    return " | ".join([*sources, label(stage)])


# A stage whose function opens one of these is labelled as that source.
_OPENED = (Kind.TFRECORDS, Kind.TFRECORDS_V1, Kind.LINES, Kind.CSV, Kind.GENERATOR)


def label(stage: Stage) -> str:
    inner = [op for function in stage.functions.values() for op in function.ops]
    kind = next((kind_of(op.type) for op in inner if kind_of(op.type) in _OPENED), stage.kind)
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", re.sub(r"Dataset(V\d)?$", "", stage.op.lstrip("_")))
    name = (words or "dataset" if kind is Kind.OTHER else kind.name.removesuffix("_V1")).lower()
    marks = ["cache"] * any(CACHED in op.attrs for op in inner)
    marks += ["xla"] * any(body.compiled and body.traced is None for op in inner for body in op.bodies)
    if marks:
        return f"{name}({', '.join(marks)})"
    if kind is Kind.PREFETCH:
        return name
    sizes = ("batch_size", "batch_sizes", "buffer_size", "count")
    size = next((key for key in sizes if key in stage.arguments), None)
    shown = [int(n) for n in np.ravel(stage.arguments[size]) if n >= 0] if size else []
    return f"{name}({', '.join(map(str, shown))})" if shown else name


def tagged(root: Stage, tag: int | None) -> Stage:
    return next(stage for stage in walk(root) if stage.tag == tag)
