"""Check a rewrite on a sample: given the same examples and draws, it must give the same elements."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfspeed.autotune.comparisons import comparison_name
from tfspeed.autotune.probe import Prober, require_room_for
from tfspeed.compiler.ir import Batch, Kind, Map, Stage, walk
from tfspeed.compiler.ir.stages import tagged
from tfspeed.internals.data import datasets
from tfspeed.internals.data.datasets import Element
from tfspeed.internals.graph.memo import Memo
from tfspeed.refusal import Refusal

_SHARE_OF_BUDGET = 0.1
_MOST_UNORDERED = 512
_SINGLE_EXAMPLES = 8
_REPEATS, _MOST_REPEATED = 4, 20_000  # of a sample that gives nothing
# Relative to the value, and a fifth of that relative to the largest value beside it.
_TOLERANCES = {tf.float16: 4e-3, tf.bfloat16: 3e-2, tf.float64: 1e-9, tf.complex128: 1e-9}
_FLOAT32_TOLERANCE = 1e-4

# Elements, and last the error that ended them if one did.
Run = list[Any]
# The comparisons that have come out well in this process, for whichever dataset.
_agreed: Memo[bytes, bool] = Memo(most_entries=1024)


class Verifier:
    def __init__(self, original: Stage, prober: Prober) -> None:
        self._original, self._prober = original, prober
        self._samples: dict[tuple[int | None, int], list[Element]] = {}
        self._expected: dict[object, Run] = {}
        self._too_slow_to_repeat: set[object] = set()
        self._verified: set[tuple[object, ...]] = set()

    def check(self, candidate: Stage) -> None:
        """Compare each stretch that differs from the original, fed with a sample of what comes before it."""
        for end in walk(candidate):
            if end.tag is None or _only_buffers(end):
                continue
            stretch, inputs = _stages_back_to_tags(end, set())
            written, _ = _stages_back_to_tags(
                tagged(self._original, end.tag), {source.tag for source in inputs}
            )
            if (key := _identity(stretch)) != _identity(written) and key not in self._verified:
                self._compare(written, stretch, [tagged(self._original, source.tag) for source in inputs])
                self._verified.add(key)

    def _compare(self, written: Sequence[Stage], rewritten: Sequence[Stage], inputs: Sequence[Stage]) -> None:
        """Raise a Refusal unless two stretches, each listed from its end, agree on a sample of `inputs`."""
        largest = max((stage.size for stage in (*written, *rewritten) if isinstance(stage, Batch)), default=1)
        # A full batch, or two small ones, and a short one.
        count = largest * (2 if largest < 16 else 1) + largest // 8 + 1 if largest > 1 else _SINGLE_EXAMPLES
        samples = {source.tag: self._sample(source, count) for source in inputs}
        if not all(samples.values()):
            raise Refusal("no-data", "the pipeline gave no elements to compare")
        outline = tuple((stage.op, *(op.type for op in stage.all_ops())) for stage in rewritten)
        name = (
            comparison_name(written, rewritten, samples, self._prober) if _agreed.has_met(outline) else None
        )
        if name is None or not _agreed.get(name):
            self._compare_on(samples, count, written, rewritten)
        if name is not None:
            _agreed.put(name, True)

    def _compare_on(
        self,
        samples: Mapping[int | None, Sequence[Element]],
        count: int,
        written: Sequence[Stage],
        rewritten: Sequence[Stage],
    ) -> None:
        if any(stage.arguments.get("reorders") for stage in rewritten):
            copies = (self._prober.for_comparing(stages[0], samples) for stages in (written, rewritten))
            _require_same_multiset(*(self._read(copy.dataset, _MOST_UNORDERED) for copy in copies))
            return
        # A repeat may make the stretch endless.
        most = 3 * count // max((stage.size for stage in written if isinstance(stage, Batch)), default=1) + 2
        if (key := (written[0], tuple(samples), count)) not in self._expected:
            dataset, budget = self._prober.for_comparing(written[0], samples).dataset, self._prober.budget
            start = budget.spent
            self._expected[key] = self._read(dataset, most)
            # A filter that drops every example makes the whole reading one call, which nothing can stop.
            if (budget.spent - start) * _REPEATS > budget.seconds * _SHARE_OF_BUDGET:
                self._too_slow_to_repeat.add(key)
        if (
            not self._expected[key]
            and samples
            and count < _MOST_REPEATED
            and key not in self._too_slow_to_repeat
        ):
            # A filter has left too few for a batch that drops its remainder, or a window is longer.
            longer = {tag: [*sample] * _REPEATS for tag, sample in samples.items()}
            self._compare_on(longer, count * _REPEATS, written, rewritten)
            return
        copy = self._prober.for_comparing(rewritten[0], samples)
        try:
            _require_same_run(written[0].spec, self._expected[key], self._read(copy.dataset, most))
            if copy.caches:
                # A new iterator is enough, unless a variable or a shuffle has moved on.
                starts_anew = all(isinstance(s, Map | Batch) for s in rewritten) and not copy.variables
                warm = copy if starts_anew else self._prober.for_comparing(rewritten[0], samples, copy.caches)
                _require_same_run(written[0].spec, self._expected[key], self._read(warm.dataset, most))
        finally:
            for cache in copy.caches.values():
                cache.leave_budget()

    def _read(self, dataset: tf.data.Dataset, most: int) -> Run:
        run: Run = []
        try:
            for element in itertools.islice(datasets.flat_iterator(dataset), most):
                self._prober.budget.check()
                run.append(require_room_for(element))
        except tf.errors.OpError as error:
            run.append(error)
        return run

    def _sample(self, stage: Stage, count: int) -> list[Element]:
        if (stage.tag, count) not in self._samples:
            seconds = self._prober.budget.seconds * _SHARE_OF_BUDGET
            self._samples[stage.tag, count] = self._prober.sample(stage, count, seconds)
        return self._samples[stage.tag, count]


def _stages_back_to_tags(end: Stage, stop_at: set[int | None]) -> tuple[list[Stage], list[Stage]]:
    """Return the stages from `end` back to tagged ones (in `stop_at`, if given), and those tagged ones."""
    inputs: list[Stage] = []
    inside, waiting = [], [end]
    while waiting:
        inside.append(stage := waiting.pop())
        for source in stage.inputs:
            stops = source.tag in stop_at if stop_at else source.tag is not None
            (inputs if stops else waiting).append(source)
    return inside, inputs


def _only_buffers(stage: Stage) -> bool:
    """Return whether it is an added prefetch, behind a stage that is compared in its own right."""
    return stage.kind is Kind.PREFETCH and stage.source.tag == stage.tag


def _identity(stages: Sequence[Stage]) -> tuple[object, ...]:
    return tuple(map(stage_identity, stages))


def stage_identity(stage: Stage) -> tuple[object, ...]:
    """Return what is equal for the copies of a stage that no rewrite has changed."""
    return stage.op, stage.direct, *stage.functions.values(), *map(id, stage.arguments.values())


def _require_same_run(spec: object, expected: Run, got: Run) -> None:
    errors = [[end for end in run[-1:] if isinstance(end, tf.errors.OpError)] for run in (expected, got)]
    if list(map(type, errors[0])) != list(map(type, errors[1])):
        error = (errors[1] or errors[0])[0]
        raise Refusal("differs", f"only one version raises {type(error).__name__}: {error.message[-200:]}")
    # A chunk meets a bad example sooner than a filter did.
    if len(expected) != len(got) and not errors[0]:
        raise Refusal("differs", "it gives another number of elements")
    pairs = [pair for pair in zip(expected, got, strict=False) if all(isinstance(e, list) for e in pair)]
    if not pairs:
        raise Refusal("no-data", "the sample left no elements to compare")
    for old, new in pairs:
        _require_same(spec, old, new)


def _require_same_multiset(expected: Run, got: Run) -> None:
    # Runs that were cut short hold different examples by right, and only their lengths can be compared.
    if any(isinstance(end, tf.errors.OpError) for run in (expected, got) for end in run[-1:]):
        raise Refusal("no-data", "the sample has a bad example")
    old, new = (
        sorted([tf.io.serialize_tensor(part).numpy() for part in element] for element in run)
        if len(run) < _MOST_UNORDERED
        else None
        for run in (expected, got)
    )
    if old != new:
        raise Refusal("differs", "it gives other examples")


def _require_same(spec: object, expected: Element, got: Element) -> None:
    wanted, found = (
        tf.nest.flatten(datasets.structured(spec, e), expand_composites=True) for e in (expected, got)
    )
    for number, (old, new) in enumerate(zip(wanted, found, strict=True)):
        if not tf.is_tensor(old) or old.dtype in (tf.variant, tf.resource):
            continue
        if old.shape != new.shape:
            raise Refusal("differs", f"part {number} of an element has shape {new.shape}, not {old.shape}")
        if not same_values(old, new):
            raise Refusal("differs", f"part {number} of an element has other values")


def same_values(expected: tf.Tensor, got: tf.Tensor) -> bool:
    old, new = np.asarray(expected.numpy()), np.asarray(got.numpy())
    if (equal := bool(np.array_equal(old, new))) or not (
        expected.dtype.is_floating or expected.dtype.is_complex
    ):
        return equal
    if expected.dtype.size == 2:
        old, new = old.astype("float32"), new.astype("float32")
    tolerance = _TOLERANCES.get(expected.dtype, _FLOAT32_TOLERANCE)
    scale = np.max(np.abs(old), initial=0, where=np.isfinite(old))
    return bool(np.allclose(new, old, rtol=tolerance, atol=tolerance * scale / 5, equal_nan=True))
