"""An ImageDataGenerator's flows give the same bits, and leave NumPy's stream where they would have."""

import os
import random
import weakref

import keras
import numpy as np
import pytest
from keras.src.legacy.preprocessing import image as legacy
from PIL import Image, UnidentifiedImageError

from tfspeed.autotune.loaders.py_dataset import with_workers
from tfspeed.compiler.analysis.access_pattern import AccessPattern
from tfspeed.report.outputs import Outputs
from tfspeed.runtime import memory
from tfspeed.runtime.pictures import affine, decoded
from tfspeed.session.image_generators import ImageGenerators
from tfspeed.session.session import Session
from tfspeed.settings import Settings

pytestmark = pytest.mark.filterwarnings("ignore:Please import:DeprecationWarning")  # Keras's use of SciPy
SEEDS = range(*map(int, os.environ.get("TFSPEED_TEST_SEEDS", "0:40").split(":")))
OPTIONS = {
    "rotation_range": [0, 25, 180],
    "width_shift_range": [0.0, 0.2, 3, [-40, 7]],
    "height_shift_range": [0.0, 0.3],
    "shear_range": [0.0, 15.0],
    "zoom_range": [0.0, 0.3, [2, 9]],
    "fill_mode": [*affine.MODES, *affine.MODES, "mirror"],
    "cval": [0.0, 77.7],
    "interpolation_order": [0, 1, 1, 1, 3],
    "channel_shift_range": [0.0, 20.0],
    "horizontal_flip": [False, True],
    "vertical_flip": [False, True],
    "rescale": [None, 1 / 255],
    "samplewise_center": [False, True],
    "dtype": ["float32", "float32", "float64"],
    "preprocessing_function": [
        None,
        None,
        lambda x: x + np.random.normal(),
        keras.applications.xception.preprocess_input,
    ],
}


