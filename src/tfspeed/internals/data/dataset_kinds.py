"""List, for each built-in Dataset class, the op that it stands for and where it keeps the arguments."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tensorflow.python.data.util import nest, structure

# The name of an attribute of the Dataset, or a function of the Dataset.
Getter = str | Callable[[Any], Any]


@dataclass(frozen=True)
class DatasetLayout:
    op: str
    arguments: Mapping[str, Getter] = field(default_factory=dict)
    functions: Mapping[str, str] = field(default_factory=dict)  # the op's attribute: the Dataset's
    inputs: tuple[str, ...] = ()  # where `_inputs()` cannot be trusted


def _kept(*names: str) -> dict[str, Getter]:
    """Return the getters of arguments that are kept under their own names, as most are."""
    return {name: f"_{name}" for name in names}


def _flag(name: str) -> Getter:
    return lambda dataset: bool(getattr(dataset, name, False))


# For an attribute that the Python object does not keep: it is read from the serialized dataset, on need.
HIDDEN = object()


def _hidden(_: Any) -> object:
    return HIDDEN


_MAP = {"f": "_map_func"}
_MAP_FLAGS = _kept("use_inter_op_parallelism", "preserve_cardinality")
_BATCH = _kept("batch_size", "drop_remainder")
_CYCLE = _kept("cycle_length", "block_length")
_BUFFERS = _kept("buffer_output_elements", "prefetch_input_elements")
_SEEDS = _kept("seed", "seed2")


def _reshuffles(dataset: Any) -> bool:
    # TFDS passes None, which the op takes for True.
    return dataset._reshuffle_each_iteration is None or bool(dataset._reshuffle_each_iteration)


def _row_shape(dataset: Any) -> list[int]:
    return [-1 if size is None else size for size in dataset.element_spec.shape[1:]]


TRANSFORMATIONS: Mapping[str, DatasetLayout] = {
    "_MapDataset": DatasetLayout(
        "MapDataset", {**_MAP_FLAGS, "force_synchronous": _flag("_force_synchronous")}, _MAP
    ),
    "_ParallelMapDataset": DatasetLayout(
        "ParallelMapDatasetV2",
        {
            **_MAP_FLAGS,
            **_kept("num_parallel_calls", "deterministic"),
            "use_unbounded_threadpool": _flag("_use_unbounded_threadpool"),
        },
        _MAP,
    ),
    "_FilterDataset": DatasetLayout("FilterDataset", {}, {"predicate": "_predicate"}),
    "_BatchDataset": DatasetLayout("BatchDatasetV2", _BATCH),
    "_ParallelBatchDataset": DatasetLayout(
        "ParallelBatchDataset", {**_BATCH, **_kept("num_parallel_calls", "deterministic")}
    ),
    "_PaddedBatchDataset": DatasetLayout(
        "PaddedBatchDatasetV2",
        {
            **_BATCH,
            "padded_shapes": lambda d: nest.flatten(d._padded_shapes),
            "padding_values": lambda d: nest.flatten(d._padding_values),
        },
    ),
    "_UnbatchDataset": DatasetLayout("UnbatchDataset"),
    "_RebatchDataset": DatasetLayout("RebatchDatasetV2", _kept("batch_sizes", "drop_remainder")),
    "_ShuffleDataset": DatasetLayout(
        "ShuffleDatasetV3", {**_SEEDS, **_kept("buffer_size"), "reshuffle_each_iteration": _reshuffles}
    ),
    "_RepeatDataset": DatasetLayout("RepeatDataset", _kept("count")),
    "_TakeDataset": DatasetLayout("TakeDataset", _kept("count")),
    "_SkipDataset": DatasetLayout("SkipDataset", _kept("count")),
    "_ShardDataset": DatasetLayout("ShardDataset", _kept("num_shards", "index")),
    "_PrefetchDataset": DatasetLayout(
        "PrefetchDataset",
        {"buffer_size": "_buffer_size", "legacy_autotune": lambda d: int(d._buffer_size) == -1},
    ),
    "CacheDataset": DatasetLayout("CacheDatasetV2", _kept("filename")),
    "_ZipDataset": DatasetLayout("ZipDataset"),
    # Dataset.apply overwrites the list that this class answers `_inputs()` from.
    "_ConcatenateDataset": DatasetLayout(
        "ConcatenateDataset", inputs=("_input_dataset", "_dataset_to_concatenate")
    ),
    "_DirectedInterleaveDataset": DatasetLayout("DirectedInterleaveDataset", _kept("stop_on_empty_dataset")),
    "_FlatMapDataset": DatasetLayout("FlatMapDataset", {}, _MAP),
    "_InterleaveDataset": DatasetLayout("InterleaveDataset", _CYCLE, _MAP),
    "_ParallelInterleaveDataset": DatasetLayout(
        "ParallelInterleaveDatasetV4",
        {**_CYCLE, **_BUFFERS, **_kept("num_parallel_calls"), "deterministic": _hidden},
        _MAP,
    ),
    "ParallelInterleaveDataset": DatasetLayout(
        "LegacyParallelInterleaveDatasetV2", {**_CYCLE, **_BUFFERS, **_kept("deterministic")}, _MAP
    ),
    "_WindowDataset": DatasetLayout("WindowDataset", _kept("size", "shift", "stride", "drop_remainder")),
    "_ScanDataset": DatasetLayout(
        "ScanDataset",
        {
            "initial_state": lambda d: structure.to_tensor_list(d._state_structure, d._initial_state),
            "preserve_cardinality": lambda _: True,
        },
        {"f": "_scan_func"},
    ),
    "_TakeWhileDataset": DatasetLayout("TakeWhileDataset", {}, {"predicate": "_predicate"}),
    "_UniqueDataset": DatasetLayout("UniqueDataset"),
    "_IgnoreErrorsDataset": DatasetLayout("IgnoreErrorsDataset", {"log_warning": _hidden}),
    "_AssertCardinalityDataset": DatasetLayout(
        "AssertCardinalityDataset", {"cardinality": "_expected_cardinality"}
    ),
    "_OptionsDataset": DatasetLayout(
        "OptionsDataset", {"serialized_options": lambda d: d.options()._to_proto().SerializeToString()}
    ),
    "_GroupByWindowDataset": DatasetLayout(
        "GroupByWindowDataset",
        {},
        {name: f"_{name}" for name in ("key_func", "reduce_func", "window_size_func")},
    ),
    "_GroupByReducerDataset": DatasetLayout(
        "GroupByReducerDataset",
        {},
        {name: f"_{name}" for name in ("key_func", "init_func", "reduce_func", "finalize_func")},
    ),
    "_DenseToSparseBatchDataset": DatasetLayout(
        "DenseToSparseBatchDataset", {**_kept("batch_size"), "row_shape": _row_shape}
    ),
    "_MapAndBatchDataset": DatasetLayout(
        "MapAndBatchDataset",
        {
            **{name: f"_{name}_t" for name in ("batch_size", "num_parallel_calls", "drop_remainder")},
            "preserve_cardinality": lambda _: True,
        },
        _MAP,
    ),
    "_ShuffleAndRepeatDataset": DatasetLayout(
        "ShuffleAndRepeatDataset", {**_SEEDS, **_kept("buffer_size", "count")}
    ),
    "_SnapshotDataset": DatasetLayout(
        "SnapshotDatasetV2",
        {"path": "_path", "compression": lambda d: d._compression or ""},
        {"reader_func": "_reader_func", "shard_func": "_shard_func"},
    ),
    "_ParseExampleDataset": DatasetLayout(
        "ParseExampleDatasetV2",
        _kept(
            *("num_parallel_calls", "deterministic", "dense_defaults", "dense_keys", "dense_shapes"),
            *("sparse_keys", "sparse_types", "ragged_keys", "ragged_value_types", "ragged_split_types"),
        ),
    ),
    "_SleepDataset": DatasetLayout("SleepDataset", _kept("sleep_microseconds")),
    "_NonSerializableDataset": DatasetLayout("NonSerializableDataset"),
    "_RandomDataset": DatasetLayout(
        "RandomDatasetV2", {**_SEEDS, "rerandomize_each_iteration": _flag("_rerandomize")}
    ),
}

# Sources that hold no state, so that reading them changes nothing. They are never rebuilt.
SOURCES: Mapping[str, str] = {
    "_TensorSliceDataset": "TensorSliceDataset",
    "_TensorDataset": "TensorDataset",
    "_SparseTensorSliceDataset": "SparseTensorSliceDataset",
    "_RangeDataset": "RangeDataset",
    "_ListDataset": "ListDataset",
    "CsvDatasetV2": "CSVDatasetV2",
    "SqlDatasetV2": "SqlDataset",
    "MatchingFilesDataset": "MatchingFilesDataset",
    "_LoadDataset": "LoadDataset",
}

# Classes that only wrap another dataset, and the attribute that holds it.
WRAPPERS: Mapping[str, str] = {
    **dict.fromkeys(("TFRecordDatasetV2", "TextLineDatasetV2", "FixedLengthRecordDatasetV2"), "_impl"),
    "DatasetV1Adapter": "_dataset",
    "_RestructuredDataset": "_input_dataset",
    "_DenseToRaggedDataset": "_mapped_dataset",
}
