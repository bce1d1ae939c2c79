"""Decisions kept from one run to the next, for each subject, machine and version.

These files are only a cache. One that is missing, damaged or unwritable means another search.
"""

import contextlib
import hashlib
import json
import os
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import platformdirs
import psutil

from tfspeed import atomic
from tfspeed.machine import cpu

_FORMAT_VERSION = 1


def folder() -> Path:
    return Path(os.environ.get("TFSPEED_CACHE_DIR") or platformdirs.user_cache_dir("tfspeed"), "decisions")


def _path(subject: str) -> Path:
    machine = (
        platform.system(),
        platform.machine(),
        cpu.name(),
        sorted(cpu.features()),
        cpu.usable_cores(),
        psutil.virtual_memory().total >> 30,
    )
    key = hashlib.sha256(repr((subject, machine, metadata.version("tfspeed"))).encode()).hexdigest()
    return folder() / f"{key[:32]}.json"


def recall(subject: str) -> Any:
    try:
        stored = json.loads(_path(subject).read_bytes())
    except (OSError, ValueError):
        return None
    return (
        stored.get("decided")
        if isinstance(stored, dict) and stored.get("version") == _FORMAT_VERSION
        else None
    )


def remember(subject: str, decided: Any) -> None:
    path = _path(subject)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic.replacing(path) as partial:
            partial.write_text(json.dumps({"version": _FORMAT_VERSION, "decided": decided}), encoding="utf-8")
