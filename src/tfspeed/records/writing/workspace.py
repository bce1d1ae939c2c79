"""Keep an unfinished pack on disk, so that a kill at any moment loses only a second or two.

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

import msgspec

from tfspeed.atomic import replace_text
from tfspeed.records.format import tfds_files
from tfspeed.records.format.manifest import MANIFEST, WORKSPACE, Manifest, PackError, Shard, read_manifest
from tfspeed.report.parts.pack import NOTES_FILE, Note

_VERSION = 1
_FRAME_BYTES = 16  # the bytes of length and checksums around each record
_INDEX_ENTRY = struct.Struct("<QQ")  # an example's offset and length in the spool
_OWNED = "owned.json"  # the pack's files that are ours to delete, while there is no manifest to say so
_WORKING_FILES = re.compile(r"spool|places|notes|progress\.json|.+-\d+\.tfrecord|\.tfspeed-.*\.partial")


@dataclass
class Progress:
    """Says how far the packing has come. It is stored as `progress.json`."""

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
    """Holds the open files of an unfinished pack."""

    folder: Path
    progress: Progress
    spool: BinaryIO
    places: BinaryIO  # the spool's index
    notes: BinaryIO

    @property
    def shard_bytes(self) -> int:
        """Return the bytes that the spooled examples would take as TFRecords."""
        return self.progress.spooled_bytes + self.progress.spooled * _FRAME_BYTES

    def add(self, record: bytes) -> None:
        self.places.write(_INDEX_ENTRY.pack(self.progress.spooled_bytes, len(record)))
        self.spool.write(record)
        self.progress.spooled += 1
        self.progress.spooled_bytes += len(record)

    def add_notes(self, notes: Iterable[Note]) -> None:
        for note in notes:
            line = json.dumps(asdict(note), ensure_ascii=False).encode() + b"\n"
            self.progress.note_bytes += self.notes.write(line)

    def read_spooled(self, numbers: Iterable[int]) -> Iterator[bytes]:
        self.spool.flush()
        self.places.flush()
        # Unbuffered, since the next read is somewhere else.
        with open(self.spool.name, "rb", 0) as spool, open(self.places.name, "rb", 0) as places:
            for number in numbers:
                places.seek(int(number) * _INDEX_ENTRY.size)
                offset, length = _INDEX_ENTRY.unpack(places.read(_INDEX_ENTRY.size))
                spool.seek(offset)
                yield spool.read(length)

    def save(self) -> None:
        for file in (self.spool, self.places, self.notes):
            file.flush()
            os.fsync(file.fileno())
        replace_text(self.folder / "progress.json", json.dumps(asdict(self.progress)))

    def save_with_empty_spool(self) -> None:
        self.progress.spooled = self.progress.spooled_bytes = 0
        self.save()
        self.truncate_to_saved()

    def truncate_to_saved(self) -> None:
        for file, size in _saved_sizes(self.progress).items():
            getattr(self, file).truncate(size)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lock the folder against a second run. The system releases the lock when a process dies."""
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
def open_workspace(pack: Path, recipe: str | None) -> Iterator[Workspace]:
    """Open the workspace of an earlier run of the same recipe, or else an empty one."""
    folder = pack / WORKSPACE
    progress = _earlier_progress(folder, recipe)
    if progress is None:
        # The folder itself stays, since it is what marks the files around it as ours.
        folder.mkdir(exist_ok=True)
        _clear(folder)
        progress = Progress(recipe)
    with contextlib.ExitStack() as stack:
        files = (stack.enter_context((folder / name).open("ab")) for name in _saved_sizes(progress))
        workspace = Workspace(folder, progress, *files)
        workspace.truncate_to_saved()
        yield workspace


def discard(pack: Path) -> None:
    folder = pack / WORKSPACE
    with contextlib.suppress(OSError):
        _clear(folder)
        if (pack / MANIFEST).exists():
            (folder / _OWNED).unlink(missing_ok=True)
        folder.rmdir()


def owned_files(pack: Path) -> list[str]:
    """Return the files that an earlier run wrote in this folder, even if it was killed, manifest first."""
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
    replace_text(pack / WORKSPACE / _OWNED, json.dumps(list(dict.fromkeys(old + new))))
    for name in old:
        (pack / Path(name).name).unlink(missing_ok=True)


def _files_of(manifest: Manifest) -> list[str]:
    return [MANIFEST, *tfds_files.contents(manifest), NOTES_FILE, *(each.file for each in manifest.shards)]


def _clear(folder: Path) -> None:
    for path in folder.iterdir():
        if _WORKING_FILES.fullmatch(path.name):
            path.unlink()


def _saved_sizes(progress: Progress) -> dict[str, int]:
    places = progress.spooled * _INDEX_ENTRY.size
    return {"spool": progress.spooled_bytes, "places": places, "notes": progress.note_bytes}


def _earlier_progress(folder: Path, recipe: str | None) -> Progress | None:
    """Return the saved progress, or None unless it is of this recipe and all that it counts is on disk."""
    try:
        progress = msgspec.json.decode((folder / "progress.json").read_bytes(), type=Progress)
        if recipe is None or progress.recipe != recipe or progress.version != _VERSION:
            return None
        shards = {shard.file: shard.bytes for split in progress.shards.values() for shard in split}
        sizes = _saved_sizes(progress) | shards
        is_complete = all((folder / name).stat().st_size >= size for name, size in sizes.items())
        return progress if is_complete else None
    except (OSError, ValueError, msgspec.DecodeError):
        return None
