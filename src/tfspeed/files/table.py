"""The one table of the functions that touch files, and of where their paths are. Imports no library.

Under each module, a row has the names of some functions, their action, and the position, the keyword and
the use of each argument that is a path.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tfspeed.internals.file_functions import NATIVE

# A policy has a handler for each action that it cares about. "access" is any function that takes paths and
# needs no special handling, and "op" is one whose paths are tensors.
_Opening = Literal["access", "op", "open", "open-descriptor", "connect", "print", "save-checkpoint", "spawn"]
_Looking = Literal["inspect", "resolve", "list", "match", "chdir"]
_Changing = Literal["edit", "mkdir", "mknod", "link", "symlink", "copy", "move", "remove", "remove-tree"]
Action = _Opening | _Looking | _Changing
# What is done with a path. With "open", the next argument is a mode that says. A "prefix" starts the names of
# new files, a "folder" gets new files, and a "tree" gets new folders too.
Use = Literal["read", "match", "open", "write", "checkpoint", "prefix", "folder", "tree"]


@dataclass(frozen=True)
class FileFunction:
    module: str
    name: str  # within the module, with dots
    action: Action
    paths: tuple[tuple[int, str, Use], ...]

    @property
    def library(self) -> str:
        """The module after whose import it can be patched. One function's names share a library."""
        return "io" if self.module == "builtins" else self.module.partition(".python.")[0]

    @property
    def uses(self) -> list[Use]:
        return [use for _, _, use in self.paths]

    @property
    def is_optional(self) -> bool:
        """Whether some systems and versions lack it. No policy is safe without the others."""
        return self.action in ("access", "op", "inspect", "edit", "mknod")


def _functions(rows: Mapping[str, Sequence[tuple[Any, ...]]]) -> tuple[FileFunction, ...]:
    return tuple(
        FileFunction(module, name, action, tuple(paths))
        for module in rows
        for names, action, *paths in rows[module]
        for name in names.split()
    )


_READ, _WRITE, _TARGET = (0, "path", "read"), (0, "path", "write"), (1, "dst", "write")
_OPEN = ("open", "open", (0, "file", "open"))
_RECORD_WRITER = ("io.TFRecordWriter.__init__", "access", (1, "path", "write"))

# Python's own. `shutil`, `pathlib` and imports are built on them.
PYTHON = _functions(
    {
        "builtins": [_OPEN],
        "io": [_OPEN],
        "os": [
            ("open", "open-descriptor", (0, "path", "write")),
            ("stat lstat access listdir statvfs pathconf getxattr listxattr", "inspect", _READ),
            ("getcwd getcwdb readlink", "resolve", _READ),
            ("scandir", "list", _READ),
            ("chdir fchdir", "chdir", _READ),
            ("chmod lchmod fchmod chown lchown fchown chflags lchflags", "edit", _WRITE),
            ("utime truncate setxattr removexattr", "edit", _WRITE),
            ("mkdir", "mkdir", _WRITE),
            ("mkfifo mknod", "mknod", _WRITE),
            ("link", "link", (0, "src", "read"), _TARGET),
            ("symlink", "symlink", (0, "src", "read"), _TARGET),
            ("rename replace", "move", (0, "src", "write"), _TARGET),
            ("remove unlink rmdir", "remove", _WRITE),
        ],
        "subprocess": [("Popen.__init__", "spawn", (1, "args", "read"), (10, "cwd", "folder"))],
    }
)
# Libraries that open files in native code of their own.
LIBRARIES = _functions(
    {
        "cv2": [
            ("imread", "access", (0, "filename", "read")),
            ("imwrite", "access", (0, "filename", "write")),
        ],
        "h5py": [("File.__init__", "access", (1, "name", "open"))],
        "pyarrow.parquet": [
            ("read_table", "access", (0, "source", "read")),
            ("ParquetFile.__init__", "access", (1, "source", "read")),
            ("ParquetWriter.__init__", "access", (1, "where", "write")),
        ],
        "sqlite3": [("connect", "connect", (0, "database", "write"))],
    }
)
# TensorFlow's lowest functions. The savers of Keras 2 and 3 are built on them and on the ones above.
TENSORFLOW = _functions({**NATIVE, "tensorflow": [_RECORD_WRITER]})
# Public functions whose many steps are one change, for a policy that makes or discards a change as a whole.
WHOLE_CHANGES = _functions(
    {
        "shutil": [("rmtree", "remove-tree", _WRITE)],
        "keras": [
            ("Model.save Model.save_weights Model.export", "access", (1, "filepath", "write")),
            ("saving.save_model models.save_model", "access", (1, "filepath", "write")),
        ],
        "tensorflow": [
            _RECORD_WRITER,
            ("data.Dataset.save", "access", (1, "path", "tree")),
            ("io.gfile.GFile.__init__", "access", (1, "name", "open")),
            ("io.gfile.copy", "copy", (0, "src", "read"), _TARGET),
            ("io.gfile.rename", "move", (0, "src", "write"), _TARGET),
            ("io.gfile.remove", "remove", _WRITE),
            ("io.gfile.rmtree", "remove-tree", _WRITE),
            ("io.write_file", "access", (0, "filename", "write")),
            ("saved_model.save", "access", (1, "export_dir", "tree")),
            ("summary.create_file_writer", "access", (0, "logdir", "folder")),
            ("train.Checkpoint.save train.Checkpoint.write", "access", (1, "file_prefix", "checkpoint")),
            ("train.CheckpointManager.save", "save-checkpoint"),
        ],
    }
)
