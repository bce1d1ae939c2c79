"""Copy out of the sandbox the files that outlive it: new downloads, and tfspeed's own outputs."""

import contextlib
import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

# The variable that moves a library's folder, its default, and what in it is downloaded or compiled.
_DOWNLOADS = (
    ("KERAS_HOME", "~/.keras", "datasets"),
    ("KERAS_HOME", "~/.keras", "models"),
    ("TFDS_DATA_DIR", "~/tensorflow_datasets", ""),
    ("TFHUB_CACHE_DIR", "{temporary}/tfhub_modules", ""),
    ("HF_HOME", "{cache}/huggingface", ""),
    ("HF_HUB_CACHE", "{cache}/huggingface/hub", ""),
    ("KAGGLEHUB_CACHE", "~/.cache/kagglehub", ""),
    ("SCIKIT_LEARN_DATA", "~/scikit_learn_data", ""),
    ("NLTK_DATA", "~/nltk_data", ""),
    ("MPLCONFIGDIR", "{cache}/matplotlib", ""),
    ("CUDA_CACHE_PATH", "~/.nv/ComputeCache", ""),
)
_RENAMED = "trusted.overlay.redirect"


@dataclass(frozen=True)
class KeptFolder:
    """A folder whose new files are brought to the real disk."""

    folder: Path
    pattern: str = ""  # within the folder; without one, all of it
    replaces: bool = False  # files that exist

    @classmethod
    def of(cls, folder: str | Path, pattern: str = "", replaces: bool = False) -> "KeptFolder":
        return cls(Path(os.path.realpath(folder)), pattern, replaces)


def downloads() -> Iterator[KeptFolder]:
    places = {"temporary": tempfile.gettempdir(), "cache": os.environ.get("XDG_CACHE_HOME") or "~/.cache"}
    for variable, default, within in _DOWNLOADS:
        folder = Path(os.environ.get(variable) or default.format(**places), within)
        kept = KeptFolder.of(os.path.expanduser(folder))
        # In one of these, the script's results would count as downloads.
        general = (os.getcwd(), os.path.realpath(places["temporary"]), os.path.expanduser("~"))
        if not any(Path(each).is_relative_to(kept.folder) for each in general):
            yield kept


def bring_out(all_kept: Iterable[KeptFolder], changes: Mapping[str, str]) -> None:
    """Copy the kept files out, from outside. `changes` maps each folder to that of its changed files."""
    for kept in all_kept:
        above = max(filter(kept.folder.is_relative_to, changes), key=len, default=None)
        below = {Path(top): Path(upper) for top, upper in changes.items() if kept.folder in Path(top).parents}
        own = {} if above is None else {kept.folder: changes[above] / kept.folder.relative_to(above)}
        for real, changed in {**own, **({} if kept.pattern else below)}.items():
            if _is_linked(changed):  # The pattern would be sought in all of the real folder.
                continue
            for path in changed.glob(kept.pattern) if kept.pattern else [changed]:
                if not _is_linked(path):
                    _add(path, real / path.relative_to(changed), kept.replaces)


def _is_linked(path: Path) -> bool:
    """Return whether the path goes through a link. A mirror's links lead to what has not changed."""
    return os.path.realpath(path) != str(path)


def _add(changed: Path, real: Path, replaces: bool) -> None:
    # Each new folder appears whole or not at all, since libraries take its presence for a full download.
    with contextlib.suppress(OSError):
        mode = changed.lstat().st_mode
        if stat.S_ISDIR(mode) and real.is_dir():
            for name in os.listdir(changed):
                _add(changed / name, real / name, replaces)
        elif not os.path.lexists(real) or (replaces and stat.S_ISREG(mode)):
            real.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".tfspeed-", dir=real.parent) as folder:
                _copy(changed, partial := Path(folder, "partial"))
                partial.rename(real)


def _copy(changed: Path, copy: Path) -> None:
    mode = changed.lstat().st_mode
    if stat.S_ISDIR(mode) and not (hasattr(os, "listxattr") and _RENAMED in os.listxattr(changed)):
        copy.mkdir(stat.S_IMODE(mode) | stat.S_IRWXU)
        for name in os.listdir(changed):
            _copy(changed / name, copy / name)
    elif stat.S_ISLNK(mode) and not changed.readlink().is_absolute():
        copy.symlink_to(changed.readlink())
    elif stat.S_ISREG(mode):
        try:
            os.link(changed, copy)
        except OSError:
            shutil.copy2(changed, copy)
    else:
        raise OSError(errno.EINVAL, "it stands for files that lie elsewhere", str(changed))
