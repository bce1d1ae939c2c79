"""Tell from the source around a call how much of a dataset it is about to read.

A search must start before the first element or not at all, and only the script knows whether that
element is a peek or the start of a hundred epochs. A wrong guess costs time, never data.
"""

import ast
import functools
import inspect
import itertools
import linecache
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType

from tfspeed.internals.frames import outwards

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.Module)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}
# Their frames only pass an iterator on.
_ITERATOR_WRAPPERS = ("as_numpy_iterator", "NumpyIterator.__init__")


@dataclass(frozen=True)
class LoopExtent:
    """How much of a dataset one loop reads."""

    steps: int | None = None  # None: to the end of the data
    may_stop: bool = False
    built_here: bool = False  # the dataset is made in the loop's header, and so anew each time


def extent_at(frame: FrameType | None) -> LoopExtent | None:
    """Return how much the code that calls `iter` on a dataset goes on to read, or None for a peek."""
    for caller in outwards(frame):
        path = _path_to_call(caller.f_code, caller.f_lasti)
        if not caller.f_code.co_qualname.endswith(_ITERATOR_WRAPPERS) and not _hands_elements_on(path):
            return _extent(path, caller)
    return None


def repetitions(frame: FrameType | None) -> int:
    """Return how often the counted loops around a call, in all its callers, are going to make it."""
    return math.prod(_turns_around(_path_to_call(f.f_code, f.f_lasti), f) for f in outwards(frame))


def _extent(path: Sequence[ast.AST], frame: FrameType) -> LoopExtent | None:
    if not path:
        return LoopExtent(may_stop=True) if frame.f_code.co_filename.startswith("<") else None
    for node in path:
        if isinstance(node, ast.Call) and _called(node) == "next":
            return None
        if isinstance(node, ast.For):
            return _extent_of_loop(node, frame)
        if isinstance(node, _COMPREHENSIONS):
            return LoopExtent(_limit(node.generators[0].iter, frame), built_here=True)
        if isinstance(node, ast.Assign) and _called(node.value) in ("iter", "as_numpy_iterator", "enumerate"):
            return _extent_of_iterator(node, path, frame)
        if isinstance(node, ast.stmt):
            whole = any(_called(inner) in ("list", "tuple", "sum", "max", "min", "sorted") for inner in path)
            return LoopExtent(_limit(node, frame), built_here=True) if whole else None
    return None


def _extent_of_loop(loop: ast.For, frame: FrameType) -> LoopExtent | None:
    if any(isinstance(statement, ast.Break | ast.Return) for statement in loop.body):
        return None
    exits = [node for node in _own_nodes(loop.body) if isinstance(node, ast.If) and _leaves(node)]
    limits = [_limit(loop.iter, frame), *(_step_limit(node.test, loop, frame) for node in exits)]
    steps = min((limit for limit in limits if limit is not None), default=None)
    calls = {_called(node) for node in ast.walk(loop.iter) if isinstance(node, ast.Call)}
    built_here = not calls <= {"enumerate", "zip", "iter", "tqdm", "as_numpy_iterator"}
    return LoopExtent(steps, bool(exits) or steps is not None, built_here)


def _extent_of_iterator(made: ast.Assign, path: Sequence[ast.AST], frame: FrameType) -> LoopExtent | None:
    """For `batches = iter(dataset)`, judge by the later loops that use the name."""
    scope = next(node for node in path if isinstance(node, _SCOPES))
    name = ast.unparse(made.targets[0])
    named = (use for use in _paths(scope, []) if isinstance(use[0], ast.Name) and use[0].id == name)
    uses = [use for use in named if getattr(use[0], "lineno", 0) > made.lineno]
    # A saved iterator restores only into the stages that it was saved from.
    if any("Checkpoint" in _called(node) for use in uses for node in use):
        return None
    for use in uses:
        around = [node for node in use if node not in path]
        statement = next(node for node in use if isinstance(node, ast.stmt))
        if isinstance(statement, ast.For):
            return _extent_of_loop(statement, frame)
        if any(isinstance(node, ast.While) for node in around):
            return LoopExtent(may_stop=True)
        if (turns := _turns_around(around, frame)) > 1:
            return LoopExtent(turns, may_stop=True)
    return None


def _hands_elements_on(path: Sequence[ast.AST]) -> bool:
    """Return whether the call is in a generator, such as tqdm's, which reads as much as its caller does."""
    statement = next((node for node in path if isinstance(node, ast.stmt)), None)
    body = statement.body if isinstance(statement, ast.For) else [statement] if statement else []
    return any(isinstance(node, ast.Yield | ast.YieldFrom) for part in body for node in ast.walk(part))


def _own_nodes(body: Sequence[ast.stmt]) -> Iterator[ast.AST]:
    """Yield the nodes of a body, without those of inner loops, whose `break` is their own."""
    waiting: list[ast.AST] = list(body)
    while waiting:
        if not isinstance(node := waiting.pop(), (ast.For, ast.While, *_SCOPES)):
            yield node
            waiting.extend(ast.iter_child_nodes(node))


