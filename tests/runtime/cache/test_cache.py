import gc
import os
import shutil
import threading
from dataclasses import replace

import keras
import numpy as np
import pytest
import tensorflow as tf
from support.oracle import whole
from support.pipelines import (
    DIRECT,
    Dataset,
    apply,
    assert_rewrites,
    assert_same_elements,
    compiled,
    epoch,
    slices,
)

from tfspeed.autotune.cache_survey import survey
from tfspeed.autotune.probe import Prober
from tfspeed.autotune.segment import current_target
from tfspeed.compiler.analysis.access_pattern import AccessPattern
from tfspeed.compiler.backend.lower import lower_checked
from tfspeed.compiler.compile import compile
from tfspeed.compiler.ir.stages import caches_in
from tfspeed.experiment.budget import Budget
from tfspeed.optimized.epochs import optimized
from tfspeed.runtime import memory
from tfspeed.runtime.cache import disk, shared

COUNT = 12


def write_picture(path, seed):
    path.write_bytes(tf.io.encode_png(whole(256, 20 + seed % 3, 24, 3, seed=seed, dtype="uint8")).numpy())


@pytest.fixture
def paths(tmp_path):
    for number in range(COUNT):
        (tmp_path / "pictures" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        write_picture(tmp_path / "pictures" / "ab"[number % 2] / f"{number:02}.png", number)
    return sorted(map(str, tmp_path.glob("pictures/*/*.png")))


def decode(path):
    return tf.io.decode_png(tf.io.read_file(path), 3)


def shrink(path):
    return tf.image.resize(decode(path), [4, 4]) / 255


def crop(path):
    return tf.image.random_crop(tf.cast(decode(path), tf.float32) / 255, [8, 8, 3], seed=1)


def kept(fast):
    [cache] = caches_in(fast.root)
    return [(value.dtype, value.shape.as_list()) for value in cache.body.results]


def held(fast):
    [storage] = fast.storages
    return storage.held()


def test_the_cut_comes_before_a_cast_and_the_draws_and_order_stay(paths):
    def build():
        return slices(paths).shuffle(COUNT, seed=1).map(crop).batch(5)

    shape = "slices | shuffle(12) | parallel_map(cache) | map | batch(5)"
    fast = assert_rewrites("cache", build, shape, epochs=3)
    assert (kept(fast), held(fast)) == ([(tf.uint8, [None, None, 3])], COUNT)


def test_the_cut_comes_after_a_resize_that_shrinks_and_a_batch_is_one_look_up(paths):
    def build():
        return (
            Dataset.list_files(paths, seed=1)
            .map(shrink)
            .map(lambda x: x + tf.random.normal([], seed=2))
            .batch(5)
        )

    fast = assert_rewrites("cache batch-map", build, "slices | shuffle(12) | batch(5) | map(cache)", epochs=3)
    assert (kept(fast), held(fast)) == ([(tf.float32, [4, 4, 3])], COUNT)


def test_the_search_leaves_the_cache_empty_and_a_short_pass_loses_nothing(paths):
    fast = apply("cache", slices(paths).map(shrink))
    assert held(fast) == 0
    list(fast.take(3))
    assert held(fast) >= 3
    assert_same_elements(fast, slices(paths).map(shrink), epochs=2)


@pytest.mark.parametrize("body", [shrink, decode], ids=["columns", "boxes"])
def test_when_only_a_part_fits_that_part_is_kept(paths, body):
    room = 2000 if body is shrink else 12_000
    fast = apply("cache", slices(paths).map(body), free_with_idle_bytes=room)
    assert_same_elements(fast, slices(paths).map(body), epochs=2)
    assert 0 < held(fast) <= 6


def test_a_cache_that_would_hold_next_to_nothing_is_declined():
    fast = apply("cache", Dataset.range(999).map(invert), memory=100)
    assert (fast.codes, fast.storages) == ({"memory"}, [])


def test_compiling_takes_no_memory_and_later_passes_share_the_cache_that_was_kept(paths):
    prober, written = Prober(Budget(600)), slices(paths).map(shrink).batch(4)
    gc.collect()
    free = memory.unclaimed(1 << 40)
    cached = compiled("cache", written, prober=prober)
    assert (len(caches_in(cached.root)), prober.allocator.storages) == (1, {})
    assert memory.unclaimed(1 << 40) >= free

    def lowered(version):
        return optimized(
            version, lower_checked(version.root, version.lifted, prober.allocator), prober.allocator
        )

    list(lowered(cached))
    free, batched = memory.unclaimed(1 << 40), lowered(compiled("batch-map", cached, prober=prober))
    [storage] = prober.allocator.storages.values()
    assert (batched.compilation.storages, storage.held()) == ([storage], COUNT)
    assert memory.unclaimed(1 << 40) >= free - 4096  # for buffers, and less than the cache's room
    assert_same_elements(batched, written)


def test_examples_far_larger_than_the_sample_do_not_outgrow_the_room():
    def build():
        return slices([2] * 30 + list(range(100, 120))).map(lambda n: tf.linalg.qr(tf.eye(n)).q)

    fast = apply("cache", build())
    assert_same_elements(fast, build(), epochs=2)
    [cache] = caches_in(fast.root)
    assert (held(fast) - 1) * 100 * 100 * 4 <= cache.room


def test_a_bad_example_fails_every_time_and_is_dropped_alone(paths, tmp_path):
    (tmp_path / paths[-1]).write_bytes(b"no picture")
    fast = apply("cache batch-map", slices(paths).map(shrink).batch(5))
    for _ in range(2):
        with pytest.raises(tf.errors.InvalidArgumentError):
            list(fast)
    shape = "slices | parallel_map(cache) | ignore_errors | batch(5)"
    assert_rewrites("cache batch-map", lambda: slices(paths).map(shrink).ignore_errors().batch(5), shape)


def test_records_in_interleaved_files_are_cached_by_their_bytes(paths, tmp_path):
    for shard in range(2):
        with tf.io.TFRecordWriter(str(tmp_path / f"{shard}.tfrecord")) as writer:
            for path in paths[shard::2]:
                writer.write((tmp_path / path).read_bytes())

    def build():
        files = Dataset.list_files(str(tmp_path / "*.tfrecord"), seed=1).interleave(
            tf.data.TFRecordDataset, 2
        )
        return files.map(lambda png: tf.image.resize(tf.io.decode_png(png, 3), [4, 4])).repeat(2).batch(5)

    fast = apply("cache batch-map", build())
    assert fast.shape.endswith("batch(5) | parallel_map(cache)")
    assert_same_elements(fast, build(), epochs=2)
    assert held(fast) == COUNT


def test_keras_folder_loaders_are_seen_through(paths, tmp_path):
    for number in range(6):
        folder = tmp_path / "other" / "ab"[number % 2]
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.txt").write_text(f"text {number}")
        sound = np.full((50 + number, 1), number / 9, "float32")
        (folder / f"{number}.wav").write_bytes(tf.audio.encode_wav(sound, 8000).numpy())
    common = {"batch_size": 5, "seed": 1, "verbose": False}
    for build in (
        lambda: keras.utils.image_dataset_from_directory(tmp_path / "pictures", image_size=(4, 4), **common),
        lambda: keras.utils.text_dataset_from_directory(tmp_path / "other", **common),
        lambda: keras.utils.audio_dataset_from_directory(
            tmp_path / "other", output_sequence_length=52, **common
        ),
    ):
        fast = apply("cache batch-map", build())
        assert "(cache)" in fast.shape
        assert fast.class_names == ["a", "b"]
        assert_same_elements(fast, build(), epochs=2)


SCALE = tf.Variable(1.0)


def invert(x):
    return tf.linalg.inv(tf.eye(64) * (tf.cast(tf.reduce_sum(x), tf.float32) + 1))


@pytest.mark.parametrize(
    ("build", "access", "code"),
    [
        (lambda: Dataset.range(9).map(invert), AccessPattern(direct=True, epochs=1), "read-once"),
        (
            lambda: Dataset.range(999).map(invert).repeat(),
            AccessPattern(direct=True, epochs=5, steps=500),
            "read-once",
        ),
        (lambda: Dataset.counter().map(invert), DIRECT, "endless"),
        (lambda: Dataset.random(1).take(9).map(invert), DIRECT, "not-repeatable"),
        (lambda: Dataset.range(9).shuffle(9).batch(2, drop_remainder=True).map(invert), DIRECT, "reshuffled"),
        (
            lambda: Dataset.from_generator(lambda: range(9), output_signature=tf.TensorSpec([])).map(invert),
            DIRECT,
            "python",
        ),
    ],
)
def test_what_would_never_be_hit_is_not_cached(build, access, code):
    fast = apply("cache", build(), access)
    assert (fast.codes, caches_in(fast.root)) == ({code}, [])


@pytest.mark.parametrize(
    "source", [lambda: tf.random.uniform([]), lambda: SCALE + 0], ids=["draw", "variable"]
)
def test_work_on_a_draw_or_a_variable_is_not_cached(source):
    assert not caches_in(apply("cache", Dataset.range(9).map(lambda _: invert(source()))).root)


def test_parsing_is_left_to_batching():
    assert not caches_in(
        apply("cache", slices(["1,2"] * 9).map(lambda row: tf.io.decode_csv(row, [0, 0]))).root
    )


def test_cache_false_caches_nothing():
    assert not caches_in(apply("cache", Dataset.range(9).map(invert), replace(DIRECT, cache=False)).root)


def entries(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def on_disk(paths, folder, body=shrink, names="cache batch-map"):
    shared.forget()  # as in another run
    return apply(names, slices(paths).map(body).batch(5), replace(DIRECT, cache=folder), verify=False)


@pytest.mark.parametrize("body", [shrink, crop], ids=["columns", "boxes"])
def test_a_later_run_reads_the_folder_and_writes_only_what_changed(paths, body, tmp_path):
    folder, written = tmp_path / "kept", slices(paths).map(body).batch(5)
    assert_same_elements(on_disk(paths, folder, body), written)
    first = {path: path.stat().st_ino for path in entries(folder)}
    assert len(first) == COUNT

    # Another picture of the same size and time of modification.
    before = os.stat(paths[0])
    write_picture(tmp_path / paths[0], 30)
    os.utime(paths[0], ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_same_elements(on_disk(paths, folder, body), written)
    assert sum(path.stat().st_ino != first[path] for path in entries(folder)) == 1


def test_another_function_does_not_get_this_ones_entries(paths, tmp_path):
    def darker(path):
        return tf.image.resize(decode(path), [4, 4]) / 256

    list(on_disk(paths, tmp_path / "kept"))
    assert_same_elements(on_disk(paths, tmp_path / "kept", darker), slices(paths).map(darker).batch(5))


def test_swapped_branches_do_not_get_each_others_entries(tmp_path):
    def choosing(one, other):
        return lambda n: tf.cond(n > 1, lambda: invert(n + one), lambda: invert(n + other))

    for body in (choosing(1, 2), choosing(2, 1)):
        assert_same_elements(
            on_disk([1, 2], tmp_path / "kept", body, "cache"), slices([1, 2]).map(body).batch(5)
        )
    assert len(entries(tmp_path / "kept")) == 4


def test_another_vocabulary_does_not_get_this_ones_entries(tmp_path):
    for words, expected in ((["a", "b"], [1, 2]), (["b", "a"], [2, 1])):
        lookup = keras.layers.StringLookup(vocabulary=words)
        fast = on_disk(
            ["a", "b"],
            tmp_path / "kept",
            lambda word, f=lookup: tf.linalg.qr([[tf.cast(f(word), tf.float32)]]).r[0, 0],
        )
        assert epoch(fast)[0].tolist() == expected


def test_damaged_entries_and_leftovers_of_a_kill_are_made_again(paths, tmp_path):
    folder = tmp_path / "kept"
    list(on_disk(paths, folder))
    cut, flipped, empty = entries(folder)[:3]
    cut.write_bytes(cut.read_bytes()[:-9])
    flipped.write_bytes(flipped.read_bytes()[:-9] + b"123456789")
    empty.write_bytes(b"")
    abandoned, users = folder / "v2" / "partial" / "a.tfspeed-partial", folder / "v2" / "partial" / "notes"
    for old in (abandoned, users):
        old.write_bytes(b"half")
        os.utime(old, (0, 0))
    assert_same_elements(on_disk(paths, folder), slices(paths).map(shrink).batch(5))
    assert (len(entries(folder)), users.exists()) == (COUNT + 1, True)


def test_an_entry_of_an_earlier_format_is_never_served(tmp_path, monkeypatch):
    key, check, parts = np.int64(5), np.int64(6), np.array([b"old"], object)
    with monkeypatch.context() as earlier:
        earlier.setattr(disk, "FORMAT_VERSION", 1)
        assert disk.DiskCache(tmp_path, "work", 1).save(key, check, parts)
        assert disk.DiskCache(tmp_path, "work", 1).load(key, check)[0]
    shutil.copytree(tmp_path / "v1", tmp_path / "v2")
    assert not disk.DiskCache(tmp_path, "work", 1).load(key, check)[0]


def test_two_jobs_fill_one_folder_at_once(paths, tmp_path):
    jobs, results = [on_disk(paths, tmp_path / "kept") for _ in range(2)], []
    threads = [threading.Thread(target=lambda job=job: results.append(epoch(job)[0])) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    np.testing.assert_allclose(results, epoch(slices(paths).map(shrink).batch(5)) * 2, rtol=1e-6)
    assert len(entries(tmp_path / "kept")) == COUNT


@pytest.mark.parametrize("how", ["nearly-full", "fails-midway"])
def test_a_full_disk_falls_back_to_reading(paths, tmp_path, monkeypatch, how):
    def no_space(*_):
        raise OSError(28, "No space left on device")

    if how == "nearly-full":
        usage = shutil.disk_usage(tmp_path)._replace(free=1000)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    else:
        monkeypatch.setattr(os, "replace", no_space)
    assert_same_elements(on_disk(paths, tmp_path / "kept"), slices(paths).map(shrink).batch(5), epochs=2)
    assert not entries(tmp_path / "kept")


def test_of_two_cuts_that_measure_alike_the_one_that_keeps_more_work_is_taken():
    def equally_quick(site):
        measured = survey(site, prober)
        return replace(measured, cuts=[replace(cut, seconds=4e-4) for cut in measured.cuts])

    prober = Prober(Budget(600))
    encoded = [tf.io.encode_base64(tf.io.encode_png(tf.zeros([32, 32, 1], tf.uint8)))] * 2
    dataset = slices(encoded).map(lambda text: tf.io.decode_png(tf.io.decode_base64(text), 1))
    version = compile(dataset, ["cache"], DIRECT, current_target(prober.allocator), equally_quick)
    [cache] = caches_in(version.root)
    assert [value.dtype for value in cache.body.results] == [tf.uint8]


def test_pictures_of_a_declared_shape_are_looked_up_by_the_batch_if_no_remainder_is_dropped():
    def decode(file):
        image = tf.io.decode_png(file)
        image.set_shape([4, 4, 1])
        return image

    pictures = slices([tf.io.encode_png(np.full((4, 4, 1), n, "uint8")).numpy() for n in range(5)]).map(
        decode
    )
    endless = apply("cache batch-map", pictures.repeat().batch(2, drop_remainder=True))
    assert endless.shape.endswith("batch(2) | parallel_map(cache)")
    assert "(cache) | batch" in apply("cache batch-map", pictures.batch(2, drop_remainder=True)).shape
