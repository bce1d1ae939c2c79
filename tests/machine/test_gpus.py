import pynvml
import pytest
from support import nvml
from support.nvml import GB, Card

from tfspeed.machine import gpus


def test_a_gpu_is_described_and_read(monkeypatch):
    library = nvml.install(monkeypatch, Card(), Card(b"Tesla T4", (7, 5), False, 40, 3 * GB, 71_500, (7, 8)))
    with gpus.driver() as driver:
        assert (driver.version, driver.cuda, driver.problem) == ("550.54", 12040, None)
        assert driver.gpus[1] == gpus.Gpu(1, "Tesla T4", "GPU-1abc-def", (7, 5), persistent=False)
        assert gpus.read(driver.gpus[1]) == gpus.Reading(40, 3 * GB, 40 * GB, 71.5, (7, 8))
    assert library.users == 0


def test_no_library_is_no_problem(monkeypatch):
    nvml.install(monkeypatch, present=False)
    with gpus.driver() as driver:
        assert driver == gpus.Driver()


@pytest.mark.parametrize(
    ("code", "words"),
    [
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, "Not Loaded"),
        (pynvml.NVML_ERROR_NO_PERMISSION, "Permissions"),
        (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, "mismatch"),
        (pynvml.NVML_ERROR_UNKNOWN, "Unknown"),
    ],
)
def test_a_driver_that_does_not_start_says_why(monkeypatch, code, words):
    nvml.install(monkeypatch, Card(), init_error=code)
    with gpus.driver() as driver:
        assert driver.gpus == ()
        assert words in driver.problem


@pytest.mark.parametrize("error", ["NO_PERMISSION", "INSUFFICIENT_POWER", "IRQ_ISSUE", "GPU_IS_LOST"])
def test_a_gpu_that_cannot_be_opened_does_not_hide_the_next(monkeypatch, error):
    nvml.install(monkeypatch, Card(errors={"Handle": getattr(pynvml, f"NVML_ERROR_{error}")}), Card())
    with gpus.driver() as driver:
        assert ([gpu.index for gpu in driver.gpus], driver.unreachable) == ([1], 1)


@pytest.mark.parametrize("error", ["NOT_SUPPORTED", "NO_PERMISSION", "UNKNOWN"])
def test_what_a_gpu_refuses_is_missing_and_not_zero(monkeypatch, error):
    refusals = dict.fromkeys(("Utilization", "Power", "Persistence"), getattr(pynvml, f"NVML_ERROR_{error}"))
    nvml.install(monkeypatch, Card(name=b"\xf8\x95", memory=GB, errors=refusals))
    with gpus.driver() as driver:
        [gpu] = driver.gpus
        assert (gpu.name, gpu.persistent) == ("NVIDIA GPU", None)
        assert gpus.read(gpu) == gpus.Reading(None, GB, 40 * GB, None)


def test_an_old_driver_may_lack_a_function(monkeypatch):
    monkeypatch.delattr(nvml.Library, "_DeviceGetComputeRunningProcesses")
    nvml.install(monkeypatch, Card(percent=9, pids=(1,)))
    with gpus.driver() as driver:
        assert gpus.read(driver.gpus[0]) == gpus.Reading(9, 0, 40 * GB, 60)


@pytest.mark.parametrize(
    ("value", "visible"),
    [("", False), ("-1", False), ("0", False), ("0, 1", True), ("0,-1,1", False), ("GPU-1a", True)],
)
def test_visibility_follows_cudas_rules(monkeypatch, value, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
    assert gpus.is_visible(gpus.Gpu(1, "", "GPU-1abc", None, None)) is visible


def test_a_mig_instance_makes_a_partitioned_gpu_visible(monkeypatch):
    nvml.install(monkeypatch, Card(), Card(mig=True))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-77a1")
    with gpus.driver() as driver:
        assert list(map(gpus.is_visible, driver.gpus)) == [False, True]
