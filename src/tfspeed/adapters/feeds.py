"""Whatever `fit` is given to train on, as a dataset that can be read without changing the original."""

import contextlib
import copy
import itertools
import threading
import types
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import keras
import tensorflow as tf

from tfspeed.autotune.probe import Prober
from tfspeed.compiler.analysis import barriers
from tfspeed.compiler.frontend.lift import lift
from tfspeed.compiler.ir.stages import Stage
from tfspeed.experiment.budget import Budget
from tfspeed.internals.data import datasets, selfcheck
from tfspeed.internals.keras import keras_models
from tfspeed.refusal import Refusal

Kind = Literal["dataset", "arrays", "py-dataset", "generator"]
_LOCK = type(threading.Lock())


@dataclass(frozen=True)
class Feed:
    """For timing only: a dataset's copy has short shuffles, and a few elements in place of each cache."""

    kind: Kind
    arguments: Mapping[str, Any] = field(repr=False)  # as for `fit`, with a copy as x
    prober: Prober = field(repr=False)
    root: Stage | None = None  # of a dataset

    @contextlib.contextmanager
    def reading(self) -> Iterator[tf.data.Dataset]:
        """Batches without end, unless a generator runs out."""
        with keras_models.adapted(self.arguments) as dataset:
            yield dataset if self.kind == "generator" else dataset.repeat()

    def first(self, count: int = 1) -> list[Any]:
        with self.reading() as dataset:
            batches = list(itertools.islice(datasets.iterator(dataset), count))
        if not batches:
            raise Refusal("no-data", "the input gave no batch")
        return batches


def feed_of(arguments: Mapping[str, Any], budget: Budget, runs_python: bool = False) -> Feed:
    """`arguments` are those of `fit`. Raises Refusal where no copy can be made.

    Without `runs_python`, made-up numbers stand in for a dataset's Python stages (see `prober.stood_in`).
    """
    x, prober = arguments.get("x"), Prober(budget, runs_python)
    if isinstance(x := datasets.undistributed(x), tf.data.Dataset):
        selfcheck.require_supported()
        root = lift(x).root
        if arguments.get("epochs", 2) - arguments.get("initial_epoch", 0) == 1:
            root = _read_once(root)
        return Feed("dataset", {**arguments, "x": prober.for_timing(root)}, prober, root)
    if keras_models.is_arrays(x):
        return Feed("arrays", arguments, prober)
    if isinstance(x, keras.utils.PyDataset):
        return Feed("py-dataset", {**arguments, "x": x if runs_python else copied(x)}, prober)
    if isinstance(x, types.GeneratorType) and runs_python:
        with keras_models.adapted(arguments) as dataset:
            return Feed("generator", {"x": dataset}, prober)
    raise Refusal("cannot-sample", f"a {type(x).__name__} cannot be read without using it up")


def _read_once(stage: Stage) -> Stage:
    """Without the caches that a single epoch only fills."""
    if "Repeat" in stage.op:
        return stage
    inputs = tuple(map(_read_once, stage.inputs))
    return inputs[0] if barriers.is_cache(stage) else replace(stage, inputs=inputs)


def copied(dataset: Any) -> Any:
    """Of a PyDataset. Raises Refusal."""
    # These cannot be copied. An ImageDataGenerator's flow has both, and `fit` does not use its generator.
    fresh: dict[int, Any] = {id(v): threading.Lock() for v in vars(dataset).values() if isinstance(v, _LOCK)}
    if isinstance(indices := vars(dataset).get("index_generator"), types.GeneratorType):
        fresh[id(indices)] = None
    try:
        return copy.deepcopy(dataset, fresh)
    except (TypeError, ValueError, copy.Error) as error:
        raise Refusal("cannot-sample", f"the {type(dataset).__name__} cannot be copied: {error}") from None


def resident(batches: Sequence[Any], spec: Any = None) -> tf.data.Dataset:
    """The batches over and over, at no cost. With the real input's `spec`, a step is traced as for that."""
    spec = tf.nest.map_structure(tf.type_spec_from_value, batches[0]) if spec is None else spec
    return datasets.of_elements([datasets.flattened(spec, batch) for batch in batches], spec).repeat()


def examples_in(batch: Any) -> int:
    shapes = (part.shape for part in tf.nest.flatten(batch) if hasattr(part, "shape"))
    return next((int(shape[0]) for shape in shapes if len(shape) and shape[0]), 1)
