"""Time a training by its real steps, and let two versions of the step take turns. Imports no TensorFlow."""

import collections
import functools
import statistics
from dataclasses import dataclass, field
from typing import NamedTuple

from tfspeed.experiment import engine
from tfspeed.experiment.budget import Budget
from tfspeed.experiment.statistics import Comparison

_TURN_SECONDS = 0.15
_RECENT_LAPS = 16


class Lap(NamedTuple):
    """The wall time from the end of one call that took steps to the end of the next."""

    steps: int
    seconds: float
    waited: float = 0.0  # of those seconds, for input


@dataclass
class RecentPace:
    """Follows the last few laps, since the input may get faster or slower at any moment."""

    laps: collections.deque[Lap] = field(default_factory=lambda: collections.deque(maxlen=_RECENT_LAPS))

    @property
    def seconds(self) -> float:
        """The wall time of a step."""
        return max(statistics.median(lap.seconds / lap.steps for lap in self.laps), 1e-6)

    @property
    def busy_seconds(self) -> float:
        """The time of a step without the wait for its batch."""
        return max(statistics.median((lap.seconds - lap.waited) / lap.steps for lap in self.laps), 1e-6)

    @property
    def waiting_share(self) -> float:
        return sum(lap.waited for lap in self.laps) / (sum(lap.seconds for lap in self.laps) or 1)


class _TurnNeeded(Exception):
    def __init__(self, of_candidate: bool) -> None:
        self.of_candidate = of_candidate


class Turns:
    """Collects the samples of one comparison, from any number of epochs, fits and models.

    The engine asks for samples, but here Keras asks for steps. So after each turn the engine is given all the
    samples so far again, and it either asks for one more or ends.
    """

    def __init__(self, budget_seconds: float) -> None:
        self._budget_seconds = budget_seconds
        self._turns: dict[bool, list[Lap]] = {False: [], True: []}  # by whether it was the candidate's
        self._open = Lap(0, 0.0)
        self.is_candidates_turn = False
        self.outcome: Comparison | None = None
        self.is_out_of_time = False
        self._ask_engine()

    def add(self, lap: Lap) -> None:
        """Count a lap of the version whose turn it is."""
        self._open = Lap(self._open.steps + lap.steps, self._open.seconds + lap.seconds)
        if self._open.seconds >= _TURN_SECONDS:
            self._turns[self.is_candidates_turn].append(self._open)
            self._open = Lap(0, 0.0)
            self._ask_engine()

    def interrupt(self) -> None:
        """Forget the pair that is under way, whose second half would be timed in other conditions."""
        pairs = min(map(len, self._turns.values()))
        for turns in self._turns.values():
            del turns[pairs:]
        self._open = Lap(0, 0.0)
        self._ask_engine()

    def _ask_engine(self) -> None:
        left, spent = {side: iter(turns) for side, turns in self._turns.items()}, 0.0

        def sample(of_candidate: bool) -> float:
            nonlocal spent
            if (turn := next(left[of_candidate], None)) is None:
                raise _TurnNeeded(of_candidate)
            # The best version's turns are the training itself, and cost nothing.
            spent += turn.seconds * of_candidate
            return turn.seconds / turn.steps

        budget = Budget(self._budget_seconds, lambda: spent)
        try:
            samplers = functools.partial(sample, False), functools.partial(sample, True)
            self.outcome, self.is_out_of_time = engine.compare(*samplers, budget), not budget.has_room
        except _TurnNeeded as needed:
            self.is_candidates_turn = needed.of_candidate
