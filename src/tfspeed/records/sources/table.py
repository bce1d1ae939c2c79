"""A CSV table, or a manifest if a column names image files. It is read for its types, then for its rows."""

import itertools
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from tfspeed.records.images import has_image_extension, mask_channels
from tfspeed.records.manifest import PackError
from tfspeed.records.options import Options
from tfspeed.records.sources import cells, grid
from tfspeed.records.sources.source import (
    MOST_CLASSES,
    PackSource,
    Row,
    SourceSplit,
    identity_of,
    image_field,
    mask_notes,
    named_label,
    names_a_mask,
    structure_of,
    tensor_field,
)
from tfspeed.report.parts.pack import Note

_EXTENSIONS = (".csv", ".tsv", ".tab", ".txt", ".data", "")
_LABELS = ("label", "class")
_PATHS_SAMPLED, _BLOCK_CELLS = 50, 2**15
# Counts the changes to how cells are read. A pack from another reader is not taken for up to date.
_READER = 2


def table(path: Path, options: Options) -> PackSource:
    if path.suffix.lower() not in _EXTENSIONS:
        raise PackError(f"{path} is not a folder, a .csv or .tsv table, or an .npz file. Save it as one.")
    found = grid.find_grid(path, options)
    names, root = list(found.names.values()), options.images or path.parent
    notes = [
        Note("noted", "title", f"line {line}", f"is above the header, and was skipped: {grid.shown(row)}")
        for line, row, _ in found.titles
    ]
    pictures = _image_columns(found, root, options, notes)
    reading = ("label", "header", "columns", "lines", "separator", "quotes", "decimal", "text", "encoding")
    picturing = ("images", "resize", "channels", "quality") if pictures else ()
    options.allow_only(
        "a manifest" if pictures else "a table that names no image files", *reading, *picturing
    )
    label = next((name for name in names if pictures and name.lower() in _LABELS), None)
    label = named_label(options.label, names) if options.label else label
    kept_as_text = {named_label(name, names, "--text") for name in options.text}

    rows = partial(_labelled_rows, found, label)
    columns, length, examples = [cells.Column(name) for name in names], 0, 0
    unread = rows()
    while block := list(itertools.islice(unread, _BLOCK_CELLS // len(names) + 1)):
        length += len(block)
        data = [row for row in block if not isinstance(row, Note)]
        lines, examples = [line for line, _ in data], examples + len(data)
        for position, column in enumerate(columns):
            column.see(lines, [texts[position] for _, texts in data])
    if not length:
        raise PackError(f"{path} has a header and no rows.")
    columns = [column for column in columns if column.name not in kept_as_text]
    try:
        inferred = cells.types_of(columns, found.dialect.separator, options.decimal)
    except PackError as error:
        raise PackError(f"{path}, {error}") from None
    types = dict.fromkeys(names, cells.TEXT) | {c.name: t for c, t in zip(columns, inferred, strict=True)}
    notes += [note for each in inferred for note in each.notes]

    fields = {name: tensor_field(name, types[name].dtype, ()) for name in names}
    values: dict[str, Callable[[str], Any]] = {name: types[name].value for name in names}
    for name in pictures:
        fields[name], values[name] = image_field(name, options.channels), partial(_file, root)
        if names_a_mask(name):
            channels = mask_channels(_file(root, cell) for cell in _cells(rows(), names.index(name)))
            fields[name] = image_field(name, channels, is_mask=True)
    notes += mask_notes(fields.values()) if options.resize else []
    classes: tuple[str, ...] = ()
    if label and fields[label].dtype == "string":
        classes = _classes(_cells(rows(), names.index(label)), label, notes)
        fields[label] = tensor_field(label, "int64", (), classes)
        values[label] = {name: number for number, name in enumerate(classes)}.__getitem__

    def converted(start: int) -> Iterator[Row | Note]:
        for row in itertools.islice(rows(), start, None):
            if isinstance(row, Note):
                yield row
                continue
            line, texts = row[0], dict(zip(names, row[1], strict=True))
            name = f"{texts[pictures[0]]}, line {line}" if pictures else f"line {line}"
            yield Row(name, {column: values[column](text) for column, text in texts.items()})

    files = (_file(root, cell) for name in pictures for cell in _cells(rows(), names.index(name)))
    return PackSource(
        tuple(fields.values()),
        structure_of(names, label),
        {"train": SourceSplit(length, converted)},
        f"{_READER}:{identity_of(itertools.chain([path], files))}",
        classes,
        notes,
        examples=None if pictures else examples,
    )


def _labelled_rows(found: grid.Grid, label: str | None) -> Iterator[grid.Cells | Note]:
    position = None if label is None else list(found.names.values()).index(label)
    for row in grid.rows(found):
        if position is None or isinstance(row, Note) or row[1][position]:
            yield row
        else:
            yield Note("left out", "no-label", f"line {row[0]}", f"has no {label}")


def _cells(rows: Iterator[grid.Cells | Note], position: int) -> Iterator[str]:
    return (row[1][position] for row in rows if not isinstance(row, Note))


def _file(root: Path, cell: str) -> Path:
    return root / cell.replace("\\", "/")


def _image_columns(found: grid.Grid, root: Path, options: Options, notes: list[Note]) -> list[str]:
    sample = [
        row[1] for row in itertools.islice(grid.rows(found), _PATHS_SAMPLED) if not isinstance(row, Note)
    ]
    pictures = []
    for position, name in enumerate(found.names.values()):
        paths = [row[position] for row in sample if has_image_extension(row[position])]
        if len(paths) * 2 <= len(sample):
            continue
        if any(os.path.isfile(_file(root, path)) for path in paths):
            pictures.append(name)
            continue
        why = f"names images, but there is no {_file(root, paths[0])}"
        if options.images or options.resize:
            raise PackError(f"In {found.dialect.path}, column {name} {why}. Name their folder with --images.")
        cure = "so it is packed as text. To pack the images, name their folder with --images"
        notes.append(Note("noted", "images-not-found", f"column {name}", f"{why}, {cure}"))
    return pictures


def _classes(labels: Iterator[str], column: str, notes: list[Note]) -> tuple[str, ...]:
    seen = set()
    for label in labels:
        seen.add(label)
        if len(seen) > MOST_CLASSES:
            raise PackError(f"{column} has over {MOST_CLASSES:,} different texts: too many for classes.")
    spellings: dict[str, str] = {}
    for name in sorted(seen):
        if (first := spellings.setdefault(name.strip().casefold(), name)) != name:
            why = f"has both {first!r} and {name!r}, which are packed as two classes"
            notes.append(Note("noted", "classes-alike", f"column {column}", why))
    return tuple(sorted(seen))
