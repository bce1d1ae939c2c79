import os

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps
from support.packs import by_file, elements, notes, numbered_pictures, picture

import tfspeed

pytestmark = pytest.mark.filterwarnings("ignore:tfspeed")
NOISE = np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8)
LATIN = os.fsdecode(b"caf\xe9")


@pytest.fixture(scope="module")
def messy(tmp_path_factory):
    root = tmp_path_factory.mktemp("messy")
    cats = root / "cats"
    picture(cats / "UPPER.JPG")
    picture(cats / "png-inside.jpg", format="PNG")
    picture(cats / "no-extension", format="JPEG")
    picture(cats / "deeper" / "bitmap.bmp")
    picture(cats / "web.webp", lossless=True)
    picture(cats / "grey.jpg", 90, mode="L")
    picture(cats / "cmyk.jpg", (55, 225, 225, 0), mode="CMYK")
    picture(cats / "clear.png", (0, 0, 0, 0), mode="RGBA")
    picture(cats / "opaque.png", (200, 30, 30, 255), mode="RGBA")
    picture(cats / "deep.png", 90 * 257, mode="I;16")
    picture(cats / "frames.gif", save_all=True, append_images=[Image.new("RGB", (12, 8), "blue")])
    picture(cats / "float.tif", 0.5, mode="F")
    picture(root / "собаки" / "犬 [1].png")
    picture(root / "собаки" / f"{LATIN}.png")
    picture(root / "stray.png")
    for name in ("cut.jpg", "cut.png"):
        Image.fromarray(NOISE).save(cats / name)
        (cats / name).write_bytes((cats / name).read_bytes()[:-500])
    # It ends as a JPEG should, so only decoding shows that its Huffman table is broken.
    whole = (cats / "UPPER.JPG").read_bytes()
    at = whole.index(b"\xff\xc4") + 5
    (cats / "garbled.jpg").write_bytes(whole[:at] + b"\xf0" * 16 + whole[at + 16 :])
    for name in (".DS_Store", "cats/empty.jpg", "cats/notes.txt"):
        (root / name).touch()
    (cats / "broken.jpg").symlink_to("nowhere")
    (cats / "loop").symlink_to(root)
    (root / "birds").mkdir()
    return root


@pytest.mark.parametrize("resize", [None, (4, 6)])
def test_every_file_is_packed_right_or_named(messy, tmp_path, monkeypatch, resize):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    with pytest.warns(UserWarning, match="9 left out"):
        tfspeed.pack(messy, tmp_path / "pack", resize=resize)
    red = "UPPER.JPG png-inside.jpg no-extension deeper/bitmap.bmp web.webp cmyk.jpg opaque.png frames.gif"
    colours = {f"cats/{name}": (200, 30, 30) for name in red.split()}
    colours |= {"собаки/犬 [1].png": (200, 30, 30), "собаки/caf\\xe9.png": (200, 30, 30)}
    colours |= {"cats/grey.jpg": 90, "cats/deep.png": 90, "cats/clear.png": 255}
    images = by_file(tmp_path / "pack")
    assert images.keys() == colours.keys()
    for name, colour in colours.items():
        np.testing.assert_allclose(
            images[name], np.full((*(resize or (8, 12)), 3), colour), atol=3, err_msg=name
        )
    assert by_file(tmp_path / "pack", "label") == {name: 1 if "cats" in name else 2 for name in colours}
    assert tfspeed.load(tmp_path / "pack").class_names == ["birds", "cats", "собаки"]
    assert notes(tmp_path / "pack") == {
        ("left out", "hidden", ".DS_Store"),
        ("left out", "no-class", "stray.png"),
        ("left out", "damaged", "cats/cut.jpg"),
        ("left out", "damaged", "cats/cut.png"),
        ("left out", "damaged", "cats/garbled.jpg"),
        ("left out", "not-an-image", "cats/empty.jpg"),
        ("left out", "not-an-image", "cats/notes.txt"),
        ("left out", "unknown-range", "cats/float.tif"),
        ("left out", "unreadable", "cats/broken.jpg"),
        ("left out", "link-loop", "cats/loop/"),
        ("converted", "cmyk", "cats/cmyk.jpg"),
        ("converted", "alpha", "cats/clear.png"),
        ("converted", "16-bit", "cats/deep.png"),
        ("converted", "first-frame", "cats/frames.gif"),
        ("noted", "empty-class", "birds"),
    }


