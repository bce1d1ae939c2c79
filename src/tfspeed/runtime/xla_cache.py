"""Keep the programs that XLA compiles for TensorFlow, through TensorFlow's own persistent cache.

That cache fails the user's call if a file is damaged or the disk is full, and its key holds neither the
machine nor the version. So it gets a folder in this process's memory. A function's programs are put there
from `CompiledPrograms` before its first call, and new ones are taken from there.
"""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec
import tensorflow as tf

from tfspeed.failures import Guard
from tfspeed.internals.graph import xla_twins
from tfspeed.internals.patches import Original
from tfspeed.runtime.compiled_programs import CompiledPrograms

_PROGRAMS, _AUTOTUNING = "ram://tfspeed/programs", "ram://tfspeed/autotuning"
# TensorFlow aborts on a flag that it does not know, and fails a call whose program it cannot serialize.
# XLA drops flags as well as adding them, so a later version counts only once it has been tried.
_HAS_CACHE = tf.__version__.startswith(("2.22.",))
# Nothing can take that failure back, so these are the devices on which it has been tried.
_DEVICES = "CPU,XLA_CPU_JIT"
_LEAST_COMPILE_SECONDS, _LEAST_TUNING_SECONDS = 0.005, 0.3
_MOST_TUNINGS = 4096
_MOST_SHAPES = 64  # whose programs are kept for one function
_STEERING = ("TF_", "XLA_", "CUDNN_", "CUBLAS_", "ONEDNN_", "DNNL_", "NVIDIA_TF32_")
_NOT_STEERING = ("TF_CPP_", "TF_CONFIG", "TF_FORCE_GPU_")
_changed: set[str] = set()  # the variables that an outer block has already added to


class XlaCache:
    """Sends each eager call that uses XLA to its twin. Only a function of `is_safe` nodes has one."""

    def __init__(self, store: CompiledPrograms, is_safe: Callable[[Any], bool]) -> None:
        self._store, self._is_safe = store, is_safe
        self.reused = 0  # first calls that compiled nothing
        self._files: dict[str, list[str]] = {}  # by the name of a function, those that the store has of it
        self._tunings: set[str] | None = None  # likewise, once a GPU's have been put in their folder
        self._in_memory: set[str] = set()
        self._has_compiled = False
        self._lock = threading.RLock()
        self._guard = Guard("keeping XLA's compiled programs", "They are compiled as without tfspeed.")

    def patches(self) -> Iterator[tuple[Any, str, Callable[..., Any]]]:
        yield *xla_twins.caller(), self._call
        for owner, name, reads_flags in xla_twins.starters():
            yield owner, name, functools.partial(_start, reads_flags)

    def _call(self, original: Original, function: Any, *arguments: Any) -> Any:
        if (twins := xla_twins.twins_beside(function)) is None:
            return original(function, *arguments)
        if function.name not in twins:
            twins[function.name] = None
            with self._guard, self._lock:
                if (made := xla_twins.twin_of(function, self._is_safe)) is not None:
                    self._put_in_memory(made.programs)
                    twins[function.name] = made
        if (twin := twins[function.name]) is None:
            return original(function, *arguments)
        start = time.perf_counter()
        try:
            if self._has_compiled or self._tunings is None:
                results = original(twin.function, *arguments)
            else:
                # XLA reads its flags for a GPU at the first compilation, if not before.
                with _with_flags(["XLA_FLAGS"]):
                    results, self._has_compiled = original(twin.function, *arguments), True
        except tf.errors.OpError as error:
            if not twin.is_compiled or isinstance(error, tf.errors.ResourceExhaustedError):
                raise
            twins[function.name] = None
        else:
            if (seconds := time.perf_counter() - start) > _LEAST_COMPILE_SECONDS or not twin.has_run:
                with self._guard, self._lock:
                    self.reused += not self._keep_new_files(twin.programs) and self._is_reuse(twin)
                    if seconds > _LEAST_TUNING_SECONDS:
                        self._keep_tunings()
                twin.has_run = True
            return results
        # The script gets the error with its own names and lines, if the fault is not the twin's.
        return original(function, *arguments)

    def _is_reuse(self, twin: xla_twins.Twin) -> bool:
        return not twin.has_run and any(map(self._files.get, twin.programs))

    @functools.cached_property
    def _setup(self) -> str:
        """Name all that a program depends on, besides its function and what `CompiledPrograms` knows."""
        variables = [
            (k, v)
            for k, v in os.environ.items()
            if k.startswith(_STEERING) and not k.startswith(_NOT_STEERING)
        ]
        gpus = [
            tf.config.experimental.get_device_details(gpu) for gpu in tf.config.get_visible_devices("GPU")
        ]
        build = tf.__version__, tf.version.GIT_VERSION, dict(tf.sysconfig.get_build_info())
        threads = tf.config.threading.get_intra_op_parallelism_threads()
        return repr((build, threads, sorted(variables), gpus, _gpu_software() if gpus else None))

    def _read(self, key: str, kind: Any) -> Any:
        return (
            kind() if (held := self._store.get(self._setup + key)) is None else msgspec.msgpack.decode(held)
        )

    def _write(self, key: str, value: object) -> None:
        self._store.put(self._setup + key, msgspec.msgpack.encode(value))

    def _put_in_memory(self, functions: Iterable[str]) -> None:
        if self._tunings is None and tf.config.get_visible_devices("GPU"):
            self._tunings = set(results := self._read(_AUTOTUNING, dict))
            for name, contents in results.items():
                _write_file(_AUTOTUNING, name, contents)
        for function in set(functions) - self._files.keys():
            self._files[function] = []
            for name in self._read(function, list):
                if program := self._store.get(self._setup + name):
                    _write_file(_PROGRAMS, name, program)
                    self._files[function].append(name)
                    self._in_memory.add(name)

    def _keep_new_files(self, functions: Iterable[str]) -> bool:
        """Move what has been compiled for these functions to the store, and return whether there was any."""
        has_new = False
        for name in _files_in(_PROGRAMS, ".pb") - self._in_memory:
            program = _read_file(_PROGRAMS, name)
            # A program holds its function's name. One that has no twin could never be asked for again.
            if owner := next((each for each in self._files if each.encode() in program), None):
                has_new |= owner in functions
                self._files[owner] = [*self._files[owner], name][-_MOST_SHAPES:]
                self._store.put(self._setup + name, program)
                self._write(owner, self._files[owner])
            tf.io.gfile.remove(f"{_PROGRAMS}/{name}")
        return has_new

    def _keep_tunings(self) -> None:
        """Add the results of XLA's autotuning on a GPU to the store's, of which the oldest make way."""
        if self._tunings is None or not (new := _files_in(_AUTOTUNING, ".textproto") - self._tunings):
            return
        self._tunings |= new
        results = self._read(_AUTOTUNING, dict) | {name: _read_file(_AUTOTUNING, name) for name in new}
        self._write(_AUTOTUNING, dict(list(results.items())[-_MOST_TUNINGS:]))


