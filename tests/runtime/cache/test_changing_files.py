"""A cache gives what the files hold now, however and whenever they were changed."""

import itertools
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import pipelines
from support.pipelines import slices

from tfspeed.runtime.cache import files

COUNT, SIZE = 8, 48
STILL = 0.03  # seconds: three ticks of the slowest clock that Linux keeps times by


def apply(names, dataset, **options):
    return pipelines.apply(names, dataset, file_settle_seconds=STILL, **options)


def stamp_of(path, settle=STILL):
    return files.stamps(np.array([os.fsencode(path)], object), np.zeros((1, 3), "int64"), settle)[0][0]


def filled(value):
    return bytes([value]) * SIZE


def overwrite(paths, value):
    """Fills each file anew without emptying it first, since a thread that reads ahead may meet it."""
    for path in paths:
        with path.open("r+b") as file:
            file.write(filled(value))


@pytest.fixture
def paths(tmp_path):
    (tmp_path / "data").mkdir()
    for number in range(COUNT):
        (tmp_path / "data" / str(number)).write_bytes(filled(0))
    return sorted(tmp_path.glob("data/*"))


def value_of(path):
    image = tf.reshape(tf.io.decode_raw(tf.io.read_file(path), tf.uint8), [4, 4, 3])
    return tf.image.resize(image, [1, 1])[0, 0, :1]


def of_any_shape(path):
    return tf.cast(tf.unique(tf.io.decode_raw(tf.io.read_file(path), tf.uint8)).y, tf.float32)


def named(paths):
    return slices(list(map(str, paths)))


def values(dataset):
    return [int(value) for batch in dataset for value in batch.numpy().flat]


def contents(fast):
    return fast.storages[0].contents()


def entries(fast):
    return tf.raw_ops.LookupTableExportV2(
        table_handle=contents(fast).table, Tkeys=tf.int64, Tvalues=tf.int64
    )[1]


def warm(fast):
    """Reads it until it has all that it will ever keep. Gives the number of examples with a stamp."""
    time.sleep(2 * STILL)
    for _ in range(3):
        values(fast)
    return int(np.sum(entries(fast)[:, 2] != files.NO_STAMP))


def is_local_disk(path):
    time.sleep(2 * STILL)
    return stamp_of(path) != files.NO_STAMP


def keeping_size_and_times(path, value):
    before = path.stat()
    path.write_bytes(filled(value))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def by_renaming(path, value):
    path.with_name("new").write_bytes(filled(value))
    shutil.copystat(path, path.with_name("new"))
    path.with_name("new").replace(path)


def by_a_link(path, value):
    path.with_name(f"target{value}").write_bytes(filled(value))
    time.sleep(2 * STILL)
    path.unlink()
    path.symlink_to(f"target{value}")


def with_its_folder(path, value):
    other = shutil.copytree(path.parent, path.parent.with_name("other"))
    keeping_size_and_times(other / path.name, value)
    path.parent.rename(path.parent.with_name(f"before{value}"))
    other.rename(path.parent)


@pytest.mark.parametrize(
    ("names", "body", "large"),
    [("cache", value_of, False), ("cache", of_any_shape, True), ("cache batch-map", value_of, False)],
    ids=["small", "large", "batched"],
)
def test_every_way_of_changing_a_file_is_seen(paths, names, body, large):
    stamped = (large or "batch" in names) and is_local_disk(paths[0])
    # A page that is dirty already is written again without a change to the file's times.
    mapped = np.memmap(paths[3], "uint8", "r+")
    mapped[:] = 0
    fast = apply(names, named(paths).map(body).batch(3), small_file_bytes=0 if large else 2 * SIZE)
    assert warm(fast) == (COUNT if stamped else 0)

    def through_the_map(_, value):
        mapped[:] = value

    ways = (through_the_map, through_the_map, keeping_size_and_times, by_renaming, by_a_link, with_its_folder)
    for value, change in enumerate(ways, 1):
        early = iter(fast)
        change(paths[3], value)
        assert values(early) == values(fast.take(3)) == [0, 0, 0, value, 0, 0, 0, 0], change.__name__
        warm(fast)
    paths[4].unlink()
    with pytest.raises(tf.errors.NotFoundError):
        values(fast)


def test_either_of_an_examples_files_may_change_and_its_other_values_count(paths):
    def difference(one, other, scale):
        return tf.image.resize([[value_of(one) * scale - value_of(other)]], [1, 1])[0, 0]

    ones, others = [str(paths[0])] * 4, list(map(str, paths[1:3])) * 2
    fast = apply("cache batch-map", slices(ones, others, [1.0, 1, 2, 2]).map(difference).batch(4))
    for path, value, expected in ((paths[0], 5, [5, 5, 10, 10]), (paths[2], 1, [5, 4, 10, 9])):
        warm(fast)
        keeping_size_and_times(path, value)
        assert values(fast) == expected


