"""The command around a script. tests/session/test_execute.py has the finer comparisons with Python."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

COMMAND = Path(sysconfig.get_path("scripts")) / "tfspeed"


@pytest.fixture
def call(tmp_path):
    """Writes train.py and runs a command beside it: its exit code, output and errors."""

    def call(source, *command):
        (tmp_path / "train.py").write_text(source)
        environment = {**os.environ, "TFSPEED_CACHE_DIR": str(tmp_path / "decisions")}
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300
        )
        return done.returncode, done.stdout, done.stderr

    return call


@pytest.mark.parametrize(
    "launcher", [[COMMAND], [sys.executable, "-m", "tfspeed"]], ids=["command", "module"]
)
@pytest.mark.parametrize("program", [["train.py"], ["-m", "train"]], ids=" ".join)
def test_everything_after_the_script_belongs_to_the_script(call, tmp_path, launcher, program):
    source = "import sys; print(sys.argv, sys.path, sys.excepthook)"
    arguments = ["--help", "--json", "mine.json", "--", "-m", "--budget=x", "", "--"]
    got = call(source, *launcher, "run", "--quiet", *program, *arguments)
    assert got == call(source, sys.executable, *program, *arguments)
    assert str(arguments)[1:] in got[1]
    assert not (tmp_path / "mine.json").exists()


@pytest.mark.parametrize(
    ("source", "code"),
    [
        ("raise SystemExit(5)", 5),
        ("raise EOFError", 1),
        ("raise BrokenPipeError(32, 'Broken pipe')", 1),
        ("raise KeyboardInterrupt", -signal.SIGINT),
    ],
)
def test_the_scripts_ending_is_not_taken_for_the_commands(call, source, code):
    expected = call(source, sys.executable, "train.py")
    assert call(source, COMMAND, "run", "--quiet", "train.py") == expected
    assert call(source, COMMAND, "run", "--json", "report.json", "train.py")[0] == code


def test_the_script_can_set_up_its_environment_before_any_library_reads_it(call):
    source = "import sys; print(sys.modules.keys() & {'tensorflow', 'keras', 'numpy'})"
    assert call(source, COMMAND, "run", "train.py")[:2] == (0, "set()\n")


def test_the_json_lands_where_it_was_asked_for_after_the_script_changes_folder(call, tmp_path):
    source = "import os; os.mkdir('elsewhere'); os.chdir('elsewhere')"
    assert call(source, COMMAND, "run", "--json", "report.json", "train.py")[:2] == (0, "")
    report = json.loads((tmp_path / "report.json").read_text())
    assert report.keys() >= {"version", "bottleneck", "findings", "decisions", "search_seconds"}


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("--budget -1", "budget"),
        ("--budget nan", "budget"),
        ("--budget soon", "budget"),
        ("--allow reorder,anything", "anything"),
        ("--allow anything --allow reorder", "anything"),
        ("--skip everything", "everything"),
        ("--json absent/report.json", "does not exist"),
        ("--json .", "is a folder"),
        ("--fast", "--fast"),
    ],
)
def test_a_bad_option_stops_before_the_script_starts(call, options, named):
    code, out, err = call("print('started')", COMMAND, "run", *options.split(), "train.py")
    assert (code, out) == (2, "")
    assert named in err
    assert "Traceback" not in err


@pytest.mark.parametrize(
    ("arguments", "named"), [("", "SCRIPT"), ("-m", "SCRIPT"), ("absent.py", "absent.py")]
)
def test_a_missing_script_is_a_usage_error(call, arguments, named):
    code, _, err = call("", COMMAND, "run", *arguments.split())
    assert code == 2
    assert named in err.splitlines()[-1]


@pytest.mark.skipif(sys.platform != "linux", reason="Only there is the teardown ever spared.")
def test_parsing_the_options_loads_nothing_that_needs_a_teardown(call):
    source = "from tfspeed.internals import teardown; print(teardown.may_be_noticed(at_exit=False))"
    assert call(source, COMMAND, "run", "--json", "report.json", "train.py")[:2] == (0, "False\n")
