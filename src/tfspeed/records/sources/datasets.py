"""Read any finite tf.data.Dataset. Each tensor of its elements becomes a field."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from tfspeed.internals.data import datasets as internals
from tfspeed.records.format.manifest import Field, PackError, Structure
from tfspeed.records.sources.options import Options
from tfspeed.records.sources.source import PackSource, Row, SourceSplit, tensor_field
from tfspeed.report.parts.pack import Note

_BLOCK_VALUES, _BLOCK_ROWS = 2**18, 256


def read_datasets(splits: Mapping[str, tf.data.Dataset], options: Options) -> PackSource:
    options.allow_only("a tf.data.Dataset")
    for name, dataset in splits.items():
        if not isinstance(name, str) or not re.fullmatch(r"[a-z0-9_-]+", name) or name == "all":
            raise PackError(f"A split is named with lower-case letters, digits, - and _, not {name!r}.")
        if internals.is_endless(dataset):
            raise PackError(f"The dataset for {name} never ends. Remove its repeat(), or add a take().")
    first, *others = splits.values()
    if any(other.element_spec != first.element_spec for other in others):
        raise PackError("All splits must have the same element_spec.")
    structure, fields, _ = flatten_dataset(first)
    notes = []
    if isinstance(first.element_spec, tuple) and all(f.shape and f.shape[0] is None for f in fields):
        why = "may be batched, and each element is one example. If so, call unbatch() first"
        notes.append(Note("noted", "looks-batched", "the dataset", why))
    return PackSource(
        fields,
        structure,
        {name: split_of(dataset) for name, dataset in splits.items()},
        # Nothing tells whether a second reading gives the same elements, so a killed run cannot carry on.
        identity=None,
        class_names=tuple(map(str, getattr(first, "class_names", None) or ())),
        notes=notes,
    )


def flatten_dataset(dataset: tf.data.Dataset) -> tuple[Structure, tuple[Field, ...], tf.data.Dataset]:
    """Return the elements' structure, their fields, and a dataset that gives a dict of those fields."""
    structure: Structure = None
    tensors: dict[str, tf.Tensor] = {}

    def flatten(*parts: Any) -> dict[str, tf.Tensor]:
        nonlocal structure
        tensors.clear()
        element = parts if type(dataset.element_spec) is tuple else parts[0]
        structure = _flatten_value(element, (), tensors)
        return dict(tensors)

    flat = dataset.map(tf.autograph.experimental.do_not_convert(flatten))
    specs = {name: flat.element_spec[name] for name in tensors}
    fields = tuple(
        tensor_field(name, spec.dtype.name, None if spec.shape.rank is None else tuple(spec.shape))
        for name, spec in specs.items()
    )
    for field in fields:
        if field.stores_shape and (taken := {field.key, field.shape_key} & tensors.keys()):
            raise PackError(
                f"{min(taken)!r} is where the open shape of {field.name!r} is stored. Rename one."
            )
    return structure, fields, flat


def split_of(dataset: tf.data.Dataset) -> SourceSplit:
    length = int(dataset.cardinality())
    _, fields, flat = flatten_dataset(dataset)
    return SourceSplit(length if length >= 0 else None, partial(_rows, flat, fields))


def _flatten_value(value: Any, path: tuple[str, ...], tensors: dict[str, tf.Tensor]) -> Structure:
    """Add the value's tensors to `tensors`, named by their paths, and return its structure."""

    def each(parts: Mapping[str, Any]) -> dict[str, Structure]:
        return {key: _flatten_value(part, (*path, key), tensors) for key, part in parts.items()}

    name = "/".join(path) or "value"
    match value:
        case None:
            return None
        case tf.Tensor() if name in tensors:
            raise PackError(f"Two parts of an element would both be stored as {name!r}. Rename one.")
        case tf.Tensor():
            tensors[name] = value
            return name
        case tf.RaggedTensor():
            splits = {f"row_splits_{level}": part for level, part in enumerate(value.nested_row_splits)}
            return {"ragged": list(each({"flat_values": value.flat_values, **splits}).values())}
        case tf.SparseTensor():
            parts = {"indices": value.indices, "values": value.values, "dense_shape": value.dense_shape}
            return {"sparse": list(each(parts).values())}
        case Mapping() if all(isinstance(key, str) for key in value):
            return {"dict": each(value)}
        case tuple():
            return {"tuple": list(each({str(number): part for number, part in enumerate(value)}).values())}
    raise PackError(
        f"{name} is a {type(value).__name__}. Pack tensors, in tuples and in dicts with text keys."
    )


def _rows(flat: tf.data.Dataset, fields: Sequence[Field], start: int) -> Iterator[Row]:
    # Handing an element to Python costs more than making a small one, so those go in blocks. Strings can be
    # whole files, and count as large.
    block = 1
    if all(field.is_fixed for field in fields):
        sizes = (
            math.prod(filter(None, field.shape or ())) * (2**13 if field.dtype == "string" else 1)
            for field in fields
        )
        block = max(min(_BLOCK_VALUES // sum(sizes), _BLOCK_ROWS), 1)
    number = start
    for values in flat.skip(start).batch(block).prefetch(2).as_numpy_iterator():
        for row in zip(*values.values(), strict=True):
            yield Row(f"example {number}", dict(zip(values, row, strict=True)))
            number += 1
