"""Read images in folders: by class, in pairs, or with no labels."""

import collections
import os
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from tfspeed.records.format.manifest import PackError
from tfspeed.records.sources import image_files
from tfspeed.records.sources.options import Options
from tfspeed.records.sources.source import (
    NO_LABEL,
    SPLIT_NAMES,
    TRAINING_SPLITS,
    PackSource,
    Row,
    SourceSplit,
    fingerprint,
    image_field,
    readable,
    tensor_field,
)
from tfspeed.report.parts.pack import Note

_FILE = tensor_field("file", "string", ())


def read_class_folders(root: Path, options: Options) -> PackSource:
    options.allow_only("a folder of images", "resize", "channels", "quality")
    notes: list[Note] = []
    splits = _by_split(_list_images(root, notes), notes)

    def identity() -> str:
        return fingerprint(root / file for files in splits.values() for file in files)

    def class_of(file: str, split: str) -> str | None:
        parts = file.split("/")[bool(split) :]
        return readable(parts[0]) if len(parts) > 1 else None

    found = {class_of(file, split) for split, files in splits.items() for file in files} - {None}
    if not found:
        unlabelled = _splits(splits, lambda _split, file: _row(file, image=root / file), options)
        fields = (image_field("image", options.channels), _FILE)
        return PackSource(fields, "image", unlabelled, identity(), notes=notes, in_final_order=True)

    # Keras counts a folder without images as a class too, and the numbers should agree with its own.
    folders = {split: set(map(readable, _subfolders(root / split))) for split in splits}
    everywhere = set[str]().union(*folders.values())
    training = (names for split, names in folders.items() if split.lower() in TRAINING_SPLITS and names)
    trained = next(training, everywhere)
    classes = sorted(trained) + sorted(everywhere - trained)
    untrained = "is a class of no training folder, and is numbered after those"
    notes += [Note("noted", "untrained-class", name, untrained) for name in classes[len(trained) :]]
    empty = "a class with no images"
    notes += [Note("noted", "empty-class", name, empty) for name in classes if name not in found]
    for split, files in splits.items():
        if strays := [file for file in files if class_of(file, split) is None]:
            if len(strays) == len(files):
                why = f"has no class folders: its label is {NO_LABEL}"
                notes.append(Note("noted", "no-labels", split, why))
            else:
                why = "is in no class's folder"
                notes += [Note("left out", "no-class", readable(file), why) for file in strays]
                splits[split] = [file for file in files if class_of(file, split) is not None]
    numbers: dict[str | None, int] = {None: NO_LABEL, **{name: n for n, name in enumerate(classes)}}

    def row(split: str, file: str) -> Row:
        return _row(file, image=root / file, label=numbers[class_of(file, split)])

    return PackSource(
        (image_field("image", options.channels), tensor_field("label", "int64", (), classes), _FILE),
        {"tuple": ["image", "label"]},
        _splits(splits, row, options),
        identity(),
        tuple(classes),
        notes,
        in_final_order=True,
    )


def read_paired_folders(root: Path, other: Path, options: Options) -> PackSource:
    """Pair the images of two folders by their paths inside each, whatever their extensions."""
    options.allow_only("paired folders", "resize", "channels", "quality", "targets", "masks")
    if not other.is_dir():
        raise PackError(f"{other} is not a folder.")
    if root.resolve().is_relative_to(other.resolve()) or other.resolve().is_relative_to(root.resolve()):
        raise PackError(f"Paired folders must lie apart, and one of {root} and {other} holds the other.")
    notes: list[Note] = []
    inputs, targets = (_by_stem(_list_images(folder, notes, f"{folder.name}/")) for folder in (root, other))
    partners = {}
    for stem in sorted(inputs.keys() | targets.keys()):
        firsts, seconds = inputs.get(stem, []), targets.get(stem, [])
        if len(firsts) == len(seconds) == 1:
            partners[firsts[0]] = seconds[0]
            continue
        why = "shares its name with another image" if firsts and seconds else "has no partner of its name"
        for folder, files in ((root, firsts), (other, seconds)):
            notes += [Note("left out", "unpaired", readable(f"{folder.name}/{file}"), why) for file in files]
    if not partners:
        raise PackError(
            f"No image in {root} has a partner of the same name in {other}: one holds "
            f"{readable(inputs[min(inputs)][0])}, and the other {readable(targets[min(targets)][0])}."
        )

    second = image_field("target", options.channels)
    if options.masks:
        channels = image_files.mask_channels(other / file for file in partners.values())
        second = image_field("mask", channels, is_mask=True)

    def row(_split: str, file: str) -> Row:
        return _row(file, image=root / file, **{second.name: other / partners[file]})

    return PackSource(
        (image_field("image", options.channels), second, _FILE),
        {"tuple": ["image", second.name]},
        _splits(_by_split(list(partners), notes), row, options),
        fingerprint(path for first, partner in partners.items() for path in (root / first, other / partner)),
        notes=notes,
        in_final_order=True,
    )


