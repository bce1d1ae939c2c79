"""Find what has made a `fit` slow, from the seconds that the job's clock has charged to each of its parts."""

import inspect
import math
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tfspeed.adapters import frameworks
from tfspeed.adapters.calls import ModelCall
from tfspeed.adapters.inputs import FitInput
from tfspeed.compiler.analysis.facts import batch_size
from tfspeed.compiler.frontend.lift import outline
from tfspeed.compiler.ir import Trait, walk
from tfspeed.diagnosis.findings.subject import finding
from tfspeed.experiment.job_clock import STEP, VALIDATION, Seconds
from tfspeed.internals.keras.keras_models import all_layers
from tfspeed.internals.user_files import is_users
from tfspeed.place import Place
from tfspeed.report import units
from tfspeed.report.entries import Finding

_LEAST_SECONDS, _LEAST_SHARE = 1.0, 0.15
_LEAST_ROUNDS = 2
_LARGE_TABLE, _LEAST_SHARE_OF_WEIGHTS, _MOST_SHARE_OF_ROWS = 2_000_000, 0.8, 0.05
_CALLBACK_CURES = {
    "ModelCheckpoint": 'Save less often: save_freq="epoch" or a larger number, and save_weights_only=True.',
    "BackupAndRestore": 'Save less often: save_freq="epoch", or a larger number.',
    "TensorBoard": 'Pass histogram_freq=0, write_images=False and update_freq="epoch".',
}


def _is_much(seconds: float, whole: float) -> bool:
    return seconds >= max(_LEAST_SECONDS, _LEAST_SHARE * whole)


def _took(seconds: float, spent: Seconds) -> str:
    return f"{units.duration(seconds)}, {seconds / sum(spent.values()):.0%} of this fit"


def slow_callbacks(call: ModelCall, spent: Seconds) -> Iterator[Finding]:
    for callback in call.arguments.get("callbacks") or ():
        name = type(callback).__name__
        if _is_much(seconds := spent.by_name("callbacks").get(name, 0), sum(spent.values())):
            hooks = (getattr(callback, each) for each in dir(type(callback)) if each.startswith("on_"))
            own = [code for hook in hooks if (code := _code_of(hook)) and is_users(code.co_filename)]
            first = min(own, key=lambda code: "batch" not in code.co_name, default=None)
            yield finding(
                "slow-callback",
                "slow",
                Place(first.co_filename, first.co_firstlineno) if first else call.place,
                f"training waits for the callback {name}",
                f"it took {_took(seconds, spent)}",
                _CALLBACK_CURES.get(
                    name, "Do its work less often, as in every tenth epoch, or on fewer examples."
                ),
            )


def _code_of(hook: Any) -> Any:
    return getattr(inspect.unwrap(hook), "__code__", None) if callable(hook) else None


def repeated_validation(call: ModelCall, spent: Seconds) -> Iterator[Finding]:
    steps, data = call.arguments.get("validation_steps"), call.arguments.get("validation_data")
    if not (steps and isinstance(data, tf.data.Dataset) and _is_much(spent[VALIDATION], sum(spent.values()))):
        return
    root = outline(data)
    repeat = next((stage for stage in walk(root) if stage.has(Trait.REPEATS)), None)
    if repeat is None or (length := repeat.inputs[0].length) <= 0:
        return
    needed = math.ceil(length * (batch_size(repeat) or 1) / (batch_size(root) or 1))
    if steps >= _LEAST_ROUNDS * needed:
        yield finding(
            "repeated-validation",
            "slow",
            call.place,
            f"validation_steps={steps} reads the validation data {steps / needed:.0f} times over",
            f"the extra rounds took {_took(spent[VALIDATION] * (1 - needed / steps), spent)}",
            f"Pass validation_steps={needed}: it counts batches, not examples.",
        )


def dense_embedding_update(call: ModelCall, spent: Seconds) -> Iterator[Finding]:
    """Report a table that dwarfs the other weights, and that the optimizer rewrites whole in each step."""
    model, optimizer = call.model, call.model.optimizer
    kind = frameworks.of(model).keras.layers.Embedding
    tables = [each for each in all_layers(model) if isinstance(each, kind) and each.trainable]
    if not tables or not _is_much(spent[STEP], sum(spent.values())):
        return
    table = max(tables, key=lambda each: each.input_dim * each.output_dim)
    size = sum(each.input_dim * each.output_dim for each in tables)
    weights = sum(math.prod(each.shape) for each in model.trainable_weights)
    ids = math.prod(side or 0 for side in getattr(getattr(table, "input", None), "shape", (0, 0))[1:])
    rows = ids * (FitInput(call.arguments).batch_size or 0)
    is_plain = type(optimizer).__name__ == "SGD" and not optimizer.momentum and not optimizer.weight_decay
    if is_plain or size < max(_LARGE_TABLE, _LEAST_SHARE_OF_WEIGHTS * weights):
        return
    if 0 < rows <= _MOST_SHARE_OF_ROWS * table.input_dim:
        yield finding(
            "dense-embedding-update",
            "slow",
            call.place,
            f"{type(optimizer).__name__} rewrites all {table.input_dim:,} rows of {table.name} in each step, "
            f"and a batch uses at most {rows:,}",
            f"the tables are {size / weights:.0%} of the weights, and the steps took "
            f"{_took(spent[STEP], spent)}",
            "Use larger batches, a smaller vocabulary, or SGD without momentum, which touches only the rows "
            "in use.",
        )


def recompiling(shapes: int, seconds: float, whole: float, place: Place | None) -> Iterator[Finding]:
    if _is_much(seconds, whole):
        yield finding(
            "recompiling",
            "slow",
            place,
            f"XLA compiled the step again for each of {shapes:,} shapes of a batch",
            f"that took {units.duration(seconds)}, {seconds / whole:.0%} of the job",
            "Pad the batches to a few lengths, as bucket_by_sequence_length does with "
            "pad_to_bucket_boundary=True, or pass jit_compile=False.",
        )
