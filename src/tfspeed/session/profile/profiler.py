"""Run a script up to its first training, measure that, and end the process there."""

import contextlib
import math
import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import psutil

from tfspeed.adapters.calls import ModelCall, Proceed, epochs_of
from tfspeed.experiment.budget import Budget
from tfspeed.machine.processes import descendants
from tfspeed.messages import say
from tfspeed.place import Place
from tfspeed.refusal import Refusal
from tfspeed.report.entries import Part
from tfspeed.report.outputs import EXIT_WITH_FINDINGS
from tfspeed.report.parts.profile import LEAST_GAIN, Profile, Unmeasured
from tfspeed.report.record import Report
from tfspeed.session import loops
from tfspeed.session.dispatch import as_ours
from tfspeed.session.observer import Observer
from tfspeed.session.sandbox.enter import Sandbox
from tfspeed.session.session import Session
from tfspeed.settings import DEFAULT_BUDGET, Settings

_LEAST_SECONDS_TO_SEARCH = 3


@dataclass(frozen=True)
class ProfileOptions:
    settings: Settings  # its budget is for the whole measurement
    step_time: float | None = None  # seconds
    trace: Path | None = None
    strict: bool = False


class Profiler(Observer):
    """Profiles the first `fit`. Its subclass `LoopProfiler` profiles hand-written loops too."""

    ACTIVITY = "looking for the script's training"
    CONSEQUENCE = "The script runs to its end, and is not measured."

    session: Session
    sandbox: Sandbox

    def __init__(self, options: ProfileOptions, quiet: bool) -> None:
        super().__init__(warns_at_once=False)
        self.options, self.quiet = options, quiet
        self._found = Report(parts=(Unmeasured("no-training", "the script ended without training"),))

    def around_model_call(self, call: ModelCall, proceed: Proceed) -> Any:
        if call.method != "fit":
            return super().around_model_call(call, proceed)
        epochs = epochs_of(call.arguments) * loops.repetitions(call.caller)

        def measure(budget: Budget) -> Report:
            self._examine(call)
            arguments = {**call.arguments, "epochs": epochs, "initial_epoch": 0}
            return self.profile_input(arguments, call.place, budget, model=call.model)

        self.measure_and_exit(measure)

    def profile_input(
        self,
        arguments: dict[str, Any],
        place: Place | None,
        budget: Budget,
        model: Any = None,
        step: Any = None,
    ) -> Report:
        from tfspeed.adapters import input_copies
        from tfspeed.diagnosis import rewrites
        from tfspeed.diagnosis.profile import measure
        from tfspeed.internals.data import datasets

        options, use = self.options, "loop" if model is None else "fit"
        copy = input_copies.copy_for_timing(arguments, Budget(math.inf), runs_python=True)
        job = measure.ProfiledJob(copy, step, options.step_time, options.trace, place)
        with measure.with_model(job, model) as job:
            found, shares = measure.measure(job, budget.left)
        if copy.root is None:
            return Report(parts=(found,))
        record = rewrites.record_as_written(copy.root, use, shares)
        seconds = min(budget.left, DEFAULT_BUDGET)
        if (found.gain_from_input or math.inf) >= LEAST_GAIN and seconds >= _LEAST_SECONDS_TO_SEARCH:
            settings = replace(options.settings, budget=seconds)
            dataset = datasets.undistributed(arguments["x"])
            record = rewrites.record_of_search(dataset, use, shares, settings, self.quiet)
        return Report((record,), parts=(found,))

    def measure_and_exit(self, measure: Callable[[Budget], Report]) -> NoReturn:
        """Measure, report and exit. The script must not go on with weights that were trained on."""
        code = 1
        self._found = Report(parts=(Unmeasured("stopped", "the script stopped while it was measured"),))
        try:
            if not self.quiet:
                say("measuring the first training; the script stops here")
            try:
                self._found = as_ours(measure, Budget(self.options.settings.budget))
            except Refusal as refusal:
                self._found = Report(parts=(Unmeasured(refusal.code, str(refusal)),))
            code = self._deliver()
        except KeyboardInterrupt:
            code = 130
        except Exception:  # noqa: BLE001  Mostly the script's own fault, which its training would have met.
            traceback.print_exc()
        finally:
            _exit(code)

    def script_ended(self) -> None:
        _exit(self._deliver())

    def _deliver(self) -> int:
        self.sandbox.keep()
        if not self.session.deliver() or not any(isinstance(part, Profile) for part in self._found.parts):
            return 1
        return EXIT_WITH_FINDINGS if self.options.strict and self.session.report.findings else 0

    def contribute(self, report: Report) -> Report:
        part: Part = self._found.parts[0]
        report = replace(
            report, pipelines=self._found.pipelines, bottleneck=getattr(part, "bottleneck", None)
        )
        return super().contribute(report.adding(part))


def _exit(code: int) -> NoReturn:
    """End the process at once: the script's `finally` blocks and exit handlers may take long, or upload."""
    for child in descendants(psutil.Process()):
        with contextlib.suppress(psutil.Error):
            child.terminate()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
    os._exit(code)
