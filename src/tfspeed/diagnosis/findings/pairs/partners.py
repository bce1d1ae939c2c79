"""Follow the result of `predict` through the script's source, to what its rows are matched with."""

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType, ModuleType
from typing import Any

import numpy as np

from tfspeed.diagnosis.findings import script
from tfspeed.diagnosis.findings.script import UNKNOWN, Resolve, last_name, names_in
from tfspeed.internals.frames import outwards
from tfspeed.internals.user_files import is_users

_KEEP_ROWS = re.compile(
    "argmax|astype|a?round|rint|ravel|flatten|reshape|squeeze|numpy|(as)?array|where|(to)?list|softmax|sigmoid"
    "|cast|int|float|Series|inverse_transform|exp|expm1|copy|enumerate|clip"
)
_SUMMARIES = re.compile(
    "(reduce_|nan)?(mean|median|std|var|min|max|sum|average|percentile|quantile)"
    "|len|shape|size|unique|bincount|hist(ogram|plot)?|set|sort(ed)?|Counter"
)
_SCORING = re.compile(r"confusion_matrix|classification_report|\w+_(score|curve|error|loss)|update_state")
_PAIRING = re.compile("zip|equal|fit|scatter|crosstab|column_stack|corrcoef|from_predictions")
_OF_LABELS = re.compile(r"confusion_matrix|classification_report|accuracy_score")  # whoever has written it
_DEEPEST = 2
_PREDICTED = "<predicted>"  # stands among the names that a value is made of


@dataclass(frozen=True)
class Partner:
    """Describes a value that is matched with the predictions, row by row."""

    made_of: dict[str, Any]  # dotted names, with the values that they have now
    is_scored: bool  # by a function that is known to take labels and predictions
    is_compared: bool = False  # by `==`


def partners_of(caller: FrameType | None) -> Iterator[Partner]:
    """Yield what the frame, and the callers to which it returns the result, will match that with.

    Where the rows go out of sight, the partner is made of nothing.
    """
    for frame in outwards(caller):
        source, call = script.waiting_call(frame) if is_users(frame.f_code.co_filename) else (None, None)
        if source is None or call is None:
            break
        scope = next(each for each in source.outwards(call) if isinstance(each, script.SCOPES))
        rows = _Rows(call, {call, *source.outwards(call)}, script.resolver(frame))
        rows.run([ast.Return(scope.body)] if isinstance(scope, ast.Lambda) else scope.body)
        yield from rows.partners
        # A later cell or another module may read a global name.
        is_script = frame.f_globals.get("__name__") == "__main__" and "__file__" in frame.f_globals
        is_global = isinstance(scope, ast.Module) and not is_script
        if is_global or rows.are_passed_on or rows.is_read_in_a_function(scope):
            yield Partner({}, False)
        if not rows.are_returned:
            return
    yield Partner({}, False)


def _fits_any_order(value: Any) -> bool:
    """Return whether this is known to be no list of labels, or one of labels that are all alike."""
    if type(value) is np.ndarray:
        return value.ndim == 1 and value.dtype.kind in "biuf" and bool((value == value[:1]).all())
    return type(value) in (bool, int, float, str, ModuleType) or (type(value) is list and not value)


