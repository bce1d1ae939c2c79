import numpy as np
import pytest
import tensorflow as tf
from support.oracle import as_written, noise
from support.pipelines import Dataset, apply, assert_rewrites, assert_same_elements, slices

import tfspeed
from tfspeed.autotune.lengths import estimated_length
from tfspeed.autotune.probe import Prober
from tfspeed.compiler.frontend.lift import lift
from tfspeed.compiler.ir.stages import ops_in
from tfspeed.compiler.passes.batching import gather_windows
from tfspeed.experiment.budget import Budget

SERIES = noise(23, 2)
WRONG_LENGTH = tf.data.experimental.assert_cardinality(99)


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


COLUMNS = {"b": SERIES[:, 0], "a": np.arange(23), "name": [f"day {n}" for n in range(23)]}
SPELLINGS = {
    "single elements": lambda windows: windows.map(
        lambda w: {name: column.batch(4).get_single_element()[1:] for name, column in w.items()}, 2
    ),
    "a batch of the zip": lambda windows: windows.flat_map(lambda w: Dataset.zip(w).batch(9)),
    "inputs and a target": lambda windows: windows.interleave(
        lambda w: Dataset.zip(w["b"].take(3).batch(3, drop_remainder=True), w["a"].skip(3)), 3, 2
    ),
    "repeated first": lambda windows: windows.repeat().flat_map(lambda w: w["b"].batch(4)).take(12),
    "shuffled first": lambda windows: windows.shuffle(5, 1).flat_map(lambda w: w["a"].skip(1).batch(4)),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_windows_over_named_columns_are_gathered_however_they_are_stacked(spelling):
    def build():
        return SPELLINGS[spelling](slices(COLUMNS).window(4, 2, 3, drop_remainder=True))

    rewritten = apply("gather-windows", build())
    assert "window" not in rewritten.shape
    assert_same_elements(rewritten, build(), epochs=2)


@pytest.mark.parametrize(("size", "shift", "stride"), [(4, 1, 1), (3, 11, 2), (7, 2, 1)])
def test_windows_over_a_stream_reach_across_its_chunks(size, shift, stride, monkeypatch):
    monkeypatch.setattr(gather_windows, "_CHUNK_ROWS", 3)

    def build():
        windows = slices(COLUMNS).skip(1).window(size, shift, stride)
        stacked = windows.flat_map(lambda w: Dataset.zip(w).batch(size, drop_remainder=True))
        return stacked.map(lambda w: (w["b"][:-1], w["name"][-1])).batch(2)

    shape = "slices | skip(1) | batch(3) | scan | rebatch(2) | map"
    assert_rewrites("gather-windows batch-map", build, shape, epochs=1)


def test_the_windows_of_each_series_are_gathered_and_keep_their_size_for_the_batch():
    def windows_of(series, number):
        windows = slices(series[number:]).window(4, 2, drop_remainder=True).flat_map(lambda w: w.batch(4))
        return windows.map(lambda window: (window, number))

    def build():
        windows = slices(noise(4, 6, 2), np.arange(4)).interleave(as_written(windows_of), 2)
        return windows.map(as_written(lambda w, number: (w[:-1] - tf.reduce_mean(w), number))).batch(2)

    rewritten = assert_rewrites("gather-windows batch-map", build, "slices | interleave | batch(2) | map", 1)
    assert "WindowDataset" not in [op.type for op in ops_in(rewritten.root)]


def test_windows_without_end_may_be_zipped_with_their_targets():
    def build():
        windows = slices(SERIES).repeat().window(5, 3, drop_remainder=True).flat_map(lambda w: w.batch(5))
        return Dataset.zip(windows.map(lambda window: window[1:] * 2), slices(np.arange(20))).batch(3)

    rewritten = apply("gather-windows chunk-map", build(), verify=False)
    assert "window" not in rewritten.shape
    assert_same_elements(rewritten, build())


def test_a_stream_with_bad_rows_to_skip_is_not_read_in_chunks():
    windows = Dataset.range(9).map(lambda i: 6 // (i - 4)).window(2, 1, drop_remainder=True)
    result = apply("gather-windows", windows.flat_map(lambda w: w.batch(2)).ignore_errors())
    assert ("window" in result.shape, result.codes) == (True, {"ignore-errors"})


def with_a_bad_row(at):
    return slices(["n/a" if n == at else str(n) for n in range(9)]).map(tf.strings.to_number).map(tf.square)


@pytest.mark.parametrize(
    ("bad", "settings"),
    [(2, (2, 3, 1, False)), (1, (2, 2, 2, False)), (8, (4, 4, 1, True)), (0, (10, 1, 1, True))],
    ids=["between windows", "between strides", "in the remainder", "too few rows"],
)
def test_a_bad_row_that_is_in_no_window_stays_unnoticed(bad, settings):
    def build():
        return with_a_bad_row(bad).window(*settings).flat_map(lambda w: w.batch(settings[0], True))

    rewritten = apply("gather-windows chunk-map", build(), verify=False)
    assert rewritten.codes == {"errors", "ignore-errors"}
    assert [w.numpy().tolist() for w in rewritten] == [w.numpy().tolist() for w in build()]


def test_a_bad_row_stays_unnoticed_in_a_stream_that_turns_out_shorter_than_a_window():
    stream = with_a_bad_row(0).filter(lambda _: True)
    short = stream.window(10, 1, drop_remainder=True).flat_map(lambda window: window.batch(10))
    assert tfspeed.optimize(short) is short
    rewritten = apply("gather-windows", short.concatenate(slices(noise(3, 10))), verify=False)
    assert (rewritten.codes, len(list(rewritten))) == ({"errors"}, 3)


@pytest.mark.parametrize("settings", [(4, 1, 1, True), (4, 3, 1, False)])
def test_windows_that_hold_every_row_are_gathered_and_raise_its_error(settings):
    windows = with_a_bad_row(8).window(*settings).flat_map(lambda window: window.batch(4, True))
    rewritten = apply("gather-windows", windows, verify=False)
    assert "window" not in rewritten.shape
    for dataset in (windows, rewritten):
        with pytest.raises(tf.errors.InvalidArgumentError):
            list(dataset)


@pytest.mark.parametrize(
    ("drops", "inner", "codes"),
    [
        (False, lambda window: window.batch(4), {"varying-shape"}),
        (True, lambda window: window.batch(2), set()),
        (False, lambda window: window.take(3).batch(3, drop_remainder=True), {"varying-shape"}),
        (True, lambda window: window.skip(1).batch(4, drop_remainder=True), set()),
        (True, lambda window: window.batch(4).repeat(2), set()),
        (True, lambda window: window, set()),
    ],
    ids=[
        "short ones at the end",
        "halves",
        "a short one counts",
        "none is whole",
        "twice",
        "unstacked",
    ],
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


@pytest.mark.parametrize(
    "windows",
    [
        lambda: slices(SERIES).window(4, 1, drop_remainder=True).apply(WRONG_LENGTH),
        lambda: slices(SERIES).apply(WRONG_LENGTH).repeat().window(4, 1, drop_remainder=True),
        lambda: slices(SERIES).batch(5).padded_batch(2, [4, 2], None, True).repeat().window(4, 1, 1, True),
    ],
    ids=["a wrong count of windows", "a wrong count of rows", "a row too long to pad"],
)
def test_hiding_the_length_hides_no_error(windows):
    rewritten = apply("gather-windows", windows().flat_map(lambda window: window.batch(4)), verify=False)
    assert "ignore_errors" not in rewritten.shape
