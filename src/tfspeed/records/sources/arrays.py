"""Read the arrays of an .npz file, a block of rows at a time."""

import contextlib
import itertools
import math
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from tfspeed.records.format.manifest import Field, PackError
from tfspeed.records.sources.options import Options
from tfspeed.records.sources.source import (
    MOST_CLASSES,
    SPLIT_NAMES,
    TRAINING_SPLITS,
    PackSource,
    Row,
    SourceSplit,
    fingerprint,
    match_name,
    structure_of,
    tensor_field,
)
from tfspeed.report.parts.pack import Note

_BLOCK_BYTES = 2**20
_LABELS = ("y", "label", "labels")
_SPLIT = "|".join(SPLIT_NAMES)
_IN_A_SPLIT = re.compile(
    rf"(?P<name>.+)_(?P<split>{_SPLIT})|(?P<split_first>{_SPLIT})_(?P<name_last>.+)", re.I
)


@dataclass(frozen=True)
class _Array:
    member: str
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype

    @property
    def name(self) -> str:
        return self.member.removesuffix(".npy")


def read_arrays(path: Path, options: Options) -> PackSource:
    options.allow_only("an .npz file", "label", "class_names")
    with _opened(path) as archive:
        found = [_header(archive, member) for member in archive.namelist()]
        why = "is a single value, with no rows"
        notes = [Note("left out", "no-rows", array.name, why) for array in found if not array.shape]
        found = [array for array in found if array.shape]
        class_names: tuple[str, ...] = ()
        if names_array := _find_class_names(archive, found, options):
            class_names = _texts(archive, names_array)
            found.remove(names_array)
    if not found:
        raise PackError(f"{path} holds no arrays with rows.")

    splits = _by_split(found)
    fields = _fields(next(iter(splits.values())))
    for split, members in splits.items():
        if len({array.shape[0] for array in members.values()}) > 1:
            lengths = ", ".join(f"{array.name} has {array.shape[0]:,}" for array in members.values())
            raise PackError(f"The arrays in {path} must have one row for each example, but {lengths}.")
        if set(_fields(members)) != set(fields):
            raise PackError(
                f"In {path}, the arrays of {split} differ from the others in name, type or shape."
            )

    names = [field.name for field in fields]
    labels = [name for name in names if name.lower() in _LABELS and len(names) == 2]
    label = match_name(options.label, names) if options.label else labels[0] if len(labels) == 1 else None
    sources = {
        split: SourceSplit(members[names[0]].shape[0], partial(_rows, path, members))
        for split, members in splits.items()
    }
    return PackSource(fields, structure_of(names, label), sources, fingerprint([path]), class_names, notes)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except PackError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise PackError(f"{path} is damaged, or not an .npz file: {error}.") from None


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    major, _ = np.lib.format.read_magic(file)
    return (np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0)(file)


def _header(archive: zipfile.ZipFile, member: str) -> _Array:
    with archive.open(member) as file:
        array = _Array(member, *_read_header(file))
    if array.dtype.hasobject:
        raise PackError(
            f"{array.name} holds Python objects, and reading those can run code. "
            "Load the file yourself, and pack a tf.data.Dataset of it."
        )
    return array


def _find_class_names(archive: zipfile.ZipFile, found: list[_Array], options: Options) -> _Array | None:
    """Return the array of class names. One with a row for each example may be a column, whatever its name."""
    texts = {array.name: array for array in found if array.dtype.kind in "SU" and len(array.shape) == 1}
    if options.class_names == "none":
        return None
    if options.class_names:
        return texts[match_name(options.class_names, list(texts), "--class-names")]
    named = [texts[name] for name in ("class_names", "classes") if name in texts]
    others = [array for array in found if array not in named]
    if not named or not others:
        return None
    in_splits = others[0].name not in _by_split(others).get("train", {})
    for array in named:
        if in_splits or array.shape[0] != others[0].shape[0]:
            return array
    for array in named:
        has_numbers = any(other.dtype.kind in "iu" or other.name.lower() in _LABELS for other in others)
        if has_numbers and array.name != options.label and _could_be_class_names(_rows_of(archive, array, 0)):
            raise PackError(
                f"{array.name} has as many rows as there are examples, so it could be a column or the names "
                f"of the classes. Pass --class-names none or --class-names {array.name}."
            )
    return None


def _could_be_class_names(values: Iterator[np.ndarray]) -> bool:
    first = list(itertools.islice(values, MOST_CLASSES + 1))
    return len(set(first)) == len(first) <= MOST_CLASSES


def _texts(archive: zipfile.ZipFile, array: _Array) -> tuple[str, ...]:
    names = _rows_of(archive, array, 0)
    return tuple(n.decode(errors="backslashreplace") if isinstance(n, bytes) else str(n) for n in names)


def _by_split(found: list[_Array]) -> dict[str, dict[str, _Array]]:
    """Group arrays by split and name: x_train and x_test are splits, but min_val and max_val are columns."""
    unsplit = {"train": {array.name: array for array in found}}
    splits: dict[str, dict[str, _Array]] = {}
    for array in found:
        if not (match := _IN_A_SPLIT.fullmatch(array.name)):
            return unsplit
        split = (match["split"] or match["split_first"]).lower()
        splits.setdefault(split, {})[match["name"] or match["name_last"]] = array
    names = [name for members in splits.values() for name in members]
    are_splits = (
        len(set(names)) < len(names)
        or not splits.keys().isdisjoint(TRAINING_SPLITS)
        or any(name.lower() in ("x", "images", *_LABELS) for name in names)
    )
    return splits if are_splits and len(names) == len(found) else unsplit


def _fields(members: Mapping[str, _Array]) -> tuple[Field, ...]:
    return tuple(
        tensor_field(name, "string" if array.dtype.kind in "SU" else array.dtype.name, array.shape[1:])
        for name, array in members.items()
    )


def _rows(path: Path, members: Mapping[str, _Array], start: int) -> Iterator[Row]:
    with _opened(path) as archive:
        columns = [_rows_of(archive, array, start) for array in members.values()]
        for number, values in enumerate(zip(*columns, strict=True), start):
            yield Row(f"row {number}", dict(zip(members, values, strict=True)))


def _rows_of(archive: zipfile.ZipFile, array: _Array, start: int) -> Iterator[np.ndarray]:
    with archive.open(array.member) as file:
        if array.fortran_order:  # no row is complete before the end of the file
            yield from np.lib.format.read_array(file)[start:]
            return
        _read_header(file)
        row_bytes = math.prod(array.shape[1:]) * array.dtype.itemsize
        block = max(_BLOCK_BYTES // max(row_bytes, 1), 1)
        # Rows before the start are read too, so that the archive's checksum is still compared.
        for first in range(0, array.shape[0], block):
            count = min(block, array.shape[0] - first)
            rows = np.frombuffer(file.read(count * row_bytes), array.dtype).reshape(count, *array.shape[1:])
            yield from rows[max(start - first, 0) :]
