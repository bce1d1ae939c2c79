"""The functions by which TensorFlow hands a path to native code. Imports nothing until asked."""

import sys
from collections.abc import Iterator
from typing import Any, Literal

# What native code does with a path. A prefix starts the names of new files, a folder gets new files, and a
# tree also new folders.
Use = Literal["read", "match", "write", "checkpoint", "prefix", "folder", "tree"]
# For each module and function, the position, name and use of every argument that is a path.
_Table = dict[str, dict[str, tuple[tuple[int, str, Use], ...]]]

_FILENAMES: tuple[tuple[int, str, Use], ...] = ((0, "filenames", "read"),)
_OPS: _Table = {
    "ops.gen_io_ops": {
        "read_file": ((0, "filename", "read"),),
        "write_file": ((0, "filename", "write"),),
        "matching_files": ((0, "pattern", "match"),),
        "save_v2": ((0, "prefix", "checkpoint"),),
        "restore_v2": ((0, "prefix", "read"),),
        "merge_v2_checkpoints": (
            (0, "checkpoint_prefixes", "prefix"),
            (1, "destination_prefix", "checkpoint"),
        ),
    },
    "ops.gen_dataset_ops": {
        "tf_record_dataset": _FILENAMES,
        "tf_record_dataset_v2": _FILENAMES,
        "text_line_dataset": _FILENAMES,
        "fixed_length_record_dataset_v2": _FILENAMES,
        "cache_dataset": ((1, "filename", "prefix"),),
        "cache_dataset_v2": ((1, "filename", "prefix"),),
    },
    "ops.gen_experimental_dataset_ops": {
        "csv_dataset": _FILENAMES,
        "csv_dataset_v2": _FILENAMES,
        "load_dataset": ((0, "path", "read"),),
        "dataset_to_tf_record": ((1, "filename", "write"),),
        "save_dataset": ((1, "path", "tree"),),
        "save_dataset_v2": ((1, "path", "tree"),),
        "snapshot_dataset_v2": ((1, "path", "tree"),),
    },
    "data.ops.readers": {"_create_or_validate_filenames_dataset": _FILENAMES},
    "ops.gen_lookup_ops": {"initialize_table_from_text_file_v2": ((1, "filename", "read"),)},
    "ops.gen_summary_ops": {"create_summary_file_writer": ((1, "logdir", "folder"),)},
}
_PATH: tuple[tuple[int, str, Use], ...] = ((0, "path", "read"),)
_EXPORT: tuple[tuple[int, str, Use], ...] = ((0, "export_dir", "read"),)
_FUNCTIONS: _Table = {
    "lib.io._pywrap_file_io": {
        **dict.fromkeys(("FileExists", "IsDirectory", "Stat", "BufferedInputStream"), _PATH),
        **dict.fromkeys(("CreateDir", "RecursivelyCreateDir"), ((0, "dirname", "prefix"),)),
    },
    "lib.io.tf_record": {"tf_record_iterator": _PATH},
    "training.py_checkpoint_reader": {"NewCheckpointReader": ((0, "filepattern", "read"),)},
    "saved_model.pywrap_saved_model.fingerprinting": dict.fromkeys(
        ("CreateFingerprintDef", "ReadSavedModelFingerprint", "SingleprintFromSM", "SingleprintFromFP"),
        _EXPORT,
    ),
    "profiler.profiler_v2": {"start": ((0, "logdir", "tree"),)},
}


def path_takers() -> Iterator[tuple[Any, tuple[tuple[int, str, Use], ...], bool]]:
    """Each function that this TensorFlow has, its paths, and whether they are tensors."""
    for table in (_OPS, _FUNCTIONS):
        for module, functions in table.items():
            for name, paths in functions.items():
                if function := getattr(sys.modules.get(f"tensorflow.python.{module}"), name, None):
                    yield function, paths, table is _OPS


def gfile_backend() -> Any:
    """The module on which all of `tf.io.gfile` is built."""
    return sys.modules["tensorflow.python.lib.io._pywrap_file_io"]


def print_op() -> Any:
    return sys.modules["tensorflow.python.ops.gen_logging_ops"].print_v2
