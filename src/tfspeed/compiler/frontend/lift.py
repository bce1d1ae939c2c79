"""Walk a Dataset's Python objects into stages."""

import collections
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, cast

import tensorflow as tf

from tfspeed.compiler.analysis.file_names import files_named_by
from tfspeed.compiler.analysis.generators import NAMES_FILES, generator_of, takes_any_text
from tfspeed.compiler.analysis.reuse import reused
from tfspeed.compiler.canonicalize.arithmetic import as_run
from tfspeed.compiler.canonicalize.simplify import inlined, simplify
from tfspeed.compiler.ir.effects import Effect, combined, effect_of
from tfspeed.compiler.ir.ops import Function, computes_with_floats
from tfspeed.compiler.ir.places import place_of_function
from tfspeed.compiler.ir.read import read
from tfspeed.compiler.ir.sinking import with_failures_sunk
from tfspeed.compiler.ir.stages import Filter, Map, Opaque, Source, Stage, class_of, walk
from tfspeed.internals.data import datasets

# What lies further from the end than this is left as written.
MOST_DEPTH, MOST_STAGES = 210, 2000
# Batching traces a function, and stops at far fewer ops. Those in branches are worked on branch by branch.
_MOST_OWN_OPS, _MOST_OPS_IN_ALL = 4000, 16_000
# A function with more ops and constants than this is not even read.
_MOST_NODES = 3 * _MOST_OWN_OPS


@dataclass(frozen=True)
class Lifted:
    root: Stage
    # A stage is in here only while it, and all that it reads, is as the user wrote it.
    written: Mapping[Stage, tf.data.Dataset]


def lift(dataset: tf.data.Dataset, is_leaf: Callable[[tf.data.Dataset], bool] = lambda _: False) -> Lifted:
    """Return a dataset as a tree of stages. One that is used twice becomes two, and a leaf stays opaque."""
    lifted = _lift(dataset, is_leaf, _canonical)
    if fixed := _coupled_by_options(lifted.root, dataset.options().experimental_optimization):
        return _lift(
            dataset, lambda other: is_leaf(other) or id(datasets.unwrapped(other)) in fixed, _canonical
        )
    return lifted


def outline(dataset: tf.data.Dataset) -> Stage:
    """Return the stages for a look, in a fraction of the time. They are not fit to be rewritten."""
    return _lift(dataset, lambda _: False, lambda function, _: inlined(function)).root


def _coupled_by_options(root: Stage, optimization: Any) -> set[int]:
    """Return the ids of the datasets whose elements these options make depend on another stage."""
    with_functions = [stage for stage in walk(root) if stage.functions]
    found = []
    if optimization.apply_default_optimizations is False:
        # Unless tf.data rewrites the pipeline, both uses of a function share its kernels and their streams.
        uses = collections.Counter(id(stage.owner) for stage in with_functions)
        seeded = (s for s in with_functions if combined(map(effect_of, s.all_ops())) & Effect.SEEDED)
        found += [stage for stage in seeded if uses[id(stage.owner)] > 1]
    if optimization.map_fusion or optimization.map_and_filter_fusion:
        # Grappler regroups the arithmetic of the functions that tf.data joins.
        computing = [s for s in with_functions if any(map(computes_with_floats, s.all_ops()))]
        found += computing if len(computing) > 1 else []
    return {id(stage.owner) for stage in found}


def _lift(
    dataset: tf.data.Dataset,
    is_leaf: Callable[[tf.data.Dataset], bool],
    prepared: Callable[[Function, bool], Function],
) -> Lifted:
    written: dict[Stage, tf.data.Dataset] = {}
    tags, draws = itertools.count(), itertools.count(1)

    def visit(outer: tf.data.Dataset, depth: int) -> Stage:
        inner, tag = datasets.unwrapped(outer), next(tags)
        length = int(inner.cardinality())
        common: dict[str, Any] = {"spec": outer.element_spec, "owner": inner, "tag": tag, "length": length}
        parts = datasets.take_apart(inner) if depth < MOST_DEPTH and tag < MOST_STAGES else None
        if parts is None or is_leaf(outer):
            stage: Stage = Opaque(op=type(inner).__name__, **common)
        elif any(len(traced.graph.get_operations()) > _MOST_NODES for traced in parts.functions.values()):
            stage = Opaque(op=parts.op, place=place_of_function(parts.code, ()), too_large=True, **common)
        elif not parts.inputs and not parts.arguments:
            stage = Source(op=parts.op, **common)
        else:
            kind = class_of(parts.op)
            # Without this flag, a map's OutOfRangeError quietly ends the data: TensorFlow 1's way.
            if not parts.arguments.get("preserve_cardinality", True):
                kind = Stage
            functions = {name: read(traced, draws) for name, traced in parts.functions.items()}
            place = place_of_function(parts.code, (op for f in functions.values() for op in f.ops[:20]))
            too_large = any(map(_is_too_large, functions.values()))
            if too_large:
                kind = Stage
            else:
                functions = {name: prepared(f, kind in (Map, Filter)) for name, f in functions.items()}
            inputs = []
            for source in parts.inputs:
                inputs.append(visit(source, depth + 1))
            stage = kind(
                op=parts.op,
                inputs=tuple(inputs),
                arguments=parts.arguments,
                functions=functions,
                name=parts.name,
                place=place,
                too_large=too_large,
                **common,
            )
        written[stage] = outer
        return stage

    lifted = Lifted(visit(dataset, 0), dict(written))
    written.clear()  # `visit` refers to itself, and would keep the datasets until the next collection.
    for stage in lifted.written:
        # A probe that reads only the generator could not tell what its strings are for.
        if generator_of(stage) is None or tf.string not in (p.dtype for p in datasets.flat_specs(stage.spec)):
            continue
        if (files := files_named_by(stage, lifted.root)) or takes_any_text(lifted.root):
            cast(dict[str, Any], stage.arguments)[NAMES_FILES] = files
    return lifted


def _canonical(function: Function, simplified: bool) -> Function:
    def work() -> Function:
        return with_failures_sunk(simplify(as_run(function)) if simplified else as_run(function))

    return reused(("canonicalize", simplified), function, work)


def _is_too_large(function: Function) -> bool:
    return len(function.ops) > _MOST_OWN_OPS or any(
        itertools.islice(function.all_ops(), _MOST_OPS_IN_ALL, None)
    )
