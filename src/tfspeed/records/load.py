"""Read a pack as a tf.data.Dataset."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, Literal

import tensorflow as tf

from tfspeed.records import parsing
from tfspeed.records.dali import make_batch_decoder
from tfspeed.records.format.manifest import (
    Field,
    Manifest,
    PackError,
    Shard,
    Structure,
    names_in,
    read_manifest,
)
from tfspeed.records.format.verify import require_intact
from tfspeed.records.sources.options import is_integer_pair
from tfspeed.report.units import counted

_AUTO = tf.data.AUTOTUNE
_no_autograph = tf.autograph.experimental.do_not_convert
# Not the number of cores: the order of the examples must be the same on every machine.
_FILES_AT_ONCE = 4
_READ_AHEAD = 2**20
_SHUFFLE_BYTES, _SHUFFLE_EXAMPLES = 128 * 2**20, 100_000
_PARSE_BYTES, _PARSE_EXAMPLES = 2**20, 256


def load(
    folder: str | os.PathLike[str],
    *,
    split: str | None = None,
    batch_size: int | None = None,
    drop_remainder: bool = False,
    shuffle: bool = False,
    seed: int = 0,
    image_size: tuple[int, int] | None = None,
    fields: Any = None,
    shard: tuple[int, int] | None = None,
    decoder: Literal["tensorflow", "dali"] = "tensorflow",
    augment: str | Iterable[str] = (),
    verify: bool = False,
) -> tf.data.Dataset:
    """Return the examples that `tfspeed.pack` wrote, as a dataset of known length. Images are uint8.

    Args:
        folder: The pack.
        split: By default "train", or the only one.
        batch_size: By default the examples come one by one.
        drop_remainder: Leave out a short last batch. All shards then have the same number of batches.
        shuffle: Give another order each epoch. Otherwise the order is always the same.
        seed: For `shuffle` and `augment`. Workers that share one dataset need the same seed, and the same
            global seed of TensorFlow's, which it mixes in.
        image_size: The height and width to resize images to.
        fields: A field's name, or a tuple or dict of them, to give in place of the pack's own structure.
        shard: (index, count): read only this one of `count` parts, whose lengths differ by one at most.
        decoder: "dali" decodes with NVIDIA DALI, on the GPU if there is one.
        augment: With DALI, "crop" and "flip": a random resized crop, and a random mirror image.
        verify: First compare every shard with its checksum. Their sizes are always compared.

    Raises:
        ValueError: If the pack is unfinished, damaged or too new, or the arguments do not fit it.
    """
    folder = Path(folder).expanduser().absolute()
    manifest = read_manifest(folder)
    split = _chosen_split(manifest, split)
    shards, total = manifest.splits[split].shards, manifest.splits[split].examples
    structure = manifest.structure if fields is None else _structure(fields, manifest)
    names = set(names_in(structure))
    wanted = [field for field in manifest.fields if field.name in names]
    index, count = _checked_shard(shard, total)
    size = _checked_size(image_size, batch_size, wanted)
    _check_decoder(decoder, augment)
    require_intact(folder, shards, checksums=verify)

    start, stop = total * index // count, total * (index + 1) // count
    example_bytes = sum(each.bytes for each in shards) // total
    interleave, file_seed = shuffle or manifest.shuffled, seed if shuffle else None
    records = _read_records(folder, shards, range(start, stop), interleave, file_seed)
    # Images and tensors of open shape are decoded one by one, so parsing them together would only add a copy.
    one_by_one = any(field.encoding == "image" or not field.is_fixed for field in wanted)
    if one_by_one or batch_size:
        records = _with_length(records, stop - start)
    if shuffle:
        buffer_size = min(stop - start, _SHUFFLE_EXAMPLES, _SHUFFLE_BYTES // example_bytes)
        records = records.shuffle(max(buffer_size, 2), seed)
    if drop_remainder and batch_size and count > 1:
        # A worker with one batch more would wait for the others for ever.
        records = records.take(total // count)

    decode: Callable[[parsing.Values], parsing.Values] = partial(parsing.decode_images, wanted, size)
    if decoder == "dali":
        decode = make_batch_decoder(wanted, batch_size, size, augment, seed + index)

    @_no_autograph
    def read(serialized: tf.Tensor) -> Any:
        return parsing.assemble(structure, decode(parsing.parse(serialized, wanted)))

    if decoder == "dali":
        dataset = records.batch(batch_size, drop_remainder).map(read)
    elif one_by_one:
        dataset = records.map(read, _AUTO)
        dataset = dataset.batch(batch_size, drop_remainder) if batch_size else dataset
    elif batch_size:
        dataset = records.batch(batch_size, drop_remainder).map(read, _AUTO)
    else:
        together = max(min(_PARSE_EXAMPLES, _PARSE_BYTES // example_bytes), 1)
        dataset = _with_length(records.batch(together).map(read, _AUTO).unbatch(), stop - start)

    # Left to itself, tf.distribute deals out whole files, which fails with fewer files than workers and
    # otherwise gives the workers unequal shares.
    options, policy = tf.data.Options(), tf.data.experimental.AutoShardPolicy
    options.experimental_distribute.auto_shard_policy = policy.DATA if shard is None else policy.OFF
    dataset = (dataset.prefetch(_AUTO) if batch_size else dataset).with_options(options)
    if manifest.class_names:
        dataset.class_names = list(manifest.class_names)
    return dataset


def _read_records(
    folder: Path, shards: Sequence[Shard], part: range, interleave: bool, seed: int | None
) -> tf.data.Dataset:
    """Return the serialized examples whose numbers are in `part`, opening only the files that hold them."""
    pieces, first = [], 0
    for shard in shards:
        start, stop = max(part.start - first, 0), min(part.stop - first, shard.examples)
        if start < stop:
            pieces.append((os.fsencode(folder / shard.file), start, stop - start))
        first += shard.examples

    @_no_autograph
    def read(path: tf.Tensor, skip: tf.Tensor, take: tf.Tensor) -> tf.data.Dataset:
        records = tf.data.TFRecordDataset(path, buffer_size=_READ_AHEAD)
        return records if len(part) == first else records.skip(skip).take(take)

    paths, skips, takes = zip(*pieces, strict=True)
    files = tf.data.Dataset.from_tensor_slices(
        (list(paths), tf.constant(skips, tf.int64), tf.constant(takes, tf.int64))
    )
    if seed is not None:
        files = files.shuffle(len(pieces), seed)
    return files.interleave(read, min(len(pieces), _FILES_AT_ONCE) if interleave else 1)


def _with_length(dataset: tf.data.Dataset, length: int) -> tf.data.Dataset:
    """Declare the dataset's length. An epoch that turns out shorter raises one error, and then ends."""
    # On its own the assertion fails again at every later call, so `ignore_errors` would never get past a
    # damaged shard. A zip lets go of an input that has reached its end, with or without an error.
    return tf.data.Dataset.zip(dataset.apply(tf.data.experimental.assert_cardinality(length)))


