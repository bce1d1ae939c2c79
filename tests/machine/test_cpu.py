import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tfspeed.machine import cgroups, cpu


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")


@pytest.mark.parametrize(
    ("line", "bfloat16"),
    [
        ("flags\t\t: sse2 avx2 avx512f avx512_vnni", False),
        ("flags\t\t: sse2 avx512f avx512_bf16\nvmx flags\t: vnmi", True),
        ("Features\t: fp asimd bf16", True),
    ],
)
def test_bfloat16_is_told_from_the_flags(tmp_path, line, bfloat16):
    write(tmp_path, {"proc/cpuinfo": f"processor\t: 0\nmodel name\t: Chip: 9 @ 2GHz\n{line}\n\n" * 2})
    assert (cpu.has_bfloat16(tmp_path), cpu.name(tmp_path)) == (bfloat16, "Chip: 9 @ 2GHz")
    assert line.splitlines()[0].split()[-1] in cpu.features(tmp_path)


def test_a_system_that_does_not_tell_has_no_features(tmp_path):
    assert (cpu.features(tmp_path), cpu.has_bfloat16(tmp_path)) == (frozenset(), False)


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/job/step", {"job/cpu.max": "400000 100000", "job/step/cpu.max": "800000 100000"}, 4),
        ("0::/job", {"other/cpu.max": "100000 100000"}, 16),
        ("3:cpu,cpuacct:/docker/1", {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_usable_cores_heed_the_containers_quota(tmp_path, monkeypatch, membership, files, cores):
    write(tmp_path, {"proc/self/cgroup": membership})
    write(tmp_path / "sys/fs/cgroup", files)
    monkeypatch.setattr(cpu, "allowed_cores", lambda: list(range(16)))
    assert cpu.usable_cores(tmp_path) == cores


def test_a_memory_limit_on_a_group_above_counts_and_cached_files_are_free(tmp_path):
    write(tmp_path, {"proc/self/cgroup": "0::/job/step"})
    use = {"memory.current": "900", "memory.stat": "anon 700\ninactive_file 150\nactive_file 50"}
    for group, limit in (("job", "1000"), ("job/step", "max")):
        write(tmp_path / "sys/fs/cgroup" / group, {"memory.max": limit, **use})
    assert list(cgroups.free_memory(tmp_path)) == [300]


@pytest.mark.skipif(
    not hasattr(os, "sched_setaffinity") or cpu.usable_cores() < 2, reason="it needs two cores"
)
def test_threads_that_start_on_a_share_of_the_cores_stay_there(monkeypatch):
    monkeypatch.setattr(cpu.cgroups, "cpu_quota", lambda root: None)
    allowed = cpu.allowed_cores()
    with ThreadPoolExecutor(1) as pool:
        with cpu.on_share_of_cores(1, len(allowed)):
            pool.submit(int).result()
        assert pool.submit(cpu.allowed_cores).result() == [allowed[1]]
    assert cpu.allowed_cores() == allowed
