"""Compile a traced step with XLA, in segments between the places where the replicas meet."""

import collections
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from tfspeed.compiler.backend import emit
from tfspeed.compiler.ir import Function, Op, Value, edit
from tfspeed.compiler.ir.read import read
from tfspeed.internals.graph import graphs
from tfspeed.training.step.single_step import graph_function
from tfspeed.training.step.xla import is_always_alike

_LEAST_OPS = 16  # With fewer, a call into XLA costs more than it saves.
_MEETING = ("Collective", "Nccl")
_OF_DRAWS = (
    "Random",
    "Rng",
    "Truncated",
    "Multinomial",
    "StatelessShuffle",
    "SampleDistorted",
)  # in op types
_NOT_PASSED = (tf.variant, tf.string, tf.resource)  # into or out of a compiled function


@dataclass(frozen=True)
class XlaUse:
    """Says how a step uses XLA. Whatever a plan switches, a seed gives the script's own numbers."""

    is_on: bool
    by_the_script: bool  # its own step is compiled, so XLA's way with any op is the script's

    def compiles(self, op: Op) -> bool:
        if op.type.startswith(_MEETING):
            return False
        if _draws(op):
            return self.by_the_script
        inner = Function((), (op,), ()).all_ops()
        return self.is_on and (self.by_the_script or all(map(_is_alike, inner)))


def _draws(op: Op) -> bool:
    inner = Function((), (op,), ()).all_ops()
    return any(word in each.type for each in inner for word in _OF_DRAWS)


def _is_alike(op: Op) -> bool:
    node = tf.compat.v1.NodeDef(op=op.type, input=[""] * len(op.inputs), attr=op.attrs)
    return is_always_alike(op.name, node)


def in_segments(trace: Any, use: XlaUse) -> Callable[..., Any]:
    """Return a function that does what the concrete function does, with all that it can under XLA."""
    function = _placed(read(graphs.from_concrete(trace), itertools.count()))
    segments = _segments(function, use)

    def run(*arguments: Any) -> Any:
        given = [part for part in tf.nest.flatten(arguments, expand_composites=True) if part is not None]
        results = iter(_replayed(function, segments, given))
        parts = tf.nest.flatten(trace.structured_outputs, expand_composites=True)
        parts = [part if part is None else next(results) for part in parts]
        return tf.nest.pack_sequence_as(trace.structured_outputs, parts, expand_composites=True)

    return graph_function(run).get_concrete_function(*trace.structured_input_signature[0])


def _segments(function: Function, use: XlaUse) -> list[tuple[bool, list[Op]]]:
    """Return the ops in groups, each after those that it needs, and whether XLA compiles each."""
    outside = {op for op in function.ops if not use.compiles(op) or _spans_devices(op, function)}
    while True:
        groups = _as_late_as_possible(function, outside)
        number = {op: position for position, group in enumerate(groups) for op in group}
        held = (value for value in function.producers if value.dtype in _NOT_PASSED and not value.given)
        users = ([function.producers[value], *function.consumers.get(value, ())] for value in held)
        torn = {op for ops in users if len({number[op] for op in ops}) > 1 for op in ops}
        if torn <= outside:
            return [
                (g[0] not in outside and (len(g) >= _LEAST_OPS or any(map(_draws, g))), g) for g in groups
            ]
        outside |= torn


def _placed(function: Function) -> Function:
    """Return the function with a device for each op that has a variable or an operand to go by."""
    ops: list[Op] = []
    devices: dict[Value, str] = {}
    for op in function.ops:
        held = [v.captured.device for v in op.inputs if v.dtype == tf.resource and v.captured is not None]
        named = filter(None, (op.device, *held, *map(devices.get, op.inputs)))
        ops.append(replace(op, device=_short(next(named, ""))))
        devices.update((value, ops[-1].device) for value in op.outputs if not value.given)
    if len(used := {op.device for op in ops} - {""}) == 1:
        ops = [replace(op, device=min(used)) for op in ops]
    return replace(function, ops=tuple(ops))


def _short(device: str) -> str:
    spec = tf.DeviceSpec.from_string(device)
    return f"/device:{spec.device_type}:{spec.device_index or 0}" if spec.device_type else ""


def _spans_devices(op: Op, function: Function) -> bool:
    """Return whether the op takes from another device, as a sum over one worker's replicas does."""
    held = (_short(v.captured.device) for v in op.inputs if v.dtype == tf.resource and v.captured is not None)
    made = (function.producers[v].device for v in op.inputs if v in function.producers and not v.given)
    return len({op.device, *held, *made} - {""}) > 1


def _as_late_as_possible(function: Function, outside: set[Op]) -> list[list[Op]]:
    # A variable is then read where it is used, and not copied out of an earlier segment.
    kinds = {op: None if op in outside else op.device for op in function.ops}
    by_done, depths = {op.done: op for op in function.ops}, dict.fromkeys(function.ops, 0)
    for op in reversed(function.ops):
        needed = (function.producers.get(value) for value in op.inputs if not value.given)
        for earlier in filter(None, (*needed, *map(by_done.get, op.after))):
            depths[earlier] = max(depths[earlier], depths[op] + (kinds[earlier] != kinds[op]))
    groups = collections.defaultdict(list)
    for op in function.ops:
        groups[depths[op], kinds[op]].append(op)
    return sorted(groups.values(), key=lambda group: -depths[group[0]])


def _replayed(
    function: Function, segments: Sequence[tuple[bool, list[Op]]], arguments: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    tensors = dict(zip(function.arguments, arguments, strict=True))
    finished: dict[object, tf.Operation] = {}

    def tensor_of(value: Value) -> tf.Tensor:
        return emit.given_tensor(value) if value.given else tensors[value]

    for is_compiled, ops in segments:
        # tf.function orders the uses of each variable again. Other waits matter only among the all-reduces.
        for op in () if is_compiled else ops:
            with emit.waiting_for([finished[earlier] for earlier in op.after if earlier in finished]):
                finished[op.done], outputs = emit.emit(op, list(map(tensor_of, op.inputs)))
            tensors.update(_with_shapes(op.outputs, outputs))
        if is_compiled:
            segment = _function_of(ops, function)
            operands = list(map(tensor_of, segment.arguments))
            with tf.device(ops[0].device):
                call = graph_function(lambda *given, body=segment: emit.replay(body, given, False), True)
                tensors.update(_with_shapes(segment.results, call(*operands)))
    return list(map(tensor_of, function.results))


def _function_of(ops: Sequence[Op], function: Function) -> Function:
    inside, results = set(ops), set(function.results)
    made = (value for op in ops for value in op.outputs if not value.given)
    wanted = (v for v in made if v in results or not inside.issuperset(function.consumers.get(v, ())))
    placeless = tuple(replace(op, device="") for op in ops)
    return Function(tuple(edit.needed_from_outside(ops, ())), placeless, tuple(wanted))


def _with_shapes(values: Sequence[Value], tensors: Sequence[tf.Tensor]) -> Mapping[Value, tf.Tensor]:
    for value, tensor in zip(values, tensors, strict=True):
        tensor.set_shape(value.shape)
    return dict(zip(values, tensors, strict=True))
