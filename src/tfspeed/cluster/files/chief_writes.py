"""The chief's changes to files are made as written, and told to the other workers. Imports no TensorFlow."""

from collections.abc import Callable, Sequence
from typing import Any

from tfspeed.cluster.files import ledger, stalls
from tfspeed.cluster.files.file_hooks import FileHooks, Original
from tfspeed.cluster.transport.team import Team
from tfspeed.files.savers import Saver, writes


class ChiefWrites(FileHooks):
    def __init__(self, team: Team) -> None:
        super().__init__()
        self._team = team

    def install(self) -> None:
        super().install()
        stalls.watch(lambda: self._team.note(None))

    def _reported(self, proceed: Callable[[], Any], paths: Sequence[Any]) -> Any:
        """A change that fails is reported too, since a worker's would fail in the same way."""
        try:
            return proceed()
        finally:
            for name in filter(None, map(self._shared_name, paths)):
                ledger.report_change(self._team, name)

    def _open(self, original: Original, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if not writes(mode) or "opener" in kwargs:
            return original(file, mode, *args, **kwargs)
        return self._reported(lambda: original(file, mode, *args, **kwargs), [file])

    def _save(self, saver: Saver, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        paths: list[Any] = []

        def noted(path: Any, mode: str) -> Any:
            paths.append(path)
            return path

        return self._reported(lambda: saver.call(noted, original, *args, **kwargs), paths)

    def _save_checkpoint(self, original: Original, manager: Any, *args: Any, **kwargs: Any) -> Any:
        return self._reported(lambda: original(manager, *args, **kwargs), [manager.directory])

    def _make_folder(self, proceed: Callable[[], None], path: Any) -> None:
        self._reported(proceed, [path])

    def _copy(self, proceed: Callable[[], None], source: Any, target: Any) -> None:
        self._reported(proceed, [target])

    def _move(self, proceed: Callable[[], None], source: Any, target: Any) -> None:
        self._reported(proceed, [source, target])

    def _remove(self, proceed: Callable[[], None], path: Any) -> None:
        self._reported(proceed, [path])
