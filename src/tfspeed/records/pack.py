"""Pack data into TFRecord shards. TensorFlow is imported only once the request is known to be sound."""

import hashlib
import os
import time
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from tfspeed.records import workspace
from tfspeed.records.images import refusing_truncated_files
from tfspeed.records.manifest import MANIFEST, Manifest, PackError, is_pack, read_manifest
from tfspeed.records.options import QUALITY, SHARD_MEGABYTES, Options, local_path
from tfspeed.records.sources import arrays, folders, table, tfds
from tfspeed.records.sources.source import PackSource, readable
from tfspeed.records.summary import note_groups, summary
from tfspeed.records.verify import require_whole
from tfspeed.report.parts.pack import Packed
from tfspeed.report.record import Report
from tfspeed.report.terminal import Show, counting

PathLike = str | os.PathLike[str]


def pack(
    source: Any,
    folder: PathLike,
    *,
    resize: int | tuple[int, int] | None = None,
    channels: int = 3,
    quality: int = QUALITY,
    targets: PathLike | None = None,
    masks: PathLike | None = None,
    label: str | None = None,
    images: PathLike | None = None,
    header: int | None = None,
    columns: Iterable[str] = (),
    lines: tuple[int, int | None] | None = None,
    separator: str | None = None,
    quotes: Literal["cells", "text"] | None = None,
    decimal: str | None = None,
    text: Iterable[str] = (),
    encoding: str | None = None,
    class_names: str | None = None,
    shard_megabytes: float = SHARD_MEGABYTES,
    shuffle: bool = True,
    seed: int = 0,
    overwrite: bool = False,
    quiet: bool = False,
) -> Report:
    """Write `source` to `folder` as shuffled TFRecord shards, which `tfspeed.load` reads.

    A run that was killed carries on where it stopped, and a folder that already holds this pack is left as it
    is. Whatever cannot be packed is named in the report, and in one warning.

    Args:
        source: A folder of images, a CSV table or manifest, an .npz file, the folder of a TFDS dataset, a
            finite tf.data.Dataset, or a dict of those datasets by split.
        folder: A new or empty folder.
        resize: (height, width), or the most that an image's shorter side may measure.
        channels: 3 for RGB, or 1 for grey.
        quality: Of the JPEGs that have to be encoded again.
        targets: A folder of images to pair with those of `source`, by name.
        masks: The same for masks, whose class numbers are kept exactly.
        label: The column or array to predict. `load` then gives (inputs, label).
        images: The folder that a manifest's paths start from, if not its own.
        header: The line of a table that names its columns, if that is not found.
        columns: The names, for a table without a header.
        lines: The first and the last line that hold examples, or None for the end of the file.
        separator: The character between a table's cells, if that is not found.
        quotes: Whether a table's double quotes enclose "cells" or are part of the "text".
        decimal: "." or ",", where a table's numbers could be read either way.
        text: Columns that stay text, whatever they look like.
        encoding: A table's, if not UTF-8.
        class_names: The array of an .npz file that names the classes, or "none".
        shard_megabytes: About how large each shard is.
        shuffle: Whether to store the examples in a random order.
        seed: For that order.
        overwrite: Replace a pack that is in `folder`, once the new one is complete.
        quiet: Show no progress bar.

    Raises:
        ValueError: If the source cannot be read one way only, or an argument does not fit it.
    """
    options = Options.checked(
        resize=resize,
        channels=channels,
        quality=quality,
        targets=targets,
        masks=masks,
        label=label,
        images=images,
        header=header,
        columns=columns,
        lines=lines,
        separator=separator,
        quotes=quotes,
        decimal=decimal,
        text=text,
        encoding=encoding,
        class_names=class_names,
        shard_megabytes=shard_megabytes,
        shuffle=shuffle,
        seed=seed,
    )
    packed = write_pack(source, local_path(folder), options, overwrite=overwrite, quiet=quiet)
    if message := packed.warning():
        warnings.warn(f"tfspeed: {message}", stacklevel=2)
    return Report(parts=(packed,))


