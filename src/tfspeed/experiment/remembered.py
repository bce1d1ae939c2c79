"""Keep decisions from one run to the next, for each subject, machine and version of tfspeed.

These files are only a cache. One that is missing, damaged or unwritable means another search. Each carries a
checksum, so what is recalled is exactly what was remembered.
"""

import contextlib
import hashlib
import json
import os
import platform
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import platformdirs
import psutil

from tfspeed import atomic
from tfspeed.machine import cpu

Decided = TypeVar("Decided")
_FORMAT_VERSION = 3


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


def _text(subject: str, decided: Any) -> str:
    checksum = hashlib.sha256(json.dumps([subject, decided]).encode()).hexdigest()
    return json.dumps({"version": _FORMAT_VERSION, "decided": decided, "checksum": checksum})


def recall(subject: str, kind: type[Decided]) -> Decided | None:
    """Return what was remembered of the subject, or None if there is nothing of this type."""
    try:
        text = _path(subject).read_text(encoding="utf-8")
        decided = json.loads(text)["decided"]
        return msgspec.convert(decided, kind, str_keys=True) if text == _text(subject, decided) else None
    except (OSError, ValueError, KeyError, TypeError, RecursionError, msgspec.ValidationError):
        return None


def remember(subject: str, decided: object) -> None:
    """Store plain data or dataclasses."""
    path, plain = _path(subject), json.loads(json.dumps(decided, default=vars))
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        atomic.replace_text(path, _text(subject, plain))
