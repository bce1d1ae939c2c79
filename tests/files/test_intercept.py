"""The layer that hands a script's file calls to a policy."""

import builtins
import importlib
import importlib.util
import inspect
import io
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter
from os import remove
from pathlib import Path

import pytest

from tfspeed.files import table
from tfspeed.files.intercept import Bypass, audit, intercept
from tfspeed.files.table import FileFunction


@pytest.fixture
def install(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def install(handlers, functions=table.PYTHON, everywhere=False, bypass=None):
        request.addfinalizer(undo := intercept(functions, handlers, everywhere, bypass))
        return undo

    return install


def test_each_row_names_a_function_and_the_places_of_its_paths():
    for row in table.LIBRARIES + table.TENSORFLOW + table.WHOLE_CHANGES:
        if importlib.util.find_spec(row.library.partition(".")[0]) is None:
            continue
        importlib.import_module(row.library)
        function = attrgetter(row.name)(sys.modules[row.module])
        if inspect.isfunction(function):
            names = list(inspect.signature(function).parameters)
            assert [names[at] for at, _, _ in row.paths] == [keyword for _, keyword, _ in row.paths], row


@pytest.mark.parametrize("everywhere", [False, True])
def test_a_handler_sees_each_call_once_and_can_change_its_path_until_it_is_undone(install, everywhere):
    seen, before = [], (builtins.open, io.open)

    def redirect(call):
        seen.append((os.fspath(*call.paths), call.mode, call.writes))
        return call.proceed("other")

    undo = install({"open": redirect}, everywhere=everywhere)
    Path("first").write_text("text")
    with open(mode="rb", file="second") as file:
        assert file.read() == b"text"
    undo()
    assert seen == [("first", "w", True), ("second", "rb", False)]
    assert (os.listdir(), builtins.open, io.open) == (["other"], *before)


@pytest.mark.parametrize("everywhere", [False, True])
def test_a_name_that_was_imported_earlier_is_reached_only_if_asked(install, everywhere):
    Path("file").touch()
    install({"remove": lambda call: None}, everywhere=everywhere)
    remove("file")
    assert Path("file").exists() == everywhere


def test_each_path_comes_with_its_own_folders_descriptor(install):
    undo = install({"move": lambda call: (call.paths, call.dir_fds)})
    seen = os.rename("a", dst="b", dst_dir_fd=7)
    undo()
    assert seen == (["a", "b"], [None, 7])


def test_a_bypass_holds_for_its_own_thread_only(install):
    install({"mkdir": lambda call: None}, bypass=(bypass := Bypass()))
    with bypass, ThreadPoolExecutor() as pool:
        with bypass:
            os.mkdir("inner")
        os.mkdir("outer")
        pool.submit(os.mkdir, "other thread").result()
    os.mkdir("afterwards")
    assert sorted(os.listdir()) == ["inner", "outer"]


@pytest.mark.parametrize("is_undone", [False, True])
def test_a_library_is_patched_when_it_is_imported(install, tmp_path, monkeypatch, is_undone):
    name = f"sample_saver_{is_undone}"
    (tmp_path / f"{name}.py").write_text("def save(path):\n    return path")
    monkeypatch.syspath_prepend(tmp_path)
    rows = [FileFunction(name, each, "access", ((0, "path", "write"),)) for each in ("save", "Gone.save")]
    undo = install({"access": lambda call: call.proceed("other")}, rows)
    if is_undone:
        undo()
    assert importlib.import_module(name).save("given") == ("given" if is_undone else "other")


def test_a_missing_function_that_a_policy_needs_is_an_error():
    with pytest.raises(AttributeError):
        intercept([FileFunction("os", "erase", "remove", ())], {"remove": print}, everywhere=True)


def test_the_audit_reports_the_files_that_no_handler_has_seen(install):
    install({"open": lambda call: call.proceed()})
    opened = []
    undo = audit(["open"], lambda event, arguments: opened.append(arguments[0]))
    open("intercepted", "w").close()
    io.FileIO("raw", "w").close()
    undo()
    io.FileIO("afterwards", "w").close()
    assert opened == ["raw"]
