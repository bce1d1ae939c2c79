"""Tell from the costs of a pipeline's ops how much a candidate could gain, and what stays untouched."""

import collections
from collections.abc import Iterator, Mapping, Sequence

from tfspeed.compiler.ir import Function, Op, Stage, place_of_op, walk
from tfspeed.compiler.ir.stages import ops_in
from tfspeed.experiment.decisions import declined
from tfspeed.place import Place, file_and_line
from tfspeed.refusal import Refusal
from tfspeed.report.entries import Decision

UNTOUCHED = "untouched"
_CALL_SECONDS = 2e-6  # of any op, besides its kernel
_MOST_OF_THE_TIME, _LEAST_SHARE_NAMED, _MOST_NAMED = 0.5, 0.1, 3

_Mark = tuple[object, str]  # tells an op of the user's from one that has taken its place


def share_at_stake(
    costs: Mapping[Op, float], written: Stage, base: Stage, candidate: Stage, examples: int
) -> float | None:
    """Return the share of the base's time that goes to the ops that a candidate replaces, if that is known.

    `costs` are those of the pipeline as `written`, for one element of so many `examples`.
    """
    before = _plain_ops(base)
    gone, known = before - _plain_ops(candidate), {_mark(op) for op in ops_in(written)}
    # What a rewrite has written was not measured, and a pass that changes no op may still save time.
    if not gone or any(op.bodies and _mark(op) in gone - known for op in ops_in(base)):
        return None
    if len(gone - known) > len(gone) / 2:
        return None
    left = {_mark(op): seconds for op, seconds in costs.items() if _mark(op) in before}
    at_stake = sum(left.get(mark, 0) + examples * _CALL_SECONDS for mark in gone)
    return at_stake / (sum(left.values()) + len(before) * examples * _CALL_SECONDS)


def untouched(
    costs: Mapping[Op, float], best: Stage, decisions: Sequence[Decision], may_cache: bool
) -> Iterator[Decision]:
    """Name the costliest ops that still run as written, if most of the pipeline's time went to such ops."""
    plain, total = _plain_ops(best), sum(costs.values())
    shares = collections.Counter[tuple[str, Place | None]]()
    for op in costs:
        if _mark(op) in plain and costs[op]:
            shares[op.type, place_of_op(op)] += costs[op] / total  # type: ignore[assignment]
    if shares.total() < _MOST_OF_THE_TIME:
        return
    for rank, ((kind, place), share) in enumerate(shares.most_common(_MOST_NAMED)):
        if rank == 0 or share >= _LEAST_SHARE_NAMED:
            reason = f"{kind} took {share:.0%} of the pipeline's time, and still runs as written: "
            yield declined("op", Refusal(UNTOUCHED, reason + _why(kind, place, decisions, may_cache), place))


def _why(kind: str, place: Place | None, decisions: Sequence[Decision], may_cache: bool) -> str:
    others = [each for each in decisions if each.outcome != "kept"]
    is_cut_short = any(each.code == "out-of-time" for each in others)
    of_cache = next((each.reason for each in others if each.rewrite == "cache"), None)
    if kind.startswith(("Decode", "ReadFile")) and (of_cache or not may_cache or not is_cut_short):
        why = (
            (of_cache or "the pipeline has no safe place for one") if may_cache else "caching is switched off"
        )
        return f"only a cache could spare it, and {why}"
    named = [each for each in others if each.reason.startswith(f"{kind} ")]
    if at_line := named or [d for d in others if place and (d.file, d.line) == file_and_line(place)]:
        return at_line[0].reason.rpartition(": ")[2]
    if is_cut_short:
        return "the budget ran out; a larger one may find more"
    return "no rewrite has a faster form of it that gives the same values"


def _mark(op: Op) -> _Mark:
    return op.done, op.type


def _plain_ops(root: Stage) -> set[_Mark]:
    """Return the ops that run one at a time: outside any cache and any compiled function."""

    def inside(function: Function) -> Iterator[Op]:
        for op in () if function.compiled and function.traced is None else function.ops:
            yield op
            yield from (inner for body in op.bodies for inner in inside(body))

    return {_mark(op) for stage in walk(root) for each in stage.functions.values() for op in inside(each)}
