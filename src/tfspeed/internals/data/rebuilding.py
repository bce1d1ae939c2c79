"""Rebuild a dataset that has stages of the user's behind an optimized one, over another form of that one."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from tfspeed.internals.data import datasets
from tfspeed.internals.data.dataset_kinds import HIDDEN
from tfspeed.internals.data.datasets import Built, Dataset, DatasetParts, Optimized
from tfspeed.internals.data.side_tables import SideTable

# Of a dataset that the program has built: the optimized ones that it reads, and its form as written.
_reads: SideTable[tuple[Optimized, ...]] = SideTable(shared_by_copies=True)
_written: SideTable[Dataset] = SideTable()


def optimized_in(dataset: Dataset) -> tuple[Optimized, ...]:
    """Return the optimized datasets that this one reads, one for each use."""
    return (dataset,) if isinstance(dataset, Optimized) else _reads.get(dataset) or ()


def reads_optimized(dataset: Dataset) -> bool:
    return bool(optimized_in(dataset))


def note_inputs(new: Dataset) -> bool:
    """Note which optimized datasets a new, eager dataset reads, and return whether it reads any."""
    found = tuple(fast for source in new._inputs() for fast in optimized_in(source))
    if found and datasets.is_eager(new):
        _reads.set(new, found)
    return reads_optimized(new)


def as_written(dataset: Dataset) -> Dataset:
    """Return the dataset as it would be without tfspeed. It shares the state of its shuffles and caches."""
    if isinstance(dataset, Optimized):
        return as_written(dataset._original)
    if (written := _written.get(dataset)) is None and reads_optimized(dataset):
        written = _with_changed_inputs(dataset, as_written)
        written = _written.set(dataset, bare(dataset) if written is dataset else written)
    return dataset if written is None else written


def put_back(dataset: Dataset) -> None:
    """Make a dataset that reads an optimized one, and that nothing has used yet, the one as written."""
    written = as_written(dataset)
    dataset._variant_tensor_attr = written._variant_tensor
    _reads.set(dataset, ())
    _written.set(dataset, written)  # Entries hang on the handle, which has just changed.


def bare(dataset: Dataset) -> Dataset:
    """Return the same graph, in an object that the patches leave alone and that the dataset may keep."""
    inputs, held = tuple(dataset._inputs()), _contents(dataset)
    made = Built(dataset._variant_tensor, dataset.element_spec, DatasetParts("", inputs, {"held": held}))
    made._options_attr = dataset._options_attr
    return made


def with_generators(dataset: Dataset, generators: Mapping[int, tf.Tensor]) -> Dataset:
    """Return the dataset with some shuffles on these generators, each keyed by the id of its `seed`."""

    def changed(current: Dataset) -> Dataset:
        if isinstance(current, Optimized):
            return _standing_for(current, changed(current._parts.inputs[0]))
        if not reads_optimized(current):
            current = as_written(current)
        parts = _parts_of(current)
        generator = generators.get(id(parts.arguments.get("seed"))) if parts else None
        arguments = {} if generator is None else {"seed_generator": generator}
        return _with_changed_inputs(current, changed, **arguments)

    return changed(dataset) if generators else dataset


def counting(dataset: Dataset) -> Dataset:
    """Return the dataset with a last stage that only counts, for `iterator_states.elements_handed_out`."""
    return _standing_for(dataset, datasets.take(bare(dataset), datasets.PRACTICALLY_ENDLESS))


def _parts_of(dataset: Dataset) -> DatasetParts | None:
    if isinstance(dataset, Built):
        return dataset._parts
    inner = datasets.wrapped_by(dataset)
    return datasets.take_apart(dataset) if inner is None else DatasetParts("", (inner,))


def _with_changed_inputs(dataset: Dataset, change: Callable[[Dataset], Dataset], **arguments: Any) -> Dataset:
    """Return the same last stage, over changed inputs. One that cannot be rebuilt stays as it is."""
    if (parts := _parts_of(dataset)) is None or (not parts.op and not _only_wraps(dataset, parts)):
        return dataset
    inputs = list(map(change, parts.inputs))
    if not arguments and all(new is old for new, old in zip(inputs, parts.inputs, strict=True)):
        return dataset
    if not parts.op:
        return _standing_for(dataset, *inputs)
    wanted = set() if isinstance(dataset, Built) else set(_hidden_names(parts)) - arguments.keys()
    found = datasets.hidden_arguments(dataset, parts.op) if wanted else {}
    arguments = {**parts.arguments, **{name: found[name] for name in wanted}, **arguments}
    made = datasets.build(parts.op, inputs, dataset.element_spec, arguments, parts.functions, parts.name)
    return _standing_for(dataset, made)


def _only_wraps(dataset: Dataset, parts: DatasetParts) -> bool:
    return [id(source._variant_tensor) for source in parts.inputs] == [id(dataset._variant_tensor)]


def _hidden_names(parts: DatasetParts) -> Iterator[str]:
    """Yield the arguments that only the serialized dataset shows."""
    yield from (name for name, value in parts.arguments.items() if value is HIDDEN)
    if parts.op in ("ShuffleDatasetV3", "RandomDatasetV2"):
        yield "seed_generator"
    elif parts.op == "CacheDatasetV2" and parts.arguments["filename"] == "":
        yield "cache"


def _standing_for(model: Dataset, dataset: Dataset) -> Dataset:
    """Return `dataset` with the spec and the options of `model`."""
    made = datasets.with_spec(dataset, model.element_spec, _contents(model))
    made._options_attr = model._options_attr
    return made


def _contents(dataset: Dataset) -> list[object]:
    """Return what the dataset's op needs to stay alive."""
    # To hold the dataset itself would make a cycle, which keeps caches alive.
    return list(vars(dataset).values())