def _chosen_split(manifest: Manifest, split: str | None) -> str:
    if split is None:
        split = next(iter(manifest.splits)) if len(manifest.splits) == 1 else "train"
    if split not in manifest.splits:
        raise PackError(f"The pack has no split {split!r}. It has: {', '.join(manifest.splits)}.")
    return split


def _structure(fields: Any, manifest: Manifest) -> Structure:
    if isinstance(fields, Mapping) and fields:
        return {"dict": {key: _structure(item, manifest) for key, item in fields.items()}}
    if isinstance(fields, tuple | list) and fields:
        return {"tuple": [_structure(item, manifest) for item in fields]}
    if fields not in (names := [field.name for field in manifest.fields]):
        raise PackError(f"The pack has no field {fields!r}. It has: {', '.join(names)}.")
    return fields


def _checked_shard(shard: tuple[int, int] | None, total: int) -> tuple[int, int]:
    if shard is None:
        return 0, 1
    if not is_integer_pair(shard, 0) or shard[0] >= shard[1]:
        raise PackError(f"shard is (index, count), with an index from 0 to count - 1, not {shard!r}.")
    if shard[1] > total:
        raise PackError(f"{counted(total, 'example')} cannot be divided among {shard[1]} workers.")
    return shard


def _checked_size(
    size: tuple[int, int] | None, batch_size: int | None, fields: Sequence[Field]
) -> tuple[int, int] | None:
    if batch_size is not None and not (isinstance(batch_size, Integral) and batch_size > 0):
        raise PackError(f"batch_size is a whole number above 0, not {batch_size!r}.")
    images = [field for field in fields if field.encoding == "image"]
    if size is None:
        if batch_size and not all(field.is_fixed for field in images):
            raise PackError(
                "The images differ in size, so they cannot be batched as they are. "
                "Pass image_size=(height, width), or pack them with --resize HEIGHTxWIDTH."
            )
        return None
    if not is_integer_pair(size, 1):
        raise PackError(f"image_size is (height, width), not {size!r}.")
    if not images:
        raise PackError("image_size applies to packed image files, and these fields hold none.")
    return int(size[0]), int(size[1])


def _check_decoder(decoder: str, augment: str | Iterable[str]) -> None:
    if decoder not in ("tensorflow", "dali"):
        raise PackError(f"decoder is 'tensorflow' or 'dali', not {decoder!r}.")
    if augment and decoder != "dali":
        raise PackError("augment needs decoder='dali'. With TensorFlow's decoder, map your own augmentation.")
