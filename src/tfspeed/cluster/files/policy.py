"""The chief's policy for files, and what it shares with the other workers'. Imports no TensorFlow."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tfspeed.cluster.files.folders import full_name
from tfspeed.cluster.files.ledger import report_change, watch_stalls
from tfspeed.cluster.transport.team import Team
from tfspeed.files import table
from tfspeed.files.intercept import Bypass, FileCall, Handlers, audit, intercept, is_path


class FilePolicy:
    """Intercepts the same functions on every worker, so that all of them see the same changes."""

    def __init__(self, handlers: Handlers) -> None:
        self._temporary: set[str] = set()
        self._process, self._bypass, self._patches = os.getpid(), Bypass(), contextlib.ExitStack()
        functions = table.PYTHON + table.LIBRARIES + table.WHOLE_CHANGES
        by_name = {action: functools.partial(_if_by_name, handler) for action, handler in handlers.items()}
        # Not everywhere: an import that saves its bytecode in mid-step must not wait for the chief.
        self._patches.callback(intercept(functions, by_name, everywhere=False, bypass=self._bypass))
        self._patches.callback(audit(("tempfile.mkstemp", "tempfile.mkdtemp"), self._note_temporary))

    def uninstall(self) -> None:
        self._patches.close()

    def _note_temporary(self, _: str, arguments: tuple[Any, ...]) -> None:
        self._temporary.add(full_name(arguments[0]))

    def _shared_name(self, path: Any) -> str | None:
        """Return the path in full, or None if no other worker can mean the same file by it."""
        if not is_path(path) or self._bypass.depth or os.getpid() != self._process:
            return None
        place = Path(name := full_name(path))
        is_device = place.parts[1:2] in (("dev",), ("proc",)) and place.parts[2:3] != ("shm",)
        if is_device or any(str(folder) in self._temporary for folder in (place, *place.parents)):
            return None
        return name


class ChiefFiles(FilePolicy):
    """Makes each change, and tells the other workers of it."""

    def __init__(self, team: Team) -> None:
        self._team = team
        super().__init__(
            {
                **dict.fromkeys(("open", "access", "mkdir", "copy", "remove", "remove-tree"), self._write),
                "move": lambda call: self._report(call, call.paths),
                "save-checkpoint": lambda call: self._report(call, [call.args[0].directory]),
            }
        )
        self._patches.callback(watch_stalls(lambda: team.note(None)))

    def _write(self, call: FileCall) -> Any:
        return self._report(call, call.paths[-1:] if call.writes and "opener" not in call.kwargs else [])

    def _report(self, call: FileCall, paths: Sequence[Any]) -> Any:
        try:
            return call.proceed()
        finally:  # A change that fails is reported too, since a worker's would fail in the same way.
            for name in filter(None, map(self._shared_name, paths)):
                report_change(self._team, name)


def _if_by_name(handler: Callable[[FileCall], Any], call: FileCall) -> Any:
    # rmtree names a folder's contents by its descriptor.
    return handler(call) if set(call.dir_fds) <= {None} else call.proceed()
