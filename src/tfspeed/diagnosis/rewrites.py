"""Record a pipeline before and after the compiler, with each stage's share of the work."""

from collections.abc import Mapping
from dataclasses import replace

import tensorflow as tf

from tfspeed.autotune.probe import Prober
from tfspeed.autotune.search import Outcome, release, search
from tfspeed.compiler.analysis.access_pattern import AccessPattern
from tfspeed.compiler.ir.stages import Stage, describe
from tfspeed.diagnosis.listing import listing
from tfspeed.diagnosis.profile import stage_costs
from tfspeed.experiment.budget import Budget, run_within
from tfspeed.report.entries import PipelineRecord
from tfspeed.settings import Settings

_SECONDS_FOR_STAGES = 5


def record_as_written(root: Stage, use: str, shares: Mapping[int | None, float]) -> PipelineRecord:
    return PipelineRecord(use, describe(root), describe(root), stages_before=listing(root, shares))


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
    before = () if outcome.before is None else listing(outcome.before, shares)
    after = before if outcome.after is None or outcome.after is outcome.before else listing(outcome.after)
    return replace(outcome.record, stages_before=before, stages_after=after)
