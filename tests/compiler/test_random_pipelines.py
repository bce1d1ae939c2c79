"""All passes at once, with no verifier behind them, on pipelines composed at random.

Set TFSPEED_TEST_SEEDS to a range such as 1000:1300 to try other pipelines. Negative ones vary in length.
"""

import os
from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
from support.fuzzing import random_idioms, random_images
from support.fuzzing.random_pipelines import has_state, pipeline
from support.pipelines import DIRECT, apply, parts

from tfspeed.compiler.analysis.access_pattern import AccessPattern
from tfspeed.settings import REWRITES

SEEDS = range(*map(int, os.environ.get("TFSPEED_TEST_SEEDS", "-3:132").split(":")))
ONCE_FAILED = () if "TFSPEED_TEST_SEEDS" in os.environ else (106781, 109582)
TRIES_OF_THE_ORIGINAL = 30


def epochs(dataset, count):
    """So many, or up to an error: each is a list of elements and the type of the error that ended it."""
    for _ in range(count):
        elements = []
        try:
            elements.extend(map(parts, dataset))
        except tf.errors.OpError as error:
            yield elements, type(error)
            return
        yield elements, None


def assert_same_epochs(ours, theirs):
    for (got, our_error), (expected, error) in zip(ours, theirs, strict=True):
        assert our_error == error
        # Without the pipeline as written to take over, a bad example may be met sooner or later.
        assert error or len(got) == len(expected)
        for element, original in zip(got, expected, strict=False):
            for part, reference in zip(element, original, strict=True):
                assert (part.shape, part.dtype) == (reference.shape, reference.dtype)
                if np.issubdtype(reference.dtype, np.inexact):
                    # NaN and infinity must be in the same places.
                    np.testing.assert_allclose(part, reference, rtol=1e-4, atol=1e-5)
                else:
                    np.testing.assert_array_equal(part, reference)


def differs_from_itself(build, expected):
    try:
        for _ in range(TRIES_OF_THE_ORIGINAL):
            assert_same_epochs(epochs(build(), len(expected)), expected)
    except AssertionError:
        return True
    return False


@pytest.mark.parametrize("seed", [*SEEDS, *ONCE_FAILED])
def test_a_random_pipeline_gives_what_it_gave(seed):
    assert_gives_what_it_gave(lambda: pipeline(seed), seed, has_state(seed))


@pytest.mark.parametrize("seed", SEEDS if "TFSPEED_TEST_SEEDS" in os.environ else range(12))
def test_a_random_idiom_gives_what_it_gave(seed):
    assert_gives_what_it_gave(lambda: random_idioms.pipeline(seed), seed, is_stateful=True)


@pytest.mark.parametrize("seed", SEEDS if "TFSPEED_TEST_SEEDS" in os.environ else range(1, 6))
def test_random_image_ops_keep_their_bits(seed):
    assert_gives_what_it_gave(lambda: random_images.pipeline(seed), seed, is_stateful=False)


def assert_gives_what_it_gave(build, seed, is_stateful):
    written = build()
    expected = list(epochs(written, 2 if is_stateful else 1))
    if expected[0][1] in (tf.errors.InternalError, tf.errors.NotFoundError):
        pytest.skip("TensorFlow's graph optimizer breaks the pipeline as written")
    unread = build() if is_stateful else written
    access = replace(DIRECT if seed % 7 > 1 else AccessPattern(), cache=is_stateful or seed % 3 == 0)
    fast = apply(
        " ".join(REWRITES), unread, access, verify=False, **({"least_fused_ops": 1} if seed % 2 else {})
    )
    assert (fast.element_spec, fast.cardinality()) == (written.element_spec, written.cardinality())
    try:
        assert_same_epochs(epochs(fast, len(expected)), expected)
    except AssertionError as difference:
        if differs_from_itself(build, expected):
            pytest.skip("the pipeline as written has no one result")
        raise AssertionError(
            f"{apply('', written, verify=False).shape}  became  {fast.shape}"
        ) from difference
