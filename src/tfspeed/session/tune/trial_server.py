"""Serve trials: run the script up to its first `fit`, and then answer requests.

Requests and answers are pickles on its standard input and output, which the script does not get.
"""

import contextlib
import os
import pickle
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

from tfspeed.adapters import frameworks
from tfspeed.adapters.calls import ModelCall, Proceed
from tfspeed.experiment.budget import OutOfTime
from tfspeed.failures import described
from tfspeed.machine.processes import die_with_parent
from tfspeed.refusal import Refusal
from tfspeed.report.outputs import Outputs
from tfspeed.session.compilation_cache import CompilationCache
from tfspeed.session.execute import execute
from tfspeed.session.input_optimizer import InputOptimizer
from tfspeed.session.participant import Library, Participant, Patch
from tfspeed.session.sandbox.enter import Sandbox, enter
from tfspeed.session.sandbox.kept_files import KeptFolder
from tfspeed.session.session import Session
from tfspeed.session.tune import unserved

_HEARTBEAT_SECONDS = 1.0


@dataclass(eq=False)
class _TrialServer(Participant):
    ACTIVITY = "preparing trials"
    CONSEQUENCE = "The script is not tuned."

    optimizer: InputOptimizer
    requests: "queue.Queue[Any]"
    answers: BinaryIO
    sandbox: Sandbox
    source: unserved.ScriptSource
    cache: CompilationCache
    _programs_kept: int = 0
    _last_answer: float = 0.0

    def around_model_call(self, call: ModelCall, proceed: Proceed) -> Any:
        if call.method != "fit":
            return proceed(call)
        if reason := unserved.why_not(frameworks.name_of(call.model)):
            self.refuse(reason)
        try:
            with self._answering_errors():
                self._serve(call)
        finally:
            _end()  # The script must not go on, and train.

    @contextlib.contextmanager
    def _answering_errors(self) -> Iterator[None]:
        try:
            yield
        except (Refusal, OutOfTime) as error:
            self.answer(("error", error))
        except Exception as error:  # noqa: BLE001  A candidate's failure is a result.
            traceback.print_exc()
            self.answer(("error", Refusal("failed", described(error))))

    def _serve(self, call: ModelCall) -> NoReturn:
        from tfspeed.training.search.trial_runner import trial_runner_for

        self.sandbox.keep()
        with trial_runner_for(call, borrows=False, clock=self._clock) as trials:
            self.answer(("result", tuple(self.optimizer.records)))
            while True:
                request = self.requests.get()
                with self._answering_errors():
                    result = trials.answer(*request)
                    self._keep_programs()
                    self.answer(("result", result))

    def _keep_programs(self) -> None:
        """Bring what XLA has compiled to the real disk, for other trials and for `run`."""
        if self._programs_kept < self.cache.added:
            self._programs_kept = self.cache.added
            self.sandbox.keep()

    def _clock(self) -> float:
        """Return the time, and send a heartbeat. A long trial reads this clock between its steps."""
        if time.perf_counter() - self._last_answer > _HEARTBEAT_SECONDS:
            self.answer(("working", None))
        return time.perf_counter()

    def refuse(self, reason: str) -> NoReturn:
        self.sandbox.keep()
        self.answer(("error", Refusal("no-training", reason)))
        _end()

    def answer(self, answer: tuple[str, Any]) -> None:
        self._last_answer = time.perf_counter()
        pickle.dump(answer, self.answers)
        self.answers.flush()

    def around_update(self, optimizer: Any, proceed: Callable[[Any], Any]) -> NoReturn:
        # A loop of the script's own would train to its end, and never come to a trial.
        self.refuse("the script trains in a loop of its own, not by `fit`")

    def on_other_step(self, iterator: Any) -> NoReturn:
        self.refuse("the script trains in a loop of its own, not by `fit`")

    def on_import(self, library: Library) -> None:
        if library in ("keras", "tf_keras") and (reason := self.source.why_not_once_imported(library)):
            self.refuse(reason)

    def patches(self, library: Library) -> Iterator[Patch]:
        if library == "tf_keras":
            optimizers = sys.modules[library].optimizers
            for optimizer in (optimizers.Optimizer, optimizers.legacy.Optimizer):
                yield (
                    optimizer,
                    "apply_gradients",
                    lambda *_, **__: self.refuse(str(unserved.why_not("keras-2"))),
                )


def _end() -> NoReturn:
    """Exit without the script's `finally` blocks and exit handlers, which might upload an untrained model."""
    os._exit(0)


def _listen(stream: BinaryIO, requests: "queue.Queue[Any]") -> None:
    try:
        while True:
            requests.put(pickle.load(stream))
    finally:
        _end()  # the search has gone


def main() -> None:
    die_with_parent()
    stream = os.fdopen(os.dup(0), "rb")
    program, settings = pickle.load(stream)
    cache, source = CompilationCache(settings), unserved.ScriptSource.of(program)
    sandbox = enter(program, [KeptFolder.of(cache.programs.folder, replaces=True)])
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    if sys.platform == "linux":
        # If memory runs out, the kernel is to end this process and no other.
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
    requests: queue.Queue[Any] = queue.Queue()
    threading.Thread(target=_listen, args=(stream, requests), daemon=True).start()
    optimizer = InputOptimizer(settings, quiet=True, up_front=True)
    server = _TrialServer(optimizer, requests, answers, sandbox, source, cache)
    execute(program, Session([optimizer, cache, server], Outputs(quiet=True)).start)
