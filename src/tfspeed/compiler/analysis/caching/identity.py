"""Name exactly one piece of work, so that another run can find its results on disk."""

import dataclasses
import hashlib
import os
import platform
from collections.abc import Iterator, Mapping

import tensorflow as tf

from tfspeed.compiler.ir import Function, Op, Value, families
from tfspeed.compiler.ir.ops import DRAW, NUMBER
from tfspeed.machine import cpu

# Every attribute counts but for these, which number things in the order in which a process met them.
_SERIAL_NUMBERS = (DRAW, NUMBER, "_gradient_op_type")
# These ops only pass a handle on. The functions that they call spell out their own use of it.
_PASSING_ON = families.CONTROL_FLOW | {"Identity"}
_VECTOR_UNITS = ("sse", "avx", "fma", "amx", "asimd", "sve")


class _Unnameable(Exception):
    """The work depends on something whose contents cannot be seen."""


def identity(body: Function) -> str | None:
    """Return a name for the work that is the same in every process, or None if it has hidden inputs."""
    # Other kernels round in other ways.
    vectors = sorted(name for name in cpu.features() if name.startswith(_VECTOR_UNITS))
    kernels = tf.__version__, platform.machine(), vectors, os.getenv("TF_ENABLE_ONEDNN_OPTS")
    digest = hashlib.sha256(repr(kernels).encode())
    try:
        for part in _function(body):
            encoded = part if isinstance(part, bytes) else repr(part).encode()
            digest.update(len(encoded).to_bytes(8, "little") + encoded)
    except _Unnameable:
        return None
    return digest.hexdigest()[:32]


def _function(function: Function) -> Iterator[object]:
    """Yield the parts that identify a function."""
    # Each list comes after its length, so that no two functions are spelled alike.
    values = (*function.arguments, *(value for op in function.ops for value in op.outputs))
    numbers: dict[object, int] = {}
    for number, named in enumerate((*values, *(op.done for op in function.ops))):
        numbers.setdefault(named, number)
    yield [value.spec for value in function.arguments], len(function.ops), len(function.results)
    yield _other_fields(function, "arguments ops results traced")
    for op in function.ops:
        yield from _op(op, numbers)
    for value in function.results:
        yield _operand(value, None, numbers)


def _op(op: Op, numbers: Mapping[object, int]) -> Iterator[object]:
    if op.type in families.PYTHON:
        raise _Unnameable
    # A protobuf map's order differs between processes, and so do the names of functions.
    attrs = sorted(name for name in op.attrs if name not in (*_SERIAL_NUMBERS, *op.functions))
    functions = sorted((name, len(group)) for name, group in op.functions.items())
    yield attrs, functions, len(op.inputs), [value.spec for value in op.outputs]
    yield sorted(numbers[earlier] for earlier in op.after if earlier in numbers)
    yield _other_fields(op, "inputs outputs attrs functions done after traceback allocation loader")
    for name in attrs:
        yield op.attrs[name].SerializeToString(deterministic=True)
    for value in op.inputs:
        yield _operand(value, op, numbers)
    for name, _ in functions:
        for body in op.functions[name]:
            yield from _function(body)


def _other_fields(node: Function | Op, known: str) -> list[tuple[str, object]]:
    # A field that is added to the IR counts until someone says that it need not.
    names = (field.name for field in dataclasses.fields(node))
    return [(name, getattr(node, name)) for name in names if name not in known.split()]


def _operand(value: Value, op: Op | None, numbers: Mapping[object, int]) -> object:
    if not value.given:
        return numbers[value]
    if value.dtype not in (tf.resource, tf.variant):
        tensor = value.captured if value.constant is None else tf.constant(value.constant, value.dtype)
        return b"constant" + tf.io.serialize_tensor(tensor).numpy()
    if value.dtype == tf.resource and (op is None or op.type in _PASSING_ON):
        return "handle"
    if op is None or op.type != "LookupTableFindV2":
        raise _Unnameable
    table = tf.raw_ops.LookupTableExportV2(
        table_handle=value.captured, Tkeys=op.attr("Tin"), Tvalues=op.attr("Tout")
    )
    return sorted(zip(*(column.numpy().tolist() for column in table), strict=True))
