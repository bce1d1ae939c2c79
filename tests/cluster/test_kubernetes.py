import json
import re

import kubernetes_validate
import pytest
import typer
import yaml

from tfspeed.cli.commands import app
from tfspeed.cluster.job import Task
from tfspeed.cluster.launcher.rank import find_rank

AWKWARD = ["1e-3", "y", "no", "$(HOME)", "$$", "a: b", "#x", "two\nlines", "数据 😀", "", "--"]


@pytest.fixture
def manifests(capsys):
    def printed(*arguments):
        typer.main.get_command(app).main(
            ["launch", "--kubernetes", *arguments], obj=[], standalone_mode=False
        )
        text = capsys.readouterr().out
        return text, {document["kind"]: document for document in yaml.safe_load_all(text)}

    return printed


def expanded(text, variables):
    """As Kubernetes does it."""
    return re.sub(
        r"\$\$|\$\((\w+)\)", lambda found: variables.get(found[1], found[0]) if found[1] else "$", text
    )


@pytest.mark.parametrize("version", ["1.28", "1.34"])
def test_the_manifests_fit_the_schema(manifests, version):
    _, documents = manifests(
        "--workers=3", "--devices=2", "--image=registry.example/team/train:1", "train.py"
    )
    assert list(documents) == ["NetworkPolicy", "Service", "Job"]
    for document in documents.values():
        kubernetes_validate.validate(document, version, strict=True)


def test_each_pod_finds_its_place_and_only_the_jobs_pods_reach_it(manifests):
    _, documents = manifests("--workers=3", "--devices=2", "jobs/My_Träining (2).py")
    job, service, policy = (documents[kind]["spec"] for kind in ("Job", "Service", "NetworkPolicy"))
    name, labels = documents["Job"]["metadata"]["name"], job["template"]["metadata"]["labels"]
    assert name == job["template"]["spec"]["subdomain"] == documents["Service"]["metadata"]["name"]
    assert re.fullmatch(r"[a-z]([-a-z0-9]*[a-z0-9])?", name)
    assert (job["completionMode"], job["completions"], job["parallelism"]) == ("Indexed", 3, 3)
    assert (service["clusterIP"], service["selector"]) == ("None", labels)
    [rule] = policy["ingress"]
    assert (
        [policy["podSelector"]] == [each["podSelector"] for each in rule["from"]] == [{"matchLabels": labels}]
    )

    [container] = job["template"]["spec"]["containers"]
    index, config = container["env"]
    task = find_rank({"TF_CONFIG": expanded(config["value"], {index["name"]: "2"})})
    assert task == Task(2, 3, f"{name}-0.{name}:{rule['ports'][0]['port']}", on_one_host=False)
    assert container["resources"] == {"limits": {"nvidia.com/gpu": "2"}}


def test_a_pod_runs_the_same_job_with_its_arguments_as_typed(manifests):
    text, documents = manifests(
        "--allow=Recipe", "--restarts=0", "--backup=/data/b", "-m", "pkg.train", *AWKWARD
    )
    [container] = documents["Job"]["spec"]["template"]["spec"]["containers"]
    arguments = [expanded(word, {"HOME": "/root"}) for word in container["args"]]
    parsed = typer.main.get_command(app).commands["launch"].make_context("launch", arguments).params
    assert (parsed["script"], list(parsed["arguments"]), parsed["is_module"]) == ("pkg.train", AWKWARD, True)
    assert (list(parsed["allow"]), parsed["restarts"], str(parsed["backup"])) == (["recipe"], 0, "/data/b")
    # Kubernetes's reader would take these for a number and a boolean.
    assert all(f"- {json.dumps(word)}\n" in text for word in ("1e-3", "y"))
