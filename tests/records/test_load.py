import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from support.packs import assert_same, elements, numbered_pictures, of_every_kind, picture

import tfspeed

VERSION_1 = Path(__file__).parent / "version1"


@pytest.fixture(scope="module")
def numbers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("numbers") / "pack [1]"
    tfspeed.pack(tf.data.Dataset.range(101), folder, shard_megabytes=0.001)
    assert len(list(folder.glob("*.tfrecord-*"))) > 1
    return folder


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    tfspeed.pack(numbered_pictures(folder / "source", 21), folder / "pack", shard_megabytes=0.001)
    return folder / "pack"


def test_packs_of_version_1_still_open():
    assert_same(tfspeed.load(VERSION_1 / "tensors", verify=True), of_every_kind())
    images = tfspeed.load(VERSION_1 / "images", verify=True)
    assert images.class_names == ["a", "b", "c"]
    assert sorted((image.max(), label) for image, label in images.as_numpy_iterator()) == [
        (number, number % 3) for number in range(5)
    ]


def test_keys_that_a_later_release_adds_are_ignored(tmp_path):
    manifest = shutil.copytree(VERSION_1 / "tensors", tmp_path / "pack") / "manifest.json"
    stored = json.loads(manifest.read_text())
    for part in (stored, stored["fields"][0], split := stored["splits"]["train"], split["shards"][0]):
        part["later"] = {"anything": [1]}
    manifest.write_text(json.dumps(stored))
    assert_same(tfspeed.load(manifest.parent), of_every_kind())


def test_a_pack_is_written_with_the_files_and_manifest_of_version_1(tmp_path):
    tfspeed.pack(of_every_kind(), tmp_path, shuffle=False)
    for name in ("manifest.json", "dataset_info.json", "features.json"):
        assert (tmp_path / name).read_text() == (VERSION_1 / "tensors" / name).read_text()


@pytest.mark.parametrize(
    ("kind", "arguments"), [("numbers", {}), ("numbers", {"batch_size": 2}), ("pictures", {"shuffle": True})]
)
def test_a_corrupt_shard_is_an_error_that_can_be_ignored(request, tmp_path, kind, arguments):
    folder = shutil.copytree(request.getfixturevalue(kind), tmp_path / "pack")
    shard = min(folder.glob("*.tfrecord-*"))
    shard.write_bytes(shard.read_bytes()[:-1] + bytes([shard.read_bytes()[-1] ^ 1]))
    dataset = tfspeed.load(folder, **arguments)
    # Read on by hand first: if the errors never ended, `ignore_errors` would hang and not fail.
    iterator, errors = iter(dataset), []
    for _ in range(len(dataset) + 10):
        try:
            next(iterator, None)
        except tf.errors.OpError as error:
            errors.append(type(error))
    assert errors == [tf.errors.DataLossError, tf.errors.FailedPreconditionError]
    assert 0 < len(list(dataset.ignore_errors())) < len(dataset)


@pytest.mark.parametrize(
    ("batch_size", "drop", "length"), [(None, False, 101), (10, False, 11), (10, True, 10)]
)
def test_the_length_is_known_and_right(numbers, batch_size, drop, length):
    dataset = tfspeed.load(numbers, batch_size=batch_size, drop_remainder=drop, shuffle=True)
    assert len(dataset) == len(list(dataset)) == length


def test_only_shuffle_changes_the_order_and_the_seed_fixes_how(numbers):
    assert elements(numbers) == elements(numbers)
    dataset = tfspeed.load(numbers, shuffle=True)
    first, second = (list(dataset.as_numpy_iterator()) for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(101))
    assert elements(numbers, shuffle=True) == first != second
    assert elements(numbers, shuffle=True, seed=1) != first


