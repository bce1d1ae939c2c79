"""NVIDIA's GPUs, as the driver's NVML library tells of them. Asking it does not start CUDA."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import pynvml


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    uuid: str | None
    capability: tuple[int, int] | None
    persistent: bool | None
    handle: Any = field(default=None, repr=False, compare=False)
    partitioned: bool = False  # into MIG instances


@dataclass(frozen=True)
class Driver:
    gpus: tuple[Gpu, ...] = ()
    version: str | None = None
    cuda: int | None = None  # the newest that it runs, such as 12040
    problem: str | None = None  # why an installed driver does not answer
    unreachable: int = 0  # GPUs that it counts and cannot open


@dataclass(frozen=True)
class Reading:
    """Any of these may be missing: a MIG instance tells no use, and some boards tell no power."""

    percent: float | None = None
    memory_bytes: int | None = None
    total_memory_bytes: int | None = None
    watts: float | None = None
    processes: tuple[int, ...] = ()


@contextlib.contextmanager
def driver() -> Iterator[Driver]:
    """Its GPUs can be read inside the block. NVML counts its users, so a script's own is not disturbed."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        failure = Driver(problem=None if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND else str(error))
    else:
        try:
            yield _survey()
        finally:
            _asked(pynvml.nvmlShutdown)
        return
    yield failure


def read(gpu: Gpu) -> Reading:
    rates = _asked(pynvml.nvmlDeviceGetUtilizationRates, gpu.handle)
    memory = _asked(pynvml.nvmlDeviceGetMemoryInfo, gpu.handle)
    milliwatts = _asked(pynvml.nvmlDeviceGetPowerUsage, gpu.handle)
    processes = _asked(pynvml.nvmlDeviceGetComputeRunningProcesses, gpu.handle) or ()
    return Reading(
        None if rates is None else rates.gpu,
        None if memory is None else memory.used,
        None if memory is None else memory.total,
        None if milliwatts is None else milliwatts / 1000,
        tuple(process.pid for process in processes),
    )


def is_visible(gpu: Gpu) -> bool:
    """Whether CUDA_VISIBLE_DEVICES lets a job have it. CUDA stops reading at an entry that names no GPU."""
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return True
    for entry in map(str.strip, os.environ["CUDA_VISIBLE_DEVICES"].split(",")):
        if entry.isdecimal():
            if int(entry) == gpu.index:
                return True
        elif entry.startswith("MIG-"):  # an instance's name does not say whose it is
            if gpu.partitioned:
                return True
        elif not entry.startswith("GPU-"):
            return False
        elif (gpu.uuid or "").startswith(entry):
            return True
    return False


def _survey() -> Driver:
    count = _asked(pynvml.nvmlDeviceGetCount) or 0
    handles = {index: _asked(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(count)}
    gpus = tuple(_described(index, handle) for index, handle in handles.items() if handle is not None)
    return Driver(
        gpus,
        _asked(pynvml.nvmlSystemGetDriverVersion),
        _asked(pynvml.nvmlSystemGetCudaDriverVersion),
        unreachable=count - len(gpus),
    )


def _described(index: int, handle: Any) -> Gpu:
    persistence = _asked(pynvml.nvmlDeviceGetPersistenceMode, handle)
    mig_mode, _pending = _asked(pynvml.nvmlDeviceGetMigMode, handle) or (None, None)
    return Gpu(
        index,
        _asked(pynvml.nvmlDeviceGetName, handle) or "NVIDIA GPU",
        _asked(pynvml.nvmlDeviceGetUUID, handle),
        _asked(pynvml.nvmlDeviceGetCudaComputeCapability, handle),
        None if persistence is None else bool(persistence),
        handle,
        mig_mode == pynvml.NVML_DEVICE_MIG_ENABLE,
    )


def _asked(query: Callable[..., Any], *arguments: Any) -> Any:
    """None where NVML refuses: not supported, not permitted, too old a driver, or a lost GPU."""
    try:
        return query(*arguments)
    # Some drivers for WSL give a name that is no text.
    except (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError, UnicodeDecodeError):
        return None
