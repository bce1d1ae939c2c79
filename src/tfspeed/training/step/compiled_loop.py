"""Take a group of steps in one program of XLA's, on an accelerator.

The program reads a stack of whole batches, and is told how many to take. So it is compiled once, whatever
feeds it and however long a group is, and Keras's step for those batches need never be compiled.
"""

import contextlib
from typing import Any

import tensorflow as tf

from tfspeed.experiment.job_clock import COMPILE, charging
from tfspeed.failures import described
from tfspeed.internals.keras import step_traces
from tfspeed.refusal import Refusal
from tfspeed.runtime import device_memory
from tfspeed.training.step.feed.groups import Group, group_size, spec_of
from tfspeed.training.step.single_step import graph_function, synchronized

# Of all its tensors together. A step with more takes a millisecond, and single ones keep a GPU busy.
_MOST_BYTES_IN_A_STEP = 1 << 30


class CompiledLoop:
    def __init__(self, trace: Any, batch: Any, device: str) -> None:
        """Trace the loop over a step that XLA compiles, for batches like this one, or raise Refusal."""
        self._trace, self._spec, self._device = trace, spec_of(batch), device
        self.size = group_size(batch, device)
        tensors = [
            tensor for op in trace.graph.get_operations() for tensor in op.outputs if tensor.dtype.is_numeric
        ]
        if self.size == 1 or device_memory.bytes_of(tensors) > _MOST_BYTES_IN_A_STEP:
            raise Refusal(
                "long-step", "a step is so large that the device is still busy when Python starts the next"
            )
        if not all(value.shape.is_fully_defined() for value in tf.nest.flatten(trace.structured_outputs)):
            raise Refusal("cannot-trace", "the step logs something of unknown shape")
        stack = tf.nest.map_structure(lambda p: tf.TensorSpec([self.size, *p.shape], p.dtype), self._spec)
        self._loop = graph_function(self._over_stack, True).get_concrete_function(
            stack, tf.TensorSpec([], tf.int32)
        )
        self._written = list(step_traces.written_variables(trace.graph))
        self.failure: Refusal | None = None
        self.steps = 0

    def from_group(self, group: Group, step: int, count: int) -> tuple[int, Any]:
        """Take at most `count` steps. If that fails it takes none."""
        if self.failure is not None or group.spec != self._spec:
            return 0, None
        count = min(count, self.size)
        # XLA updates a variable in place unless its value is held, so a failure could leave some steps taken.
        before = [tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype) for handle, dtype in self._written]
        try:
            stack = group.stacked(step, count, self.size)
            with tf.device(self._device), contextlib.nullcontext() if self.steps else charging(COMPILE):
                logs = synchronized(self._loop(stack, tf.constant(count)))  # A device may fail late.
        except tf.errors.OpError as error:
            for (handle, _), value in zip(self._written, before, strict=True):
                tf.raw_ops.AssignVariableOp(resource=handle, value=value)
            code = "out-of-memory" if device_memory.ran_out(error) else "not-compilable"
            self.failure = Refusal(code, f"XLA could not run the steps in a loop: {described(error)}")
            return 0, None
        self.steps += count
        return count, logs

    def _over_stack(self, stack: Any, count: tf.Tensor) -> Any:
        def body(done: tf.Tensor, _: Any) -> Any:
            return done + 1, self._trace(tf.nest.map_structure(lambda part: part[done], stack))

        zeros = tf.nest.map_structure(lambda v: tf.zeros(v.shape, v.dtype), self._trace.structured_outputs)
        return tf.while_loop(lambda done, _: done < count, body, (0, zeros), parallel_iterations=1)[1]
