"""Make a script's unseeded draws come out the same on every worker, and again after a restart.

An unseeded split into training and validation data is the case that matters: a restart with another split
would validate on examples that the backup was trained on. Each job still has a seed of its own.
"""

import os
import random
import sys
import threading
from dataclasses import dataclass, field
from typing import Any

from tfspeed.cluster.transport.team import Team
from tfspeed.internals.patches import patch

# TensorFlow keeps a kernel for each seed, so a loop of draws must not be seeded for ever.
_MOST_SEEDS_BETWEEN_CALLS = 1000


@dataclass
class SeedSync:
    """Seeds `random`, NumPy and eager TensorFlow from the job's seed, where the script has set none."""

    seed: int
    paused: bool = False  # during a call, in which only the chief runs the script's input code
    _stream: random.Random = field(init=False)
    _given: int = 0
    _seeders: dict[Any, Any] = field(default_factory=dict)  # `seed` of each module that only we have seeded
    _is_per_worker: bool = False
    _process: int = field(default_factory=os.getpid)

    def __post_init__(self) -> None:
        self._stream = random.Random(f"{self.seed}")
        random.seed(self._stream.getrandbits(128))
        self._watch(random)

    def seed_numpy(self) -> None:
        """Seed NumPy, which must have been imported."""
        module = sys.modules["numpy.random"]
        module.seed(self.seed)
        self._watch(module)
        patch(module.bit_generator, "randbits", self._seed_generator)

    def _seed_generator(self, original: Any, bits: int) -> int:
        """Give a seed to a NumPy Generator that has none."""
        return (not self._is_per_worker and self.next_seed(bits)) or original(bits)

    def _watch(self, module: Any) -> None:
        def seed(original: Any, *args: Any, **kwargs: Any) -> None:
            self._seeders.pop(module, None)
            original(*args, **kwargs)

        self._seeders[module] = module.seed
        patch(module, "seed", seed)

    def reseed_per_worker(self) -> None:
        """Let the workers draw differently, as they must where each reads its own batches."""
        self._is_per_worker = True
        for seed in self._seeders.values():
            seed()

    def next_seed(self, bits: int = 30) -> int | None:
        in_script = threading.current_thread() is threading.main_thread() and os.getpid() == self._process
        if self.paused or not in_script or self._given >= _MOST_SEEDS_BETWEEN_CALLS:
            return None
        self._given += 1
        return self._stream.getrandbits(bits)

    def adopt_chiefs_state(self, team: Team, calls: int) -> None:
        """Give every worker the chief's random state, after a call in which only the chief has read data."""
        self._stream, self._given = random.Random(f"{self.seed} {calls}"), 0
        if not team.links:
            return
        numpy_random: Any = sys.modules["numpy.random"]
        kind, keys, *rest = numpy_random.get_state()
        own = [random.getstate(), [kind, keys.tolist(), *rest]]
        (python, numpy), _ = team.broadcast("the random state", own)
        random.setstate((python[0], tuple(python[1]), python[2]))
        numpy_random.set_state(tuple(numpy))
