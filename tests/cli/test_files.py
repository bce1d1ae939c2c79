"""No output takes the place of an input, of another output, or of anything but an earlier output."""

import os

import pytest
import typer
from typer.testing import CliRunner

from tfspeed.cli.commands import app
from tfspeed.cli.files import OutputChecker
from tfspeed.report.record import Report

THEIRS = {
    "train.py": "print(1)\n",
    "package/__init__.py": "",
    "data.csv": "a,b\n1,2\n",
    "config.json": '{"rate": 0.1}',
    "lines.json": '{"a": 1}\n{"a": 2}\n',
    "commented.json": "// the rate\n{}\n",
    "index.html": "<html><body>Results</body></html>",
    "model.keras": "PK",
    "other.keras": "PK",
    "data.npz": "PK",
    "empty": "",
    "plan.toml": "version = 1\n",
    "plan.toml.old": "my notes",
    "out/keep": "",
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name, text in THEIRS.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    Report().save(tmp_path / "earlier.json")
    (tmp_path / "soft").symlink_to("earlier.json")
    (tmp_path / "hard").hardlink_to(tmp_path / "earlier.json")
    (tmp_path / "loop").symlink_to("loop")
    os.mkfifo(tmp_path / "pipe")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run --report train.py train.py", "own files"),
        ("run --report package/../train.py train.py", "own files"),
        ("run --json train.py -m train", "own files"),
        ("run --json empty empty", "own files"),
        ("run --json plan.toml --plan plan.toml train.py", "own files"),
        ("run --json soft train.py earlier.json", "own files"),
        ("run --json hard train.py --compare=a.json,earlier.json", "own files"),
        ("run --json new.json train.py --results new.json", "own files"),
        ("run --json package/__init__.py -m package.train", "not a JSON report"),
        ("run --report train.py other.py", "not a report page"),
        ("run --report index.html train.py", "not a report page"),
        ("run --report earlier.json train.py", "not a report page"),
        ("run --json data.csv train.py", "not a JSON report"),
        ("run --json config.json train.py", "not a JSON report"),
        ("run --json lines.json train.py", "not a JSON report"),
        ("run --json commented.json train.py", "not a JSON report"),
        ("run --csv data.csv train.py", "not a table of samples"),
        ("run --json new --csv out/../new train.py", "named twice"),
        ("run --json pipe train.py", "a pipe or a device"),
        ("run --json /dev/null train.py", "a pipe or a device"),
        ("run --json loop train.py", "leads nowhere"),
        ("profile --json train.py train.py", "own files"),
        ("profile --json new --trace new train.py", "own files"),
        ("tune --plan empty train.py empty", "own files"),
        ("tune --plan plan.toml train.py", "plan.toml.old exists and is not a plan"),
        ("tune --plan new --report new train.py", "named twice"),
        ("launch --report train.py train.py", "own files"),
        ("watch --csv empty -- sort empty", "own files"),
        ("doctor --json data.csv", "not a JSON report"),
        ("demo --report train.py", "not a report page"),
        ("pack data.csv out --json data.csv", "own files"),
        ("pack data.csv out --json out/manifest.json", "own files"),
        ("pack data.csv new --json new", "own files"),
        ("compress model.keras --data data.npz -o model.keras", "own files"),
        ("compress model.keras --data data.npz -o other.keras", "not a LiteRT file"),
        ("compress model.keras --data data.npz -o new --json new", "named twice"),
    ],
)
def test_a_slip_is_refused_before_any_work(folder, command, message):
    done = CliRunner().invoke(app, command.split(), obj=[])
    assert (done.exit_code, message in " ".join(done.output.split())) == (2, True), done.output
    assert {name: (folder / name).read_text() for name in THEIRS} == THEIRS


@pytest.mark.parametrize("name", ["earlier.json", "hard", "empty", "cut.json", "new"])
def test_an_earlier_or_a_damaged_report_is_replaced(folder, name):
    (folder / "cut.json").write_text((folder / "earlier.json").read_text()[:40])
    assert OutputChecker(["train.py"]).reports(folder / name, None, True).deliver(Report(bottleneck="model"))
    assert '"bottleneck": "model"' in (folder / name).read_text()


def test_an_earlier_page_is_replaced_whatever_its_name(folder):
    for _ in range(2):
        assert OutputChecker().reports(None, folder / "page", True).deliver(Report())


def test_a_link_stays_and_its_file_is_written(folder):
    (folder / "link").symlink_to("out.json")
    assert OutputChecker().reports(folder / "link", None, True).deliver(Report())
    assert (folder / "link").is_symlink()
    assert '"version"' in (folder / "out.json").read_text()


def test_what_the_script_saves_under_the_reports_name_stays(folder, capsys):
    outputs = OutputChecker().reports(folder / "results.json", None, True)
    (folder / "results.json").write_text('{"accuracy": 0.9}')
    assert not outputs.deliver(Report())
    assert (folder / "results.json").read_text() == '{"accuracy": 0.9}'
    assert "could not save" in capsys.readouterr().err


def test_the_file_that_takes_the_commands_output_is_not_replaced(capfd):
    with pytest.raises(typer.BadParameter, match="this command's output"):
        OutputChecker().samples("/dev/stdout")
