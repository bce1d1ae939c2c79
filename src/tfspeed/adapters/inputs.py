"""The one input adapter: what kind of data a model was given, how long it is, and its batches."""

import collections
import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import keras
import tensorflow as tf

from tfspeed.compiler.analysis import facts
from tfspeed.compiler.frontend.lift import outline
from tfspeed.internals.data import datasets
from tfspeed.internals.keras import jax_trainer, keras_models

InputKind = Literal["dataset", "py-dataset", "generator", "arrays"]
ARRAY_ARGUMENTS = ("x", "y", "sample_weight")
_DATA_ARGUMENTS = (*ARRAY_ARGUMENTS, "batch_size", "steps_per_epoch", "class_weight")


def kind_of(data: Any) -> InputKind | None:
    """Return which of Keras's kinds of input this is, if any."""
    if isinstance(data, tf.data.Dataset):
        return "dataset"
    # An ImageDataGenerator's flow is an iterator too, but `fit` reads it by index.
    if isinstance(data, keras.utils.PyDataset):
        return "py-dataset"
    if isinstance(data, Iterator):
        return "generator"
    return "arrays" if keras_models.is_arrays(data) else None


@dataclass(frozen=True)
class FitInput:
    """The training data among the arguments of a `fit`, as Keras will read it."""

    arguments: Mapping[str, Any] = field(repr=False)

    @property
    def x(self) -> Any:
        return self.arguments.get("x")

    @property
    def kind(self) -> InputKind | None:
        return kind_of(self.x)

    @property
    def step_limit(self) -> int | None:
        """The argument `steps_per_epoch`, or Keras's limit for debugging, which acts just like it."""
        most = getattr(keras.config, "max_steps_per_epoch", lambda: None)()  # new in Keras 3.10
        return min(filter(None, (self.arguments.get("steps_per_epoch"), most)), default=None)

    @property
    def batch_size(self) -> int | None:
        """The examples in a full batch, where that is known without reading one."""
        if self.kind == "arrays":
            steps = self.step_limit
            default = -(-self.examples // steps) if steps else keras_models.KERAS_BATCH_SIZE
            return self.arguments.get("batch_size") or default
        if self.kind != "dataset":
            return None
        shape = getattr(tf.nest.flatten(self.x.element_spec)[0], "shape", None)
        is_fixed = shape is not None and shape.rank and shape[0]
        return int(shape[0]) if is_fixed else facts.batch_size(outline(self.x))  # type: ignore[index]

    @property
    def length(self) -> int | None:
        """The number of batches in all the data, where that is known."""
        if self.kind == "dataset":
            return length if (length := int(self.x.cardinality())) > 0 else None
        if self.kind == "arrays":
            return -(-self.examples // (self.batch_size or 1))
        return getattr(self.x, "num_batches", None)

    @property
    def steps(self) -> int | None:
        """The number of steps in an epoch, where that is known."""
        return min((int(limit) for limit in (self.step_limit, self.length) if limit), default=None)

    @property
    def _held_out_share(self) -> float:
        is_given = self.arguments.get("validation_data") is not None
        return 0 if is_given else self.arguments.get("validation_split") or 0

    @property
    def examples(self) -> int:
        """The number of rows that are trained on, if the data is arrays."""
        return int(int(keras.tree.flatten(self.x)[0].shape[0]) * (1.0 - self._held_out_share))

    def split_off_validation(self) -> dict[str, Any]:
        """Return the arguments with `validation_split` carried out, as `fit` would do it."""
        if not self._held_out_share:
            return dict(self.arguments)
        arrays = tuple(map(self.arguments.get, ARRAY_ARGUMENTS))
        kept, held_out = keras_models.split_arrays(arrays, self._held_out_share)
        kept = dict(zip(ARRAY_ARGUMENTS, kept, strict=True))
        return {**self.arguments, **kept, "validation_data": held_out, "validation_split": 0}

    def _for_the_adapter(self) -> dict[str, Any]:
        split = self.split_off_validation()
        given = {name: split[name] for name in _DATA_ARGUMENTS if name in split}
        # Keras warns if it is asked to shuffle any other input.
        can_shuffle = self.kind == "arrays" or getattr(self.x, "num_batches", None) is not None
        return {**given, "shuffle": can_shuffle and self.arguments.get("shuffle", True)}

    def batches_for_jax(self) -> Iterable[Any]:
        """Return the batches that `fit` on JAX would cut from arrays. Each iterator is an epoch."""
        return jax_trainer.HostBatches(self._for_the_adapter())

    def batches(self) -> contextlib.AbstractContextManager[tf.data.Dataset]:
        """Open the dataset that `fit` would make of the data, for one epoch."""
        return keras_models.as_dataset(**self._for_the_adapter())


def resident(batches: Sequence[Any], spec: Any = None) -> tf.data.Dataset:
    """Repeat the batches from memory, at no cost. With the real input's `spec`, a step is traced alike."""
    spec = tf.nest.map_structure(tf.type_spec_from_value, batches[0]) if spec is None else spec
    return datasets.of_elements([datasets.flattened(spec, batch) for batch in batches], spec).repeat()


def with_threads(dataset: tf.data.Dataset, threads: int) -> tf.data.Dataset:
    """Give the pipeline a pool of this many threads, unless that is 0."""
    if not threads:
        return dataset
    options = tf.data.Options()
    options.threading.private_threadpool_size = threads
    options.threading.max_intra_op_parallelism = 1
    return dataset.with_options(options)


def examples_in(batch: Any) -> int:
    shapes = (part.shape for part in tf.nest.flatten(batch) if hasattr(part, "shape"))
    return next((int(shape[0]) for shape in shapes if len(shape) and shape[0]), 1)


def shapes_of(batch: Any) -> str:
    return str([part.shape for part in tf.nest.flatten(batch) if tf.is_tensor(part)])


def has_steady_shapes(spec: Any) -> bool:
    """Return whether only the number of examples varies from one batch to the next."""
    return all(
        isinstance(part, tf.TensorSpec) and part.shape.rank and part.shape[1:].is_fully_defined()
        for part in tf.nest.flatten(spec)
    )


def shapes_to_expect(spec: Any, seen: Sequence[str], steps: float) -> float:
    """Estimate how many shapes the batches of so many steps have, from the shapes of the first ones."""
    if has_steady_shapes(spec):
        return 2  # a full batch, and the last one
    counts = collections.Counter(seen)
    # The share of shapes that came only once estimates the chance that the next is new (Good and Turing).
    return len(counts) + 1 + steps * list(counts.values()).count(1) / len(seen)


def of_any_size(spec: Any) -> Any:
    """Return the spec of such batches with any number of examples. A dense batch serves as its own spec."""

    def loosened(part: Any) -> Any:
        is_dense = isinstance(part, tf.TensorSpec | tf.Tensor) and part.shape.rank
        return tf.TensorSpec([None, *part.shape[1:]], part.dtype) if is_dense else part

    return tf.nest.map_structure(loosened, spec)
