"""Frozen layers on JAX. test_jax.py runs these in a process of their own, with that backend."""

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
import tensorflow as tf
from support.transfer import COUNT, Y, backbone, classifier, compared, fit, load, runs, write_images

from tfspeed.training.frozen.on_jax.equations import JaxOps, JaxprReader, Operand, evaluate
from tfspeed.training.frozen.rows import Dependence, analyse_rows, needed_for

# Every axis is as long as the batch, so that a wrong one keeps its shape.
CUBES = np.random.default_rng(0).normal(size=(3, 3, 3, 3)).astype("float32")
W = CUBES[0, 0]
APART = {
    "select": lambda x: jnp.where(x > W, x, 0),
    "attention": lambda x: jax.nn.dot_product_attention(x, x, x),
    "moved-and-back": lambda x: (
        jnp.tensordot(W, x.T[1:], ((1,), (1,))).sum(0).reshape(6, 3, 1).swapaxes(0, 1)
    ),
    "windows": lambda x: keras.ops.max_pool(keras.ops.conv(x, CUBES, padding="same"), 2, 1),
}
MIXING = {
    "mean": lambda x: x - x.mean(0),
    "moved-then-summed": lambda x: x.swapaxes(0, 1).sum(1),
    "with-its-transpose": lambda x: x + x.swapaxes(0, 1),
    "left-moved": lambda x: x.swapaxes(0, 1),
    "by-position": lambda x: x + CUBES,
    "reverse": lambda x: x[::-1],
    "similarities": lambda x: x[:, 0, 0] @ x[:, 0, 0].T,
    "reshaped": lambda x: x.swapaxes(0, 1).reshape(3, 27),
}


def for_any_rows(body):
    closed, reader, ops = jax.make_jaxpr(body)(CUBES), JaxprReader(), JaxOps(3)
    [given] = map(Operand.of, closed.jaxpr.invars)
    results = reader.read(closed, [given])
    analysis = analyse_rows(
        needed_for(reader.nodes, results), {given: Dependence.BATCH | Dependence.ROWS}, ops
    )
    row_ops, rules = analysis.row_ops_for(results), analysis.rules
    if analysis.entries(row_ops) != [given] or not ops.is_stacked(results[0]):
        return None
    nodes = {
        ops.resized(n, 2) if n in rules else n: rules.get(n) for n in analysis.with_fixed_operands(row_ops)
    }
    return jax.jit(lambda x: evaluate(list(nodes), {}, results, {given: x}, nodes)[0])


@pytest.mark.parametrize("name", APART)
def test_a_row_op_gives_an_example_the_same_in_any_company(name):
    expected = np.asarray(jax.jit(APART[name])(CUBES))[[2, 0]]
    np.testing.assert_allclose(for_any_rows(APART[name])(CUBES[[2, 0]]), expected, atol=1e-5)


@pytest.mark.parametrize("name", MIXING)
def test_an_op_that_sees_other_examples_is_none(name):
    assert for_any_rows(MIXING[name]) is None


def test_the_script_s_own_groups_of_steps_are_taken_apart():
    assert runs(*compared(lambda: fit(classifier(steps_per_execution=2)))) == [COUNT]


def test_a_fit_on_files_keeps_its_order_and_its_flips_and_notices_new_weights(tmp_path):
    names = write_images(tmp_path)

    def job():
        model = classifier(keras.layers.RandomFlip("horizontal"), base=(base := backbone()))

        def halve(epoch, logs):
            if epoch == 5:
                base.set_weights([weight / 2 for weight in base.get_weights()])

        dataset = tf.data.Dataset.from_tensor_slices((names, Y)).shuffle(COUNT).map(load).batch(4)
        return fit(model, dataset, epochs=6, callbacks=[keras.callbacks.LambdaCallback(on_epoch_begin=halve)])

    assert 2 * COUNT < runs(*compared(job))[0] <= 3 * COUNT


def test_a_test_step_is_cut_anew_when_other_layers_are_frozen_without_a_compile():
    def job():
        layers = [keras.layers.Dense(width) for width in (3, 5, 2)]
        layers[0].trainable = False
        model = keras.Sequential([keras.Input((3,)), *layers])
        model.compile(loss="mse")
        losses = [model.evaluate(W, W[:, :2], verbose=0) for _ in range(4)]
        layers[0].trainable, layers[1].trainable = True, False
        return losses, model.evaluate(W, W[:, :2], verbose=0)

    assert compared(job)
