import keras
import numpy as np
import pytest
import tensorflow as tf
from support.oracle import noise
from support.pipelines import apply, assert_rewrites, assert_same_elements, epoch, slices

from tfspeed.compiler.ir import edit

IMAGES = noise(20, 32, 32, 3)


def normalize(x):
    return (tf.tanh(x) - 0.5) * 2


def test_a_map_that_the_user_put_after_the_batch_is_compiled():
    assert_rewrites("fuse", lambda: slices(IMAGES).batch(8).map(normalize), "slices | batch(8) | map(xla)")


def test_seeded_draws_stay_outside_and_stay_the_same():
    def augment(x):
        x = tf.image.random_crop(tf.pad(x, [[2, 2], [2, 2], [0, 0]]), [32, 32, 3], seed=1)
        return normalize(tf.image.random_brightness(tf.image.random_flip_left_right(x, seed=2), 0.1, seed=3))

    assert_rewrites(
        "batch-map fuse", lambda: slices(IMAGES).map(augment).batch(8), "slices | batch(8) | map(xla)"
    )


def test_unseeded_draws_are_fresh_in_every_batch_and_epoch():
    grey = slices(np.zeros_like(IMAGES)).map(lambda x: normalize(x + tf.random.uniform([]))).batch(8)
    fast = apply("batch-map fuse", grey)
    assert fast.shape == "slices | batch(8) | map(xla)"
    assert len({*epoch(fast)[0][:, 0, 0, 0], *epoch(fast)[0][:, 0, 0, 0]}) >= 39


def checked(x, i):
    tf.debugging.assert_less(i, 32)
    return normalize(x)


@pytest.mark.parametrize(
    "body",
    [
        checked,
        lambda x, i: normalize(x) + tf.gather(x, i + 0),
        lambda x, i: normalize(x) + tf.gather(IMAGES[0], i * 1),
        lambda x, i: normalize(x) + x[i],
        lambda x, i: normalize(x) + tf.slice(x, [i, 0, 0], [1, 32, 3]),
        lambda x, i: normalize(x) + tf.cast(5 // (i - 32), tf.float32),
    ],
    ids=["assertion", "gather", "table", "index", "slice", "division"],
)
def test_an_error_survives_compilation(body):
    places = np.array([3] * 19 + [32], "int32")
    fast = apply("batch-map fuse", slices(IMAGES, places).map(body).batch(8))
    assert fast.shape == "slices | batch(8) | map(xla)"
    assert len(list(fast.take(2))) == 2
    with pytest.raises(tf.errors.InvalidArgumentError):
        list(fast)


@pytest.mark.parametrize("later", [False, True], ids=["same-map", "later-map"])
def test_a_kernel_of_xlas_own_does_not_decide_an_integer(later):
    def build():
        batches = slices(IMAGES).batch(8)
        if later:
            return batches.map(lambda x: tf.tanh(tf.exp(x))).map(lambda x: x > 0.5)
        return batches.map(lambda x: tf.tanh(tf.exp(x)) > 0.5)

    assert assert_rewrites("fuse", build, "slices | batch(8) | map" + " | map" * later).codes == {"rounding"}


def test_shapes_that_vary_are_not_compiled():
    written = slices(np.arange(1, 20) * 1000).map(lambda n: tf.ones([n])).padded_batch(8).map(normalize)
    assert "xla" not in apply("fuse", written).shape


def test_a_layers_seed_moves_on_without_waiting_for_compiled_work():
    # Or the calls of a parallel map would all read the same seed, and flip their batches alike.
    flip = keras.layers.RandomFlip(seed=1)
    written = slices(IMAGES).batch(8).map(lambda x: normalize(flip(x)), tf.data.AUTOTUNE)
    ops = apply("fuse", written).root.function.ops
    before_a_write = edit.ancestry(ops, [op for op in ops if op.type == "AssignVariableOp"])
    assert any(op.bodies for op in ops)
    assert before_a_write
    assert not any(op.bodies for op in before_a_write)


def test_work_in_a_branch_is_compiled_and_keeps_its_errors():
    def body(x, i):
        return tf.cond(i > 3, lambda: normalize(x) + tf.gather(x, i), lambda: x)

    written = slices(IMAGES[:3], np.array([0, 31, 32], "int32")).map(body)
    fast = apply("fuse", written, least_fused_ops=1, verify=False)
    [branch] = (op for op in fast.root.function.ops if "then_branch" in op.functions)
    assert any(body.compiled for op in branch.functions["then_branch"][0].ops for body in op.bodies)
    assert_same_elements(fast.take(2), written.take(2))
    with pytest.raises(tf.errors.InvalidArgumentError):
        list(fast)


def test_a_batch_keeps_its_size_through_a_crop_of_a_drawn_size():
    def body(x):
        return normalize(tf.image.resize(x[:, tf.random.uniform([], 0, 9, tf.int32, seed=1) :], [32, 32]))

    assert_rewrites(
        "fuse", lambda: slices(IMAGES).batch(8).map(body), "slices | batch(8) | map(xla)", epochs=1
    )
