"""Guess where a script will write, and find what an overlay without privileges cannot copy there.

A user namespace knows one user and one group. Overlayfs refuses to copy a file or a folder of any other.
"""

import collections
import contextlib
import os
import re
import stat
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

_MOST_ENTRIES, _MOST_BYTES = 2000, 1 << 18
_PATH_IN_TEXT = re.compile(r"""(?<![\w./}])(?:~|\.\.)?/[^\s"'{},:;()\0]+""")


@dataclass(frozen=True)
class WriteTargets:
    named: frozenset[str]  # by the command, or in the files that it names
    folders: frozenset[str]  # that an overlay must have from its start, in order to write in them
    has_foreign_files: bool  # that the script may well write to


def guess(words: Sequence[str]) -> WriteTargets:
    """Guess the targets from `words`, which are the script and its arguments."""
    here = os.getcwd()
    given = [part for word in words for part in (word, *re.split("[=,@]", word)) if part]
    texts = (path for word in given for path in _paths_in(word))
    named = set(map(_nearest, (here, os.path.dirname(os.path.realpath(words[0])), *given, *texts)))
    usual = ("~", tempfile.gettempdir(), *(value for value in os.environ.values() if value.startswith("/")))
    folders, has_foreign_files = named | set(map(_nearest, usual)), False
    for top in named - {"/"}:
        for path, found in _some_within(top):
            if (found.st_uid, found.st_gid) == (os.geteuid(), os.getegid()):
                continue
            if stat.S_ISDIR(found.st_mode):
                folders.add(path)
            elif stat.S_ISREG(found.st_mode) and os.access(path, os.W_OK):
                has_foreign_files |= found.st_uid == os.geteuid() or top == here
    return WriteTargets(frozenset(named), frozenset(filter(os.path.isdir, folders)), has_foreign_files)


def _paths_in(file: str) -> list[str]:
    with contextlib.suppress(OSError, UnicodeError):
        if os.path.isfile(file) and os.path.getsize(file) < _MOST_BYTES:
            with open(file, encoding="utf-8") as text:
                return _PATH_IN_TEXT.findall(text.read())[:100]
    return []


def _nearest(path: str) -> str:
    """Return the path, or its nearest ancestor that exists. A file stands for its folder."""
    path = os.path.realpath(os.path.expanduser(path))
    while os.path.isfile(path) or not os.path.exists(path):
        path = os.path.dirname(path)
    return path


def _some_within(top: str) -> Iterator[tuple[str, os.stat_result]]:
    """Yield the shallowest entries of a tree, and of a large folder only the first ones."""
    waiting, left = collections.deque([top]), _MOST_ENTRIES
    while waiting and left > 0:
        with contextlib.suppress(OSError), os.scandir(waiting.popleft()) as entries:
            for _, entry in zip(range(_MOST_ENTRIES // 10), entries, strict=False):
                left -= 1
                yield entry.path, entry.stat(follow_symlinks=False)
                if entry.is_dir(follow_symlinks=False) and not entry.name.startswith("."):
                    waiting.append(entry.path)
