"""Check that TensorFlow gets the GPUs that the machine has, and all of their speed."""

import re
from collections.abc import Iterator

from tfspeed.machine.gpus import Gpu
from tfspeed.machine.system_info import BACKENDS, SystemInfo
from tfspeed.report import units
from tfspeed.report.parts.checkup import CheckResult, failed, passed

_OLDEST_CUDA = 12000  # that every supported TensorFlow needs
_GROWTH = "TF_FORCE_GPU_ALLOW_GROWTH"
_SHARING = f"Outside tfspeed, set {_GROWTH}=true, or TensorFlow takes the GPU's memory."
_CURES = {
    "jax": "Run `pip install 'jax[cuda12]'`, and see that JAX_PLATFORMS does not leave CUDA out.",
    "torch": "Install a build of PyTorch for a CUDA that the driver runs.",
}
_ON_THE_CPU = "training runs on the CPU"
# These have the compute capability of cards with Tensor Cores, and none: GTX 16, MX450, T400 to T2000.
_WITHOUT_TENSOR_CORES = re.compile(r"GTX|\bMX\d|\bT\d{3,4}\b")


def driver(system: SystemInfo) -> Iterator[CheckResult]:
    found = system.driver
    if found.problem or (system.nvidia_on_the_bus and not found.version):
        stale = "mismatch" in (found.problem or "")
        yield failed(
            "GPU driver",
            "no-driver",
            cause=f"NVIDIA's driver does not answer ({found.problem or 'its library is missing'})",
            cost=_ON_THE_CPU,
            cure="Reboot: the driver was upgraded while the old one was loaded."
            if stale
            else "Install the driver until `nvidia-smi` works. Start a container with `--gpus all`.",
        )
    elif found.unreachable:
        yield failed(
            "GPU driver",
            "lost-gpu",
            cause=f"the driver cannot open {units.counted(found.unreachable, 'GPU')} that it counts",
            cost="no job can run there",
            cure="See `nvidia-smi` and `dmesg`: it may lack power, permission or a reset.",
        )
    elif found.gpus:
        cuda = f", for CUDA up to {found.cuda // 1000}.{found.cuda % 1000 // 10}" if found.cuda else ""
        yield passed("GPU driver", f"{found.version or 'of unknown version'}{cuda}")


def seen_by_backend(system: SystemInfo) -> Iterator[CheckResult]:
    """Check the GPUs of the framework that trains. Where TensorFlow only feeds it, TensorFlow needs none."""
    installation, present, backend = system.installation, len(system.driver.gpus), _backend(system)
    name, seen = (
        BACKENDS[backend],
        installation.gpus if backend == "tensorflow" else installation.backend_gpus,
    )
    if seen is None:
        return
    # How many MIG instances and other GPUs one process gets together depends on the driver.
    expected = 1 if any(gpu.partitioned for gpu in _visible(system)) else len(system.visible_gpus)
    if not present:
        yield passed("GPUs", f"{name} sees {seen}, and NVIDIA's driver none" if seen else "none found")
    elif seen < expected:
        offered = units.counted(len(system.visible_gpus), "GPU")
        yield failed(
            "GPUs",
            "unseen-gpu",
            cause=f"the driver offers {offered} and {name} sees {seen or 'none'}",
            cost="the others stay idle" if seen else _ON_THE_CPU,
            cure=_cure_for_unseen(system),
        )
    elif not seen:
        yield failed(
            "GPUs",
            "hidden-gpu",
            cause=f"CUDA_VISIBLE_DEVICES={system.environment.get('CUDA_VISIBLE_DEVICES')!r} hides every GPU",
            cost=_ON_THE_CPU,
            cure="Unset it, or ask your scheduler for a GPU.",
        )
    else:
        left_out = present - len(system.visible_gpus)
        hidden = f", as CUDA_VISIBLE_DEVICES hides {left_out}" if left_out else ""
        advice = "A plain script uses one; `tfspeed launch` uses all." if seen > 1 else ""
        if backend != "tensorflow":
            advice = _SHARING if installation.gpus and not system.environment.get(_GROWTH) else ""
        yield passed("GPUs", f"{name} sees {seen}{hidden}", advice)


