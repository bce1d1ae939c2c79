"""Gather what `doctor` judges: the hardware, the driver, the packages, and what TensorFlow makes of them."""

import contextlib
import importlib.metadata
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tfspeed.internals import installation
from tfspeed.machine import cgroups, cpu, gpus

TENSORFLOW_PACKAGES = (
    "tensorflow",
    "tensorflow-cpu",
    "tensorflow-gpu",
    "tensorflow-rocm",
    "intel-tensorflow",
    "tf-nightly",
    "tf-nightly-cpu",
)
# On some systems, `tensorflow` is an empty package that requires one of these at its own version.
PLATFORM_BUILDS = ("tensorflow-intel", "tensorflow-macos", "tensorflow-cpu-aws")
KERAS_PACKAGES = ("keras", "keras-nightly")
BACKENDS = {"tensorflow": "TensorFlow", "jax": "JAX", "torch": "PyTorch"}  # on which Keras can train

_TIMEOUT_SECONDS = 600  # an import from a cold network disk can take minutes
_DEVICES = Path("/sys/devices/system/cpu")
_PCI = Path("/sys/bus/pci/devices")


@dataclass(frozen=True)
class Installation:
    """Holds what TensorFlow reported of itself, up to the point where it failed, if it did."""

    tensorflow: str | None = None
    cuda_build: bool = False
    onednn: bool | None = None
    gpus: int | None = None
    computes: bool = False
    keras: str | None = None
    backend: str | None = None
    unused_features: tuple[str, ...] = ()  # that the CPU has, and only oneDNN and XLA use
    lacks_libraries: bool = False  # CUDA's
    failure: str | None = None
    backend_version: str | None = None  # of JAX or PyTorch, where Keras runs on that
    backend_gpus: int | None = None
    legacy_keras: str | None = None  # the version of tf_keras, where tf.keras means that


@dataclass(frozen=True)
class SystemInfo:
    cpu: str
    features: frozenset[str]
    allowed_cores: int
    usable_cores: int
    quota: float | None
    sockets: int
    driver: gpus.Driver
    visible_gpus: tuple[int, ...]
    nvidia_on_the_bus: bool
    installation: Installation
    packages: Mapping[str, str] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)
    platform: str = sys.platform


def read_system_info() -> SystemInfo:
    with gpus.driver() as driver:
        visible = tuple(gpu.index for gpu in gpus.visible(driver.gpus))
    cores = cpu.allowed_cores()
    return SystemInfo(
        cpu.name(),
        cpu.features(),
        len(cores),
        cpu.usable_cores(),
        cgroups.cpu_quota(),
        len({_text(_DEVICES / f"cpu{core}/topology/physical_package_id") for core in cores}),
        driver,
        visible,
        # Vendor 10de is NVIDIA, and class 03 a display or 3D controller.
        any(
            _text(device / "vendor") == "0x10de" and _text(device / "class").startswith("0x03")
            for device in _PCI.glob("*")
        ),
        ask_tensorflow(),
        _versions(*TENSORFLOW_PACKAGES, *PLATFORM_BUILDS, *KERAS_PACKAGES),
        dict(os.environ),
    )


def ask_tensorflow() -> Installation:
    with tempfile.TemporaryDirectory(prefix="tfspeed-doctor-") as home:
        # Keras writes a settings file where it finds none.
        settings = Path(os.environ.get("KERAS_HOME") or os.path.expanduser("~/.keras"), "keras.json")
        with contextlib.suppress(OSError):
            shutil.copy(settings, home)
        try:
            done = subprocess.run(
                [sys.executable, "-P", installation.__file__],
                env={**os.environ, "KERAS_HOME": home, "TF_CPP_MIN_LOG_LEVEL": "0"},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_TIMEOUT_SECONDS,
            )
        except subprocess.TimeoutExpired:
            return Installation(failure=f"no answer came in {_TIMEOUT_SECONDS} s")
    printed = re.findall(rf"^{installation.MARK}(.+)$", done.stdout, re.MULTILINE)
    unused = re.search(r"To enable the following instructions: ([^,]+),", done.stderr)
    return Installation(
        **json.loads(printed[-1] if printed else "{}"),
        unused_features=tuple(unused[1].split()) if unused else (),
        lacks_libraries="Cannot dlopen some GPU libraries" in done.stderr,
        failure=_failure(done.returncode, done.stderr),
    )


def _failure(code: int, log: str) -> str | None:
    if code == 0:
        return None
    if code < 0:
        return f"it crashed: {signal.strsignal(-code)}"
    # TensorFlow wraps the error that matters in a page of advice, so the first is the one to show.
    raised = re.search(r"^[\w.]*(Error|Exception): .+", log, re.MULTILINE)
    return raised[0].rstrip(". ") if raised else f"it exited with {code}"


def _versions(*names: str) -> dict[str, str]:
    versions = {}
    for name in names:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text().strip()
    return ""
