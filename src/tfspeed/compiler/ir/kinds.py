"""List the kinds of stage and their traits. Passes ask for a kind or a trait, never for an op's name.

A trait is a promise that a pass relies on, so a stage that is not in the table has none.
"""

import enum


class Trait(enum.Flag):
    """Names a property of every stage of one kind, whatever its arguments and functions are."""

    NONE = 0
    IN_MEMORY = enum.auto()  # a source that reads no file and cannot fail
    MAPS = enum.auto()  # calls a function on each element
    FLATTENS = enum.auto()  # makes a dataset of each element, and gives the elements of those
    REPEATS = enum.auto()  # reads its input again, `count` times
    SHUFFLES = enum.auto()  # hands on elements from a buffer, in a random order
    CACHES = enum.auto()  # keeps its elements, in memory or in files, for later epochs
    ANNOTATES = enum.auto()  # only attaches options or a length
    SPLITS_BATCHES = enum.auto()  # takes the batches of its input apart
    KEEPS_ORDER = enum.auto()  # hands on elements one by one, in order, and drops none from the middle
    DROPS = enum.auto()  # drops elements before its last one, and keeps the order of the others
    PICKS_BY_PLACE = enum.auto()  # drops elements by their position
    PASSABLE = enum.auto()  # hands on whole elements without looking at them, so a pure map can cross it
    KEEPS_ALL = enum.auto()  # hands on every element unchanged, and checks nothing
    KEEPS_VALUES = enum.auto()  # only copies the numbers in its elements
    ONE_BY_ONE = enum.auto()  # each element comes from one element of an input, whatever its position
    ANY_ORDER = enum.auto()  # gives the same examples in whichever order it gets them
    READS_ALL = enum.auto()  # reads each input to its end, if it is read to its own end
    STREAMS = enum.auto()  # has its input in its saved state for as long as it is read
    IGNORES_VALUES = enum.auto()  # the positions of its examples do not depend on their values


_T = Trait
_REGROUPS = _T.KEEPS_VALUES | _T.READS_ALL
_HANDS_ON = _T.PASSABLE | _T.KEEPS_VALUES | _T.ONE_BY_ONE
_COUNTS = _T.STREAMS | _T.IGNORES_VALUES
_TRANSPARENT = _HANDS_ON | _COUNTS | _T.KEEPS_ORDER | _T.ANY_ORDER | _T.READS_ALL
_PICKS = _HANDS_ON | _COUNTS | _T.DROPS | _T.PICKS_BY_PLACE | _T.READS_ALL
_FLATTENS = _T.FLATTENS | _T.ONE_BY_ONE | _T.READS_ALL


class Kind(enum.Enum):
    """Lists the dataset ops with their traits. The name, in lower case, is a stage's label in reports."""

    SLICES = "TensorSliceDataset", _T.IN_MEMORY
    TENSOR = "TensorDataset", _T.IN_MEMORY
    RANGE = "RangeDataset", _T.IN_MEMORY
    LIST = "ListDataset", _T.IN_MEMORY
    TFRECORDS = "TFRecordDatasetV2"
    TFRECORDS_V1 = "TFRecordDataset"
    LINES = "TextLineDataset"
    CSV = "CSVDatasetV2"
    CSV_V1 = "CSVDataset"
    GENERATOR = "GeneratorDataset"
    RANDOM = "RandomDatasetV2"
    LOAD = "LoadDataset"
    SQL = "SqlDataset"

    MAP = "MapDataset", _T.MAPS
    PARALLEL_MAP = "ParallelMapDatasetV2", _T.MAPS
    FILTER = "FilterDataset"
    SCAN = "ScanDataset", _T.READS_ALL
    FLAT_MAP = "FlatMapDataset", _FLATTENS
    INTERLEAVE = "InterleaveDataset", _FLATTENS
    PARALLEL_INTERLEAVE = "ParallelInterleaveDatasetV4", _FLATTENS
    LEGACY_PARALLEL_INTERLEAVE = "LegacyParallelInterleaveDatasetV2"

    BATCH = "BatchDatasetV2", _T.KEEPS_VALUES
    PARALLEL_BATCH = "ParallelBatchDataset", _T.KEEPS_VALUES
    PADDED_BATCH = "PaddedBatchDatasetV2", _T.KEEPS_VALUES
    DENSE_TO_SPARSE_BATCH = "DenseToSparseBatchDataset", _T.READS_ALL
    UNBATCH = "UnbatchDataset", _REGROUPS | _T.SPLITS_BATCHES | _T.ONE_BY_ONE | _T.ANY_ORDER
    REBATCH = "RebatchDatasetV2", _REGROUPS | _T.SPLITS_BATCHES | _COUNTS
    WINDOW = "WindowDataset", _T.READS_ALL
    GROUP_BY_WINDOW = "GroupByWindowDataset", _T.READS_ALL
    GROUP_BY_REDUCER = "GroupByReducerDataset", _T.READS_ALL

    PREFETCH = "PrefetchDataset", _TRANSPARENT | _T.KEEPS_ALL
    OPTIONS = "OptionsDataset", _TRANSPARENT | _T.KEEPS_ALL | _T.ANNOTATES
    ASSERT_CARDINALITY = "AssertCardinalityDataset", _TRANSPARENT | _T.ANNOTATES
    REPEAT = "RepeatDataset", _TRANSPARENT | _T.KEEPS_ALL | _T.REPEATS
    SHUFFLE = "ShuffleDatasetV3", _T.SHUFFLES | _T.PASSABLE | _T.KEEPS_ALL | _T.KEEPS_VALUES | _T.ANY_ORDER
    SHUFFLE_AND_REPEAT = "ShuffleAndRepeatDataset", _T.SHUFFLES | _T.REPEATS | _T.KEEPS_VALUES | _T.ONE_BY_ONE
    CACHE = "CacheDatasetV2", _T.CACHES | _REGROUPS | _T.KEEPS_ALL | _T.ANY_ORDER | _T.IGNORES_VALUES
    SNAPSHOT = "SnapshotDatasetV2", _T.CACHES | _T.READS_ALL

    TAKE = "TakeDataset", _HANDS_ON | _COUNTS | _T.KEEPS_ORDER
    TAKE_WHILE = "TakeWhileDataset", _T.ONE_BY_ONE
    SKIP = "SkipDataset", _PICKS
    SHARD = "ShardDataset", _PICKS
    IGNORE_ERRORS = "IgnoreErrorsDataset", _HANDS_ON | _T.DROPS | _T.READS_ALL
    UNIQUE = "UniqueDataset", _T.ONE_BY_ONE | _T.READS_ALL

    ZIP = "ZipDataset", _COUNTS
    CONCATENATE = "ConcatenateDataset", _REGROUPS | _T.ONE_BY_ONE | _T.ANY_ORDER | _T.IGNORES_VALUES
    # `sample_from_datasets` and `choose_from_datasets`: the first input only chooses among the others.
    DIRECTED_INTERLEAVE = "DirectedInterleaveDataset", _T.KEEPS_VALUES

    OTHER = ""

    def __init__(self, op: str, traits: Trait = Trait.NONE) -> None:
        self.op, self.traits = op, traits


_BY_OP = {kind.op: kind for kind in Kind}


def kind_of(op: str) -> Kind:
    """Return the kind of a stage's op, or of a dataset op inside a function."""
    return _BY_OP.get(op, Kind.OTHER)
