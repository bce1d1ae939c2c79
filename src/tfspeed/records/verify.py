"""Find the shards that are no longer as they were written."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from tfspeed.records.manifest import PackError, Shard, read_manifest
from tfspeed.report.parts.pack import DamagedShard, Verified

_NAMED = 5


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def verified(folder: Path) -> Verified:
    shards = read_manifest(folder).shards
    damaged = tuple(DamagedShard(*found) for found in _damage(folder, shards, read=True).items())
    return Verified(str(folder), len(shards), sum(shard.examples for shard in shards), damaged)


def _damage(folder: Path, shards: Sequence[Shard], *, read: bool) -> dict[str, str]:
    """What is wrong with each damaged shard. Without `read`, only sizes are compared."""
    with ThreadPoolExecutor(8) as pool:
        problems = pool.map(partial(_problem, folder, read), shards)
        return {shard.file: problem for shard, problem in zip(shards, problems, strict=True) if problem}


def require_whole(folder: Path, shards: Sequence[Shard], *, read: bool) -> None:
    if problems := _damage(folder, shards, read=read):
        named = "; ".join(f"{file} {problem}" for file, problem in list(problems.items())[:_NAMED])
        others = f"; and {len(problems) - _NAMED} more" if len(problems) > _NAMED else ""
        raise PackError(f"{folder} is damaged: {named}{others}. Copy it again, or pack with --overwrite.")


def _problem(folder: Path, read: bool, shard: Shard) -> str | None:
    path = folder / shard.file
    try:
        if (size := path.stat().st_size) != shard.bytes:
            return f"has {size:,} bytes, not {shard.bytes:,}"
        if read and checksum(path) != shard.sha256:
            return "does not match its checksum"
    except FileNotFoundError:
        return "is missing"
    except OSError as error:
        return f"cannot be read: {error.strerror}"
    return None
