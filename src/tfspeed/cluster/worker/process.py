"""One worker's state: it joins the others, starts TensorFlow, and leaves in order. Imports no TensorFlow."""

import contextlib
import json
import os
import secrets
import threading
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from tfspeed.cluster.files import folders
from tfspeed.cluster.files.follower import FollowerFiles, Turns
from tfspeed.cluster.files.ledger import Ledger
from tfspeed.cluster.files.policy import ChiefFiles, FilePolicy
from tfspeed.cluster.job import PEER_LOST, Refused, WorkerConfig
from tfspeed.cluster.launcher import core_binding
from tfspeed.cluster.transport.rendezvous import meet
from tfspeed.cluster.transport.team import Team
from tfspeed.cluster.worker.seed_sync import SeedSync
from tfspeed.machine import cpu
from tfspeed.plan.settings import Plan
from tfspeed.report.entries import Decision
from tfspeed.report.parts.launch import CallRecord

if TYPE_CHECKING:
    from tfspeed.cluster.replicas.devices import Replicas

_RECURRING_ERRORS = (Refused, AttributeError, ImportError, LookupError, NameError, TypeError)
if TYPE_CHECKING:
    from tfspeed.cluster.recovery.identity import Identity

# A call is split among our replicas, left to the script's own strategy, or made by each worker alone.
Mode = Literal["split", "own-strategy", "alone"]