def _start(
    reads_flags: Callable[[Any], bool], original: Original, held: Any, *args: Any, **kwargs: Any
) -> Any:
    if not reads_flags(held):
        return original(held, *args, **kwargs)
    with _with_flags(["TF_XLA_FLAGS", "XLA_FLAGS"]):
        return original(held, *args, **kwargs)


@contextlib.contextmanager
def _with_flags(variables: Iterable[str]) -> Iterator[None]:
    """Add our flags to the user's for the block alone, so that the script and its children see none."""
    with contextlib.ExitStack() as undo:
        for variable in variables if _HAS_CACHE else ():
            given = os.environ.get(variable, "").strip()
            # A value that is no flag names a file of flags.
            if (not given or given.startswith("--")) and variable not in _changed:
                _changed.add(variable)
                os.putenv(variable, " ".join(filter(None, (given, *_flags_for(variable, given)))))
                undo.callback(_restore, variable)
        yield


def _flags_for(variable: str, given: str) -> Iterator[str]:
    if variable == "XLA_FLAGS" and "autotun" not in given:
        yield f"--xla_gpu_per_fusion_autotune_cache_dir={_AUTOTUNING}"
    if variable == "TF_XLA_FLAGS" and "persistent_cache_directory" not in given:
        yield f"--tf_xla_persistent_cache_directory={_PROGRAMS}"
        if "persistent_cache_device_types" not in given:
            yield f"--tf_xla_persistent_cache_device_types={_DEVICES}"


def _restore(variable: str) -> None:
    _changed.discard(variable)
    if variable in os.environ:
        os.putenv(variable, os.environ[variable])
    else:
        os.unsetenv(variable)


def _gpu_software() -> list[str]:
    """Name the driver's and CUDA's libraries that this process has loaded, with their sizes."""
    paths: set[str] = set()
    with contextlib.suppress(OSError), open("/proc/self/maps", encoding="utf-8", errors="replace") as maps:
        paths = {line.split(maxsplit=5)[-1].strip() for line in maps}
    wanted = ("libcuda.so", "libcudart.so", "libcudnn.so", "libcublas.so", "libamdhip")
    return sorted(
        f"{path} {os.path.getsize(path)}" for path in paths if os.path.basename(path).startswith(wanted)
    )


def _files_in(folder: str, ending: str) -> set[str]:
    names = tf.io.gfile.listdir(folder) if tf.io.gfile.isdir(folder) else ()
    return {name for name in map(os.path.basename, names) if name.endswith(ending)}


def _read_file(folder: str, name: str) -> bytes:
    with tf.io.gfile.GFile(f"{folder}/{name}", "rb") as file:
        return bytes(file.read())


def _write_file(folder: str, name: str, contents: bytes) -> None:
    # Another thread may be compiling, and must not read a part of it.
    tf.io.gfile.makedirs(folder)
    with tf.io.gfile.GFile(partial := f"{folder}/{name}.partial", "wb") as file:
        file.write(contents)
    tf.io.gfile.rename(partial, f"{folder}/{name}", overwrite=True)
