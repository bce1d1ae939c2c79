"""Give the code of `%%time` and `%time` its place. IPython compiles all such code under one name."""

import ast
import linecache
import re
import sys
from typing import Any

from tfspeed.internals.frames import outwards
from tfspeed.internals.patches import Original, Undo, owner_of, patch
from tfspeed.place import cell_of

_NAMES = ("<timed exec>", "<timed eval>")
# What IPython makes of a cell magic, up to the end of the empty lines that it leaves out.
_CELL_MAGIC = re.compile(r"""get_ipython\(\)\.run_cell_magic\('\w+', '[^']*', ['"]((?: *\\n)*)""")


def name_timed_code(shell: Any) -> Undo:
    return patch(owner_of(type(shell.compile), "__call__"), "__call__", _compile, hidden=True)


def running_cell() -> tuple[str, int] | None:
    """Return the cell whose magic is running, and how many of its lines precede the magic's code."""
    for frame in outwards(sys._getframe()):
        if cell := cell_of(file := frame.f_code.co_filename):
            whole = _CELL_MAGIC.match(linecache.getline(file, frame.f_lineno))
            return cell, frame.f_lineno + (whole[1].count("n") if whole else -1)
    return None


def _compile(original: Original, compiler: Any, tree: Any, /, *args: Any, **kwargs: Any) -> Any:
    if args and args[0] in _NAMES and isinstance(tree, ast.AST) and (running := running_cell()):
        cell, lines_before = running
        tree, args = ast.increment_lineno(tree, lines_before), (f"<timed {cell}>", *args[1:])
    return original(compiler, tree, *args, **kwargs)
