"""Read from the script's source which calls a function makes, and which of its branches can run."""

import ast
import contextlib
import functools
import inspect
import linecache
import operator
import random
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import CodeType, FrameType, FunctionType, GeneratorType, MethodType
from typing import Any

import numpy as np

from tfspeed.internals import callers
from tfspeed.internals.frames import is_autographs, outwards
from tfspeed.internals.user_files import is_users
from tfspeed.place import Place

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef, ast.Module)
_LEAVING = (ast.Return, ast.Raise, ast.Continue, ast.Break)
_TESTS: Mapping[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
}
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_OF_A_GENERATOR = re.compile(r"(^|\.)(random|rng)\.(?!seed|set_|get_|stateless|[A-Z]|default_rng)\w+$")
UNKNOWN = object()
Resolve = Callable[[Sequence[str]], Any]  # gives the value of a dotted name, or UNKNOWN


@dataclass(frozen=True, eq=False)
class Source:
    """The syntax of one of the user's files."""

    parents: Mapping[ast.AST, ast.AST]
    calls: Sequence[ast.Call]
    functions: Sequence[ast.FunctionDef | ast.Lambda]

    def outwards(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            yield (node := self.parents[node])

    def calls_on(self, line: int) -> list[ast.Call]:
        return [call for call in self.calls if call.lineno <= line <= (call.end_lineno or 0)]


@dataclass(frozen=True)
class Written:
    """One of the user's functions, as it stands in its file."""

    tree: ast.FunctionDef | ast.Lambda
    file: str
    resolve: Resolve
    is_method: bool = False
    defaults: Mapping[str, Any] = field(default_factory=dict)  # of its parameters


def source_of(file: str) -> Source:
    """Return the file's syntax, which is empty if it cannot be read."""
    return _parsed("".join(linecache.getlines(file)))


@functools.lru_cache(maxsize=8)
def _parsed(text: str) -> Source:
    try:
        with warnings.catch_warnings(action="ignore"):  # Python has warned of this file already.
            nodes = list(ast.walk(ast.parse(text)))
    except (SyntaxError, ValueError):
        nodes = []
    parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef | ast.Lambda)]
    return Source(parents, [node for node in nodes if isinstance(node, ast.Call)], functions)


def waiting_call(frame: FrameType) -> tuple[Source, ast.Call | None]:
    """Return the frame's file, and the call in it whose result the frame waits for."""
    span, source = inspect.getframeinfo(frame, 0).positions, source_of(frame.f_code.co_filename)
    end = span and (span.end_lineno, span.end_col_offset)
    return source, next(
        (each for each in source.calls if (each.end_lineno, each.end_col_offset) == end), None
    )


def line_giving_data(place: Place | None) -> Place | None:
    """Return the line of this call, or of its caller's where a helper only hands its first argument on."""
    for frame in outwards(sys._getframe()) if place else ():
        if place != Place(frame.f_code.co_filename, frame.f_lineno):
            continue
        source, call = waiting_call(frame)
        if not (call and call.args and frame.f_back and is_users(frame.f_back.f_code.co_filename)):
            break
        scope = next(each for each in source.outwards(call) if isinstance(each, SCOPES))
        first = call.args[0].value if isinstance(call.args[0], ast.Starred) else call.args[0]
        given = {each.arg for each in ast.walk(getattr(scope, "args", call)) if isinstance(each, ast.arg)}
        if getattr(first, "id", None) not in given - names_in(scope, ast.Store):
            break
        place = Place(frame.f_back.f_code.co_filename, frame.f_back.f_lineno)
    return place


