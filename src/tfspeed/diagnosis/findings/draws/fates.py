"""Follow a call's result along every path through the script's source, to see whether anything reads it."""

import ast
import enum
import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from tfspeed.diagnosis.findings import script
from tfspeed.diagnosis.findings.script import SCOPES, UNKNOWN, Resolve, Source, names_in, source_of

_SEEING_ALL_NAMES = frozenset({"locals", "globals", "vars", "eval", "exec"})


class Fate(enum.IntEnum):
    """Says the most that any path through a function does with a value."""

    DROPPED = enum.auto()  # by the very statement that makes it
    UNREAD = enum.auto()  # under a name
    LEFT = enum.auto()  # unread under a global name, where another module or a later cell could find it
    RETURNED = enum.auto()
    USED = enum.auto()


def fate_of_call(
    frame: FrameType, chained: tuple[str, ...], callee: str = "", heeds_flags: bool = False
) -> Fate:
    """Return the fate of the result that the frame waits for. The `chained` methods only hand it on.

    `callee` names the function that returns it. With `heeds_flags`, only paths that can be taken now count.
    """
    source, call = script.waiting_call(frame)
    name = call and script.last_name(call)
    # In `parts.extend(map(prepare, splits))`, the frame waits for another result than the callee's.
    if call is None or (callee not in ("", name) and name != "apply"):
        return Fate.USED
    return (
        _fate(source, [call], chained, script.resolver(frame))
        if heeds_flags
        else _on_any_path(source, call, chained)
    )


@functools.lru_cache(maxsize=256)
def _on_any_path(source: Source, call: ast.Call, chained: tuple[str, ...]) -> Fate:
    return _fate(source, [call], chained)


def fate_in_a_trace(file: str, line: int) -> Fate | None:
    """Return the fate of the tensors that a line makes, if it is known. Any expression hands them on."""
    source = source_of(file)
    calls = source.calls_on(line)
    return _fate(source, calls, None) if calls else None


def _fate(
    source: Source, calls: Sequence[ast.Call], chained: Collection[str] | None, resolve: Resolve | None = None
) -> Fate:
    inner: Any
    scope: Any
    inner, scope = next(
        pair
        for pair in itertools.pairwise((calls[-1], *source.outwards(calls[-1])))
        if isinstance(pair[1], SCOPES)
    )
    if not (isinstance(inner, ast.stmt) or inner is scope.body):
        return Fate.USED  # It is a default value, or part of a decorator.
    paths = _Paths(calls, chained, resolve and _of_settled_names(resolve, source, scope, calls[0].lineno))
    body = (
        [ast.Return(scope.body)] if isinstance(scope, ast.Lambda) else scope.body[scope.body.index(inner) :]
    )
    left = paths.after(body, frozenset())
    if paths.fate is Fate.USED or (
        paths.names and not paths.names.isdisjoint(_names_seen_elsewhere(scope, paths.names))
    ):
        return Fate.USED
    return max(paths.fate, Fate.LEFT if left and isinstance(scope, ast.Module | ast.ClassDef) else paths.fate)


def _of_settled_names(resolve: Resolve, source: Source, scope: ast.AST, line: int) -> Resolve:
    """Return a look-up that knows nothing of the names that a loop or a later line may change."""

    @functools.cache
    def may_change(name: str) -> bool:
        stores = (
            each
            for each in ast.walk(scope)
            if isinstance(each, ast.Name) and each.id == name and isinstance(each.ctx, ast.Store)
        )
        return any(
            each.lineno >= line
            or any(isinstance(outer, ast.For | ast.While) for outer in source.outwards(each))
            for each in stores
        )

    return lambda names: UNKNOWN if may_change(names[0]) else resolve(names)


def _names_seen_elsewhere(scope: ast.AST, names: Collection[str]) -> Iterator[str]:
    """Yield the names of a scope that could be read at any time, as by a function inside it."""
    for node in ast.walk(scope):
        if isinstance(node, ast.Global | ast.Nonlocal):
            yield from node.names
        elif isinstance(node, ast.Name) and node.id in _SEEING_ALL_NAMES:
            yield from names
        elif node is not scope and isinstance(node, SCOPES):
            own = {each.arg for each in ast.walk(node) if isinstance(each, ast.arg)}
            yield from names_in(node, ast.Load) - own - names_in(node, ast.Store)


