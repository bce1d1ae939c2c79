"""Read a dataset, or Keras's batches of arrays, without making the inputs whose features are kept."""

import math
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfspeed.compiler.analysis import facts
from tfspeed.compiler.analysis.caching.identity import identity
from tfspeed.compiler.analysis.target import TargetMachine
from tfspeed.compiler.backend.allocator import Allocator
from tfspeed.compiler.backend.emit import replay
from tfspeed.compiler.backend.lower import lower_checked
from tfspeed.compiler.frontend.lift import lift
from tfspeed.compiler.ir import Function, Value
from tfspeed.internals.data import datasets
from tfspeed.internals.graph import flat_calls, graphs
from tfspeed.internals.keras import keras_models, readers
from tfspeed.machine import cpu
from tfspeed.optimized.seed_uses import SeedUses, seeds_of
from tfspeed.refusal import Refusal
from tfspeed.runtime.cache import files
from tfspeed.training.frozen.batches import (
    Absent,
    LightBatch,
    LightSource,
    digest,
    hashed_bytes_a_second,
    row_names,
)
from tfspeed.training.frozen.on_tensorflow.deferral import Deferral, defer, why_always_new

_DECODING_SECONDS = 1e-3  # of a core, for a file


class PipelineSurvey:
    """Tells what can be known of a reader's batches before any is read."""

    def __init__(self, reader: readers.KerasReader) -> None:
        self._reader, self._lifted = reader, None if reader.dataset is None else lift(reader.dataset)

    def why_always_new(self) -> Refusal | None:
        return None if self._lifted is None else why_always_new(self._lifted.root)

    def first_batch(self) -> Any:
        """Return a batch of absent parts with the shapes of the first one, or None if those are not known."""
        spec, rows = self._reader.spec, self._reader.rows_of_arrays
        if self._lifted is not None and self._reader.batches != 1:
            rows = facts.batch_size(self._lifted.root)
        parts = datasets.flat_specs(spec)
        is_dense = all(
            isinstance(p, tf.TensorSpec) or not datasets.flat_specs(p) for p in tf.nest.flatten(spec)
        )
        if not (is_dense and all(part.shape.rank and part.shape[1:].is_fully_defined() for part in parts)):
            return None
        if (rows := parts[0].shape[0] or rows) is None:
            return None
        return _Element(spec).nested(rows, {})

    def light_source(self, wanted: Sequence[int]) -> LightSource | None:
        """Return a source in which the flat parts at `wanted` are absent, if that spares any work."""
        if (of_arrays := self._reader.dataset_of_arrays) is not None:
            return _GatheredArrays(of_arrays, wanted)
        if self._lifted is None or (deferral := defer(self._lifted.root, wanted)) is None:
            return None
        # Keys as large as the input cost as much to hash, and the pipeline would no longer make it ahead.
        if _bytes_in(deferral.work.arguments) >= _bytes_in((deferral.finish or deferral.work).results):
            return None
        try:
            light = lower_checked(deferral.light, self._lifted, Allocator())
        except Refusal:
            return None
        return _DeferredMaps(self._reader.dataset, light, deferral, wanted)


def _bytes_in(values: Sequence[Value]) -> int:
    """Return the size of one example's values. Text counts for nothing, and so does an axis for the batch."""
    shapes = (
        (value, [size or 1 for size in value.shape or ()]) for value in values if value.dtype != tf.string
    )
    return sum(math.prod(shape) * value.dtype.size for value, shape in shapes)


class _Element:
    """Nests the flat parts of a batch as the script's dataset does."""

    def __init__(self, spec: Any) -> None:
        self._spec, self._is_given = spec, [isinstance(part, tf.TensorSpec) for part in tf.nest.flatten(spec)]
        self._parts = [(tuple(p.shape[1:]), p.dtype.as_numpy_dtype) for p in datasets.flat_specs(spec)]

    def nested(self, rows: int, present: Mapping[int, Any]) -> Any:
        if keras.backend.backend() != "tensorflow":
            present = {position: np.asarray(part) for position, part in present.items()}
        parts = (
            present[position] if position in present else Absent((rows, *shape), dtype, position)
            for position, (shape, dtype) in enumerate(self._parts)
        )
        return tf.nest.pack_sequence_as(
            self._spec, [next(parts) if given else None for given in self._is_given]
        )


@dataclass(frozen=True)
class _UnmadeBatch:
    value: Any
    names: Callable[[int], list[bytes]]
    make: Callable[[Sequence[int]], Mapping[int, Any]]


class _GatheredArrays:
    """Reads only the indices of Keras's batches. Each row of the arrays is hashed once."""

    def __init__(self, dataset: tf.data.Dataset, wanted: Sequence[int]) -> None:
        self._arrays = keras_models.arrays_in(dataset)[0]
        self._rows = readers.rows_to_gather(dataset).with_options(dataset.options())
        self._element = _Element(dataset.element_spec)
        self._names = {position: dict[int, bytes]() for position in wanted}
        self.seconds = 0.0

    def batches(self) -> Iterator[LightBatch]:
        return map(self._batch, map(np.asarray, datasets.iterator(self._rows)))

    def _batch(self, indices: np.ndarray) -> Any:
        def names(position: int) -> list[bytes]:
            known, wanted = self._names[position], indices.tolist()
            if new := [index for index in wanted if index not in known]:
                known.update(zip(new, row_names(self._gathered(position, np.array(new))), strict=True))
            return [known[index] for index in wanted]

        def make(rows: Sequence[int]) -> dict[int, Any]:
            return {position: self._gathered(position, indices[list(rows)]) for position in self._names}

        present = {
            at: self._gathered(at, indices) for at in range(len(self._arrays)) if at not in self._names
        }
        return _UnmadeBatch(self._element.nested(len(indices), present), names, make)

    def _gathered(self, position: int, indices: np.ndarray) -> tf.Tensor:
        # Keras's copy may lie on either device, and must not cross the bus as a whole.
        with tf.device(self._arrays[position].device):
            return tf.raw_ops.Gather(params=self._arrays[position], indices=indices)


