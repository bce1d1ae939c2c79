import numpy as np
import pytest
import tensorflow as tf
from support.oracle import noise
from support.pipelines import Dataset, apply, assert_rewrites, slices

from tfspeed.autotune.lengths import estimated_length
from tfspeed.autotune.probe import Prober
from tfspeed.compiler.frontend.lift import lift
from tfspeed.experiment.budget import Budget

SERIES = noise(23, 2)


@pytest.mark.parametrize(
    ("size", "shift", "stride"), [(4, 1, 1), (3, None, 1), (3, 2, 4), (23, 5, 1), (2, 7, 2)]
)
@pytest.mark.parametrize("window_drops", [True, False])
def test_windows_hold_the_same_rows(size, shift, stride, window_drops):
    def build():
        windows = slices(SERIES).window(size, shift, stride, drop_remainder=window_drops)
        return windows.flat_map(lambda window: window.batch(size, drop_remainder=not window_drops))

    assert_rewrites("gather-windows", build, "range | map", epochs=1)


def test_parts_of_a_window_may_be_swapped_or_left_out():
    def build():
        rows = Dataset.zip(slices(SERIES), slices(np.arange(20)), slices([f"day {n}" for n in range(23)]))
        return rows.window(3, 2, drop_remainder=True).flat_map(
            lambda values, _, names: Dataset.zip(names.batch(3), values.batch(3))
        )

    assert_rewrites("gather-windows", build, "range | map", epochs=1)


def test_a_map_traced_for_windows_of_any_length_is_batched_with_the_gather():
    def build():
        windows = slices(SERIES).window(5, 1, drop_remainder=True).flat_map(lambda window: window.batch(5))
        return windows.shuffle(9, seed=1).map(lambda w: (w[:-1] - tf.reduce_mean(w), w[-1])).batch(4)

    assert_rewrites("gather-windows batch-map", build, "range | shuffle(9) | batch(4) | map")


@pytest.mark.parametrize(
    ("drops", "inner", "codes"),
    [
        (False, lambda window: window.batch(4), {"varying-shape"}),
        (True, lambda window: window.batch(2), set()),
        (True, lambda window: window.skip(1).batch(4), set()),
        (True, lambda window: window.batch(4).repeat(2), set()),
        (True, lambda window: window, set()),
    ],
    ids=["short ones at the end", "halves", "skipping", "twice", "unstacked"],
)
def test_other_uses_of_windows_are_left_alone(drops, inner, codes):
    result = apply("gather-windows", slices(SERIES).window(4, 1, drop_remainder=drops).flat_map(inner))
    assert (result.shape, result.codes) == ("slices | window | flat_map", codes)


def test_windows_and_buckets_are_counted_for_the_length_of_a_job():
    def length(dataset):
        return estimated_length(lift(dataset).root, Prober(Budget(600)))

    rows = slices(noise(96, 3))
    assert length(rows.window(7, 1, drop_remainder=True).flat_map(lambda window: window.batch(7))) == 90
    assert length(rows.bucket_by_sequence_length(tf.size, [2], [12, 4])) == 12
    assert length(rows.group_by_window(lambda _: np.int64(0), lambda _, group: group.batch(6), 6)) == 16
    assert length(rows.group_by_window(lambda _: np.int64(0), lambda _, group: group, 6)) == 96
