"""Name a pipeline in a way that is the same from one run of a script to the next."""

import hashlib
from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf

from tfspeed.compiler.ir import Function, Stage, effect_of, families, walk
from tfspeed.internals.data import datasets
from tfspeed.internals.graph import python_calls

# These differ between runs and have no bearing on speed.
_CHANGING = ("seed", "seed2", "token", "filename", "path", "shared_name", "config_proto", "initial_state")


def fingerprint(root: Stage) -> str:
    """Return a hash of the stages, ops, shapes and library versions, but not of the data.

    It only says which rewrites to try. Whether they are legal is worked out again in every run.
    """
    digest = hashlib.sha256(
        f"{tf.__version__} {keras.__version__} {len(tf.config.list_physical_devices())}".encode()
    )
    for stage in walk(root):
        settings = [(name, _text(value)) for name, value in stage.arguments.items() if name not in _CHANGING]
        shape = (stage.op, len(stage.inputs), stage.length, datasets.flat_specs(stage.spec), settings)
        digest.update(repr(shape).encode())
        for function in stage.functions.values():
            for line in _lines(function):
                digest.update(line.encode())
    return digest.hexdigest()


def _text(value: object) -> str:
    if tf.is_tensor(value):
        return repr(np.asarray(value).tolist())
    return repr(value) if isinstance(value, bool | int | str | bytes) else ""


def _lines(function: Function) -> Iterator[str]:
    numbers = {value: number for number, value in enumerate((*function.arguments, *function.producers))}
    for op in function.ops:
        attrs = [
            (n, op.attr(n)) for n in sorted(op.attrs) if n[0] != "_" and n not in (*_CHANGING, *op.functions)
        ]
        operands = [numbers.get(value, (value.dtype, value.shape)) for value in op.inputs]
        yield repr((op.type, effect_of(op), operands, [value.shape for value in op.outputs], attrs))
        if op.type in families.PYTHON:
            yield repr(python_calls.outline_of(op.attr("token")))
        # A protobuf map's order differs between processes.
        for name in sorted(op.functions):
            for body in op.functions[name]:
                yield name
                yield from _lines(body)
    yield repr([numbers.get(value) for value in function.results])
