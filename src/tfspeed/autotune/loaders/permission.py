"""Act on `pure-python`: examine a pipeline's Python calls, and mark them for the passes if all of them pass.

It is all or none, because a call that keeps state may share it with any other.
"""

import itertools
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from tfspeed.autotune.probe import Prober
from tfspeed.autotune.python_code import PythonCall, calls_in
from tfspeed.compiler.analysis import barriers
from tfspeed.compiler.analysis.access_pattern import AccessPattern
from tfspeed.compiler.backend.allocator import Allocator
from tfspeed.compiler.frontend.lift import Lifted
from tfspeed.compiler.ir import Op, Stage, edit, walk
from tfspeed.compiler.ir.ops import REPEATABLE
from tfspeed.experiment import decisions
from tfspeed.experiment.budget import Budget
from tfspeed.internals.graph import python_calls
from tfspeed.place import Place
from tfspeed.refusal import Refusal
from tfspeed.report.entries import Decision
from tfspeed.runtime.loaders.examination import Examination, ExaminedLoader, Gate, require_independent
from tfspeed.runtime.loaders.reach import reach_of

_Marks = dict[object, Callable[[Op], Op]]  # how to mark each op, by its `done`
PERMISSION, REWRITE = "pure-python", "python-workers"
_INPUTS, _SHARE_OF_BUDGET = 4, 0.1


def _marks_for(call: PythonCall, loader: ExaminedLoader, repeatable: bool) -> _Marks:
    def marking(with_loader: ExaminedLoader | None) -> Callable[[Op], Op]:
        return lambda op: replace(op, loader=with_loader).with_attrs(**{REPEATABLE: repeatable})

    if not call.is_generator:
        return {call.op.done: marking(loader)}
    token = call.part("next").attr("token")
    advance = python_calls.function_of(token)
    assert advance is not None
    return {
        call.op.done: marking(loader),
        call.part("init").done: marking(loader),
        call.part("next").done: marking(loader.probed_as(token, advance, advance, may_end=True)),
        call.part("finalize").done: marking(None),
    }


def _with_marks(stage: Stage, marks: _Marks) -> Stage:
    def mark(op: Op) -> Op:
        return marks[op.done](op) if op.done in marks else op

    return replace(stage, functions={name: edit.with_each_op(f, mark) for name, f in stage.functions.items()})


def holds_the_gil(what: str, place: Place | None) -> Decision:
    reason = (
        f"{what} runs Python, which uses one core at most; "
        f"if it has no side effects, --allow {PERMISSION} lets tfspeed run it on more, or keep its results"
    )
    return declined(Refusal("python-gil", reason), place)


def declined(refusal: Refusal, place: Place | None) -> Decision:
    return decisions.declined(REWRITE, refusal, place)


