"""Read data into memory, fit it to the model's inputs, and split it."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfspeed.failures import first_line
from tfspeed.inference.data.pixels import PixelLikelihood, pixels_in
from tfspeed.inference.data.reading import BatchStream, Role
from tfspeed.inference.settings import CannotCompress
from tfspeed.report.units import counted

_LEAST_EXAMPLES = 30
_MOST_FOR_CALIBRATION = 1000
_ENOUGH_FOR_RANGES = 100


@dataclass(frozen=True)
class Examples:
    """One array for each input of the model, and one for each output if there are labels."""

    x: tuple[np.ndarray, ...]
    y: tuple[np.ndarray, ...] | None = None

    def __len__(self) -> int:
        return len(self.x[0])

    def __getitem__(self, rows: Any) -> "Examples":
        return Examples(tuple(a[rows] for a in self.x), self.y and tuple(a[rows] for a in self.y))


@dataclass(frozen=True)
class ExampleSplits:
    calibration: Examples  # sets the ranges of int8, and ranks channels
    search: Examples  # chooses the file
    final: Examples  # gives the reported scores, and may veto the choice
    training: Examples | None


@dataclass(frozen=True)
class Collected:
    """The examples that were read into memory, shuffled, and nested as they were given."""

    x: Any
    y: Any
    is_whole: bool  # False where there was more than the memory allows
    rows: np.ndarray  # each example's place in the stream
    is_images: bool  # as in BatchStream
    class_names: tuple[str, ...]

    def at(self, rows: np.ndarray) -> "Collected":
        """Return only the examples from these places of the stream, in this order."""
        if np.array_equal(rows, self.rows):
            return self
        order = np.argsort(self.rows)
        chosen = order[np.searchsorted(self.rows, rows, sorter=order)]
        x, y = keras.tree.map_structure(lambda a: None if a is None else a[chosen], (self.x, self.y))
        return replace(self, x=x, y=y, is_whole=False, rows=rows)


@dataclass(frozen=True, order=True)
class _Batch:
    priority: float  # the lowest is the first to make room
    rows: range = field(compare=False)
    bytes: int = field(compare=False)
    pair: tuple[Any, Any] = field(compare=False)


def collect(stream: BatchStream, most_bytes: int, role: Role) -> Collected:
    try:
        batches, is_whole = _sampled(stream, most_bytes, role)
    except tf.errors.OpError as error:
        raise CannotCompress(f"the {role} data cannot be read: {first_line(error)}") from error
    pairs = [batch.pair for batch in batches]
    if not any(batch.rows for batch in batches):
        raise CannotCompress(f"the {role} data is empty")
    if len({tuple(array.shape[1:] for array in _leaves(pair)) for pair in pairs}) > 1:
        raise CannotCompress(f"the {role} data's batches differ in shape: pad or resize them to one")
    places = np.concatenate([np.arange(batch.rows.start, batch.rows.stop) for batch in batches])
    count, size = len(places), sum(batch.bytes for batch in batches)
    kept = count if len(batches) > 1 else min(count, max(count * most_bytes // max(size, 1), _LEAST_EXAMPLES))
    rows = np.random.default_rng(0).permutation(count)[:kept]

    def joined(*arrays: Any) -> Any:
        return None if arrays[0] is None else (np.concatenate(arrays) if len(arrays) > 1 else arrays[0])[rows]

    x, y = keras.tree.map_structure(joined, *pairs)
    return Collected(x, y, is_whole and kept == count, places[rows], stream.is_images, stream.class_names)


def _sampled(stream: BatchStream, most_bytes: int, role: Role) -> tuple[list[_Batch], bool]:
    """Return as many batches as fit, from all over since data may be sorted, and whether that is all."""
    rng, heap = np.random.default_rng(0), list[_Batch]()
    read = read_bytes = held = 0
    # The highest priority that has lost its place, so that less memory keeps a subset of the same batches.
    threshold = 0.0
    for given in stream.batches:
        if read_bytes > most_bytes * stream.most_read:
            threshold = 1
            break
        pair = _pair(given, role)
        lengths = {len(array) if array.ndim else 0 for array in _leaves(pair)}
        if len(lengths) > 1:
            raise CannotCompress(f"the {role} data's arrays differ in length: {sorted(lengths)}")
        # Small integers may yet become floats.
        size = sum(array.size * max(array.itemsize, 4) for array in _leaves(pair))
        priority = 1 / (read + 1) if stream.most_read == 1 else rng.random()
        batch = _Batch(priority, range(read, read + sum(lengths)), size, pair)
        read, read_bytes = batch.rows.stop, read_bytes + size
        if priority > threshold:
            heapq.heappush(heap, batch)
            held += size
        while heap and held - heap[0].bytes > most_bytes:
            evicted = heapq.heappop(heap)
            threshold, held = evicted.priority, held - evicted.bytes
    return sorted(heap, key=lambda batch: batch.rows.start), not threshold


def _leaves(structure: Any) -> list[np.ndarray]:
    return [leaf for leaf in keras.tree.flatten(structure) if leaf is not None]


def _pair(batch: Any, role: Role) -> tuple[Any, Any]:
    if isinstance(batch, tuple) and len(batch) > 2 and batch[2] is not None:
        raise CannotCompress(
            f"the {role} data must be x or (x, y), with no sample weights; give several inputs as a list "
            "or a dict"
        )
    x, y = (*batch, None)[:2] if isinstance(batch, tuple) else (batch, None)
    return _as_arrays(x), _as_arrays(y)


def _as_arrays(given: Any) -> Any:
    if isinstance(given, Mapping):
        return {key: _as_arrays(item) for key, item in given.items()}
    # A list of numbers is one array, and a list of arrays is several.
    first = given[0] if isinstance(given, list | tuple) and given else None
    if isinstance(first, Mapping) or len(getattr(first, "shape", ())) > 0:
        return [_as_arrays(item) for item in given]
    return None if given is None else np.asarray(given)


def specs_for(x: Any) -> Any:
    """Derive input specs from the data, for a model that declares none."""
    specs = [
        tf.TensorSpec(
            (None, *array.shape[1:]),
            "float32" if array.dtype == np.float64 or _is_pixels(array) else tf.as_dtype(array.dtype),
            "_".join(["input", *map(str, path)]) if not isinstance(x, dict) else "_".join(map(str, path)),
        )
        for path, array in keras.tree.flatten_with_path(x)
    ]
    return keras.tree.pack_sequence_as(x, specs)


def _is_pixels(array: np.ndarray) -> bool:
    pixels = pixels_in([array], is_images=False) if array.ndim > 2 and array.dtype.kind in "iu" else None
    return array.dtype == np.uint8 or (pixels is not None and pixels.likelihood == PixelLikelihood.IMAGE)


def as_inputs(x: Any, structure: Any) -> list[np.ndarray]:
    """Return the arrays in the order and shapes of the model's inputs, still in the data's dtypes."""
    specs = keras.tree.flatten(structure)
    names = [spec.name for spec in specs]
    if isinstance(structure, dict) and len(specs) > 1 and not isinstance(x, dict):
        raise CannotCompress(
            f"the model takes its inputs by name, so the data must too: {', '.join(structure)}"
        )
    if isinstance(structure, dict) and isinstance(x, dict) and x.keys() >= structure.keys():
        x = keras.tree.flatten({key: x[key] for key in structure})
    arrays = _in_order(x, names, "input")
    return [_shaped(array, spec) for array, spec in zip(arrays, specs, strict=True)]


def in_dtypes(arrays: Sequence[np.ndarray], specs: Sequence[Any], is_images: bool) -> tuple[np.ndarray, ...]:
    return tuple(_cast(array, spec, is_images) for array, spec in zip(arrays, specs, strict=True))


def as_labels(y: Any, names: Sequence[str]) -> tuple[np.ndarray, ...] | None:
    if y is None:
        return None
    arrays = _in_order(y, names, "output")
    if any(array.dtype.kind not in "biuf" for array in arrays):
        raise CannotCompress("the labels must be numbers, as they were for training")
    return tuple(arrays)


def _in_order(given: Any, names: Sequence[str], side: str) -> list[np.ndarray]:
    if isinstance(given, dict) and given.keys() >= set(names):
        return [given[name] for name in names]
    arrays = _leaves(given)
    if len(arrays) != len(names) or (isinstance(given, dict) and len(names) > 1):
        has = ", ".join(given) if isinstance(given, dict) else counted(len(arrays), "array")
        raise CannotCompress(f"the model's {side}s are {', '.join(names)}, and for them the data has {has}")
    return arrays


def _shaped(array: np.ndarray, spec: Any) -> np.ndarray:
    if spec.dtype == tf.string or array.dtype.kind not in "biuf":
        raise CannotCompress(
            f"the input {spec.name!r} is not numbers: LiteRT cannot look up text, so compress the model that "
            "comes after the tokenizer or lookup"
        )
    wanted = spec.shape[1:]
    if array.ndim == len(wanted) and wanted[-1] == 1:
        array = array[..., None]
    elif array.ndim == len(wanted) + 2 and array.shape[-1] == 1:
        array = array[..., 0]
    if not wanted.is_compatible_with(array.shape[1:]):
        raise CannotCompress(
            f"the input {spec.name!r} takes examples of shape {tuple(wanted)}, "
            f"and the data's are {array.shape[1:]}"
        )
    if not np.isfinite(array).all():
        raise CannotCompress(f"the data for the input {spec.name!r} holds NaN or infinity")
    return array


def _cast(array: np.ndarray, spec: Any, is_images: bool) -> np.ndarray:
    if is_images and array.dtype.kind == "f" and not spec.dtype.is_floating:
        array = np.round(array)  # resizing leaves fractions
    fitted = array.astype(spec.dtype.as_numpy_dtype, copy=False)
    if not spec.dtype.is_floating and not np.array_equal(fitted, array):
        raise CannotCompress(
            f"the input {spec.name!r} is {spec.dtype.name}, which cannot hold the data's values"
        )
    return fitted


def split(held_out: Examples, training: Examples | None) -> ExampleSplits:
    """Split the data so that no example does more than one of calibrating, choosing and confirming."""
    if len(held_out) < _LEAST_EXAMPLES:
        raise CannotCompress(
            f"the held-out data has only {counted(len(held_out), 'example')}: give at least "
            f"{_LEAST_EXAMPLES}, and thousands to measure accuracy to one point"
        )
    wanted = min(max(len(held_out) // 10, _ENOUGH_FOR_RANGES), _MOST_FOR_CALIBRATION, len(held_out) // 3)
    first = 0 if training else wanted
    middle = (first + len(held_out)) // 2
    calibration = training[:_MOST_FOR_CALIBRATION] if training else held_out[:first]
    return ExampleSplits(replace(calibration, y=None), held_out[first:middle], held_out[middle:], training)


def overlap(held_out: Examples, training: Examples) -> int:
    """Count the held-out examples that are also in the training data."""

    def keys(examples: Examples) -> list[int]:
        return [hash(tuple(part.tobytes() for part in row)) for row in zip(*examples.x, strict=True)]

    trained = set(keys(training))
    return sum(key in trained for key in keys(held_out))
