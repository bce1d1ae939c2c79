"""The chief's policy for files: make each change, and tell the other workers. Imports no TensorFlow."""

from collections.abc import Sequence
from typing import Any

from tfspeed.cluster.files import ledger, stalls
from tfspeed.cluster.files.policy import FilePolicy
from tfspeed.cluster.transport.team import Team
from tfspeed.files.intercept import FileCall


class ChiefFiles(FilePolicy):
    def __init__(self, team: Team) -> None:
        self._team = team
        super().__init__(
            {
                **dict.fromkeys(("open", "access", "mkdir", "copy", "remove", "remove-tree"), self._write),
                "move": lambda call: self._report(call, call.paths),
                "save-checkpoint": lambda call: self._report(call, [call.args[0].directory]),
            }
        )
        self._patches.callback(stalls.watch(lambda: team.note(None)))

    def _write(self, call: FileCall) -> Any:
        return self._report(call, call.paths[-1:] if call.writes and "opener" not in call.kwargs else [])

    def _report(self, call: FileCall, paths: Sequence[Any]) -> Any:
        try:
            return call.proceed()
        finally:  # A change that fails is reported too, since a worker's would fail in the same way.
            for name in filter(None, map(self._shared_name, paths)):
                ledger.report_change(self._team, name)
