"""Disks that refuse, files that are damaged, and commands that are killed. Each case says what happened."""

import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.files import views

JOB = str(Path(__file__).with_name("job.py"))
TFSPEED = [sys.executable, "-m", "tfspeed"]
RUN = [*TFSPEED, "run", "--quiet"]
KILLS = 6


def _photos(count=400):
    for i, (name, picture) in enumerate(views(count, (500, 375))):
        (folder := Path("photos", name)).mkdir(parents=True, exist_ok=True)
        picture.save(folder / f"{i:04}.jpg", quality=90)


def _done(*command, **environment):
    return subprocess.run(command, capture_output=True, text=True, env={**os.environ, **environment})


def _output(*command, **environment):
    done = _done(*command, **environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


def _refusal(*command):
    done = _done(*command)
    assert done.returncode, done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return " ".join(done.stderr.split())


def _on_a_small_disk(folder, options):
    """The start of a command that alone sees a disk in memory at `folder`."""
    Path(folder).mkdir(exist_ok=True)
    mount = 'mount -t tmpfs -o "$1" none "$2" && shift 2 && exec "$@"'
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh", options, folder]


def _contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def _killed(command, seconds):
    """Whether it was still running."""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        time.sleep(seconds)
        running = process.poll() is None
        process.kill()
    return running


def read_only_home():
    _photos()
    home = str(Path("home").resolve())
    command = [*_on_a_small_disk(home, "ro"), *RUN, "--report=run.html", f"--cache={home}", JOB]
    done = _done(*command, HOME=home, TFSPEED_CACHE_DIR="", XDG_CACHE_HOME="")
    assert (done.returncode, done.stdout) == (0, _output(sys.executable, JOB)), done.stderr
    assert Path("run.html").stat().st_size
    return "the same data, and a report"


def full_disk():
    _photos()
    small = _on_a_small_disk("disk", "size=8k")
    done = _done(*small, *RUN, "--cache=disk/cache", "--report=disk/run.html", JOB, TFSPEED_CACHE_DIR="disk")
    assert done.stdout == _output(sys.executable, JOB), done.stderr
    assert "No space left" in done.stderr, done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    assert "space" in (message := _refusal(*small, *TFSPEED, "pack", "photos", "disk/pack")), message
    return "`run` gives the same data and names the report that it could not save; `pack` names the full disk"


def damaged_files():
    _photos()
    expected = _output(*RUN, "--json=report.json", JOB)
    [decisions] = Path("decisions").glob("*/*.json")
    stored = json.loads(decisions.read_text())
    for damage in ({**stored, "decided": {"unknown": 1}}, {**stored, "version": 2}):
        decisions.write_text(json.dumps(damage))
        Path("report.json").write_text('{"version": 2')
        assert _output(*RUN, "--json=report.json", JOB) == expected
        assert json.loads(Path("report.json").read_text())["version"] == 1

    plans = {b"version = 2": "newer", b"version = 1\n[step\n": "line 2", b"\0\xff\xfe": "plan.toml"}
    for content, words in plans.items():
        Path("plan.toml").write_bytes(content)
        assert words in (message := _refusal(*RUN, "--plan=plan.toml", JOB)), message

    _output(*TFSPEED, "pack", "photos", "pack")
    whole = (manifest := Path("pack/manifest.json")).read_text()
    for content, words in {
        whole[:100]: "damaged",
        json.dumps({**json.loads(whole), "version": 2}): "version",
    }.items():
        manifest.write_text(content)
        assert words in (message := _refusal(*TFSPEED, "pack", "--verify", "pack")), message
    return "plans and manifests are refused by name; decisions and reports are made again"


def shared_cache():
    _photos()
    command = [*RUN, "--cache=cache", JOB]
    jobs = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    outputs = [job.communicate()[0] for job in jobs]
    entries = len(list(Path("cache").glob("v1/*/*/*")))
    assert entries == 400, entries
    assert {*outputs, _output(*command)} == {_output(sys.executable, JOB)}
    return "both, and a third after them, get the same data from one entry an example"


def killed_run():
    _photos()
    start = time.perf_counter()
    expected = _output(*RUN, "--cache=first", JOB, TFSPEED_CACHE_DIR="first")
    whole = time.perf_counter() - start
    command = [*RUN, "--cache=cache", "--json=report.json", JOB]
    kills = 0
    for turn in range(KILLS):
        kills += _killed(command, whole * (0.4 + 0.1 * turn))
        assert not Path("report.json").exists() or json.loads(Path("report.json").read_text())
    assert kills
    assert _output(*command) == expected == _output(sys.executable, JOB)
    return f"the same data from its cache after {kills} kills"


def killed_pack():
    _photos(100)
    for path in list(Path("photos").glob("*/*.jpg")):
        for copy in range(80):
            path.with_stem(f"{path.stem}-{copy}").hardlink_to(path)
    pack = [*TFSPEED, "pack", "--resize=128x128", "--shard-megabytes=5", "photos"]
    start = time.perf_counter()
    _output(*pack, "whole")
    whole, dice, kills = time.perf_counter() - start, random.Random(0), 0
    for _ in range(KILLS):
        kills += _killed([*pack, "broken"], whole * dice.uniform(0.3, 0.6))
        if Path("broken/manifest.json").exists():
            break
        _refusal(*TFSPEED, "pack", "--verify", "broken")
    assert kills
    _output(*pack, "broken")
    assert _contents("broken") == _contents("whole")
    return f"the bytes of an unbroken run after {kills} kills"
