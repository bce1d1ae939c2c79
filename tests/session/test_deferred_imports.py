"""A library's import that is put off until it is used."""

import builtins
import importlib
import subprocess
import sys

import pytest
from support.frameworks import environment

from tfspeed.internals.deferred_imports import defer_seldom_used

LIBRARY = "import heavy.plots as plots\nfrom heavy import sounds\nfrom heavy.sounds import play\nimport light"
SEEDING = """
import sys, http, numpy as np
from tfspeed.internals.deferred_imports import defer_seldom_used
if sys.argv[1] == "deferred":
    defer_seldom_used({{"library": "jax"}})
{steps}
print(np.random.random(), http.server.__name__)
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    (tmp_path / "heavy").mkdir()
    files = {"heavy/__init__": "", "heavy/plots": "WORD = 'plot'", "heavy/sounds": "play = str.upper"}
    for name, source in {**files, "light": "", "library": LIBRARY}.items():
        (tmp_path / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    before = builtins.__import__
    undo = defer_seldom_used({"library": "heavy", "never_imported": "heavy"})
    yield importlib.import_module("library")
    undo()
    assert builtins.__import__ is before
    for name in ("library", "light", "heavy", "heavy.plots", "heavy.sounds"):
        sys.modules.pop(name, None)


def test_the_package_is_imported_when_the_library_uses_it(library):
    assert sys.modules.keys() & {"heavy", "light"} == {"light"}
    assert (library.play("a"), library.sounds.play("b"), library.plots.WORD) == ("A", "B", "plot")


def test_a_script_still_finds_the_submodule_that_the_library_imports(library):
    assert importlib.import_module("heavy").plots.WORD == "plot"


def test_a_script_can_import_that_submodule_itself(library):
    assert importlib.import_module("heavy.plots") is sys.modules["heavy"].plots


@pytest.mark.parametrize(
    "steps", ["np.random.seed(0); import library", "import library; np.random.seed(0); import jax"]
)
def test_a_script_draws_the_same_numbers_and_finds_what_jax_brings_along(tmp_path, steps):
    (tmp_path / "library.py").write_text("import jax")
    (script := tmp_path / "script.py").write_text(SEEDING.format(steps=steps))
    deferred, as_written = (
        subprocess.check_output([sys.executable, script, way], env=environment("jax"), timeout=300)
        for way in ("deferred", "as written")
    )
    assert deferred == as_written