class _DeferredMaps:
    """Reads a light pipeline. An example is named by the work, its keys and the contents of its files."""

    def __init__(
        self, written: tf.data.Dataset, light: tf.data.Dataset, deferral: Deferral, wanted: Sequence[int]
    ) -> None:
        self._light = datasets.with_spec(light, tuple(datasets.flat_specs(light.element_spec)))
        self._deferral, self._wanted, self._element = deferral, wanted, _Element(written.element_spec)
        # No other iterator that shares these seeds can be read again to change over to a faster form.
        self._seed_uses = SeedUses(seeds_of(written))
        functions = filter(None, (deferral.work, deferral.finish))
        work = " ".join(identity(function) or str(uuid.uuid4()) for function in functions)
        self._names = {position: digest(f"{work} {at}".encode()) for at, position in enumerate(wanted)}
        self._reads = [op for op in deferral.work.ops if op.type == "ReadFile"]
        self._file_names = [deferral.work.arguments.index(op.inputs[0]) for op in self._reads]
        self._files = _FileContents()
        self.seconds = len(self._reads) * _DECODING_SECONDS / cpu.usable_cores()
        self.seconds -= _bytes_in(deferral.work.arguments) / hashed_bytes_a_second()

    def batches(self) -> Iterator[LightBatch]:
        self._seed_uses.note_use()
        return map(self._batch, datasets.iterator(self._light))

    def _batch(self, light: Sequence[tf.Tensor]) -> Any:
        self._seed_uses.note_use()
        keys = [np.asarray(light[position]) for position in self._deferral.keys]
        read: dict[bytes, bytes] = {}  # the files of this batch, so that the bytes that are named are decoded

        def names(position: int) -> list[bytes]:
            columns = (
                self._files.digests(key, read) if at in self._file_names else row_names(key)
                for at, key in enumerate(keys)
            )
            return [b"".join((self._names[position], *row)) for row in zip(*columns, strict=True)]

        def make(rows: Sequence[int]) -> dict[int, Any]:
            chosen = [key[list(rows)] for key in keys]
            contents = [self._files.contents(chosen[at], read) for at in self._file_names]
            with tf.device("/CPU:0"):
                made = flat_calls.call(self._making, [*chosen, *contents])
            return dict(zip(self._wanted, made, strict=True))

        present = {old: light[new] for old, new in self._deferral.others.items()}
        return _UnmadeBatch(self._element.nested(len(keys[0]), present), names, make)

    @cached_property
    def _making(self) -> Any:
        work, finish = self._deferral.work, self._deferral.finish
        arguments = (*work.arguments, *(op.outputs[0] for op in self._reads))
        body = Function(arguments, tuple(op for op in work.ops if op not in self._reads), work.results)

        def make(*batches: tf.Tensor) -> Sequence[tf.Tensor]:
            specs = [value.spec for value in body.results]
            made = graphs.for_each_at_once(lambda *example: replay(body, example), batches, specs)
            return made if finish is None else replay(finish, made)

        return _on_the_cpu(make, [tf.TensorSpec([None, *value.shape], value.dtype) for value in arguments])


def _on_the_cpu(body: Callable[..., Sequence[tf.Tensor]], specs: Sequence[tf.TensorSpec]) -> Any:
    def deferred_maps(*batches: tf.Tensor) -> list[tf.Tensor]:
        with tf.device("/CPU:0"):
            return list(body(*batches))

    return tf.function(deferred_maps, specs, autograph=False).get_concrete_function()


class _FileContents:
    """Names files with their contents, and reads one again only if its stamp does not prove it unchanged."""

    def __init__(self) -> None:
        self._known: dict[bytes, tuple[int, bytes]] = {}  # a file's stamp and digest

    def digests(self, names: np.ndarray, read: dict[bytes, bytes]) -> list[bytes]:
        known = [self._known.get(name, (files.NO_STAMP, b"")) for name in names]
        entries = np.array([(0, 0, stamp) for stamp, _ in known], np.int64)
        if not files.unchanged(names, entries):
            stamps, contents = files.stamps(names, entries, TargetMachine.file_settle_seconds)
            unstamped = stamps == files.NO_STAMP
            contents[unstamped, 0] = self._read(names[unstamped])
            for row in np.flatnonzero(unstamped | (stamps != entries[:, 2])):
                read[names[row]] = contents[row, 0]
                self._known[names[row]] = int(stamps[row]), digest(names[row], contents[row, 0])
        return [self._known[name][1] for name in names]

    def contents(self, names: np.ndarray, read: dict[bytes, bytes]) -> np.ndarray:
        unread = np.array([name for name in names if name not in read], object)
        read.update(zip(unread, self._read(unread), strict=True))
        return np.array([read[name] for name in names], object)

    def _read(self, names: np.ndarray) -> Sequence[bytes]:
        with tf.device("/CPU:0"):
            return flat_calls.call(self._reading, [names])[0].numpy() if len(names) else ()

    @cached_property
    def _reading(self) -> Any:
        def read(names: tf.Tensor) -> Sequence[tf.Tensor]:
            spec = tf.TensorSpec([], tf.string)
            return graphs.for_each_at_once(lambda name: [tf.io.read_file(name)], [names], [spec])

        return _on_the_cpu(read, [tf.TensorSpec([None], tf.string)])
