"""Serialize a source's rows as tf.train.Examples."""

import collections
import itertools
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tfspeed.machine.cpu import allowed_cores
from tfspeed.records.format.manifest import Field
from tfspeed.records.sources.options import Options
from tfspeed.records.sources.source import PackSource, Row
from tfspeed.records.writing.images import Prepared, prepare_all
from tfspeed.refusal import Refusal
from tfspeed.report.parts.pack import Note

# Finished tasks wait in memory, so those of whole photos are short.
_RESIZED_PER_TASK, _WHOLE_PER_TASK = 16, 4
_MOST_THREADS = 32


@dataclass(frozen=True)
class Encoded:
    record: bytes | None  # None for a row that is left out
    notes: tuple[Note, ...] = ()
    images: tuple[tuple[str, Prepared], ...] = ()  # by field


def encode_all(
    rows: Iterator[Row | Note], source: PackSource, options: Options
) -> Generator[Encoded, None, None]:
    """Yield the rows' examples in order. Images are prepared in threads, since codecs release the GIL."""
    if not any(field.encoding == "image" for field in source.fields):
        yield from (_encode_row(row, source.fields, iter(())) for row in rows)
        return
    # One thread more than cores, to work while another waits for the disk.
    threads = min(len(allowed_cores()) + 1, _MOST_THREADS)
    per_task = _RESIZED_PER_TASK if options.resize else _WHOLE_PER_TASK
    started: collections.deque[Future[list[Encoded]]] = collections.deque()
    pool = ThreadPoolExecutor(threads, "tfspeed-pack")
    try:
        while chunk := list(itertools.islice(rows, per_task)):
            started.append(pool.submit(encode, chunk, source, options))
            if len(started) > 2 * threads:
                yield from started.popleft().result()
        while started:
            yield from started.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def encode(rows: Sequence[Row | Note], source: PackSource, options: Options) -> list[Encoded]:
    fields = [field for field in source.fields if field.encoding == "image"]
    files = [(row.values[field.name], field) for row in rows if isinstance(row, Row) for field in fields]
    prepared = prepare_all(files, options, source.turn_upright)
    return [_encode_row(row, source.fields, prepared) for row in rows]


def _encode_row(row: Row | Note, fields: Sequence[Field], upcoming: Iterator[Prepared | Refusal]) -> Encoded:
    """Serialize one row, taking its images from `upcoming`."""
    if isinstance(row, Note):
        return Encoded(None, (row,))
    images = {field.name: next(upcoming) for field in fields if field.encoding == "image"}
    example, notes = tf.train.Example(), []
    features = example.features.feature
    prepared: list[tuple[str, Prepared]] = []
    for field in fields:
        if field.encoding != "image":
            _store(row.values[field.name], field, features)
            continue
        image, name = images[field.name], f"{row.name} ({field.name})" if prepared else row.name
        if isinstance(image, Refusal):
            return Encoded(None, (Note("left out", image.code, name, image.reason),))
        features[field.key].bytes_list.value.append(image.data)
        notes += [Note("converted", code, name, what) for code, what in image.changes.items()]
        prepared.append((field.name, image))
    return Encoded(example.SerializeToString(deterministic=True), tuple(notes), tuple(prepared))


def _store(value: Any, field: Field, features: Any) -> None:
    feature = features[field.key]
    if field.stores_shape:
        features[field.shape_key].int64_list.value.extend(np.shape(value))
    if field.encoding == "raw":
        feature.bytes_list.value.append(np.asarray(value, tf.as_dtype(field.dtype).as_numpy_dtype).tobytes())
    elif field.dtype == "string":
        # Not through NumPy's own string types, which drop trailing zero bytes.
        texts = [value] if isinstance(value, str | bytes) else value.ravel().tolist()
        feature.bytes_list.value.extend(text.encode() if isinstance(text, str) else text for text in texts)
    elif field.dtype == "float32":
        feature.float_list.value.append(value)
    elif isinstance(value, int):
        feature.int64_list.value.append(int(value))
    else:
        feature.int64_list.value.extend(np.asarray(value).astype(np.int64).ravel().tolist())
