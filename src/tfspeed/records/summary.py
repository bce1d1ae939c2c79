"""A finished pack, as its report shows it."""

import collections
import json
from collections.abc import Iterable
from pathlib import Path

from tfspeed.records.manifest import Manifest, Structure
from tfspeed.records.sources.source import readable
from tfspeed.report.parts.pack import NOTES_FILE, Note, NoteGroup, Packed, PackedField, PackedSplit

_NOTES_KEPT, _NAMES_SHOWN = 100, 6


def summary(folder: Path, manifest: Manifest, seconds: float) -> Packed:
    groups = note_groups(folder / NOTES_FILE) if (folder / NOTES_FILE).is_file() else ()
    return Packed(
        readable(folder),
        _element(manifest.structure),
        tuple(
            PackedSplit(name, manifest.examples(name), len(shards), sum(shard.bytes for shard in shards))
            for name, shards in manifest.splits.items()
        ),
        tuple(PackedField(field.name, field.dtype, field.shape, field.encoding) for field in manifest.fields),
        manifest.class_names,
        groups,
        sum(group.count for group in groups if group.action == "left out"),
        seconds,
    )


def note_groups(path: Path) -> tuple[NoteGroup, ...]:
    counts: collections.Counter[str] = collections.Counter()
    first = collections.defaultdict(list)
    with path.open("rb") as lines:
        for line in lines:
            note = Note(**json.loads(line))
            counts[note.code] += 1
            if counts[note.code] <= _NOTES_KEPT:
                first[note.code].append(note)
    return tuple(NoteGroup(first[code][0].action, code, n, tuple(first[code])) for code, n in counts.items())


def _element(structure: Structure) -> str:
    match structure:
        case {"tuple": items}:
            return f"({_some(map(_element, items))})"
        case {"dict": items}:
            return f"{{{_some(items)}}}"
        case dict():
            return f"a {next(iter(structure))} tensor"
    return str(structure)


def _some(names: Iterable[str]) -> str:
    listed = list(names)
    return ", ".join(listed if len(listed) <= _NAMES_SHOWN else [*listed[: _NAMES_SHOWN - 1], "..."])
