"""Check what only a real GPU can show: the traps beside it, `doctor`, `watch` and float16."""

import json
import math
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.gpu.timing import ROOT, Job, environment
from benchmarks.results import Result

TFSPEED = ("-m", "tfspeed")
CNN = Job("cnn", epochs=3, shrink=2).arguments("plain")
HALF_PRECISION_TOLERANCE = 0.1  # of the last epoch's loss

Outcome = tuple[bool, str]


def _python(folder: str, *arguments: str) -> subprocess.CompletedProcess[str]:
    variables = environment(folder) | {"TF_FORCE_GPU_ALLOW_GROWTH": "true"}  # the checks share the GPU
    return subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=variables, stdout=subprocess.PIPE, text=True
    )


def _report(folder: str, command: str, *arguments: str) -> tuple[dict, str]:
    path = Path(tempfile.mkdtemp(dir=folder), "report.json")
    done = _python(folder, *TFSPEED, command, "--quiet", f"--json={path}", *arguments)
    done.check_returncode()
    return json.loads(path.read_text()), done.stdout


def _last_loss(printed: str) -> float:
    return json.loads(printed.splitlines()[-1])["losses"][-1]


def traps(folder: str) -> Outcome:
    done = _python(folder, "-m", "benchmarks", "traps")
    missed = [line for line in done.stdout.splitlines() if line.startswith("- ")]
    return not done.returncode, "; ".join(missed) or ("they did not run" if done.returncode else "all pass")


def doctor(folder: str) -> Outcome:
    checks = _report(folder, "doctor")[0]["doctor"]["checks"]
    seen = [check for check in checks if check["topic"].startswith("GPU")]
    return bool(seen) and not any(check.get("finding") for check in seen), "; ".join(c["found"] for c in seen)


def watch_and_float16(folder: str) -> tuple[Outcome, Outcome]:
    plan = Path(folder, "float16.toml")
    plan.write_text('version = 2\n[step]\nprecision = "float16"\n')
    with ThreadPoolExecutor() as pool:
        watched = pool.submit(_report, folder, "watch", "--interval=0.1", "--", sys.executable, *CNN)
        half = pool.submit(_report, folder, "run", f"--plan={plan}", *CNN)
    (seen, plain), (report, printed) = watched.result(), half.result()
    used = max(seen["timeline"]["gpus"], key=lambda gpu: gpu.get("median_busy_percent") or 0)
    percent, held = used.get("median_busy_percent") or 0, used.get("peak_memory_bytes") or 0
    is_applied = all(row["outcome"] == "kept" for row in report["decisions"] if "float16" in row["rewrite"])
    loss, expected = _last_loss(printed), _last_loss(plain)
    return (
        (percent > 0 and held > 0, f"{used['state']}, {percent:.0f}% busy, {held / 2**30:.1f} GiB"),
        (
            is_applied and math.isclose(loss, expected, rel_tol=HALF_PRECISION_TOLERANCE),
            f"loss {loss:.4f}, against {expected:.4f} in float32" if is_applied else "it was not applied",
        ),
    )


def run_checks(meanwhile: Callable[[], object]) -> list[Result]:
    with tempfile.TemporaryDirectory(prefix="tfspeed-benchmark-") as folder, ThreadPoolExecutor(3) as pool:
        started = [pool.submit(check, folder) for check in (traps, doctor, watch_and_float16)]
        meanwhile()
        trapped, examined, (watched, halved) = (each.result() for each in started)
    outcomes = {"traps": trapped, "doctor": examined, "watch": watched, "float16": halved}
    return [
        Result({"On a GPU": name, "Found": found}, () if holds else (f"{name} on a GPU: {found}",))
        for name, (holds, found) in outcomes.items()
    ]
