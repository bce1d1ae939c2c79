"""Real launches, compared with the same script under `python`. Each launch covers many behaviours."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from support import namespaces

SCRIPTS = Path(__file__).parent / "scripts"
LAUNCH = (sys.executable, "-m", "tfspeed", "launch")
COMPARED = ("classifier", "sequences", "own_step", "two_heads")


@dataclass
class Ran:
    folder: Path
    output: str
    errors: str

    def results(self, name):
        """Of every worker, from the last attempt."""
        printed = (line.split("RESULT", 1) for line in self.output.splitlines() if "RESULT" in line)
        return list(
            {label: json.loads(text)[1] for label, text in printed if json.loads(text)[0] == name}.values()
        )

    @property
    def report(self):
        return json.loads((self.folder / "report.json").read_text())


def run(folder, *command, **variables):
    folder.mkdir()
    environment = {**os.environ, "TFSPEED_CACHE_DIR": str(folder / "decisions"), **variables}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=1500)
    assert done.returncode == 0, done.stderr
    return Ran(folder, done.stdout, done.stderr)


@pytest.fixture
def network():
    with namespaces.two_hosts() as made:
        yield made


@pytest.fixture
def launch(network):
    def launch(folder, *arguments, **variables):
        options = ("--json=report.json", "--budget=0")
        return run(folder, *network.inside, *LAUNCH, *options, *arguments, **variables)

    return launch


def flat(value):
    if isinstance(value, list):
        return [number for item in value for number in flat(item)]
    return [value]


def assert_same(got, expected):
    assert got.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(flat(got[name]), flat(value), atol=1e-4, err_msg=name)


def test_workers_and_devices_end_with_the_results_of_one_process(tmp_path, launch, network):
    script = SCRIPTS / "trainings.py"
    alone = run(tmp_path / "alone", sys.executable, script, *COMPARED)

    devices = launch(
        tmp_path / "devices", "--devices=3", script, "classifier", "own_step", "refused", "effects"
    )
    for name in ("classifier", "own_step"):
        assert_same(*devices.results(name), *alone.results(name))
    assert devices.report["launch"]["replicas"] == 3
    [refusals] = devices.results("refused")
    assert "its gradients differ" in refusals["SummedPenalty"][0]
    assert "its gradients differ" in refusals["MixUp"][0]
    assert "needs a fixed batch size" in refusals["FixedSize"][0]
    assert all(weights_untouched for _, weights_untouched in refusals.values())
    noisy, counted = devices.report["launch"]["calls"][-2:]
    assert (noisy["check"], noisy["unsplit_steps"], counted["unsplit_steps"]) == ("same", 0, 2)
    assert devices.results("effects") == [{"sizes": [8, 8]}]

    # Worker 1 dies in the third epoch of the second training, so the first is not trained again.
    with network.watched() as ports:
        workers = launch(tmp_path / "workers", "--workers=2", script, "unseeded", *COMPARED, KILL="1")
    assert (len(ports.listening) >= 2, ports.reached) == (bool(network.inside), set())
    for name in COMPARED:
        chiefs, others = workers.results(name)
        assert_same(chiefs, *alone.results(name))
        assert_same(others, chiefs)
    assert "worker 1 was killed by signal 9" in workers.errors
    assert all(line.startswith(("[0] ", "[1] ")) for line in workers.output.splitlines())

    part = workers.report["launch"]
    assert (part["workers"], part["replicas"], part["restarts"]) == (2, 2, 1)
    finished, resumed, *rest = part["calls"]
    assert (finished["resumed_at_epoch"], finished["steps"]) == (2, 0)
    # Early stopping has kept its count: two more epochs of 91 examples, each with a last batch of one.
    assert [resumed[key] for key in ("resumed_at_epoch", "examples", "unsplit_steps")] == [2, 182, 2]
    assert {call["check"] for call in (resumed, *rest)} == {"same"}
    assert [call["method"] for call in rest] == ["evaluate", "predict", "fit", "fit", "fit"]
    logs = [np.loadtxt(ran.folder / "log.csv", delimiter=",", skiprows=1) for ran in (workers, alone)]
    np.testing.assert_allclose(*logs, atol=1e-4)

    chiefs, others = workers.results("unseeded")
    assert chiefs == others
    assert chiefs["last counts"] == chiefs["expected"]
    assert sum(chiefs["expected"]) == 29
    splits = [line.partition("SPLIT")[2] for line in workers.output.splitlines() if "SPLIT" in line]
    assert splits == [splits[0]] * 4  # on both workers, before and after the restart


def test_a_script_keeps_its_own_multi_worker_strategy_and_keras_is_mended_for_it(tmp_path, launch, network):
    with network.watched() as ports:
        ran = launch(tmp_path / "own", "--workers=2", SCRIPTS / "own_strategy.py")
    assert not ports.reached

    x = np.linspace(-1, 1, 48).reshape(16, 3)
    rows, y, weights = np.c_[x, np.ones(16)], x.sum(1), np.zeros(4)
    for batch in [slice(0, 8), slice(8, 16)] * 2:
        weights -= 0.1 * 2 * rows[batch].T @ (rows[batch] @ weights - y[batch]) / 8
    expected = {
        "replicas": 2,
        "weights": weights.tolist(),
        "evaluated": np.mean((rows @ weights - y) ** 2),
        "predicted": (rows @ weights)[:13].tolist(),
    }
    chiefs, others = ran.results("own")
    assert_same(chiefs, expected)
    assert_same(others, expected)
    assert ran.report["launch"]["own_strategy"]
    assert all(ours != theirs for ours, theirs in zip(*ran.results("draws"), strict=True))
    assert len((ran.folder / "log.csv").read_text().splitlines()) == 1 + 2
    assert (ran.folder / "last.keras").exists()


def test_a_plan_and_a_recipe_scale_the_batch_and_the_rate(tmp_path, launch):
    (plan := tmp_path / "plan.toml").write_text(
        "version = 1\n[step]\nxla = true\n[recipe]\nbatch_size = 8\nepochs = 5"
    )
    ran = launch(
        tmp_path / "recipe",
        "--devices=2",
        "--allow=recipe",
        f"--plan={plan}",
        SCRIPTS / "trainings.py",
        "recipe",
    )
    [result] = ran.results("recipe")
    assert len(result["rates"]) == 5 * 64 / (8 * 2)
    assert result["rates"][0] < result["rates"][1] < result["rates"][-1] == pytest.approx(0.01 * 4)
    assert result["afterwards"] == pytest.approx(0.01)
    outcomes = {
        each["rewrite"]: each["outcome"] for each in ran.report["decisions"] if each["pipeline"] is None
    }
    assert outcomes == {"xla": "declined", "recipe": "kept"}


def test_the_data_service_gives_every_example_once_and_no_port_is_open_to_the_network(
    tmp_path, launch, network
):
    options = ("--input-workers=2", "--allow=reorder", "--budget=600")
    with network.watched() as ports:
        ran = launch(tmp_path / "served", *options, SCRIPTS / "served.py", *network.neighbour)
    [result] = ran.results("served")
    assert [sorted(order) for order in result["orders"]] == [list(range(37))] * 2
    assert result["orders"][0] != result["orders"][1]
    assert result["sizes"] == [8, 8, 8, 8, 5] * 2
    assert [d["outcome"] for d in ran.report["decisions"] if d["rewrite"] == "data-service"] == ["kept"]

    if not network.inside:
        pytest.skip("the ports were not tried, since no network namespace can be made here")
    # The script reaches the host that it names, and the port that it opens itself is its own affair.
    [scripts] = ran.results("network")
    assert (scripts["download"], ports.reached) == ("weights", {scripts["port"]})
    assert len(ports.listening - ports.reached) == 1 + 2  # the dispatcher and its workers
