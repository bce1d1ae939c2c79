"""Read from a loader's source which of its results a random flip, crop or turn moves. Nothing is run."""

import ast
import functools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tfspeed.diagnosis.findings import script
from tfspeed.diagnosis.findings.script import UNKNOWN, Written, last_name
from tfspeed.place import Place

_MOVING = re.compile(
    r"flip(lr|ud|_left_right|_up_down)?|mirror|rot90|rotate|roll|shift|warpAffine|crop(_to_bounding_box)?"
)
_DRAWING_AND_MOVING = re.compile(r"random_(flip_\w+|crop|rotation|shift|zoom|shear)")
# With one of these, two calls may draw alike, or a draw may go where it cannot be followed.
_OF_A_SEED = re.compile(r"seed|state|(default_rng|Random)\(\w|\b(out|output|dst)=", re.IGNORECASE)
_HIDING = (ast.Global, ast.Nonlocal, ast.Match, *script.SCOPES)
_SIZES, _CHANNELS = ("shape", "size", "dtype", "ndim", "len"), ("-1", "2", "3")
_VIEWING = re.compile(
    r"reshape|ravel|view|squeeze|transpose|as\w*array|expand_dims|Draw"
    "|zip|enumerate|reversed|sorted|list|values|items|get"
)
_DEEPEST, _MOST_FOLLOWED = 4, 64
# This stands among the draws wherever a setting may switch a move off, and then the move does not count.
_DOUBT = frozenset({object()})


@dataclass(frozen=True)
class Move:
    place: Place
    draws: frozenset[object]
    function: str  # that makes it; a cut has none


@dataclass(frozen=True)
class Made:
    """Says what a Python value is made of. When in doubt, it has more draws and fewer moves."""

    is_data: bool = False
    draws: frozenset[object] = frozenset()
    moves: frozenset[Move] = frozenset()  # of all its pixels
    items: tuple["Made", ...] = ()  # of a tuple

    def given(self, draws: frozenset[object]) -> "Made":
        return replace(self, draws=self.draws | draws, items=tuple(each.given(draws) for each in self.items))


class _CannotFollow(Exception):
    pass


def results_of(function: Written | None) -> Sequence[Made]:
    """Return the parts of what the function returns or yields, or nothing if it cannot be followed."""
    try:
        result = _Reader(function).read() if function else Made()
    except _CannotFollow:
        return ()
    parts = (result.items or (result,)) if result.draws - _DOUBT else ()
    return [replace(each, draws=each.draws - _DOUBT) for each in parts]


def _draws_of(parts: Iterable[Made]) -> frozenset[object]:
    return frozenset().union(*(each.draws for each in parts))


def _combined(parts: Sequence[Made]) -> Made:
    """Return a value that is computed from all of these. Mixed with a picture that stays, it stays."""
    pictures = [each.moves for each in parts if each.is_data]
    moves = frozenset.intersection(*pictures) if pictures else frozenset()
    # Whatever is given the draw again may undo the move, as when a cut is padded back to its place.
    again = _draws_of(each for each in parts if not each.is_data)
    return Made(bool(pictures), _draws_of(parts), frozenset(each for each in moves if not each.draws & again))


def _either(options: Sequence[Made]) -> Made:
    are_alike = len({len(each.items) for each in options}) == 1
    return Made(
        any(each.is_data for each in options),
        _draws_of(options),
        frozenset().union(*(each.moves for each in options)),
        tuple(map(_either, zip(*(each.items for each in options), strict=True))) if are_alike else (),
    )


