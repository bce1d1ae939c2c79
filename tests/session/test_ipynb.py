"""`tfspeed run` on a notebook file."""

import json
import os
import subprocess
import sys

import pytest

from tfspeed import place
from tfspeed.refusal import Refusal
from tfspeed.session.ipynb import reading, running


def notebook(*cells, **metadata):
    made = [each if isinstance(each, dict) else code(each) for each in cells]
    return json.dumps({"cells": made, "metadata": metadata, "nbformat": 4, "nbformat_minor": 5})


def code(source, *tags):
    return {"cell_type": "code", "source": source.splitlines(keepends=True), "metadata": {"tags": list(tags)}}


def test_the_cells_run_in_order_with_their_magics_until_one_fails(tmp_path):
    (folder := tmp_path / "work").mkdir()
    (folder / "beside.py").write_text("WORD = 'beside'")
    cells = (
        {"cell_type": "markdown", "source": ["# Title"]},
        "%matplotlib widget\n%load_ext autoreload\n%config InlineBackend.figure_format = 'retina'\n%env N=2",
        "",
        "import asyncio, inspect, os, sys, beside, tfspeed\n"
        "word = beside.WORD\nfiles = !ls *.py\n!echo {word}",
        "%load_ext tfspeed\nwith tfspeed.enable(budget=1) as session:\n    await asyncio.sleep(0)",
        code("print('skipped')", "skip-execution"),
        code("1 / 0", "raises-exception"),
        "%%time\n\nhere = sys._getframe()\n"
        "timed = tfspeed.place.describe(here.f_code.co_filename, here.f_lineno)",
        "\n\ndef fail():\n    raise KeyError('lost')\ndisplay([files, timed, os.environ['N'], sys.argv[1:]])",
        "print(inspect.getsource(fail).split()[1], session is tfspeed.enable())\nfail()",
        "print('too far')",
    )
    (folder / "job.ipynb").write_text(notebook(*cells), encoding="utf-8-sig")
    done = subprocess.run(
        [sys.executable, "-m", "tfspeed", "run", "work/job.ipynb", "--fast"],
        cwd=tmp_path,
        env={**os.environ, "IPYTHONDIR": str(tmp_path / "ipython")},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 1
    lines = done.stdout.splitlines()
    assert "beside" in lines
    assert lines[-2:] == ["[['beside.py'], 'cell 5, line 4', '2', ['--fast']]", "fail(): True"]
    assert "skipped" not in lines
    assert "ZeroDivisionError" in done.stderr
    assert "enable() changes nothing here" in done.stderr
    assert 'job.ipynb, cell 6", line 4, in fail\n    raise KeyError' in done.stderr
    assert "running.py" not in done.stderr


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "the file is empty"),
        ("print(1)", "it is not JSON"),
        ("[]", "no list of cells"),
        ('{"cells": [\n<<<<<<< HEAD\n', "merge conflict"),
        ("version https://git-lfs", "Git LFS"),
        ('{"worksheets": []}', "format 3"),
        ('{"cells": [{"cell_type": "Code"}]}', "entry 1 of its cells is no cell"),
        ('{"cells": [3]}', "entry 1 of its cells is no cell"),
        ('{"cells": [{"cell_type": "code", "source": [1]}]}', "no source text"),
        (notebook({"cell_type": "markdown", "source": "x"}, " \n"), "no code to run"),
        (notebook("x <- 1", kernelspec={"language": "R"}), "written in R"),
    ],
)
def test_a_notebook_that_cannot_run_is_refused_with_the_cause(content, cause):
    with pytest.raises(Refusal, match=cause):
        reading.code_cells("a.ipynb", content.encode())


def test_without_ipython_only_a_magic_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "IPython", None)
    plain, magic = reading.code_cells("a.ipynb", notebook("x = 5 % 2", "x\n!ls").encode())
    assert running.runnable([plain]) == [plain]
    with pytest.raises(Refusal, match=r"cell 2, line 2 needs IPython"):
        running.runnable([plain, magic])
    assert place.describe(magic.file, 2) == "cell 2, line 2"
