"""Nest the tensors of a dataset's element quickly. TensorFlow takes as long for that as for a small step."""

from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.data.util import structure
from tensorflow.python.framework.ops import EagerTensor

from tfspeed.internals.patches import Original


class _NotPlain(Exception):
    """The element holds something else than dense tensors in tuples and dicts."""


def patches() -> Iterator[tuple[Any, str, Any]]:
    yield structure, "from_compatible_tensor_list", _element


def _element(original: Original, element_spec: Any, tensor_list: Sequence[Any]) -> Any:
    if type(tensor_list) is list:
        left = tensor_list[::-1]
        try:
            element = _nested(element_spec, left)
        except _NotPlain:
            pass
        else:
            if not left:
                return element
    return original(element_spec, tensor_list)


def _nested(spec: Any, left: list[Any]) -> Any:
    """Return the element of this spec, made of the last tensors that are left."""
    kind = type(spec)
    if kind is tf.TensorSpec and left and type(tensor := left.pop()) is EagerTensor:
        sizes, wanted = tensor._shape_tuple(), spec.shape._dims
        if wanted is None or (len(sizes) == len(wanted) and all(map(_fits, sizes, wanted))):
            return tensor
    elif kind is tuple:
        return tuple([_nested(part, left) for part in spec])
    elif kind is dict and all(type(key) is str for key in spec):
        parts = {key: _nested(spec[key], left) for key in sorted(spec)}
        return {key: parts[key] for key in spec}
    raise _NotPlain


def _fits(size: int, wanted: int | None) -> bool:
    return wanted is None or size == wanted
