"""Copy the data of a `fit`, so that it can be read without changing the original."""

import contextlib
import copy
import itertools
import threading
import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import tensorflow as tf

from tfspeed.adapters.inputs import FitInput, InputKind, kind_of
from tfspeed.autotune.probe import Prober
from tfspeed.compiler.analysis import barriers
from tfspeed.compiler.analysis.facts import written_variables
from tfspeed.compiler.backend.lower import lower
from tfspeed.compiler.frontend.lift import lift
from tfspeed.compiler.ir import Kind, Shuffle, Stage, Trait, walk
from tfspeed.experiment.budget import Budget
from tfspeed.internals.data import datasets, iterators, selfcheck
from tfspeed.internals.graph import resources
from tfspeed.refusal import Refusal

_LOCK = type(threading.Lock())


@dataclass(frozen=True)
class TimingCopy:
    """Holds a copy of the input for timing. It has short shuffles, and a few elements in each cache."""

    kind: InputKind
    arguments: Mapping[str, Any] = field(repr=False)  # as for `fit`, with a copy as x
    prober: Prober = field(repr=False)
    root: Stage | None = None  # of a dataset

    @contextlib.contextmanager
    def reading(self) -> Iterator[tf.data.Dataset]:
        """Open the batches, which repeat without end unless a generator runs out."""
        with FitInput(self.arguments).batches() as dataset:
            yield dataset if self.kind == "generator" else dataset.repeat()

    def first(self, count: int = 1) -> list[Any]:
        with self.reading() as dataset:
            batches = list(itertools.islice(datasets.iterator(dataset), count))
        if not batches:
            raise Refusal("no-data", "the input gave no batch")
        return batches


def copy_for_timing(arguments: Mapping[str, Any], budget: Budget, runs_python: bool = False) -> TimingCopy:
    """Copy the input among these arguments of `fit` for timing, or raise Refusal.

    Without `runs_python`, made-up numbers stand in for a dataset's Python stages (see `prober.stood_in`).
    """
    x, prober = datasets.undistributed(arguments.get("x")), Prober(budget, runs_python)
    if (kind := kind_of(x)) == "dataset":
        selfcheck.require_supported()
        root = lift(x).root
        if arguments.get("epochs", 2) - arguments.get("initial_epoch", 0) == 1:
            root = _read_once(root)
        return TimingCopy(kind, {**arguments, "x": prober.for_timing(root)}, prober, root)
    if kind == "arrays":
        return TimingCopy(kind, arguments, prober)
    if kind == "py-dataset":
        return TimingCopy(kind, {**arguments, "x": x if runs_python else _copied(x)}, prober)
    if isinstance(x, types.GeneratorType) and runs_python:
        with FitInput(arguments).batches() as dataset:
            return TimingCopy("generator", {"x": dataset}, prober)
    raise Refusal("cannot-sample", f"a {type(x).__name__} cannot be read without using it up")


def _read_once(stage: Stage) -> Stage:
    """Return the pipeline without the caches that a single epoch only fills."""
    if stage.has(Trait.REPEATS):
        return stage
    inputs = tuple(map(_read_once, stage.inputs))
    return inputs[0] if barriers.is_cache(stage) else replace(stage, inputs=inputs)


def _copied(dataset: Any) -> Any:
    """Return a deep copy of a PyDataset, or raise Refusal."""
    # These cannot be copied. An ImageDataGenerator's flow has both, and `fit` does not use its generator.
    fresh: dict[int, Any] = {id(v): threading.Lock() for v in vars(dataset).values() if isinstance(v, _LOCK)}
    if isinstance(indices := vars(dataset).get("index_generator"), types.GeneratorType):
        fresh[id(indices)] = None
    try:
        return copy.deepcopy(dataset, fresh)
    except (TypeError, ValueError, copy.Error) as error:
        raise Refusal("cannot-sample", f"the {type(dataset).__name__} cannot be copied: {error}") from None


@contextlib.contextmanager
def borrowed(data: Any, root: Stage | None = None) -> Iterator[Any]:
    """Open a copy of the data to train on, which leaves a dataset's own shuffles and seeds where they are.

    Unlike the copy for timing, it shuffles fully, runs the Python stages, and fills a cache in memory. It
    raises Refusal where a cache file cannot be left out. `root` is the dataset's rewritten form, if any.
    """
    if (kind := kind_of(data)) != "dataset":
        yield _copied(data) if kind == "py-dataset" else data
        return
    selfcheck.require_supported()
    lifted = lift(data)
    root = detached(root or lifted.root)
    if any(map(barriers.may_write_files, walk(root))):
        raise Refusal("side-effects", "a trial would write the pipeline's files")
    handles = filter(resources.is_variable, written_variables(lifted.root).values())
    values = [(handle, resources.copy_variable(handle)) for handle in handles]
    try:
        yield lower(root, lifted.written)
    finally:
        if values:
            iterators.wait_for_all()
        for handle, value in values:
            tf.raw_ops.AssignVariableOp(resource=handle, value=value)


def detached(stage: Stage) -> Stage:
    """Return the pipeline with shuffles of its own, and without the caches that would write files."""
    inputs = tuple(map(detached, stage.inputs))
    if _would_write(stage):
        return inputs[0]
    if isinstance(stage, Shuffle) and stage.keeps_state and stage.arguments["reshuffle_each_iteration"]:
        return replace(stage, inputs=inputs, owner=None)
    return stage if inputs == stage.inputs else replace(stage, inputs=inputs)


def _would_write(stage: Stage) -> bool:
    if stage.kind is not Kind.CACHE:
        return stage.kind is Kind.SNAPSHOT
    name = tf.convert_to_tensor(stage.arguments["filename"]).numpy()
    return bool(name) and not tf.io.gfile.exists(name + b".index")


def writes_files(dataset: Any) -> bool:
    return isinstance(dataset, tf.data.Dataset) and datasets.keeps_files(datasets.unwrapped(dataset))
