"""Call a loader in worker processes. Each calling thread borrows one, so order is the caller's to keep."""

import io
import json
import os
import pickle
import queue
import subprocess
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Sequence
from multiprocessing import Pipe
from types import ModuleType
from typing import Any

import cloudpickle
import keras
import psutil

from tfspeed.experiment.budget import Budget
from tfspeed.internals.graph import python_calls
from tfspeed.machine.cpu import usable_cores
from tfspeed.refusal import Refusal
from tfspeed.report import units
from tfspeed.runtime import memory
from tfspeed.runtime.loaders import random_streams
from tfspeed.runtime.loaders.examination import LoaderSample, parts_of, same
from tfspeed.runtime.loaders.reach import Reach, is_users_module, reach_of
from tfspeed.runtime.loaders.worker import STAND_INS

_POSITIONS = {id(value): position for position, value in enumerate(STAND_INS)}
_registry_lock = threading.Lock()
_MOST_WORKERS = 8
_BYTES_SENT_A_SECOND = 3e8  # to a worker, and unpickled there
# A new interpreter: a fork would inherit TensorFlow's locks, and `spawn` would run the script again.
_PROGRAM = (
    "import json, sys; sys.path[:], *arguments = json.loads(sys.argv[1]); "
    f"from {__package__}.worker import serve; serve(*arguments)"
)


class _Pickler(cloudpickle.Pickler):
    def persistent_id(self, value: Any) -> int | None:
        if random_streams.is_global(value):
            return _POSITIONS[id(value)]
        # Either would make each worker import TensorFlow, for nothing.
        if value is keras.utils.PyDataset:
            return _POSITIONS[id(object)]
        return _POSITIONS[id(None)] if python_calls.is_wrapper(value) else None

    def reducer_override(self, value: Any) -> Any:
        if type(value) is ModuleType and value is python_calls.autograph_module():
            return python_calls.autograph_module, ()
        return super().reducer_override(value)


class _Limited(io.BytesIO):
    def __init__(self, most: int) -> None:
        super().__init__()
        self._most = most

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self._most:
            raise Refusal("memory", "a copy of its data for each worker would not fit the memory budget")
        return super().write(data)


def _pickled(function: object, known: list[random_streams.Stream], most_bytes: int) -> bytes:
    """Return a loader and its random streams for a process that has run no user code, or raise a Refusal."""
    # The user's modules go by value: an import would run them again, and lose what was set in them.
    file = _Limited(most_bytes)
    with _registry_lock:
        by_value = cloudpickle.list_registry_pickle_by_value()
        modules = [
            module
            for name, module in list(sys.modules.items())
            if is_users_module(module) and module.__name__ == name and name not in by_value
        ]
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        try:
            _Pickler(file).dump((function, known))
        except Refusal:
            raise
        except Exception as error:
            raise Refusal("cannot-send", f"it cannot be copied to another process: {error}") from error
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue()


def worker_count() -> int:
    return min(max(usable_cores(), 2), _MOST_WORKERS)


class _Process:
    def __init__(self) -> None:
        self.connection, theirs = Pipe()
        self.loader: bytes | None = None
        with theirs:
            settings = json.dumps([list(map(str, sys.path)), theirs.fileno(), os.getpid()])
            self.child = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _PROGRAM, settings],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "CUDA_VISIBLE_DEVICES": "-1", "TF_CPP_MIN_LOG_LEVEL": "3"},
                start_new_session=True,  # Ctrl-C is the script's to handle.
            )

    def ask(self, loader: bytes, seed: int | None, arguments: tuple[Any, ...] | None) -> None:
        self.connection.send((None if loader is self.loader else loader, seed, arguments))
        self.loader = loader

    def answer(self, budget: Budget | None = None) -> tuple[Any, Exception | None]:
        while budget is not None and not self.connection.poll(0.05):
            budget.check()
        result, error = pickle.loads(self.connection.recv_bytes())
        return result, error


def _end(processes: list[_Process], parent: int) -> None:
    while processes and os.getpid() == parent:
        child = processes.pop().child
        child.kill()
        child.wait()


