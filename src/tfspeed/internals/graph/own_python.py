"""Call tfspeed's own Python from a graph, in a way that no user can notice and any thread may use.

Python ends a thread that calls it while it shuts down, and freeing the iterator then waits for that call
for ever. So each call passes a gate first, which is closed after the program's last exit function.
"""

import atexit
import functools
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.ops import script_ops

_QUIET_SECONDS = 0.05  # for a thread that has passed the gate to reach Python
_tokens: set[bytes] = set()
_running: list[None] = []


def call(
    function: Callable[..., Any], arguments: Sequence[tf.Tensor], types: Sequence[tf.DType]
) -> list[tf.Tensor]:
    """Call `function` from the graph being built, as `tf.numpy_function` does.

    An iterator can outlive every Python object of its dataset. So `function` is kept for good, and must
    refer to nothing large.
    """
    gate = open_gate()
    with tf.control_dependencies(arguments):
        passed = tf.raw_ops.ResourceGather(resource=gate.handle, indices=0, dtype=tf.int64)
    with tf.control_dependencies([passed]):
        return list(tf.raw_ops.PyFunc(input=arguments, token=token_of(function), Tout=types))


def token_of(function: Callable[..., Any]) -> bytes:
    """Return the name by which a PyFunc calls `function`. Only a search may call it without the gate."""
    return _callback(function).token


def open_gate() -> tf.Variable:
    """Return the gate. Call this before tracing: a tf.function that makes a variable is traced twice."""
    return _gate(tf.config.list_logical_devices("CPU")[0].name)


def is_call(node: Any) -> bool:
    """Return whether `call` wrote this node of a function's definition."""
    return bool(node.op == "PyFunc" and node.attr["token"].s in _tokens)


class _Callback(script_ops.EagerFunc):
    """Hands its results to TensorFlow as they are, which spares a slow conversion."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.token = script_ops._py_funcs.insert(self).encode()
        _tokens.add(self.token)

    def __call__(self, device: str | None, token: str, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        _running.append(None)
        try:
            results = self._function(*arrays)
            return list(map(np.asarray, results if isinstance(results, tuple) else [results]))
        finally:
            _running.pop()


_callback = functools.cache(_Callback)  # TensorFlow refers to it only weakly.


@functools.cache
def _gate(device: str) -> tf.Variable:
    """Return the variable that each call reads first. The read fails once it has been emptied."""
    with tf.init_scope(), tf.device(device):
        gate = tf.Variable([0], dtype=tf.int64, shape=[None], trainable=False)
    # atexit lets go of its arguments when it has called every function, also those registered earlier.
    atexit.register(id, _Closer(gate))
    return gate


class _Closer:
    def __init__(self, gate: tf.Variable) -> None:
        self._gate, self._process = gate, os.getpid()

    def __del__(self) -> None:
        if os.getpid() != self._process or threading.main_thread().is_alive():
            return
        with tf.init_scope():
            self._gate.assign(tf.zeros([0], tf.int64))
        time.sleep(_QUIET_SECONDS)
        while _running:
            time.sleep(_QUIET_SECONDS)
