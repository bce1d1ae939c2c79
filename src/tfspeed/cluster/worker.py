"""A worker's life around the script: its start, TensorFlow's start, and its end. Imports no TensorFlow."""

import contextlib
import json
import os
import secrets
import threading
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn

from tfspeed.cluster.files import folders
from tfspeed.cluster.files.chief import ChiefFiles
from tfspeed.cluster.files.follower import FollowerFiles
from tfspeed.cluster.files.ledger import Ledger
from tfspeed.cluster.files.policy import FilePolicy
from tfspeed.cluster.files.turns import Turns
from tfspeed.cluster.job import PEER_LOST, Refused, WorkerConfig
from tfspeed.cluster.launcher import core_binding, supervisor
from tfspeed.cluster.rank import tf_config
from tfspeed.cluster.seed_sync import Chance
from tfspeed.cluster.transport.team import Team, meet
from tfspeed.machine import cpu

if TYPE_CHECKING:
    from tfspeed.cluster.replicas.devices import Replicas

_WOULD_RECUR = (Refused, AttributeError, ImportError, LookupError, NameError, TypeError)


@dataclass(eq=False)
class Worker:
    orders: WorkerConfig
    team: Team
    chance: Chance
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
    def join(cls, orders: WorkerConfig) -> "Worker":
        try:
            team = meet(orders.seat)
        except Refused:
            supervisor.note_final(orders.folder, orders.attempt)
            raise
        ledger = Ledger(team)
        if team.links:
            threading.Thread(target=_stop_with_peers, args=(ledger, orders), daemon=True).start()
            if not json.loads(os.environ.get("TF_CONFIG", "").strip() or "{}").get("cluster"):
                os.environ["TF_CONFIG"] = tf_config(list(team.addresses), orders.seat.rank)
        seed, _ = team.tell("the seed", orders.seed)
        if (shares_cores := orders.seat.own_cores or core_binding.release(team)) and team.links:
            threads = max(cpu.usable_cores() // orders.seat.local_size, 1)
            os.environ.setdefault("TF_NUM_INTRAOP_THREADS", str(threads))
        # A worker that is timed has a sandbox of its own.
        files = _intercept_files(ledger, orders) if team.links and not orders.job.timing else None
        return cls(orders, team, Chance(seed), files, shares_cores)

    def on_tensorflow(self) -> None:
        """The script has imported it, and may yet set its threads and its GPUs' memory."""
        from tfspeed.cluster import one_plan
        from tfspeed.internals.distribute import distribute_start

        one_plan.install(self.team)
        distribute_start.before_start(self._start)
        # A lone worker's script may bring a cluster of its own.
        distribute_start.confine_servers(
            lambda tasks: self.orders.seat.on_one_host and tasks <= self.orders.seat.size,
            lambda reason: Refused(f"the workers cannot start: {reason}. Use --devices with one worker."),
        )
        distribute_start.seed_eager_draws(self.chance.next_seed)

    def _start(self, by_own_strategy: bool) -> None:
        from tfspeed.cluster.replicas.devices import choose_cpus, choose_gpus, has_gpus
        from tfspeed.internals.distribute import distribute_start

        team, seat, wanted = self.team, self.orders.seat, self.orders.job.devices
        self.has_own_strategy = by_own_strategy
        team.tell("TensorFlow's start")
        if not team.agree("the kind of device", on_gpus := has_gpus()):
            raise Refused("some workers see a GPU and others see none. Give all workers a GPU, or none.")
        # Without peers of ours, the script's own strategy may have some on other hosts.
        is_ours = bool(team.links) or not by_own_strategy
        shares_gpus = on_gpus and is_ours and choose_gpus(wanted, team)
        if on_gpus and is_ours and seat.on_one_host:
            os.environ["NCCL_SOCKET_IFNAME"] = "lo"  # It listens even within one process.
        if by_own_strategy:
            self.chance.part_ways()
            if self.files is not None:
                self.files.uninstall()  # Saving its variables takes every worker.
            return
        if not on_gpus:
            choose_cpus(wanted, seat)
        if team.links:
            # Workers wake each other, so Linux is apt to put their steps on one core. The input's threads
            # start later, and may use any.
            shared_out = self.shares_cores and not on_gpus
            with cpu.on_a_share(seat.local_rank, seat.local_size) if shared_out else contextlib.nullcontext():
                self._strategy = distribute_start.multi_worker_strategy(shares_gpus)

    @property
    def replicas(self) -> "Replicas":
        from tfspeed.cluster.replicas.devices import Replicas, local_strategy

        if self._replicas is None:
            self._replicas = Replicas(self.team, self._strategy or local_strategy(self.orders.job.devices))
            if not self.team.agree("the devices", len(self._replicas.devices)):
                raise Refused("the workers have different numbers of devices. Choose one with --devices.")
        return self._replicas

    def start_again(self) -> NoReturn:
        """Have the script run from its first line, at no cost of a restart. Every worker must call this."""
        supervisor.note_again(self.orders.folder, self.orders.attempt)
        self.team.agree("a new start", True)
        self.team.leave(well=True)
        os._exit(PEER_LOST)

    def leave(self) -> None:
        """At exit. Whether the job restarts depends on how."""
        if os.getpid() != self._process:
            return
        cut_short = self.is_out_of_step or (self.interruption is not None and self.ending is not None)
        on_purpose = isinstance(self.ending, SystemExit) and not self.ending.code
        if cut_short and not (on_purpose and not self.is_out_of_step and not self.team.wait_for_chief()):
            # A failure in mid-training may be a passing one, such as a file server's.
            if isinstance(self.ending, _WOULD_RECUR) or on_purpose or not self.has_trained:
                supervisor.note_final(self.orders.folder, self.orders.attempt)
                self.team.leave(well=False)
            return
        # A worker that fails in the script's last lines must not cut the chief off while it saves.
        self.team.before_talking()
        self.team.wait_for_chief()
        if isinstance(self.files, FollowerFiles):
            self.files.finish()
        supervisor.note_final(self.orders.folder, self.orders.attempt)
        self.team.leave(well=True)


def _intercept_files(ledger: Ledger, orders: WorkerConfig) -> FilePolicy:
    team = ledger.team
    (chiefs_kernel, token), _ = team.tell("the chief's host", [folders.kernel(), secrets.token_hex(8)])
    turns = Turns(token) if team.seat.size > 2 and not team.is_chief else None
    team.agree("the start", True)
    if turns is not None:
        team.before_talking = turns.release
    if team.is_chief:
        return ChiefFiles(team)
    os.mkdir(scratch := os.path.join(orders.folder, f"scratch-{orders.attempt}-{orders.seat.rank}"))
    return FollowerFiles(ledger, scratch, chiefs_kernel, turns)


def _stop_with_peers(ledger: Ledger, orders: WorkerConfig) -> None:
    """The main thread may be inside an all-reduce that will never end."""
    team = ledger.team
    if (lost := team.watch(ledger.add)) is None:
        return
    rank, final = lost
    if final:
        supervisor.note_final(orders.folder, orders.attempt)
        team.leave(well=False)
    with contextlib.suppress(OSError):
        os.write(2, f"tfspeed: stops, because worker {rank} has.\n".encode())
    os._exit(PEER_LOST)
