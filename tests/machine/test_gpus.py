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
        assert gpus.read(driver.gpus[1]) == gpus.GpuReading(40, 3 * GB, 40 * GB, 71.5, (7, 8))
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


@pytest.mark.parametrize("error", ["INSUFFICIENT_POWER", "IRQ_ISSUE", "GPU_IS_LOST"])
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
        assert gpus.read(gpu) == gpus.GpuReading(None, GB, 40 * GB, None)


def test_an_old_driver_may_lack_a_function(monkeypatch):
    monkeypatch.delattr(nvml.Library, "_DeviceGetComputeRunningProcesses")
    nvml.install(monkeypatch, Card(percent=9, pids=(1,)))
    with gpus.driver() as driver:
        assert gpus.read(driver.gpus[0]) == gpus.GpuReading(9, 0, 40 * GB, 60)


def test_a_driver_that_refuses_the_newer_memory_query_gets_the_older(monkeypatch):
    nvml.install(monkeypatch, Card(memory=GB, errors={"MemoryInfo_v2": pynvml.NVML_ERROR_UNKNOWN}))
    with gpus.driver() as driver:
        assert gpus.read(driver.gpus[0]).memory_bytes == GB + nvml.RESERVED


def test_clients_of_mps_are_listed_beside_its_server(monkeypatch):
    nvml.install(monkeypatch, Card(pids=(7,), mps_pids=(8, 9)))
    with gpus.driver() as driver:
        assert gpus.read(driver.gpus[0]).processes == (7, 8, 9)


def test_a_partitioned_gpu_is_read_through_its_instances(monkeypatch):
    refusals = dict.fromkeys(("Memory", "Processes"), pynvml.NVML_ERROR_NO_PERMISSION)
    refusals["Utilization"] = pynvml.NVML_ERROR_NOT_SUPPORTED
    instances = (Card(memory=GB, pids=(7,)), Card(memory=2 * GB, pids=(8,)))
    nvml.install(monkeypatch, Card(mig=True, instances=instances, errors=refusals))
    with gpus.driver() as driver:
        assert gpus.read(driver.gpus[0]) == gpus.GpuReading(None, 3 * GB, 80 * GB, 60, (7, 8))


@pytest.mark.parametrize(("errors", "used"), [({}, 3), ({"InstanceId": pynvml.NVML_ERROR_NOT_SUPPORTED}, 4)])
def test_compute_instances_that_share_a_memory_count_it_once(monkeypatch, errors, used):
    shared = (Card(memory=GB, pids=(pid,), gpu_instance=0, errors=errors) for pid in (7, 8))
    nvml.install(monkeypatch, Card(mig=True, instances=(*shared, Card(memory=2 * GB))))
    with gpus.driver() as driver:
        reading = gpus.read(driver.gpus[0])
        assert (reading.memory_bytes, reading.processes) == (used * GB, (7, 8))


def test_a_driver_that_cannot_count_its_gpus_says_why(monkeypatch):
    monkeypatch.setattr(nvml.Library, "_DeviceGetCount", lambda *_: pynvml.NVML_ERROR_UNKNOWN)
    library = nvml.install(monkeypatch, Card())
    with gpus.driver() as driver:
        assert driver == gpus.Driver(problem="Unknown Error")
    assert library.users == 0


@pytest.mark.parametrize(("errors", "index"), [({}, 1), ({"Pci": pynvml.NVML_ERROR_UNKNOWN}, 0)])
def test_cuda_numbers_gpus_by_slot_whatever_nvmls_order(monkeypatch, errors, index):
    nvml.install(monkeypatch, Card(bus=0x81), Card(bus=0x3B, errors=errors))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with gpus.driver() as driver:
        assert [gpu.index for gpu in gpus.visible(driver.gpus)] == [index]


@pytest.mark.parametrize(("own", "unreachable"), [([Card()], 0), ([], 1)])
def test_a_gpu_kept_for_another_job_is_not_lost_and_has_no_number_in_cuda(monkeypatch, own, unreachable):
    nvml.install(monkeypatch, Card(errors={"Handle": pynvml.NVML_ERROR_NO_PERMISSION}), *own)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with gpus.driver() as driver:
        assert driver.unreachable == unreachable
        assert [gpu.index for gpu in gpus.visible(driver.gpus)] == [1] * len(own)


@pytest.mark.parametrize(
    ("value", "visible"),
    [
        ("", []),
        ("-1", []),
        ("0, 2", [0, 2]),
        ("0,-1,1", [0]),
        ("0,7,1", [0]),
        ("0,1,0", []),
        ("0,7,0", [0]),
        ("1 2", [1]),
        ("GPU-1a", [1]),
        ("GPU-", []),
        ("MIG-4a", [2]),
        ("MIG-GPU-1abc-def/1/0", [1]),
    ],
)
def test_visibility_follows_cudas_rules(monkeypatch, value, visible):
    nvml.install(monkeypatch, Card(), *(Card(mig=True, instances=(Card(),)) for _ in range(2)))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
    with gpus.driver() as driver:
        assert [gpu.index for gpu in driver.gpus if gpus.is_visible(gpu, driver.gpus)] == visible


@pytest.mark.parametrize(
    ("value", "order", "visible"),
    [("0", "", None), ("0", "PCI_BUS_ID", True), ("0,1", "", True), ("GPU-1", "", False)],
)
def test_a_number_does_not_tell_which_of_unlike_gpus_is_meant(monkeypatch, value, order, visible):
    nvml.install(monkeypatch, Card(b"Tesla T4"), Card())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
    monkeypatch.setenv("CUDA_DEVICE_ORDER", order)
    with gpus.driver() as driver:
        assert gpus.is_visible(driver.gpus[0], driver.gpus) is visible
