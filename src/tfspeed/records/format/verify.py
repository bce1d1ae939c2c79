"""Find the shards that are no longer as they were written."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from tfspeed.records.format.manifest import PackError, Shard, read_manifest
from tfspeed.report.parts.pack import DamagedShard, Verified

_MOST_NAMED = 5


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def verify_pack(folder: Path) -> Verified:
    manifest = read_manifest(folder)
    damaged = _damaged(folder, manifest.shards, checksums=True)
    return Verified(str(folder), len(manifest.shards), manifest.examples, damaged)


def _damaged(folder: Path, shards: Sequence[Shard], *, checksums: bool) -> tuple[DamagedShard, ...]:
    with ThreadPoolExecutor(8) as pool:
        problems = zip(shards, pool.map(partial(_problem, folder, checksums), shards), strict=True)
        return tuple(DamagedShard(shard.file, problem) for shard, problem in problems if problem)


def require_intact(folder: Path, shards: Sequence[Shard], *, checksums: bool) -> None:
    """Raise PackError if a shard is damaged. Without `checksums`, only sizes are compared."""
    if damaged := _damaged(folder, shards, checksums=checksums):
        named = "; ".join(f"{shard.file} {shard.problem}" for shard in damaged[:_MOST_NAMED])
        others = f"; and {len(damaged) - _MOST_NAMED} more" if len(damaged) > _MOST_NAMED else ""
        raise PackError(f"{folder} is damaged: {named}{others}. Copy it again, or pack with --overwrite.")


def _problem(folder: Path, checksums: bool, shard: Shard) -> str | None:
    path = folder / shard.file
    try:
        if (size := path.stat().st_size) != shard.bytes:
            return f"has {size:,} bytes, not {shard.bytes:,}"
        if checksums and checksum(path) != shard.sha256:
            return "does not match its checksum"
    except FileNotFoundError:
        return "is missing"
    except OSError as error:
        return f"cannot be read: {error.strerror}"
    return None
