"""Huge, empty, damaged and interrupted jobs. Each must give the right result or a clear message."""

from functools import partial

from benchmarks.stress.caps import run_capped

# For each case: its module, and its caps in seconds and GiB, which cover all of its processes.
CASES = {
    "huge-map": ("pipelines", 120, 3),
    "many-stages": ("pipelines", 120, 3),
    "many-files": ("pipelines", 180, 3),
    "huge-examples": ("pipelines", 180, 10),
    "empty": ("pipelines", 120, 3),
    "blocked-source": ("pipelines", 90, 3),
    "corrupt-record": ("pipelines", 120, 3),
    "read-only-home": ("storage", 120, 3),
    "full-disk": ("storage", 180, 3),
    "damaged-files": ("storage", 180, 3),
    "shared-cache": ("storage", 180, 4),
    "killed-run": ("storage", 300, 3),
    "killed-pack": ("storage", 300, 3),
}
PARTS = {f"stress-{name}": partial(run_capped, name, *case) for name, case in CASES.items()}
