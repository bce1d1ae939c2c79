"""A stand-in for libnvidia-ml, under the real pynvml: C's calling convention, and NVML's return codes."""

import ctypes
from dataclasses import dataclass, field

import pynvml

GB = 10**9
RESERVED = GB // 2  # by the driver


@dataclass
class Card:
    name: bytes = b"NVIDIA A100"
    capability: tuple[int, int] = (8, 0)
    persistent: bool = True
    percent: int = 0
    memory: int = 0
    milliwatts: int = 60_000
    pids: tuple[int, ...] = ()
    errors: dict[str, int] = field(default_factory=dict)  # by part of a function's name; "" fails all
    mig: bool = False
    instances: tuple["Card", ...] = ()
    mps_pids: tuple[int, ...] = ()
    bus: int | None = None  # by default, in NVML's order
    gpu_instance: int | None = None  # by default, one of its own


class Library:
    def __init__(self, cards, init_error):
        self.cards, self.init_error, self.users = cards, init_error, 0
        self.devices = [*cards, *(instance for card in cards for instance in card.instances)]

    def __getattr__(self, name):
        """A driver that is too old lacks the symbol."""
        answer = getattr(type(self), f"_{name.removeprefix('nvml').partition('_')[0]}", None)
        if answer is None:
            raise AttributeError(name)

        def call(*arguments):
            if not self.users and "Init" not in name:
                return pynvml.NVML_ERROR_UNINITIALIZED
            arguments = [getattr(argument, "_obj", argument) for argument in arguments]
            if name.startswith("nvmlDevice") and "GetCount" not in name:
                first = arguments[0]
                by_index = "GetHandleByIndex" in name
                index = first.value if by_index else ctypes.cast(first, ctypes.c_void_p).value - 1
                arguments[0] = card = self.devices[index]
                if codes := [code for part, code in card.errors.items() if part in name]:
                    return codes[0]
            return answer(self, *arguments) or pynvml.NVML_SUCCESS

        return call

    def _InitWithFlags(self, _flags):
        self.users += not self.init_error
        return self.init_error

    def _Shutdown(self):
        self.users -= 1

    def _SystemGetDriverVersion(self, text, _size):
        text.value = b"550.54"

    def _SystemGetCudaDriverVersion(self, version):
        version.value = 12040

    def _DeviceGetCount(self, count):
        count.value = len(self.cards)

    def _DeviceGetHandleByIndex(self, card, handle):
        ctypes.c_void_p.from_buffer(handle).value = self._index(card) + 1

    def _DeviceGetName(self, card, text, _size):
        text.value = card.name

    def _DeviceGetUUID(self, card, text, _size):
        text.value = (
            f"{'GPU' if self._index(card) < len(self.cards) else 'MIG'}-{self._index(card)}abc-def".encode()
        )

    def _DeviceGetCudaComputeCapability(self, card, major, minor):
        major.value, minor.value = card.capability

    def _DeviceGetPersistenceMode(self, card, mode):
        mode.value = card.persistent

    def _DeviceGetPciInfo(self, card, pci):
        pci.bus = self._index(card) if card.bus is None else card.bus

    def _DeviceGetGpuInstanceId(self, card, number):
        number.value = self._index(card) if card.gpu_instance is None else card.gpu_instance

    def _DeviceGetMigMode(self, card, current, pending):
        current.value = pending.value = card.mig

    def _DeviceGetMaxMigDeviceCount(self, card, count):
        count.value = 7 * card.mig

    def _DeviceGetMigDeviceHandleByIndex(self, card, place, handle):
        if place.value >= len(card.instances):
            return pynvml.NVML_ERROR_NOT_FOUND
        return self._DeviceGetHandleByIndex(card.instances[place.value], handle)

    def _DeviceGetUtilizationRates(self, card, rates):
        rates.gpu = card.percent

    def _DeviceGetMemoryInfo(self, card, memory):
        memory.used, memory.total = card.memory + (0 if hasattr(memory, "reserved") else RESERVED), 40 * GB

    def _DeviceGetPowerUsage(self, card, power):
        power.value = card.milliwatts

    def _DeviceGetComputeRunningProcesses(self, card, count, processes):
        return self._list(card.pids, count, processes)

    def _DeviceGetMPSComputeRunningProcesses(self, card, count, processes):
        return self._list(card.mps_pids, count, processes)

    def _list(self, pids, count, processes):
        room, count.value = count.value, len(pids)
        if room < len(pids):
            return pynvml.NVML_ERROR_INSUFFICIENT_SIZE
        for number, pid in enumerate(pids):
            processes[number].pid = pid

    def _index(self, card):
        return next(index for index, other in enumerate(self.devices) if other is card)


def install(monkeypatch, *cards, init_error=0, present=True):
    library = Library(cards, init_error)

    def load(name):
        if not present:
            raise OSError(f"{name}: cannot open shared object file")
        return library

    monkeypatch.setattr(pynvml, "CDLL", load)
    monkeypatch.setattr(pynvml, "nvmlLib", None)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    return library
