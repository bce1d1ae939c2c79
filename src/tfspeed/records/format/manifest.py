"""A pack's manifest. It is a stored format: add keys, and never change what one means."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import msgspec

from tfspeed.atomic import replace_text

FORMAT, FORMAT_VERSION = "tfspeed-pack", 1
MANIFEST = "manifest.json"
WORKSPACE = ".unfinished"

Encoding = Literal["list", "raw", "image"]
Shape = tuple[int | None, ...]
# A field's name, None, {"dict": {key: structure}}, or a list under "tuple", "ragged" or "sparse".
Structure = Any


class PackError(ValueError):
    """Reports something that the user can put right: the source, an option or a damaged pack."""


@dataclass(frozen=True)
class Field:
    """Describes one stored tensor of each example. Its repr is part of every pack's recipe."""

    name: str
    dtype: str
    shape: Shape | None  # None where even the rank is open
    encoding: Encoding
    class_names: tuple[str, ...]
    is_mask: bool  # an image of class numbers, which must never be blended

    @property
    def is_fixed(self) -> bool:
        return self.shape is not None and all(self.shape)

    @cached_property
    def stores_shape(self) -> bool:
        """Return whether each example stores its shape, because the number of values does not tell it."""
        if self.encoding == "image":
            return False
        return self.shape is None or self.shape.count(None) > 1 or 0 in self.shape

    @cached_property
    def key(self) -> str:
        """Return the key of the field's values in a tf.train.Example."""
        return f"{self.name}/value" if self.stores_shape else self.name

    @property
    def shape_key(self) -> str:
        return f"{self.name}/shape"

    @property
    def list_dtype(self) -> str:
        """Return the dtype of the Example's list that holds the field: string, float32 or int64."""
        if self.encoding != "list" or self.dtype == "string":
            return "string"
        return "float32" if self.dtype == "float32" else "int64"


@dataclass(frozen=True)
class Shard:
    file: str
    examples: int
    bytes: int
    sha256: str


@dataclass(frozen=True)
class StoredSplit:
    examples: int
    shards: tuple[Shard, ...]


@dataclass(frozen=True)
class Manifest:
    fields: tuple[Field, ...]
    structure: Structure
    splits: Mapping[str, StoredSplit]
    class_names: tuple[str, ...]
    shuffled: bool
    recipe: str | None  # a digest of the source's files and the options

    @property
    def shards(self) -> tuple[Shard, ...]:
        return tuple(shard for split in self.splits.values() for shard in split.shards)

    @property
    def examples(self) -> int:
        return sum(split.examples for split in self.splits.values())


def names_in(structure: Structure) -> Iterator[str]:
    """Yield the names of the fields that a structure holds."""
    if isinstance(structure, str):
        yield structure
    elif structure is not None:
        [(kind, items)] = structure.items()
        for item in items.values() if kind == "dict" else items:
            yield from names_in(item)


def is_pack(folder: str | os.PathLike[str]) -> bool:
    """Return whether `tfspeed pack` wrote to this folder. `read_manifest` tells whether it finished."""
    folder = Path(folder)
    return (folder / WORKSPACE).is_dir() or (
        (folder / MANIFEST).is_file() and FORMAT.encode() in (folder / MANIFEST).read_bytes()
    )


def write_manifest(folder: Path, manifest: Manifest) -> None:
    stored = {"format": FORMAT, "version": FORMAT_VERSION, **asdict(manifest)}
    replace_text(folder / MANIFEST, json.dumps(stored, indent=2, ensure_ascii=False) + "\n")


def read_manifest(folder: str | os.PathLike[str]) -> Manifest:
    """Return the pack's manifest, ignoring keys that later releases add. Raises PackError."""
    folder = Path(folder)
    path = folder / MANIFEST
    if not path.is_file():
        if (folder / WORKSPACE).is_dir():
            raise PackError(f"{folder} is unfinished. Run the same `tfspeed pack` again to resume it.")
        problem = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
        raise PackError(f"{folder} is not a pack: {problem}.")
    try:
        stored = json.loads(path.read_bytes())
        if not isinstance(stored, dict) or stored.get("format") != FORMAT:
            raise PackError(f"{folder} is not a pack: its {MANIFEST} was not written by tfspeed.")
        if stored["version"] > FORMAT_VERSION:
            raise PackError(
                f"{folder} is a pack of version {stored['version']}, and this tfspeed reads up to version "
                f"{FORMAT_VERSION}. Upgrade tfspeed."
            )
        return _checked(msgspec.convert(stored, Manifest))
    except PackError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError, msgspec.ValidationError) as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise PackError(f"{path} is damaged: {problem}. Copy it again, or pack again.") from None


def _checked(manifest: Manifest) -> Manifest:
    splits = manifest.splits.values()
    if absent := set(names_in(manifest.structure)) - {field.name for field in manifest.fields}:
        raise ValueError(f"no field is called {min(absent)!r}")
    if not splits or not all(split.shards for split in splits):
        raise ValueError("it lists no shards")
    if any(Path(shard.file).name != shard.file for shard in manifest.shards):
        raise ValueError("a shard lies outside the folder")
    if any(split.examples != sum(shard.examples for shard in split.shards) for split in splits):
        raise ValueError("its counts do not add up")
    return manifest