@dataclass(eq=False)
class Worker:
    """This process, as one worker of a job."""

    config: WorkerConfig
    team: Team
    seeds: SeedSync
    files: FilePolicy | None
    shares_cores: bool = False  # it may use the same cores as its host's other workers
    has_own_strategy: bool = False  # the script's multi-worker strategy has started TensorFlow
    interruption: BaseException | None = None  # what ended the last call, if it did not return
    ending: BaseException | None = None  # what ended the script, likewise
    has_trained: bool = False
    is_out_of_step: bool = False
    _strategy: Any = None
    _replicas: "Replicas | None" = None
    _process: int = field(default_factory=os.getpid)

    @classmethod
    def join(cls, config: WorkerConfig) -> "Worker":
        try:
            team = meet(config.task)
        except Refused:
            config.mark("final")
            raise
        ledger = Ledger(team)
        if team.links:
            threading.Thread(target=_stop_with_peers, args=(ledger, config), daemon=True).start()
            given = json.loads(os.environ.get("TF_CONFIG", "").strip() or "{}")
            if config.task.is_ours or not given.get("cluster"):
                task = {"type": "worker", "index": config.task.rank}
                os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": team.addresses}, "task": task})
        seed, _ = team.broadcast("the seed", config.seed)
        if (shares_cores := config.task.is_ours or core_binding.release(team)) and team.links:
            threads = max(cpu.usable_cores() // config.task.local_size, 1)
            os.environ.setdefault("TF_NUM_INTRAOP_THREADS", str(threads))
        # A worker that is timed has a sandbox of its own.
        files = _intercept_files(ledger, config) if team.links and not config.job.timing else None
        return cls(config, team, SeedSync(seed), files, shares_cores)

    def patch_tensorflow(self) -> None:
        """Patch TensorFlow without starting it: the script may yet set its threads and its GPUs' memory."""
        from tfspeed.cluster.worker import shared_plan
        from tfspeed.internals.distribute import startup

        shared_plan.install(self.team)
        startup.before_start(self._start_tensorflow)
        # A lone worker's script may bring a cluster of its own.
        startup.confine_servers(
            lambda tasks: self.config.task.on_one_host and tasks <= self.config.task.size,
            lambda reason: Refused(f"the workers cannot start: {reason}. Use --devices with one worker."),
        )
        startup.seed_eager_draws(self.seeds.next_seed)

    def _start_tensorflow(self, by_own_strategy: bool) -> None:
        from tfspeed.cluster.replicas.devices import choose_cpus, choose_gpus, has_gpus
        from tfspeed.internals.distribute import startup

        team, task, wanted = self.team, self.config.task, self.config.job.devices
        self.has_own_strategy = by_own_strategy
        team.broadcast("TensorFlow's start")
        if not team.agree("the kind of device", on_gpus := has_gpus()):
            raise Refused("some workers see a GPU and others see none. Give all workers a GPU, or none.")
        # Without peers of ours, the script's own strategy may have some on other hosts.
        owns_job = bool(team.links) or not by_own_strategy
        shares_gpus = on_gpus and owns_job and choose_gpus(wanted, team)
        if on_gpus and owns_job and task.on_one_host:
            os.environ["NCCL_SOCKET_IFNAME"] = "lo"  # It listens even within one process.
        if by_own_strategy:
            self.seeds.reseed_per_worker()
            if self.files is not None:
                self.files.uninstall()  # Saving its variables takes every worker.
            return
        if not on_gpus:
            choose_cpus(wanted, task)
        if team.links:
            # Workers wake each other, so Linux is apt to put their steps on one core. The input's threads
            # start later, and may use any.
            with contextlib.ExitStack() as pinned:
                if self.shares_cores and not on_gpus:
                    pinned.enter_context(cpu.on_share_of_cores(task.local_rank, task.local_size))
                self._strategy = startup.multi_worker_strategy(shares_gpus)

    @property
    def replicas(self) -> "Replicas":
        from tfspeed.cluster.replicas.devices import Replicas, local_strategy

        if self._replicas is None:
            self._replicas = Replicas(self.team, self._strategy or local_strategy(self.config.job.devices))
            if not self.team.agree("the devices", len(self._replicas.devices)):
                raise Refused("the workers have different numbers of devices. Choose one with --devices.")
        return self._replicas

    def start_again(self) -> NoReturn:
        """Have the script run from its first line, at no cost of a restart. Every worker must call this."""
        self.config.mark("again")
        self.team.agree("a new start", True)
        self.team.leave(in_order=True)
        os._exit(PEER_LOST)

    def leave(self) -> None:
        """Leave the job at exit, in a way that tells the supervisor whether to restart it."""
        if os.getpid() != self._process:
            return
        cut_short = self.is_out_of_step or (self.interruption is not None and self.ending is not None)
        on_purpose = isinstance(self.ending, SystemExit) and not self.ending.code
        if cut_short and not (on_purpose and not self.is_out_of_step and not self.team.wait_for_chief()):
            # A failure in mid-training may be a passing one, such as a file server's.
            if isinstance(self.ending, _RECURRING_ERRORS) or on_purpose or not self.has_trained:
                self.config.mark("final")
                self.team.leave(in_order=False)
            return
        # A worker that fails in the script's last lines must not cut the chief off while it saves.
        self.team.before_message()
        self.team.wait_for_chief()
        if isinstance(self.files, FollowerFiles):
            self.files.finish()
        self.config.mark("final")
        self.team.leave(in_order=True)


def _intercept_files(ledger: Ledger, config: WorkerConfig) -> FilePolicy:
    team = ledger.team
    (chiefs_kernel, token), _ = team.broadcast("the chief's host", [folders.kernel(), secrets.token_hex(8)])
    turns = Turns(token) if config.task.size > 2 and not team.is_chief else None
    team.agree("the start", True)
    if turns is not None:
        team.before_message = turns.release
    if team.is_chief:
        return ChiefFiles(team)
    os.mkdir(scratch := os.path.join(config.folder, f"scratch-{config.attempt}-{config.task.rank}"))
    return FollowerFiles(ledger, scratch, chiefs_kernel, turns)


def _stop_with_peers(ledger: Ledger, config: WorkerConfig) -> None:
    """End this process when another worker fails, since its main thread may be stuck in an all-reduce."""
    team = ledger.team
    if (lost := team.watch(ledger.add)) is None:
        return
    rank, final = lost
    if final:
        config.mark("final")
        team.leave(in_order=False)
    with contextlib.suppress(OSError):
        os.write(2, f"tfspeed: this worker stops, because worker {rank} has stopped.\n".encode())
    os._exit(PEER_LOST)


@dataclass(eq=False)
class CallState:
    """Holds the state of the script's calls of `fit`, `evaluate` and `predict`, and their records."""

    worker: Worker
    plan: Plan
    modes: list[Mode] = field(default_factory=list)  # of the calls under way, the outermost first
    made: int = 0
    identity: "Identity | None" = None  # of the fit under way, on a chief that keeps its backups
    own_replicas: int | None = None
    records: dict[object, CallRecord] = field(default_factory=dict)  # by method and line
    decisions: dict[object, Decision] = field(default_factory=dict)

    @property
    def mode(self) -> Mode:
        return self.modes[-1] if threading.current_thread() is threading.main_thread() else "alone"
