"""List a pipeline before and after the compiler, with each stage's source lines and share of the work."""

import linecache
from collections.abc import Iterator, Mapping
from dataclasses import replace

import tensorflow as tf

from tfspeed.autotune.probe import Prober
from tfspeed.autotune.search import Outcome, release, search
from tfspeed.compiler.analysis.access_pattern import AccessPattern
from tfspeed.compiler.ir import Function, Op, place_of_op
from tfspeed.compiler.ir.stages import Stage, describe, label
from tfspeed.diagnosis.profile import stage_costs
from tfspeed.experiment.budget import Budget, run_within
from tfspeed.place import Place
from tfspeed.report.entries import ListedLine, ListedStage, PipelineRecord
from tfspeed.settings import Settings

_SECONDS_FOR_STAGES = 5


def _listing(
    stage: Stage, shares: Mapping[int | None, float] | None = None, depth: int = 0
) -> tuple[ListedStage, ...]:
    """List the stages in the order of the data. The branches of a zip come before it, one level deeper.

    `shares` holds each stage's share of the work, by its tag.
    """
    deeper = depth + (len(stage.inputs) > 1)
    earlier = tuple(listed for source in stage.inputs for listed in _listing(source, shares, deeper))
    ops: dict[tuple[str, Place], list[str]] = {}
    for function in stage.functions.values():
        for how, op in _ops_and_how_they_run(function, ""):
            if (place := place_of_op(op)) is not None:
                # The op as it was written, whatever it has been turned into.
                ops.setdefault((how, place), []).append(op.traceback.op.type)
    lines = []
    for how, at in sorted(ops, key=lambda key: (key[0] != "cached", key[1].file, key[1].line)):
        source = linecache.getline(at.file, at.line).strip()
        lines.append(ListedLine(at.file, at.line, source, tuple(dict.fromkeys(ops[how, at])), how))
    return (*earlier, ListedStage(label(stage), depth, tuple(lines), (shares or {}).get(stage.tag)))


def _ops_and_how_they_run(function: Function, how: str) -> Iterator[tuple[str, Op]]:
    for op in function.ops:
        if op.cache is not None:
            yield from _ops_and_how_they_run(op.cache.body, "cached")
        elif op.bodies and op.bodies[0].compiled and op.bodies[0].traced is None:
            yield from _ops_and_how_they_run(op.bodies[0], "xla")
        else:
            yield how, op


def record_as_written(root: Stage, use: str, shares: Mapping[int | None, float]) -> PipelineRecord:
    return PipelineRecord(use, describe(root), describe(root), stages_before=_listing(root, shares))


def record_of_search(
    dataset: tf.data.Dataset, use: str, shares: Mapping[int | None, float], settings: Settings, quiet: bool
) -> PipelineRecord:
    outcome = search(dataset, settings, AccessPattern(), quiet)
    release(outcome)
    return replace(_listed(outcome, shares), use=use)


def with_measured_stages(outcome: Outcome) -> PipelineRecord:
    """Return a search's record with its stages timed. The time that this takes counts as the search's."""
    if outcome.before is None:
        return outcome.record
    budget, measured = Budget(_SECONDS_FOR_STAGES), []
    root, prober = outcome.before, Prober(budget)
    run_within(budget, lambda: measured.extend(stage_costs.measure(root, prober, Budget(budget.seconds / 2))))
    # A share of only some of the work would mark the wrong stage.
    whole = len(measured) == len(stage_costs.busy_stages(root)) and not prober.stood_in
    record = _listed(outcome, stage_costs.shares(measured) if whole else {})
    return replace(record, search_seconds=record.search_seconds + budget.spent)


def _listed(outcome: Outcome, shares: Mapping[int | None, float]) -> PipelineRecord:
    before = () if outcome.before is None else _listing(outcome.before, shares)
    after = before if outcome.after is None or outcome.after is outcome.before else _listing(outcome.after)
    return replace(outcome.record, stages_before=before, stages_after=after)
