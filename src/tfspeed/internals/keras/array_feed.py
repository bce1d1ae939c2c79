"""Hand Keras the batches of small arrays, without the tf.data pipeline that it builds for each call.

`fit`, `evaluate` and `predict` accept a data adapter as `x`, and then only iterate over what its
`get_tf_dataset` returns. So all the rest of those calls is Keras's own code.
"""

import functools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.trainers.data_adapters import array_slicing
from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter
from tensorflow.python.data.ops import debug_mode
from tensorflow.python.data.ops.iterator_ops import OwnedIterator
from tensorflow.python.eager import context
from tensorflow.python.framework import config, ops

from tfspeed.internals.data import datasets

ARRAY_TYPES = (np.ndarray, ops.EagerTensor)
# A later Keras may cut or shuffle its batches in another way.
_IS_KNOWN_KERAS = keras.__version__.startswith(tuple(f"3.{minor}." for minor in range(7, 17)))
# Earlier versions read the iterator inside the step's graph, and shuffle by TensorFlow's global seed.
_IS_KERAS_3_16 = keras.__version__.startswith("3.16.")


def is_supported() -> bool:
    """Return whether Keras, as it is now set up, makes the batches that an `ArrayFeed` makes."""
    return (
        _IS_KNOWN_KERAS
        and keras.backend.backend() == "tensorflow"
        and keras.distribution.distribution() is None
        and not getattr(keras.config, "max_steps_per_epoch", bool)()  # new in Keras 3.10
        and tf.executing_eagerly()
        and not (tf.config.functions_run_eagerly() or debug_mode.DEBUG_MODE)
        # An unseeded shuffle is then an error, for Keras to raise.
        and not (config.is_op_determinism_enabled() and _shuffles_unseeded())
    )


class ArrayFeed(ArrayDataAdapter):
    """Takes and checks the arguments of Keras's adapter, and gives the same batches."""

    def __init__(self, needs_tf_iterator: bool, **arguments: Any) -> None:
        """Only Keras's own functions for single steps are known to take a Python iterator too."""
        super().__init__(**arguments)
        self._batches = _Batches(self, needs_tf_iterator or not _IS_KERAS_3_16)

    def get_tf_dataset(self) -> "_Batches":
        return self._batches


class _Batches:
    """Stands in for Keras's dataset. Each iterator is an epoch."""

    def __init__(self, adapter: ArrayDataAdapter, as_tf_iterator: bool) -> None:
        self._rows, self._batch_size = adapter._num_samples, int(adapter._batch_size)
        self._as_tf_iterator = as_tf_iterator
        self._structure = keras.tree.lists_to_tuples(_with_floatx(adapter._inputs))
        # Like Keras's, these are copies: a callback that edits the script's arrays changes no batch.
        self._arrays = [np.asarray(part).copy() for part in tf.nest.flatten(self._structure)]
        self._every_epoch = None
        if not adapter._shuffle or self._rows == 1:
            self._every_epoch = self._epoch(slice(None))
        elif not _shuffles_unseeded():
            seed = None if _IS_KERAS_3_16 else int(context.global_seed())
            self._every_epoch = self._epoch(_keras_order(self._rows, seed))

    def __iter__(self) -> Iterator[Any]:
        if (epoch := self._every_epoch) is None:
            epoch = self._epoch(np.random.default_rng().permutation(self._rows))
        if not self._as_tf_iterator:
            return iter(epoch)
        with ops.colocate_with(epoch._variant_tensor):
            return OwnedIterator(epoch)

    @functools.cached_property
    def element_spec(self) -> Any:
        rows = None if self._rows % self._batch_size else self._batch_size
        specs = [tf.TensorSpec([rows, *array.shape[1:]], array.dtype) for array in self._arrays]
        return tf.nest.pack_sequence_as(self._structure, specs)

    def _inputs(self) -> list[tf.data.Dataset]:
        """Return the dataset of the whole arrays, which `arrays_in` looks for among Keras's."""
        return [tf.data.Dataset.from_tensors(tf.nest.pack_sequence_as(self._structure, self._arrays))]

    def _epoch(self, order: np.ndarray | slice) -> Any:
        arrays = [array[order] for array in self._arrays]
        if self._as_tf_iterator:
            return _in_batches(arrays, self._batch_size, self.element_spec)
        batches = (
            [tf.constant(array[start : start + self._batch_size]) for array in arrays]
            for start in range(0, self._rows, self._batch_size)
        )
        return [tf.nest.pack_sequence_as(self._structure, batch) for batch in batches]


def _in_batches(arrays: list[np.ndarray], batch_size: int, spec: Any) -> tf.data.Dataset:
    """Return a dataset that stacks each batch anew, so that nothing else refers to it, as to one of Keras's.

    A graph may then overwrite the batch. That decides the order in which `AddN` sums, and so the last bit.
    """
    parts = tf.nest.flatten(spec)
    types, shapes = [part.dtype for part in parts], [part.shape for part in parts]
    outputs = {"output_types": types, "output_shapes": shapes}
    # The dataset's own methods would take milliseconds.
    with tf.device("/CPU:0"):
        made = tf.raw_ops.TensorSliceDataset(
            components=list(map(tf.constant, arrays)), output_shapes=[shape[1:] for shape in shapes]
        )
        made = tf.raw_ops.BatchDataset(input_dataset=made, batch_size=batch_size, **outputs)
        made = tf.raw_ops.OptionsDataset(input_dataset=made, serialized_options=_without_tuning(), **outputs)
    return datasets.Built(made, spec, datasets.DatasetParts(""))


def _with_floatx(arrays: Any) -> Any:
    """Have Keras cast the floats to its own type. That is slow even where all have that type already."""
    floatx = np.dtype(keras.config.floatx())
    if all(type(part) is np.ndarray and part.dtype == floatx for part in tf.nest.flatten(arrays)):
        return arrays
    return array_slicing.convert_to_sliceable(arrays, target_backend="tensorflow")


@functools.cache
def _without_tuning() -> bytes:
    """Return the options with which an iterator rewrites no graph and starts no thread."""
    options = tf.data.Options()
    options.autotune.enabled = options.experimental_optimization.apply_default_optimizations = False
    return options._to_proto().SerializeToString()


def _shuffles_unseeded() -> bool:
    return not _IS_KERAS_3_16 and context.global_seed() is None


@functools.lru_cache(maxsize=256)
def _keras_order(rows: int, global_seed: int | None) -> np.ndarray:
    """Return the order into which Keras shuffles this many rows. It is the same in every epoch and call."""
    numbers = ArrayDataAdapter(np.arange(rows), batch_size=rows, shuffle=True)
    if _IS_KERAS_3_16:
        with tf.device("/CPU:0"):
            return numbers._tf_shuffle(tf.range(rows, dtype=tf.int64)).numpy()
    # Each iterator has a kernel of its own, which starts from the seed. That of an eager op would go on.
    return next(datasets.iterator(numbers.get_tf_dataset())).numpy()
