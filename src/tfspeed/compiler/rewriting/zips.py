"""Bring the maps in a zip's branches out behind it, where they can be batched.

`zip(a.map(f), b)` is `zip(a, b) | map(f on the first part)`, and a branch that repeats one element
for ever is no branch at all, but a value that the maps capture.
"""

from dataclasses import replace

import tensorflow as tf

from tfspeed.compiler.analysis.barriers import is_barrier
from tfspeed.compiler.analysis.facts import Facts, ends_with_zip
from tfspeed.compiler.ir import Effect, Function, Kind, Map, Source, Stage, Value, can_fail, function_effect
from tfspeed.compiler.ir.effects import OBSERVABLE
from tfspeed.compiler.ir.stages import ENDLESS, mapped
from tfspeed.internals.data import datasets


def with_maps_after(zipped: Stage, facts: Facts, skips_errors: bool) -> Stage:
    """Return the zip with each map of its branches moved behind it, where that gives the same elements."""
    branches, moved = [], []
    for position, branch in enumerate(zipped.inputs):
        in_step, buffer = ends_with_zip(branch, zipped) and not skips_errors, None
        # TFDS ends its pipelines with a prefetch. It stays in the branch, and holds what the maps took.
        if branch.kind is Kind.PREFETCH and _may_leave(branch.source, in_step, facts):
            buffer, branch = branch, branch.source
        while True:
            if branch.kind is Kind.ZIP:
                branch = with_maps_after(branch, facts, skips_errors)
            if not _may_leave(branch, in_step, facts):
                break
            moved.append((position, branch))
            branch = branch.source
        branches.append(branch if buffer is None else buffer.reading(branch))
    constants = list(map(repeated_parts, branches))
    if all(constants) or not (moved or any(constants)):
        return zipped
    specs = [datasets.flat_specs(branch.spec) for branch in branches]
    result = _zip_with_constants(zipped, branches, constants)
    for position, stage in reversed(moved):
        values = [tuple(Value(part.dtype, part.shape) for part in spec) for spec in specs]
        before, behind = sum(values[:position], ()), sum(values[position + 1 :], ())
        own = stage.functions["f"]
        function = Function((*before, *own.arguments, *behind), own.ops, (*before, *own.results, *behind))
        specs[position] = datasets.flat_specs(stage.spec)
        spec = tuple(part for spec in specs for part in spec)
        result = replace(stage, inputs=(result,), functions={"f": function}, spec=spec, length=zipped.length)
    return result


def _zip_with_constants(zipped: Stage, branches: list[Stage], constants: list[list[Value]]) -> Stage:
    kept = tuple(branch for branch, constant in zip(branches, constants, strict=True) if not constant)
    spec = tuple(part for branch in kept for part in datasets.flat_specs(branch.spec))
    result = replace(zipped, inputs=kept, spec=spec)
    if not any(constants):
        return result
    parts = [
        value
        for branch, constant in zip(branches, constants, strict=True)
        for value in constant or [Value(part.dtype, part.shape) for part in datasets.flat_specs(branch.spec)]
    ]
    function = Function(tuple(value for value in parts if not value.given), (), tuple(parts))
    return replace(mapped(result if len(kept) > 1 else kept[0], function, None), length=zipped.length)


def repeated_parts(branch: Stage) -> list[Value]:
    """Return the parts of the one element that the branch gives for ever, if that is what it does."""
    if branch.kind is not Kind.REPEAT or branch.length != ENDLESS:
        return []
    if not isinstance(source := branch.source, Source) or source.kind is not Kind.TENSOR:
        return []
    tensors = datasets.source_tensors(source.owner)
    if not all(tf.is_tensor(t) and t.dtype not in (tf.variant, tf.resource) for t in tensors):
        return []
    return [Value(tensor.dtype, tensor.shape, captured=tensor) for tensor in tensors]


def _may_leave(stage: Stage, in_step: bool, facts: Facts) -> bool:
    if not isinstance(stage, Map) or is_barrier(stage):
        return False
    effect, contested = function_effect(stage.function), facts.shared & facts.written
    if effect & OBSERVABLE or not contested.isdisjoint(map(id, stage.function.captures)):
        return False
    return in_step or (effect is Effect.PURE and not any(map(can_fail, stage.function.ops)))
