"""The sampler and the page round a script, as `tfspeed run` sets them up."""

import json
import subprocess
import sys

LAUNCHER = """
from pathlib import Path
from tfspeed.machine.sampler import CsvLog, Sampler
from tfspeed.report.outputs import Outputs
from tfspeed.session.input_time import InputTime
from tfspeed.session.job_timer import JobTimer
from tfspeed.session.session import Session
from tfspeed.session.execute import Program, execute
from tfspeed.session.machine_watcher import MachineWatcher

Sampler.start.__defaults__ = (0.002,)
outputs = Outputs(Path("out.json").absolute(), Path("out.html").absolute())
participants = [JobTimer(InputTime()), MachineWatcher(CsvLog(Path("out.csv")))]
execute(Program("job/train.py"), Session(participants, outputs).start)
"""
SCRIPT = """
import os, sys, threading, time, warnings
warnings.simplefilter("ignore")
for _ in range(20):
    if os.fork() == 0:
        # Takes the locks that a sample takes.
        sys.modules["tfspeed.machine.sampler"].Sampler(with_self=True)
        os._exit(0)
    assert os.wait()[1] == 0
while not os.path.exists("out.csv") or len(open("out.csv").readlines()) < 5:
    time.sleep(0.01)
print(threading.active_count(), sys.modules.keys() & {"numpy", "matplotlib", "tensorflow"})
"""
SHADOWED = {*sys.stdlib_module_names, "matplotlib", "pynvml"} - {"os", "threading", "warnings"}


def test_a_script_that_forks_and_shadows_our_modules_gets_its_report(tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job" / "train.py").write_text(SCRIPT)
    for name in SHADOWED:
        (tmp_path / "job" / f"{name}.py").write_text(f"raise SystemExit('the script never imports {name}')")
    command = [sys.executable, "-c", LAUNCHER]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert (done.returncode, done.stdout) == (0, "1 set()\n"), done.stderr
    assert done.stderr.count("The job took") == 1, done.stderr
    timeline = json.loads((tmp_path / "out.json").read_text())["timeline"]
    assert timeline["samples"] == len((tmp_path / "out.csv").read_text().splitlines()) - 1
    assert "<svg" in (tmp_path / "out.html").read_text()
