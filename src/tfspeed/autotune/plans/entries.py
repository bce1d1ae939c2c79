"""Describe a pipeline for a plan, in terms that hold on another machine and for other data."""

import collections
import hashlib
import inspect
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from tfspeed.autotune import search_policy
from tfspeed.autotune.python_code import calls_in
from tfspeed.compiler.analysis.access_pattern import ASSUMED_EPOCHS, AccessPattern
from tfspeed.compiler.analysis.caching.region import last_costly
from tfspeed.compiler.compile import CompiledPipeline
from tfspeed.compiler.ir import Op, Stage, Trait, families
from tfspeed.compiler.ir.stages import caches_in, label
from tfspeed.experiment.search import SearchResult
from tfspeed.internals.data import datasets
from tfspeed.internals.user_files import is_users
from tfspeed.plan.pipelines import UP_TO, PlannedCache, PlannedPipeline

_PERMISSIONS = frozenset({"reorder", "pure-python"})  # that bear on a pipeline
# These come and go with what is known of shapes, and with how a library wraps its functions.
_PLUMBING = families.SHAPE_QUERIES | families.CALLS | families.names("Const Identity IdentityN NoOp")


def identify(root: Stage, use: str) -> PlannedPipeline:
    """Return an entry that only names the pipeline: without paths, constants, lengths or batch sizes."""
    parts = [spec for spec in tf.nest.flatten(root.spec) if hasattr(spec, "shape") and hasattr(spec, "dtype")]
    # The first axis grows with the devices, and the last with the classes or words that the data has.
    shapes = [(spec.dtype.name, spec.shape.rank, _sizes(spec.shape)[1:-1]) for spec in parts]
    work = [(_kind(stage), len(stage.inputs), _op_types(stage)) for stage in _in_order(root)]
    loaders = [_name_of(call.code) for call in calls_in(root)]
    elements = ", ".join(f"{spec.dtype.name}{_sizes(spec.shape)}".replace("None", "?") for spec in parts)
    return named(use, _describe(root), elements, (work, shapes, loaders))


def named(use: str, stages: str, elements: str, traits: object) -> PlannedPipeline:
    """Return an entry without passes, whose signature is a hash of these plain values."""
    return PlannedPipeline(
        *(use, stages, elements),
        libraries=f"TensorFlow {tf.__version__}, Keras {keras.__version__}",
        signature=hashlib.sha256(repr(traits).encode()).hexdigest()[:12],
    )


def stage_names(root: Stage) -> dict[int | None, str]:
    """Return a name such as "map" or "map 2" for each stage by its tag, counted in the order of the data."""
    seen, names = collections.Counter[str](), {}
    for stage in _in_order(root, all_stages=True):
        seen[kind := _kind(stage)] += 1
        names[stage.tag] = kind if seen[kind] == 1 else f"{kind} {seen[kind]}"
    return names


def entry_of(
    version: CompiledPipeline, result: SearchResult[Any], access: AccessPattern, length: float | None
) -> PlannedPipeline | None:
    """Return the entry that makes this version again, or None if the search has decided nothing."""
    root = version.lifted.root
    names = stage_names(root)
    passes = (step.name + ("" if step.end == root.tag else UP_TO + names[step.end]) for step in version.steps)
    caches = (
        PlannedCache(last_costly(cache.body.ops), round(cache.example_bytes), _rounded(cache.example_seconds))
        for cache in dict.fromkeys(caches_in(version.root))
    )
    entry = replace(identify(root, access.use), passes=tuple(passes), caches=tuple(caches))
    return with_result(entry, result, access.allow, expected_elements(access, length))


def with_result(
    entry: PlannedPipeline, result: SearchResult[Any], allow: frozenset[str], elements: float | None
) -> PlannedPipeline | None:
    """Add what a search measured for a job of so many elements. Return None if it decided nothing."""
    before, after = result.seconds_before, result.seconds_after
    if entry.passes:
        gain = _rounded(before / after) if before and after and after != before else 0.0
        return replace(entry, gain=gain, found_with=tuple(sorted(allow & _PERMISSIONS)))
    if result.complete:
        return entry
    if not before or any(decision.code == "out-of-time" for decision in result.decisions):
        return None
    repaying = max(2 * (elements or 0), search_policy.SECONDS_TO_COMPILE / before)
    return replace(entry, search_above=math.ceil(_rounded(repaying)))


def expected_elements(access: AccessPattern, length: float | None) -> float | None:
    return replace(access, epochs=access.epochs or ASSUMED_EPOCHS).elements(length)


def _rounded(number: float) -> float:
    return float(f"{number:.3g}")


def _sizes(shape: tf.TensorShape) -> list[int | None]:
    return [] if shape.rank is None else list(shape)


def _in_order(stage: Stage, all_stages: bool = False) -> Iterator[Stage]:
    for source in stage.inputs:
        yield from _in_order(source, all_stages)
    if all_stages or not stage.has(Trait.ANNOTATES):
        yield stage


def _kind(stage: Stage) -> str:
    return label(stage).partition("(")[0]


def _op_types(stage: Stage) -> list[str]:
    return sorted(set(map(_as_written, stage.all_ops())) - _PLUMBING)


def _as_written(op: Op) -> str:
    # What it has been turned into depends on its constants, and on the machine.
    return str(getattr(op.traceback, "op", op).type)


def _name_of(code: Any) -> str:
    code = inspect.unwrap(getattr(code, "func", code))
    return getattr(code, "__name__", type(code).__name__)


def _describe(stage: Stage) -> str:
    """Return a pipeline in one line, such as "slices | shuffle | map(load) | batch"."""
    sources = [_describe(source) for source in stage.inputs]
    if len(sources) > 1:
        return f"{_kind(stage)}({', '.join(sources)})"
    if sources and stage.has(Trait.ANNOTATES):
        return sources[0]
    parts = datasets.take_apart(stage.owner) if stage.functions and stage.owner is not None else None
    code = parts.code if parts else None
    is_named = code is not None and code.co_name.isidentifier() and is_users(code.co_filename)
    return " | ".join([*sources, _kind(stage) + (f"({code.co_name})" if code and is_named else "")])
