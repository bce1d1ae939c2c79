"""Pipelines as libraries write them, with their maps inside zips and interleaves."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support.oracle import noise
from support.pipelines import Dataset, apply, assert_rewrites, assert_same_elements, slices


@pytest.fixture
def files(tmp_path):
    paths = [tmp_path / f"{number}.txt" for number in range(3)]
    for number, path in enumerate(paths):
        path.write_text("".join(f"{10 * number + line}\n" for line in range(4 + number)))
    return slices(list(map(str, paths)))


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_time_series_is_gathered_a_batch_at_a_time(shuffle):
    def build():
        return keras.utils.timeseries_dataset_from_array(
            noise(40, 3), noise(40), 5, sampling_rate=2, batch_size=6, shuffle=shuffle, seed=1
        )

    shape = "zip(range, range) | prefetch" + " | shuffle(48)" * shuffle + " | batch(6) | parallel_map"
    assert_rewrites("batch-map", build, shape)


def test_a_repeated_element_may_be_a_result():
    def build():
        rows = Dataset.zip(Dataset.range(7).map(tf.square), Dataset.from_tensors(noise(2)).repeat())
        return rows.batch(3)

    assert_rewrites("batch-map", build, "range | batch(3) | map")


@pytest.mark.parametrize(
    "read",
    [
        lambda files, lines: files.flat_map(lines),
        lambda files, lines: files.interleave(lines, 2, 2),
        lambda files, lines: files.interleave(lines, 2, num_parallel_calls=2),
    ],
)
def test_the_maps_inside_a_read_are_batched(files, read):
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["1", "12"], [5.0, 6.0]), 0.0)
    weights = tf.constant(noise(3))

    def parse(line):
        return {"x": tf.strings.to_number(line) * weights, "y": table.lookup(line)}

    def lines(file):
        return tf.data.TextLineDataset(file).map(tf.strings.strip).map(parse, num_parallel_calls=2)

    fast = apply("hoist-map batch-map", read(files, lines).batch(4))
    assert fast.shape.split(" | ")[2:] == ["batch(4)", "parallel_map"]
    assert_same_elements(fast, read(files, lines).batch(4))


@pytest.mark.parametrize(
    ("body", "codes"),
    [
        (lambda file, line: file + line, set()),
        (lambda file, line: tf.random.uniform([], seed=1), {"not-pure"}),
        (lambda file, line: tf.strings.to_number(line), {"ignore-errors"}),
    ],
)
def test_a_map_that_could_tell_stays_inside(files, body, codes):
    def lines(file):
        return tf.data.TextLineDataset(file).map(lambda line: body(file, line))

    fast = apply("hoist-map", files.interleave(lines, 2).ignore_errors())
    assert (fast.shape, fast.codes) == ("slices | interleave | ignore_errors", codes)


def test_a_pipeline_in_the_shape_of_tensorflow_datasets(tmp_path):
    paths = [str(tmp_path / f"{number}.tfrecord") for number in range(2)]
    for path in paths:
        with tf.io.TFRecordWriter(path) as writer:
            for label in range(7):
                example = tf.train.Example()
                example.features.feature["label"].int64_list.value.append(label)
                writer.write(example.SerializeToString())

    def read(shard):
        return tf.data.TFRecordDataset(shard["file"]).skip(shard["skip"]).take(-1)

    def parse(record):
        return tf.io.parse_single_example(record, {"label": tf.io.FixedLenFeature([], tf.int64)})

    def build():
        shards = Dataset.from_tensor_slices({"file": paths, "skip": np.array([0, 1])})
        rows = shards.interleave(read, 16, 16, num_parallel_calls=tf.data.AUTOTUNE)
        rows = rows.apply(tf.data.experimental.assert_cardinality(13)).with_options(tf.data.Options())
        rows = rows.map(parse, tf.data.AUTOTUNE).map(lambda row: row["label"], tf.data.AUTOTUNE)
        return rows.prefetch(tf.data.AUTOTUNE).map(lambda n: tf.one_hot(n, 7)).shuffle(5, seed=1).batch(4)

    fast = apply("hoist-map chunk-map batch-map", build())
    assert fast.shape.endswith("prefetch | shuffle(5) | batch(4) | parallel_map")
    assert_same_elements(fast, build(), epochs=2)
