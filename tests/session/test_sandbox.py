"""In a sandbox a script sees what it would see under `python`, and the real files stay as they were."""

import contextlib
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support import forking
from support.sandboxes import KINDS, command_for, printed, python_for, state_of

from tfspeed.experiment import remembered
from tfspeed.session.sandbox import kept_files, overlay

WRITERS = Path(__file__).with_name("writers")
each_kind = pytest.mark.parametrize("kind", KINDS)


def fill(folder):
    for name in ("log", "old/log", "out/log", "out/old/log", "out/out/log"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"last run's {name}")
    (folder / "near").symlink_to("out/old")
    (folder / "out/far").symlink_to(folder / "log")
    (folder / "far").symlink_to(folder / "out")
    return folder


@pytest.fixture
def work(monkeypatch):
    """Its path is short enough for sockets."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        (folder := Path(name).resolve()).joinpath("tmp").mkdir()
        monkeypatch.setenv("TMPDIR", str(folder / "tmp"))
        (folder / "work").mkdir()
        yield folder / "work"


def script(folder, source):
    (path := folder.parent / "script.py").write_text(source)
    return path


def assert_as_under_python(kind, folder, *program):
    before = state_of(folder)
    seen = printed(command_for(kind, *program), folder)
    assert state_of(folder) == before
    assert list((folder.parent / "tmp").iterdir()) == []
    assert seen.splitlines() == printed([sys.executable, *program], folder).splitlines()
    assert state_of(folder) != before


@each_kind
def test_random_changes(work, kind):
    # The last takes a moved file for a folder, while a folder has the file's old name.
    for case in {*range(int(os.environ.get("TFSPEED_FILE_CASES", 20))), 218}:
        fill(work / str(case))
    assert_as_under_python(kind, work, WRITERS / "random_changes.py", "30")


@each_kind
def test_threads_children_and_the_standard_library(work, kind):
    fill(work).joinpath("out/far").unlink()
    with contextlib.closing(sqlite3.connect(work / "runs.db")) as runs:
        runs.executescript("pragma journal_mode=wal; create table runs (loss)")
    assert_as_under_python(kind, work, WRITERS / "python_writers.py")


def test_the_mirror_covers_libraries_that_write_in_native_code(work):
    """`ram://` stands for a remote file system."""
    first = forking.run([sys.executable, WRITERS / "library_writers.py", "1", work], work)
    assert first.returncode == 0, first.stderr
    before = state_of(work)
    source = f"""
import sys
sys.path.insert(0, {str(WRITERS)!r})
from library_writers import main, tf
from tensorflow.python.lib.io import _pywrap_file_io as backend

for name in ("moved", "op", "cleared/inner/1"):
    file = backend.WritableFile.__wrapped__(f"ram://out/{{name}}", "w")
    file.append("1"), file.close()
main(2, {str(work)!r}, "ram://out")
print(*(backend.ReadFileToString(f"ram://out/{{name}}") for name in ("moved", "op", "cleared/inner/1")))
"""
    local, remote, untouched = printed(command_for("mirror", script(work, source)), work).splitlines()
    assert (local.split(), remote.split(), untouched) == (["2"] * 19, ["2"] * 7, "b'1' b'1' b'1'")
    assert state_of(work) == before


@each_kind
def test_a_kill_leaves_the_files_and_no_copies(work, kind):
    before = state_of(fill(work))
    source = "import os, shutil\nshutil.rmtree('out')\nlog = open('log', 'w')\nos.killpg(0, 9)"
    command = command_for(kind, script(work, source))
    done = subprocess.run(command, cwd=work, capture_output=True, start_new_session=True, timeout=600)
    assert done.returncode == -signal.SIGKILL
    assert (state_of(work), list((work.parent / "tmp").iterdir())) == (before, [])


@each_kind
def test_a_script_that_becomes_another_program_stays_inside(work, kind):
    before = state_of(fill(work))
    again = f"print(open({str(work / 'log')!r}, 'w').write('new'))"
    source = f"import os, sys\nos.execv(sys.executable, [sys.executable, '-c', {again!r}])"
    assert printed(command_for(kind, script(work, source)), work) == "3\n"
    assert state_of(work) == before


@each_kind
def test_no_other_program_changes_a_file(work, kind):
    lsm = [sys.executable, "-c", "from tfspeed.session.sandbox import linux; linux.write_only_within([])"]
    if kind == "mirror" and subprocess.run(lsm, capture_output=True).returncode:
        pytest.skip("no Landlock here")
    before = state_of(fill(work))
    source = "import os\nos.system(f'rm -r out/* {os.getcwd()}/old; echo > log; echo >> near/log')"
    printed(command_for(kind, script(work, source)), work)
    assert state_of(work) == before


@each_kind
def test_decisions_and_new_downloads_are_kept_and_old_ones_stay(work, kind, monkeypatch):
    monkeypatch.setenv("KERAS_HOME", str(home := work.parent / "keras"))
    before = state_of(fill(home / "datasets"))
    remembered.remember("job", "old")
    source = f"""
