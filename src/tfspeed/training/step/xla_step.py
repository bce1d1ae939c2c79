"""Switch XLA on or off for all of a traced step but its prelude. No Python is traced again."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfspeed.internals.keras import step_traces
from tfspeed.training.step import xla
from tfspeed.training.step.single_step import graph_function


class XlaSwitchedStep:
    """Holds a copy of a step as two functions, of which the second has XLA switched.

    `prelude(batch)` returns whether the batch's indices are in range, and the values for `rest`.
    `rest(values)` returns whether it has taken the step, and the logs. It leaves the variables as they were
    if an op has met a number that XLA treats in its own way.
    """

    def __init__(self, trace: Any, on: bool) -> None:
        self._trace, self._split = trace, xla.split(trace)
        self._batch_inputs = step_traces.batch_inputs(trace)
        self._early = {*self._split.prelude, *(tensor.op for tensor in self._batch_inputs)}
        self._passed = self._needed_by_rest()
        spec = step_traces.spec_of(trace)
        self.prelude = graph_function(self._prelude, not on or None).get_concrete_function(spec)
        specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in self._passed]
        self.rest = graph_function(self._rest, on or None).get_concrete_function(specs)

    def _needed_by_rest(self) -> list[tf.Tensor]:
        """Return the tensors of the batch and the prelude that the rest reads, if only for their shapes."""
        waiting = [*self._trace.graph.outputs, *(given for op in self._split.rest for given in op.inputs)]
        seen, needed = set(self._split.rest), {}
        for tensor in waiting:
            if tensor.op in self._early:
                needed[tensor.ref()] = tensor
            elif tensor.op not in seen:
                seen.add(tensor.op)
                waiting += tensor.op.inputs
        return list(needed.values())

    def _prelude(self, batch: Any) -> tuple[tf.Tensor, list[tf.Tensor]]:
        copy = step_traces.OpCopier(
            self._trace, self._batch_inputs, step_traces.flattened(self._trace, batch)
        )
        for op in self._split.prelude:
            if op in self._split.forwarded:
                copy.replace(op.outputs[0], copy.tensor(self._split.forwarded[op]))
            else:
                copy.operation(op)
        values, holds = list(map(copy.tensor, self._passed)), []
        for tensor, size in self._split.indices:
            indices = tf.cast(copy.tensor(tensor), tf.int64)
            holds.append((indices >= 0) & (indices < size))
        with tf.control_dependencies(copy.awaited_by(self._split.rest)):
            return _all(holds), values

    def _rest(self, values: Sequence[tf.Tensor]) -> tuple[tf.Tensor, Any]:
        copy, holds = step_traces.OpCopier(self._trace, self._passed, values), list[tf.Tensor]()
        variables = list(step_traces.written_variables(self._trace.graph))
        before = [tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype) for handle, dtype in variables]
        for op in self._split.rest:
            copy.operation(op)
            holds += xla.conditions(op, list(map(copy.tensor, op.inputs)))
        taken = _all(holds)
        for (handle, dtype), old in zip(variables, before, strict=True) if holds else ():
            new = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
            tf.raw_ops.AssignVariableOp(resource=handle, value=tf.where(taken, new, old))
        logs = list(map(copy.tensor, self._trace.graph.outputs))
        return taken, tf.nest.pack_sequence_as(self._trace.structured_outputs, logs)


def _all(conditions: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.reduce_all(tf.stack([tf.constant(True), *map(tf.reduce_all, conditions)]))
