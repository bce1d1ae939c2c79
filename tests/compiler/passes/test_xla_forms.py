"""The cheaper forms that XLA gets give the bits of the ops as written."""

import numpy as np
import pytest
import tensorflow as tf
from support.pipelines import slices

from tfspeed.compiler.backend.emit import replay
from tfspeed.compiler.frontend.lift import lift
from tfspeed.compiler.ir import Function
from tfspeed.compiler.rewriting.xla_forms import in_cheaper_forms

NUMBERS = np.random.default_rng(0).integers(-99, 99, (3, 3, 3)).astype("int32")


def unstacked(x):
    red, green, blue = tf.unstack(tf.cast(x, tf.float32), axis=-1)
    return tf.stack([blue - 1.5, green - 2.5, red - 1.5], 2)


def split(x):
    red, _, blue = tf.split(x, 3, -1)
    return tf.concat([blue, -red], -1)


@pytest.mark.parametrize(
    ("body", "gone"),
    [
        (lambda x: x // [1, 4, 64] % [2, 8, 1], {"FloorDiv", "FloorMod"}),
        (lambda x: x // [1, 4, 6], set()),
        (lambda x: tf.stack([x[..., -1], -x[:, :, 0], x[..., 1], -x[..., 1]], -1), {"Pack"}),
        (unstacked, {"Pack"}),
        (split, {"ConcatV2"}),
        (lambda x: tf.stack([x[..., 2], x[..., 0]], 1), set()),
        (lambda x: tf.stack([x[:, 2], x[:, 0]], -1), set()),
        (lambda x: tf.stack([x[::-1, :, 2], x[..., 0]], -1), set()),
        (lambda x: tf.stack([x[..., 2] + x[..., 1], x[..., 0]], -1), set()),
    ],
)
def test_a_form_gives_the_same_numbers(body, gone):
    written = lift(slices(NUMBERS[None]).map(body)).root.function
    cheaper = Function(written.arguments, tuple(in_cheaper_forms(written.ops)), written.results)
    assert {op.type for op in written.ops} - {op.type for op in cheaper.ops} == gone
    [result] = tf.function(lambda x: replay(cheaper, [x]), autograph=False)(NUMBERS)
    np.testing.assert_array_equal(result, body(tf.constant(NUMBERS)))
