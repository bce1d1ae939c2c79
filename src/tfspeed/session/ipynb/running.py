"""Run a notebook's cells in this process, one after another. IPython, if installed, carries out magics."""

import ast
import importlib.util
import inspect
import linecache
import os
import sys
import traceback
from collections.abc import Sequence
from types import CodeType, ModuleType
from typing import Any

from tfspeed.internals.frames import without_our_frames
from tfspeed.refusal import Refusal
from tfspeed.session.ipynb.reading import Cell
from tfspeed.session.ipynb.timed_cells import name_timed_code


def runnable(cells: list[Cell]) -> list[Cell]:
    """Return the cells. Refuse them now, and not hours later, if one needs an IPython that is missing."""
    for cell in [] if _has_ipython() else cells:
        try:
            compile_cell(None, cell.source, cell.file, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        except SyntaxError as error:
            if any(mark in (error.text or "") for mark in "%!?"):
                where = f"cell {cell.number}, line {error.lineno}"
                raise Refusal("no-ipython", f"{where} needs IPython: run `pip install ipython`") from None
    return cells


def run_cells(cells: Sequence[Cell], main: ModuleType) -> None:
    """Run the cells in `main`. What one of them raises ends the run, as in a script."""
    # A notebook's `plt.show()` does not wait for a window to be closed.
    os.environ["MPLBACKEND"] = "agg"
    if sys.excepthook is sys.__excepthook__:  # which, before Python 3.13, finds source only in files
        sys.excepthook = traceback.print_exception
    loop = None
    if (shell := _shell(main) if _has_ipython() else None) is not None:
        name_timed_code(shell)
    else:
        vars(main)["display"] = lambda *values, **_: print(*values, sep="\n")
    for cell in cells:
        expected = (Exception,) if cell.may_fail else ()
        try:
            code = compile_cell(shell, cell.source, cell.file, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            started = eval(code, vars(main))
            if code.co_flags & inspect.CO_COROUTINE:
                loop = loop or importlib.import_module("asyncio").new_event_loop()
                loop.run_until_complete(started)
        except expected as error:
            traceback.print_exception(error.with_traceback(without_our_frames(error.__traceback__)))


def compile_cell(shell: Any, source: str, file: str, flags: int = 0) -> CodeType:
    """Compile a cell, with its magics turned into calls if there is a shell."""
    if shell is not None:
        # IPython drops empty lines at the top, which would shift every line's number.
        source = "\n" * source[: -len(source.lstrip())].count("\n") + shell.transform_cell(source)
    # AutoGraph, tracebacks and the report read a cell's source from here.
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    return compile(source, file, "exec", flags, dont_inherit=True)


def _has_ipython() -> bool:
    return importlib.util.find_spec("IPython") is not None


def _shell(main: ModuleType) -> Any:
    from IPython.core.interactiveshell import InteractiveShell

    class BatchShell(InteractiveShell):
        # A `!` line writes straight to this process's output.
        system = InteractiveShell.system_raw

        def enable_gui(self, gui: str | None = None) -> None:
            """Start no event loop, since nothing is shown."""

        def enable_matplotlib(self, gui: str | None = None) -> tuple[str | None, str]:
            return None, "agg"

    config = importlib.import_module("traitlets.config").Config({"HistoryManager": {"enabled": False}})
    shell = BatchShell.instance(config=config, user_module=main)
    shell.magics_manager.lazy_magics["tfspeed_profile"] = "tfspeed"
    return shell
