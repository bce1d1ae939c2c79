"""Take Dataset objects apart, and build new ones from ops and already traced functions."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import tensorflow as tf
from tensorflow.core.framework.dataset_metadata_pb2 import Metadata
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow.python.data.ops.iterator_ops import OwnedIterator
from tensorflow.python.data.util import structure
from tensorflow.python.framework import op_def_registry, ops

from tfspeed.internals.data import forks, iterators
from tfspeed.internals.data.dataset_kinds import HIDDEN, SOURCES, TRANSFORMATIONS, WRAPPERS
from tfspeed.internals.graph import graphs

Dataset: TypeAlias = tf.data.Dataset
Element = list[tf.Tensor]  # flat, as a map function's graph sees it
PRACTICALLY_ENDLESS = 1 << 62
_ends_unnoticed: weakref.WeakKeyDictionary[Dataset, bool] = weakref.WeakKeyDictionary()
_counts: weakref.WeakKeyDictionary[Dataset, bool] = weakref.WeakKeyDictionary()
# None of these holds state, or fails on some numbers only.
_COUNTING = frozenset(
    {"Const", "Identity", "Cast", "_Retval"}
    | {f"{name}Dataset" for name in ("Range", "Tensor", "TensorSlice", "Repeat", "Take", "FlatMap")}
)


@dataclass(frozen=True)
class DatasetParts:
    op: str  # empty for a dataset that only wraps its input
    inputs: tuple[Dataset, ...] = ()
    arguments: Mapping[str, Any] = field(default_factory=dict)
    functions: Mapping[str, graphs.Traced] = field(default_factory=dict)
    name: str | None = None
    callee: Any = None  # the Python function or object that the user passed

    @property
    def code(self) -> Any:
        return getattr(self.callee, "__code__", None)


class Built(Dataset):
    """Stands for a dataset that tfspeed made, and holds on to whatever its op refers to."""

    def __init__(self, variant: tf.Tensor, spec: Any, parts: DatasetParts) -> None:
        self._spec, self._parts = spec, parts
        super().__init__(variant)

    def _inputs(self) -> list[Dataset]:
        return list(self._parts.inputs)

    @property
    def element_spec(self) -> Any:
        return self._spec


class Optimized(Built):
    """Stands in for the user's dataset, with its spec, options and attributes."""

    def __init__(self, fast: Dataset, original: Dataset, start: Callable[[], Iterator[Any]]) -> None:
        # `start` gives the iterator for an epoch.
        super().__init__(fast._variant_tensor, original.element_spec, DatasetParts("", (fast,)))
        self._options_attr, self._start, self._original = original._options_attr, start, original
        # Keras's loaders hang class_names and file_paths on their datasets.
        self.__dict__.update({name: value for name, value in vars(original).items() if name[0] != "_"})

    def __iter__(self) -> Iterator[Any]:
        return _bare_iterator(self)  # handles.py chooses what it reads.


def iterator(dataset: Dataset) -> Iterator[Any]:
    """Return an iterator without calling Dataset.__iter__, which `tfspeed run` watches."""
    return free_in_background_if_safe(dataset, _bare_iterator(dataset))


def _bare_iterator(dataset: Dataset) -> Iterator[Any]:
    with forks.postponed(), ops.colocate_with(dataset._variant_tensor):
        made = OwnedIterator(dataset)
        forks.never_free_in_a_child(iterators.resource_of(made))
    return made


def free_in_background_if_safe(dataset: Dataset, its_iterator: Iterator[Any]) -> Iterator[Any]:
    """Have the iterator freed in the background, where nothing could tell."""
    if tf.executing_eagerly() and ends_unnoticed(dataset):
        iterators.free_in_background(its_iterator)
    return its_iterator


def ends_unnoticed(dataset: Dataset) -> bool:
    """Return whether an epoch may begin while the last is being freed: it has no Python and no lock file."""
    if dataset not in _ends_unnoticed:
        _ends_unnoticed[dataset] = is_eager(dataset) and all(map(_is_self_contained, _all_parts(dataset)))
    return _ends_unnoticed[dataset]