class Permission:
    """Examines and marks the Python calls for one search, which must end with `close`."""

    def __init__(self, allocator: Allocator) -> None:
        self._gate, self._allocator = Gate(), allocator
        self._loaders: dict[PythonCall, ExaminedLoader] = {}
        self._examining, self._turn = True, threading.RLock()
        self._failure: tuple[Refusal, PythonCall] | None = None

    def apply(
        self, lifted: Lifted, access: AccessPattern, budget: Budget
    ) -> tuple[Lifted, tuple[Decision, ...]]:
        found = calls_in(lifted.root)
        if not found:
            return lifted, ()
        if PERMISSION not in access.allow:
            named = ((c.place, "the generator" if c.is_generator else "the function") for c in found)
            return lifted, tuple(dict.fromkeys(holds_the_gil(what, place) for place, what in named))
        call = found[0]
        try:
            for call in found:
                self._loaders[call] = self._loader(call)
            trial = self._marked(lifted, lambda _: False)
            if any(map(barriers.cannot_probe, walk(trial.root))):
                reason = "its check needs a few examples, and tfspeed cannot copy a stage that makes them"
                raise Refusal("cannot-sample", reason)
            stages = {stage.tag: stage for stage in walk(trial.root)}
            for call, loader in self._loaders.items():
                Prober(budget).sample(stages[call.stage.tag], _INPUTS, budget.seconds * _SHARE_OF_BUDGET)
                if self._failure is not None:
                    refusal, call = self._failure
                    raise refusal
                if not loader.examination.samples:
                    reason = "on the few examples that were read to check it, it failed or was not called"
                    raise Refusal("cannot-sample", reason)
            require_independent([loader.examination for loader in self._loaders.values()], access.direct)
        except Refusal as refusal:
            self.close()
            self._loaders = {}
            return lifted, (declined(refusal, call.place),)
        self._examining = False
        # A generator has no inputs to look its elements up by, so only its own pass caches it.
        return self._marked(lifted, lambda one: not (one.is_generator or one.draws)), ()

    def close(self, kept: Stage | None = None, dataset: object = None) -> Decision | None:
        """Undo the probes. Only the workers in `kept` live on, for as long as `dataset` does.

        Timing has called each loader on many more inputs than the examination did. If that showed a fault,
        this gives the decision, and nothing may be kept after all.
        """
        moved, problem = self._gate.close(), None
        for loader in (loaders := list(self._loaders.values())):
            try:
                loader.examination.require_unchanged()
                if moved and not any(other.draws for other in loaders):
                    reason = "it draws random numbers for some examples only, which its check did not include"
                    raise Refusal("python-state", reason)
            except Refusal as refusal:
                problem = problem or declined(refusal, loader.place)
            loader.examination.reach.watched.clear()  # They hold copies of the user's arrays.
            loader.examination.drawn.clear()
        wanted = [] if kept is None or problem else self._allocator.workers_in(kept)
        for workers in list(self._allocator.workers.values()):
            if workers in wanted:
                weakref.finalize(dataset, workers.stop)
            else:
                workers.stop()
        return problem

    def _loader(self, call: PythonCall) -> ExaminedLoader:
        code, function = call.code, python_calls.function_of(call.token)
        composite = call.is_generator and call.part("next").type == "EagerPyFunc"
        if code is None or function is None or not call.op.outputs or composite:
            reason = "tfspeed checks a loader by its results, and it gives none, or ragged or sparse ones"
            raise Refusal("cannot-sample", reason)
        examination = Examination(reach_of(code))
        self._gate.protect(examination.reach.all_streams)

        def read(*arguments: Any) -> Iterator[Any]:
            if call.is_generator:
                yield from itertools.islice(call.elements(*arguments), _INPUTS)
            else:
                yield function(*arguments)

        def probed(*arguments: Any) -> Any:
            if not self._examining:
                return function(*arguments)
            # The streams are shared, so a parallel map must not call anything else meanwhile.
            with self._turn:
                if self._failure is None and len(examination.samples) < _INPUTS:
                    try:
                        examination.call_twice(read, arguments)
                    except Refusal as refusal:
                        self._failure = refusal, call
                if self._failure is not None:
                    raise StopIteration
                return function(*arguments)

        comparing = probed if call.is_generator else examination.with_equal_draws(probed)
        read_epoch = call.elements if call.is_generator else None
        loader = ExaminedLoader(call.token, code, call.place, read_epoch, examination, self._gate)
        return loader.probed_as(call.token, probed, comparing)

    def _marked(self, lifted: Lifted, repeatable: Callable[[ExaminedLoader], bool]) -> Lifted:
        marks: _Marks = {}
        for call, loader in self._loaders.items():
            marks.update(_marks_for(call, loader, repeatable(loader)))
        written = {}

        def visit(stage: Stage) -> Stage:
            new = _with_marks(replace(stage, inputs=tuple(map(visit, stage.inputs))), marks)
            written[new] = lifted.written[stage]
            return new

        return replace(lifted, root=visit(lifted.root), written=written)
