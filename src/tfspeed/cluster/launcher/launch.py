"""Run a job's workers on this host: all of them, or the one whose rank a scheduler has given us."""

import tempfile
from dataclasses import replace
from pathlib import Path

from tfspeed.cluster.job import LaunchJob, Rank, WorkerConfig
from tfspeed.cluster.launcher import backup_files
from tfspeed.cluster.launcher.supervisor import supervise


def launch(job: LaunchJob, workers: int | Rank, restarts: int, backup: Path | None = None) -> int:
    """Return an exit code, or minus a signal. Raise ValueError for a backup folder that cannot be used."""
    with tempfile.TemporaryDirectory(prefix="tfspeed-launch-", ignore_cleanup_errors=True) as folder:
        return launch_in(Path(folder), job, workers, restarts, backup)


def launch_in(
    folder: Path, job: LaunchJob, workers: int | Rank, restarts: int, backup: Path | None = None
) -> int:
    """Do as `launch` does, with a given folder for what the workers leave behind."""
    if isinstance(workers, Rank):
        tasks = [workers]
    else:
        first = Rank(size=workers, local_size=workers, is_ours=workers > 1, job_id=str(folder))
        tasks = [replace(first, rank=rank, local_rank=rank) for rank in range(workers)]
    kept = (backup or (folder / "backup" if restarts else None)) if tasks[0].rank == 0 else None
    seed = backup_files.open_folder(kept, job) if kept else backup_files.new_seed()
    configs = [
        WorkerConfig(job, task, str(folder), str(kept) if kept else None, seed, keeps_backup=bool(backup))
        for task in tasks
    ]
    if (code := supervise(configs, restarts)) == 0 and kept:
        backup_files.clear(kept)
    return code
