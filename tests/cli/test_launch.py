"""The command and its supervision, with scripts that import no TensorFlow."""

import json
import os
import signal
import subprocess
import sys
import textwrap

import pytest
from support import forking
from support.processes import STUBBORN_CHILD, assert_all_end

from tfspeed.cluster.transport.addresses import free_addresses

LAUNCH = (sys.executable, "-m", "tfspeed", "launch", "--quiet")
PRELUDE = """
import json, os, pathlib, random, shutil, signal, subprocess, sys, tempfile, time
config = json.loads(os.environ.get("TF_CONFIG", "{}"))
rank = config.get("task", {}).get("index", 0)
"""
PATIENCE = 600


@pytest.fixture(scope="module")
def fork():
    with forking.server(
        "tfspeed.cli.commands", "tfspeed.cluster.launcher.supervisor", "tfspeed.session.launch"
    ) as run:
        yield run


def in_a_new_interpreter(command, cwd, env):
    return subprocess.Popen(
        command,
        cwd=cwd,
        env=env,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A test runner in the background may have been told to ignore it.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


@pytest.fixture
def start(tmp_path, fork):
    started = []

    def start(source, *arguments, before=(), after=(), afresh=False, **variables):
        if not started:
            (tmp_path / "train.py").write_text(PRELUDE + textwrap.dedent(source))
        run = in_a_new_interpreter if afresh or before else fork
        command = [*before, *LAUNCH, *arguments, "train.py", *after]
        started.append(run(command, tmp_path, {**os.environ, **variables}))
        return started[-1]

    yield start
    for process in started:
        process.kill()


def ending(process):
    output, errors = process.communicate(timeout=PATIENCE)
    return process.returncode, sorted(output.splitlines()), errors


def test_each_worker_runs_the_script_with_its_place_and_labelled_output(start):
    source = """
        print(len(config["cluster"]["worker"]), rank, __name__, sys.argv[1:], "tensorflow" in sys.modules)
        print("to errors", file=sys.stderr, end="")
    """
    alone = json.dumps({"cluster": {"worker": ["127.0.0.1:1"]}, "task": {"type": "worker", "index": 0}})
    code, lines, errors = ending(
        start(source, "--workers=3", after=["--workers", "x y\udcff"], afresh=True, TF_CONFIG=alone)
    )
    assert lines == [f"[{n}] 3 {n} __main__ ['--workers', 'x y\\udcff'] False" for n in range(3)]
    assert (code, sorted(errors.splitlines())) == (0, [f"[{n}] to errors" for n in range(3)])


def test_a_dead_worker_stops_the_others_and_the_job_restarts_a_bounded_number_of_times(start):
    source = """
        if rank == 1:
            print(random.random(), set("abcdefgh"))
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(9999)
    """
    code, lines, errors = ending(start(source, "--workers=2", "--restarts=2", afresh=True))
    assert code == 128 + signal.SIGKILL
    assert lines == [lines[0]] * 3  # each attempt makes the same unseeded draws
    assert "Restart 2 of 2" in errors
    assert "worker 1 was killed by signal 9" in errors.splitlines()[-1]


@pytest.mark.parametrize(("line", "expected"), [("sys.exit(5)", 5), ("1 / 0", 1)])
def test_a_script_that_ends_itself_is_not_restarted(start, line, expected):
    code, _, errors = ending(start(f"time.sleep(9999) if rank else {line}", "--workers=2"))
    assert code == expected
    assert "Restart" not in errors


def test_a_worker_that_fails_in_the_last_lines_lets_the_chief_finish(start, tmp_path):
    source = """
        if rank:
            os.close(os.open("failed", os.O_CREAT))
            1 / 0
        while not os.path.exists("failed"):
            time.sleep(0.05)
        time.sleep(0.5)
        open("model", "w").close()
    """
    assert ending(start(source, "--workers=2"))[0] == 1
    assert (tmp_path / "model").exists()


WITH_A_CHILD = f"""
{STUBBORN_CHILD}
print(os.getpid(), child.pid)
"""


def pids_of(process, workers):
    return [int(word) for _ in range(workers) for word in process.stdout.readline().split()[-2:]]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda n: n.name)
def test_stopping_the_command_leaves_no_process(start, number):
    process = start(WITH_A_CHILD + "time.sleep(9999)", "--workers=2", afresh=number == signal.SIGINT)
    pids = pids_of(process, 2)
    process.send_signal(number)
    code, _, errors = ending(process)
    assert (code, len(pids), "Restart" in errors) == (-number, 4, False)
    assert_all_end(pids)


def test_a_killed_command_leaves_no_child_of_a_worker_that_ended_first(start):
    process = start(WITH_A_CHILD + "time.sleep(9999)", "--workers=2")
    pids = pids_of(process, 2)
    process.send_signal(signal.SIGSTOP)
    os.kill(pids[0], signal.SIGKILL)
    assert_all_end(pids[::2])
    process.kill()
    assert_all_end(pids)


