"""Batches are gathered with kernels that a GPU has, or else on the host."""

from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

from tfspeed.adapters import step_effects
from tfspeed.internals.graph import device_limits
from tfspeed.runtime.device_memory import HOST
from tfspeed.training.step.feed import groups
from tfspeed.training.step.runner import StepLoop, StepRunner

DEVICE = "/device:CPU:0"  # Under another name, the host passes for an accelerator.
ROWS = np.array([[5, 0, 0], [2, 6, 1]])


@pytest.mark.parametrize("shape", [(), (3, 5), (2, 3, 43)])
@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "uint16", "uint32", "uint64"])
def test_integers_that_a_gpu_cannot_gather_go_as_another_type_and_keep_their_bits(dtype, shape):
    bounds = np.iinfo(dtype)
    values = np.random.default_rng(0).integers(bounds.min, bounds.max, (7, *shape), dtype, endpoint=True)
    function = tf.function(lambda held: groups.rows_at(held, tf.constant(ROWS), DEVICE), autograph=False)
    trace = function.get_concrete_function(tf.TensorSpec([None, *shape], dtype))
    [gather] = [op for op in trace.graph.get_operations() if op.type == "GatherV2"]
    assert gather.outputs[0].dtype in (tf.float16, tf.float32, tf.int64)
    assert trace.structured_outputs.shape == (2, 3, *shape)
    np.testing.assert_array_equal(trace(values).numpy(), values[ROWS], strict=True)


def group_on(device):
    return groups.Group(0, tf.TensorSpec([3]), [tf.range(7.0)], ROWS, device)


def test_a_gather_that_fails_on_the_device_is_made_on_the_host(monkeypatch):
    def failing(tensor, rows, device, rows_at=groups.rows_at):
        if device != HOST:
            raise tf.errors.NotFoundError(None, None, "no kernel")
        return rows_at(tensor, rows, device)

    monkeypatch.setattr(groups, "rows_at", failing)
    assert group_on(DEVICE).batch(1).numpy().tolist() == [2, 6, 1]


def test_arrays_on_the_host_are_not_given_to_a_loop_on_the_device():
    step, feed = SimpleNamespace(run=tf.reduce_sum), SimpleNamespace(device=DEVICE)
    runner = StepRunner(step, 8, feed=feed, _loop=StepLoop.__new__(StepLoop))
    assert runner.take_from(group_on(HOST), 0, 2) == (1, 5)


def test_a_loop_on_the_device_gathers_no_int32_since_that_would_come_from_the_host_in_each_step():
    step = tf.function(lambda batch: tf.reduce_sum(batch), autograph=False)
    spec = tf.TensorSpec([3], tf.int32)
    loop = StepLoop(step.get_concrete_function(spec), [])
    done, total = loop.from_group(groups.Group(0, spec, [tf.range(7)], ROWS, DEVICE), 0, 2)
    [trace] = loop._row_loops.values()
    gathers = [node for _, node in step_effects.nodes_of(trace.graph) if node.op == "GatherV2"]
    assert (done, int(total), [node.attr["Tparams"].type for node in gathers]) == (2, 9, [tf.int64])


def test_the_memory_limit_is_the_one_that_tensorflow_gave_the_device():
    assert (device_limits.memory_limit(HOST), device_limits.memory_limit("/GPU:99")) == (256 << 20, 0)