@dataclass(eq=False)
class _Reader:
    """Goes once through a function's statements."""

    function: Written
    depth: int = 0
    deciding: frozenset[object] = frozenset()  # the draws on which it depends whether this statement runs
    settings: dict[str, Any] = field(default_factory=dict)  # the parameters whose values are known
    uses: Counter[object] = field(default_factory=Counter)  # counts draws and followed calls for all readers
    names: dict[str, Made] = field(default_factory=dict)
    results: list[Made] = field(default_factory=list)
    views: dict[str, set[str]] = field(default_factory=dict)  # the names whose arrays a name may share
    always_given: set[str] = field(default_factory=set)  # the names that are among all of the results
    written_in_place: frozenset[object] = frozenset()  # draws that a caller's arrays may have got

    def read(self, arguments: Sequence[Made] | None = None, **keywords: Made) -> Made:
        tree = self.function.tree
        body = [ast.Return(tree.body)] if isinstance(tree, ast.Lambda) else tree.body
        nodes = [node for statement in body for node in ast.walk(statement)]
        sets = any(isinstance(each, ast.Attribute) and isinstance(each.ctx, ast.Store) for each in nodes)
        calls = (ast.unparse(each) for each in nodes if isinstance(each, ast.Call))
        if sets or any(isinstance(each, _HIDING) for each in nodes) or any(map(_OF_A_SEED.search, calls)):
            raise _CannotFollow
        names = [each.arg for each in tree.args.args[self.function.is_method :]]
        given = [Made(is_data=True)] * len(names) if arguments is None else arguments
        if len(given) > len(names) or tree.args.kwarg:
            raise _CannotFollow
        self.names = dict(zip(names, given, strict=False)) | keywords
        # A generator that has begun holds values in these, which say nothing of its next round.
        self.settings |= dict.fromkeys(script.names_in(tree, ast.Store), UNKNOWN)
        ends = [each for each in nodes if isinstance(each, ast.Return | ast.Yield)]
        self.always_given = set.intersection(*[script.names_in(end, ast.Load) for end in ends] or [set()])
        self._run(body)
        return _either(self.results)

    def _resolve(self, names: Sequence[str]) -> Any:
        if names[0] in self.settings:
            return functools.reduce(script.attribute, names[1:], self.settings[names[0]])
        return self.function.resolve(names)

    def _may_be_off(self, node: ast.AST) -> bool:
        """Return whether a chance or a range is a setting that is 0, or that is looked up by its name."""
        return any(
            script.value_of(each, self._resolve) == 0
            if isinstance(each, ast.Name | ast.Attribute)
            else isinstance(each, ast.Constant) and isinstance(each.value, str)
            for each in ast.walk(node)
        )

    def _deciding_in(self, test: ast.expr) -> frozenset[object]:
        """Return the draws in a test, and doubt if something else that is not known has a say."""
        if isinstance(test, ast.BoolOp):
            open_parts = (each for each in test.values if script.value_of(each, self._resolve) is UNKNOWN)
            return frozenset().union(*map(self._deciding_in, open_parts))
        draws = self._value(test).draws
        return draws if draws and not self._may_be_off(test) else draws | _DOUBT

    def _run(self, block: Iterable[ast.AST]) -> bool:
        """Follow the statements, and return whether they always leave their block."""
        return any(map(self._run_one, block))

    def _run_one(self, statement: ast.AST) -> bool:
        match statement:
            case (
                ast.Return(value=ast.expr() as value)
                | ast.Expr(value=ast.Yield(value=ast.expr() as value) | ast.YieldFrom(value=value))
            ):
                self.results.append(self._result(value))
            case ast.Assign(targets=targets, value=value):
                made = self._value(value).given(self.deciding)
                for target in targets:
                    self._assign(target, made)
                    self._note_sharing(target, value, made)
            case ast.AnnAssign(target=target, value=ast.expr() as value):
                self._assign(target, self._value(value).given(self.deciding))
            case ast.AugAssign(target=target, value=value):
                self._write_into(target, self._value(value))
            case ast.If():
                return self._choose(statement)
            case ast.For(target=target, iter=rows, body=body):
                self._assign(target, self._row_of(rows))
                self._note_sharing(target, rows, Made())
                # The count of rounds may be a draw, as that of quarter turns is.
                before = self.deciding
                self.deciding |= self._value(rows).draws if last_name(rows) == "range" else frozenset()
                self._run(body)
                self.deciding = before
            case ast.Expr(value=ast.Call() as call):
                made = self._value(call)
                is_kept = last_name(call) == "append" and len(call.args) == 1
                for each in (getattr(call.func, "value", call.func), *(() if is_kept else call.args)):
                    self._write_into(each, made if is_kept else Made(draws=made.draws))
            case ast.While(body=body) | ast.With(body=body) | ast.Try(body=body):
                self._run(body)
        for name in ("orelse", "finalbody"):
            self._run(getattr(statement, name, ()))
        return isinstance(statement, ast.Return | ast.Raise | ast.Continue | ast.Break)

    def _row_of(self, rows: ast.expr) -> Made:
        return replace(self._value(rows), is_data=last_name(rows) != "range", items=())

    def _choose(self, choice: ast.If) -> bool:
        if (taken := script.branches(choice, self._resolve)[0]) is not None:
            return self._run(taken)
        before, deciding, ends = self.names, self.deciding, []
        self.deciding |= self._deciding_in(choice.test)
        for block in (choice.body, choice.orelse):
            self.names = dict(before)
            ends += [] if self._run(block) else [self.names]
        names = {name for end in ends for name in end}
        self.names = {name: _either([end[name] for end in ends if name in end]) for name in names} or before
        if not any(isinstance(each, ast.Return) for each in ast.walk(choice)):
            self.deciding -= _DOUBT - deciding  # To skip a bad example is to switch nothing off.
        self.deciding = deciding if len(ends) == 2 else self.deciding
        return not ends

    def _result(self, node: ast.expr) -> Made:
        if isinstance(node, ast.Tuple | ast.List):
            items = tuple(map(self._result, node.elts))
            return replace(_combined(items), items=items)
        return self._value(node).given(
            frozenset() if getattr(node, "id", "") in self.always_given else self.deciding
        )

    def _assign(self, target: ast.expr, made: Made) -> None:
        if isinstance(target, ast.Name):
            self.names[target.id] = made
        elif isinstance(target, ast.Tuple | ast.List):
            parts = made.items if len(made.items) == len(target.elts) else [made] * len(target.elts)
            for each, part in zip(target.elts, parts, strict=True):
                self._assign(each, part)
        elif made.draws - _DOUBT and ast.unparse(target).split("[")[0].split(".")[0] not in self.names:
            raise _CannotFollow  # The draw is kept outside, where any code may read it.
        else:
            self._write_into(target, made)

    def _note_sharing(self, target: ast.expr, value: ast.expr, made: Made) -> None:
        """Note that the target is a view of other arrays, or a batch's row that is moved in its place."""
        is_new = isinstance(value, ast.Call) and not _VIEWING.fullmatch(last_name(value))
        if not (is_new or isinstance(value, ast.BinOp)):
            for name in script.names_in(target, ast.Store):
                shared = script.names_in(value, ast.Load)
                self.views[name] = shared.union(*(self.views.get(each, ()) for each in shared))
        match target:
            case ast.Subscript(value=ast.Name(id=name), slice=ast.Name()) if name in self.names:
                if ast.unparse(target) in ast.unparse(value):
                    self.names[name] = replace(self.names[name], moves=self.names[name].moves | made.moves)

    def _write_into(self, target: ast.expr, made: Made) -> None:
        """Note a change in place. Only an empty list or buffer takes on the moves of what is put in it."""
        draws = made.draws | self.deciding | self._value(target).draws
        while isinstance(target, ast.Subscript | ast.Attribute | ast.Starred):
            target = target.value
        if isinstance(target, ast.Name) and (old := self.names.get(target.id)) is not None:
            self.names[target.id] = replace(old if old.is_data else made, items=()).given(draws)
            self.written_in_place |= draws if old.is_data else frozenset()
            viewers = {name for name, shared in self.views.items() if target.id in shared}
            for name in (self.views.get(target.id, set()) | viewers) & self.names.keys():
                self.names[name] = self.names[name].given(draws)

    def _value(self, node: ast.AST) -> Made:
        match node:
            case ast.Name(id=name):
                return self.names.get(name, Made())
            case ast.Attribute() | ast.Call() if last_name(node) in _SIZES:
                return Made()
            case ast.Tuple(elts=parts) | ast.List(elts=parts):
                items = tuple(map(self._value, parts))
                return replace(_combined(items), items=items)
            case ast.IfExp(test=test, body=one, orelse=other):
                if (taken := script.branches(node, self._resolve)[0]) is not None:
                    return self._value(taken)
                before, self.deciding = self.deciding, self.deciding | (draws := self._deciding_in(test))
                made, self.deciding = _either([self._value(one), self._value(other)]), before
                return made.given(draws)
            case ast.ListComp(elt=element) | ast.GeneratorExp(elt=element):
                for loop in node.generators:
                    self._assign(loop.target, self._row_of(loop.iter))
                return replace(self._value(element), items=())
            case ast.NamedExpr(target=target, value=value):
                self._assign(target, made := self._value(value))
                return made
            case ast.Subscript():
                return self._part_of(node)
            case ast.Call():
                return self._called(node)
        return _combined([self._value(each) for each in ast.iter_child_nodes(node)])

    def _part_of(self, node: ast.Subscript) -> Made:
        whole, indices = self._value(node.value), getattr(node.slice, "elts", [node.slice])
        is_data = whole.is_data or not isinstance(node.slice, ast.Constant)
        drawn = [self._value(each).draws for each in indices]
        made = Made(is_data, whole.draws.union(*drawn), frozenset() if whole.items else whole.moves)
        sides = 3 if len(indices) == 4 else 2
        for at, (index, draws) in enumerate(zip(indices[:sides], drawn, strict=False)):
            if not isinstance(index, ast.Slice):
                break
            is_reversed = index.step is not None and ast.unparse(index.step) == "-1"
            # A cut of the first axis alone may pick rows of a batch, or frames of a film.
            has_company = at or any(getattr(each, "lower", None) for each in indices[1:2])
            if is_reversed or (index.lower is not None and has_company):
                made = self._moved(made, node, draws | self.deciding if is_reversed else draws)
        return made

    def _called(self, call: ast.Call) -> Made:
        given = [*call.args, *(each.value for each in call.keywords)]
        parts, name = [*map(self._value, given)], last_name(call)
        callee = script.written(self._resolve(ast.unparse(call.func).split(".")))
        if callee is not None:
            return self._follow(callee, call, parts)
        parts = [*filter(lambda each: each != Made(), [self._value(call.func)]), *parts]
        if _DRAWING_AND_MOVING.fullmatch(name):
            return self._moved(_combined(parts), call, frozenset({object()}))
        if script.is_a_draw(call, self._resolve):
            return Made(draws=_draws_of(parts) | self._drawn_by(call))
        axes = [each.value for each in call.keywords if each.arg == "axis"] or given[-1:]
        is_of_channels = name in ("flip", "roll") and any(ast.unparse(each) in _CHANNELS for each in axes)
        mirrors = name == "transpose" and re.search("FLIP_|ROTATE_", ast.unparse(call))
        if parts and (mirrors or _MOVING.fullmatch(name)) and not is_of_channels:
            steering = _draws_of(parts[1:]) | self.deciding
            return self._moved(replace(parts[0], items=()), call, steering)
        return _combined([*parts, Made(is_data=name == "next")])

    def _drawn_by(self, call: ast.Call) -> frozenset[object]:
        names = ast.unparse(call.func).split(".")
        holder, drawn = self._resolve(names[:-1] or names), frozenset({object()})
        if holder is UNKNOWN or script.is_generator(holder):
            # Two generators may have one seed, and then their first draws are alike, and their second.
            key = (self, *names[:-1]) if holder is UNKNOWN else id(holder)
            self.uses[key] += 1
            drawn |= {("own generator", self.uses[key])}
        return drawn | _DOUBT if self._may_be_off(call) else drawn

    def _follow(self, callee: Written, call: ast.Call, parts: Sequence[Made]) -> Made:
        self.uses["calls"] += 1
        if self.depth >= _DEEPEST or self.uses["calls"] > _MOST_FOLLOWED:
            raise _CannotFollow
        if any(isinstance(each, ast.Starred) for each in call.args) or not all(k.arg for k in call.keywords):
            raise _CannotFollow
        settings = {**callee.defaults} | {
            name: each.value
            if isinstance(each, ast.Constant)
            else self._resolve(ast.unparse(each).split("."))
            for name, each in script.arguments_of(call, callee).items()
        }
        reader, count = _Reader(callee, self.depth + 1, self.deciding, settings, self.uses), len(call.args)
        keywords: dict[Any, Made] = {
            k.arg: part for k, part in zip(call.keywords, parts[count:], strict=True)
        }
        result = reader.read(parts[:count], **keywords)
        for each in (*call.args, *(k.value for k in call.keywords)) if reader.written_in_place else ():
            self._write_into(each, Made(draws=reader.written_in_place))
        return result

    def _moved(self, picture: Made, node: ast.expr, draws: frozenset[object]) -> Made:
        move = Move(Place(self.function.file, node.lineno), draws, last_name(node))
        # The same function with the same draws may turn the picture back, as after a blur along its rows.
        undone = {each for each in picture.moves if (each.function, each.draws) == (move.function, draws)}
        if undone and move.function:
            return replace(picture, moves=picture.moves - undone)
        is_sure = bool(draws) and _DOUBT.isdisjoint(draws | self.deciding)
        return replace(picture, moves=picture.moves | {move} if is_sure else picture.moves).given(draws)
