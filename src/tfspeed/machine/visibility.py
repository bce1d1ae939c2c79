"""Work out which GPUs CUDA_VISIBLE_DEVICES leaves to a job. NVML itself takes no notice of it."""

import os
import re
from collections.abc import Sequence

from tfspeed.machine.gpus import Gpu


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