def test_a_killed_command_leaves_no_worker_that_holds_the_interpreter_lock(start):
    process = start(WITH_A_CHILD + "__import__('ctypes').PyDLL(None).sleep(9999)", "--workers=2")
    pids = pids_of(process, 2)
    process.kill()
    assert_all_end(pids)


def test_a_script_has_no_children_but_its_own(start):
    source = "print(__import__('psutil').Process().children())"
    assert ending(start(source, "--workers=2")) == (0, ["[0] []", "[1] []"], "")


def test_only_the_chief_writes_and_the_others_can_read_what_it_wrote(start, tmp_path):
    (tmp_path / "old").mkdir()
    (tmp_path / "old" / "stale").touch()
    source = """
        shutil.rmtree("old")
        os.makedirs("out/deep")
        with open("out/log", "a") as log:
            print("once", file=log)
        pathlib.Path("out/model.partial").write_text(f"weights {rank}")
        os.replace("out/model.partial", "out/model")
        with open(f"out/own-{rank}", "x") as own:
            own.write("first")
        with open(f"out/own-{rank}", "a") as own:
            own.write(" second")
        with tempfile.NamedTemporaryFile() as temporary:
            pathlib.Path(temporary.name).write_text("kept")
            print(open("out/model").read(), open(temporary.name).read())
    """
    assert ending(start(source, "--workers=2")) == (0, ["[0] weights 0 kept", "[1] weights 0 kept"], "")
    files = {path.name: path.read_text() for path in (tmp_path / "out").iterdir() if path.is_file()}
    assert files == {"log": "once\n", "model": "weights 0", "own-0": "first second", "own-1": "first second"}
    assert not (tmp_path / "old").exists()


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def test_a_workers_own_files_replace_those_of_the_last_run(start, tmp_path):
    source = """
        import threading
        sys.modules["tfspeed.cluster.files.ledger"]._THREAD_PATIENCE_SECONDS = 0.1
        os.chdir("out")
        pathlib.Path(f"result-rank{rank}.txt").write_text("new")
        with open(f"log-{rank}", "a") as log:
            log.write(" new")
        os.remove(f"removed-{rank}")
        shutil.rmtree(f"cleared-{rank}")
        os.rename(f"moved-{rank}", f"arrived-{rank}")
        pathlib.Path("partial").write_text(f"new {rank}")
        os.replace("partial", f"published-{rank}")
        subprocess.run(f"printf new > native-{rank}", shell=True)
        os.replace(f"native-{rank}", f"from-native-{rank}")
        thread = threading.Thread(target=pathlib.Path(f"threaded-{rank}").write_text, args=["new"])
        thread.start(), thread.join()
        if rank == 2:
            pathlib.Path("by-the-last").write_text("new")
        pathlib.Path("shared").write_text(f"new {rank}")
    """
    new = {"result-rank{}.txt": "new", "log-{}": "old new", "arrived-{}": "old", "published-{}": "new {}"}
    new |= {"from-native-{}": "new", "threaded-{}": "new", "by-the-last": "new", "shared": "new 0"}
    for name in (*new, "removed-{}", "moved-{}", "cleared-{}/file"):
        for rank in range(3):
            (path := tmp_path / "out" / name.format(rank)).parent.mkdir(parents=True, exist_ok=True)
            path.write_text("old")
    assert ending(start(source, "--workers=3")) == (0, [], "")
    found = {name: text for name, text in contents(tmp_path / "out").items() if not name.startswith("native")}
    assert found == {name.format(rank): text.format(rank) for name, text in new.items() for rank in range(3)}


def test_a_script_that_knows_no_rank_leaves_the_files_of_one_process(start, tmp_path):
    source = """
        import glob, threading
        def read(name):
            return pathlib.Path(name).read_text()
        os.chdir("out")
        for name in glob.glob("*.png"):
            os.remove(name)
        open("plot.png", "w").write("new")
        if os.path.exists("table"):
            open("table", "a").write("row ")
        else:
            open("table", "w").write("header row ")
        for fold in "ab":
            pathlib.Path("fold").write_text(fold)
            pathlib.Path("temporary").write_text(fold)
            print(read("fold"), read("temporary"))
            os.remove("temporary")
        os.mkdir("work")
        pathlib.Path("work/file").touch()
        shutil.rmtree("work")
        os.mkdir("work")
        thread = threading.Thread(target=lambda: open("threaded", "a").write("once"))
        thread.start(), thread.join()
    """
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "old.png").touch()
    lines = [f"[{rank}] {fold} {fold}" for rank in range(3) for fold in "ab"]
    assert ending(start(source, "--workers=3")) == (0, lines, "")
    expected = {"plot.png": "new", "table": "header row ", "fold": "b", "threaded": "once"}
    assert contents(tmp_path / "out") == expected


def test_a_late_worker_that_clears_a_folder_spares_what_the_chiefs_child_has_made(start, tmp_path):
    source = """
        while rank and not os.path.exists("plot.png"):
            time.sleep(0.05)
        for path in pathlib.Path().glob("*.png"):
            path.unlink()
        rank or subprocess.run("printf new > plot.png", shell=True)
    """
    assert ending(start(source, "--workers=2")) == (0, [], "")
    assert (tmp_path / "plot.png").read_text() == "new"


