import collections
import csv
import os
import queue
import subprocess
import sys
import threading

import psutil
import pynvml
import pytest
from support import nvml
from support.nvml import GB, Card

from tfspeed.machine import cpu, gpus, status_line
from tfspeed.machine.processes import ProcessTree, descendants
from tfspeed.machine.sampler import CsvLog, Sampler
from tfspeed.machine.samples import Meter
from tfspeed.report.parts.timeline import Timeline

NO_SUCH_PROCESS = 2**31 - 2
BURN = "import time\nwhile time.process_time() < 0.3: pass"


def test_children_count_while_they_live_and_after():
    tree = ProcessTree(with_self=False)
    before = tree.usage()
    source = f"{BURN}\nheld = b'x' * 80_000_000\nprint(flush=True)\ninput()"
    command = ["sh", "-c", '"$0" -c "$1"; true', sys.executable, source]  # a grandchild
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        during = ProcessTree(with_self=False).usage()
        child.communicate(b"\n")
    assert during.memory_bytes - before.memory_bytes > 75_000_000
    assert during.cpu_seconds - before.cpu_seconds > 0.25
    assert tree.usage().cpu_seconds - before.cpu_seconds > 0.25


@pytest.mark.parametrize(
    ("pids", "memory", "ours"),
    [
        ((os.getpid(),), GB, True),
        ((os.getppid(),), 9 * GB, False),
        ((NO_SUCH_PROCESS,), 9 * GB, True),  # as the host numbers it, from inside a container
        ((NO_SUCH_PROCESS,), GB, False),
        ((), 9 * GB, True),
    ],
    ids=["our-process", "a-neighbour", "container", "there-before-us", "no-list"],
)
def test_a_gpu_is_the_jobs_only_if_the_job_took_it(monkeypatch, pids, memory, ours):
    nvml.install(monkeypatch, card := Card(memory=GB))
    with gpus.driver() as driver:
        meter = Meter(ProcessTree(with_self=True), driver.gpus)
        card.pids, card.memory, card.percent = pids, memory, 77
        sample = meter.sample()
    assert sample.gpus[0].ours is ours
    assert ("GPU 77% " if ours else "GPU unused") in status_line.format_line(sample, bars=True)


def test_memory_tells_a_job_from_the_one_before_it_and_from_one_on_a_hidden_gpu(monkeypatch):
    nvml.install(monkeypatch, *(cards := [Card(memory=9 * GB), Card()]))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with gpus.driver() as driver:
        meter = Meter(ProcessTree(with_self=True), driver.gpus)
        cards[0].memory = 0
        meter.sample()
        cards[0].memory = cards[1].memory = 2 * GB
        assert [gpu.ours for gpu in meter.sample().gpus.values()] == [True, False]


@pytest.mark.parametrize(
    ("online", "allowed", "percents"),
    [("0,8-9", [8, 9], {8: 50, 9: 100}), ("0-63", [4, 5, 6], {4: 0, 5: 50, 6: 100}), ("", [1], {1: 50})],
    ids=["some-offline", "a-containers-own", "untold"],
)
def test_cores_keep_their_numbers_where_some_are_not_listed(monkeypatch, tmp_path, online, allowed, percents):
    times = collections.namedtuple("times", "user idle")
    readings = iter([[times(0, 0)] * 3, [times(0, 2), times(1, 1), times(2, 0)]])
    (tmp_path / "sys/devices/system/cpu").mkdir(parents=True)
    (tmp_path / "sys/devices/system/cpu/online").write_text(f"{online}\n")
    monkeypatch.setattr(cpu, "allowed_cores", lambda: allowed)
    monkeypatch.setattr(psutil, "cpu_times", lambda percpu: next(readings))
    assert Meter(ProcessTree(with_self=True), (), tmp_path).sample().core_percents == percents


def test_descendants_are_found_among_processes_that_may_not_be_read(monkeypatch):
    def refuse(_self, recursive):
        raise psutil.AccessDenied(1)

    command = ["sh", "-c", "sh -c 'echo $$; read line'; true"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        grandchild = int(child.stdout.readline())
        monkeypatch.setattr(psutil.Process, "children", refuse)
        found = {process.pid for process in descendants(psutil.Process())}
    assert {child.pid, grandchild} <= found
    assert found.isdisjoint((os.getpid(), os.getppid()))


def test_a_gpu_that_is_lost_midway_leaves_empty_cells(monkeypatch, tmp_path):
    card = Card(percent=80, memory=GB, pids=(os.getpid(),))
    library, taken = nvml.install(monkeypatch, card), queue.Queue()

    def lose(sample):
        card.errors[""] = pynvml.NVML_ERROR_GPU_IS_LOST
        taken.put(sample)

    threads = threading.enumerate()
    sampler = Sampler(with_self=True, listeners=(CsvLog(tmp_path / "log.csv"), lose))
    sampler.start(0.001)
    taken.get(timeout=300)
    assert threading.enumerate() == threads
    timeline = sampler.stop(Timeline)
    first, *_, last = csv.DictReader((tmp_path / "log.csv").read_text().splitlines())
    assert (first["gpu0_percent"], first["gpu0_watts"], last["gpu0_percent"]) == ("80", "60.0", "")
    assert (timeline.gpus[0].median_busy_percent, timeline.gpus[0].peak_memory_bytes) == (80, GB)
    assert library.users == 0


def test_a_log_that_cannot_be_written_costs_one_message(tmp_path, capsys):
    log, meter = CsvLog(tmp_path / "gone" / "log.csv"), Meter(ProcessTree(with_self=True), ())
    log(meter.sample())
    log(meter.sample())
    assert capsys.readouterr().err.count("could not save") == 1


def test_a_machine_that_cannot_be_read_costs_one_warning(monkeypatch, caplog):
    monkeypatch.delenv("TFSPEED_RAISE")
    monkeypatch.setattr(psutil, "cpu_times", lambda percpu: open("/proc/absent/stat"))  # noqa: SIM115
    sampler = Sampler(with_self=True)
    sampler.start(0.001)
    timeline = sampler.stop(Timeline)
    assert (timeline.samples, list(timeline.plots())) == (0, [])
    assert caplog.text.count("failed while sampling the machine") == 1