def _all_parts(dataset: Dataset) -> Iterator[DatasetParts | None]:
    waiting, seen = [dataset], set()
    while waiting:
        if id(current := unwrapped(waiting.pop())) in seen:
            continue
        seen.add(id(current))
        parts = current._parts if isinstance(current, Built) else take_apart(current)
        hides_datasets = any(getattr(held, "dtype", None) == tf.variant for held in source_tensors(current))
        yield None if hides_datasets else parts
        waiting.extend(parts.inputs if parts else ())


def _is_self_contained(parts: DatasetParts | None) -> bool:
    if parts is None or (parts.op.startswith("Cache") and parts.arguments["filename"] != ""):
        return False
    functions = parts.functions.values()
    kinds = {kind for function in functions for kind in graphs.op_types(function)}
    return not (
        parts.op.startswith(("Snapshot", "Generator"))
        or any(word in kind for kind in kinds for word in ("PyFunc", "Generator", "Cache", "Snapshot"))
        or any(tensor.dtype == tf.variant for function in functions for tensor in function.captures)
    )


def is_eager(dataset: Dataset) -> bool:
    """Return whether the dataset exists now, and is not a node of a graph being traced."""
    return not tf.is_symbolic_tensor(dataset._variant_tensor)


def unwrapped(dataset: Dataset) -> Dataset:
    """Return the user's dataset behind TensorFlow's wrappers, and behind an optimized one."""
    while True:
        if isinstance(dataset, Optimized):
            dataset = dataset._original
        elif (inner := wrapped_by(dataset)) is not None:
            dataset = inner
        else:
            return dataset


def wrapped_by(dataset: Dataset) -> Dataset | None:
    attribute = WRAPPERS.get(_builtin_class(dataset, WRAPPERS))
    return getattr(dataset, attribute) if attribute else None


def _builtin_class(dataset: Dataset, table: Mapping[str, object]) -> str:
    """Return the class's name in `table`, or "". A subclass from outside TensorFlow may mean anything."""
    classes = type(dataset).__mro__
    if not classes[0].__module__.startswith("tensorflow."):
        return ""
    return next((kind.__name__ for kind in classes if kind.__name__ in table), "")


def take_apart(dataset: Dataset) -> DatasetParts | None:
    """Return a dataset's op, inputs, arguments and functions, or None if it cannot be rebuilt."""
    if source := SOURCES.get(_builtin_class(dataset, SOURCES)):
        return DatasetParts(source)
    if _builtin_class(dataset, {"_VariantDataset": None}) and _only_counts(dataset):
        return DatasetParts("RangeDataset")
    if (kind := TRANSFORMATIONS.get(_builtin_class(dataset, TRANSFORMATIONS))) is None:
        return None
    wrappers = {name: getattr(dataset, attribute) for name, attribute in kind.functions.items()}
    if not all(hasattr(wrapper.function, "_inference_function") for wrapper in wrappers.values()):
        return None  # a function of TensorFlow 1
    arguments = {
        name: getattr(dataset, getter) if isinstance(getter, str) else getter(dataset)
        for name, getter in kind.arguments.items()
    }
    return DatasetParts(
        kind.op,
        tuple([getattr(dataset, name) for name in kind.inputs] or dataset._inputs()),
        arguments,
        {name: graphs.from_concrete(wrapper.function) for name, wrapper in wrappers.items()},
        getattr(dataset, "_name", None),
        next((wrapper._func for wrapper in wrappers.values()), None),
    )


def _only_counts(hidden: Dataset) -> bool:
    """Return whether a dataset of which only the handle is left gives fixed numbers, and holds no state.

    `enumerate` hides its range in that way, and `choose_from_datasets` its choices.
    """
    if hidden not in _counts:
        is_plain, types = is_eager(hidden) and hidden.element_spec == tf.TensorSpec([], tf.int64), {""}
        with contextlib.suppress(tf.errors.OpError), tf.init_scope():
            if is_plain and hidden.cardinality() != tf.data.UNKNOWN_CARDINALITY:
                graph = _serialized(hidden)
                inner = (node for function in graph.library.function for node in function.node_def)
                types = {node.op for node in (*graph.node, *inner)}
        _counts[hidden] = types <= _COUNTING
    return _counts[hidden]


def _serialized(dataset: Dataset) -> tf.compat.v1.GraphDef:
    policy = tf.data.experimental.ExternalStatePolicy.IGNORE.value
    encoded = tf.raw_ops.DatasetToGraphV2(input_dataset=dataset._variant_tensor, external_state_policy=policy)
    return tf.compat.v1.GraphDef.FromString(encoded.numpy())


