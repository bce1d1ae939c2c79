"""Make what a script leaves to chance come out the same on every worker, and again after a restart.

An unseeded split into training and validation data is the case that matters: a restart with another split
would validate on examples that the backup was trained on. Each job still has a seed of its own.
"""

import os
import random
import secrets
import sys
import threading
from dataclasses import dataclass, field
from typing import Any

from tfspeed.cluster.transport.team import Team
from tfspeed.internals.patches import patch

# TensorFlow keeps a kernel for each seed, so a loop of draws must not be seeded for ever.
_MOST_SEEDS_BETWEEN_CALLS = 1000


@dataclass
class Chance:
    seed: int
    paused: bool = False  # during a call, in which only the chief runs the script's input code
    _stream: random.Random = field(init=False)
    _given: int = 0
    _ours: dict[Any, Any] = field(default_factory=dict)  # the `seed` of each module that only we have seeded
    _apart: bool = False
    _process: int = field(default_factory=os.getpid)

    def __post_init__(self) -> None:
        self._stream = random.Random(f"{self.seed}")
        random.seed(self._stream.getrandbits(128))
        self._watch(random)

    def seed_numpy(self) -> None:
        """Once it is imported. A Generator with no seed asks `randbits` for one."""
        module = sys.modules["numpy.random"]
        module.seed(self.seed)
        self._watch(module)
        module.bit_generator.randbits = lambda bits: (
            (not self._apart and self.next_seed(bits)) or secrets.randbits(bits)
        )

    def _watch(self, module: Any) -> None:
        def seed(original: Any, *args: Any, **kwargs: Any) -> None:
            self._ours.pop(module, None)
            original(*args, **kwargs)

        self._ours[module] = module.seed
        patch(module, "seed", seed)

    def part_ways(self) -> None:
        """Under a script's own strategy every worker reads data, and equal draws would be equal batches."""
        self._apart = True
        for seed in self._ours.values():
            seed()

    def next_seed(self, bits: int = 30) -> int | None:
        in_script = threading.current_thread() is threading.main_thread() and os.getpid() == self._process
        if self.paused or not in_script or self._given >= _MOST_SEEDS_BETWEEN_CALLS:
            return None
        self._given += 1
        return self._stream.getrandbits(bits)

    def follow_the_chief(self, team: Team, calls: int) -> None:
        """After a call."""
        self._stream, self._given = random.Random(f"{self.seed} {calls}"), 0
        if not team.links:
            return
        numpy_random: Any = sys.modules["numpy.random"]
        kind, keys, *rest = numpy_random.get_state()
        (python, numpy), _ = team.tell("the random state", [random.getstate(), [kind, keys.tolist(), *rest]])
        random.setstate((python[0], tuple(python[1]), python[2]))
        numpy_random.set_state(tuple(numpy))
