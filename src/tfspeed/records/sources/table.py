"""Read a CSV table, whose columns may name image files. It is read once for its types, then for its rows."""

import itertools
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from tfspeed.records.format.manifest import PackError
from tfspeed.records.sources import cells, layouts
from tfspeed.records.sources.image_files import has_image_extension, mask_channels
from tfspeed.records.sources.options import Options
from tfspeed.records.sources.source import (
    MOST_CLASSES,
    PackSource,
    Row,
    SourceSplit,
    fingerprint,
    image_field,
    is_mask_name,
    mask_notes,
    match_name,
    structure_of,
    tensor_field,
)
from tfspeed.report.parts.pack import Note

_EXTENSIONS = (".csv", ".tsv", ".tab", ".txt", ".data", "")
_OPTIONS = ("label", "header", "columns", "lines", "separator", "quotes", "decimal", "text", "encoding")
_LABELS = ("label", "class")
_PATHS_SAMPLED = 50
# Counts the changes to how cells are read. A pack from another reader is not taken for up to date.
_READER_VERSION = 2


def read_table(path: Path, options: Options, block_cells: int = 2**15) -> PackSource:
    """Return the table as a source. Its types are inferred from `block_cells` cells at a time."""
    if path.suffix.lower() not in _EXTENSIONS:
        raise PackError(f"{path} is not a folder, a .csv or .tsv table, or an .npz file. Save it as one.")
    layout = layouts.find_layout(path, options)
    names, root = list(layout.names.values()), options.images or path.parent
    why = "is above the header, and was skipped: "
    notes = [Note("noted", "title", f"line {n}", why + layouts.quote_row(row)) for n, row, _ in layout.titles]
    image_columns = _image_columns(layout, root, options, notes)
    if image_columns:
        options.allow_only("a manifest", *_OPTIONS, "images", "resize", "channels", "quality")
    else:
        options.allow_only("a table that names no image files", *_OPTIONS)
    label = next((name for name in names if image_columns and name.lower() in _LABELS), None)
    label = match_name(options.label, names) if options.label else label
    kept_as_text = {match_name(name, names, "--text") for name in options.text}

    rows = partial(_labelled_rows, layout, label)
    columns, length, examples = [cells.ColumnStatistics(name) for name in names], 0, 0
    unread = rows()
    while block := list(itertools.islice(unread, block_cells // len(names) + 1)):
        length += len(block)
        data = [row for row in block if not isinstance(row, Note)]
        lines, examples = [line for line, _ in data], examples + len(data)
        for position, column in enumerate(columns):
            column.add_cells(lines, [texts[position] for _, texts in data])
    if not length:
        raise PackError(f"{path} has a header and no rows.")
    columns = [column for column in columns if column.name not in kept_as_text]
    try:
        inferred = cells.infer_types(columns, layout.dialect.separator, options.decimal)
    except PackError as error:
        raise PackError(f"{path}, {error}") from None
    types = dict.fromkeys(names, cells.TEXT) | {c.name: t for c, t in zip(columns, inferred, strict=True)}
    notes += [note for each in inferred for note in each.notes]

    fields = {name: tensor_field(name, types[name].dtype, ()) for name in names}
    values: dict[str, Callable[[str], Any]] = {name: types[name].value for name in names}
    for name in image_columns:
        fields[name], values[name] = image_field(name, options.channels), partial(_file, root)
        if is_mask_name(name):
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
            name = f"{texts[image_columns[0]]}, line {line}" if image_columns else f"line {line}"
            yield Row(name, {column: values[column](text) for column, text in texts.items()})

    files = (_file(root, cell) for name in image_columns for cell in _cells(rows(), names.index(name)))
    return PackSource(
        tuple(fields.values()),
        structure_of(names, label),
        {"train": SourceSplit(length, converted)},
        f"{_READER_VERSION}:{fingerprint(itertools.chain([path], files))}",
        classes,
        notes,
        examples=None if image_columns else examples,
    )


def _labelled_rows(layout: layouts.TableLayout, label: str | None) -> Iterator[layouts.Cells | Note]:
    position = None if label is None else list(layout.names.values()).index(label)
    for row in layouts.example_rows(layout):
        if position is None or isinstance(row, Note) or row[1][position]:
            yield row
        else:
            yield Note("left out", "no-label", f"line {row[0]}", f"has no {label}")


def _cells(rows: Iterator[layouts.Cells | Note], position: int) -> Iterator[str]:
    return (row[1][position] for row in rows if not isinstance(row, Note))


def _file(root: Path, cell: str) -> Path:
    return root / cell.replace("\\", "/")


def _image_columns(layout: layouts.TableLayout, root: Path, options: Options, notes: list[Note]) -> list[str]:
    first_rows = itertools.islice(layouts.example_rows(layout), _PATHS_SAMPLED)
    sample = [row[1] for row in first_rows if not isinstance(row, Note)]
    image_columns = []
    for position, name in enumerate(layout.names.values()):
        paths = [row[position] for row in sample if has_image_extension(row[position])]
        if len(paths) * 2 <= len(sample):
            continue
        if any(os.path.isfile(_file(root, path)) for path in paths):
            image_columns.append(name)
            continue
        why = f"names images, but there is no {_file(root, paths[0])}"
        if options.images or options.resize:
            raise PackError(
                f"In {layout.dialect.path}, column {name} {why}. Name their folder with --images."
            )
        cure = "so it is packed as text. To pack the images, name their folder with --images"
        notes.append(Note("noted", "images-not-found", f"column {name}", f"{why}, {cure}"))
    return image_columns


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
