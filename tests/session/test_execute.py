"""Each test runs one program twice, under real Python and under `execute`, and compares all that shows."""

import os
import py_compile
import signal
import subprocess
import sys
import textwrap
import zipfile

import pytest

# Like the real command, the launcher has imported modules of its own and leaves an exit handler.
LAUNCHER = """
import atexit, collections, json, multiprocessing, random, sys
import rich.text, typer
from tfspeed.session.execute import Program, execute

is_module = sys.argv[1] == "-m"
target, *arguments = sys.argv[1 + is_module :]
execute(
    Program(target, tuple(arguments), is_module),
    lambda: atexit.register(collections.namedtuple, "Row", "cell"),
)
"""

DESCRIBE = """
import sys
print(sys.argv, sys.orig_argv[1:], sys.path, sorted(globals()), sep="\\n")
print(__name__, __file__, __package__, __doc__, __builtins__, globals().get("__cached__"))
print(getattr(__loader__, "__name__", type(__loader__)), getattr(__loader__, "path", None))
print(__spec__ and (__spec__.name, __spec__.origin), vars(sys.modules["__main__"]) is globals())
"""


class Project:
    def __init__(self, root):
        self.folder = root / "project"
        self.folder.mkdir()
        self.launcher = root / "launcher.py"
        self.launcher.write_text(LAUNCHER)

    def write(self, name, source):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(source if isinstance(source, bytes) else textwrap.dedent(source).encode())
        return path

    def python(self, *command, stdin="", **environment):
        done = subprocess.run(
            [sys.executable, *command],
            cwd=self.folder,
            env={**os.environ, "PYTHONUTF8": "1", **environment},
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            timeout=120,
        )
        return done.returncode, done.stdout, done.stderr

    def same(self, *command, **options):
        """The exit code, output and errors, which must be those of real Python."""
        expected = self.python(*command, **options)
        assert self.python(self.launcher, *command, **options) == expected
        return expected


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.mark.parametrize(
    "command",
    [
        ["jobs/train.py"],
        ["./jobs/../jobs/train.py", "--help", "--", "", "two words", "-m"],
        ["link.py"],
        ["compiled.pyc"],
        ["jobs", "a"],
        ["jobs/"],
        ["."],
        ["jobs.zip", "a"],
        ["-m", "jobs.train", "--help"],
        ["-m", "jobs", "a"],
    ],
    ids=" ".join,
)
def test_the_program_finds_the_interpreter_as_python_leaves_it(project, command):
    train = project.write("jobs/train.py", DESCRIBE)
    project.write("jobs/__init__.py", "import sys; print(sys.argv)")
    project.write("jobs/__main__.py", DESCRIBE)
    project.write("__main__.py", DESCRIBE)
    (project.folder / "link.py").symlink_to(train)
    py_compile.compile(train, project.folder / "compiled.pyc")
    with zipfile.ZipFile(project.folder / "jobs.zip", "w") as archive:
        archive.writestr("__main__.py", DESCRIBE)
    code, out, _ = project.same(*command)
    assert code == 0
    assert out.endswith("True\n")


def test_a_dash_reads_the_program_from_standard_input(project):
    assert project.same("-", "a", stdin=DESCRIBE)[1].startswith("['-', 'a']")


@pytest.mark.parametrize(("command", "code"), [("jobs/train.py", 0), ("jobs", 0), ("-m jobs.train", 1)])
def test_a_safe_path_keeps_the_scripts_folder_off_the_path(project, command, code):
    project.write("jobs/train.py", DESCRIBE)
    project.write("jobs/__main__.py", DESCRIBE)
    assert project.same(*command.split(), PYTHONSAFEPATH="1")[0] == code


@pytest.mark.parametrize(
    "source",
    [
        "print('é')".encode(),
        "print('é')".encode("utf-8-sig"),
        "# coding: latin-1\nprint('é')".encode("latin-1"),
        "if True:\r\n    print('é')\r\n".encode(),
    ],
    ids=["utf-8", "byte order mark", "coding line", "carriage returns"],
)
def test_source_encodings(project, source):
    project.write("train.py", source)
    assert project.same("train.py") == (0, "é\n", "")


