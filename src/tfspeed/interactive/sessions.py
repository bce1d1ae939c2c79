"""The sessions that `enable` starts: one for a program, and one for a notebook."""

import atexit
import ctypes
import os
import sys
import threading
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from tfspeed.failures import Guard
from tfspeed.interactive.activity import Activity
from tfspeed.ipython import is_kernel
from tfspeed.report import cell_status, terminal
from tfspeed.report.outputs import EXIT_WITH_FINDINGS
from tfspeed.report.parts.timeline import Timeline
from tfspeed.report.record import Report
from tfspeed.session.dispatch import as_ours
from tfspeed.session.ipynb.timed_cells import name_timed_code
from tfspeed.session.machine_watcher import MachineWatcher
from tfspeed.session.participant import Participant
from tfspeed.session.run import RunOptions, RunSession, joined
from tfspeed.session.session import Session


class ProgramSession(RunSession):
    """Reports when it is disabled or the program ends, unless nothing has been read or trained."""

    def _watchers(self) -> list[Participant]:
        self._activity = Activity()
        return [self._activity, *super()._watchers()]

    def _conclude(self) -> None:
        self._end_stretch()
        report, outputs = self.report(), self.options.outputs
        as_ours(replace(outputs, quiet=outputs.quiet or not self._activity.used).deliver, report)
        if self.options.strict and report.findings and not hasattr(sys, "last_value"):
            _exit_in_the_end(EXIT_WITH_FINDINGS)


class NotebookSession(RunSession):
    """Reports under each cell that trains. The time between cells is in no report."""

    def __init__(self, options: RunOptions, shell: Any) -> None:
        super().__init__(options)
        self._shell = shell
        self._key: Hashable = object()  # which stays the same when a cell is run again
        self._is_open = True
        self._guard = Guard("following the notebook's cells", "A cell may run as written, or have no report.")

    def report(self) -> Report:
        """Return the report of all cells so far. Of a cell that was run again, the last run counts."""
        running = self._session if self._is_open and self._activity.used else None
        return joined([*self._reports.values(), *([running.report_so_far()] if running else [])])

    def start(self) -> None:
        super().start()
        self._undo.callback(name_timed_code(self._shell))
        for event, listener in (("pre_run_cell", self._before_cell), ("post_run_cell", self._after_cell)):
            self._shell.events.register(event, listener)
            self._undo.callback(self._shell.events.unregister, event, listener)

    def _watchers(self) -> list[Participant]:
        self._machine = _CellWatcher(self._log)
        self._activity = Activity(self._machine.begin, self._announce)
        return [self._activity, self._machine]

    def _announce(self) -> None:
        if self._is_open and is_kernel() and not self.options.outputs.quiet:
            cell_status.stand("timing this training")

    def _before_cell(self, cell: Any) -> None:
        with self._guard:
            self._end_stretch()  # of the cell that runs this one, as `%%capture` does
            self._key = _key_of(cell)
            self._reports.pop(self._key, None)
            self._start_stretch(self._assemble())

    def _after_cell(self, result: Any) -> None:
        with self._guard:
            if result is not None:  # The cell that has called `enable` was not seen to begin.
                self._key = _key_of(result.info)
            self._end_stretch()

    def _start_stretch(self, session: Session) -> None:
        super()._start_stretch(session)
        self._is_open = True

    def _end_stretch(self) -> None:
        """Report on the cell. Its session stays on, for a thread or a widget that trains between cells."""
        was_open, self._is_open = self._is_open, False
        self._machine.end()
        cell_status.clear()
        if not (was_open and self._activity.used and self._session is not None):
            return
        report = self._reports[self._key] = self._session.report
        outputs = self.options.outputs
        # A loop that trains on JAX or PyTorch shows no gradient, and is known only by what it reads.
        sped_up = any(p.use == "loop" and p.after != p.before for p in report.pipelines)
        if self._activity.trained or sped_up:
            if not outputs.quiet:
                show(report, outputs.verbose)
            as_ours(replace(outputs, quiet=True).deliver, self.report())

    def _conclude(self) -> None:
        self._end_stretch()
        self._stop_stretch()


class _CellWatcher(MachineWatcher):
    """Samples from a cell's first use of TensorFlow to its end, so that other cells cost nothing."""

    _has_ended = False

    def on_start(self) -> None:
        pass

    def begin(self) -> None:
        if not self._has_ended:
            super().begin()

    def end(self) -> None:
        self._has_ended = True
        self.on_stop()


def show(report: Report, verbose: bool = True) -> None:
    """Show a report under the running cell, without the machine's plots, which take a second to draw."""
    if not is_kernel():
        terminal.show(report, verbose)
        return
    parts = tuple(part for part in report.parts if not isinstance(part, Timeline))
    sys.modules["IPython.display"].display(replace(report, parts=parts))


def _key_of(cell: Any) -> Hashable:
    return getattr(cell, "cell_id", None) or cell.raw_cell


def _exit_in_the_end(code: int) -> None:
    """Have the process end with this code. An exit handler cannot change it by raising SystemExit."""
    if os.name != "posix":
        if not threading.main_thread().is_alive():  # Python is exiting.
            os._exit(code)
        atexit.register(os._exit, code)
        return
    # The C library calls this once Python has run all its handlers and closed its files.
    library = ctypes.CDLL(None)
    library["__cxa_atexit"](library["_exit"], ctypes.c_void_p(code), None)
