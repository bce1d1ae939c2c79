"""Watch the labels that Python's loaders hand to a training. Reading those ahead would change them."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tfspeed.adapters import frameworks
from tfspeed.adapters.calls import epochs_of
from tfspeed.adapters.inputs import FitInput
from tfspeed.compiler.analysis.facts import batch_size
from tfspeed.compiler.analysis.generators import next_row_call
from tfspeed.compiler.ir import Batch, Map, Op, Shuffle, Stage, Trait, edit, families
from tfspeed.diagnosis.findings import labels, mixing
from tfspeed.diagnosis.findings.pairs import interpolation
from tfspeed.diagnosis.findings.pairs.flows import is_flow
from tfspeed.diagnosis.findings.subject import Examined
from tfspeed.failures import Guard
from tfspeed.internals.data import datasets
from tfspeed.internals.data.generators import GeneratorState
from tfspeed.internals.graph import python_calls
from tfspeed.internals.keras import py_datasets
from tfspeed.internals.patches import Original, Undo, patch
from tfspeed.place import Place
from tfspeed.report.entries import Finding

_FIRST_LOOK, _MOST_CALLS, _MOST_LABELS, _MASKS_SEEN = 64, 1 << 16, 1 << 22, 4
_PAIRS, _MOST_CHANGES = 256, 0.5  # of the label, between the two examples of a pair
Listener = Callable[[Any], None]
# Is given a rule to apply, in the loader's thread.
Look = Callable[[Callable[[], Iterable[Finding]]], None]


@dataclass(eq=False)
class LabelWatch:
    """Keeps the labels of a training's first calls of its loader, until they show whether it mixes them."""

    listen: Callable[[Listener], Undo]  # has the listener called with the targets of each call
    of_order: mixing.Wording | None  # None if the order is not to be judged
    of_masks: Callable[[Any], Iterable[Finding]]
    is_batched: bool
    distance: int = 0  # of the examples that are compared; 0 for half a batch
    between: str = mixing.IN_A_BATCH
    first_epoch: int | None = None  # in calls; a loader may shuffle only at its end
    _seen: list[np.ndarray] = field(default_factory=list)
    _count: int = 0
    _next_look: int = _FIRST_LOOK
    _undo: Undo | None = None
    _look: Look = id  # type: ignore[assignment]
    _guard: Guard = field(default_factory=lambda: Guard("watching the labels", "A finding may be missing."))
    _lock: threading.RLock = field(default_factory=threading.RLock)

    def start(self, look: Look) -> None:
        self._look, self._undo = look, self.listen(self._note)
        del self.listen  # It holds the script's loader.

    def stop(self) -> None:
        """Judge what has been seen, and watch no longer."""
        with self._lock:
            if self._undo is not None:
                self._look(functools.partial(self._verdict, is_last=True))
            self._end()

    def _end(self) -> None:
        undo, self._undo, self._seen = self._undo, None, []
        if undo is not None:
            undo()

    def _note(self, targets: Any) -> None:
        if self._undo is None:
            return None
        with self._lock, self._guard:
            # Only NumPy's own types are known to stay as they are when they are read.
            if self._undo is None or self._guard.failed or (rows := labels.plain_target(targets)) is None:
                return self._end()
            if rows.ndim > 1 + self.is_batched:
                self._look(lambda: self.of_masks(rows if self.is_batched else rows[None]))
                self._count += 1
                return self._end() if self._count >= _MASKS_SEEN else None
            self._seen.append(np.array(rows, ndmin=1) if self.is_batched else np.array(rows)[None])
            self._count += rows.size
            if len(self._seen) >= _MOST_CALLS or self._count >= _MOST_LABELS:
                self.stop()
            elif len(self._seen) >= self._next_look:
                self._next_look += self._next_look // 2
                self._look(self._verdict)

    def _verdict(self, is_last: bool = False) -> Iterator[Finding]:
        seen = self._seen
        if self.of_order is None or len({each.shape[1:] for each in seen}) != 1:
            return self._end()
        sizes, classes = [len(each) for each in seen], np.array(labels.classes_of(np.concatenate(seen)))
        distance = self.distance or mixing.distance_in_a_batch(max(sizes))
        if not (classes.size and distance):
            return self._end()
        batch = np.repeat(np.arange(len(seen)), sizes) if self.is_batched else np.zeros(len(classes))
        pairs = np.reshape(
            labels.positions_of_pairs(len(classes), distance, min(_PAIRS, len(classes) // 2)), (-1, 2)
        )
        pairs = pairs[batch[pairs[:, 0]] == batch[pairs[:, 1]]] if pairs.size else pairs.astype(int)
        cost = mixing.likeness(classes[pairs].ravel().tolist(), self.between)
        has_come_round = self.first_epoch is not None and len(seen) > 1.2 * self.first_epoch
        changes = (classes[1:] != classes[:-1]) & (batch[1:] == batch[:-1])
        if not cost and len(pairs) >= _FIRST_LOOK and changes.sum() >= _FIRST_LOOK:
            self._end()
        elif cost and (is_last or has_come_round):
            # The order must hold in a later epoch too, or else in the later half of all.
            start = sum(sizes[: self.first_epoch if has_come_round else len(seen) // 2])
            self._end()
            # Examples that lie a whole epoch apart are alike too, but not all those between them.
            if changes[start:].mean() * distance <= _MOST_CHANGES:
                yield self.of_order(cost)


def of_loader(model: Any, arguments: Mapping[str, Any], place: Place | None) -> LabelWatch | None:
    """Return a watch on the generator or PyDataset of a `fit`, if it has one."""
    data, on_keras_2 = FitInput(arguments), frameworks.name_of(model) == "keras-2"
    is_sequence = on_keras_2 and isinstance(data.x, frameworks.of(model).keras.utils.Sequence)
    if not (is_sequence or data.kind in ("generator", "py-dataset")) or is_flow(data.x):
        return None
    code = getattr(data.x, "gi_code", None) or getattr(
        type(data.x).__dict__.get("__getitem__"), "__code__", None
    )
    place = Place(code.co_filename, code.co_firstlineno) if code else place
    first_epoch = arguments.get("steps_per_epoch")
    with contextlib.suppress(NotImplementedError):
        first_epoch = (len(data.x) if is_sequence else getattr(data.x, "num_batches", None)) or first_epoch

    def listen(listener: Listener) -> Undo:
        def take_targets(batch: Any) -> None:
            listener(batch[1] if type(batch) in (tuple, list) and len(batch) > 1 else None)

        return py_datasets.listen_to_batches(data.x, take_targets, on_keras_2)

    return LabelWatch(
        listen,
        None if mixing.needs_its_order(model) else functools.partial(mixing.unmixed_loader, place),
        functools.partial(interpolation.fractional_masks, model, place=place),
        is_batched=True,
        first_epoch=first_epoch if epochs_of(arguments) > 1 else None,
    )


def of_dataset(pipeline: Examined) -> LabelWatch | None:
    """Return a watch on the generator or the Python call from which a pipeline's labels come, if they do."""
    targets = pipeline.sides[1]
    found = next(filter(None, (_python_source(stage, column) for stage, column in _origins(pipeline))), None)
    if len(targets) != 1 or found is None:
        return None
    stage, call, column = found
    later = pipeline.stages_after(stage)
    batches = [each for each in later if isinstance(each, Batch)]
    is_batched = not batches
    shuffles = [each for each in later if isinstance(each, Shuffle) and (is_batched or not batch_size(each))]
    keeps_neighbours = all(
        isinstance(each, Map | Batch | Shuffle) or each.has(Trait.KEEPS_ORDER | Trait.CACHES)
        for each in later
    )
    distance, between = 0, mixing.IN_A_BATCH
    of_order: mixing.Wording | None = None
    if keeps_neighbours and len(batches) <= 1 and not mixing.needs_its_order(pipeline.model):
        if is_batched:
            of_order = functools.partial(mixing.unmixed_loader, pipeline.place_of(stage))
        elif not shuffles and (distance := mixing.distance_in_a_batch(batches[0].size)):
            of_batches = [each for each in later if isinstance(each, Shuffle)]
            earlier = next((each for each in labels.of_examples(stage) if isinstance(each, Shuffle)), None)
            of_order = (
                mixing.shuffled_too_little(pipeline, earlier)
                if earlier
                else mixing.never_shuffled(pipeline, batches[0], of_batches)
            )
        elif len(shuffles) == 1 and (distance := shuffles[0].number("buffer_size")) > 0:
            of_order, between = mixing.shuffled_too_little(pipeline, shuffles[0]), mixing.A_BUFFER_APART

    # A later map may turn the masks into anything.
    model = None if any(isinstance(each, Map) for each in (stage, *later)) else pipeline.model
    masks = functools.partial(interpolation.fractional_masks, model, place=pipeline.place_of(stage))
    return LabelWatch(
        functools.partial(_listen_to, call, column), of_order, masks, is_batched, max(distance, 0), between
    )


def _listen_to(call: Op, column: int, listener: Listener) -> Undo:
    """Show the listener one of the results of a Python call. A generator's rows may bypass its call."""

    def take(parts: Sequence[Any]) -> None:
        listener(parts[column] if column < len(parts) else None)

    def dispatch(original: Original, registry: Any, called: str, /, *args: Any) -> Any:
        results = original(registry, called, *args)
        if called == token:
            take(results if isinstance(results, list) else [results])
        return results

    token, generator = call.attr("token").decode(), GeneratorState.of(call.attr("token"))
    return generator.listen(take) if generator else patch(*python_calls.dispatcher(), dispatch, hidden=True)


def _origins(pipeline: Examined) -> Iterator[tuple[Stage, int]]:
    """Yield each stage that the targets come through, with their column there, while that is only one."""
    stage = pipeline.root
    column = (
        len(datasets.flat_specs(stage.spec[0]))
        if isinstance(stage.spec, tuple) and len(stage.spec) > 1
        else None
    )
    while column is not None:
        yield stage, column
        if len(stage.inputs) != 1 or stage.has(Trait.FLATTENS):
            return
        if isinstance(stage, Map):
            function = stage.function
            ops = edit.ancestry(function.ops, values=[result := function.results[column]])
            used = {result, *(value for op in ops for value in op.inputs)}
            columns = [at for at, value in enumerate(function.arguments) if value in used]
            column = columns[0] if len(columns) == 1 else None
        stage = stage.source


def _python_source(stage: Stage, column: int) -> tuple[Stage, Op, int] | None:
    """Return the Python call that makes this column of the stage, with the place among its results."""
    if (call := next_row_call(stage)) is not None:
        return stage, call, column
    if not isinstance(stage, Map):
        return None
    ops = edit.ancestry(stage.function.ops, values=[result := stage.function.results[column]])
    used = {result, *(value for op in ops for value in op.inputs)}
    calls = (op for op in ops if op.type in families.PYTHON)
    made = [(stage, op, at) for op in calls for at, value in enumerate(op.outputs) if value in used]
    return made[0] if len(made) == 1 else None
