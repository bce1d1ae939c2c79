"""Parse serialized examples into tensors. This must read what any earlier release wrote."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tfspeed.records.format.manifest import Field, Structure

Values = dict[str, tf.Tensor]  # by field


def parse(serialized: tf.Tensor, fields: Sequence[Field]) -> Values:
    """Parse one example, or a batch if no field's shape is open. Images stay encoded."""
    features = {field.key: _feature(field) for field in fields}
    features |= {field.shape_key: _any_number_of(tf.int64) for field in fields if field.stores_shape}
    if serialized.shape.rank == 0:
        stored = tf.io.parse_single_example(serialized, features)
    else:
        stored = tf.io.parse_example(serialized, features)
    return {field.name: _restore_tensor(field, stored, serialized.shape) for field in fields}


def decode_images(fields: Sequence[Field], size: tuple[int, int] | None, values: Values) -> Values:
    return values | {f.name: _decode_image(values[f.name], f, size) for f in fields if f.encoding == "image"}


def _decode_image(encoded: tf.Tensor, field: Field, size: tuple[int, int] | None) -> tf.Tensor:
    assert field.shape is not None
    # This op tells JPEG from PNG by itself. The accurate DCT is the one that Pillow and DALI use too.
    image = tf.io.decode_jpeg(encoded, channels=field.shape[-1], dct_method="INTEGER_ACCURATE")
    image = tf.ensure_shape(image, field.shape)
    if size is None or size == field.shape[:2]:
        return image
    if field.is_mask:
        return tf.image.resize(image, size, "nearest")
    return tf.cast(tf.image.resize(image, size) + 0.5, tf.uint8)


def assemble(structure: Structure, values: Mapping[str, tf.Tensor]) -> Any:
    """Return the element that has this structure, made of the fields' values."""
    match structure:
        case str():
            return values[structure]
        case {"dict": items}:
            return {key: assemble(item, values) for key, item in items.items()}
        case {"tuple": items}:
            return tuple(assemble(item, values) for item in items)
        case {"ragged": [flat, *splits]}:
            nested = [values[name] for name in splits]
            return tf.RaggedTensor.from_nested_row_splits(values[flat], nested, validate=False)
        case {"sparse": parts}:
            return tf.SparseTensor(*(values[name] for name in parts))
    return None


def _any_number_of(dtype: tf.DType | str) -> tf.io.FixedLenSequenceFeature:
    return tf.io.FixedLenSequenceFeature((), tf.as_dtype(dtype), allow_missing=True)


def _feature(field: Field) -> tf.io.FixedLenFeature | tf.io.FixedLenSequenceFeature:
    if field.encoding != "list":
        return tf.io.FixedLenFeature((), tf.string)
    if field.is_fixed:
        return tf.io.FixedLenFeature(field.shape, tf.as_dtype(field.list_dtype))
    return _any_number_of(field.list_dtype)


def _restore_tensor(field: Field, stored: Mapping[str, tf.Tensor], batch: tf.TensorShape) -> tf.Tensor:
    value = stored[field.key]
    if field.encoding == "image":
        return value
    if field.encoding == "raw":
        value = tf.io.decode_raw(value, tf.as_dtype(field.dtype))
    elif field.is_fixed:
        return tf.cast(value, field.dtype)
    else:
        value = tf.cast(value, field.dtype)
    if field.shape is None or field.stores_shape:
        value = tf.reshape(value, stored[field.shape_key])
    else:
        value = tf.reshape(value, [-1] * batch.rank + [size or -1 for size in field.shape])
    return tf.ensure_shape(value, batch.concatenate(field.shape))