@pytest.mark.parametrize("count", [2, 7])
def test_workers_get_each_example_once_in_equal_shares(numbers, count):
    shares = [elements(numbers, shard=(index, count), shuffle=True, seed=index) for index in range(count)]
    assert sorted(number for share in shares for number in share) == list(range(101))
    assert {len(share) for share in shares} == {101 // count, 101 // count + 1}


def test_with_drop_remainder_workers_take_the_same_number_of_steps(numbers):
    # Shares of 50 and 51: only one of them has a third batch of 17.
    assert [len(elements(numbers, shard=(n, 2), batch_size=17, drop_remainder=True)) for n in (0, 1)] == [
        2,
        2,
    ]


def test_tf_distribute_deals_out_each_example_once_with_more_workers_than_files(numbers):
    from tensorflow.python.distribute.input_ops import auto_shard_dataset

    shares = [auto_shard_dataset(tfspeed.load(numbers, batch_size=4, shuffle=True), 9, n) for n in range(9)]
    assert sorted(n for share in shares for batch in share.as_numpy_iterator() for n in batch) == list(
        range(101)
    )


def test_an_optimized_pack_gives_the_same_epochs(pictures):
    def written():
        batches = tfspeed.load(pictures, batch_size=4, shuffle=True)
        return batches.map(lambda images, labels: (tf.cast(images, tf.float32) / 2, labels))

    fast, plain = tfspeed.optimize(written(), budget=2), written()
    assert len(fast) == 6
    for _ in range(2):
        assert_same(fast, plain)


def test_keras_trains_on_it(pictures):
    model = keras.Sequential(
        [keras.Input((4, 4, 3)), keras.layers.Flatten(), keras.layers.Dense(3, "softmax")]
    )
    model.compile("sgd", "sparse_categorical_crossentropy")
    model.fit(
        tfspeed.load(pictures, batch_size=8, image_size=(4, 4), shuffle=True),
        epochs=2,
        shuffle=False,
        verbose=0,
    )
    assert int(model.optimizer.iterations) == 6


def test_images_of_several_sizes_need_a_size_to_be_batched(tmp_path):
    picture(tmp_path / "source" / "a.png", size=(3, 4))
    picture(tmp_path / "source" / "b.png", size=(5, 4))
    tfspeed.pack(tmp_path / "source", tmp_path / "pack")
    with pytest.raises(ValueError, match="image_size="):
        tfspeed.load(tmp_path / "pack", batch_size=2)
    [batch] = elements(tmp_path / "pack", batch_size=2, image_size=(2, 6))
    np.testing.assert_array_equal(batch, np.full((2, 2, 6, 3), (200, 30, 30), np.uint8), strict=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"split": "test"}, "no split 'test'. It has: train"),
        ({"fields": ("value", "other")}, "no field 'other'"),
        ({"shard": (2, 2)}, "index from 0"),
        ({"batch_size": 0}, "above 0"),
        ({"image_size": (4, 4)}, "hold none"),
        ({"augment": "flip"}, "needs decoder='dali'"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(numbers, arguments, message):
    with pytest.raises(ValueError, match=message):
        tfspeed.load(numbers, **arguments)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: json.dumps({**json.loads(text), "version": 2}), "version 2.*Upgrade"),
        (lambda text: text[:-40], "is damaged"),
        (lambda text: text.replace('"fields"', '"yields"'), "is damaged: .*missing required field `fields`"),
        (lambda text: text.replace('"is_mask"', '"mask"'), r"`is_mask` - at `\$.fields\[0\]`"),
        (lambda text: text.replace('"list"', '"zip"'), "is damaged: .*'zip'"),
        (lambda text: text.replace('"examples": 101', '"examples": null'), "Expected `int`, got `null`"),
        (lambda text: text.replace('"examples": 101', '"examples": 100'), "do not add up"),
        (lambda text: text.replace('"data-', '"../data-'), "outside the folder"),
        (lambda text: text.replace("00000-of", "00009-of"), "00009-of-.* is missing"),
    ],
)
def test_a_newer_or_damaged_pack_is_refused(numbers, tmp_path, change, message):
    manifest = shutil.copytree(numbers, tmp_path / "pack") / "manifest.json"
    manifest.write_text(change(manifest.read_text()))
    with pytest.raises(ValueError, match=message):
        tfspeed.load(manifest.parent)
