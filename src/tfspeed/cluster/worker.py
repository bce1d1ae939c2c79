"""A worker's life around the script: its start, TensorFlow's start, and its end. Imports no TensorFlow."""

import contextlib
import json
import os
import threading
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tfspeed.cluster import supervisor
from tfspeed.cluster.chance import Chance
from tfspeed.cluster.job import PEER_LOST, Orders, Refused
from tfspeed.cluster.seats import tf_config
from tfspeed.cluster.team import Team, meet
from tfspeed.cluster.writes import Writes
from tfspeed.machine import cpu, groups

if TYPE_CHECKING:
    from tfspeed.cluster.replicas import Replicas

_WOULD_RECUR = (Refused, AttributeError, ImportError, LookupError, NameError, TypeError)


@dataclass(eq=False)
class Worker:
    orders: Orders
    team: Team
    chance: Chance
    writes: Writes | None
    has_own_strategy: bool = False  # the script's multi-worker strategy has started TensorFlow
    interruption: BaseException | None = None  # what ended the last call, if it did not return
    ending: BaseException | None = None  # what ended the script, likewise
    has_trained: bool = False
    is_out_of_step: bool = False
    _strategy: Any = None
    _replicas: "Replicas | None" = None
    _process: int = field(default_factory=os.getpid)

    @classmethod
    def join(cls, orders: Orders) -> "Worker":
        groups.die_with_parent()
        try:
            team = meet(orders.seat)
        except Refused:
            supervisor.note_final(orders.folder, orders.attempt)
            raise
        if team.links:
            threading.Thread(target=_stop_with_peers, args=(team, orders), daemon=True).start()
            if not json.loads(os.environ.get("TF_CONFIG", "").strip() or "{}").get("cluster"):
                os.environ["TF_CONFIG"] = tf_config(list(team.addresses), orders.seat.rank)
        seed, _ = team.tell("the seed", orders.seed)
        writes = None
        if not team.is_chief:
            os.mkdir(scratch := os.path.join(orders.folder, f"scratch-{orders.attempt}-{orders.seat.rank}"))
            writes = Writes(team.wait_for_chief, scratch)
            writes.install()
        return cls(orders, team, Chance(seed), writes)

    def on_tensorflow(self) -> None:
        """The script has imported it, and may yet set its threads and its GPUs' memory."""
        from tfspeed.cluster import one_plan
        from tfspeed.internals import distribute_start

        one_plan.install(self.team)
        distribute_start.before_start(self._start)
        distribute_start.seed_eager_draws(self.chance.next_seed)

    def _start(self, by_own_strategy: bool) -> None:
        from tfspeed.cluster.replicas import choose_devices, has_gpus
        from tfspeed.internals import distribute_start

        self.team.tell("TensorFlow's start")
        self.has_own_strategy = by_own_strategy
        if by_own_strategy:
            self.chance.part_ways()
            if self.writes is not None:
                self.writes.on = False  # Saving its variables takes every worker.
            return
        choose_devices(self.orders.job.devices, seat := self.orders.seat)
        if self.team.links:
            # Workers wake each other, so Linux is apt to put their steps on one core. The input's threads
            # start later, and may use any.
            shared_out = seat.own_cores and not has_gpus()
            with cpu.on_a_share(seat.rank, seat.size) if shared_out else contextlib.nullcontext():
                self._strategy = distribute_start.multi_worker_strategy()

    @property
    def replicas(self) -> "Replicas":
        from tfspeed.cluster.replicas import Replicas, local_strategy

        if self._replicas is None:
            self._replicas = Replicas(self.team, self._strategy or local_strategy(self.orders.job.devices))
            if not self.team.agree("the devices", len(self._replicas.devices)):
                raise Refused("the workers have different numbers of GPUs. Choose one with --devices.")
        return self._replicas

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
        self.team.wait_for_chief()
        supervisor.note_final(self.orders.folder, self.orders.attempt)
        self.team.leave(well=True)


def _stop_with_peers(team: Team, orders: Orders) -> None:
    """The main thread may be inside an all-reduce that will never end."""
    if (lost := team.watch()) is None:
        return
    rank, final = lost
    if final:
        supervisor.note_final(orders.folder, orders.attempt)
        team.leave(well=False)
    with contextlib.suppress(OSError):
        os.write(2, f"tfspeed: stops, because worker {rank} has.\n".encode())
    os._exit(PEER_LOST)
