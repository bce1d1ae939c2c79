"""Describe a finished pack for its report."""

import collections
from collections.abc import Iterable
from pathlib import Path

import msgspec

from tfspeed.records.format.manifest import Manifest, PackError, Structure
from tfspeed.records.sources.source import readable
from tfspeed.report.parts.pack import NOTES_FILE, Note, NoteGroup, Packed, PackedField, PackedSplit

_NOTES_KEPT, _NAMES_SHOWN = 100, 6


def summarize(folder: Path, manifest: Manifest, seconds: float) -> Packed:
    groups = read_notes(folder / NOTES_FILE) if (folder / NOTES_FILE).is_file() else ()
    return Packed(
        readable(folder),
        _describe_element(manifest.structure),
        tuple(
            PackedSplit(name, split.examples, len(split.shards), sum(shard.bytes for shard in split.shards))
            for name, split in manifest.splits.items()
        ),
        tuple(PackedField(field.name, field.dtype, field.shape, field.encoding) for field in manifest.fields),
        manifest.class_names,
        groups,
        sum(group.count for group in groups if group.action == "left out"),
        seconds,
    )


def read_notes(path: Path) -> tuple[NoteGroup, ...]:
    """Return a file's notes in groups by code, each with its count and its first notes."""
    counts: collections.Counter[str] = collections.Counter()
    first = collections.defaultdict(list)
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                note = msgspec.json.decode(line, type=Note)
            except (msgspec.DecodeError, UnicodeError) as error:
                raise PackError(
                    f"{path}, line {number}, is damaged: {error}. Pack with --overwrite."
                ) from None
            counts[note.code] += 1
            if counts[note.code] <= _NOTES_KEPT:
                first[note.code].append(note)
    return tuple(NoteGroup(first[code][0].action, code, n, tuple(first[code])) for code, n in counts.items())


def _describe_element(structure: Structure) -> str:
    match structure:
        case {"tuple": items}:
            return f"({_abridged(map(_describe_element, items))})"
        case {"dict": items}:
            return f"{{{_abridged(items)}}}"
        case dict():
            return f"a {next(iter(structure))} tensor"
    return str(structure)


def _abridged(names: Iterable[str]) -> str:
    listed = list(names)
    return ", ".join(listed if len(listed) <= _NAMES_SHOWN else [*listed[: _NAMES_SHOWN - 1], "..."])
