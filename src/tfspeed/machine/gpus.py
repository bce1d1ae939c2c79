"""Query NVIDIA's GPUs through the driver's NVML library, which does not start CUDA."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import pynvml


@dataclass(frozen=True)
class MigInstance:
    """Describes one part of a GPU that MIG has partitioned."""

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
    instances: tuple[MigInstance, ...] = ()  # those that this process may see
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
    """Holds one reading. Any field may be missing: MIG reports no use, and some boards no power."""

    percent: float | None = None
    memory_bytes: int | None = None
    total_memory_bytes: int | None = None
    watts: float | None = None
    processes: tuple[int, ...] = ()


@contextlib.contextmanager
def driver() -> Iterator[Driver]:
    """Yield the driver, whose GPUs can be read in the block. A script's own use of NVML is not disturbed."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        failure = Driver(problem=None if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND else str(error))
    else:
        try:
            yield _describe_driver()
        finally:
            _try_query(pynvml.nvmlShutdown)
        return
    yield failure


def read(gpu: Gpu) -> GpuReading:
    rates = _try_query(pynvml.nvmlDeviceGetUtilizationRates, gpu.handle)
    milliwatts = _try_query(pynvml.nvmlDeviceGetPowerUsage, gpu.handle)
    # Under MIG, the memory and the processes of the whole GPU are told only to an administrator.
    parts = [instance.handle for instance in gpu.instances] or [gpu.handle]
    memories = [memory for memory in map(_memory, _memory_handles(gpu)) if memory is not None]
    return GpuReading(
        None if rates is None else rates.gpu,
        sum(memory.used for memory in memories) if memories else None,
        sum(memory.total for memory in memories) if memories else None,
        None if milliwatts is None else milliwatts / 1000,
        tuple(pid for part in parts for pid in _processes(part)),
    )


def _memory_handles(gpu: Gpu) -> list[Any]:
    """Return one handle for each separate memory. Compute instances of one GPU instance share theirs."""
    shared = {part.gpu_instance: part.handle for part in gpu.instances if part.gpu_instance is not None}
    return [*shared.values(), *(p.handle for p in gpu.instances if p.gpu_instance is None)] or [gpu.handle]


def _memory(handle: Any) -> Any:
    # The first version of this query counts what the driver reserves as used, unlike nvidia-smi.
    newer = _try_query(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    return _try_query(pynvml.nvmlDeviceGetMemoryInfo, handle) if newer is None else newer


def _processes(handle: Any) -> Iterator[int]:
    """Yield the GPU's processes, with the clients of the Multi-Process Service, which are listed apart."""
    for query in (
        pynvml.nvmlDeviceGetComputeRunningProcesses,
        pynvml.nvmlDeviceGetMPSComputeRunningProcesses,
    ):
        yield from (process.pid for process in _try_query(query, handle) or ())


def _describe_driver() -> Driver:
    try:
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        return Driver(problem=str(error))
    gpus, withheld = [], 0
    for index in range(count):
        try:
            gpus.append(_describe_gpu(index, pynvml.nvmlDeviceGetHandleByIndex(index)))
        except pynvml.NVMLError as error:
            withheld += error.value == pynvml.NVML_ERROR_NO_PERMISSION  # as by a scheduler
    return Driver(
        tuple(gpus),
        _try_query(pynvml.nvmlSystemGetDriverVersion),
        _try_query(pynvml.nvmlSystemGetCudaDriverVersion),
        unreachable=count - len(gpus) - (withheld if gpus else 0),
    )


def _describe_gpu(index: int, handle: Any) -> Gpu:
    persistence = _try_query(pynvml.nvmlDeviceGetPersistenceMode, handle)
    mig_mode, _pending = _try_query(pynvml.nvmlDeviceGetMigMode, handle) or (None, None)
    partitioned = mig_mode == pynvml.NVML_DEVICE_MIG_ENABLE
    pci = _try_query(pynvml.nvmlDeviceGetPciInfo, handle)
    return Gpu(
        index,
        _try_query(pynvml.nvmlDeviceGetName, handle) or "NVIDIA GPU",
        _try_query(pynvml.nvmlDeviceGetUUID, handle),
        _try_query(pynvml.nvmlDeviceGetCudaComputeCapability, handle),
        None if persistence is None else bool(persistence),
        handle,
        partitioned,
        tuple(_instances(handle)) if partitioned else (),
        None if pci is None else (pci.domain, pci.bus, pci.device),
    )


def _instances(parent: Any) -> Iterator[MigInstance]:
    for position in range(_try_query(pynvml.nvmlDeviceGetMaxMigDeviceCount, parent) or 0):
        if (handle := _try_query(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, parent, position)) is not None:
            uuid = _try_query(pynvml.nvmlDeviceGetUUID, handle)
            yield MigInstance(uuid, handle, _try_query(pynvml.nvmlDeviceGetGpuInstanceId, handle))


def _try_query(query: Callable[..., Any], *arguments: Any) -> Any:
    """Return NVML's answer, or None if it is unsupported or not permitted, or the GPU is lost."""
    try:
        return query(*arguments)
    # Some drivers for WSL give a name that is no text.
    except (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError, UnicodeDecodeError):
        return None
