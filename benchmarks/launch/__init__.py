"""`tfspeed launch`: the weights of one process, and the speed of a second worker."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from benchmarks import files
from benchmarks.launch import network
from benchmarks.results import Result

JOB = str(Path(__file__).with_name("job.py"))
DECODING_JOB = str(Path(__file__).with_name("decoding_job.py"))
LAUNCH = (sys.executable, "-m", "tfspeed", "launch", "--quiet")
TOLERANCE, TARGET_GAIN = 1e-4, 1.6
TURNS = 5


def _run(*commands: tuple[Sequence[str], Mapping[str, str]]) -> dict[str, np.ndarray]:
    """Runs them at once, each in a folder of its own, and gives what the first one saved."""
    with tempfile.TemporaryDirectory(prefix="tfspeed-benchmark-") as name:
        folders = [Path(name) / str(number) for number in range(len(commands))]
        processes = []
        for folder, (command, variables) in zip(folders, commands, strict=True):
            folder.mkdir()
            environment = {**os.environ, "TF_CPP_MIN_LOG_LEVEL": "3", **variables}
            processes.append(subprocess.Popen(command, cwd=folder, env=environment))
        if any([process.wait() for process in processes]):  # noqa: C419  All must have ended.
            raise RuntimeError(f"{commands[0][0]} failed")
        saved = [dict(np.load(path)) for path in sorted(folders[0].glob("result*.npz"))]
        killed = np.array(any((folder / "killed").exists() for folder in folders))
        return {
            **saved[0],
            "killed": killed,
            "cpu_seconds": np.array([each.get("cpu_seconds") for each in saved]),
        }


def _on_two_hosts(*arguments: str) -> dict[str, np.ndarray]:
    cluster = {"worker": [f"{address}:29400" for address in network.ADDRESSES]}
    configs = [json.dumps({"cluster": cluster, "task": {"type": "worker", "index": n}}) for n in (0, 1)]
    with network.two_hosts() as hosts:
        pairs = zip(hosts, configs, strict=True)
        return _run(*(([*host, *LAUNCH, JOB, *arguments], {"TF_CONFIG": config}) for host, config in pairs))


def same_weights() -> list[Result]:
    expected = _run(([sys.executable, JOB], {}))["weights"]
    from tfspeed.internals.keras.keras_models import uses_onednn

    other_way = str(int(not uses_onednn()))
    with network.loopback_only() as isolated:
        runs = {
            # What rounding alone does.
            "python with oneDNN the other way": _run(
                ([sys.executable, JOB], {"TF_ENABLE_ONEDNN_OPTS": other_way})
            ),
            "two devices": _run(([*isolated, *LAUNCH, "--devices=2", JOB], {})),
            "two workers": _run(([*isolated, *LAUNCH, "--workers=2", JOB], {})),
            "two workers, one killed": _run(([*isolated, *LAUNCH, "--workers=2", JOB, "--kill=1"], {})),
        }
    if network.can_make_namespaces():
        runs["two network namespaces"] = _on_two_hosts()
        runs["two network namespaces, the chief killed"] = _on_two_hosts("--kill=0")
    else:
        print("no network namespace can be made here, so two hosts are not tried", file=sys.stderr)
    results = []
    for name, run in runs.items():
        distance = float(np.abs(run["weights"] - expected).max())
        misses = [f"{name}: a weight is {distance:.1e} from one process's"] * (not distance <= TOLERANCE)
        misses += [f"{name}: no worker was killed"] * ("killed" in name and not run["killed"])
        cells = {
            "Launch": name,
            "Largest difference of a weight": f"{distance:.1e}",
            "Target": f"{TOLERANCE:.0e}",
        }
        results.append(Result(cells, tuple(misses)))
    return results


def second_worker() -> list[Result]:
    """Two processes that never meet, each with half of every batch, show what these cores can give."""
    cores = [str(core) for core in sorted(os.sched_getaffinity(0))[:2]]

    def heavy(on: str, launcher: Sequence[str], share: int = 1) -> tuple[Sequence[str], Mapping[str, str]]:
        sizes = ("--filters=48", f"--batch={256 // share}", f"--examples={1536 // share}")
        return [*isolated, "taskset", "-c", on, *launcher, JOB, *sizes], {}

    with network.loopback_only() as isolated:
        versions = {
            "One worker on one core": [heavy(cores[0], [*LAUNCH, "--workers=1"])],
            "Two workers on two cores": [heavy(",".join(cores), [*LAUNCH, "--workers=2"])],
            "Two processes that never meet": [heavy(core, [sys.executable], 2) for core in cores],
        }
        # The first epoch holds the tracing.
        turns = [[_run(*each)["seconds"][1:].mean() for each in versions.values()] for _ in range(TURNS)]
    gain, most = (float(np.median([turn[0] / turn[n] for turn in turns])) for n in (1, 2))
    cells = {
        **{
            name: f"{seconds:.2f} s an epoch"
            for name, seconds in zip(versions, np.median(turns, 0), strict=True)
        },
        "Gain": f"{gain:.2f}x of {most:.2f}x",
        "Target": f"{TARGET_GAIN}x",
    }
    return [Result(cells, (f"two workers: {gain:.2f}x, under {TARGET_GAIN}x",) * (gain < TARGET_GAIN))]


def _photographs() -> Path:
    """Class folders with 1,536 JPEGs of 1024 x 768."""

    def fill(folder: Path) -> None:
        for number, (name, picture) in enumerate(files.views(96, (1024, 768))):
            (folder / name).mkdir(exist_ok=True)
            picture.save(folder / name / f"{number:02}.jpg", quality=90)

    return files.repeated(files.built("large-jpegs", fill), 16)


def second_worker_on_input() -> list[Result]:
    """With no search: a cache would take away the decoding, as it cannot for data beyond the memory."""
    cores, pictures = [str(core) for core in sorted(os.sched_getaffinity(0))[:2]], str(_photographs())
    with network.loopback_only() as isolated:

        def on_cores(count: int) -> dict[str, np.ndarray]:
            pinned = [*isolated, "taskset", "-c", ",".join(cores[:count])]
            return _run(([*pinned, *LAUNCH, f"--workers={count}", "--budget=0", DECODING_JOB, pictures], {}))

        one, two = on_cores(1), on_cores(2)
    gain, distance = (
        float(one["seconds"] / two["seconds"]),
        float(np.abs(one["weights"] - two["weights"]).max()),
    )

    def described(run: dict[str, np.ndarray]) -> str:
        each_worker = " + ".join(f"{seconds:.2f}" for seconds in run["cpu_seconds"])
        return f"{run['seconds']:.2f} s an epoch; CPU {each_worker} s"

    cells = {
        "Decoding: one worker on one core": described(one),
        "Two workers on two cores": described(two),
        "Largest difference of a weight": f"{distance:.1e}",
        "Gain": f"{gain:.2f}x",
        "Target": f"{TARGET_GAIN}x",
    }
    misses = [f"two workers that decode: {gain:.2f}x, under {TARGET_GAIN}x"] * (gain < TARGET_GAIN)
    misses += [f"two workers that decode: a weight differs by {distance:.1e}"] * (not distance <= TOLERANCE)
    return [Result(cells, tuple(misses))]


PARTS = {
    "launch-weights": same_weights,
    "launch-speed": second_worker,
    "launch-input": second_worker_on_input,
}
