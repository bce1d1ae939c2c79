"""`tfspeed.explain`: profile a model and its data in the caller's process."""

import math
import os
from collections.abc import Iterable
from dataclasses import replace
from numbers import Real
from typing import Any

import keras
import tensorflow as tf

from tfspeed.adapters import frameworks, input_copies, state
from tfspeed.adapters.inputs import kind_of
from tfspeed.compiler.ir.places import place_in_stack
from tfspeed.diagnosis import rewrites
from tfspeed.diagnosis.findings.rules import Examiner, distinct
from tfspeed.diagnosis.profile import measure
from tfspeed.experiment import policy
from tfspeed.experiment.budget import Budget
from tfspeed.internals.frameworks import gpu_memory
from tfspeed.internals.graph import graphs
from tfspeed.refusal import Refusal
from tfspeed.report.entries import Part
from tfspeed.report.parts.profile import Profile, Unmeasured
from tfspeed.report.record import Report
from tfspeed.settings import DEFAULT_BUDGET, Settings

_SECONDS_TO_MEASURE = 25
_EPOCHS = 10  # any number above one


def explain(
    dataset: Any,
    model: keras.Model | None = None,
    *,
    batch_size: int | None = None,
    step_time: float | None = None,
    plan: str | os.PathLike[str] | None = None,
    cache: bool | str | os.PathLike[str] = True,
    budget: float = DEFAULT_BUDGET,
    memory: int | str | None = None,
    allow: str | Iterable[str] = (),
    skip: str | Iterable[str] = (),
) -> Report:
    """Report where training's time goes, what is silently wrong, and what `optimize` would do.

    The data, the model and its optimizer are left as they were. The report prints as text, renders in a
    notebook, and has `to_dict()`, `save(path)` and `save_plan(path)`.

    Args:
        dataset: The training data: a tf.data.Dataset, a keras.utils.PyDataset, or arrays as `(x, y)`.
        model: A compiled model. Without one, only the input is measured.
        batch_size: For arrays, as in `fit`.
        step_time: Milliseconds. A simulated accelerator that takes this long a step stands in for the model.
        plan, cache, budget, memory, allow, skip: As for `optimize`.
    """
    settings = Settings.checked(budget, allow, skip, cache, memory).following(plan)
    gpu_memory.leave_to_others()
    arguments = _arguments_of_fit(dataset, batch_size)
    if model is not None and not _is_compiled_model(model):
        raise ValueError(f"model must be a compiled keras.Model; this {type(model).__name__} is not")
    if step_time is not None and not (isinstance(step_time, Real) and 0 < step_time < math.inf):
        raise ValueError(f"step_time must be a number of milliseconds above zero, not {step_time!r}")

    place = place_in_stack(graphs.current_stack())
    shares: dict[int | None, float] = {}
    with state.random_state_kept():
        findings = distinct(Examiner().training(model, arguments, place))
        part: Part
        try:
            copy = input_copies.copy_for_timing(arguments, Budget(math.inf), "pure-python" in settings.allow)
            job = measure.ProfiledJob(copy, step_time=step_time and step_time / 1000, place=place)
            part, shares = _measured(job, model)
        except Refusal as refusal:
            part = Unmeasured(refusal.code, refusal.reason)
        pipelines = []
        if isinstance(dataset, tf.data.Dataset):
            pipelines.append(rewrites.record_of_search(dataset, "dataset", shares, settings, quiet=False))
    return Report(tuple(pipelines), getattr(part, "bottleneck", None), findings, parts=(part,))


def _is_compiled_model(model: Any) -> bool:
    if frameworks.name_of(model) == "keras-2":
        return model.optimizer is not None
    return isinstance(model, keras.Model) and model.compiled


def _measured(job: measure.ProfiledJob, model: keras.Model | None) -> tuple[Profile, dict[int | None, float]]:
    """Profile the job. Where the model's step may not be tried, measure the input alone."""
    try:
        with measure.with_model(job, model, borrowed=True) as with_step:
            return measure.measure(with_step, policy.deadline(_SECONDS_TO_MEASURE))
    except Refusal as refusal:
        if model is None or refusal.code != "side-effects":
            raise
        note = f"The model was not timed: {refusal}. tfspeed profile times it in a process of its own."
    found, shares = measure.measure(job, policy.deadline(_SECONDS_TO_MEASURE))
    return replace(found, notes=(*found.notes, note)), shares


def _arguments_of_fit(data: Any, batch_size: int | None) -> dict[str, Any]:
    if isinstance(data, tf.data.Dataset | keras.utils.PyDataset):
        if batch_size is not None:
            raise ValueError(f"batch_size is for arrays; a {type(data).__name__} makes its own batches")
        return {"x": data, "epochs": _EPOCHS}
    parts = data if isinstance(data, tuple) else (data,)
    if not 0 < len(parts) <= 3 or kind_of(parts[0]) != "arrays":
        raise TypeError(
            "tfspeed.explain takes a tf.data.Dataset, a keras.utils.PyDataset or arrays as (x, y), "
            f"not {type(data).__name__}"
        )
    return dict(zip(("x", "y", "sample_weight"), parts, strict=False), batch_size=batch_size)
