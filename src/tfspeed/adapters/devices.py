"""Describe the devices of the framework that trains. Imports no other framework."""

import importlib
from typing import NamedTuple

from tfspeed.machine import cpu
from tfspeed.report.units import counted

_LIBRARIES = {"jax": "JAX", "torch": "PyTorch", "tensorflow": "TensorFlow"}


class Accelerator(NamedTuple):
    name: str
    capability: tuple[int, ...] | None = None  # of an NVIDIA GPU


def accelerators(framework: str) -> list[Accelerator]:
    library = importlib.import_module(_library_of(framework))
    if framework == "jax":
        return [
            Accelerator(device.device_kind, _capability(getattr(device, "compute_capability", "")))
            for device in library.local_devices()
            if device.platform != "cpu"
        ]
    if framework == "torch":
        return [Accelerator(library.cuda.get_device_name(n)) for n in range(library.cuda.device_count())]
    details = map(library.config.experimental.get_device_details, library.config.get_visible_devices("GPU"))
    return [Accelerator(each.get("device_name", "GPU"), each.get("compute_capability")) for each in details]


def describe_machine(framework: str) -> str:
    library = _library_of(framework)
    version = f"{_LIBRARIES[library]} {importlib.import_module(library).__version__}"
    names = [accelerator.name for accelerator in accelerators(framework)]
    return ", ".join([cpu.name(), counted(cpu.usable_cores(), "core"), *names, version])


def _library_of(framework: str) -> str:
    return framework if framework in _LIBRARIES else "tensorflow"


def _capability(text: str) -> tuple[int, ...] | None:
    parts = str(text).split(".")
    return tuple(map(int, parts)) if all(part.isdigit() for part in parts) else None