@pytest.fixture
def folder(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(7):
        (kind := tmp_path / "pictures" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        picture = Image.fromarray(rng.integers(256, size=(14 + number, 20, 3), dtype="uint8"))
        picture.convert("RGB" if number else "L").save(kind / f"{number}.{('jpg', 'png')[number % 2]}")
    return tmp_path / "pictures"


def session(**settings):
    return Session([ImageGenerators(Settings.checked(**settings))], Outputs(quiet=True))


def bits(batches):
    parts = keras.tree.flatten(batches)
    return [(part.dtype, part.shape, part.tobytes()) for part in parts], np.random.random()


def both(read, **settings):
    """Assert that `read` gives the same with tfspeed and without, and return the decisions."""
    np.random.seed(1)
    expected = bits(read())
    np.random.seed(1)
    with session(**settings) as running:
        assert bits(read()) == expected
    return running.report.decisions


@pytest.mark.parametrize("seed", SEEDS)
def test_any_options_give_the_same_batches(seed, folder, monkeypatch):
    choose = random.Random(seed).choice
    options = {name: choose(values) for name, values in OPTIONS.items()}
    options["data_format"] = choose(["channels_last", "channels_last", "channels_first"])
    options["brightness_range"] = choose([None, (0.5, 1.5)]) if "last" in options["data_format"] else None
    flowing = {"batch_size": 3, "seed": choose([None, 5]), "shuffle": choose([True, False])}
    loading = {
        "color_mode": choose(["rgb", "grayscale", "rgba"]),
        "class_mode": choose(["categorical", "sparse", "input", None]),
        "interpolation": choose(["nearest", "bilinear"]),
        "keep_aspect_ratio": choose([False, True]),
    }
    from_files = choose([True, False])
    monkeypatch.setattr(affine, "PIXELS_AT_ONCE", choose([50, 300, 1 << 15]))
    arrays = np.random.default_rng(seed).normal(100, 90, (7, 3, 11, 13)).astype("float32")
    arrays[0, 0], arrays[1, 1, 5, 5] = -0.0, choose([0, np.inf]) if not options["brightness_range"] else 0

    def read():
        generator = legacy.ImageDataGenerator(**options)
        if from_files:
            flow = generator.flow_from_directory(folder, (12, 9), **flowing, **loading)
        else:
            x = arrays if generator.channel_axis == 1 else arrays.transpose(0, 2, 3, 1)
            flow = generator.flow((x, np.arange(7)), np.arange(7), sample_weight=np.arange(7.0), **flowing)
        with np.errstate(all="ignore"):
            return [*(next(flow) for _ in range(9)), flow[2]]

    [decision] = both(read)
    assert decision.outcome == "kept"


@pytest.mark.parametrize("order", affine.ORDERS)
@pytest.mark.parametrize("mode", affine.MODES)
def test_the_usual_transforms_do_not_call_scipy(mode, order, monkeypatch):
    generator = legacy.ImageDataGenerator(rotation_range=30, fill_mode=mode, interpolation_order=order)
    flow = generator.flow(np.ones((4, 5, 6, 3)))
    with session():
        next(flow)
        monkeypatch.setattr(legacy, "scipy", None)
        assert next(flow).shape == (4, 5, 6, 3)


def test_images_and_masks_stay_together_and_are_saved_under_the_same_names(folder, tmp_path):
    names = []

    def read():
        (saved := tmp_path / str(len(names))).mkdir()
        generator = legacy.ImageDataGenerator(rotation_range=40, validation_split=0.3)
        common = {"class_mode": None, "seed": 3, "batch_size": 2, "subset": "training"}
        images = generator.flow_from_directory(folder, (8, 8), save_to_dir=saved, **common)
        masks = generator.flow_from_directory(folder, (8, 8), color_mode="grayscale", **common)
        batches = [pair for pair, _ in zip(zip(images, masks, strict=False), range(5), strict=False)]
        names.append({file.name: file.read_bytes() for file in saved.iterdir()})
        return batches

    both(read)
    assert names[0] == names[1] != {}


@pytest.mark.parametrize("settle_seconds", [0, 1e9])
def test_pictures_are_kept_until_their_files_change(folder, monkeypatch, settle_seconds):
    monkeypatch.setattr(decoded, "SETTLE_SECONDS", settle_seconds)
    flow = legacy.ImageDataGenerator().flow_from_directory(folder, (8, 8), shuffle=False, class_mode=None)
    with session() as running:
        for _ in range(6):
            next(flow)[:] = -1  # A batch is the script's to write to.
        Image.new("RGB", (9, 9), (1, 2, 3)).save(flow.filepaths[-1])
        after = next(flow)
        os.remove(flow.filepaths[0])
        with pytest.raises(FileNotFoundError):
            next(flow)
    assert after.min() >= 0
    assert (after[-1] == [1, 2, 3]).all()
    assert "20 were not decoded again" in running.report.decisions[0].reason


@pytest.mark.parametrize(("settings", "kept"), [({"memory": 2500}, "6 were not"), ({"cache": False}, None)])
def test_pictures_are_kept_only_within_the_budget(folder, monkeypatch, settings, kept):
    monkeypatch.setattr(memory, "_claims", weakref.WeakKeyDictionary())

    def read():
        flow = legacy.ImageDataGenerator().flow_from_directory(folder, (8, 8), shuffle=False)
        return [next(flow) for _ in range(6)]

    [decision] = both(read, **settings)
    assert kept in decision.reason if kept else "decoded" not in decision.reason


def test_a_bad_file_fails_after_the_draws_for_those_before_it(folder):
    (folder / "b" / "3.png").write_bytes(b"not a picture")

    def read():
        flow = legacy.ImageDataGenerator(rotation_range=9).flow_from_directory(folder, (8, 8), shuffle=False)
        with pytest.raises(UnidentifiedImageError):
            next(flow)
        return []

    both(read)


class Brighter(legacy.ImageDataGenerator):
    def apply_transform(self, x, parameters):
        return super().apply_transform(x, parameters) + 1


@pytest.mark.parametrize("name", ["Brighter", "standardize", "load_img", "apply_affine_transform"])
def test_the_scripts_own_parts_run_as_written(folder, monkeypatch, name):
    generator = (Brighter if name == "Brighter" else legacy.ImageDataGenerator)(rotation_range=20)
    if name == "standardize":
        generator.standardize = lambda x: x + np.random.random()
    elif name == "load_img":
        monkeypatch.setattr(legacy.image_utils, name, lambda *_, **__: Image.new("RGB", (8, 8), "red"))
    elif name != "Brighter":
        monkeypatch.setattr(legacy, name, lambda x, *_, **__: -x)
    [decision] = both(lambda: next(generator.flow_from_directory(folder, (8, 8))))
    assert (decision.outcome, f"`{name}`" in decision.reason) == ("declined", True)


@pytest.mark.parametrize("allow", [(), "pure-python"])
def test_a_flow_is_not_refused_as_a_python_loader(allow):
    flow = legacy.ImageDataGenerator().flow(np.ones((4, 2, 2, 1)))
    assert with_workers(flow, Settings.checked(allow=allow), AccessPattern("fit"), None) == (flow, None)
