"""Manage the folder from which a job restarts. Imports no TensorFlow."""

import hashlib
import json
import secrets
from pathlib import Path

from tfspeed.atomic import replace_text
from tfspeed.cluster.job import LaunchJob

FORMAT_VERSION = 1
_INDEX, _FITS = "tfspeed-job.json", "tfspeed-fit-*.npz"


def fit_file(folder: str | Path, number: int) -> Path:
    return Path(folder) / f"tfspeed-fit-{number}.npz"


def set_aside(path: Path) -> Path:
    """Rename a fit's backup and those of later fits, which build on it. Return its new name."""
    first = int(path.stem.rpartition("-")[2])
    for each in list(path.parent.glob(_FITS)):
        if (number := each.stem.rpartition("-")[2]).isdecimal() and int(number) >= first:
            each.replace(each.with_suffix(".old.npz"))
    return path.with_suffix(".old.npz")


def new_seed() -> int:
    return secrets.randbits(32)


def open_folder(folder: Path, job: LaunchJob) -> int:
    """Return the job's seed, which is that of its unfinished run if there is one. Raise ValueError."""
    command = hashlib.sha256(json.dumps([job.script, job.arguments, sorted(job.allow)]).encode()).hexdigest()
    index = folder / _INDEX
    try:
        if not index.exists() or not any(folder.glob(_FITS)):
            folder.mkdir(parents=True, exist_ok=True)
            clear(folder)
            fresh = {"version": FORMAT_VERSION, "command": command, "seed": new_seed()}
            replace_text(index, json.dumps(fresh))
        stored = json.loads(index.read_bytes())
        version, seed = int(stored["version"]), int(stored.get("seed", 0))
    except OSError as error:
        raise ValueError(f"cannot keep backups in {folder}: {error.strerror}") from None
    except (KeyError, TypeError, ValueError):
        raise ValueError(f"{index} is damaged. Delete it to start afresh") from None
    if version > FORMAT_VERSION:
        raise ValueError(f"{folder} was written by a newer tfspeed. Upgrade, or name another folder")
    if stored.get("command") != command:
        raise ValueError(
            f"{folder} holds the backup of another command. Name another folder, or delete {index}"
        )
    return seed


def clear(folder: Path) -> None:
    """Remove tfspeed's own files from the folder."""
    for path in (*folder.glob(_FITS), *folder.glob(".tfspeed-*.partial"), folder / _INDEX):
        path.unlink(missing_ok=True)