import os, pathlib, shutil, sys
from tfspeed.experiment import remembered
remembered.remember("job", "new")
os.chdir({str(home / "datasets")!r})
os.makedirs("new/images")
for name in ("new/images/first", "log"):
    pathlib.Path(name).write_text("downloaded")
os.rename("old", "moved")
shutil.rmtree("out")
sys.exit(sys.argv[1] == "fails")
"""
    subprocess.run(
        command_for(kind, script(work, source), "fails"), cwd=work, capture_output=True, timeout=600
    )
    assert state_of(home / "datasets") == before
    printed(command_for(kind, script(work, source), "succeeds"), work)
    assert state_of(home / "datasets").items() > before.items()
    assert remembered.recall("job", str) == "new"
    assert (home / "datasets/new/images/first").read_text() == "downloaded"
    assert not (home / "datasets/moved").exists() or (home / "datasets/moved/log").exists()


def test_a_folder_that_the_mirror_only_links_to_is_not_searched(work, monkeypatch):
    (view := work.parent / "view").symlink_to(fill(work))
    searched = []
    monkeypatch.setattr(Path, "glob", lambda folder, _: searched.append(folder) or [])
    kept = [kept_files.KeptFolder(Path("/out"), "**/__pycache__")]
    for changed in (view, work):
        kept_files.bring_out(kept, {"/": str(changed)})
    assert searched == [work / "out"]


@each_kind
def test_the_script_keeps_its_user_devices_and_sockets(work, kind, monkeypatch):
    monkeypatch.chdir(work)
    source = """
import os, socket
socket.socket(socket.AF_UNIX).connect("server")
with open("/dev/stdout", "w") as output, open("/dev/zero", "rb") as device:
    print(os.getuid(), os.getgid(), os.getcwd(), device.read(1), file=output)
"""
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(work / "server"))
        server.listen()
        seen = printed(command_for(kind, script(work, source)), work)
    assert seen == f"{os.getuid()} {os.getgid()} {work} b'\\x00'\n"


@pytest.mark.parametrize("kind", KINDS[:2])
def test_a_disk_mounted_within_the_working_folder_is_covered_too(work, kind):
    python_for("overlay")
    before = state_of(fill(work))
    source = """
import os, pathlib, shutil
shutil.rmtree("out")
os.rename("old", "out")
os.mkdir("old")
for name in ("log", "a disk/log"):
    with open(name, "a") as file:
        file.write("+")
print([pathlib.Path(name).read_text() for name in ("log", "a disk/log", "out/log")], os.listdir("old"))
"""
    (disk := work.parent / "disk").mkdir()
    (disk / "log").write_text("disk")
    (work / "a disk").mkdir()
    mounted = ["unshare", "--mount", "sh", "-c", 'mount --bind ../disk "a disk" && exec "$@"', "sh"]
    seen = printed([*mounted, *command_for(kind, script(work, source))], work)
    assert seen == str(["last run's log+", "disk+", "last run's old/log"]) + " []\n"
    assert (state_of(work).items() > before.items(), (disk / "log").read_text()) == (True, "disk")


def test_the_root_of_a_rootless_container_can_replace_a_folder(work):
    python_for("overlay without privileges")
    before = state_of(fill(work))
    source = 'import os, shutil; shutil.rmtree("out"); os.rename("old", "out"); print(os.listdir("out"))'
    seen = printed(["unshare", "--map-root-user", *command_for("overlay", script(work, source))], work)
    assert (seen, state_of(work)) == ("['log']\n", before)


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a file away")
def test_folders_of_other_owners_are_prepared_and_their_files_need_the_mirror(work, monkeypatch):
    (runs := work.parent / "shared/runs").mkdir(parents=True)
    os.chown(runs.parent, 1234, 1234)
    runs.parent.chmod(0o755)
    source = script(work, f"print(open('{runs}/log', 'w').write('new'))")
    assert (printed(command_for(KINDS[1], source), work), list(runs.iterdir())) == ("3\n", [])
    monkeypatch.chdir(fill(work))
    assert not overlay.guess_targets([str(source)]).has_foreign_files
    os.chown("out/log", 0, 1234)
    assert overlay.guess_targets([str(source)]).has_foreign_files
