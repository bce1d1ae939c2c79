"""List a pipeline stage by stage, with the user's source lines that each map holds."""

import linecache
from collections.abc import Iterator, Mapping

from tfspeed.compiler.ir.ops import Function, Op
from tfspeed.compiler.ir.places import place_of_op
from tfspeed.compiler.ir.stages import Stage, label
from tfspeed.place import Place
from tfspeed.report.entries import ListedLine, ListedStage


def listing(
    stage: Stage, shares: Mapping[int | None, float] | None = None, depth: int = 0
) -> tuple[ListedStage, ...]:
    """List the stages in the order of the data. The branches of a zip come before it, one level deeper.

    `shares` holds each stage's share of the work, by its tag.
    """
    deeper = depth + (len(stage.inputs) > 1)
    earlier = tuple(listed for source in stage.inputs for listed in listing(source, shares, deeper))
    ops: dict[tuple[str, Place], list[str]] = {}
    for function in stage.functions.values():
        for how, op in _ops_and_how_they_run(function, ""):
            if (place := place_of_op(op)) is not None:
                # The op as it was written, whatever it has been turned into.
                ops.setdefault((how, place), []).append(op.traceback.op.type)
    lines = tuple(
        ListedLine(
            at.file, at.line, linecache.getline(at.file, at.line).strip(), tuple(dict.fromkeys(types)), how
        )
        for (how, at), types in sorted(
            ops.items(), key=lambda item: (item[0][0] != "cached", item[0][1].file, item[0][1].line)
        )
    )
    return (*earlier, ListedStage(label(stage), depth, lines, (shares or {}).get(stage.tag)))


def _ops_and_how_they_run(function: Function, how: str) -> Iterator[tuple[str, Op]]:
    for op in function.ops:
        if op.cache is not None:
            yield from _ops_and_how_they_run(op.cache.body, "cached")
        elif op.bodies and op.bodies[0].compiled and op.bodies[0].traced is None:
            yield from _ops_and_how_they_run(op.bodies[0], "xla")
        else:
            yield how, op
