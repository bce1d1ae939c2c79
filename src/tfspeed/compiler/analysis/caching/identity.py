"""Name exactly one piece of work, so that another dataset or another run can find its results."""

import dataclasses
import functools
import hashlib
import os
import platform
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from tfspeed.compiler.ir import Function, Op, Value, families
from tfspeed.compiler.ir.ops import DRAW, CacheCall, memoized
from tfspeed.internals.graph import resources
from tfspeed.machine import cpu

# Every attribute counts but for these, which number things in the order in which a process met them.
_SERIAL_NUMBERS = (DRAW, "_gradient_op_type")
# These ops only pass a handle on. The functions that they call spell out their own use of it.
_PASSING_ON = families.CONTROL_FLOW | {"Identity"}
_HANDLES = (tf.resource, tf.variant)
_VECTOR_UNITS = ("sse", "avx", "fma", "amx", "asimd", "sve")


class _Unnameable(Exception):
    """The work depends on something whose contents cannot be seen."""


def identity(body: Function) -> str | None:
    """Return a name for the work that is the same in every process, or None if it has hidden inputs."""
    return _name(body) if has_handles(body) else _lasting_name(body)


def identity_on_any_host(body: Function) -> str | None:
    """Return a name for the work that leaves out the kernels, which may differ in their rounding."""
    return _name(body, with_kernels=False)


def has_handles(function: Function) -> bool:
    """Return whether it captures a table, a variable or a dataset, also in the work of one of its caches."""
    ops = list(function.all_ops())
    values = (*function.results, *(value for op in ops for value in op.inputs))
    captures = any(value.given and value.dtype in _HANDLES for value in values)
    return captures or any(has_handles(op.cache.body) for op in ops if op.cache)


def outlines(ops: Sequence[Op]) -> dict[Op, int]:
    """Return a number for each op and the way to it, by which to find its like in another function.

    Different work can have equal numbers. Only `identity` tells that work is the same.
    """
    found: dict[Op, int] = {}
    made: dict[Value, object] = {}
    for op in ops:
        operands = [
            made.get(value) if value.constant is None else _digest_of_given(value) for value in op.inputs
        ]
        found[op] = hash((op.type, *operands))
        made.update((value, (found[op], position)) for position, value in enumerate(op.outputs))
    return found


def _name(body: Function, with_kernels: bool = True) -> str | None:
    # Other kernels round in other ways.
    kernels = tf.__version__, _processor(), os.getenv("TF_ENABLE_ONEDNN_OPTS")
    try:
        return _digest([kernels if with_kernels else (), *_function(body)]).hex()[:32]
    except _Unnameable:
        return None


_lasting_name = memoized(_name)


@functools.cache
def _processor() -> tuple[str, list[str]]:
    return platform.machine(), sorted(name for name in cpu.features() if name.startswith(_VECTOR_UNITS))


def _digest(parts: Iterable[object]) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        encoded = part if isinstance(part, bytes | memoryview) else repr(part).encode()
        digest.update(len(encoded).to_bytes(8, "little"))
        digest.update(encoded)
    return digest.digest()


def _function(function: Function) -> Iterator[object]:
    """Yield the parts that identify a function."""
    # Each list comes after its length, so that no two functions are spelled alike.
    values = (*function.arguments, *(value for op in function.ops for value in op.outputs))
    numbers: dict[object, int] = {}
    for number, named in enumerate((*values, *(op.done for op in function.ops))):
        numbers.setdefault(named, number)
    yield _specs(function.arguments), len(function.ops), len(function.results)
    yield _other_fields(function, "arguments ops results traced")
    for op in function.ops:
        yield from _op(op, numbers)
    for value in function.results:
        yield _operand(value, None, numbers)


def _op(op: Op, numbers: Mapping[object, int]) -> Iterator[object]:
    if op.type in families.PYTHON or not isinstance(op.allocation, CacheCall | None):
        raise _Unnameable
    # A protobuf map's order differs between processes, and so do the names of functions.
    attrs = sorted(name for name in op.attrs if name not in (*_SERIAL_NUMBERS, *op.functions))
    functions = sorted((name, len(group)) for name, group in op.functions.items())
    yield attrs, functions, len(op.inputs), _specs(op.outputs)
    yield sorted(numbers[earlier] for earlier in op.after if earlier in numbers)
    yield _other_fields(op, "inputs outputs attrs functions done after traceback name allocation loader")
    yield op.allocation is not None
    if (call := op.allocation) is not None:
        cache = call.cache
        yield call.is_batched, call.batched_body is None
        yield cache.on_disk, cache.has_large_files, cache.file_settle_seconds
        for work in filter(None, (cache.body, call.batched_body)):
            yield from _function(work)
    for name in attrs:
        yield op.attrs[name].SerializeToString(deterministic=True)
    for value in op.inputs:
        yield _operand(value, op, numbers)
    for name, _ in functions:
        for body in op.functions[name]:
            yield from _function(body)


def _specs(values: Sequence[Value]) -> list[tuple[int, list[int | None] | None]]:
    return [(v.dtype.as_datatype_enum, None if v.shape.rank is None else v.shape.as_list()) for v in values]


def _other_fields(node: Function | Op, known: str) -> list[tuple[str, object]]:
    kind: type = type(node)
    return [(name, getattr(node, name)) for name in _other_names(kind, known)]


@functools.cache
def _other_names(kind: type, known: str) -> list[str]:
    # A field that is added to the IR counts until someone says that it need not.
    return [field.name for field in dataclasses.fields(kind) if field.name not in known.split()]


def _operand(value: Value, op: Op | None, numbers: Mapping[object, int]) -> object:
    if not value.given:
        if value.dtype == tf.resource and op is not None and op.type not in _PASSING_ON:
            raise _Unnameable  # It is not known which table or variable this is.
        return numbers[value]
    if value.dtype not in _HANDLES:
        return b"constant" + _digest_of_given(value)
    if value.dtype == tf.resource and (op is None or op.type in _PASSING_ON):
        return "handle"
    if op is None or op.type != "LookupTableFindV2":
        raise _Unnameable
    digest = _digest_of_static_table if resources.is_static_table(value.captured) else _digest_of_table
    return b"table" + digest(value, op.attr("Tin"), op.attr("Tout"))


@memoized
def _digest_of_given(value: Value) -> bytes:
    if value.dtype == tf.string and value.captured is not None:
        return _digest_of_array(value.captured, tf.string)
    return _digest_of_array(value.captured if value.constant is None else value.constant, value.dtype)


def _digest_of_array(values: object, dtype: tf.DType) -> bytes:
    if dtype == tf.string:
        return _digest([tf.io.serialize_tensor(tf.convert_to_tensor(values, dtype)).numpy()])
    array = np.asarray(values, dtype.as_numpy_dtype)
    return _digest([(dtype.name, array.shape), array.ravel().view(np.uint8).data])


def _digest_of_table(table: Value, key_type: tf.DType, value_type: tf.DType) -> bytes:
    try:
        columns = tf.raw_ops.LookupTableExportV2(
            table_handle=table.captured, Tkeys=key_type, Tvalues=value_type
        )
    except tf.errors.OpError:
        raise _Unnameable from None
    if columns[0].shape.rank != 1:
        raise _Unnameable
    order = np.argsort(columns[0].numpy())
    return _digest(_digest_of_array(column.numpy()[order], column.dtype) for column in columns)


_digest_of_static_table = memoized(_digest_of_table)
