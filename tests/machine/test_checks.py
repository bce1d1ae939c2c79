"""`doctor`'s judgement of machines that are made up."""

import signal
from dataclasses import fields, replace

import pytest

from tfspeed.machine.checks import run_checks
from tfspeed.machine.gpus import Driver, Gpu
from tfspeed.machine.system_info import Installation, SystemInfo

A100 = Gpu(0, "NVIDIA A100", None, (8, 0), persistent=True)
MIG = replace(A100, partitioned=True)
DRIVER = Driver((A100,), "550.54", 12040)
SOUND = SystemInfo(
    cpu="Xeon",
    features=frozenset({"sse2", "avx2", "avx512f", "avx512_vnni"}),
    allowed_cores=16,
    usable_cores=16,
    quota=None,
    sockets=1,
    driver=DRIVER,
    visible_gpus=(0,),
    nvidia_on_the_bus=True,
    installation=Installation("2.21.0", True, True, 1, True, "3.16.0", "tensorflow"),
    packages={"tensorflow": "2.21.0", "keras": "3.16.0"},
    platform="linux",
)
NO_GPU = {"driver": Driver(), "visible_gpus": (), "nvidia_on_the_bus": False, "gpus": 0}


def examined(**changes):
    told = {field.name: changes.pop(field.name) for field in fields(Installation) if field.name in changes}
    return run_checks(replace(SOUND, installation=replace(SOUND.installation, **told), **changes))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({}, "Tensor Cores for float16, bfloat16, TF32"),
        ({}, "has AVX2, AVX-512, VNNI; lacks bfloat16, AMX"),
        (NO_GPU, "none found"),
        ({"features": frozenset({"asimd", "bf16"})}, "--allow precision` tries bfloat16"),
        ({"features": frozenset()}, "does not tell"),
        ({"features": frozenset({"sse2", "avx2"}), "onednn": False}, "off, the default here"),
        ({"keras": "3.7.0"}, "3.7.0, on TensorFlow"),
        ({"backend": "torch", "backend_gpus": 1, "gpus": 0, "cuda_build": False}, "PyTorch sees 1"),
        ({"backend": "jax", "backend_gpus": 1}, "set TF_FORCE_GPU_ALLOW_GROWTH=true"),
        ({"sockets": 2}, "numactl"),
        ({"quota": 4, "usable_cores": 4, "environment": {"TF_NUM_INTRAOP_THREADS": "4"}}, "a quota of 4"),
        ({**NO_GPU, "environment": {"TF_NUM_INTRAOP_THREADS": "8"}}, "8 inside an op"),
        ({"environment": {"TF_NUM_INTRAOP_THREADS": "many"}}, "16 inside an op"),
        ({"packages": {"tensorflow": "2.18.0", "tensorflow-intel": "2.18.0"}}, "built with CUDA"),
        ({"driver": replace(DRIVER, gpus=(A100, replace(A100, index=1)))}, "CUDA_VISIBLE_DEVICES hides 1"),
        ({"driver": replace(DRIVER, gpus=(Gpu(0, "GTX 1660", None, (7, 5), None),))}, "no Tensor Cores"),
        ({"driver": replace(DRIVER, gpus=(Gpu(0, "NVIDIA T1000", None, (7, 5), None),))}, "no Tensor Cores"),
        ({"driver": replace(DRIVER, gpus=(Gpu(0, "Tesla T4", None, (7, 5), None),))}, "Cores for float16"),
        ({"driver": replace(DRIVER, gpus=(MIG, replace(A100, index=1))), "visible_gpus": (0, 1)}, "sees 1'"),
    ],
)
def test_a_sound_machine_has_nothing_to_fix(changes, words):
    report = examined(**changes)
    assert report.findings == ()
    assert "nothing to fix" in report.parts[0].verdict()
    assert words in str(report.parts[0].checks)


@pytest.mark.parametrize(
    ("changes", "code", "cure"),
    [
        ({"computes": False, "failure": "ImportError: no"}, "broken-tensorflow", "--force-reinstall"),
        ({"computes": False, "failure": signal.strsignal(signal.SIGILL)}, "broken-tensorflow", "CPU"),
        ({"tensorflow": "2.9.1"}, "old-tensorflow", "--upgrade"),
        ({"packages": {"tensorflow": "2.21", "tensorflow-cpu": "2.21"}}, "clashing-tensorflow", "uninstall"),
        ({"packages": {"tensorflow": "2.21", "tensorflow-intel": "2.18"}}, "clashing-tensorflow", "-intel"),
        ({"packages": {"keras": "3.1", "keras-nightly": "3.2"}}, "clashing-keras", "keras keras-nightly"),
        ({"keras": None, "failure": "ImportError: no"}, "broken-keras", "keras"),
        ({"keras": "3.6.0"}, "old-keras", "--upgrade"),
        ({"keras": "2.15.0"}, "legacy-keras", "--upgrade"),
        ({"environment": {"TF_USE_LEGACY_KERAS": "1"}}, "legacy-keras", "Unset"),
        ({"backend": "numpy"}, "other-backend", "KERAS_BACKEND"),
        (
            {"keras": None, "backend": None, "environment": {"KERAS_BACKEND": "jax"}},
            "broken-keras",
            "install jax",
        ),
        ({"backend": "jax", "backend_gpus": 0}, "unseen-gpu", "jax[cuda12]"),
        ({"onednn": False, "environment": {"TF_ENABLE_ONEDNN_OPTS": "0"}}, "onednn-off", "OPTS=1"),
        ({"environment": {"DNNL_MAX_CPU_ISA": "avx2"}}, "capped-instructions", "Unset DNNL_MAX_CPU_ISA"),
        ({"quota": 1.5, "usable_cores": 2}, "too-many-threads", "TF_NUM_INTRAOP_THREADS=2"),
        ({**NO_GPU, "environment": {"TF_NUM_INTRAOP_THREADS": "1"}}, "too-few-threads", "Unset"),
        ({**NO_GPU, "nvidia_on_the_bus": True}, "no-driver", "Install"),
        ({**NO_GPU, "driver": Driver(problem="NVML/RM version mismatch.")}, "no-driver", "Reboot"),
        ({"driver": replace(DRIVER, unreachable=1)}, "lost-gpu", "dmesg"),
        ({"gpus": 0, "lacks_libraries": True}, "unseen-gpu", "libraries are missing"),
        ({"gpus": 0, "cuda_build": False}, "unseen-gpu", "has no CUDA"),
        ({"gpus": 0, "cuda_build": False, "platform": "win32"}, "unseen-gpu", "WSL"),
        ({"gpus": 0, "driver": replace(DRIVER, cuda=11040)}, "unseen-gpu", "Upgrade"),
        ({"gpus": 0, "driver": replace(DRIVER, gpus=(MIG,))}, "unseen-gpu", "no instance"),
        ({"gpus": 0, "visible_gpus": ()}, "hidden-gpu", "Unset"),
        ({"environment": {"NVIDIA_TF32_OVERRIDE": "0"}}, "tf32-off", "Unset"),
        ({"driver": replace(DRIVER, gpus=(replace(A100, persistent=False),))}, "no-persistence", "-pm 1"),
        ({"environment": {"CUDA_LAUNCH_BLOCKING": "1"}}, "blocking-launches", "Unset"),
    ],
)
def test_each_fault_is_found_alone_with_its_fix(changes, code, cure):
    report = examined(**changes)
    [finding] = report.findings
    assert finding.code == code
    assert cure in finding.cure
    assert report.parts[0].verdict() == f"1 thing to fix on this machine: {code}."
