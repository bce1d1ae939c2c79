"""Put one script through `python` and tfspeed's commands, each in a process of its own."""

import json
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.compatibility.cases import CHECK_EPOCHS, Case
from benchmarks.results import Result
from benchmarks.whole_script import LOSS_TOLERANCE

KEEPING_ALL = Path(__file__).with_name("keeping_all.py")
TFSPEED = ("-m", "tfspeed")
PROFILE_BUDGET, TUNE_BUDGET = 3, 30
MOST_SLOWDOWN, MOST_PAIRS = 1.03, 5
# A rewrite that is rejected for one of these did no harm, but analysis should have refused it.
_OUR_FAULTS = ("differs", "failed")


@dataclass(frozen=True)
class Ended:
    seconds: float
    failure: str  # the end of its standard error, if it did not exit with 0
    losses: tuple[float, ...]
    report: dict


def execute(folder: Path, command: Sequence[str], script: Sequence[str]) -> Ended:
    """`python COMMAND SCRIPT`, with no decisions remembered. A failure of tfspeed's own is raised in it."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        report = Path(scratch) / "report.json"
        settings = {"KERAS_BACKEND": "tensorflow", "TFSPEED_CACHE_DIR": scratch, "TFSPEED_RAISE": "1"}
        start = time.perf_counter()
        done = subprocess.run(
            [sys.executable, *command, *([f"--json={report}"] if command else []), *script],
            cwd=folder,
            env={**os.environ, **settings},
            capture_output=True,
            text=True,
        )
        seconds = time.perf_counter() - start
        printed = re.search(r"^final losses:(.*)", done.stdout, re.M)
        return Ended(
            seconds,
            f"exit code {done.returncode}: {done.stderr[-400:]}" if done.returncode else "",
            tuple(map(float, printed[1].split())) if printed else (),
            json.loads(report.read_text()) if report.exists() else {},
        )


@contextmanager
def folder_of(case: Case, examples: int) -> Iterator[Path]:
    from benchmarks.compatibility import data

    with tempfile.TemporaryDirectory(prefix="tfspeed-benchmark-") as name:
        getattr(data, case.data)(Path(name), examples)
        yield Path(name)


def faults(case: Case, ended: Ended, plain: Ended | None = None) -> Iterator[str]:
    """What went wrong in a command. One that trains to the end is compared with `plain`."""
    if ended.failure:
        yield ended.failure
        return
    for finding in ended.report.get("findings", ()):
        if finding["kind"] == "wrong" and finding["code"] not in case.wrong:
            yield f"false finding {finding['code']} at line {finding['line']}"
    for decision in ended.report.get("decisions", ()):
        if decision["code"] in _OUR_FAULTS:
            yield f"{decision['rewrite']} {decision['code']}: {decision['reason']}"
    if unmeasured := ended.report.get("unmeasured"):
        yield f"nothing was measured: {unmeasured['reason']}"
    if plain is None:
        return
    if not ended.losses or not all(map(math.isfinite, ended.losses)):
        yield f"ended with the losses {ended.losses}"
    elif case.repeatable and not _same_losses(ended, plain):
        yield f"ended with the losses {ended.losses}, not {plain.losses}"


def _same_losses(ended: Ended, plain: Ended) -> bool:
    return len(ended.losses) == len(plain.losses) and all(
        math.isclose(a, b, rel_tol=LOSS_TOLERANCE) for a, b in zip(ended.losses, plain.losses, strict=True)
    )


def _kept(ended: Ended) -> str:
    decisions = ended.report.get("decisions", ())
    return ", ".join(dict.fromkeys(d["rewrite"] for d in decisions if d["outcome"] == "kept")) or "none"


def check(case: Case) -> Result:
    script = [str(case.script), str(CHECK_EPOCHS)]
    with folder_of(case, case.few) as folder:
        plain = execute(folder, [], script)
        run = execute(folder, [str(KEEPING_ALL), "run", "--budget=600"], script)
        profile = execute(folder, [*TFSPEED, "profile", f"--budget={PROFILE_BUDGET}"], script)
        tune = execute(folder, [*TFSPEED, "tune", f"--budget={TUNE_BUDGET}"], script)
    declined = not case.calls_fit and "nothing to tune" in tune.failure
    found = {
        "python": list(faults(case, plain, plain)),
        "run": list(faults(case, run, plain)),
        "profile": list(faults(case, profile)),
        "tune": [] if declined else list(faults(case, tune)),
    }
    fine = {
        "run": "same losses" if case.repeatable else "runs",
        "profile": str(profile.report.get("bottleneck")),
        "tune": "no `fit`" if declined else "a plan",
    }
    codes = dict.fromkeys(f["code"] for ended in (run, profile) for f in ended.report.get("findings", ()))
    cells = {
        "Script": case.name,
        **{command: "FAILS" if found[command] else words for command, words in fine.items()},
        "Rewrites exercised": _kept(run),
        "Findings": ", ".join(codes) or "none",
    }
    misses = (f"{case.name}, {command}: {fault}" for command, own in found.items() for fault in own)
    return Result(cells, tuple(misses))


def time_case(case: Case) -> Result:
    """Equal runs can differ by over 3%, so where the first pair misses, the medians of five count."""
    script = [str(case.script), str(case.epochs)]
    with folder_of(case, case.examples) as folder:
        plains, runs = [], []
        for _ in range(MOST_PAIRS):
            plains.append(execute(folder, [], script))
            runs.append(execute(folder, [*TFSPEED, "run"], script))
            if runs[0].seconds <= plains[0].seconds * MOST_SLOWDOWN:
                break
        plain, run = (
            sorted(ends, key=lambda ended: ended.seconds)[len(ends) // 2] for ends in (plains, runs)
        )
        tuned = execute(folder, [], [*script, "--tuned"]) if case.has_tuned_form else None
    misses = [fault for ended in (*plains, *runs) for fault in faults(case, ended, plain)]
    if tuned is not None and tuned.failure:
        misses.append(f"tuned by hand, {tuned.failure}")
    if run.seconds > plain.seconds * MOST_SLOWDOWN:
        misses.append(f"run takes {run.seconds / plain.seconds - 1:.0%} longer")

    def against_plain(ended: Ended) -> str:
        return f"{ended.seconds:.1f} s ({plain.seconds / ended.seconds:.2f}x)"

    cells = {
        "Script": case.name,
        "python": f"{plain.seconds:.1f} s",
        "tfspeed run": against_plain(run),
        "Its search": f"{run.report.get('search_seconds', 0):.1f} s",
        "By hand": against_plain(tuned) if tuned else "",
        "Kept": _kept(run),
    }
    return Result(cells, tuple(f"{case.name}: {miss}" for miss in misses))
