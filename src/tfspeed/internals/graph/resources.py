"""Tell what stands behind the handle of a captured variable or table."""

import re

import tensorflow as tf
from tensorflow.python.ops import resource_variable_ops

_HANDLE = re.compile(r'name="(?P<name>.*?)", device=.*type="(?P<type>[^"]*)"', re.DOTALL)
_static_table_names = [re.compile(r"\d+"), re.compile(r"hash_table_.*", re.DOTALL)]


def _describe(handle: tf.Tensor) -> tuple[str, str]:
    found = _HANDLE.search(repr(handle))
    return (found["name"], found["type"]) if found else ("", "")


def is_variable(handle: tf.Tensor) -> bool:
    return _describe(handle)[1].endswith("::Var")


def is_seed_variable(handle: tf.Tensor) -> bool:
    """Return whether this is the state of a Keras SeedGenerator, which only random draws look at."""
    return is_variable(handle) and "seed_generator_state" in _describe(handle)[0]


def is_static_table(handle: tf.Tensor) -> bool:
    """Return whether this is a lookup table that cannot change. Only its name tells it from a mutable one."""
    name, kind = _describe(handle)
    return kind.endswith("::LookupInterface") and any(form.fullmatch(name) for form in _static_table_names)


def distrust_table_names() -> None:
    _static_table_names.clear()


def read_variable(handle: tf.Tensor) -> tf.Tensor:
    [held] = resource_variable_ops.get_eager_safe_handle_data(handle).shape_and_type
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=held.dtype)


def copy_variable(handle: tf.Tensor) -> tf.Variable:
    """Return a new variable with the same value."""
    [held] = resource_variable_ops.get_eager_safe_handle_data(handle).shape_and_type
    with tf.device(handle.device):
        return tf.Variable(read_variable(handle), trainable=False, shape=tf.TensorShape(held.shape))