def _row(file: str, **values: object) -> Row:
    return Row(readable(file), {**values, "file": readable(file)})


def _splits(
    splits: Mapping[str, Sequence[str]], row: Callable[[str, str], Row], options: Options
) -> dict[str, SourceSplit]:
    def rows(split: str, start: int) -> Iterator[Row]:
        files = splits[split]
        # RandomState's stream is frozen, so a pack can be resumed under another NumPy.
        shuffled = np.random.RandomState(options.seed).permutation(len(files))
        order = shuffled if options.shuffle else np.arange(len(files))
        return (row(split, files[position]) for position in order[start:])

    return {
        split.lower() or "train": SourceSplit(len(files), partial(rows, split))
        for split, files in splits.items()
    }


def _by_split(files: list[str], notes: list[Note]) -> dict[str, list[str]]:
    """Group files by their top folder if all of those are named as splits, or else under an empty name."""
    tops = sorted({file.partition("/")[0] for file in files if "/" in file})
    named = [top for top in tops if top.lower() in SPLIT_NAMES]
    if not tops or len({top.lower() for top in named}) < len(tops):
        if any(top.lower().startswith("train") for top in named) and len(named) > 1:
            others = ", ".join(readable(top) for top in tops if top not in named)
            why = f"are taken for classes, not splits, because of the folders beside them: {others[:200]}"
            notes.append(Note("noted", "splits-as-classes", ", ".join(named), why))
        return {"": files}
    why = "is in no split's folder"
    notes += [Note("left out", "no-split", readable(file), why) for file in files if "/" not in file]
    return {top: [file for file in files if file.startswith(f"{top}/")] for top in tops}


def _by_stem(files: Iterable[str]) -> dict[str, list[str]]:
    stems = collections.defaultdict(list)
    for file in files:
        # macOS stores accents apart from their letters, and other systems together.
        stems[unicodedata.normalize("NFC", os.path.splitext(file)[0])].append(file)
    return stems


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def _subfolders(folder: Path) -> list[str]:
    return [path.name for path in folder.iterdir() if path.is_dir() and not _is_hidden(path.name)]


def _list_images(root: Path, notes: list[Note], shown_prefix: str = "") -> list[str]:
    """Return the sorted paths of the images inside `root`, and add a note for every other file."""
    files = []
    waiting: list[tuple[str, frozenset[Path]]] = [("", frozenset())]

    def leave_out(name: str, code: str, why: str) -> None:
        notes.append(Note("left out", code, readable(shown_prefix + name), why))

    while waiting:
        prefix, above = waiting.pop()
        if (real := (root / prefix).resolve()) in above:
            leave_out(prefix, "link-loop", "links to a folder that holds it")
            continue
        try:
            names = sorted(os.listdir(real))
        except OSError as error:
            leave_out(prefix or ".", "unreadable", error.strerror or "cannot be listed")
            continue
        for name in names:
            path = os.path.join(real, name)
            if _is_hidden(name):
                leave_out(prefix + name, "hidden", "is a hidden or system file")
            elif os.path.isfile(path):
                if image_files.has_image_extension(name) or image_files.mode_of(path):
                    files.append(prefix + name)
                else:
                    leave_out(prefix + name, "not-an-image", image_files.NOT_AN_IMAGE)
            elif os.path.isdir(path):
                waiting.append((f"{prefix}{name}/", above | {real}))
            else:
                leave_out(prefix + name, "unreadable", "is a broken link, or not a plain file")
    if not files:
        raise PackError(f"{root} holds no images. To pack a table or arrays, name the file itself.")
    return sorted(files)
