"""Profile a loop that takes turns: it makes a batch, and then does something with it."""

import collections
import contextlib
import threading
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from tfspeed.diagnosis.profile import measure as profiling
from tfspeed.diagnosis.profile import model_costs, python_lines, rates, tracing
from tfspeed.diagnosis.profile.rates import StepTimer
from tfspeed.experiment.budget import Budget
from tfspeed.refusal import Refusal
from tfspeed.report.parts.profile import Profile

Side = Literal["input", "model", "compiled", "again"]
_NOTE = "The loop makes its own batches, so the input's time is all the time between its steps."


@dataclass
class ChessClock:
    """A chess clock."""

    seconds: dict[Side | None, float] = field(default_factory=lambda: collections.defaultdict(float))
    turns: int = 0
    side: Side | None = None
    # A step is slower after a pause, with its cores asleep and their caches cold. A compiled one can be taken
    # again at once, as it would be after an input that costs nothing.
    repeats: bool = False
    _since: float = 0.0

    def switch(self, side: Side | None) -> None:
        now = time.perf_counter()
        self.seconds[self.side] += now - self._since
        self.side, self._since = side, now

    def restart(self) -> None:
        self.seconds.clear()
        self.turns = 0

    def each(self, side: Side) -> float:
        return self.seconds[side] / max(self.turns, 1)


def measure(
    meter: ChessClock,
    step: StepTimer,
    examples: int,
    step_time: float | None,
    trace: Path | None,
    budget: Budget,
) -> Profile:
    """`step` lets the loop run, and the loop works `meter`."""
    taken, notes = rates.Rates(), [_NOTE]
    meter.repeats = True
    with contextlib.suppress(Refusal):
        for number, window in enumerate(rates.WINDOWS):
            meter.restart()
            step(None, window, 3 if number else 1)
            taken.input.append(meter.each("input"))
            taken.model.append(meter.each("model") + meter.each("again"))
            taken.both.append(meter.each("input") + meter.each("model") + meter.each("compiled"))
            if budget.left < budget.spent:
                break
    meter.repeats = False
    of_input, of_model = rates.typical(taken.input), step_time or rates.typical(taken.model)
    if of_input is None or of_model is None:
        raise Refusal("too-short", "the script ended before enough of its steps could be timed")
    both = of_input + step_time if step_time else rates.typical(taken.both)
    found = profiling.judged(Profile(examples, of_input, simulated=bool(step_time)), of_model, both)
    with profiling.noted(notes):
        others = python_lines.threads_in_users_code() - {threading.main_thread().ident}
        with python_lines.watching(others, lambda: meter.side == "input") as counts:
            step(None, rates.WINDOWS[-1], 1)
        found = replace(found, input_ops=model_costs.costliest(profiling.line_costs(counts)))
        if trace is not None:
            tracing.record(lambda: step(None, 0, profiling.steps_to_trace(found), tracing.step_marker), trace)
            found = replace(found, trace=str(trace))
        if step_time is None:
            found = profiling.with_model_costs(found, lambda least: step(None, 0, least), None, budget)
    return replace(found, notes=tuple(notes))
