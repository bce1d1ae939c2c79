"""A library's import that is put off until it is used."""

import builtins
import importlib
import sys

import pytest

from tfspeed.internals.deferred_imports import defer_seldom_used

LIBRARY = "import heavy.plots as plots\nfrom heavy import sounds\nfrom heavy.sounds import play\nimport light"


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
