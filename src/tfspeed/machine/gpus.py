"""NVIDIA's GPUs, as the driver's NVML library tells of them. Asking it does not start CUDA."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import pynvml


@dataclass(frozen=True)
class Instance:
    """A part of a GPU, under MIG."""

    uuid: str | None
    handle: Any = field(default=None, repr=False, compare=False)
    gpu_instance: int | None = None  # its compute instances share one memory


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    uuid: str | None
    capability: tuple[int, int] | None
    persistent: bool | None
    handle: Any = field(default=None, repr=False, compare=False)
    partitioned: bool = False  # into MIG instances
    instances: tuple[Instance, ...] = ()  # those that this process may see
    slot: tuple[int, int, int] | None = field(default=None, compare=False)  # PCI domain, bus and device


@dataclass(frozen=True)
class Driver:
    gpus: tuple[Gpu, ...] = ()
    version: str | None = None
    cuda: int | None = None  # the newest that it runs, such as 12040
    problem: str | None = None  # why an installed driver does not answer
    unreachable: int = 0  # GPUs that it counts and cannot open, other than those kept for other jobs


@dataclass(frozen=True)
class GpuReading:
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


def read(gpu: Gpu) -> GpuReading:
    rates = _asked(pynvml.nvmlDeviceGetUtilizationRates, gpu.handle)
    milliwatts = _asked(pynvml.nvmlDeviceGetPowerUsage, gpu.handle)
    # Under MIG, the memory and the processes of the whole GPU are told only to an administrator.
    parts = [instance.handle for instance in gpu.instances] or [gpu.handle]
    memories = [memory for memory in map(_memory, _one_for_each_memory(gpu)) if memory is not None]
    return GpuReading(
        None if rates is None else rates.gpu,
        sum(memory.used for memory in memories) if memories else None,
        sum(memory.total for memory in memories) if memories else None,
        None if milliwatts is None else milliwatts / 1000,
        tuple(pid for part in parts for pid in _processes(part)),
    )


def _one_for_each_memory(gpu: Gpu) -> list[Any]:
    shared = {part.gpu_instance: part.handle for part in gpu.instances if part.gpu_instance is not None}
    return [*shared.values(), *(p.handle for p in gpu.instances if p.gpu_instance is None)] or [gpu.handle]


def _memory(handle: Any) -> Any:
    """The first version counts what the driver reserves as used, unlike nvidia-smi."""
    newer = _asked(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    return _asked(pynvml.nvmlDeviceGetMemoryInfo, handle) if newer is None else newer


def _processes(handle: Any) -> Iterator[int]:
    """The clients of the Multi-Process Service have a list of their own."""
    for query in (
        pynvml.nvmlDeviceGetComputeRunningProcesses,
        pynvml.nvmlDeviceGetMPSComputeRunningProcesses,
    ):
        yield from (process.pid for process in _asked(query, handle) or ())


def _survey() -> Driver:
    try:
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        return Driver(problem=str(error))
    gpus, withheld = [], 0
    for index in range(count):
        try:
            gpus.append(_described(index, pynvml.nvmlDeviceGetHandleByIndex(index)))
        except pynvml.NVMLError as error:
            withheld += error.value == pynvml.NVML_ERROR_NO_PERMISSION  # as by a scheduler
    return Driver(
        tuple(gpus),
        _asked(pynvml.nvmlSystemGetDriverVersion),
        _asked(pynvml.nvmlSystemGetCudaDriverVersion),
        unreachable=count - len(gpus) - (withheld if gpus else 0),
    )


def _described(index: int, handle: Any) -> Gpu:
    persistence = _asked(pynvml.nvmlDeviceGetPersistenceMode, handle)
    mig_mode, _pending = _asked(pynvml.nvmlDeviceGetMigMode, handle) or (None, None)
    partitioned = mig_mode == pynvml.NVML_DEVICE_MIG_ENABLE
    pci = _asked(pynvml.nvmlDeviceGetPciInfo, handle)
    return Gpu(
        index,
        _asked(pynvml.nvmlDeviceGetName, handle) or "NVIDIA GPU",
        _asked(pynvml.nvmlDeviceGetUUID, handle),
        _asked(pynvml.nvmlDeviceGetCudaComputeCapability, handle),
        None if persistence is None else bool(persistence),
        handle,
        partitioned,
        tuple(_instances(handle)) if partitioned else (),
        None if pci is None else (pci.domain, pci.bus, pci.device),
    )


def _instances(parent: Any) -> Iterator[Instance]:
    for place in range(_asked(pynvml.nvmlDeviceGetMaxMigDeviceCount, parent) or 0):
        if (handle := _asked(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, parent, place)) is not None:
            uuid = _asked(pynvml.nvmlDeviceGetUUID, handle)
            yield Instance(uuid, handle, _asked(pynvml.nvmlDeviceGetGpuInstanceId, handle))


def _asked(query: Callable[..., Any], *arguments: Any) -> Any:
    """None where NVML refuses: not supported, not permitted, too old a driver, or a lost GPU."""
    try:
        return query(*arguments)
    # Some drivers for WSL give a name that is no text.
    except (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError, UnicodeDecodeError):
        return None