class Workers:
    """Stands in for `function`. Where the workers cannot be used, it calls `function` here."""

    def __init__(
        self,
        function: Callable[..., Any],
        samples: Sequence[LoaderSample],
        draws: bool,
        budget_bytes: int | None,
    ) -> None:
        self._function, self._samples = function, samples
        self._draws, self._budget_bytes = draws, budget_bytes
        self.count, self.startup_seconds, self.refresh_seconds = worker_count(), 0.0, 0.0
        self._lock, self._parent = threading.Lock(), os.getpid()
        self._processes: list[_Process] = []
        self._idle: queue.SimpleQueue[_Process] = queue.SimpleQueue()
        self._sent: tuple[bytes, Reach] | None = None
        self._started = self._stopped = False
        self._claimed = 0
        weakref.finalize(self, _end, self._processes, self._parent)

    def start(self, budget: Budget | None = None) -> None:
        """Start the processes. Raise a Refusal unless each gives the sampled results for the same draws."""
        with self._lock:
            if self._started or self._stopped:
                return
            began = time.perf_counter()
            try:
                self._launch(budget)
            except BaseException as error:
                self.stop()
                if not isinstance(error, OSError | EOFError):
                    raise
                raise Refusal("cannot-send", "a worker process could not start") from error
            self._started, self.startup_seconds = True, time.perf_counter() - began

    def _launch(self, budget: Budget | None) -> None:
        if os.name != "posix":
            raise Refusal("cannot-send", "worker processes need Linux or macOS")
        began, loader = time.perf_counter(), self._current()
        self.refresh_seconds = time.perf_counter() - began + self.count * len(loader) / _BYTES_SENT_A_SECOND
        started = []
        for _ in range(self.count):
            started.append(process := _Process())
            self._processes.append(process)
        for sample in [None, *self._samples[:2]]:
            for process in started:
                process.ask(loader, *((sample.seed, sample.arguments) if sample else (None, None)))
            for process in started:
                result, error = process.answer(budget)
                if error is not None:
                    raise Refusal("cannot-send", f"it fails in another process: {error!r}")
                if sample and sample.reproducible and not same(parts_of(result), sample.parts):
                    raise Refusal("differs", "it gives other values in another process")
        size = sum(_private_bytes(process.child.pid) for process in started) + len(loader)
        if size > memory.unclaimed(self._budget_bytes):
            raise Refusal("memory", f"the workers take {units.size(size)}, more than the budget has left")
        memory.claim(self, size)
        self._claimed = size
        for process in started:
            self._idle.put(process)
        if self._stopped:
            self.stop()  # The search was abandoned meanwhile.

    def stop(self) -> None:
        self._stopped = True
        _end(self._processes, self._parent)
        memory.claim(self, 0)

    def refresh(self) -> None:
        """Send the loader again before the next call, since its data may have changed."""
        self._sent = None

    def _current(self) -> bytes:
        """Return the pickled loader, pickled again if it has changed."""
        # A callback may have set a global or an attribute that the loader reads.
        if (sent := self._sent) is None or sent[1].changed():
            reach = reach_of(self._function)
            # The workers' own claim covers the copies that this one replaces.
            most = (self._claimed + memory.unclaimed(self._budget_bytes)) // (self.count + 1)
            sent = self._sent = _pickled(self._function, reach.all_streams, most), reach.quick()
        return sent[0]

    def __call__(self, *arguments: Any) -> Any:
        if self._stopped or os.getpid() != self._parent:
            return self._function(*arguments)
        try:
            result, error = self._remotely(arguments)
        except Exception as failure:  # noqa: BLE001  Our failure is not the training's.
            if not self._stopped:
                self.stop()
                message = "tfspeed's worker processes failed, and the loader now runs as written"
                warnings.warn(f"{message}: {failure!r}", RuntimeWarning, stacklevel=1)
        else:
            if error is None:
                return result
            if self._draws:
                raise error  # Another call would draw again, and might hide it.
        # This raises the very error that the original would, or none if only a worker lacks something.
        return self._function(*arguments)

    def _remotely(self, arguments: tuple[Any, ...]) -> tuple[Any, Exception | None]:
        self.start()
        with self._lock:
            if self._stopped:
                raise EOFError
            loader = self._current()
        process = self._idle.get()
        try:
            process.ask(loader, None, arguments)
            result, error = process.answer()
            if error is not None:
                process.loader = None  # It may have been the loading that failed.
            return result, error
        finally:
            self._idle.put(process)


def _private_bytes(pid: int) -> int:
    used = psutil.Process(pid).memory_info()
    return int(used.rss - getattr(used, "shared", 0))


class WithWorkers(keras.utils.PyDataset):
    """Gives the user's dataset other settings, while their object keeps its own."""

    def __init__(self, dataset: Any, read: Callable[[int], Any], workers: int, queued: int) -> None:
        super().__init__(workers=workers, use_multiprocessing=False, max_queue_size=queued)
        self._dataset, self._read = dataset, read

    def __len__(self) -> int:
        return int(self._dataset.num_batches)

    def __getitem__(self, index: int) -> Any:
        return self._read(index)

    def on_epoch_end(self) -> None:
        self._dataset.on_epoch_end()
        if isinstance(self._read, Workers):
            self._read.refresh()

    def close(self) -> None:
        if isinstance(self._read, Workers):
            self._read.stop()
        memory.claim(self, 0)
