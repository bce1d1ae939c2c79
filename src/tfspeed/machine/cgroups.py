"""Read the limits that a container, Slurm or systemd sets on this process."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")  # the folder that holds proc/ and sys/
_MOUNT = "sys/fs/cgroup"
_MEMORY_FILES = (("memory.max", "memory.current"), ("memory.limit_in_bytes", "memory.usage_in_bytes"))


def cpu_quota(root: Path = ROOT) -> float | None:
    """Return how many cores' worth of time the process may use, if that is limited."""
    quotas = []
    # No limit reads "max" in version 2, and -1 in version 1.
    for folder in _own_groups(root, "cpu"):
        with contextlib.suppress(OSError, ValueError):
            quota, period = (folder / "cpu.max").read_text().split()
            quotas.append(int(quota) / int(period))
        with contextlib.suppress(OSError, ValueError):
            quota, period = ((folder / f"cpu.cfs_{name}_us").read_text() for name in ("quota", "period"))
            quotas.append(int(quota) / int(period))
    return min((quota for quota in quotas if quota > 0), default=None)


def free_memory(root: Path = ROOT) -> Iterator[int]:
    """Yield the bytes that are left under each memory limit."""
    for folder in {root / _MOUNT, root / _MOUNT / "memory", *_own_groups(root, "memory")}:
        for names in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):
                limit, used = (int((folder / name).read_text()) for name in names)
                yield limit - used + _reclaimable(folder)


def _reclaimable(folder: Path) -> int:
    """Return the bytes of cached files, which count as used until the memory is needed."""
    with contextlib.suppress(OSError):
        counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        return sum(int(counts.get(f"total_{k}", counts.get(k, 0))) for k in ("inactive_file", "active_file"))
    return 0


def _own_groups(root: Path, controller: str) -> Iterator[Path]:
    """Yield the folder of the process's group and of each group above it. Any may set a limit."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                mount = root / _MOUNT / (controller if controllers else "")
                yield from (mount / group for group in (own, *own.parents))
