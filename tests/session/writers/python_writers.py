"""Writes over the last run's results without TensorFlow, and prints what it reads back."""

import contextlib
import glob
import io
import logging
import multiprocessing
import os
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
import threading
from pathlib import Path


def append(text):
    with open(os.path.abspath("out/log"), "a") as file:
        file.write(text)


if __name__ == "__main__":
    logging.basicConfig(filename="log", filemode="w")
    logging.error("started")
    (thread := threading.Thread(target=append, args=[" thread"])).start()
    thread.join()
    for method in ("fork", "spawn"):
        (child := multiprocessing.get_context(method).Process(target=append, args=[f" {method}"])).start()
        child.join()
    print(Path("log").read_text(), Path("out/log").read_text(), multiprocessing.Value("i", 3).value)

    with multiprocessing.Manager() as manager:
        print(manager.list([1]))

    for count, database in enumerate(["runs.db", os.path.abspath("runs.db"), "file:runs.db?mode=rw"]):
        with contextlib.closing(sqlite3.connect(database, uri=count == 2)) as runs, runs:
            runs.execute("insert into runs values (?)", [count])
            print(runs.execute("select * from runs").fetchall())

    with tempfile.NamedTemporaryFile("w", dir=os.path.abspath("out")) as temporary:
        print(len(os.listdir("out")), os.path.dirname(temporary.name))
    with tempfile.NamedTemporaryFile("w", delete=False) as temporary:
        temporary.write("whole")
    os.replace(temporary.name, "out/old/log")
    with io.FileIO("out/out/log", "w") as raw:
        raw.write(b"raw")
    with tarfile.open("results.tar", "w") as archive:
        archive.add("out")
    os.rename("out", "before")
    with tarfile.open("results.tar") as archive:
        archive.extractall(filter="data")
    os.link("old/log", "linked")
    print([(name, Path(name).read_text()) for name in sorted(glob.glob("[obl]*/**/log", recursive=True))])

    Path("settings.py").write_text("RATE = 2")
    sys.path.insert(0, os.getcwd())
    print(__import__("settings").RATE, Path("linked").read_text())

    sys.stdout.flush()
    subprocess.run("rm -rf old && mkdir old && echo shell > old/log && cat log", shell=True, check=True)
    subprocess.run(["cp", os.path.abspath("log"), os.path.abspath("old/copy")], check=True)
    print(sorted(os.listdir("old")), Path("old/log").read_text())
    shutil.rmtree("before")
    print([name for name in os.listdir(tempfile.gettempdir()) if name.startswith("tfspeed")])
    print(sorted(set(os.listdir()) - {"__pycache__"}))
