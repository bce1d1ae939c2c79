"""Read each kind of data that `compress` takes as a stream of batches."""

import math
import os
import zipfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import keras
import numpy as np
import tensorflow as tf

from tfspeed.adapters.inputs import kind_of
from tfspeed.failures import first_line
from tfspeed.inference.settings import CannotCompress
from tfspeed.internals.data import datasets
from tfspeed.records.format import manifest
from tfspeed.records.load import load
from tfspeed.records.sources.source import HELD_OUT_SPLITS, NO_LABEL, SPLIT_NAMES, TRAINING_SPLITS

Role = Literal["held-out", "training"]

_SPLITS = {"held-out": HELD_OUT_SPLITS, "training": TRAINING_SPLITS}
_COLOURS = {1: "grayscale", 3: "rgb", 4: "rgba"}
_BATCH = 64
_MAY_BE_ENDLESS = 10


@dataclass(frozen=True)
class BatchStream:
    batches: Iterable[Any]  # each is x, or (x, y)
    is_images: bool = False  # so that its floats are pixels from 0 to 255
    class_names: tuple[str, ...] = ()
    # How far to read for a fair sample, in multiples of what fits in memory. 1 for data in a random order.
    most_read: float = 1


def stream(data: Any, specs: list[Any] | None, role: Role) -> BatchStream:
    """Return the data as batches, or raise CannotCompress. `specs` are the model's inputs, if known."""
    if isinstance(data, str | os.PathLike):
        return _from_path(Path(data), specs, role)
    if (kind := kind_of(data)) == "dataset":
        names = tuple(getattr(data, "class_names", None) or ())
        most_read = math.inf if data.cardinality() >= 0 else _MAY_BE_ENDLESS
        return BatchStream(_batched(data, specs), class_names=names, most_read=most_read)
    if kind == "py-dataset":
        return BatchStream((data[number] for number in range(len(data))), most_read=math.inf)
    if isinstance(data, tuple | list | Mapping) or hasattr(data, "__array__"):
        return BatchStream([data])
    raise CannotCompress(
        f"the {role} data must be arrays, a Dataset, a PyDataset or a path, not {type(data).__name__}"
    )


def _batched(dataset: Any, specs: list[Any] | None) -> Any:
    if datasets.is_endless(dataset):
        raise CannotCompress("the dataset repeats for ever: give it without repeat()")
    element = dataset.element_spec
    inputs = element[0] if isinstance(element, tuple) else element
    ranks = [spec.shape.rank for spec in tf.nest.flatten(inputs)]
    is_single = specs is not None and None not in ranks and sum(ranks) < sum(s.shape.rank for s in specs)
    # A batch that lacks a last axis of 1 has the same rank as a single example, but an open first axis.
    return dataset.batch(_BATCH) if is_single and not _lacks_last_axis(element, specs) else dataset


def _lacks_last_axis(element: Any, specs: Any) -> bool:
    shape, wanted = tf.nest.flatten(element)[0].shape, specs[0].shape
    return shape.rank > 0 and shape[0] is None and wanted[-1] == 1 and shape[1:] == wanted[1:-1]


def _from_path(path: Path, specs: list[Any] | None, role: Role) -> BatchStream:
    if not path.exists():
        raise CannotCompress(f"{path} does not exist")
    if not path.is_dir():
        return BatchStream([_arrays(path, role)])
    try:
        return _pack(path, specs, role) if manifest.is_pack(path) else _images(path, specs, role)
    except manifest.PackError as error:
        raise CannotCompress(str(error)) from error