@pytest.mark.parametrize("command", ["train.py", "-m train"])
@pytest.mark.parametrize(
    ("source", "shown"),
    [
        ("def f():\n    1 / 0\nf()\n", "ZeroDivisionError"),
        ("try:\n    {}[1]\nexcept KeyError as e:\n    raise ValueError from e\n", "direct cause"),
        ("import no_such_module\n", "ModuleNotFoundError"),
        ("print('never')\nx = = 1\n", "SyntaxError"),
        ("import sys\nsys.excepthook = lambda *_: [][0]\n1 / 0\n", "Error in sys.excepthook"),
    ],
    ids=["nested", "chained", "import", "syntax", "broken hook"],
)
def test_a_traceback_has_none_of_our_frames(project, command, source, shown):
    project.write("train.py", source)
    code, _, err = project.same(*command.split())
    assert code == 1
    assert shown in err


def test_the_scripts_exception_hook_gets_the_scripts_frames(project):
    project.write(
        "train.py",
        """
        import atexit, sys, traceback
        def hook(kind, error, frames):
            print([frame.name for frame in traceback.extract_tb(frames)], frames is error.__traceback__)
            sys.exit(7)
        sys.excepthook = hook
        atexit.register(lambda: print(sys.excepthook is hook, len(traceback.extract_tb(sys.last_traceback))))
        raise ValueError
        """,
    )
    assert project.same("train.py") == (7, "['<module>'] True\nTrue 1\n", "")


@pytest.mark.parametrize(
    ("value", "code", "err"), [("", 0, ""), ("3", 3, ""), ("-1", 255, ""), ("'no data'", 1, "no data\n")]
)
def test_exit_codes(project, value, code, err):
    project.write("train.py", f"import sys; sys.exit({value})")
    assert project.same("train.py") == (code, "", err)


def test_a_missing_script_gets_pythons_message_and_code(project):
    expected, got = project.python("absent.py"), project.python(project.launcher, "absent.py")
    assert got[0] == expected[0] == 2
    assert got[2] == expected[2].replace(sys.executable, "tfspeed")


@pytest.mark.parametrize("command", ["-m absent", "-m empty", "empty"])
def test_a_module_that_cannot_be_run(project, command):
    project.write("empty/__init__.py", "")
    assert project.same(*command.split())[0] == 1


@pytest.mark.parametrize("command", ["train.py", "-m train"])
def test_ctrl_c_cleans_up_and_dies_by_the_signal(project, command):
    project.write(
        "train.py",
        """
        import atexit, signal
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
        atexit.register(print, "saved")
        signal.raise_signal(signal.SIGINT)
        """,
    )
    code, out, err = project.same(*command.split())
    assert (code, out) == (-signal.SIGINT, "saved\n")
    assert err.endswith("KeyboardInterrupt\n")


def test_threads_then_exit_handlers_then_finalizers_see_the_scripts_globals(project):
    project.write(
        "train.py",
        """
        import atexit, sys, threading
        word = "alive"
        class Last:
            def __del__(self):
                print("finalizer", word)
        def work():
            threading.main_thread().join()
            print("thread", word)
        last = Last()
        atexit.register(lambda: print("handler", sys.modules["__main__"].word))
        threading.Thread(target=work).start()
        print("main")
        """,
    )
    assert project.same("train.py")[1] == "main\nthread alive\nhandler alive\nfinalizer alive\n"


@pytest.mark.parametrize("command", ["train.py", "-m train"])
def test_the_scripts_classes_pickle_and_reach_spawned_workers(project, command):
    project.write(
        "train.py",
        """
        import dataclasses, multiprocessing, pickle
        @dataclasses.dataclass
        class Rate:
            value: int
        def double(rate):
            return Rate(rate.value * 2)
        if __name__ == "__main__":
            print(pickle.loads(pickle.dumps(Rate(1))) == Rate(1))
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply_async(double, [Rate(2)]).get(60) == Rate(4))
        """,
    )
    assert project.same(*command.split()) == (0, "True\nTrue\n", "")


def test_the_scripts_own_modules_win_over_those_that_we_imported(project):
    for name in ("typer.py", "random.py", "rich/__init__.py", "rich/text.py", "os.py", "encodings.py"):
        project.write(f"jobs/{name}", "MINE = True")
    project.write("jobs/json/notes.txt", "a folder of data is not a package")
    project.write(
        "jobs/train.py",
        """
        import encodings, json, os, random, rich.text, typer
        print([m.__name__ for m in (encodings, json, os, random, rich.text, typer) if hasattr(m, "MINE")])
        """,
    )
    assert project.same("jobs/train.py")[1] == "['random', 'rich.text', 'typer']\n"