def written(callee: Any, used_at: Place | None = None) -> Written | None:
    """Return the source of a function, a layer, another callable object or a running generator.

    AutoGraph copies a function that is defined inside a map. Its source is looked for from `used_at` up.
    """
    if type(callee) is GeneratorType:
        frame, code = callee.gi_frame, callee.gi_code
        return frame and _defined(code.co_filename, code.co_name, code.co_firstlineno, resolver(frame))
    if type(callee) is functools.partial:
        found = None if callee.args else written(callee.func, used_at)
        return found and replace(found, defaults={**found.defaults, **callee.keywords})
    if type(callee) not in (FunctionType, MethodType) and not issubclass(type(callee), type):
        inner = (attribute(callee, name) for name in ("__wrapped__", "call", "__call__"))
        callee = next((each for each in inner if type(each) in (FunctionType, MethodType)), None)
    owner, function = (callee.__self__, callee.__func__) if type(callee) is MethodType else (None, callee)
    if type(function) is not FunctionType:
        return None
    code, resolve = function.__code__, resolver(function, owner)
    if is_autographs(code.co_filename) and used_at is not None:
        return _defined(used_at.file, code.co_name, used_at.line, resolve)
    if not is_users(code.co_filename) and (wrapped := vars(function).get("__wrapped__")) is not None:
        return written(wrapped if owner is None else MethodType(wrapped, owner), used_at)
    found = _defined(code.co_filename, code.co_name, code.co_firstlineno, resolve, code)
    names, values = code.co_varnames[: code.co_argcount], function.__defaults__ or ()
    defaults = dict(zip(reversed(names), reversed(values), strict=False))
    return found and replace(found, is_method=owner is not None, defaults=defaults)


def _defined(
    file: str, name: str, line: int, resolve: Resolve, code: CodeType | None = None
) -> Written | None:
    """Return the last function of this name that begins by this line, if it can be told from others there."""
    starts: dict[int, list[ast.FunctionDef | ast.Lambda]] = {}
    for tree in source_of(file).functions if is_users(file) else ():
        first = min(each.lineno for each in (tree, *getattr(tree, "decorator_list", ())))
        if getattr(tree, "name", "<lambda>") == name and first <= line:
            starts.setdefault(first, []).append(tree)
    found = starts.get(max(starts, default=0), [])
    if len(found) > 1 and code is not None:
        ends = {(last, column) for _, last, _, column in code.co_positions()}
        found = [each for each in found if (each.end_lineno, each.end_col_offset) in ends]
    return Written(found[0], file, resolve) if len(found) == 1 else None


def arguments_of(call: ast.Call, callee: Written) -> dict[str, ast.expr]:
    """Return what the call gives for each parameter."""
    names = (each.arg for each in callee.tree.args.args[callee.is_method :])
    return dict(zip(names, call.args, strict=False)) | {each.arg or "": each.value for each in call.keywords}


def last_name(node: ast.AST) -> str:
    """Return the last word of a dotted name, or of the one that is called."""
    node = node.func if isinstance(node, ast.Call) else node
    return getattr(node, "id", getattr(node, "attr", ""))


def is_generator(value: object) -> bool:
    return issubclass(type(value), _GENERATORS)  # which, unlike isinstance, wakes no lazy module


def is_a_draw(call: ast.Call, resolve: Resolve) -> bool:
    """Return whether the call draws from a generator of Python, NumPy, TensorFlow or Keras."""
    names = (text := ast.unparse(call.func)).split(".")
    holder = resolve(names[:-1]) if names[1:] else None
    is_bound = type(called := resolve(names)) in (MethodType, type(len)) and is_generator(called.__self__)
    return is_bound or is_generator(holder) or bool(_OF_A_GENERATOR.search(text))


def names_in(node: ast.AST, use: type) -> set[str]:
    """Return the names that are loaded, or else stored, anywhere inside the node."""
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, use)}


def attribute(holder: object, name: str) -> Any:
    """Return an attribute without running a property. A class's method comes before an instance's wrapper."""
    is_private = name.startswith("__") and not name.endswith("__")
    name = f"_{type(holder).__name__.lstrip('_')}{name}" if is_private else name
    method = inspect.getattr_static(type(holder), name, None)
    is_method = type(method) is FunctionType and holder is not None
    return MethodType(method, holder) if is_method else inspect.getattr_static(holder, name, UNKNOWN)


