"""How fast `tfspeed.pack` runs, how much memory it takes, and how much sooner an epoch ends afterwards."""

import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import tfspeed
from benchmarks.results import Result

# The photos' width and height, how many there are, how many names each has, and the side to pack them at.
CASES = (((500, 375), 192, 20, 96), ((500, 375), 192, 20, 224), ((1600, 1200), 12, 48, 224))
RATE_TARGET, EPOCH_TARGET, FLAT = 0.8, 3.0, 1.1
TURNS, BATCH = 3, 32


def rate() -> list[Result]:
    """Against decoding and resizing alone: Pillow in one process a core, and a parallel tf.data map."""
    from tfspeed.machine.cpu import allowed_cores

    results = []
    with (
        multiprocessing.get_context("spawn").Pool(len(allowed_cores())) as pool,
        tempfile.TemporaryDirectory() as packed,
    ):
        for size, count, copies, side in CASES:
            folder = _photos(size, count, copies)
            paths = sorted(folder.glob("*/*.jpg"))
            seconds = _in_turns(
                {
                    "pillow": partial(pool.map, partial(_decode_and_resize, side), paths, 16),
                    "tf.data": partial(_epoch, _from_files(folder, side)),
                    "pack": partial(
                        tfspeed.pack, folder, packed, resize=(side, side), overwrite=True, quiet=True
                    ),
                }
            )
            shares = {name: _ratio(seconds[name], seconds["pack"]) for name in ("pillow", "tf.data")}
            cells = {
                "Packing": _named(size, side),
                **{
                    f"{name}, a second": f"{len(paths) / statistics.median(s):,.0f}"
                    for name, s in seconds.items()
                },
                **{f"pack / {name}": f"{share:.2f}" for name, share in shares.items()},
                "Target": f"{RATE_TARGET} of each",
            }
            misses = tuple(
                f"packing {_named(size, side)} runs at {share:.2f} of {name}'s bare rate, under {RATE_TARGET}"
                for name, share in shares.items()
                if share < RATE_TARGET
            )
            results.append(Result(cells, misses))
    return results


def memory() -> list[Result]:
    peaks = {}
    for times in (1, 10):
        folder = _photos((500, 375), 192, 5 * times)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            peaks[times] = pool.submit(_peak_bytes, folder).result()
    growth = peaks[10] / peaks[1]
    cells = {f"Peak memory, {times}x the files": f"{peak / 2**20:.0f} MiB" for times, peak in peaks.items()}
    miss = f"ten times the files take {growth:.2f}x the memory to pack"
    return [Result({**cells, "Target": f"within {FLAT}x"}, () if growth <= FLAT else (miss,))]


def epoch() -> list[Result]:
    """Every version shuffles and batches. A pack gives uint8, so it is also timed with a cast after it."""
    import keras
    import tensorflow as tf

    results = []
    for size, count, copies, side in CASES:
        folder = _photos(size, count, copies)
        with tempfile.TemporaryDirectory() as packed:
            tfspeed.pack(folder, packed, resize=(side, side), quiet=True)
            loaded = tfspeed.load(packed, batch_size=BATCH, shuffle=True)
            versions = {
                "Keras's loader": keras.utils.image_dataset_from_directory(
                    folder, image_size=(side, side), batch_size=BATCH, verbose=False
                ),
                "tf.data by hand": _from_files(folder, side),
                "pack": loaded,
                "pack, cast to float32": loaded.map(
                    lambda images, labels: (tf.cast(images, tf.float32), labels)
                ),
            }
            seconds = _in_turns({name: partial(_epoch, dataset) for name, dataset in versions.items()})
        gain, cast = (
            min(_ratio(seconds[name], seconds[ours]) for name in ("Keras's loader", "tf.data by hand"))
            for ours in ("pack", "pack, cast to float32")
        )
        cells = {
            "An epoch of": _named(size, side),
            **{name: f"{statistics.median(samples):.2f} s" for name, samples in seconds.items()},
            "Gain on the faster": f"{gain:.1f}x",
            "With the cast": f"{cast:.1f}x",
            "Target": f"{EPOCH_TARGET:.0f}x",
        }
        miss = (
            f"an epoch from a pack of {_named(size, side)} is {gain:.1f}x as fast, under {EPOCH_TARGET:.0f}x"
        )
        results.append(Result(cells, () if gain >= EPOCH_TARGET else (miss,)))
    return results


def _photos(size: tuple[int, int], count: int, copies: int) -> Path:
    from benchmarks import files

    return files.repeated(_different_photos(size, count), copies)


@cache
def _different_photos(size: tuple[int, int], count: int) -> Path:
    from benchmarks import files

    folder = files.new_folder()
    for number, (name, picture) in enumerate(files.views(count, size)):
        (folder / name).mkdir(exist_ok=True)
        picture.save(folder / name / f"{number:04}.jpg", quality=90)
    return folder


def _named(size: tuple[int, int], side: int) -> str:
    return f"{size[0]} x {size[1]} to {side} x {side}"


def _decode_and_resize(side: int, path: Path) -> None:
    from PIL import Image

    with Image.open(path) as image:
        image.resize((side, side), Image.Resampling.BILINEAR)


def _from_files(folder: Path, side: int):
    import tensorflow as tf

    def read(path, label):
        return tf.image.resize(tf.io.decode_jpeg(tf.io.read_file(path), 3), [side, side]), label

    paths = sorted(folder.glob("*/*.jpg"))
    classes = sorted({path.parent.name for path in paths})
    listed = tf.data.Dataset.from_tensor_slices(
        ([str(path) for path in paths], [classes.index(path.parent.name) for path in paths])
    )
    return listed.shuffle(len(paths)).map(read, tf.data.AUTOTUNE).batch(BATCH).prefetch(tf.data.AUTOTUNE)


def _epoch(dataset) -> None:
    """Without the wait for tf.data's autotuner at its end, which would favour the shorter epoch."""
    from tfspeed.internals.data import datasets

    for _ in datasets.iterator(dataset):
        pass


def _peak_bytes(folder: Path) -> int:
    with tempfile.TemporaryDirectory() as packed:
        tfspeed.pack(folder, packed, resize=(224, 224), quiet=True)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _in_turns(versions: Mapping[str, Callable[[], object]]) -> dict[str, list[float]]:
    seconds: dict[str, list[float]] = {name: [] for name in versions}
    for _ in range(TURNS):
        for name, run in versions.items():
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    return seconds


def _ratio(theirs: list[float], ours: list[float]) -> float:
    return statistics.median(one / other for one, other in zip(theirs, ours, strict=True))


PARTS = {"pack-rate": rate, "pack-memory": memory, "pack-epoch": epoch}
