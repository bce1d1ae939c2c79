"""Choose the devices that a job trains on, and keep the copies of its variables equal.

The script's own variables, on the chief, hold the truth. Steps keep every copy equal by computing the same
update. Whatever else changes a variable, such as a callback, has it sent again before the next step.
"""

import collections
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import tensorflow as tf

from tfspeed.cluster.job import Refused, Task
from tfspeed.cluster.launcher import gpu_sharing
from tfspeed.cluster.transport import batches
from tfspeed.cluster.transport.team import Team
from tfspeed.internals.distribute import replica_step
from tfspeed.messages import say

# Hosts with different processors round an update differently.
_DRIFT = 1e-3


def choose_cpus(wanted: int | None, task: Task) -> None:
    """Make as many logical CPUs as are wanted, before TensorFlow starts."""
    if (wanted or 1) > 1 and task.size > 1:
        raise Refused("a worker can have several devices only if they are GPUs. Use more --workers.")
    cpu = tf.config.list_physical_devices("CPU")[0]
    if (wanted or 1) > len(tf.config.get_logical_device_configuration(cpu) or [cpu]):
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * wanted)  # type: ignore[operator]


def choose_gpus(wanted: int | None, team: Team) -> bool:
    """Take this worker's share of the GPUs, before TensorFlow starts. Return whether any is shared."""
    visible, every = tf.config.get_visible_devices("GPU"), tf.config.list_physical_devices("GPU")
    names = gpu_sharing.names_of([every.index(gpu) for gpu in visible], team.task)
    seen, _ = team.broadcast("the GPUs", [each for each, _ in team.gather("the GPUs", names)])
    chosen = gpu_sharing.shares(seen, wanted)
    users = collections.Counter(name for share in chosen for name in share)
    own = {name: gpu for name, gpu in zip(names, visible, strict=True) if name in chosen[team.task.rank]}
    tf.config.set_visible_devices(list(own.values()), "GPU")
    # The first worker on a GPU would otherwise reserve all its memory. A script's own limit stays.
    if any(users[name] > 1 for name in own):
        for gpu in own.values():
            if not tf.config.get_logical_device_configuration(gpu):
                tf.config.experimental.set_memory_growth(gpu, True)
    if team.is_chief and not wanted and (idle := len(set().union(*seen)) - len(users)):
        say(f"uses {len(users)} of {len(users) + idle} GPUs, since every worker needs the same number.")
    return max(users.values()) > 1


def has_gpus() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


def local_strategy(wanted: int | None) -> tf.distribute.Strategy:
    devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")[: wanted or 1]
    return tf.distribute.MirroredStrategy([device.name for device in devices])


@dataclass
class Replicas:
    """Holds this worker's devices, with their copies of the variables."""

    team: Team
    strategy: tf.distribute.Strategy
    _copies: dict[int, list[tf.Variable]] = field(default_factory=dict)
    _equal: set[int] = field(default_factory=set)

    @property
    def count(self) -> int:
        return int(self.strategy.num_replicas_in_sync)

    @property
    def devices(self) -> Sequence[str]:
        """The devices of this worker alone."""
        return self.strategy.extended.worker_devices

    @property
    def first(self) -> int:
        """The number of this worker's first replica."""
        return self.team.task.rank * len(self.devices)

    def on_each_device(self, variable: tf.Variable) -> list[tf.Variable]:
        if id(variable) not in self._copies:
            self._copies[id(variable)] = [replica_step.copy_on(d, variable) for d in self.devices[1:]]
            weakref.finalize(variable, self._copies.pop, id(variable))
        return [variable, *self._copies[id(variable)]]

    def changed(self, variable: tf.Variable) -> None:
        self._equal.discard(id(variable))

    def anything_may_have_changed(self) -> None:
        self._equal.clear()

    def equalize(self, variables: Sequence[tf.Variable]) -> None:
        """Send the chief's value of each variable that may have changed to every replica."""
        stale = [number for number, variable in enumerate(variables) if id(variable) not in self._equal]
        sent = [variables[number] for number in stale] if self.team.is_chief and self.team.links else []
        told, blobs = self.team.broadcast("variables", stale, batches.encode([v.value() for v in sent]))
        if not self.team.is_chief:
            for number, blob in zip(told, blobs, strict=True):
                variables[number].assign(tf.io.parse_tensor(blob, variables[number].dtype))
        for variable in (variables[number] for number in {*stale, *told}):
            for copy in self._copies.get(id(variable), ()):
                copy.assign(variable)
            self._equal.add(id(variable))

    def drifted(self, variables: Sequence[tf.Variable]) -> int | None:
        """Return the position of a variable whose copies differ, if there is one."""
        sums = [list(map(_checksum, (each, *self._copies.get(id(each), ())))) for each in variables]
        found = None
        if everyone := self.team.gather("checksums", sums):
            for position in range(len(variables)):
                every = np.array([each for sent, _ in everyone for each in sent[position]])
                if (np.abs(every - every[0]) > _DRIFT * (every[0, 0] + _DRIFT)).any():
                    found = position
        return self.team.broadcast("drift", found)[0]


def _checksum(variable: tf.Variable) -> list[float]:
    values = np.nan_to_num(np.asarray(variable.numpy(), np.float64).ravel(), posinf=0, neginf=0)
    return [float(np.abs(values).sum()), float(values[::2].sum()), float(values[: len(values) // 2].sum())]
