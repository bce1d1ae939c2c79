"""Define `tfspeed.tune`: the search of `tfspeed tune`, on a model of this process."""

import contextlib
import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import keras

from tfspeed.adapters.calls import ModelCall, epochs_of, is_dataset
from tfspeed.adapters.inputs import kind_of
from tfspeed.autotune import search as pipelines
from tfspeed.compiler.analysis.access_pattern import AccessPattern
from tfspeed.experiment.budget import Budget
from tfspeed.plan import plan_file
from tfspeed.plan.settings import DEFAULT_PLAN, DEFAULT_TUNING_BUDGET, Plan
from tfspeed.refusal import Refusal
from tfspeed.report.entries import Decision, PipelineRecord
from tfspeed.report.parts.training import checked_price
from tfspeed.report.record import Report
from tfspeed.settings import DEFAULT_BUDGET, Settings
from tfspeed.training import public_arguments
from tfspeed.training.planned_fit import PlannedFit
from tfspeed.training.recipes.target import TargetRequest
from tfspeed.training.search import moves
from tfspeed.training.search.plan_search import PlanSearch
from tfspeed.training.search.trial_runner import trial_runner_for

_NEEDS_PROCESS = Refusal(
    "needs-process", "it is fixed once TensorFlow has started; `tfspeed tune SCRIPT` tries it"
)


@dataclass(frozen=True, repr=False)
class Tuning(Report):
    """Reports what `tune` found, and can train by its plan."""

    _plan: Plan = Plan()  # noqa: RUF009  It is frozen.
    _call: ModelCall | None = field(default=None, compare=False)

    def fit(self, **arguments: Any) -> keras.callbacks.History:
        """Train the model by the plan, with the arguments that `tune` was given and these."""
        assert self._call is not None

        def warn(left_out: Decision) -> None:
            warnings.warn(f"the plan's {left_out.rewrite} is left out: {left_out.reason}", RuntimeWarning, 2)

        planned = PlannedFit(self._call.with_arguments(**arguments), self._plan, warn)
        return planned.fit(lambda call: call.model.fit(**call.arguments))


def tune(
    model: keras.Model,
    dataset: Any,
    y: Any = None,
    *,
    budget: float = DEFAULT_TUNING_BUDGET,
    allow: str | Iterable[str] = (),
    skip: str | Iterable[str] = (),
    target: str | float | None = None,
    price: float | None = None,
    plan: str | os.PathLike[str] | None = DEFAULT_PLAN,
    **fit_arguments: Any,
) -> Tuning:
    """Search the settings of `model.fit(dataset, y, **fit_arguments)`, and leave the model as it was.

    Ctrl-C ends the search with the best so far. The report that comes back has `fit()`, which trains by it.

    Args:
        model: A compiled model.
        dataset: A batched dataset, a PyDataset, or arrays as for `fit`.
        y: The targets, for arrays.
        budget: The seconds that the search may take.
        allow: "precision" and "recipe", and the words of `optimize`.
        skip: Names of changes to leave out.
        target: What a recipe must reach, such as 0.9 or "val_mae=2.5". By default, what `fit` reaches.
        price: Of this machine for an hour, to state the training's cost.
        plan: The file to write for `tfspeed run --plan`, or None.
        **fit_arguments: Such as `epochs`, `batch_size`, `validation_data` and `callbacks`.
    """
    written = public_arguments.checked("tune", model, {"x": dataset, "y": y, **fit_arguments})
    settings = Settings.checked(budget, allow, skip)
    request = TargetRequest.parsed(target, settings.allow)
    checked_price(price)
    path = None if plan is None else Path(plan).absolute()
    if path is not None:
        plan_file.require_replaceable(path)
    seconds, fast = Budget(settings.budget), ModelCall("fit", model, written)
    records: tuple[PipelineRecord, ...] = ()
    for_input = replace(settings, budget=min(DEFAULT_BUDGET, budget / 5), thorough=True)
    if kind_of(dataset) == "dataset":
        access = AccessPattern("fit", True, epochs_of(written), may_stop="steps_per_epoch" in written)
        outcome = pipelines.search(dataset, for_input, access)
        records = (outcome.record,)
        if outcome.dataset is not dataset:
            fast = fast.with_input(outcome.dataset, outcome.after)
    if path is not None and is_dataset(held_out := written.get("validation_data")):
        access = AccessPattern("validation", True, epochs_of(written), may_stop="validation_steps" in written)
        pipelines.release(outcome := pipelines.search(held_out, for_input, access))
        records += (outcome.record,)
    with public_arguments.as_value_error("tune"), trial_runner_for(fast, borrows=True) as trials:
        job = trials.describe()
        refusals = {**job.facts.refusals, **dict.fromkeys(moves.PROCESS_MOVES, _NEEDS_PROCESS)}
        job = replace(job, facts=replace(job.facts, refusals=refusals), pipelines=records)
        search = PlanSearch(lambda _, *trial: trials.answer(*trial), job, settings, seconds, request)
        with contextlib.suppress(KeyboardInterrupt):
            search.run()
    found = search.plan()
    if path is not None:
        plan_file.write(found, path)
    report = search.report(found, None if plan is None else os.fspath(plan), price)
    return Tuning(**vars(report), _plan=found, _call=fast)
