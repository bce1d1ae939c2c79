"""Run trials in fresh processes. One that crashes, hangs or runs out of memory is a result."""

import collections
import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from typing import Any, BinaryIO

import psutil

from tfspeed.experiment.budget import Budget, OutOfTime
from tfspeed.machine.processes import ProcessGroup, descendants
from tfspeed.plan.settings import Process
from tfspeed.refusal import Refusal
from tfspeed.report.entries import PipelineRecord
from tfspeed.session.execute import Program
from tfspeed.settings import Settings

# The best so far and its challenger.
_MOST_ALIVE = 2
# A trial has hung after this long, or after so many times the script's own start if that is longer.
_LEAST_TIMEOUT, _TIMEOUT_IN_STARTS = 60.0, 8
_SECONDS_PAST_THE_BUDGET = 2.0
_LINES_SHOWN = 20
# Not by -m, with which a module in the script's folder could take the place of one of ours.
_ENTRY = "import sys; sys.path[0] = {!r}; from tfspeed.session.tune.trial_server import main; main()"


class _TrialProcess:
    def __init__(self, program: Program, settings: Settings, process: Process, log: BinaryIO) -> None:
        environment = {
            # Two trials share the accelerator.
            "TF_FORCE_GPU_ALLOW_GROWTH": "true",
            # A script's window must not wait to be closed.
            "MPLBACKEND": "agg",
            **os.environ,
            **process.environment(),
        }
        command = [sys.executable, "-c", _ENTRY.format(sys.path[0])]
        self._group = ProcessGroup(
            command, environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log
        )
        self._child = self._group.leader
        self._answers: queue.Queue[Any] = queue.Queue()
        threading.Thread(target=self._listen, daemon=True).start()
        self.send((program, settings))

    def _listen(self) -> None:
        assert self._child.stdout is not None
        with contextlib.suppress(EOFError, pickle.UnpicklingError), self._child.stdout as stream:
            while True:
                self._answers.put(pickle.load(stream))

    def send(self, request: object) -> None:
        assert self._child.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # `receive` tells why
            pickle.dump(request, self._child.stdin)
            self._child.stdin.flush()

    def receive(self, seconds: float) -> tuple[str, Any]:
        """Return the next answer. Raise TimeoutError, or Refusal if the process has ended."""
        budget = Budget(seconds)
        while budget.left > 0:
            # Its own children may keep the pipe open, so the pipe's end does not tell.
            code = self._child.poll()
            with contextlib.suppress(queue.Empty):
                return self._answers.get(timeout=0.2)
            if code is not None and code == -getattr(signal, "SIGKILL", 0) != 0:
                raise Refusal("out-of-memory", "its process was killed, as happens when memory runs out")
            if code == 0:
                raise Refusal("no-training", "the script ended without calling a Keras model's `fit`")
            if code is not None:
                raise Refusal("crashed", f"its process ended with exit code {code}")
        raise TimeoutError

    def end(self) -> None:
        # A descendant may have left the group.
        with contextlib.suppress(psutil.Error):
            for child in descendants(psutil.Process(self._child.pid)) if self._child.poll() is None else ():
                with contextlib.suppress(psutil.Error):
                    child.kill()
        self._group.kill()
        assert self._child.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._child.stdin.close()


class TrialClient:
    """Sends each trial to a process with the settings that it needs, and starts or ends those processes."""

    def __init__(self, program: Program, settings: Settings, budget: Budget) -> None:
        self.pipelines: tuple[PipelineRecord, ...] = ()
        self._program, self._settings, self._budget = program, settings, budget
        self._processes: collections.OrderedDict[Process, _TrialProcess] = collections.OrderedDict()
        self.timeout: float | None = None  # for an answer; it is set once the script has started
        self._log: BinaryIO | None = None  # of the latest process

    def run_trial(self, process: Process, method: str, *arguments: Any) -> Any:
        """Call a method of the `TrialRunner` in such a process. It may raise Refusal or OutOfTime."""
        if process not in self._processes:
            self._start(process)
        self._processes.move_to_end(process)
        self._processes[process].send((method, *arguments))
        return self._result(process)

    def _start(self, process: Process) -> None:
        while len(self._processes) >= _MOST_ALIVE:
            self._processes.popitem(last=False)[1].end()
        self._close_log()
        # It has no name, so not even a kill leaves it behind.
        start, self._log = time.perf_counter(), tempfile.TemporaryFile()  # noqa: SIM115
        self._processes[process] = _TrialProcess(self._program, self._settings, process, self._log)
        records = self._result(process, starting=True)
        if self.timeout is None:
            self.pipelines = records
            self.timeout = max(_LEAST_TIMEOUT, _TIMEOUT_IN_STARTS * (time.perf_counter() - start))

    def _result(self, process: Process, starting: bool = False) -> Any:
        value: Any
        kind, value, in_order = "working", None, False
        try:
            while kind == "working":
                left = self._budget.left + _SECONDS_PAST_THE_BUDGET
                kind, value = self._processes[process].receive(min(left, self.timeout or left))
            in_order = kind == "result" or not starting
        except TimeoutError:
            if self._budget.left <= 0:
                raise OutOfTime from None
            raise Refusal("hung", f"its process gave no answer for {self.timeout:.0f} s") from None
        finally:
            if not in_order:
                self._processes.pop(process).end()
        if kind == "error":
            raise value
        return value

    def last_output(self) -> str:
        """Return the end of what the script last printed."""
        if self._log is None:
            return ""
        self._log.seek(0)
        return "\n".join(self._log.read().decode(errors="replace").splitlines()[-_LINES_SHOWN:])

    def _close_log(self) -> None:
        if self._log is not None:
            self._log.close()

    def close(self) -> None:
        while self._processes:
            self._processes.popitem()[1].end()
        self._close_log()
