"""Write a source's splits as shards in the workspace, then publish them as a pack."""

import contextlib
import itertools
import os
import shutil
import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
import tensorflow as tf

from tfspeed.atomic import replace_text, replacing
from tfspeed.records.format import tfds_files
from tfspeed.records.format.manifest import Field, Manifest, PackError, Shard, StoredSplit, write_manifest
from tfspeed.records.format.verify import checksum
from tfspeed.records.sources.options import Options
from tfspeed.records.sources.source import PackSource
from tfspeed.records.writing.examples import Encoded, encode_all
from tfspeed.records.writing.savings import measure_savings
from tfspeed.records.writing.summary import read_notes, summarize
from tfspeed.records.writing.workspace import Progress, Workspace, discard, make_room, open_workspace
from tfspeed.report.parts.pack import NOTES_FILE, Note, Packed
from tfspeed.report.terminal import ShowCount
from tfspeed.report.units import counted

SAVE_SECONDS = 1.0


def write_all(
    source: PackSource, pack: Path, options: Options, recipe: str | None, show: ShowCount
) -> Packed:
    """Write the whole pack, carrying on from an earlier run of the same recipe."""
    with open_workspace(pack, recipe) as workspace:
        progress = workspace.progress
        resumed_after = sum(progress.read.values())
        if not progress.read:
            workspace.add_notes(source.notes)
        for split in source.splits:
            try:
                _write_split(workspace, source, split, options, show)
            except tf.errors.OpError as error:
                raise PackError(
                    f"Stopped after {counted(progress.read[split], 'example')} of {split}: {error.message}"
                ) from error
    if not any(progress.shards.values()):
        notes = [g.first[0] for g in read_notes(workspace.folder / "notes") if g.action == "left out"]
        discard(pack)
        reasons = "; ".join(f"{note.name} {note.detail}" for note in notes) or "the source is empty"
        raise PackError(f"There is nothing to pack: {reasons}.")
    savings = measure_savings(source, options, progress) if options.resize else None
    manifest = _publish(pack, workspace.folder, progress, source, options.shuffle)
    discard(pack)
    return replace(summarize(pack, manifest, 0), resumed_after=resumed_after, savings=savings)


def _write_split(
    workspace: Workspace, source: PackSource, split: str, options: Options, show: ShowCount
) -> None:
    progress, length = workspace.progress, source.splits[split].length
    if split in progress.finished:
        return
    shards = progress.shards.setdefault(split, [])
    shard_bytes = options.shard_megabytes * 1e6
    in_source_order = source.in_final_order or not options.shuffle

    saved = time.monotonic()
    rows = source.splits[split].rows(progress.read.setdefault(split, 0))
    show(f"reading {split}", progress.read[split], length)
    with contextlib.closing(encode_all(rows, source, options)) as encoded:
        for example in encoded:
            progress.read[split] += 1
            _add_example(workspace, example)
            if in_source_order and workspace.shard_bytes >= shard_bytes:
                shards.append(_write_shard(workspace, split, range(progress.spooled)))
                workspace.save_with_empty_spool()
            elif (now := time.monotonic()) - saved >= SAVE_SECONDS:
                workspace.save()
                saved = now
            show(f"reading {split}", progress.read[split], length)

    if progress.spooled and in_source_order:
        shards.append(_write_shard(workspace, split, range(progress.spooled)))
    elif progress.spooled:
        # Only now can the last row of the source come first.
        order = np.arange(progress.spooled, dtype=np.min_scalar_type(progress.spooled))
        np.random.RandomState(options.seed).shuffle(order)
        count = min(max(round(workspace.shard_bytes / shard_bytes), 1), progress.spooled)
        for numbers in np.array_split(order, count)[len(shards) :]:
            workspace.save()
            show(f"shuffling {split}", sum(shard.examples for shard in shards), progress.spooled)
            shards.append(_write_shard(workspace, split, numbers))
    if not shards:
        workspace.add_notes([Note("noted", "empty-split", split, "has no examples, and is not in the pack")])
    progress.finished.append(split)
    workspace.save_with_empty_spool()


def _publish(pack: Path, workspace: Path, progress: Progress, source: PackSource, shuffled: bool) -> Manifest:
    """Move the finished shards into the pack, and write its other files."""
    splits = {split: _with_final_names(split, shards) for split, shards in progress.shards.items() if shards}
    fields = tuple(_with_size_seen(field, progress) for field in source.fields)
    manifest = Manifest(fields, source.structure, splits, source.class_names, shuffled, progress.recipe)

    # The old manifest goes first and the new one comes last, so a mixture of two packs never looks whole.
    make_room(pack, manifest)
    for old, new in zip(itertools.chain(*progress.shards.values()), manifest.shards, strict=True):
        try:
            # A second name, so that a run killed here still finds all its shards in the workspace.
            os.link(workspace / old.file, pack / new.file)
        except OSError:
            os.replace(workspace / old.file, pack / new.file)
    with replacing(pack / NOTES_FILE) as partial:
        shutil.copyfile(workspace / "notes", partial)
    for name, text in tfds_files.contents(manifest).items():
        replace_text(pack / name, text + "\n")
    write_manifest(pack, manifest)
    return manifest


def _with_final_names(split: str, shards: list[Shard]) -> StoredSplit:
    named = (replace(s, file=tfds_files.shard_name(split, n, len(shards))) for n, s in enumerate(shards))
    return StoredSplit(sum(shard.examples for shard in shards), tuple(named))


def _add_example(workspace: Workspace, example: Encoded) -> None:
    progress = workspace.progress
    workspace.add_notes(example.notes)
    if example.record is not None:
        workspace.add(example.record)
    for name, image in example.images:
        seen = progress.image_sizes.setdefault(name, list(image.size))
        seen[:] = [side if side == other else None for side, other in zip(seen, image.size, strict=True)]
        progress.image_bytes_before += image.original_bytes
        progress.image_bytes_after += len(image.data)


def _write_shard(workspace: Workspace, split: str, numbers: Iterable[int]) -> Shard:
    path = workspace.folder / f"{split}-{len(workspace.progress.shards[split])}.tfrecord"
    count = 0
    with tf.io.TFRecordWriter(os.fsencode(path)) as writer:
        for record in workspace.read_spooled(numbers):
            writer.write(record)
            count += 1
    with path.open("r+b") as file:
        os.fsync(file.fileno())
    return Shard(path.name, count, path.stat().st_size, checksum(path))


def _with_size_seen(field: Field, progress: Progress) -> Field:
    if field.name not in progress.image_sizes or field.shape is None:
        return field
    return replace(field, shape=(*progress.image_sizes[field.name], field.shape[-1]))