def _backend(system: SystemInfo) -> str:
    installation = system.installation
    is_other = installation.backend_gpus is not None and not installation.legacy_keras
    return str(installation.backend) if is_other else "tensorflow"


def _visible(system: SystemInfo) -> list[Gpu]:
    return [gpu for gpu in system.driver.gpus if gpu.index in system.visible_gpus]


def _cure_for_unseen(system: SystemInfo) -> str:
    if _backend(system) != "tensorflow":
        return _CURES[_backend(system)]
    if system.platform == "win32":
        return "TensorFlow has no GPU build for Windows. Run it under WSL 2."
    if not system.installation.cuda_build:
        return "This build has no CUDA. Uninstall it, then run `pip install 'tensorflow[and-cuda]'`."
    if system.driver.cuda and system.driver.cuda < _OLDEST_CUDA:
        return "Upgrade NVIDIA's driver to one that runs CUDA 12."
    if system.installation.lacks_libraries:
        return "CUDA's libraries are missing. Run `pip install 'tensorflow[and-cuda]'`."
    if any(gpu.partitioned and not gpu.instances for gpu in _visible(system)):
        return "MIG is on, and this job has no instance. Ask your scheduler for one, or see `nvidia-smi mig`."
    listing = "import tensorflow as tf; tf.config.list_physical_devices()"
    return f"TensorFlow's log has the reason: `TF_CPP_MIN_LOG_LEVEL=0 python -c '{listing}'`."


def tensor_cores(system: SystemInfo) -> Iterator[CheckResult]:
    for gpu in system.driver.gpus:
        formats = _tensor_core_formats(gpu)
        cores = f"Tensor Cores for {', '.join(formats)}" if formats else "no Tensor Cores"
        advice = "`tfspeed tune --allow precision` puts them to work." if formats else ""
        yield passed(f"GPU {gpu.index}", f"{gpu.name}; {cores}" if gpu.capability else gpu.name, advice)
    has_tf32 = any("TF32" in _tensor_core_formats(gpu) for gpu in system.driver.gpus)
    if has_tf32 and system.environment.get("NVIDIA_TF32_OVERRIDE") == "0":
        yield failed(
            "Tensor Cores",
            "tf32-off",
            cause="NVIDIA_TF32_OVERRIDE turns TF32 off",
            cost="float32 products do without the Tensor Cores",
            cure="Unset it, unless the model needs all of float32's digits.",
        )


def _tensor_core_formats(gpu: Gpu) -> tuple[str, ...]:
    if gpu.capability is None or gpu.capability < (7, 0) or _WITHOUT_TENSOR_CORES.search(gpu.name):
        return ()
    return ("float16", "bfloat16", "TF32") if gpu.capability >= (8, 0) else ("float16",)


def persistence(system: SystemInfo) -> Iterator[CheckResult]:
    if off := [str(gpu.index) for gpu in system.driver.gpus if gpu.persistent is False]:
        yield failed(
            "Persistence",
            "no-persistence",
            cause=f"persistence mode is off for GPU {', '.join(off)}",
            cost="a job that finds the GPU unused waits for the driver to set it up",
            cure="Start the nvidia-persistenced service, or run `sudo nvidia-smi -pm 1`.",
        )
    elif any(gpu.persistent for gpu in system.driver.gpus):
        yield passed("Persistence", "on")


def blocking_launches(system: SystemInfo) -> Iterator[CheckResult]:
    if system.driver.gpus and system.environment.get("CUDA_LAUNCH_BLOCKING") == "1":
        yield failed(
            "Launches",
            "blocking-launches",
            cause="CUDA_LAUNCH_BLOCKING makes the CPU wait for each kernel",
            cost="the GPU idles between them",
            cure="Unset it when you are not debugging.",
        )