@dataclass
class _Paths:
    """Follows the names that hold the result of some calls, along every path through a function."""

    calls: Sequence[ast.Call]
    chained: Collection[str] | None  # None if every expression only hands the result on
    resolve: Resolve | None  # without it, both branches of every condition count
    fate: Fate = Fate.DROPPED
    names: set[str] = field(default_factory=set)  # that have ever held it
    _jumping: frozenset[str] = frozenset()  # that held it at a `break` or `continue`

    def after(self, block: Iterable[ast.stmt], holders: frozenset[str]) -> frozenset[str]:
        for statement in block:
            if self.fate is not Fate.USED:
                holders = self._after_one(statement, holders)
        return holders

    def _after_one(self, statement: ast.stmt, holders: frozenset[str]) -> frozenset[str]:
        match statement:
            case ast.Assign(targets=targets, value=value):
                return self._assigned(targets, self._hands_on(value, holders), holders)
            case ast.Expr(value=ast.Call(func=ast.Attribute(value=receiver)) as value) if (
                self.chained is None
            ):
                # As in `views.append(image)`.
                is_kept = self._holds(value, holders) and value not in self.calls
                return holders | names_in(receiver, ast.Load) if is_kept else holders
            case ast.Expr(value=ast.Call() as value):
                self._hands_on(value, holders)
            case ast.Return(value=value):
                self._meet(Fate.RETURNED, value is not None and self._hands_on(value, holders))
                return frozenset()
            case ast.Break() | ast.Continue():
                self._jumping |= holders
            case ast.If(test=test, body=body, orelse=other):
                self._meet(Fate.USED, self._holds(test, holders))
                blocks = [block for block in (body, other) if block is not self._passed(statement, holders)]
                return frozenset().union(*(self.after(block, holders) for block in blocks))
            case ast.For() | ast.While():
                return self._after_loop(statement, holders)
            case ast.With(items=items, body=body):
                self._meet(Fate.USED, any(self._holds(item, holders) for item in items))
                return self.after(body, holders)
            case ast.FunctionDef() | ast.ClassDef():
                heads = [each for each in ast.iter_child_nodes(statement) if each not in statement.body]
                self._meet(Fate.USED, any(self._holds(head, holders) for head in heads))
            case _:
                self._meet(Fate.USED, self._holds(statement, holders))
        return holders

    def _after_loop(self, loop: ast.For | ast.While, holders: frozenset[str]) -> frozenset[str]:
        head, rebound = (
            (loop.iter, names_in(loop.target, ast.Store)) if isinstance(loop, ast.For) else (loop.test, set())
        )
        while True:
            self._meet(Fate.USED, self._holds(head, holders))
            more = holders | self.after(loop.body, holders - rebound) | self._jumping
            if more == holders:
                return holders | self.after(loop.orelse, holders)
            holders = more

    def _assigned(
        self, targets: Sequence[ast.expr], is_result: bool, holders: frozenset[str]
    ) -> frozenset[str]:
        stored = {name for target in targets for name in names_in(target, ast.Store)}
        # An item or an attribute is set on an object that others may hold.
        is_shared = any(names_in(target, ast.Load) for target in targets)
        self._meet(Fate.USED, any(self._holds(target, holders) for target in targets))
        if not is_result:
            return holders - stored
        self._meet(Fate.USED if is_shared else Fate.UNREAD, True)
        self.names |= stored
        return holders | stored

    def _hands_on(self, value: ast.expr, holders: frozenset[str]) -> bool:
        """Return whether the value is made of the result. Note any other use of that."""
        if self.chained is None or isinstance(value, ast.Name) or value in self.calls:
            # A call in a loop may be given its own last result.
            return self._holds(value, holders)
        match value:
            case ast.Call(func=ast.Attribute(value=receiver, attr=method)) if method in self.chained:
                self._meet(
                    Fate.USED, any(self._holds(each, holders) for each in (*value.args, *value.keywords))
                )
                return self._hands_on(receiver, holders)
        self._meet(Fate.USED, self._holds(value, holders))
        return False

    def _holds(self, node: ast.AST, holders: frozenset[str]) -> bool:
        if isinstance(node, ast.Name):
            return node.id in holders and isinstance(node.ctx, ast.Load)
        if node in self.calls or (
            isinstance(node, ast.AugAssign) and holders & names_in(node.target, ast.Store)
        ):
            return True
        passed = self._passed(node, holders) if isinstance(node, ast.IfExp) else None
        return any(self._holds(each, holders) for each in ast.iter_child_nodes(node) if each is not passed)

    def _passed(self, choice: ast.If | ast.IfExp, holders: frozenset[str]) -> Any:
        """Return the branch that is known not to be taken, if it matters."""
        matters = self.resolve and not holders.isdisjoint(names_in(choice, ast.Load))
        return script.branches(choice, self.resolve)[1] if self.resolve and matters else None

    def _meet(self, fate: Fate, happens: bool) -> None:
        self.fate = max(self.fate, fate) if happens else self.fate
