"""What is read of a function, and what is worked out about its numbers, against what TensorFlow gives."""

import random
from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
from support.fuzzing.random_arithmetic import SHAPES, arithmetic, late_oddities
from support.pipelines import epoch, slices

from tfspeed.compiler.analysis.numerics.precision import ranges_in
from tfspeed.compiler.backend.lower import build
from tfspeed.compiler.frontend.lift import lift
from tfspeed.compiler.ir.ops import DOUBTFUL, is_float
from tfspeed.compiler.ir.stages import mapped

ROWS = 60


def random_map(seed):
    dice = random.Random(seed)
    shape = dice.choice(SHAPES)
    rows = slices(*(late_oddities(dice, ROWS, dice.choice([shape, shape, ()]), "float32") for _ in range(2)))
    return rows, rows.map(arithmetic(seed, dice.randint(2, 8)))


@pytest.mark.parametrize("seed", range(30))
def test_a_function_that_is_written_again_gives_the_same_bits(seed):
    rows, written = random_map(seed)
    stage = lift(written).root
    if any(DOUBTFUL in op.attrs for op in stage.function.all_ops()):
        pytest.skip("the form of its arithmetic cannot be told")
    again = build(replace(stage, functions={"f": replace(stage.function)}), [rows])
    for got, expected in zip(epoch(again.batch(ROWS)), epoch(written.batch(ROWS)), strict=True):
        np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("seed", range(30))
def test_every_number_lies_in_its_range(seed):
    rows, written = random_map(seed)
    stage = lift(written).root
    function, ranges = stage.function, ranges_in(stage.function, stage.source)
    values = tuple(filter(is_float, (*function.arguments, *function.producers)))
    showing = mapped(stage.source, replace(function, results=values), None)
    for value, numbers in zip(values, epoch(build(showing, [rows]).batch(ROWS)), strict=True):
        known, finite = ranges[value], numbers[np.isfinite(numbers)]
        story = function.producers.get(value), known
        assert known.nan or not np.isnan(numbers).any(), story
        assert known.infinite or not np.isinf(numbers).any(), story
        if value.dtype != tf.float16:
            bits = finite[abs(finite) < np.finfo(finite.dtype).tiny].view(f"int{finite.itemsize * 8}")
            assert known.subnormal or not (bits << 1).any(), story
            assert known.negative_zero or known.subnormal or not (bits < 0).any(), story
            finite = finite[abs(finite) >= np.finfo(finite.dtype).tiny]
        assert ((known.low <= finite.astype("float64")) & (finite.astype("float64") <= known.high)).all(), (
            story
        )