@pytest.mark.parametrize("place", ["ram://tfspeed-test", "/dev/shm"])
def test_files_whose_times_prove_nothing_are_judged_by_their_contents(place):
    if place == "/dev/shm" and not os.access(place, os.W_OK):
        pytest.skip("there is no file system in memory")
    paths = [f"{place}/tfspeed-{os.getpid()}-{number}" for number in range(2)]
    try:
        for path in paths:
            tf.io.write_file(path, filled(0))
        fast = apply("cache batch-map", named(paths).map(value_of).batch(2), verify=False)
        assert (warm(fast), fast.storages[0].held()) == (0, 2)
        tf.io.gfile.remove(paths[1])  # TensorFlow's ram:// would append.
        tf.io.write_file(paths[1], filled(7))
        assert values(fast) == [0, 7]
    finally:
        for path in paths:
            tf.io.gfile.remove(path)


def test_files_rewritten_when_an_epoch_ends_are_seen_in_the_next_and_are_kept_again(paths):
    def rewrite(epoch, _):
        overwrite(paths, epoch + 1)

    examples = named(paths).map(lambda path: (tf.zeros([1]), value_of(path))).batch(4)
    fast = apply("cache batch-map parallel-map prefetch", examples, verify=False)
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.0), "mae")
    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=rewrite)]
    history = model.fit(fast, epochs=5, steps_per_epoch=2, shuffle=False, verbose=0, callbacks=callbacks)
    assert history.history["loss"] == [0, 1, 2, 3, 4]

    for _ in range(4):
        list(fast)
    column = contents(fast).slots[2]
    kept = tf.raw_ops.ResourceGather(resource=column, indices=entries(fast)[:, 0], dtype=tf.float32)
    assert values([kept]) == [5] * COUNT


@pytest.mark.parametrize(
    "finish",
    [lambda data: data.repeat(), lambda data: data.filter(lambda value: value[0] < 200).repeat()],
    ids=["repeat", "filter-repeat"],
)
def test_with_reading_ahead_switched_off_a_change_is_seen_in_the_very_next_batch(paths, finish):
    options = tf.data.Options()
    options.autotune.enabled = False
    written = finish(named(paths).map(value_of)).batch(2).with_options(options)
    fast = apply("cache parallel-decode chunk-map batch-map parallel-map read-ahead prefetch", written)
    assert "cache" in fast.shape
    for dataset in (written, fast):
        batches = iter(dataset)
        for value in range(1, 4):
            time.sleep(2 * STILL)
            list(itertools.islice(batches, 2 * COUNT + 1))
            time.sleep(STILL)  # for any thread that would read ahead
            for path in paths:
                path.write_bytes(filled(value))
            assert values([next(batches)]) == [value] * 2


def test_a_change_behind_a_filter_and_a_repeat_is_seen_as_soon_as_the_buffers_are_empty(paths):
    written = named(paths).map(value_of).filter(lambda value: value[0] < 200).repeat().batch(COUNT)
    batches = iter(apply("cache chunk-map batch-map prefetch", written, verify=False))
    next(batches)
    overwrite(paths, 1)
    assert values(itertools.islice(batches, 16, 17)) == [1] * COUNT


@pytest.mark.parametrize("name", ["data/../data/0", "data", "data/missing"])
def test_a_name_that_the_system_may_resolve_otherwise_or_that_is_no_file_gets_no_stamp(paths, name):
    time.sleep(2 * STILL)
    assert stamp_of(Path(paths[0].parents[1], name)) == files.NO_STAMP


def test_a_file_that_has_just_changed_gets_no_stamp(paths):
    assert stamp_of(paths[0], settle=3600) == files.NO_STAMP


# The iterator lies in a cycle, which Python collects after it has begun to end other threads.
STILL_READING = """
import atexit, gc, time
atexit.register(lambda: print(sum(1 for _ in numbers.take(3))))
import tensorflow as tf
from tfspeed.internals.graph import own_python

def slowly(n):
    time.sleep(0.01)
    return n

numbers = tf.data.Dataset.counter().map(lambda n: own_python.call(slowly, [n], [tf.int64])[0] + n, 2)
cycle = [iter(numbers.prefetch(10**7))]
cycle.append(cycle)
next(cycle[0])
gc.disable()
atexit.register(gc.enable)
del cycle
"""


def test_a_program_ends_while_files_are_being_checked_and_its_exit_functions_can_still_read():
    ended = subprocess.run([sys.executable, "-c", STILL_READING], capture_output=True, text=True, timeout=300)
    assert (ended.returncode, ended.stdout) == (0, "3\n")


def test_a_link_that_moves_between_a_stamp_and_its_read_leaves_no_wrong_entry(paths, tmp_path, monkeypatch):
    link, flush = tmp_path / "link", files._flush

    def point_to(path):
        link.unlink(missing_ok=True)
        link.symlink_to(path)

    def flush_and_move(*arguments):
        is_flushed = flush(*arguments)
        point_to(paths[1])
        return is_flushed

    overwrite(paths[1:2], 9)
    point_to(paths[0])
    time.sleep(2 * STILL)
    if stamp_of(link) == files.NO_STAMP:
        pytest.skip("files on this disk get no stamps")
    fast = apply("cache", named([link]).map(value_of), small_file_bytes=0, verify=False)
    assert values(fast) == [0]
    with monkeypatch.context() as patch:
        patch.setattr(files, "_flush", flush_and_move)
        assert values(fast) == [9]
    point_to(paths[0])
    assert values(fast) == [0]
