"""Write a source's splits as shards, then make them a pack."""

import contextlib
import os
import shutil
import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
import tensorflow as tf

from tfspeed.atomic import replacing
from tfspeed.records import tfds_files
from tfspeed.records.examples import Encoded, encode_all
from tfspeed.records.manifest import Field, Manifest, Shard, write_manifest
from tfspeed.records.options import Options
from tfspeed.records.sources.source import PackSource
from tfspeed.records.verify import checksum
from tfspeed.records.workspace import Progress, Workspace, make_room
from tfspeed.report.parts.pack import NOTES_FILE, Note
from tfspeed.report.terminal import Show

SAVE_SECONDS = 1.0


def write_split(workspace: Workspace, source: PackSource, split: str, options: Options, show: Show) -> None:
    progress, length = workspace.progress, source.splits[split].length
    if split in progress.finished:
        return
    shards = progress.shards.setdefault(split, [])
    shard_bytes = options.shard_megabytes * 1e6
    streams = source.in_final_order or not options.shuffle

    saved = time.monotonic()
    rows = source.splits[split].rows(progress.read.setdefault(split, 0))
    show(f"reading {split}", progress.read[split], length)
    with contextlib.closing(encode_all(rows, source, options)) as encoded:
        for example in encoded:
            progress.read[split] += 1
            _keep(workspace, example)
            if streams and workspace.shard_bytes >= shard_bytes:
                shards.append(_write_shard(workspace, split, range(progress.spooled)))
                workspace.save_with_empty_spool()
            elif (now := time.monotonic()) - saved >= SAVE_SECONDS:
                workspace.save()
                saved = now
            show(f"reading {split}", progress.read[split], length)

    if progress.spooled and streams:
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
        workspace.note([Note("noted", "empty-split", split, "has no examples, and is not in the pack")])
    progress.finished.append(split)
    workspace.save_with_empty_spool()


def publish(pack: Path, workspace: Path, progress: Progress, source: PackSource, shuffled: bool) -> Manifest:
    """The manifest goes first and comes last, so the folder is never a mixture that looks whole."""
    written = {split: shards for split, shards in progress.shards.items() if shards}
    splits = {
        split: tuple(
            replace(shard, file=tfds_files.shard_name(split, number, len(shards)))
            for number, shard in enumerate(shards)
        )
        for split, shards in written.items()
    }
    fields = tuple(_with_size_seen(field, progress) for field in source.fields)
    manifest = Manifest(fields, source.structure, splits, source.class_names, shuffled, progress.recipe)

    make_room(pack, manifest)
    moves = zip((shard for shards in written.values() for shard in shards), manifest.shards, strict=True)
    for old, new in moves:
        try:
            # A second name, so that a run killed here still finds all its shards in the workspace.
            os.link(workspace / old.file, pack / new.file)
        except OSError:
            os.replace(workspace / old.file, pack / new.file)
    with replacing(pack / NOTES_FILE) as partial:
        shutil.copyfile(workspace / "notes", partial)
    tfds_files.write(pack, manifest)
    write_manifest(pack, manifest)
    return manifest


def _keep(workspace: Workspace, example: Encoded) -> None:
    progress = workspace.progress
    workspace.note(example.notes)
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
        for record in workspace.spooled(numbers):
            writer.write(record)
            count += 1
    with path.open("r+b") as file:
        os.fsync(file.fileno())
    return Shard(path.name, count, path.stat().st_size, checksum(path))


def _with_size_seen(field: Field, progress: Progress) -> Field:
    if field.name not in progress.image_sizes or field.shape is None:
        return field
    return replace(field, shape=(*progress.image_sizes[field.name], field.shape[-1]))
