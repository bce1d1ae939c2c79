"""Query NVIDIA's GPUs through NVML, which does not start CUDA, and work out which ones CUDA would show."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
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
    direct = pynvml.nvmlDeviceGetComputeRunningProcesses
    for query in (direct, pynvml.nvmlDeviceGetMPSComputeRunningProcesses):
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


def visible(gpus: Sequence[Gpu]) -> tuple[Gpu, ...]:
    """Return the visible GPUs. Their count is always right; `is_visible` tells whether they are these."""
    if (entries := _entries()) is None:
        return tuple(gpus)
    found: set[Gpu] = set()
    for position, entry in enumerate(entries):
        # CUDA stops reading at an entry that does not name one GPU.
        if len(named := _named_by(entry, gpus)) != 1:
            break
        if entry in entries[:position]:  # and gives none at all for one that is repeated
            return ()
        found.update(named)
    return tuple(gpu for gpu in gpus if gpu in found)


def is_visible(gpu: Gpu, gpus: Sequence[Gpu]) -> bool | None:
    """Return whether CUDA shows this GPU, or None if that depends on its order, which is fastest first."""
    shown = visible(gpus)
    by_slots = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or len({each.name for each in gpus}) == 1
    if not by_slots and 0 < len(shown) < len(gpus) and any(map(str.isdecimal, _entries() or ())):
        return None
    return gpu in shown


def cuda_entry_of(number: int) -> str:
    """Return what CUDA_VISIBLE_DEVICES calls the GPU that has this number in CUDA."""
    entries = _entries() or []
    return entries[number] if number < len(entries) else str(number)


def uuid_of(number: int, gpus: Sequence[Gpu]) -> str | None:
    """Return the UUID of the GPU or MIG instance that has this number in CUDA, if its order is by slots."""
    if (entry := cuda_entry_of(number)).startswith("MIG-"):
        return entry
    if len(named := _named_by(entry, gpus)) != 1:
        return None
    return (named[0].instances or named)[0].uuid


def _entries() -> list[str] | None:
    """Return the entries of CUDA_VISIBLE_DEVICES, of which NVML itself takes no notice."""
    given = os.environ.get("CUDA_VISIBLE_DEVICES")
    return None if given is None else [_normalized(entry.strip()) for entry in given.split(",")]


def _normalized(entry: str) -> str:
    """Return the entry as CUDA reads it. It takes the number at the start, so "0 1" names one GPU."""
    return str(int(number[0])) if (number := re.match(r"\+?[0-9]+", entry)) else entry


def _by_slot(gpus: Sequence[Gpu]) -> Sequence[Gpu]:
    """Sort GPUs by PCI slot. NVML's own numbers usually follow the slots, but it promises no order."""
    return sorted(gpus, key=lambda gpu: gpu.slot or ()) if all(gpu.slot for gpu in gpus) else gpus


def _named_by(entry: str, gpus: Sequence[Gpu]) -> Sequence[Gpu]:
    if entry.isdecimal():  # CUDA counts only the GPUs that it can open
        return _by_slot(gpus)[int(entry) : int(entry) + 1]
    if entry.startswith(("GPU-", "MIG-GPU-")):  # the second goes on with /GPU INSTANCE/COMPUTE INSTANCE
        start = entry.removeprefix("MIG-").partition("/")[0]
        return [gpu for gpu in gpus if (gpu.uuid or "").startswith(start)]
    if entry.startswith("MIG-"):
        return [gpu for gpu in gpus for part in gpu.instances if (part.uuid or "").startswith(entry)]
    return ()