def write_pack(given: Any, folder: Path, options: Options, *, overwrite: bool, quiet: bool) -> Packed:
    start = time.perf_counter()
    _check_destination(folder, given, options)
    with counting("looking at the source", not quiet) as show, refusing_truncated_files():
        source = _source(given, options)
        described = (source.identity, source.fields, source.structure, *options.described())
        recipe = None if source.identity is None else hashlib.sha256(ascii(described).encode()).hexdigest()
        folder.mkdir(parents=True, exist_ok=True)
        with workspace.locked(folder):
            if (folder / MANIFEST).exists() and not overwrite:
                manifest = _same_pack(folder, recipe, source.examples)
                return replace(summary(folder, manifest, time.perf_counter() - start), already_packed=True)
            workspace.owned_files(folder)  # refuses a manifest that cannot be read, before any work
            packed = _write(source, folder, options, recipe, show)
    return replace(packed, seconds=time.perf_counter() - start)


def _write(source: PackSource, folder: Path, options: Options, recipe: str | None, show: Show) -> Packed:
    import tensorflow as tf

    from tfspeed.records.savings import savings
    from tfspeed.records.writing import publish, write_split

    with workspace.opened(folder, recipe) as unfinished:
        progress = unfinished.progress
        resumed_after = sum(progress.read.values())
        if not progress.read:
            unfinished.note(source.notes)
        for split in source.splits:
            try:
                write_split(unfinished, source, split, options, show)
            except tf.errors.OpError as error:
                raise PackError(
                    f"Stopped after {progress.read[split]:,} of {split}: {error.message}"
                ) from error
    if not any(progress.shards.values()):
        notes = [g.first[0] for g in note_groups(unfinished.folder / "notes") if g.action == "left out"]
        workspace.discard(folder)
        reasons = "; ".join(f"{note.name} {note.detail}" for note in notes) or "the source is empty"
        raise PackError(f"There is nothing to pack: {reasons}.")
    saved = savings(source, options, progress) if options.resize else None
    manifest = publish(folder, unfinished.folder, progress, source, options.shuffle)
    workspace.discard(folder)
    return replace(summary(folder, manifest, 0), resumed_after=resumed_after, savings=saved)


def _source(given: Any, options: Options) -> PackSource:
    if not isinstance(given, str | os.PathLike):
        import tensorflow as tf

        from tfspeed.records.sources.datasets import datasets

        splits = given if isinstance(given, Mapping) else {"train": given}
        if not splits or not all(isinstance(dataset, tf.data.Dataset) for dataset in splits.values()):
            raise TypeError(
                f"tfspeed.pack takes a path, a tf.data.Dataset or a dict of datasets, not this "
                f"{type(given).__name__}. For arrays, use tf.data.Dataset.from_tensor_slices."
            )
        return datasets(splits, options)
    path = local_path(given).resolve()
    if path.is_file():
        return arrays.arrays(path, options) if path.suffix.lower() == ".npz" else table.table(path, options)
    if not path.is_dir():
        raise PackError(f"{path} {'is not a file or a folder' if path.exists() else 'does not exist'}.")
    if other := options.targets or options.masks:
        return folders.paired_folders(path, other, options)
    if is_pack(path):
        read_manifest(path)
    if built := tfds.built_in(path):
        return tfds.tfds_dataset(built, options)
    return folders.class_folders(path, options)


def _check_destination(folder: Path, given: Any, options: Options) -> None:
    read = [local_path(given)] if isinstance(given, str | os.PathLike) else []
    for source in (*read, options.targets, options.masks):
        if source and folder.resolve().is_relative_to(source.resolve()):
            raise PackError(f"The pack must lie outside its source, and {folder} is inside {source}.")
    if folder.exists() and not folder.is_dir():
        raise PackError(f"{folder} is a file. Name a new or empty folder.")
    if folder.is_dir() and not is_pack(folder):
        others = sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
        if others:
            raise PackError(
                f"{folder} holds other files, such as {readable(others[0])}. Name a new or empty folder."
            )


def _same_pack(folder: Path, recipe: str | None, examples: int | None) -> Manifest:
    manifest = read_manifest(folder)
    if recipe is None or manifest.recipe != recipe:
        other = "" if recipe is None else " of other files, or made with other options"
        raise PackError(
            f"{folder} already holds a pack{other}. Replace it with --overwrite, or name a new folder."
        )
    if examples not in (None, held := sum(shard.examples for shard in manifest.shards)):
        raise PackError(
            f"{folder} holds {held:,} examples, and the source has {examples:,}. Replace it with --overwrite."
        )
    require_whole(folder, manifest.shards, read=False)
    return manifest
