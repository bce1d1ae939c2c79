"""Which rewritten maps tf.data calls as they are, and that they work wherever a dataset may go."""

import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf
from support.oracle import as_written, noise
from support.pipelines import DIRECT, apply, assert_same_elements, slices

from tfspeed.compiler.ir.stages import Map, ops_in, walk
from tfspeed.compiler.passes.pruning import skip_branches
from tfspeed.internals.data import selfcheck
from tfspeed.internals.graph import graphs
from tfspeed.internals.graph.function_defs import INLINES_BRANCHES

ROWS, LABELS = noise(7, 3), np.arange(7, dtype="int32")
IMAGES = noise(8, 2000, 3)


def scaled():
    return slices(ROWS, LABELS).map(lambda x, label: (x * 2, label + 1)).batch(3)


def direct(dataset):
    return [stage.direct for stage in walk(dataset.root) if isinstance(stage, Map)]


def test_a_rewritten_map_is_direct_and_one_of_the_users_is_not():
    def build():
        return scaled().map(lambda x, label: (x - tf.reduce_mean(x), label))

    fast = apply("batch-map prefetch", build())
    assert direct(fast) == [False, True]
    assert_same_elements(fast, build())


def test_onednn_keeps_its_kernels_where_their_rounding_could_decide():
    def classes(batches):
        return tf.argmax(tf.square(batches) @ ROWS.T, axis=1)

    assert direct(apply("merge-maps", slices(IMAGES).batch(8).map(tf.abs).map(classes))) == [False]
    assert direct(apply("merge-maps", slices(IMAGES).batch(8).map(tf.abs).map(tf.math.log))) == [True]


@pytest.mark.parametrize("passes", ["skip-branches", "batch-map", "cache batch-map"])
def test_onednn_keeps_its_kernels_in_the_branches_of_a_map_that_is_not_direct(passes, monkeypatch):
    monkeypatch.setattr(skip_branches, "_OPS_WORTH_A_CALL", 2)
    monkeypatch.setattr(skip_branches, "_LEAST_OPS_SKIPPED", 2)

    def smoothed(x):
        return tf.nn.depthwise_conv2d(x, noise(3, 3, 3, 1), [1] * 4, "SAME")

    @as_written
    def bits(x):
        return tf.bitcast(tf.cond(x[0, 0, 0, 0] > 0, lambda: smoothed(x), lambda: x), tf.int32)

    written = slices(noise(6, 1, 70, 70, 3)).map(bits).batch(4)
    fast = apply(passes, written, verify=False, has_direct_calls=False)
    assert any(op.bodies and not op.attr(INLINES_BRANCHES) for op in ops_in(fast.root))
    assert_same_elements(fast, written)


def test_a_map_that_uses_another_device_or_is_distributed_is_placed_as_usual():
    def elsewhere(x):
        with tf.device("/GPU:0"):
            doubled = x * 2
        return doubled

    merged = apply("merge-maps", slices(ROWS).map(elsewhere).map(tf.abs), verify=False)
    assert direct(merged) == [False]
    assert direct(apply("batch-map", scaled(), dataclasses.replace(DIRECT, distributed=True))) == [False]


def test_a_direct_map_runs_in_a_graph_under_a_strategy_and_in_fit():
    fast = apply("batch-map", scaled())
    assert direct(fast) == [True]
    total = tf.function(lambda: fast.map(lambda _, y: y).reduce(0, lambda n, y: n + tf.reduce_sum(y)))
    assert total() == 28
    shared = tf.distribute.MirroredStrategy(["CPU:0"]).experimental_distribute_dataset(fast)
    assert sum(int(tf.reduce_sum(labels)) for _, labels in shared) == 28
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    assert model.evaluate(fast, verbose=0) == pytest.approx(model.evaluate(scaled(), verbose=0))


def test_a_tensorflow_without_direct_calls_still_gets_its_rewrites(monkeypatch):
    trace = graphs.trace

    def refusing(body, specs, compiled, direct=False):
        if direct:
            raise ValueError("unknown attribute")
        return trace(body, specs, compiled)

    monkeypatch.setattr(graphs, "trace", refusing)
    monkeypatch.setattr(selfcheck, "has_direct_calls", selfcheck.has_direct_calls.__wrapped__)
    assert direct(apply("batch-map", scaled())) == [False]