@dataclass
class _Rows:
    """Goes once through the statements from a call on."""

    call: ast.Call
    around: set[ast.AST]  # the nodes that hold the call
    resolve: Resolve
    partners: list[Partner] = field(default_factory=list)
    depth: int = 0  # in calls of the user's functions
    are_returned: bool = False
    are_passed_on: bool = False  # to anything but a name or a summary
    _holders: set[str] = field(default_factory=set)  # of the predictions, in their order
    _made_of: dict[str, set[str]] = field(default_factory=dict)  # for the names that are set after the call

    def run(self, block: Sequence[ast.stmt]) -> bool:
        """Follow the block, and return whether it surely ends the function."""
        start = next((at for at, each in enumerate(block) if each in self.around), 0)
        return any(map(self._run_one, block[start:]))

    def is_read_in_a_function(self, scope: ast.AST) -> bool:
        inner = (each for each in ast.walk(scope) if each is not scope and isinstance(each, script.SCOPES))
        return any(self._holders & names_in(each, ast.Load) for each in inner)

    def _run_one(self, statement: ast.stmt) -> bool:
        lists = (each for _, each in ast.iter_fields(statement) if isinstance(each, list))
        blocks = [each for each in lists if each and isinstance(each[0], ast.stmt)]
        if isinstance(statement, script.SCOPES):
            return False
        if inside := [block for block in blocks if not self.around.isdisjoint(block)]:
            return self.run(inside[0])
        for head in ast.iter_child_nodes(statement):
            if isinstance(head, ast.expr):
                self._look_at(head)
        match statement:
            case ast.Assign(targets=targets, value=value):
                for target in targets:
                    self._assign(target, value)
            case ast.For(target=target, iter=rows):
                self._assign(target, rows, is_one_row=True)
            case (
                ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Name(id=name)), args=[value]))
                | ast.AugAssign(target=ast.Name(id=name), value=value)
            ):
                self.are_passed_on |= self._are_rows(value)
                self._made_of[name] = self._made_of.get(name, {name}) | self._origins(value)
            case ast.Return(value=value):
                self.are_returned |= value is not None and self._are_rows(value)
                return True
            case ast.If() if (taken := script.branches(statement, self._settled)[0]) is not None:
                return self.run(taken)
        for block in blocks:
            self.run(block)
        return False

    def _settled(self, names: Sequence[str]) -> Any:
        return UNKNOWN if names[0] in self._made_of else self.resolve(names)

    def _assign(self, target: ast.expr, value: ast.expr, is_one_row: bool = False) -> None:
        if isinstance(target, ast.Subscript):  # a new column of a table
            self._match([target, value])
        if not isinstance(target, ast.Name) or is_one_row:
            self.are_passed_on |= self._are_rows(value)
        if isinstance(target, ast.Subscript):
            return None
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            for pair in zip(target.elts, value.elts, strict=False):
                self._assign(*pair)
            return None
        names, origins = names_in(target, ast.Store), self._origins(value)
        if is_one_row:  # One of a list of classes is no list of labels, while one batch of a dataset is.
            origins = {name for name in origins if not hasattr(type(self._value(name)), "__getitem__")}
        self._holders = self._holders | names if self._are_rows(value) else self._holders - names
        self._made_of.update(dict.fromkeys(names, origins))
        return None

    def _look_at(self, node: ast.AST) -> None:
        for loop in getattr(node, "generators", ()):
            self._assign(loop.target, loop.iter, is_one_row=True)
        match node:
            case ast.IfExp() if (taken := script.branches(node, self._settled)[0]) is not None:
                return self._look_at(taken)
            case ast.Compare(left=left, ops=[ast.Eq() | ast.NotEq()], comparators=[right]):
                self._match([left, right], is_compared=True)
            case ast.BinOp(left=left, op=ast.Sub() | ast.BitAnd(), right=right):
                self._match([left, right])
            case ast.Call(args=[ast.Dict(values=columns), *_]) if last_name(node) == "DataFrame":
                self._match(columns)
            case ast.Call():
                self._look_at_call(node)
        name = last_name(node)
        is_harmless = self._are_rows(node) or _SUMMARIES.fullmatch(name) or _KEEP_ROWS.fullmatch(name)
        for child in ast.iter_child_nodes(node):
            self.are_passed_on |= not (is_harmless or name == "print") and self._are_rows(child)
            self._look_at(child)
        return None

    def _look_at_call(self, call: ast.Call) -> None:
        given, name = [*call.args, *(each.value for each in call.keywords)], last_name(call)
        if not any(map(self._are_rows, given)):
            return
        homes = (f"{each} {type(self._value(each)).__module__}" for each in self._origins(call.func))
        callee = script.written(self._value(ast.unparse(call.func)))
        if callee is not None and not _OF_LABELS.fullmatch(name):
            self._follow(callee, call)
        elif _SCORING.fullmatch(name) or any(re.search(r"\.metrics(?!.*pairwise)", each) for each in homes):
            self._match(given[:2], is_scored=True)
        elif _PAIRING.fullmatch(name):
            self._match(given[:2] if name == "fit" else given)

    def _follow(self, callee: script.Written, call: ast.Call) -> None:
        """Look for partners in one of the user's functions, among what this call gives it."""
        given, body = script.arguments_of(call, callee), callee.tree.body
        inner = _Rows(self.call, set(), self.resolve, self.partners, self.depth + 1)
        inner._holders = {name for name, each in given.items() if self._are_rows(each)}
        # Its other names do not mean what they mean in the caller.
        inner._made_of = {name: set() for name in names_in(callee.tree, ast.Load)}
        inner._made_of |= {name: self._origins(each) for name, each in given.items()}
        if self.depth < _DEEPEST:
            inner.run(body if isinstance(body, list) else [ast.Return(body)])

    def _match(
        self, operands: Sequence[ast.expr], is_scored: bool = False, is_compared: bool = False
    ) -> None:
        others = (each for each in operands if not isinstance(each, ast.Constant))
        for names in map(self._origins, others) if any(map(self._are_rows, operands)) else ():
            values = {name: self._value(name) for name in names}
            if _PREDICTED not in names and not all(map(_fits_any_order, values.values())):
                self.partners.append(Partner(values, is_scored, is_compared))

    def _is_one_item(self, node: ast.Subscript) -> bool:
        return type(script.value_of(node.slice, self._settled)) is int or ast.unparse(node.slice) == "-1"

    def _value(self, name: str) -> Any:
        return self.resolve(name.split("."))

    def _are_rows(self, node: ast.AST) -> bool:
        """Return whether the value is known to hold something of each prediction, in their order."""
        match node:
            case ast.Name(id=name):
                return name in self._holders
            case ast.Call(func=function, args=arguments) if node is not self.call:
                first = [getattr(function, "value", function), *arguments[:1]]
                return bool(_KEEP_ROWS.fullmatch(last_name(node))) and any(map(self._are_rows, first))
            case ast.Subscript(value=whole, slice=index):
                # An array of numbers as the index may put the rows back in their order.
                origins = self._origins(index)
                reorders = any(
                    each == _PREDICTED or hasattr(type(self._value(each)), "__len__") for each in origins
                )
                is_whole = not (reorders or self._is_one_item(node))
                return self._are_rows(index) or (is_whole and self._are_rows(whole))
            case ast.ListComp(generators=[loop]):
                return self._are_rows(loop.iter)
            case ast.Compare() | ast.BinOp():
                return any(map(self._are_rows, ast.iter_child_nodes(node)))
        return node is self.call

    def _origins(self, node: ast.AST) -> set[str]:
        """Return the dotted names, as they stand at the call, whose rows the value may be made of."""
        match node:
            case ast.Call() if node is self.call:
                return {_PREDICTED}
            case ast.IfExp() if (taken := script.branches(node, self._settled)[0]) is not None:
                return self._origins(taken)
            case ast.Name() | ast.Attribute() if not _SUMMARIES.fullmatch(getattr(node, "attr", "")):
                first, *others = names = ast.unparse(node).split(".")
                if first in self._made_of:
                    return self._made_of[first] | {f"?.{name}" for name in others[-1:]}
                if all(map(str.isidentifier, names)):
                    return {".".join(names), *(first for _ in others if others[-1] == "values")}
        children = ast.iter_child_nodes(node)
        if isinstance(node, ast.Call):
            children = iter([getattr(node.func, "value", node.func), *node.args, *node.keywords])
        origins = set[str]().union(*map(self._origins, children))
        is_summary = isinstance(node, ast.Call | ast.Attribute) and _SUMMARIES.fullmatch(last_name(node))
        if isinstance(node, ast.Subscript) and self._is_one_item(node):
            # One row of a table is no table, while one part of a tuple may be.
            origins = {name for name in origins if not hasattr(type(self._value(name)), "shape")}
        kept = {_PREDICTED} if last_name(node) not in ("len", "shape", "size") else set()
        return origins & kept if is_summary else origins
