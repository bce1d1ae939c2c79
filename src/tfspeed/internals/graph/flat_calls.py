"""Call a trace and read variables with little Python, and tell where a tensor lies."""

import ctypes
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context, execute
from tensorflow.python.framework.constant_op import convert_to_eager_tensor

_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def call(trace: Any, arguments: Sequence[Any]) -> list[tf.Tensor]:
    """Call a trace that takes and returns flat tensors. NumPy's arrays serve too, and no shape is checked."""
    running = context.context()
    tensors = [convert_to_eager_tensor(argument, running) for argument in arguments]
    return list(trace._call_flat(tensors, trace.captured_inputs))


def address_of(tensor: tf.Tensor) -> int:
    """Return where the tensor's numbers lie, on any device."""
    capsule = tf.experimental.dlpack.to_dlpack(tensor)
    return ctypes.c_void_p.from_address(_pointer_in(capsule, b"dltensor")).value or 0


def values_of(variables: Sequence[tf.Variable]) -> list[tf.Tensor]:
    """Read the variables with one op for each device. The results share their buffers."""
    found: dict[int, tf.Tensor] = {}
    for device in {variable.device for variable in variables}:
        group = [variable for variable in variables if variable.device == device]
        attrs = "N", len(group), "dtypes", [variable.dtype.as_datatype_enum for variable in group]
        with tf.device(device):
            read = execute.execute(
                b"_ReadVariablesOp", len(group), [v.handle for v in group], attrs, context.context()
            )
        found.update(zip(map(id, group), read, strict=True))
    return [found[id(variable)] for variable in variables]
