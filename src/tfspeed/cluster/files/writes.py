"""Keep a worker from repeating the chief's changes to files, and let it make all others.

Before a worker changes a file, it lets the chief get ahead. If the chief has then changed that very file,
the write goes to a scratch file. Any other is made: to a name with the rank in it, to another host's own
disk, or to a file that the chief has deleted again. So `model.save(path)` and then `load_model(path)` work on
every worker. Imports no TensorFlow.
"""

import collections
import contextlib
import fcntl
import glob
import hashlib
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from tfspeed.cluster.files import stalls
from tfspeed.cluster.files.file_hooks import FileHooks, Original
from tfspeed.cluster.files.folders import folder_at, spelled_out
from tfspeed.cluster.files.ledger import Entry, Ledger
from tfspeed.cluster.files.turns import Turns
from tfspeed.files.savers import Saver, stand_in, writes
from tfspeed.internals.patches import patch
from tfspeed.messages import say

# File systems read a coarser clock.
_CLOCK_SLACK_SECONDS = 0.02
# The events of calls that make a file and are not hooked, with the position of its path.
_CREATING = {"sqlite3.connect": 0, "os.link": 1, "os.symlink": 1}


class Writes(FileHooks):
    def __init__(self, ledger: Ledger, scratch: str, chiefs_kernel: str, turns: Turns | None) -> None:
        super().__init__()
        self.scratch, self._ledger, self._team, self._turns = scratch, ledger, ledger.team, turns
        self._chiefs_kernel = chiefs_kernel
        self._temporary.add(spelled_out(scratch))
        # What this worker has written, each with the number of the chief's changes to it at that time.
        self._own: dict[str, int] = {}
        self._discarded: collections.Counter[tuple[str, int]] = collections.Counter()  # by name and phase
        # Likewise, this worker's version of a file that the chief has since written again.
        self._overtaken: dict[tuple[str, int], str] = {}
        self._appended: dict[str, str] = {}
        self._thread = threading.local()

    def install(self) -> None:
        super().install()
        stalls.watch(self._ledger.count_own_stall)
        # A lock taken first would keep the chief from getting ahead.
        for name in ("flock", "lockf"):
            patch(fcntl, name, self._after_the_chief)

    def finish(self) -> None:
        """At the end, save what this worker has appended to the chief's files, if they lack it."""
        if self._turns is not None:
            self._turns.close()
        for name, appended in self._appended.items():
            with contextlib.suppress(OSError):
                chiefs, text = Path(name).read_bytes(), Path(appended).read_bytes()
                if text not in chiefs and not set(chiefs.splitlines()).issuperset(text.splitlines()):
                    descriptor, kept = tempfile.mkstemp(f"-{Path(name).name}", "tfspeed-")
                    with open(descriptor, "wb") as file:
                        file.write(text)
                    say(f"{name} has the chief's lines. This worker's differ, and are in {kept}")

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        super()._audit(event, arguments)
        if event in _CREATING or (event == "open" and arguments[1] is None and arguments[2] & os.O_CREAT):
            name = self._shared_name(arguments[_CREATING.get(event, 0)])
            if name is not None and not os.path.lexists(name):
                self._take(name)

    def _shared_name(self, path: Any) -> str | None:
        return None if getattr(self._thread, "is_cleared", False) else super()._shared_name(path)

    @contextlib.contextmanager
    def _cleared(self) -> Iterator[None]:
        """Let the calls that make up one change pass, such as the last `rmdir` of `rmtree`."""
        before, self._thread.is_cleared = getattr(self._thread, "is_cleared", False), True
        try:
            yield
        finally:
            self._thread.is_cleared = before

    def _chiefs_changes(self, name: str) -> int:
        return (self._ledger.entry_of(name) or Entry()).changes

    def _take(self, name: str) -> None:
        self._own[name] = self._chiefs_changes(name)

    def _owns(self, name: str) -> bool:
        return name in self._own and self._own[name] == self._chiefs_changes(name)

    def _in_turn(self, is_left_to_do: Callable[[bool], bool]) -> bool:
        """Decide in this worker's turn, knowing whether another on its host has been through this phase."""
        if self._turns is None or threading.current_thread() is not threading.main_thread():
            return is_left_to_do(False)
        with self._turns.looking():
            if answer := is_left_to_do(self._turns.follows_another(self._team.phase)):
                self._turns.claim(self._team.phase)
            return answer

    def _may_write(self, path: Any, is_prefix: bool = False) -> bool:
        if (name := self._shared_name(path)) is None:
            return True
        entry = self._ledger.repeated_by(name)

        def is_unwritten(follows_another: bool) -> bool:
            found = glob.glob(glob.escape(name) + "*.index") if is_prefix else []
            found += [name] * os.path.lexists(name)
            if _is_shared(name, entry):
                return not found
            return not (follows_another and any(_changed(each, self._team.met_at) for each in found))

        if entry is not None and not self._owns(name) and ("://" in name or not self._in_turn(is_unwritten)):
            return False
        self._take(name)
        return True

    def _may_remove(self, path: Any) -> bool:
        if (name := self._shared_name(path)) is None:
            return True
        entry = self._ledger.repeated_by(name)
        if self._owns(name):
            return True
        if entry is None:
            return not self._may_be_the_chiefs(name)
        if "://" in name or _is_shared(name, entry) or not os.path.lexists(name):
            return False
        return self._in_turn(lambda follows_another: not follows_another)

    def _may_be_the_chiefs(self, name: str) -> bool:
        """A worker that clears a folder after the chief finds there what the chief's native code has made."""
        folder = folder_at(os.path.dirname(name))
        if folder is None or folder.is_hidden_from(self._chiefs_kernel):
            return False
        files = [os.path.join(parent, file) for parent, _, files in os.walk(name) for file in files]
        found = files if os.path.isdir(name) and not os.path.islink(name) else [name]
        return any(_changed(each, self._team.phase_began_after) and not self._owns(each) for each in found)

    def _open(self, original: Original, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if writes(mode) and "opener" not in kwargs:
            file = file if self._may_write(file) else self._opened_in_place_of(spelled_out(file), mode)
        elif self._overtaken and (name := self._shared_name(file)):
            file = self._overtaken.get((name, self._team.phase), file)
        return original(file, mode, *args, **kwargs)

    def _opened_in_place_of(self, name: str, mode: str) -> str:
        key, chiefs = (name, self._team.phase), self._ledger.entry_of(name) or Entry()
        self._discarded[key] += 1
        self._overtaken.pop(key, None)
        kept = os.path.join(self.scratch, hashlib.sha256(os.fsencode(name)).hexdigest())
        if mode in ("a", "ab", "at"):
            return self._appended.setdefault(name, f"{kept}.appended")
        if "w" in mode and chiefs.phase == self._team.phase and chiefs.in_phase > self._discarded[key]:
            return self._overtaken.setdefault(key, kept)
        return stand_in(self.scratch, name, mode)

    def _diverted(self, is_prefix: bool, path: Any, mode: str) -> Any:
        return path if self._may_write(path, is_prefix) else stand_in(self.scratch, path, mode)

    def _save(self, saver: Saver, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        return saver.call(partial(self._diverted, saver.keyword == "file_prefix"), original, *args, **kwargs)

    def _save_checkpoint(self, original: Original, manager: Any, *args: Any, **kwargs: Any) -> Any:
        if self._may_write(manager.directory):
            with self._cleared():
                return original(manager, *args, **kwargs)
        return sys.modules["tensorflow"].train.latest_checkpoint(manager.directory)

    def _make_folder(self, proceed: Callable[[], None], path: Any) -> None:
        if self._shared_name(path) is None or (not os.path.isdir(path) and self._may_write(path)):
            try:
                proceed()
            except FileExistsError:
                if self._shared_name(path) is None or not os.path.isdir(path):
                    raise
                self._own.pop(spelled_out(path), None)  # Another worker has just made it.

    def _copy(self, proceed: Callable[[], None], source: Any, target: Any) -> None:
        if self._may_write(target):
            proceed()

    def _move(self, proceed: Callable[[], None], source: Any, target: Any) -> None:
        name = self._shared_name(source)
        if self._may_remove(source):
            if self._may_write(target):
                proceed()
            elif name is None or self._owns(name):
                self._delete(source)
        elif name and self._ledger.repeated_by(name) is None and self._may_write(target):
            # Native code has just made it, either this worker's or the chief's. A copy loses neither.
            with self._cleared():
                copy = partial(shutil.copytree, dirs_exist_ok=True) if os.path.isdir(name) else shutil.copy2
                copy(name, target)
        self._forget(source)

    def _remove(self, proceed: Callable[[], None], path: Any) -> None:
        if self._may_remove(path):
            with self._cleared():
                proceed()
        else:
            # The chief has cleared the folder before this worker wrote in it.
            inside = spelled_out(path) + os.sep
            for name in [name for name in list(self._own) if name.startswith(inside)]:
                if self._owns(name):
                    self._delete(name)
                self._forget(name)
        self._forget(path)

    def _delete(self, path: Any) -> None:
        with self._cleared(), contextlib.suppress(FileNotFoundError):
            (shutil.rmtree if os.path.isdir(path) and not os.path.islink(path) else os.remove)(path)

    def _forget(self, path: Any) -> None:
        """The next file of this name may be the chief's."""
        if isinstance(path, str | bytes | os.PathLike):
            self._own.pop(name := spelled_out(path), None)
            self._temporary.discard(name)

    def _after_the_chief(self, original: Original, *args: Any) -> Any:
        if self.on and threading.current_thread() is threading.main_thread() and os.getpid() == self._process:
            self._ledger.wait_for_chief()
        return original(*args)


def _is_shared(name: str, chiefs: Entry | None) -> bool:
    folder = folder_at(os.path.dirname(name))
    return bool(folder and chiefs and chiefs.folder and folder.is_same_as(chiefs.folder))


def _changed(name: str, since: float) -> bool:
    try:
        return os.lstat(name).st_ctime > since - _CLOCK_SLACK_SECONDS
    except OSError:
        return False