def test_the_chief_can_wait_for_a_workers_file_and_no_appended_line_is_lost(start, tmp_path):
    source = """
        sys.modules["tfspeed.cluster.files.ledger"]._TICKS_ASLEEP = 1
        print("by", rank, file=open("log", "a"))
        pathlib.Path(f"done-{rank}").touch()
        while not os.path.exists("done-1"):
            time.sleep(0.05)
    """
    code, _, errors = ending(start(source, "--workers=2", TMPDIR=str(tmp_path)))
    [kept] = tmp_path.glob("tfspeed-*-log")
    assert (code, (tmp_path / "log").read_text(), kept.read_text()) == (0, "by 0\n", "by 1\n")
    assert f"This worker's differ, and are in {kept}" in errors


def test_workers_on_another_disk_write_it_once(start, tmp_path):
    if subprocess.run("unshare --map-root-user --mount true", shell=True, capture_output=True).returncode:
        pytest.skip("no mount namespace can be made here")
    source = """
        os.remove("disk/removed")
        open("disk/log", "a").write(" new")
        open("disk/model", "w").write("new")
        print(open("disk/model").read())
    """
    for name in ("model", "log", "removed"):
        for disk in ("disk", "chiefs"):
            (tmp_path / disk).mkdir(exist_ok=True)
            (tmp_path / disk / name).write_text("old")
    apart = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount --bind chiefs disk && exec "$@"',
        "-",
    ]
    job = {"PMI_SIZE": "3", "MPI_LOCALNRANKS": "3", "I_MPI_HYDRA_UUID": str(tmp_path)}
    started = [start(source, before=() if rank else apart, PMI_RANK=str(rank), **job) for rank in range(3)]
    assert list(map(ending, started)) == [(0, [f"[{rank}] new"], "") for rank in range(3)]
    assert contents(tmp_path / "disk") == contents(tmp_path / "chiefs") == {"model": "new", "log": "old new"}


def test_timing_the_replicas_leaves_the_last_runs_files(start, tmp_path):
    source = """
        shutil.rmtree("out")
        os.mkdir("out")
        open("out/log", "w").write("new")
        print(open("out/log").read())
    """
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "model").write_text("old")
    code, lines, errors = ending(start(source, "--scaling", "--workers=2", afresh=True))
    assert (code, lines, contents(tmp_path / "out")) == (1, ["new"], {"model": "old"})
    assert "nothing to time" in errors


@pytest.mark.parametrize("scheduler", ["srun", "mpirun", "TF_CONFIG"])
def test_separately_started_workers_meet_and_restart_together(start, scheduler):
    source = """
        if rank == 0 and not os.path.exists("died"):
            open("died", "w").close()
            os._exit(1)
        open("after-the-chief", "w").close()
        print(rank, config["cluster"]["worker"][0], random.random())
    """
    addresses = free_addresses(2)

    def variables(rank):
        task = {"type": "worker", "index": rank}
        return {
            "srun": {"SLURM_PROCID": str(rank), "SLURM_STEP_NUM_TASKS": "2"},
            "mpirun": {"OMPI_COMM_WORLD_RANK": str(rank), "OMPI_COMM_WORLD_SIZE": "2"},
            "TF_CONFIG": {"TF_CONFIG": json.dumps({"cluster": {"worker": addresses}, "task": task})},
        }[scheduler]

    options = [f"--chief={addresses[0]}"] * (scheduler != "TF_CONFIG")
    other, chief = (start(source, *options, **variables(rank)) for rank in (1, 0))
    (code, [line], errors), (other_code, other_lines, other_errors) = ending(chief), ending(other)
    assert (code, other_code) == (0, 0)
    assert line.startswith(f"[0] 0 {addresses[0]} ")
    assert other_lines[-1] == line.replace("[0] 0", "[1] 1")
    assert "worker 0 failed with exit code 1. Restart 1" in errors
    assert "another worker was lost. Restart 1" in other_errors


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["--workers=0"], {}, "--workers"),
        (["--scaling"], {}, "--workers or --devices above 1"),
        (["--input-workers=1", "--dispatcher=127.0.0.1:1"], {}, "not both"),
        (["--dispatcher=nowhere"], {}, "HOST:PORT"),
        (["--image=x"], {}, "is for --kubernetes"),
        (["--plan=missing.toml"], {}, "cannot read the plan"),
        (["--backup=train.py"], {}, "cannot keep backups"),
        (["missing.py"], {}, "there is no file missing.py"),
        ([], {"TF_CONFIG": "{"}, "TF_CONFIG must be JSON"),
        (["--workers=3", "--chief=127.0.0.1:1"], {"PMI_RANK": "0", "PMI_SIZE": "2"}, "a cluster of 2"),
    ],
)
def test_a_faulty_command_is_refused_before_the_script_runs(start, arguments, variables, message):
    code, lines, errors = ending(start("print('ran')", *arguments, **variables))
    assert (code, lines) == (2, [])
    assert message in errors
