"""Find what has made a job slow, from the seconds that the job's clock has charged to each of its parts."""

import collections
import inspect
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, Protocol

import tensorflow as tf

from tfspeed.adapters import frameworks
from tfspeed.adapters.calls import ModelCall
from tfspeed.adapters.inputs import FitInput
from tfspeed.autotune.probe import Prober
from tfspeed.compiler.analysis import barriers
from tfspeed.compiler.analysis.facts import batch_size
from tfspeed.compiler.frontend.lift import outline
from tfspeed.compiler.ir import Batch, Map, Stage, Trait, walk
from tfspeed.compiler.ir.stages import UNKNOWN_LENGTH
from tfspeed.diagnosis.findings import labels
from tfspeed.diagnosis.findings.subject import finding
from tfspeed.experiment.budget import Budget
from tfspeed.experiment.job_clock import STEP, VALIDATION, Seconds
from tfspeed.internals.keras.keras_models import all_layers
from tfspeed.internals.user_files import is_users
from tfspeed.place import Place
from tfspeed.report import units
from tfspeed.report.entries import Finding
from tfspeed.report.parts.job_time import JobTime

_LEAST_SECONDS, _LEAST_SHARE = 1.0, 0.15
_LEAST_ROUNDS = 2
_LARGE_TABLE, _LEAST_SHARE_OF_WEIGHTS, _MOST_SHARE_OF_ROWS = 2_000_000, 0.8, 0.05
_CHUNK = 256
_CALLBACK_CURES = {
    "ModelCheckpoint": 'Save less often, with `save_freq="epoch"` or a larger number.',
    "BackupAndRestore": 'Save less often, with `save_freq="epoch"` or a larger number.',
    "TensorBoard": 'Pass `histogram_freq=0, write_images=False, update_freq="epoch"`.',
}


def _is_much(seconds: float, whole: float) -> bool:
    return seconds >= max(_LEAST_SECONDS, _LEAST_SHARE * whole)


def _took(seconds: float, spent: Seconds) -> str:
    return f"{units.duration(seconds)}, {seconds / sum(spent.values()):.0%} of this fit"


def slow_callbacks(call: ModelCall, spent: Seconds) -> Iterator[Finding]:
    given = call.arguments.get("callbacks")
    for callback in filter(None, tf.nest.flatten(getattr(given, "callbacks", given))):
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
                f"It took {_took(seconds, spent)}",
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
    if repeat is None or (length := _length_of(repeat.source)) <= 0:
        return
    needed = math.ceil(length * (batch_size(repeat) or 1) / (batch_size(root) or 1))
    if steps >= _LEAST_ROUNDS * needed:
        yield finding(
            "repeated-validation",
            "slow",
            call.place,
            f"validation_steps={steps} reads the validation data {steps / needed:.0f} times over",
            f"The extra rounds took {_took(spent[VALIDATION] * (1 - needed / steps), spent)}",
            f"Pass `validation_steps={needed}`: it counts batches, not examples.",
        )


def _length_of(stage: Stage) -> int:
    """Return the number of the stage's elements, or 0 if they cannot be counted in a moment."""
    if stage.length != UNKNOWN_LENGTH:
        return stage.length
    if isinstance(stage, Batch):
        return (_length_of(stage.source) + (stage.size - 1) * (not stage.drops_remainder)) // stage.size
    if isinstance(stage, Map) or stage.has(Trait.KEEPS_ALL):
        return _length_of(stage.source)
    are_records = stage.spec == tf.TensorSpec([], tf.string) and not any(
        map(barriers.is_barrier, walk(stage))
    )
    sizes = (
        [len(part) for [part] in labels.first_chunks(Prober(Budget(60)), stage, _CHUNK)]
        if are_records
        else []
    )
    return sum(sizes) if sizes and sizes[-1] < _CHUNK else 0


def _ids_in_a_batch(table: Any, data: FitInput) -> int:
    """Return how many rows a batch can look up in the table, or 0 if that is not known."""
    shape = getattr(getattr(table, "input", None), "shape", None)
    if shape is not None and all(shape[1:]):
        return math.prod(shape[1:]) * (data.batch_size or 0)
    # A subclassed model shows no shapes, so any number among its inputs may be an id.
    inputs = data.x.element_spec if data.kind == "dataset" else (data.x,)
    parts = tf.nest.flatten(inputs[0] if isinstance(inputs, tuple) else inputs) if data.batch_size else []
    sizes = [math.prod(side or 0 for side in getattr(part, "shape", (0, 0))[1:]) for part in parts]
    are_numbers = not any(str(getattr(part, "dtype", "")) in (str(tf.string), "object") for part in parts)
    return sum(sizes) * (data.batch_size or 0) if all(sizes) and are_numbers else 0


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
    is_plain = type(optimizer).__name__ == "SGD" and not optimizer.momentum and not optimizer.weight_decay
    if is_plain or size < max(_LARGE_TABLE, _LEAST_SHARE_OF_WEIGHTS * weights):
        return
    if (
        0
        < (rows := _ids_in_a_batch(table, FitInput(call.arguments)))
        <= _MOST_SHARE_OF_ROWS * table.input_dim
    ):
        yield finding(
            "dense-embedding-update",
            "slow",
            call.place,
            f"{type(optimizer).__name__} rewrites all {table.input_dim:,} rows of {table.name} in each step, "
            f"and a batch uses at most {rows:,}",
            f"The tables are {size / weights:.0%} of the weights, and the whole steps took "
            f"{_took(spent[STEP], spent)}",
            "Use larger batches, a smaller vocabulary, or `optimizer=keras.optimizers.SGD()`, which without "
            "momentum touches only the rows in use.",
        )


class FirstCallOfAShape(Protocol):
    """Describes a call that had to compile its function. All calls of one function have the same `times`."""

    @property
    def times(self) -> Any: ...

    @property
    def compiling_seconds(self) -> float: ...


def recompiling(calls: Iterable[FirstCallOfAShape], usual: int, whole: float) -> Iterator[Finding]:
    """Report each function that XLA has compiled more than the `usual` number of times, at a large cost."""
    by_function = collections.defaultdict(list)
    for call in calls:
        by_function[id(call.times)].append(call)
    for own in by_function.values():
        if own[0].times.xla and _is_much(
            seconds := sum(call.compiling_seconds for call in own[usual:]), whole
        ):
            yield finding(
                "recompiling",
                "slow",
                own[0].times.place,
                f"XLA compiled the step again for each of {len(own):,} shapes of a batch",
                f"That took {units.duration(seconds)}, {seconds / whole:.0%} of the job",
                "Pad the batches to a few lengths, as bucket_by_sequence_length does with "
                "pad_to_bucket_boundary=True, or pass `jit_compile=False`.",
            )


def with_time(found: Finding, spent: JobTime) -> Finding:
    """Add to `eager-step` what those steps have then taken. No other early finding has a clock of its own."""
    if found.code != "eager-step" or not spent.step:
        return found
    took = f"these steps took {units.duration(spent.step)}, {spent.step / spent.total:.0%} of the job"
    return replace(found, cost=f"{found.cost}; {took}")