def undistributed(value: Any) -> Any:
    """Return the dataset that a strategy was given, for one that it has distributed."""
    is_distributed = isinstance(value, tf.distribute.DistributedDataset)
    return getattr(value, "_original_dataset", value) if is_distributed else value


def nearest_eager(dataset: Dataset) -> Dataset | None:
    """Return the nearest dataset that exists now, behind one that is a node of a graph being traced."""
    waiting = [dataset]
    while waiting and not is_eager(waiting[0]):
        waiting = [*waiting[1:], *waiting[0]._inputs()]
    return waiting[0] if waiting else None


def keeps_files(dataset: Dataset) -> bool:
    """Return whether reading it writes a snapshot or a cache file, at any depth."""
    waiting = [dataset]
    while waiting:
        kind = _builtin_class(current := waiting.pop(), TRANSFORMATIONS)
        if kind == "_SnapshotDataset" or (kind == "CacheDataset" and current._filename != ""):
            return True
        waiting.extend(current._inputs())
    return False


def reshuffles_globally(dataset: Dataset) -> bool:
    """Return whether it is a `global_shuffle` that gives another order in each epoch."""
    return type(dataset).__name__ == "_GlobalShuffleDataset" and bool(dataset._reshuffle_each_iteration)


def source_tensors(dataset: Dataset) -> Sequence[tf.Tensor]:
    """Return the tensors that an in-memory source holds."""
    return getattr(dataset, "_tensors", ())


def file_names(dataset: Dataset) -> Sequence[tf.Tensor]:
    """Return the string tensors of a source, which may name files."""
    held = (*source_tensors(dataset), getattr(dataset, "_filenames", None))
    return [tensor for tensor in held if getattr(tensor, "dtype", None) == tf.string and tf.is_tensor(tensor)]


def build(
    op: str,
    inputs: Sequence[Dataset],
    spec: Any,
    arguments: Mapping[str, Any],
    functions: Mapping[str, graphs.Traced],
    name: str | None = None,
) -> Dataset:
    """Run a dataset op. A shuffle or a cache gets new state, unless `arguments` has a handle for it."""
    definition = op_def_registry.get(op)
    flat = flat_specs(spec)
    given = {
        "output_types": [part.dtype for part in flat],
        "output_shapes": [part.shape for part in flat],
        "metadata": Metadata(name=(name or "").encode()).SerializeToString(),
        **{key: value for key, value in arguments.items() if value is not HIDDEN},
    }
    variants = [dataset._variant_tensor for dataset in inputs]
    for argument in definition.input_arg:
        if argument.type == tf.variant:
            given[argument.name] = variants if argument.number_attr else variants.pop(0)
        elif argument.type == tf.resource and argument.name not in given:
            fresh = tf.raw_ops.DummyMemoryCache if op == "CacheDatasetV2" else tf.raw_ops.DummySeedGenerator
            given[argument.name] = fresh()
    for attribute, function in functions.items():
        # Ops name the input for a function's captures in one of three ways.
        for captures in ("other_arguments", f"{attribute}_other_arguments", f"{attribute}_other_args"):
            given[captures] = list(function.captures)
        given[attribute] = tf.compat.as_str(function.definition.name)
    # An older TensorFlow lacks some attributes, and not every op has metadata.
    known = {item.name for item in (*definition.input_arg, *definition.attr)}
    with tf.device(inputs[0]._variant_tensor.device if inputs else "/CPU:0"):
        variant = getattr(tf.raw_ops, op)(**{key: value for key, value in given.items() if key in known})
    return Built(variant, spec, DatasetParts(op, tuple(inputs), arguments, functions))


def hidden_arguments(dataset: Dataset, op: str) -> dict[str, Any]:
    """Return the attributes of the dataset's own op, and the handle of its shuffle or cache.

    Given that handle, a new op shares the user's state. Serializing copies all arrays upstream.
    """
    graph = _serialized(dataset)
    nodes = {node.name: node for node in graph.node}
    [node] = (nodes[result.input[0].partition(":")[0]] for result in graph.node if result.op == "_Retval")
    found = {name: graphs.decode_attr(value) for name, value in node.attr.items()}
    last = op_def_registry.get(op).input_arg[-1]
    if last.type == tf.resource and node.op == op:
        handle = nodes[node.input[-1].partition(":")[0]].attr["value"].tensor
        found[last.name] = tf.io.parse_tensor(handle.SerializeToString(), tf.resource)
    return found


