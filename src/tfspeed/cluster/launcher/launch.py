"""Run a job's workers on this host: all of them, or the one whose seat a cluster has given us."""

import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tfspeed.cluster.job import LaunchJob, Rank, WorkerConfig
from tfspeed.cluster.launcher.supervisor import WorkerCommand, supervise
from tfspeed.cluster.rank import LOOPBACK, join_address, tf_config
from tfspeed.cluster.recovery import backup_files
from tfspeed.cluster.transport.team import free_ports

ORDERS = "TFSPEED_ORDERS"
# Files in the current folder must not stand in for the modules that we import. The script's folder takes
# that place on the path later.
_ENTRY = (
    "import os, sys; sys.path[0] = sys.path[0] or os.devnull; "
    "from tfspeed.session.launch.worker import main; main()"
)


def launch(job: LaunchJob, workers: int | Rank, restarts: int, backup: Path | None = None) -> int:
    """Gives an exit code, or minus a signal. Raises ValueError for a backup folder that cannot be used."""
    with tempfile.TemporaryDirectory(prefix="tfspeed-launch-", ignore_cleanup_errors=True) as folder:
        return launch_in(Path(folder), job, workers, restarts, backup)


def launch_in(
    notes: Path, job: LaunchJob, workers: int | Rank, restarts: int, backup: Path | None = None
) -> int:
    has_chief = isinstance(workers, int) or workers.rank == 0
    kept = (backup or (notes / "backup" if restarts else None)) if has_chief else None
    seed = backup_files.open_folder(kept, job) if kept else backup_files.new_seed()
    folder = str(kept) if kept else None

    def workers_of(attempt: int) -> Sequence[WorkerCommand]:
        seats = _local_seats(workers, str(notes)) if isinstance(workers, int) else [(workers, {})]
        return [
            _worker(
                WorkerConfig(job, seat, str(notes), folder, seed, attempt, backup is not None), environment
            )
            for seat, environment in seats
        ]

    code = supervise(workers_of, restarts, notes)
    if kept and code == 0:
        backup_files.clear(kept)
    return code


def _local_seats(count: int, job_id: str) -> list[tuple[Rank, dict[str, str]]]:
    if count == 1:
        return [(Rank(), {})]
    addresses = [join_address(LOOPBACK, port) for port in free_ports(count)]
    return [
        (
            Rank(rank, count, addresses[0], rank, count, own_cores=True, job_id=job_id),
            {"TF_CONFIG": tf_config(addresses, rank)},
        )
        for rank in range(count)
    ]


def _worker(orders: WorkerConfig, environment: dict[str, str]) -> WorkerCommand:
    # A vocabulary made from a set must come out the same on every worker and after a restart.
    defaults = {"PYTHONHASHSEED": "1", "PYTHONUNBUFFERED": "1"}
    variables = {**defaults, **os.environ, **environment, ORDERS: orders.dumps()}
    return WorkerCommand(orders.seat.rank, [sys.executable, "-c", _ENTRY], variables, orders.seat.size > 1)
