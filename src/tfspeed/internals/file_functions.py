"""TensorFlow's private rows of `files/table.py`: the functions that hand a path to its native code."""

from typing import Any

_FILENAMES = (0, "filenames", "read")

_ROWS: dict[str, list[tuple[Any, ...]]] = {
    "ops.gen_io_ops": [
        ("read_file", "op", (0, "filename", "read")),
        ("write_file", "op", (0, "filename", "write")),
        ("matching_files", "op", (0, "pattern", "match")),
        ("save_v2", "op", (0, "prefix", "checkpoint")),
        ("restore_v2", "op", (0, "prefix", "read")),
        (
            "merge_v2_checkpoints",
            "op",
            (0, "checkpoint_prefixes", "prefix"),
            (1, "destination_prefix", "checkpoint"),
        ),
    ],
    "ops.gen_dataset_ops": [
        ("tf_record_dataset tf_record_dataset_v2", "op", _FILENAMES),
        ("text_line_dataset fixed_length_record_dataset_v2", "op", _FILENAMES),
        ("cache_dataset cache_dataset_v2", "op", (1, "filename", "prefix")),
    ],
    "ops.gen_experimental_dataset_ops": [
        ("csv_dataset csv_dataset_v2", "op", _FILENAMES),
        ("load_dataset", "op", (0, "path", "read")),
        ("dataset_to_tf_record", "op", (1, "filename", "write")),
        ("save_dataset save_dataset_v2 snapshot_dataset_v2", "op", (1, "path", "tree")),
    ],
    "data.ops.readers": [("_create_or_validate_filenames_dataset", "op", _FILENAMES)],
    "ops.gen_logging_ops": [("print_v2", "print", (1, "output_stream", "write"))],
    "ops.gen_lookup_ops": [("initialize_table_from_text_file_v2", "op", (1, "filename", "read"))],
    "ops.gen_summary_ops": [("create_summary_file_writer", "op", (1, "logdir", "folder"))],
    # All of `tf.io.gfile` is built on this module.
    "lib.io._pywrap_file_io": [
        ("FileExists IsDirectory Stat BufferedInputStream", "access", (0, "path", "read")),
        ("CreateDir RecursivelyCreateDir", "access", (0, "dirname", "prefix")),
        ("WritableFile", "open", (0, "filename", "open")),
        ("CopyFile", "copy", (0, "src", "read"), (1, "target", "write")),
        ("RenameFile", "move", (0, "src", "write"), (1, "target", "write")),
        ("DeleteFile", "remove", (0, "filename", "write")),
        ("DeleteRecursively", "remove-tree", (0, "dirname", "write")),
        ("GetChildren", "list", (0, "dirname", "read")),
        ("GetMatchingFiles", "match", (0, "pattern", "match")),
    ],
    "lib.io.tf_record": [("tf_record_iterator", "access", (0, "path", "read"))],
    "training.py_checkpoint_reader": [("NewCheckpointReader", "access", (0, "filepattern", "read"))],
    "saved_model.pywrap_saved_model.fingerprinting": [
        ("CreateFingerprintDef ReadSavedModelFingerprint", "access", (0, "export_dir", "read")),
        ("SingleprintFromSM SingleprintFromFP", "access", (0, "export_dir", "read")),
    ],
    "profiler.profiler_v2": [("start", "access", (0, "logdir", "tree"))],
}
NATIVE = {f"tensorflow.python.{module}": rows for module, rows in _ROWS.items()}