def resolver(code: FunctionType | FrameType, owner: object = None) -> Resolve:
    """Return a look-up of the names in a running frame, or in a function or a method of `owner`."""
    if isinstance(code, FrameType):
        own, outer, held = code.f_code, code.f_globals, {}
    else:
        own, outer = code.__code__, code.__globals__
        held = dict.fromkeys(own.co_varnames[: owner is not None], owner)
        for name, cell in zip(own.co_freevars, code.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It has no value yet.
                held[name] = cell.cell_contents

    def resolve(names: Sequence[str]) -> Any:
        is_local = names[0] in (*own.co_varnames, *own.co_cellvars, *own.co_freevars)
        # Asking a frame for its locals keeps them alive, so that waits until one is needed.
        scope = outer if not is_local else code.f_locals if isinstance(code, FrameType) else held
        return functools.reduce(attribute, names[1:], scope.get(names[0], UNKNOWN))

    return resolve


def calls_in(code: CodeType, resolve: Resolve) -> Iterator[tuple[Any, ast.Call]]:
    """Yield each call of a dotted name that the code can reach, with what that name stands for."""
    starts = {start: names for names, start in callers.named_calls(code)}
    for call in sorted(source_of(code.co_filename).calls, key=lambda each: (each.lineno, each.col_offset)):
        names = starts.get(start := (call.lineno, call.col_offset))
        if (
            names
            and ast.unparse(call.func) == ".".join(names)
            and not is_switched_off(code.co_filename, start, resolve)
        ):
            yield resolve(names), call


def is_switched_off(file: str, start: tuple[int, int], resolve: Resolve) -> bool:
    """Return whether the call at this line and column lies in a branch that its function does not take."""
    source = source_of(file)
    call = next((each for each in source.calls if (each.lineno, each.col_offset) == start), None)
    return call is not None and is_left_out(call, source, resolve)


def is_left_out(node: ast.AST, source: Source, resolve: Resolve) -> bool:
    """Return whether the node lies in a branch that its function does not take."""
    while not isinstance(node, SCOPES):
        parent = source.parents[node]
        if isinstance(parent, ast.If | ast.IfExp):
            passed = branches(parent, resolve)[1]
            if node is passed or (isinstance(passed, list) and node in passed):
                return True
        blocks = (block for _, block in ast.iter_fields(parent) if isinstance(block, list) and node in block)
        for earlier in (each for block in blocks for each in block[: block.index(node)]):
            taken = branches(earlier, resolve)[0] if isinstance(earlier, ast.If) else None
            if taken and isinstance(taken[-1], _LEAVING):
                return True
        node = parent
    return False


def branches(choice: ast.If | ast.IfExp, resolve: Resolve) -> tuple[Any, Any]:
    """Return the branch that is taken and the other, or neither if the test's value is not known."""
    if (value := value_of(choice.test, resolve)) is UNKNOWN:
        return None, None
    return (choice.body, choice.orelse) if value else (choice.orelse, choice.body)


def value_of(node: ast.expr, resolve: Resolve) -> object:
    """Return the value of a test or a name if it is a plain one that is known without running any code."""
    match node:
        case ast.Constant(value=value):
            return value
        case ast.IfExp() if (taken := branches(node, resolve)[0]) is not None:
            return value_of(taken, resolve)
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return UNKNOWN if (inner := value_of(operand, resolve)) is UNKNOWN else not inner
        case ast.BoolOp(op=how, values=parts):
            values, deciding = [value_of(part, resolve) for part in parts], isinstance(how, ast.Or)
            if any(each is not UNKNOWN and bool(each) == deciding for each in values):
                return deciding
            return UNKNOWN if UNKNOWN in values else not deciding
        case ast.Compare(left=left, ops=[test], comparators=[right]) if type(test) in _TESTS:
            values = [value_of(left, resolve), value_of(right, resolve)]
            return UNKNOWN if UNKNOWN in values else _TESTS[type(test)](*values)
        case ast.Name() | ast.Attribute():
            found = resolve(ast.unparse(node).split("."))
            return found if type(found) in (bool, int, float, str, type(None)) else UNKNOWN
    return UNKNOWN


def parts_collected(file: str, line: int) -> set[int]:
    """Return the places of the parts of each element that the loop on this line uses, if it fills a list."""
    source = source_of(file)
    for loop in source.parents:
        if isinstance(loop, ast.For | ast.comprehension) and loop.iter.lineno == line:
            whole = loop if isinstance(loop, ast.For) else source.parents[loop]
            methods = {each.attr for each in ast.walk(whole) if isinstance(each, ast.Attribute)}
            if isinstance(loop.target, ast.Tuple) and (
                whole is not loop or not methods.isdisjoint(("append", "extend", "concatenate", "concat"))
            ):
                read = names_in(whole, ast.Load)
                return {at for at, part in enumerate(loop.target.elts) if names_in(part, ast.Store) & read}
    return set()
