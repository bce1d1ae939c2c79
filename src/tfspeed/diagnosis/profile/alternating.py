"""Profile a loop that alternates between making a batch and training on it."""

import collections
import contextlib
import threading
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from tfspeed.diagnosis.profile import measure as profiling
from tfspeed.diagnosis.profile import python_lines, rates, tracing
from tfspeed.diagnosis.profile.rates import StepTimer
from tfspeed.experiment import policy
from tfspeed.experiment.budget import Budget
from tfspeed.refusal import Refusal
from tfspeed.report.parts.profile import Profile

Side = Literal["input", "model", "compiled", "again"]
_NOTE = "The loop makes its own batches, so the input's time is all the time between its steps."


@dataclass
class SplitTimer:
    """Charges the time that passes to one side after another, as a chess clock does."""

    seconds: dict[Side | None, float] = field(default_factory=lambda: collections.defaultdict(float))
    turns: int = 0
    side: Side | None = None
    # A step is slower after a pause, with its cores asleep and their caches cold. A compiled one can be taken
    # again at once, as it would be after an input that costs nothing.
    repeats: bool = False
    _since: float = 0.0

    def switch(self, side: Side | None) -> None:
        now = policy.current().clock()
        self.seconds[self.side] += now - self._since
        self.side, self._since = side, now

    def restart(self) -> None:
        self.seconds.clear()
        self.turns = 0

    def each(self, side: Side) -> float:
        return self.seconds[side] / max(self.turns, 1)


def measure(
    timer: SplitTimer,
    step: StepTimer,
    examples: int,
    step_time: float | None,
    trace: Path | None,
    budget: Budget,
) -> Profile:
    """Profile the loop. `step` lets it run for a while, and it switches the `timer` between its sides."""
    taken, notes = rates.Rates(), [_NOTE]
    timer.repeats = True
    with contextlib.suppress(Refusal):
        for number, window in enumerate(rates.windows()):
            timer.restart()
            step(None, window, 3 if number else 1)
            taken.input.append(timer.each("input"))
            taken.model.append(timer.each("model") + timer.each("again"))
            taken.both.append(timer.each("input") + timer.each("model") + timer.each("compiled"))
            if budget.left < budget.spent:
                break
    timer.repeats = False
    of_input, of_model = rates.lower_quartile(taken.input), step_time or rates.lower_quartile(taken.model)
    if of_input is None or of_model is None:
        raise Refusal("too-short", "the script ended before enough of its steps could be timed")
    both = of_input + step_time if step_time else rates.lower_quartile(taken.both)
    found = profiling.with_verdict(Profile(examples, of_input, simulated=bool(step_time)), of_model, both)
    with profiling.refusals_as_notes(notes):
        others = python_lines.threads_in_users_code() - {threading.main_thread().ident}
        with python_lines.sampling(others, lambda: timer.side == "input") as counts:
            step(None, rates.windows()[-1], 1)
        found = replace(found, input_ops=tracing.costliest(profiling.line_costs(counts)))
        if trace is not None:
            tracing.record(lambda: step(None, 0, profiling.steps_to_trace(found), tracing.step_marker), trace)
            found = replace(found, trace=str(trace))
        if step_time is None:
            found = profiling.with_model_costs(found, lambda least: step(None, 0, least), None, budget)
    return replace(found, notes=tuple(notes))
