"""The files that the benchmarks read: the examples' data, and temporary files built for them."""

import atexit
import os
import shutil
import tempfile
import wave
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import Image, ImageFilter

DATA = Path(__file__).resolve().parent.parent / "examples" / "data"


def new_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="tfspeed-benchmark-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def built(name: str, fill: Callable[[Path], None]) -> Path:
    """Return a folder that `fill` has filled, once for this process and all that it starts.

    Set TFSPEED_BENCHMARK_FILES to a folder to keep the files between runs.
    """
    if "TFSPEED_BENCHMARK_FILES" not in os.environ:
        os.environ["TFSPEED_BENCHMARK_FILES"] = str(new_folder())
    folder = Path(os.environ["TFSPEED_BENCHMARK_FILES"], name)
    if not folder.exists():
        partial = folder.with_name(f"{name}.{os.getpid()}")
        partial.mkdir(parents=True)
        fill(partial)
        partial.rename(folder)
    return folder


def fashion_mnist(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Images (count, 28, 28, 1) and labels. The checkout has 12,800; repeats cost a pipeline the same."""
    with np.load(DATA / "fashion_mnist.npz") as data:
        images, labels = data["images"], data["labels"]
    rows = np.arange(count) % len(labels)
    return images[rows], labels[rows].astype("int64")


@cache
def _photos() -> list[tuple[str, Image.Image]]:
    return [(path.stem, Image.open(path).convert("RGB")) for path in sorted((DATA / "photos").iterdir())]


def views(count: int, size: tuple[int, int], seed: int = 0) -> Iterator[tuple[str, Image.Image]]:
    """Different crops of the photographs, each named after its photograph."""
    rng, photos = np.random.default_rng(seed), _photos()
    for i in range(count):
        name, photo = photos[(seed + i) % len(photos)]
        w, h = photo.size
        left, top = rng.integers(w // 4), rng.integers(h // 4)
        yield name, photo.resize(size, box=(left, top, left + w * 0.75, top + h * 0.75))


def blurred_pairs() -> Path:
    """64 pairs of 1280 x 720 PNGs."""

    def fill(folder: Path) -> None:
        for i, (_, picture) in enumerate(views(64, (1280, 720))):
            picture.info.clear()  # libpng would warn of a colour profile on every read
            picture.save(folder / f"{i:03}-sharp.png", compress_level=1)
            picture.filter(ImageFilter.GaussianBlur(2)).save(folder / f"{i:03}-blurred.png", compress_level=1)

    return built("blurred-pairs", fill)


def jpeg_folders() -> Path:
    """1,536 pictures of 500 x 375 in six class folders."""

    def fill(folder: Path) -> None:
        for i, (name, picture) in enumerate(views(1536, (500, 375))):
            (folder / name).mkdir(exist_ok=True)
            picture.save(folder / name / f"{i:04}.jpg", quality=90)

    return built("jpeg-folders", fill)


def repeated(folder: Path, times: int) -> Path:
    """Class folders that hold each of `folder`'s files under several names."""
    larger = new_folder()
    for path in folder.glob("*/*"):
        (larger / path.parent.name).mkdir(exist_ok=True)
        for copy in range(times):
            (larger / path.parent.name / f"{copy}-{path.name}").hardlink_to(path)
    return larger


@cache
def synthetic_speech() -> Path:
    """192 WAV files of 0.6 to 1.5 s at 8 kHz, the size of short spoken prompts.

    They hold hummed tones with noise, not speech: a spectrogram costs the same whatever it shows.
    """
    folder, rng = new_folder(), np.random.default_rng(0)
    for i in range(192):
        time = np.arange(int(rng.triangular(4650, 5700, 11_900))) / 8000
        pitch = rng.uniform(140, 260)
        hum = sum(np.sin(2 * np.pi * pitch * overtone * time) / overtone for overtone in range(1, 9))
        sound = hum * np.hanning(len(time)) + rng.normal(0, 0.02, len(time))
        with wave.open(str(folder / f"{i:03}.wav"), "wb") as file:
            file.setnchannels(1)
            file.setsampwidth(2)
            file.setframerate(8000)
            file.writeframes((sound * 8000).astype("<i2").tobytes())
    return folder


@cache
def chess_records() -> list[str]:
    """30,720 positions in four shards."""
    with np.load(DATA / "chess_positions.npz") as positions:
        packed, scores = positions["packed"][:30_720], positions["score"]
    folder = new_folder()
    paths = [str(folder / f"{shard}.tfrecord") for shard in range(4)]
    for shard, path in enumerate(paths):
        with tf.io.TFRecordWriter(path) as writer:
            for i in range(shard, len(packed), len(paths)):
                example = tf.train.Example()
                example.features.feature["d"].bytes_list.value.append(packed[i].tobytes())
                example.features.feature["s"].int64_list.value.append(int(scores[i]))
                writer.write(example.SerializeToString())
    return paths
