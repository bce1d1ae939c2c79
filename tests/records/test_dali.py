import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from support.packs import elements

import tfspeed
from tfspeed.records import dali


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    pytest.importorskip("nvidia.dali")
    folder = tmp_path_factory.mktemp("photos")
    rows, columns = np.mgrid[:32, :48]
    for number in range(21):
        (home := folder / "source" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        pixels = np.dstack([rows * 7, columns * 5, rows * 0 + number * 10]).astype(np.uint8)
        Image.fromarray(pixels).save(home / f"{number}.{'jpg' if number else 'png'}")
    tfspeed.pack(folder / "source", folder / "pack")
    return folder / "pack"


@pytest.mark.parametrize("size", [None, (16, 20)])
def test_dali_decodes_what_tensorflow_does(photos, size):
    ours, plain = (
        tfspeed.load(photos, batch_size=8, image_size=size, decoder=d) for d in ("dali", "tensorflow")
    )
    assert (len(ours), ours.element_spec) == (3, plain.element_spec)
    for (images, labels), (expected, expected_labels) in zip(list(ours), plain, strict=True):
        np.testing.assert_array_equal(labels, expected_labels)
        assert np.abs(images.numpy() - expected.numpy().astype(float)).mean() < 2


def test_dali_gives_each_image_its_own_flip_and_crop(photos):
    def images(**arguments):
        [batch] = elements(photos, batch_size=21, fields="image", decoder="dali", **arguments)
        return batch

    plain, flipped = images(), images(augment="flip")
    mirrored = (flipped == plain[:, :, ::-1]).all((1, 2, 3))
    assert (mirrored ^ (flipped == plain).all((1, 2, 3))).all()
    assert 0 < mirrored.sum() < 21
    crops = images(augment=("crop",), image_size=(8, 8))
    assert crops.shape == (21, 8, 8, 3)
    assert len({tuple(crop[0, 0, :2] // 8) for crop in crops}) > 5
    np.testing.assert_array_equal(crops, images(augment=("crop",), image_size=(8, 8)))


def test_dali_takes_the_gpu_that_tensorflow_was_given(monkeypatch):
    given = [tf.config.PhysicalDevice("/physical_device:GPU:2", "GPU")]
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: given)
    assert dali.first_gpu() == 2
