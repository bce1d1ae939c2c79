"""Compile a map's numeric core with XLA: `map(parse; arithmetic)` becomes `map(parse; xla(arithmetic))`.

XLA ignores seeds, drops assertions and clamps indices, so draws and checks stay outside it.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

import tensorflow as tf

from tfspeed.compiler.analysis.facts import Facts, batch_size
from tfspeed.compiler.analysis.numerics.kernels import same_in_xla
from tfspeed.compiler.analysis.target import TargetMachine
from tfspeed.compiler.ir import Function, Map, Op, Stage, Value, edit, effect_of, families
from tfspeed.compiler.ir.ops import CHECKED
from tfspeed.compiler.rewriting.proposal import OTHER_DRAWS, Proposals, Rewrite
from tfspeed.compiler.rewriting.xla import as_in_tensorflow, fusible_ops
from tfspeed.compiler.vectorize.call import require
from tfspeed.compiler.vectorize.prepare.steps import prepare
from tfspeed.internals.graph import graphs
from tfspeed.refusal import Refusal

_ENOUGH_ELEMENTS = 1 << 14  # to repay the call into XLA, however few the ops are
_LARGEST_EMBEDDED = 1 << 12  # elements of a constant
_FREE = families.SHAPE_QUERIES | families.names("Reshape ExpandDims Squeeze Identity")


def fuse(stage: Stage, facts: Facts) -> Proposals:
    if not isinstance(stage, Map):
        return
    size = batch_size(stage.source)
    function = prepare(stage.function)
    function = _with_index_checks(function, fusible_ops(function, batched=size is not None))
    able = fusible_ops(function, batched=size is not None)
    tolerances = facts.precision.of(function, stage.source, stage)
    sensitive = {op for op in able if not same_in_xla(op, tolerances.ranges) and not tolerances.allow(op)}

    ops: list[Op] = []
    groups, fused = _alternating_groups(function, able - sensitive), 0
    for number, group in enumerate(groups):
        if group[0] in able - sensitive and _worth_compiling(group, size or 1, facts.target):
            later = [op for rest in groups[number + 1 :] for op in rest]
            needed = edit.needed_from_outside(later, function.results)
            ops.append(_compiled_call(*as_in_tensorflow(group, tolerances), needed))
            fused += len(group)
        else:
            ops.extend(group)
    if fused and facts.errors_race_draws(stage, stage.function):
        yield OTHER_DRAWS.at(stage.place)
    elif fused:
        new = replace(stage, functions={"f": Function(function.arguments, tuple(ops), function.results)})
        yield Rewrite(new, f"{fused} ops compiled by XLA", stage.place)
    elif _worth_compiling([op for op in function.ops if op in able], size or 1, facts.target) and sensitive:
        yield Refusal("rounding", "XLA could round another way where that matters", stage.place)


def _with_index_checks(function: Function, able: Collection[Op]) -> Function:
    ops: list[Op] = []
    for op in function.ops:
        if op.type == "GatherV2" and op in able and CHECKED not in op.attrs and op.inputs[1].constant is None:
            axis = op.inputs[2].constant
            assert axis is not None  # or the op would not be fusible
            ops.extend(_index_check(op.inputs[1], op.inputs[0].shape[int(axis)]))
        ops.append(op)
    return replace(function, ops=tuple(ops))


def _index_check(indices: Value, limit: int) -> Sequence[Op]:
    def check(given: tf.Tensor) -> list[tf.Tensor]:
        wide = tf.cast(given, tf.int64)
        require((wide >= 0) & (wide < limit), f"An index of a gather is not in [0, {limit})")
        return []

    return edit.spliced(check, [indices])[0]


def _alternating_groups(function: Function, chosen: Collection[Op]) -> list[list[Op]]:
    """Return groups to run in order, of chosen and other ops in turn. Each op goes as late as it can."""
    # For a value or an op's `done`: the earliest group, from the end, that needs it.
    depths: dict[object, int] = {}
    groups: dict[int, list[Op]] = {}
    state = object()
    for op in reversed(function.ops):
        # Ops with effects keep their order. A compiled op cannot fail, so it need not wait for a check.
        ordered = [state] if effect_of(op) else []
        depth = max(depths.get(key, 0) for key in (op.done, *op.outputs, *ordered))
        depth += depth % 2 != (op in chosen)
        for key in (*op.inputs, *ordered, *(() if op in chosen else op.after)):
            depths[key] = max(depths.get(key, 0), depth)
        groups.setdefault(depth, []).append(op)
    return [groups[depth][::-1] for depth in sorted(groups, reverse=True)]


def _worth_compiling(ops: Sequence[Op], batch: int, target: TargetMachine) -> bool:
    sizes = [
        sum(math.prod(batch if n is None else n for n in value.shape) for value in op.outputs)
        for op in ops
        if op.type not in _FREE
    ]
    return len(sizes) >= target.least_fused_ops or (len(sizes) > 1 and sum(sizes) >= _ENOUGH_ELEMENTS)


def _compiled_call(ops: Sequence[Op], secret: Collection[Value], needed_later: Sequence[Value]) -> Op:
    made = {value for op in ops for value in op.outputs}
    results = tuple(value for value in needed_later if value in made)
    constants = {v: v.constant.size for op in ops for v in op.inputs if v.constant is not None}
    embedded = {v for v, size in constants.items() if size <= _LARGEST_EMBEDDED and v not in secret}
    operands = tuple(dict.fromkeys(v for op in ops for v in op.inputs if v not in made and v not in embedded))
    renames = {value: Value(value.dtype, value.shape) for value in operands}
    renames |= {value: replace(value, captured=None) for value in embedded}
    inside = tuple(replace(edit.rewired(op, renames), after=frozenset(), device="") for op in ops)
    body = Function(tuple(renames[value] for value in operands), inside, results, compiled=True)
    return Op("PartitionedCall", operands, results, functions={"f": (body,)}).with_attrs(
        Tin=[value.dtype for value in operands],
        Tout=[value.dtype for value in results],
        **{graphs.MUST_COMPILE: True},
    )
