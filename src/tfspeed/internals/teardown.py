"""Tell whether anybody could notice if the interpreter did not free its objects at exit.

Freeing those of TensorFlow and Keras takes over a second. Imports no TensorFlow.
"""

import contextlib
import gc
import inspect
import io
import os
import stat
import sys
import weakref
import zipfile
from importlib.machinery import EXTENSION_SUFFIXES
from types import BuiltinFunctionType, FunctionType, GeneratorType, ModuleType
from typing import Any

_LIBRARIES = ("tensorflow.", "keras.", "tf_keras.", "tfspeed.")
# The finalizers of these modules only give back memory, or close a file that is read.
_FREEING = (
    "numpy.lib.npyio.",
    "tensorflow.python.eager.context.",
    "tensorflow.python.eager.monitoring.",
    "tensorflow.python.eager.polymorphic_function.",
    "tensorflow.python.framework.",
    "tensorflow.python.grappler.cluster.",
    "tensorflow.python.ops.resource_variable_ops.",
    "tensorflow.python.trackable.resource.",
)
# The finalizers of these modules are called when atexit lets go of its arguments, frozen or not.
_CALLED_ANYWAY = ("tfspeed.internals.graph.own_python.", "tfspeed.internals.imports.")
# The callbacks of their weak references only drop an entry from a table.
_FORGETTING = ("weakref.", "_weakrefset.", "importlib.", "_frozen_importlib.", "logging.")
_FORGETTING_NATIVELY = ("_destroy", "_localdummy_destroyed", "")  # of abc, threading and pybind11
# Nothing shows what a native object does when it is freed. Those of these packages, like the standard
# library's, write only to a descriptor that they hold open.
_KNOWN_NATIVE = tuple(
    f"{name}."
    for name in [
        "PIL",
        "charset_normalizer",
        "contourpy",
        "google._upb",
        "h5py",
        "kiwisolver",
        "markupsafe",
        "matplotlib",
        "ml_dtypes",
        "msgspec",
        "numpy",
        "optree",
        "pandas",
        "psutil",
        "pydantic_core",  # which typer loads
        "requests.packages",
        "scipy",
        "sklearn",
        "tensorflow",
        "wrapt",
        "yaml",
    ]
)
_STREAMS = (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)
_KEEPING_NO_DATA = ("/dev/null", "/dev/nvidia", "anon_inode:")
_LAST_STANDARD_STREAM = 2


def may_be_noticed(at_exit: bool) -> bool:
    """Return whether something may be left to write, or an object that is not frozen has work to do at exit.

    Before the exit, the answer also covers what these objects may yet come to do.
    """
    if sys.platform != "linux" or sys.stdout is not sys.__stdout__ or sys.stderr is not sys.__stderr__:
        return True
    if _is_writing() or not all(map(_is_known, list(sys.modules.items()))):
        return True
    objects = gc.get_objects()
    # By `id`, and without `getattr`, since a class may compare itself or answer in its own way.
    kinds = dict(zip(map(id, map(type, objects)), map(type, objects), strict=True))
    watched = {key for key, kind in kinds.items() if _has_work_at_its_end(kind)}
    return any(id(type(each)) in watched and not _is_finished(each, at_exit) for each in objects)


def _is_writing() -> bool:
    """Return whether a file, pipe or socket is open for writing, besides the standard streams."""
    try:
        paths = [each.path for each in os.scandir("/proc/self/fd") if int(each.name) > _LAST_STANDARD_STREAM]
    except OSError:
        return True
    for path in paths:
        with contextlib.suppress(FileNotFoundError):  # It has been closed since, like the listing's own.
            if os.lstat(path).st_mode & stat.S_IWUSR and not os.readlink(path).startswith(_KEEPING_NO_DATA):
                return True
    return False


def _is_known(entry: tuple[str, object]) -> bool:
    """Return whether an entry of `sys.modules` is written in Python, or is native code that we know."""
    name, module = entry
    # A lazy module would load itself on being asked for an attribute.
    held = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
    if not (isinstance(path := held.get("__file__"), str) and path.endswith(tuple(EXTENSION_SUFFIXES))):
        return True
    names = name, held.get("__name__")  # Cython also enters some modules under a short name.
    return name in sys.stdlib_module_names or any(_is_among(each, _KNOWN_NATIVE) for each in names)


def _has_work_at_its_end(kind: type) -> bool:
    # An iterator's threads would run on while C++ tears itself down.
    if issubclass(kind, weakref.ref) or any(each.__name__ == "OwnedIterator" for each in kind.__mro__):
        return True
    finalizing = [vars(each).get("__module__") for each in kind.__mro__ if "__del__" in vars(each)]
    if not all(_is_among(module, _FREEING + _CALLED_ANYWAY) for module in finalizing):
        return True
    # A library's finalizer may call the methods of a script's subclass.
    return bool(finalizing) and not _is_among(vars(kind).get("__module__"), _LIBRARIES + _FREEING)


def _is_finished(value: Any, at_exit: bool) -> bool:
    kind = type(value)
    if kind is GeneratorType:
        if value.gi_frame is None or _is_among(value.gi_frame.f_globals.get("__name__"), _LIBRARIES):
            return True
        return at_exit and inspect.getgeneratorstate(value) != inspect.GEN_SUSPENDED
    if issubclass(kind, weakref.ref):
        callback = weakref.ref.__callback__.__get__(value)  # type: ignore[misc]
        if type(callback) is FunctionType:
            return _is_among(callback.__module__, _FORGETTING + _LIBRARIES)
        if callback is None or type(callback) is weakref.finalize:  # which does nothing after atexit
            return True
        return type(callback) is BuiltinFunctionType and callback.__name__ in _FORGETTING_NATIVELY
    if kind in _STREAMS:
        try:
            return bool(value.closed or not value.writable() or _is_flushed_anyway(value))
        except ValueError:  # It is detached.
            return False
    if kind is zipfile.ZipFile:
        return value.fp is None or value.mode == "r"
    return kind in (io.BytesIO, io.StringIO)


def _is_flushed_anyway(stream: Any) -> bool:
    """Return whether it is a part of a standard stream. Another one on the same descriptor is not flushed."""
    buffers = [getattr(each, "buffer", None) for each in (sys.stdout, sys.stderr)]
    parts = (sys.stdout, sys.stderr, *buffers, *(getattr(each, "raw", None) for each in buffers))
    return any(stream is part for part in parts)


def _is_among(module: object, packages: tuple[str, ...]) -> bool:
    return isinstance(module, str) and f"{module}.".startswith(packages)