def flat_specs(spec: Any) -> list[tf.TensorSpec]:
    return list(structure.get_flat_tensor_specs(spec))


def structured(spec: Any, element: Element) -> Any:
    return structure.from_compatible_tensor_list(spec, element)


def flattened(spec: Any, element: Any) -> Element:
    return list(structure.to_tensor_list(spec, element))


def take(dataset: Dataset, count: int) -> Dataset:
    """Return `dataset.take(count)`, built so that no patch sees it."""
    return build("TakeDataset", [dataset], dataset.element_spec, {"count": count}, {})


def of_numbers(numbers: Any) -> Dataset:
    """Return the slices of a vector of int64, in a tenth of the time that `from_tensor_slices` takes."""
    with tf.device("/CPU:0"):
        arguments = {"components": [tf.constant(numbers, tf.int64)]}
    return build("TensorSliceDataset", [], tf.TensorSpec([], tf.int64), arguments, {})


def of_unknown_length(dataset: Dataset) -> Dataset:
    """Return a dataset that cannot fail, with no cardinality. `outlines.most_elements` still tells it."""
    hidden = build("IgnoreErrorsDataset", [dataset], dataset.element_spec, {}, {})
    return take(hidden, int(dataset.cardinality()))


def range_of(dataset: Dataset) -> range | None:
    """Return the numbers that the dataset gives, if `Dataset.range` made it."""
    if not _builtin_class(dataset, {"_RangeDataset": None}) or not dataset.element_spec.dtype.is_integer:
        return None
    return range(int(dataset._start), int(dataset._stop), int(dataset._step))


def of_elements(elements: Sequence[Element], spec: Any) -> Dataset:
    return build("ListDataset", [], spec, {"tensors": [part for element in elements for part in element]}, {})


def without_elements(spec: Any) -> Dataset:
    """Return an empty dataset, which takes no memory whatever its spec."""
    arrays = []
    for part in flat_specs(spec):
        shape = tf.TensorShape([0, *(size or 0 for size in part.shape or ())])
        proto = TensorProto(dtype=part.dtype.as_datatype_enum, tensor_shape=shape.as_proto())
        arrays.append(tf.io.parse_tensor(proto.SerializeToString(), part.dtype))
    shapes = [array.shape[1:] for array in arrays]
    with tf.device("/CPU:0"):
        variant = tf.raw_ops.TensorSliceDataset(components=arrays, output_shapes=shapes)
    return Built(variant, spec, DatasetParts("TensorSliceDataset"))


def with_spec(dataset: Dataset, spec: Any, held: object = None) -> Dataset:
    """Return the same dataset under this spec, which keeps `held` alive."""
    return Built(dataset._variant_tensor, spec, DatasetParts("", (dataset,), {"held": held}))


def flat_iterator(dataset: Dataset) -> Iterator[Element]:
    """Return an iterator for probes. Once it is dropped, none of its work slows what is timed next."""
    flat = tuple(flat_specs(dataset.element_spec))
    elements = _bare_iterator(with_spec(dataset, flat))
    if not (tf.executing_eagerly() and ends_unnoticed(dataset)):
        return map(list, elements)
    return _then_wait_until_freed(map(list, elements), iterators.free_in_background(elements))


def _then_wait_until_freed(elements: Iterator[Element], freed: threading.Event) -> Iterator[Element]:
    try:
        yield from elements
    finally:
        del elements
        iterators.wait_while_busy(freed)


def is_endless(dataset: tf.data.Dataset) -> bool:
    """Return whether a dataset never ends, also behind a filter, where tf.data itself cannot tell."""
    while (length := int(dataset.cardinality())) == tf.data.UNKNOWN_CARDINALITY:
        parts = take_apart(unwrapped(dataset))
        if parts is None or len(parts.inputs) != 1 or parts.op.startswith(("Take", "Unique")):
            return False
        [dataset] = parts.inputs
    return length == tf.data.INFINITE_CARDINALITY
