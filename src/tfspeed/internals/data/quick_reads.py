"""Read an iterator's next element in half of Python's time, which counts where an element takes 0.2 ms.

TensorFlow switches the executor for each read, checks again the shapes that its kernel has checked, and
works the element's structure out anew.
"""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops.iterator_ops import OwnedIterator
from tensorflow.python.eager import context
from tensorflow.python.ops import gen_dataset_ops

_Packer = Callable[[Sequence[tf.Tensor]], Any]


def next_element(iterator: OwnedIterator) -> Any:
    """Return what `OwnedIterator._next_internal` would, or raise what it would."""
    now = context.context()
    if not now.executing_eagerly() or now.is_async():
        return OwnedIterator._next_internal(iterator)
    if (reading := vars(iterator).get("_tfspeed_reading")) is None:
        shapes = [
            None if shape.rank is None else [-1 if n is None else n for n in shape]
            for shape in iterator._flat_output_shapes
        ]
        reading = vars(iterator)["_tfspeed_reading"] = _packer(iterator._element_spec, []), shapes
    pack, shapes = reading
    if pack is None:
        return OwnedIterator._next_internal(iterator)
    return pack(
        gen_dataset_ops.iterator_get_next(iterator._iterator_resource, iterator._flat_output_types, shapes)
    )


def _packer(spec: Any, earlier: list[object]) -> _Packer | None:
    """Return a function that gives flat tensors this structure, if it has only plain tuples and dicts."""
    if type(spec) is tf.TensorSpec:
        earlier.append(spec)
        return itemgetter(len(earlier) - 1)
    if type(spec) not in (tuple, dict):
        return None
    keys = list(spec if type(spec) is dict else range(len(spec)))
    found = {key: pack for key in sorted(keys) if (pack := _packer(spec[key], earlier)) is not None}
    if len(found) < len(keys):
        return None
    packers = [(key, found[key]) for key in keys]
    if type(spec) is dict:
        return lambda parts: {key: pack(parts) for key, pack in packers}
    return lambda parts: tuple([pack(parts) for _, pack in packers])
