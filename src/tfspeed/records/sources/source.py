"""The form in which every reader gives its data: fields, and rows of their values."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tfspeed.records.format.manifest import Field, PackError, Shape, Structure
from tfspeed.report.parts.pack import Note

TRAINING_SPLITS = ("train", "training")
HELD_OUT_SPLITS = ("test", "testing", "validation", "valid", "val", "dev", "eval")
SPLIT_NAMES = (*TRAINING_SPLITS, *HELD_OUT_SPLITS)
NO_LABEL = -1
MOST_CLASSES = 100_000
_MASK = re.compile(r"(?<![a-z])(mask|segmentation|segment|label|annotation|trimap)s?(?![a-z])")
# An Example's own lists hold these exactly. Arrays are smaller and quicker to parse as raw bytes.
_LISTED_SCALARS = ("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "float32")
_ALWAYS_LISTED = ("string", "uint32", "uint64")
_RAW = (*_LISTED_SCALARS, "float16", "bfloat16", "float64", "complex64", "complex128")


@dataclass(frozen=True)
class Row:
    name: str  # for messages
    values: Mapping[str, Any]  # by field. An image is a path or the bytes of a file


@dataclass(frozen=True)
class SourceSplit:
    length: int | None
    rows: Callable[[int], Iterator[Row | Note]]  # from this position on. A note stands for a row left out


@dataclass(frozen=True)
class PackSource:
    """Describes the data to pack. The rows of each split are read only when they are written."""

    fields: tuple[Field, ...]
    structure: Structure
    splits: Mapping[str, SourceSplit]
    identity: str | None  # changes when the data does. None where that cannot be told
    class_names: tuple[str, ...] = ()
    notes: Sequence[Note] = ()
    in_final_order: bool = False
    turn_upright: bool = True  # whether EXIF orientation applies
    examples: int | None = None  # how many the pack will hold, where that is known beforehand


def tensor_field(name: str, dtype: str, shape: Shape | None, class_names: Sequence[str] = ()) -> Field:
    if dtype in _ALWAYS_LISTED or (shape == () and dtype in _LISTED_SCALARS):
        return Field(name, dtype, shape, "list", tuple(class_names), is_mask=False)
    if dtype not in _RAW:
        raise PackError(f"{name} holds {dtype}, which cannot be packed. Convert it to numbers or text.")
    return Field(name, dtype, shape, "raw", (), is_mask=False)


def image_field(name: str, channels: int, is_mask: bool = False) -> Field:
    return Field(name, "uint8", (None, None, channels), "image", (), is_mask)


def structure_of(names: Sequence[str], label: str | None) -> Structure:
    """Return the structure of a dict of all fields, or of (inputs, label). A single input needs no dict."""
    if label is None:
        return {"dict": {name: name for name in names}}
    inputs = [name for name in names if name != label]
    if not inputs:
        raise PackError(f"There is nothing to pack but the label, {label!r}.")
    return {"tuple": [inputs[0] if len(inputs) == 1 else structure_of(inputs, None), label]}


def match_name(label: str, names: Sequence[str], option: str = "--label") -> str:
    """Return the one of `names` that an option means, whatever its case."""
    if label in names:
        return label
    alike = [name for name in names if name.casefold() == label.strip().casefold()]
    if len(alike) != 1:
        raise PackError(f"{option} {label!r} is not one of: {', '.join(names[:50])}.")
    return alike[0]


def fingerprint(paths: Iterable[str | Path]) -> str:
    """Return a digest of the files' paths, sizes and dates."""
    digest = hashlib.sha256()
    for path in paths:
        try:
            status = os.stat(path)
            state = f"{status.st_size} {status.st_mtime_ns}"
        except (OSError, ValueError):
            state = "missing"
        digest.update(b"%s %s\n" % (os.fsencode(path), state.encode()))
    return digest.hexdigest()


def readable(name: str | Path) -> str:
    """Return a file's name as text that can be stored and shown, even if its bytes are not UTF-8."""
    return os.fsencode(name).decode(errors="backslashreplace")


def is_mask_name(name: str) -> bool:
    """Return whether this name of a column or feature of images says that they are masks."""
    return bool(_MASK.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()))


def mask_notes(fields: Iterable[Field]) -> list[Note]:
    why = "is taken for a mask, and resized without blending"
    return [Note("noted", "mask", field.name, why) for field in fields if field.is_mask]
