import contextlib
import gc
import importlib
import importlib.util
import sys
import traceback
from importlib.machinery import ModuleSpec, SourceFileLoader

import pytest
from support import forking
from support.frameworks import environment

from tfspeed.internals.imports import after_import, collector_paused


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes importable modules, whose names must start with `sample`."""
    monkeypatch.syspath_prepend(tmp_path)

    def write(name, source):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source)
        importlib.invalidate_caches()

    yield write
    for name in [name for name in sys.modules if name.startswith("sample")]:
        del sys.modules[name]


def test_callbacks_run_once_in_order_when_the_module_is_complete(write):
    write("sample.py", "LAST = 1")
    calls = []
    after_import("sample", lambda: calls.append(sys.modules["sample"].LAST))
    after_import("sample", lambda: calls.append(2))
    assert importlib.util.find_spec("sample") is not None
    assert "sample" not in sys.modules
    assert calls == []
    importlib.import_module("sample")
    del sys.modules["sample"]
    importlib.import_module("sample")
    assert calls == [1, 2]


@pytest.mark.parametrize("fails", [False, True])
def test_the_collector_rests_only_during_the_import(write, fails):
    gc.unfreeze()  # as in a program that has not taken charge of the collector
    write("sample.py", f"import gc, sys\nsys.modules['sample_seen'] = gc.isenabled()\nassert {not fails}")
    after_import("sample", lambda: None, collector_paused())
    with pytest.raises(AssertionError) if fails else contextlib.nullcontext():
        importlib.import_module("sample")
    assert (sys.modules["sample_seen"], gc.isenabled(), gc.get_freeze_count()) == (False, True, 0)
    write("sample.py", "")
    importlib.import_module("sample")


@pytest.mark.parametrize("resident", [0, 1 << 40])
def test_a_library_is_left_out_of_collections_unless_the_script_holds_much(resident, monkeypatch):
    monkeypatch.setattr("tfspeed.internals.imports._resident_bytes", lambda: resident)
    gc.unfreeze()
    with contextlib.ExitStack() as session:
        with collector_paused(session):
            pass
        assert bool(gc.get_freeze_count()) == (not resident)
    assert (gc.isenabled(), gc.get_freeze_count()) == (True, 0)


def test_a_collector_that_the_script_turned_off_stays_off():
    gc.disable()
    try:
        with collector_paused():
            pass
        assert not gc.isenabled()
    finally:
        gc.enable()


def test_a_module_that_is_already_there_calls_back_at_once():
    calls = []
    after_import("traceback", lambda: calls.append(1))
    assert calls == [1]


def test_nothing_is_left_behind(write):
    write("sample.py", "LOADER = __loader__")
    finders = list(sys.meta_path)
    after_import("sample", lambda: None)
    module = importlib.import_module("sample")
    assert type(module.__spec__) is ModuleSpec
    assert type(module.LOADER) is SourceFileLoader
    assert module.LOADER is module.__spec__.loader
    assert sys.meta_path == finders


def test_a_failed_import_shows_no_frame_of_ours_and_keeps_the_callback(write):
    write("sample.py", "1 / 0")
    calls = []
    after_import("sample", lambda: calls.append(1))
    with pytest.raises(ZeroDivisionError) as caught:
        __import__("sample")
    assert [frame.name for frame in traceback.extract_tb(caught.tb)][1:] == ["<module>"]
    assert calls == []
    write("sample.py", "MENDED = True")
    importlib.import_module("sample")
    assert calls == [1]


def test_a_submodule_is_reachable_through_its_parent(write):
    write("sample/__init__.py", "")
    write("sample/part.py", "LAST = 1")
    calls = []
    after_import("sample.part", lambda: calls.append(sys.modules["sample"].part.LAST))
    importlib.import_module("sample.part")
    assert calls == [1]


@pytest.mark.parametrize("first", ["sample_a", "sample_b"])
def test_nested_calls_wait_for_both_of_two_modules_that_import_each_other(write, first):
    write("sample_a.py", "import sample_b\nLAST = 'a'")
    write("sample_b.py", "import sample_a\nLAST = 'b'")
    calls = []

    def both():
        calls.append(sys.modules["sample_a"].LAST + sys.modules["sample_b"].LAST)

    after_import("sample_a", lambda: after_import("sample_b", both))
    importlib.import_module(first)
    assert calls == ["ab"]


@pytest.mark.parametrize("statement", ["import keras", "import tensorflow as tf; tf.keras.Model"])
def test_tensorflow_and_keras_come_in_either_order_and_without_jax(statement):
    source = f"""
import sys, tfspeed
from tfspeed.internals.imports import after_import
tfspeed.enable(quiet=True)
def both():
    import keras, tensorflow
    print(keras.Model.__name__, tensorflow.data.Dataset.__name__)
after_import("tensorflow", lambda: after_import("keras", both))
{statement}
print("jax" in sys.modules)
"""
    variables = {**environment("jax"), "KERAS_BACKEND": "tensorflow"}
    done = forking.run([sys.executable, "-c", source], env=variables, imported=())
    assert done.stdout == "Model DatasetV2\nFalse\n", done.stderr
