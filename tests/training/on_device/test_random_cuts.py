"""Pipelines composed at random give the same batches when all that can move is finished by the feed.

Set TFSPEED_TEST_SEEDS to a range such as 100:300 to try other pipelines.
"""

import itertools
import os

import numpy as np
import pytest
import tensorflow as tf
from support.fuzzing.random_pipelines import pipeline
from support.pipelines import apply, parts

from tfspeed.adapters.inputs import has_steady_shapes
from tfspeed.adapters.train_function import UNLIMITED
from tfspeed.refusal import Refusal
from tfspeed.runtime.device_memory import HOST
from tfspeed.settings import REWRITES
from tfspeed.training.step.feed import cut
from tfspeed.training.step.feed.pipelines import PipelineBatches
from tfspeed.training.step.feed.split import SplitPipeline

SEEDS = range(*map(int, os.environ.get("TFSPEED_TEST_SEEDS", "9:14").split(":")))


def epoch(batches):
    """Its batches, and the type of the error that ended it."""
    found = []
    try:
        found.extend(map(parts, batches))
    except tf.errors.OpError as error:
        return found, type(error)
    return found, None


def fed(feed, dataset):
    feed.before_iterator()
    iterator = iter(dataset)
    feed.begin_epoch()
    for step in itertools.count():
        try:
            yield feed.group_at(iterator, step).batch(step)
        except StopIteration:
            return


@pytest.mark.parametrize("seed", SEEDS)
def test_a_cut_pipeline_gives_what_it_gave(seed, monkeypatch):
    monkeypatch.setattr(cut, "_enlarges", lambda *_: True)
    monkeypatch.setattr(cut, "_LEAST_SHRINKING", 0)
    # What the process has used of the host's memory leaves no less room.
    monkeypatch.setattr(tf.config.experimental, "get_memory_info", lambda _: {"peak": 1 << 40})
    names = " ".join(name for name in REWRITES if name != "fuse" or seed % 3 == 0)
    # The passes have a test of their own, so the cut is compared with their result.
    whole, dataset = (apply(names, pipeline(seed), verify=False, least_fused_ops=1) for _ in range(2))
    if not has_steady_shapes(whole.element_spec):
        pytest.skip("its batches are not fed")
    try:
        feed = PipelineBatches(dataset, HOST, lambda _: UNLIMITED, split := SplitPipeline(dataset, HOST))
    except Refusal as refusal:
        pytest.skip(refusal.reason)
    for _ in range(2):
        (expected, error), (got, our_error) = epoch(whole), epoch(fed(feed, dataset))
        assert our_error == error
        assert error or len(got) == len(expected)
        for ours, theirs in zip(itertools.chain(*got), itertools.chain(*expected), strict=False):
            np.testing.assert_array_equal(ours, theirs, strict=True) if seed % 3 else assert_close(
                ours, theirs
            )
        if error:
            break
    feed.close()
    assert not split.has_failed


def assert_close(ours, theirs):
    """What `fuse` has compiled may be rounded otherwise, where that is tolerated."""
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    np.testing.assert_allclose(ours, theirs, *((1e-4, 1e-5) if ours.dtype.kind == "f" else (0, 0)))
