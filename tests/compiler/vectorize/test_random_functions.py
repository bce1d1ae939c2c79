"""Set TFSPEED_TEST_SEEDS to a range such as 1000:1300 to try other functions."""

import os

import pytest
import tensorflow as tf
from support.fuzzing.random_functions import random_function
from support.oracle import assert_close, batched, looped

SEEDS = range(*map(int, os.environ.get("TFSPEED_TEST_SEEDS", "0:24").split(":")))


def until_an_error(dataset):
    batches = []
    try:
        batches.extend(dataset.as_numpy_iterator())
    except tf.errors.InvalidArgumentError:
        return batches, "fails"
    return batches, "ends"


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_function_batches_to_what_a_loop_gives(seed):
    sample = random_function(seed, failing=seed % 4 == 0)
    expected, end = until_an_error(looped(sample.body, *sample.arrays))
    got, our_end = until_an_error(batched(sample.body, *sample.arrays))
    assert (len(got), our_end) == (len(expected), end), sample.steps
    for ours, theirs in zip(got, expected, strict=True):
        for part, reference in zip(ours, theirs, strict=True):
            assert_close(part, reference, tolerance=1e-4)
