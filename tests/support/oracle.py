"""Test batching rules against one oracle: the batched function equals a stacked loop."""

import numpy as np
import pytest
import tensorflow as tf

from tfspeed.compiler.backend.emit import replay
from tfspeed.compiler.canonicalize.simplify import simplify
from tfspeed.compiler.ir.read import trace
from tfspeed.compiler.vectorize.prepare.seeds import with_counted_seeds
from tfspeed.compiler.vectorize.prepare.steps import prepare
from tfspeed.compiler.vectorize.rounding import RoundingSensitiveOps
from tfspeed.compiler.vectorize.split import split

# AutoGraph would spend seconds converting the compiler itself.
as_written = tf.autograph.experimental.do_not_convert


def noise(*shape, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, shape).astype("float32")


def whole(high, *shape, seed=0, dtype="int32"):
    return np.random.default_rng(seed).integers(0, high, shape).astype(dtype)


def function_of(body, *specs):
    return trace(lambda *tensors: tf.nest.flatten(body(*tensors)), specs)


def split_of(body, *arrays):
    specs = tf.data.Dataset.from_tensor_slices(arrays).element_spec
    return split(prepare(with_counted_seeds(simplify(function_of(body, *specs)))), RoundingSensitiveOps())


def looped(body, *arrays, size=3):
    rows = tf.data.Dataset.from_tensor_slices(arrays)
    return rows.map(as_written(lambda *row: tuple(tf.nest.flatten(body(*row))))).batch(size)


def batched(body, *arrays, size=3):
    """Run all of `body` on batches, and assert that no op was left per example or looped by the splitter."""
    cut = split_of(body, *arrays)
    assert not cut.unbatchable, {op.type: why for op, why in cut.unbatchable.items()}
    assert not cut.head
    batches = tf.data.Dataset.from_tensor_slices(arrays).batch(size)
    return batches.map(as_written(lambda *batch: tuple(replay(cut.tail, batch))))


def has_loop(body, *arrays):
    """Return whether a rule has fallen back on calling its op once for each example."""
    return any(op.type == "TensorListStack" for op in split_of(body, *arrays).tail.all_ops())


def assert_close(got, expected, tolerance=1e-5):
    got, expected = np.asarray(got), np.asarray(expected)
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    if np.issubdtype(expected.dtype, np.inexact):
        np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)
    else:
        np.testing.assert_array_equal(got, expected)


def assert_same_batches(got, expected, tolerance=1e-5):
    pairs = list(zip(got.as_numpy_iterator(), expected.as_numpy_iterator(), strict=True))
    assert pairs
    for ours, theirs in pairs:
        for part, reference in zip(ours, theirs, strict=True):
            assert_close(part, reference, tolerance)


def assert_batches(body, *arrays, size=3, tolerance=1e-5):
    """Assert that batching keeps the values. Pass 7 rows of 3 x 3, where a wrong axis keeps its shape."""
    assert_same_batches(batched(body, *arrays, size=size), looped(body, *arrays, size=size), tolerance)


def assert_both_fail(body, *arrays, size=3, match=None):
    for version in (looped, batched):
        with pytest.raises(tf.errors.InvalidArgumentError, match=match):
            list(version(body, *arrays, size=size))