def _leaves(branch: ast.If) -> bool:
    return any(isinstance(statement, ast.Break | ast.Return) for statement in (*branch.body, *branch.orelse))


def _step_limit(test: ast.expr, loop: ast.For, frame: FrameType) -> int | None:
    """Return how many steps a test such as `if step >= 100: break` lets the loop take."""
    counters = {
        node.id for node in ast.walk(loop) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    }
    if not isinstance(test, ast.Compare):
        return None
    sides = [side for side in (test.left, *test.comparators) if counters.isdisjoint(_names(side))]
    counted = isinstance(test.left, ast.Name | ast.BinOp) and len(sides) == 1
    limit = _number(sides[0], frame) if counted else None
    return None if limit is None else limit + 1


def _names(node: ast.AST) -> Iterator[str]:
    return (inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name))


def _limit(node: ast.AST, frame: FrameType) -> int | None:
    """Return the n of `zip(range(n), dataset)` or `islice(dataset, n)`."""
    for call in ast.walk(node):
        if isinstance(call, ast.Call) and _called(call) == "islice" and len(call.args) > 1:
            return _number(call.args[min(len(call.args) - 1, 2)], frame)
        if isinstance(call, ast.Call) and _called(call) == "zip":
            return next(filter(None, (_range_length(argument, frame) for argument in call.args)), None)
    return None


def _turns_around(path: Sequence[ast.AST], frame: FrameType) -> int:
    inside = itertools.takewhile(lambda pair: not isinstance(pair[0], _SCOPES), itertools.pairwise(path))
    loops = [outer for inner, outer in inside if isinstance(outer, ast.For) and inner in outer.body]
    return math.prod(_range_length(loop.iter, frame) or 1 for loop in loops)


def _range_length(node: ast.expr, frame: FrameType) -> int | None:
    if not isinstance(node, ast.Call) or not node.args:
        return None
    if _called(node) in ("tqdm", "enumerate", "reversed", "track"):
        return _range_length(node.args[0], frame)
    bounds = [number for argument in node.args[:3] if (number := _number(argument, frame)) is not None]
    if _called(node) not in ("range", "trange") or len(bounds) < len(node.args) or bounds[2:] == [0]:
        return None
    return len(range(*bounds))


def _number(node: ast.expr, frame: FrameType) -> int | None:
    value = _value(node, frame)
    return value if type(value) is int else None


def _value(node: ast.expr, frame: FrameType) -> object:
    """Evaluate names, attributes and sums, without running any of the script's code."""
    match node:
        case ast.Constant(value=value):
            return value
        case ast.Name(id=name):
            return frame.f_locals.get(name, frame.f_globals.get(name))
        case ast.Attribute(value=owner, attr=name):
            return inspect.getattr_static(_value(owner, frame), name, None)
        case ast.Subscript(value=owner, slice=ast.Constant(value=key)):
            table = _value(owner, frame)
            return table.get(key) if type(table) is dict else None
        case ast.BinOp(op=sign):
            left, right = _number(node.left, frame), _number(node.right, frame)
            if left is None or right is None:
                return None
            if isinstance(sign, ast.FloorDiv) and right:
                return left // right
            return _ARITHMETIC[type(sign)](left, right) if type(sign) in _ARITHMETIC else None
    return None


def _called(node: ast.AST) -> str:
    function = node.func if isinstance(node, ast.Call) else None
    return function.attr if isinstance(function, ast.Attribute) else getattr(function, "id", "")


@functools.lru_cache(maxsize=512)
def _path_to_call(code: CodeType, offset: int) -> tuple[ast.AST, ...]:
    """Return the nodes around the instruction at `offset`, innermost first, if the source is at hand."""
    positions = itertools.islice(code.co_positions(), max(offset, 0) // 2, None)
    line, last_line, column, last_column = next(positions)
    if line is None or (node := _tree(code.co_filename)) is None:
        return ()
    start, end = (line, column or 0), (last_line or line, last_column or 0)

    def holds(child: ast.AST) -> bool:
        if not isinstance(child, ast.stmt | ast.expr):
            return any(map(holds, ast.iter_child_nodes(child)))
        child_end = child.end_lineno or 0, child.end_col_offset or 0
        return (child.lineno, child.col_offset) <= start and end <= child_end

    path: list[ast.AST] = [node]
    while (inner := next(filter(holds, ast.iter_child_nodes(path[-1])), None)) is not None:
        path.append(inner)
    return tuple(reversed(path))


@functools.lru_cache(maxsize=64)
def _tree(file: str) -> ast.Module | None:
    try:
        return ast.parse("".join(lines)) if (lines := linecache.getlines(file)) else None
    except (SyntaxError, ValueError):
        return None  # The file has changed since it was run.


def _paths(node: ast.AST, around: list[ast.AST]) -> Iterator[list[ast.AST]]:
    yield (path := [node, *around])
    for child in ast.iter_child_nodes(node):
        yield from _paths(child, path)
