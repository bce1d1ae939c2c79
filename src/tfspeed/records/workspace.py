"""An unfinished pack: what is on disk so far, kept so that a kill at any moment loses a second or two.

Examples are appended to a spool, and dealt from there into shards. `progress.json` says how much of each file
counts. It is replaced only once that much is on disk, and a resumed run cuts off whatever came after.
"""

import contextlib
import json
import os
import re
import struct
import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import BinaryIO

from tfspeed.atomic import replacing
from tfspeed.records import tfds_files
from tfspeed.records.manifest import MANIFEST, WORKSPACE, Manifest, PackError, Shard, read_manifest
from tfspeed.report.parts.pack import NOTES_FILE, Note

_VERSION = 1
_FRAME = 16  # the bytes of length and checksums around each record
_PLACE = struct.Struct("<QQ")  # of an example in the spool: its offset and length
_OWNED = "owned.json"  # the pack's files that are ours to delete, while there is no manifest to say so
_WORK = re.compile(r"spool|places|notes|progress\.json|.+-\d+\.tfrecord|\.tfspeed-.*\.partial")


@dataclass
class Progress:
    recipe: str | None
    version: int = _VERSION
    read: dict[str, int] = field(default_factory=dict)  # rows of each split, with those left out
    shards: dict[str, list[Shard]] = field(default_factory=dict)
    finished: list[str] = field(default_factory=list)
    spooled: int = 0
    spooled_bytes: int = 0
    note_bytes: int = 0
    image_sizes: dict[str, list[int | None]] = field(default_factory=dict)  # None where they differ
    image_bytes_before: int = 0
    image_bytes_after: int = 0


@dataclass(frozen=True)
class Workspace:
    folder: Path
    progress: Progress
    spool: BinaryIO
    places: BinaryIO
    notes: BinaryIO

    @property
    def shard_bytes(self) -> int:
        """What the spool would take as TFRecords."""
        return self.progress.spooled_bytes + self.progress.spooled * _FRAME

    def add(self, record: bytes) -> None:
        self.places.write(_PLACE.pack(self.progress.spooled_bytes, len(record)))
        self.spool.write(record)
        self.progress.spooled += 1
        self.progress.spooled_bytes += len(record)

    def note(self, notes: Iterable[Note]) -> None:
        for note in notes:
            line = json.dumps(asdict(note), ensure_ascii=False).encode() + b"\n"
            self.progress.note_bytes += self.notes.write(line)

    def spooled(self, numbers: Iterable[int]) -> Iterator[bytes]:
        self.spool.flush()
        self.places.flush()
        # Unbuffered, since the next read is somewhere else.
        with open(self.spool.name, "rb", 0) as spool, open(self.places.name, "rb", 0) as places:
            for number in numbers:
                places.seek(int(number) * _PLACE.size)
                offset, length = _PLACE.unpack(places.read(_PLACE.size))
                spool.seek(offset)
                yield spool.read(length)

    def save(self) -> None:
        for file in (self.spool, self.places, self.notes):
            file.flush()
            os.fsync(file.fileno())
        with replacing(self.folder / "progress.json") as partial:
            partial.write_text(json.dumps(asdict(self.progress)), encoding="utf-8")

    def save_with_empty_spool(self) -> None:
        self.progress.spooled = self.progress.spooled_bytes = 0
        self.save()
        self.cut_back()

    def cut_back(self) -> None:
        for file, size in _sizes(self.progress).items():
            getattr(self, file).truncate(size)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Against a second run on the same folder. The system lets go when a process dies."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise PackError(f"Another tfspeed is packing into {folder}.") from None
        except OSError:
            pass  # some network file systems have no locks
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def opened(pack: Path, recipe: str | None) -> Iterator[Workspace]:
    """Carries on from an earlier run of the same recipe, and otherwise starts afresh."""
    folder = pack / WORKSPACE
    progress = _earlier_progress(folder, recipe)
    if progress is None:
        # The folder itself stays, since it is what marks the files around it as ours.
        folder.mkdir(exist_ok=True)
        _clear(folder)
        progress = Progress(recipe)
    with contextlib.ExitStack() as stack:
        spool, places, notes = (stack.enter_context((folder / name).open("ab")) for name in _sizes(progress))
        workspace = Workspace(folder, progress, spool, places, notes)
        workspace.cut_back()
        yield workspace


def discard(pack: Path) -> None:
    folder = pack / WORKSPACE
    with contextlib.suppress(OSError):
        _clear(folder)
        if (pack / MANIFEST).exists():
            (folder / _OWNED).unlink(missing_ok=True)
        folder.rmdir()


def owned_files(pack: Path) -> list[str]:
    """The files that an earlier run wrote in this folder, even if it was killed. The manifest is first."""
    if (pack / MANIFEST).exists():
        try:
            return _files_of(read_manifest(pack))
        except PackError as error:
            raise PackError(
                f"{error} Nothing else tells the pack's files from yours, so empty {pack} yourself or name "
                "a new folder."
            ) from None
    ledger = pack / WORKSPACE / _OWNED
    return json.loads(ledger.read_bytes()) if ledger.exists() else []


def make_room(pack: Path, manifest: Manifest) -> None:
    """Delete what an earlier pack wrote, and nothing else, so that this one's files can be written."""
    old, new = owned_files(pack), _files_of(manifest)
    for name in new:
        if name not in old and os.path.lexists(pack / name):
            raise PackError(
                f"{pack / name} is no part of the old pack, and the new one needs its name. Move it away "
                "and run the same command again."
            )
    with replacing(pack / WORKSPACE / _OWNED) as partial:
        partial.write_text(json.dumps(list(dict.fromkeys(old + new))), encoding="utf-8")
    for name in old:
        (pack / Path(name).name).unlink(missing_ok=True)


def _files_of(manifest: Manifest) -> list[str]:
    return [MANIFEST, *tfds_files.written_for(manifest), NOTES_FILE, *(each.file for each in manifest.shards)]


def _clear(folder: Path) -> None:
    for path in folder.iterdir():
        if _WORK.fullmatch(path.name):
            path.unlink()


def _sizes(progress: Progress) -> dict[str, int]:
    return {
        "spool": progress.spooled_bytes,
        "places": progress.spooled * _PLACE.size,
        "notes": progress.note_bytes,
    }


def _earlier_progress(folder: Path, recipe: str | None) -> Progress | None:
    """None unless all that it promises is there."""
    try:
        progress = Progress(**json.loads((folder / "progress.json").read_bytes()))
        if recipe is None or progress.recipe != recipe or progress.version != _VERSION:
            return None
        stored: dict[str, list] = progress.shards
        progress.shards = {split: [Shard(**shard) for shard in shards] for split, shards in stored.items()}
        sizes = _sizes(progress) | {s.file: s.bytes for shards in progress.shards.values() for s in shards}
        return (
            progress if all((folder / name).stat().st_size >= size for name, size in sizes.items()) else None
        )
    except (OSError, TypeError, ValueError):
        return None
