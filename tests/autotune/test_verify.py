"""Wrong rewrites, made by hand, must not get through."""

import itertools
from dataclasses import replace

import pytest
import tensorflow as tf
from support.oracle import function_of, noise
from support.pipelines import Dataset, apply, compiled, slices

from tfspeed.autotune.probe import Prober
from tfspeed.autotune.search import search
from tfspeed.autotune.verify import Verifier
from tfspeed.compiler.analysis.access_pattern import AccessPattern
from tfspeed.compiler.frontend.lift import lift
from tfspeed.compiler.ir.ops import DRAW
from tfspeed.compiler.ir.stages import mapped, substitute
from tfspeed.experiment.budget import Budget
from tfspeed.refusal import Refusal
from tfspeed.settings import Settings


def check_moved_after_batch(one, many, data=None):
    """Claims that `map(one) | batch(4)` is `batch(4) | map(many)`."""
    root = lift(slices(noise(50, 4) if data is None else data).shuffle(50).map(one).batch(4)).root
    source = root.source.source
    batches = replace(root, inputs=(source,), spec=source.spec._batch(None))
    function = function_of(many, batches.spec)
    numbers = [op.attr(DRAW) for op in root.source.function.ops if DRAW in op.attrs]
    ops = tuple(op.with_attrs(**{DRAW: numbers[0]}) if DRAW in op.attrs else op for op in function.ops)
    claimed = substitute(root, root, mapped(batches, replace(function, ops=ops), None))
    Verifier(root, Prober(Budget(600))).check(claimed)


def test_a_right_rewrite_passes_within_rounding():
    check_moved_after_batch(lambda x: x / 3, lambda x: x * (1 / 3))


@pytest.mark.parametrize(
    ("one", "many"),
    [
        (lambda x: x - tf.reduce_mean(x),) * 2,
        (lambda x: x + tf.random.uniform([]),) * 2,
        (lambda x: x, lambda x: x * 1.001),
        (lambda x: x, lambda x: x * tf.cast(tf.shape(x)[0], tf.float32) / 4),
        (lambda x: x, lambda x: x + 0 * x[3]),
        (lambda x: tf.cast(x * 1e6, tf.int32), lambda x: tf.cast(x * 1e6, tf.int32) + 1),
    ],
    ids=[
        "across-examples",
        "one-draw-a-batch",
        "slightly-off",
        "short-batch-wrong",
        "short-batch-fails",
        "off-by-one",
    ],
)
def test_a_wrong_rewrite_is_rejected(one, many):
    with pytest.raises(Refusal) as raised:
        check_moved_after_batch(one, many)
    assert raised.value.code == "differs"


def test_a_lost_error_is_rejected():
    with pytest.raises(Refusal, match="raises InvalidArgumentError"):
        check_moved_after_batch(lambda x: tf.debugging.check_numerics(x / 0, "x"), lambda x: x / 0)


@pytest.mark.parametrize("known", [True, False], ids=["by their shape", "once they are seen"])
def test_elements_that_would_fill_the_memory_are_left_alone(known, monkeypatch):
    monkeypatch.setattr("tfspeed.runtime.memory.available", lambda: 200 << 20)
    sizes = tf.data.Dataset.from_tensor_slices([5 << 20] * 2)
    dataset = sizes.map(lambda n: tf.ones([5 << 20 if known else n])).batch(1).map(tf.tanh)
    outcome = search(dataset, Settings.checked(600), AccessPattern(), quiet=True)
    assert outcome.dataset is dataset
    assert "too-large" in {decision.code for decision in outcome.record.decisions}


def test_a_sample_that_fills_no_batch_is_repeated():
    rare = Dataset.range(400).filter(lambda n: n % 5 == 0).batch(16, drop_remainder=True)
    assert apply("chunk-map", rare).shape == "range | batch(16) | map | rebatch(16)"


def test_a_slow_sample_that_gives_nothing_is_not_repeated():
    rare = Dataset.range(400).filter(lambda n: n % 5 == 0).batch(16, drop_remainder=True)
    version, budget = compiled("chunk-map", rare), Budget(1000, clock=itertools.count(step=30).__next__)
    verifier = Verifier(version.lifted.root, Prober(budget))
    verifier._sample = lambda _, count: [[tf.constant(n, tf.int64)] for n in range(count)]
    with pytest.raises(Refusal, match="left no elements"):
        verifier.check(version.root)
