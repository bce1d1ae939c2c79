"""An op is a row op only if, once rewritten, it gives an example just what it gives it in any batch."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

from tfspeed.compiler.ir.read import read
from tfspeed.internals.graph import graphs
from tfspeed.training.frozen.on_tensorflow.row_rules import TensorFlowOps, traced_anew

# Every axis is as long as the batch, so that a wrong one keeps its shape.
X = np.random.default_rng(0).normal(size=(3, 3, 3, 3)).astype("float32")
W = X[0, 0]
APART = {
    "broadcast": lambda x: tf.where(x > W, x, W[None, None]),
    "convolution": lambda x: tf.nn.max_pool2d(tf.nn.depthwise_conv2d(x, X, [1] * 4, "SAME"), 2, 1, "SAME"),
    "grouped": tf.function(
        lambda x: tf.nn.conv2d(x, X[:, :, :1], 1, "SAME"), autograph=False, jit_compile=True
    ),
    "reduction": lambda x: tf.nn.softmax(tf.reduce_mean(x, [1, -2])),
    "tensordot": lambda x: tf.tensordot(x, W, 1),
    "joined": lambda x: tf.reshape(tf.cumsum(tf.reshape(x, [-1, 9]), 1), [-1, 27]),
    "einsum": lambda x: tf.einsum("...ij,jk->...ki", tf.einsum("bhid,bhjd->bhij", x, x), W),
    "slices": lambda x: tf.concat([x[:, 0], x[..., 1], *tf.unstack(x, axis=1)], -1),
    "moves": lambda x: tf.pad(tf.transpose(tf.reverse(x, [2]), [0, 3, 1, 2]), [[0, 0]] + [[1, 0]] * 3),
    "swish": lambda x: tf.nn.silu(tf.broadcast_to(x[:, :1], tf.shape(x))),
    "embedding": lambda x: tf.gather(W, tf.argmax(x, -1)),
}
MIXING = {
    "mean": lambda x: x - tf.reduce_mean(x, 0),
    "last-but-three": lambda x: tf.reduce_sum(x, -4),
    "by-position": lambda x: x + X,
    "transpose": lambda x: tf.transpose(x, [1, 0, 2, 3]),
    "reverse": lambda x: x[::-1],
    "roll": lambda x: tf.roll(x, 1, 0),
    "first": lambda x: x[0],
    "empty-ellipsis": lambda x: x[..., ::-1, :, :, :],
    "similarities": lambda x: tf.matmul(x[:, 0, 0], x[:, 0, 0], transpose_b=True),
    "transposed-product": lambda x: tf.matmul(x[:, 0, 0], W, transpose_a=True),
    "einsum": lambda x: tf.einsum("bhid,chid->bc", x, x),
    "gather": lambda x: tf.gather(x, [2, 0, 1]),
    "stack": lambda x: tf.stack([x, x, x]),
    "softmax": lambda x: tf.nn.softmax(x[:, 0, 0, 0]),
    "count": lambda x: x / tf.cast(tf.raw_ops.Shape(input=x)[0], tf.float32),
    "batch-norm": lambda x: tf.compat.v1.nn.fused_batch_norm(x, W[0], W[1])[0],
    "regrouped": lambda x: tf.reshape(tf.cumsum(tf.reshape(x, [-1, 81]), 1), [-1, 27]),
}


def rewritten(body, rows):
    traced = graphs.trace(lambda x: [body(x)], [tf.TensorSpec([rows, 3, 3, 3])], compiled=False)
    return TensorFlowOps(rows, {}).for_any_rows(read(traced, itertools.count()), [0])


@pytest.mark.parametrize("rows", [3, None])
@pytest.mark.parametrize("name", APART)
def test_a_row_op_gives_an_example_the_same_in_any_company(name, rows):
    function, _ = rewritten(APART[name], rows)
    [found] = traced_anew(function, False)(tf.constant(X[[2, 0]]))
    np.testing.assert_allclose(found, APART[name](X).numpy()[[2, 0]], atol=1e-5)


@pytest.mark.parametrize("name", MIXING)
def test_an_op_that_sees_other_examples_or_their_number_is_none(name):
    assert rewritten(MIXING[name], 3) is None
    assert rewritten(MIXING[name], None) is None