def _arrays(path: Path, role: Role) -> tuple[Any, Any]:
    if not zipfile.is_zipfile(path):
        raise CannotCompress(f"{path} is not an .npz file: write one with numpy.savez(path, x=x, y=y)")
    try:
        with np.load(path) as stored:
            split = next((f"_{s}" for s in _SPLITS[role] if f"x_{s}" in map(str.lower, stored)), "")
            sides: dict[str, dict[str, Any]] = {"x": {}, "y": {}}
            for key in stored:
                side, rest = key[:1].lower(), key[1:]
                if side in sides and (rest.lower() == split if split else rest[:1] in "_0123456789"):
                    sides[side]["" if split else rest.removeprefix("_")] = stored[key]
            names = list(stored)
    except (ValueError, OSError, EOFError, zipfile.BadZipFile) as error:
        raise CannotCompress(f"{path} cannot be read: {first_line(error)}") from error
    # Labels under another name must not pass for no labels.
    if not sides["x"] or (not sides["y"] and not split and len(names) > len(sides["x"])):
        raise CannotCompress(
            f"{path} holds {', '.join(names) or 'nothing'}. Name the inputs x and the labels y; where "
            "there are several, x0, x1, ... in the model's order, or x_NAME by the model's names"
        )
    return _nested(sides["x"]), _nested(sides["y"]) if sides["y"] else None


def _nested(arrays: dict[str, Any]) -> Any:
    if "" in arrays:
        return arrays[""]
    return [arrays[key] for key in sorted(arrays, key=int)] if all(map(str.isdecimal, arrays)) else arrays


def _split_among(names: Iterable[str], role: Role, path: Path, has_labels: Callable[[str], bool]) -> str:
    """Return the first split that fits the role, and prefer one with labels."""
    found = {name.lower(): name for name in names}
    if not (fitting := [found[name] for name in _SPLITS[role] if name in found]):
        raise CannotCompress(
            f"{path} has no split named {' or '.join(_SPLITS[role])}: it has {sorted(found)}"
        )
    return next(filter(has_labels, fitting), fitting[0])


def _pack(path: Path, specs: list[Any] | None, role: Role) -> BatchStream:
    pack = manifest.read_manifest(path)

    def has_labels(split: str | None) -> bool:
        if not pack.class_names:
            return True
        first = next(iter(load(path, split=split, shuffle=False)))
        return not (isinstance(first, tuple) and np.array_equal(first[-1], NO_LABEL))

    split = None if len(pack.splits) == 1 else _split_among(pack.splits, role, path, has_labels)
    stored = next((field.shape for field in pack.fields if field.encoding == "image"), None)
    size = _image_shape(specs)[:2]
    # Where the inputs fit as they are, targets of another size keep theirs.
    resizes = stored is not None and all(size) and tuple(stored[:2]) != size
    dataset = load(path, split=split, batch_size=_BATCH, shuffle=True, image_size=size if resizes else None)
    most_read = 1 if pack.shuffled else math.inf
    if not has_labels(split):
        return BatchStream(dataset.map(lambda x, _: x), stored is not None, most_read=most_read)
    return BatchStream(dataset, stored is not None, pack.class_names, most_read)


def _image_shape(specs: list[Any] | None) -> tuple[Any, ...]:
    if specs is None or len(specs) != 1 or specs[0].shape.rank not in (3, 4):
        return None, None, None
    return (*specs[0].shape[1:], 1)[:3]


def _images(path: Path, specs: list[Any] | None, role: Role) -> BatchStream:
    height, width, channels = _image_shape(specs)
    if not (height and width and channels in _COLOURS):
        raise CannotCompress(
            f"a folder of images needs a model with one input of a fixed height and width. Pack {path} with "
            "`tfspeed pack --resize`, or give arrays"
        )

    def subfolders(folder: Path) -> list[str]:
        return [item.name for item in folder.iterdir() if item.is_dir() and not item.name.startswith(".")]

    names = subfolders(path)
    if names and all(name.lower() in SPLIT_NAMES for name in names):
        path /= _split_among(names, role, path, lambda name: bool(subfolders(path / name)))
    try:
        dataset = keras.utils.image_dataset_from_directory(
            str(path),
            labels="inferred" if subfolders(path) else None,
            color_mode=_COLOURS[channels],
            batch_size=_BATCH,
            image_size=(height, width),
            seed=1,
            verbose=False,
        )
    except ValueError as error:
        raise CannotCompress(first_line(error)) from error
    return BatchStream(dataset, True, tuple(dataset.class_names or ()))