@pytest.mark.parametrize("resize", [None, 24, (20, 30)])
def test_exif_orientation_is_applied_before_the_size(tmp_path, resize):
    rows, columns = np.mgrid[:48, :64]
    ramp = Image.fromarray(np.dstack([rows * 5, columns * 4, rows * 0]).astype(np.uint8))
    (source := tmp_path / "source").mkdir()
    expected = {}
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        for extension in ("png", "jpg", "tif"):
            ramp.save(source / f"{orientation}.{extension}", exif=exif)
            expected[f"{orientation}.{extension}"] = ImageOps.exif_transpose(
                Image.open(source / f"{orientation}.png")
            )
    tfspeed.pack(source, tmp_path / "pack", resize=resize)
    images = by_file(tmp_path / "pack")
    for name, upright in expected.items():
        size = {None: upright.size, 24: (upright.width // 2, upright.height // 2), (20, 30): (30, 20)}[resize]
        assert images[name].shape == (size[1], size[0], 3), name
        assert np.abs(images[name] - np.asarray(upright.resize(size), float)).mean() < 4, name


def test_a_file_that_needs_no_change_keeps_its_bytes(tmp_path):
    (tmp_path / "source").mkdir()
    Image.fromarray(NOISE).save(photo := tmp_path / "source" / "a.jpg")
    tfspeed.pack(photo.parent, tmp_path / "pack", resize=100)
    assert photo.read_bytes() in next((tmp_path / "pack").glob("*.tfrecord-*")).read_bytes()
    np.testing.assert_array_equal(elements(tmp_path / "pack")[0], Image.open(photo))


@pytest.mark.parametrize("size", [(40, 50), (20, 30), (10, 13), (5, 7), (1, 2), (60, 70)])
def test_a_resized_jpeg_shows_the_same_picture_at_every_scale(tmp_path, size):
    rows, columns = np.mgrid[:48, :64]
    ramp = Image.fromarray(np.dstack([rows * 2 + columns * 2] * 3).astype(np.uint8))
    (tmp_path / "source").mkdir()
    ramp.save(tmp_path / "source" / "a.jpg", quality=100)
    tfspeed.pack(tmp_path / "source", tmp_path / "pack", resize=size, quality=100)
    rows, columns = np.mgrid[: size[0], : size[1]] + 0.5
    centres = (rows * 48 / size[0] - 0.5) * 2 + (columns * 64 / size[1] - 0.5) * 2
    error = elements(tmp_path / "pack")[0] - centres[..., None]
    assert np.abs(error).mean() < 1.5


def test_resizing_reports_what_it_saves(tmp_path):
    (tmp_path / "source").mkdir()
    Image.fromarray(NOISE).resize((640, 480)).save(photo := tmp_path / "source" / "a.jpg")
    report = tfspeed.pack(photo.parent, tmp_path / "pack", resize=24, channels=1)
    savings = report.to_dict()["pack"]["savings"]
    assert savings["bytes_before"] == photo.stat().st_size > 10 * savings["bytes_after"]
    assert savings["decode_seconds_before"] > 0
    assert "CPU time" in repr(report)
    assert elements(tmp_path / "pack")[0].shape == (24, 32, 1)


def test_splits_share_their_class_numbers(tmp_path):
    for file in ("Train/a/1.png", "Train/b/2.png", "val/b/3.png", "test/4.png"):
        picture(tmp_path / "source" / file)
    tfspeed.pack(tmp_path / "source", tmp_path / "pack")
    assert by_file(tmp_path / "pack", "label") == {"Train/a/1.png": 0, "Train/b/2.png": 1}
    assert by_file(tmp_path / "pack", "label", split="val") == {"val/b/3.png": 1}
    assert by_file(tmp_path / "pack", "label", split="test") == {"test/4.png": -1}


def test_pairs_match_by_name_and_the_rest_are_named(tmp_path):
    for name, shade in (
        ("a.jpg", 10),
        ("caf\u00e9.png", 20),
        ("alone.png", 0),
        ("two.png", 0),
        ("two.jpg", 0),
    ):
        picture(tmp_path / "in" / name, (shade,) * 3)
    for name, shade in (("a.PNG", 11), ("cafe\u0301.png", 21), ("two.png", 0)):
        picture(tmp_path / "out" / name, (shade,) * 3)
    tfspeed.pack(tmp_path / "in", tmp_path / "pack", targets=tmp_path / "out")
    assert sorted((x.max(), y.max()) for x, y in elements(tmp_path / "pack")) == [(10, 11), (20, 21)]
    left_out = ("in/alone.png", "in/two.png", "in/two.jpg", "out/two.png")
    assert notes(tmp_path / "pack") == {("left out", "unpaired", name) for name in left_out}


@pytest.mark.parametrize("resize", [None, (5, 7)])
def test_masks_keep_their_class_numbers(tmp_path, resize):
    numbers = np.where(NOISE[:8, :12, 0] > 127, 9, 0).astype(np.uint8)
    palette = Image.fromarray(numbers)
    palette.putpalette(NOISE.ravel()[:30].tolist())
    masks = {"palette": palette, "grey": Image.fromarray(numbers), "bits": Image.fromarray(numbers > 0)}
    (tmp_path / "masks").mkdir()
    for name, mask in masks.items():
        picture(tmp_path / "photos" / f"{name}.jpg")
        mask.save(tmp_path / "masks" / f"{name}.png")
    tfspeed.pack(tmp_path / "photos", tmp_path / "pack", masks=tmp_path / "masks", resize=resize)
    for size in (None, (3, 9)):
        found = {
            name: set(mask.ravel())
            for name, mask in by_file(tmp_path / "pack", "mask", image_size=size).items()
        }
        assert found == {"palette.jpg": {0, 9}, "grey.jpg": {0, 9}, "bits.jpg": {0, 1}}


def test_a_manifest_packs_the_images_that_it_names(tmp_path):
    numbered_pictures(tmp_path / "photos", 3)
    rows = "File;Label\na\\0.png;dog\nb/1.png;cat\ngone.png;cat\nc/2.png;\n"
    (manifest := tmp_path / "list.csv").write_text(rows)
    with pytest.raises(ValueError, match="Name their folder with --images"):
        tfspeed.pack(manifest, tmp_path / "pack", resize=4)
    tfspeed.pack(manifest, tmp_path / "pack", images=tmp_path / "photos")
    assert sorted((image.max(), label) for image, label in elements(tmp_path / "pack")) == [(0, 1), (1, 0)]
    assert tfspeed.load(tmp_path / "pack").class_names == ["cat", "dog"]
    assert notes(tmp_path / "pack") == {
        ("left out", "unreadable", "gone.png, line 4"),
        ("left out", "no-label", "line 5"),
    }


def test_a_folder_with_nothing_usable_says_why(tmp_path):
    (tmp_path / "source").mkdir()
    (tmp_path / "source" / "a.jpg").touch()
    with pytest.raises(ValueError, match=r"nothing to pack: a\.jpg is empty"):
        tfspeed.pack(tmp_path / "source", tmp_path / "pack")
    assert not list((tmp_path / "pack").iterdir())


def test_a_folder_outside_the_training_split_does_not_renumber_its_classes(tmp_path):
    for name in ("train/cat", "train/dog", "test/all"):
        picture(tmp_path / "in" / name / "1.png")
    tfspeed.pack(tmp_path / "in", tmp_path / "out")
    assert by_file(tmp_path / "out", "label", split="train") == {"train/cat/1.png": 0, "train/dog/1.png": 1}
    assert ("noted", "untrained-class", "all") in notes(tmp_path / "out")
