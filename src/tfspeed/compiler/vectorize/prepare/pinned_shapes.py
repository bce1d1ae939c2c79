"""Learn shapes backward: what always reaches `reshape(..., [28, 28])` has 784 elements, or fails there."""

from dataclasses import replace

import tensorflow as tf

from tfspeed.compiler.ir import Function, Op, Value, edit, families
from tfspeed.compiler.vectorize.prepare.rewriting import Replacement, replaced
from tfspeed.compiler.vectorize.prepare.symbolic_shapes import Dimension, Size, SymbolicLengths, product

# Marks a DecodeRaw whose result must have this length, or a later op fails.
PINNED = "_tfspeed_pinned"


def pin_shapes(function: Function) -> Function:
    """Check an unknown dimension where it arises, so that all that follows has a static shape."""
    checks = [op for op in function.ops if _fixes_shape(op)]
    if not checks:
        return function
    lengths = SymbolicLengths(function)
    pins: dict[Value, list[int | None]] = {}
    for op in checks:
        for size, required in _equations(op, lengths):
            if size is not None and isinstance(size.symbol, Dimension):
                length, rest = divmod(required - size.offset, size.scale)
                value = size.symbol.value
                if length >= 0 and not rest:
                    pins.setdefault(value, value.shape.as_list())[size.symbol.axis] = length
    pins = {value: shape for value, shape in pins.items() if not _is_checked(value, function)}
    return _with_checks(function, pins) if pins else function


def _fixes_shape(op: Op) -> bool:
    if op.type == "Reshape":
        target = op.inputs[1].constant
        return not op.inputs[0].static and target is not None and bool((target >= 0).all())
    return op.type == "EnsureShape" and not op.inputs[0].static and op.attr("shape").is_fully_defined()


def _equations(op: Op, lengths: SymbolicLengths) -> list[tuple[Size | None, int]]:
    shape, required = lengths.shape(op.inputs[0]), op.outputs[0].shape
    if op.type == "Reshape":
        return [(product(shape), required.num_elements())]
    return list(zip(shape, required.as_list(), strict=False))


def _is_checked(value: Value, function: Function) -> bool:
    producer = function.producers.get(value)
    if producer is not None and producer.type == "DecodeRaw" and PINNED not in producer.attrs:
        return False
    readers = function.consumers.get(value, [])
    return len(readers) == 1 and readers[0].type == "EnsureShape" and readers[0].outputs[0].static


def _with_checks(function: Function, pins: dict[Value, list[int | None]]) -> Function:
    checked = {value: Value(value.dtype, tf.TensorShape(shape)) for value, shape in pins.items()}

    def checks_of(values: tuple[Value, ...]) -> list[Op]:
        return [
            Op("EnsureShape", (v,), (checked[v],)).with_attrs(T=v.dtype, shape=checked[v].shape)
            for v in values
            if v in checked
        ]

    ops = checks_of(function.arguments)
    for op in function.ops:
        if op.type == "DecodeRaw" and op.outputs[0] in pins and pins[op.outputs[0]][-1] is not None:
            op = op.with_attrs(**{PINNED: pins[op.outputs[0]][-1]})
        ops.append(edit.rewired(op, checked))
        ops.extend(replace(check, traceback=op.traceback) for check in checks_of(op.outputs))
    results = tuple(checked.get(value, value) for value in function.results)
    return replace(function, ops=tuple(ops), results=results)


def hoist_reshapes(function: Function) -> Function:
    """`reshape(x / 255, shape)` becomes `reshape(x, shape) / 255`, which helps where x has no known rank."""
    checks = [op for op in function.ops if _fixes_shape(op)]
    if not checks:
        return function
    # For each value, the earliest one that certainly has its shape.
    origins: dict[Value, Value] = {}
    for op in function.ops:
        if op.type in families.ELEMENTWISE:
            shaped = {origins.get(value, value) for value in op.inputs if value.shape.rank != 0}
            if len(shaped) == 1:
                origins[op.outputs[0]] = shaped.pop()
    hoisted = {op: _hoisted(op, function, origins) for op in checks if op.inputs[0] in origins}
    if not hoisted:
        return function
    lengths = SymbolicLengths(function)
    # Whichever of these is no longer needed has a copy that raises its errors.
    lengths.worked_out.update(origins)
    return replaced(lengths, hoisted)


def _hoisted(check: Op, function: Function, origins: dict[Value, Value]) -> Replacement:
    origin, shape = origins[check.inputs[0]], check.outputs[0].shape
    renames = {origin: Value(origin.dtype, shape)}
    first = replace(check, inputs=(origin, *check.inputs[1:]), outputs=(renames[origin],), done=object())
    ops = [first.with_attrs(T=origin.dtype)]
    between = [op for op in function.ops if op.outputs and origins.get(op.outputs[0]) is origin]
    needed = edit.ancestry(between, values=check.inputs[:1])
    for op in filter(needed.__contains__, between):
        result = renames[op.outputs[0]] = Value(op.outputs[0].dtype, shape)
        ops.append(replace(edit.rewired(op, renames), outputs=(result,), done=object()))
    return ops, [renames[check.inputs[0]]]
