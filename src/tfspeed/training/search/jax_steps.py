"""Build and check the versions of a train step on JAX, for the search inside a script's own `fit`."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax

from tfspeed.adapters import state
from tfspeed.adapters.calls import ModelCall
from tfspeed.adapters.inputs import FitInput
from tfspeed.experiment import policy
from tfspeed.internals.data import datasets
from tfspeed.plan.settings import StepSettings
from tfspeed.refusal import Refusal
from tfspeed.training.search import identity, moves, payback
from tfspeed.training.search.moves import FitFacts
from tfspeed.training.search.payback import TuningState
from tfspeed.training.step import variants
from tfspeed.training.step.on_jax.groups import JitRunner
from tfspeed.training.step.on_jax.steps import Form, JitStep, flattened
from tfspeed.training.step.on_jax.variants import JitVariants
from tfspeed.training.step.single_step import Progress

_STEPS_TO_WATCH = 16
# In first steps as written, for each form of batch.
_SETUP_IN_TRACES = {"steps-per-execution": 0.8, "precision-bfloat16": 1.6, "precision-float16": 1.6}


class _FirstSteps:
    """Takes steps as written, and notes the forms of the first batches."""

    has_ended = False

    def __init__(self, step: JitStep, known: TuningState) -> None:
        self._step, self._known = step, known
        self.forms: collections.Counter[Form] = collections.Counter()
        self.usual_batch: Any = None

    def begin_epoch(self) -> None:
        pass

    def advance(self, iterator: Iterator[Any], index: int, room: int) -> Progress:
        batch = next(iterator)
        if self.forms.total() >= _STEPS_TO_WATCH:
            return 1, self._step.run(batch)
        start = (clock := policy.current().clock)()
        logs = self._step.run(batch)
        self._known.first_step_seconds = self._known.first_step_seconds or clock() - start
        self.forms[form := flattened(batch)[1]] += 1
        if self.forms.most_common(1)[0][0] == form:
            self.usual_batch = batch
        return 1, logs


class JaxSteps:
    """The `StepBackend` of one train function of Keras's, in one `fit`."""

    def __init__(
        self, call: ModelCall, step: JitStep, known: TuningState, steps_to_come: Callable[[int], int]
    ) -> None:
        self._model, self._arguments, self._step, self._known = call.model, call.arguments, step, known
        self._first, self.steps_to_come = _FirstSteps(step, known), steps_to_come
        self._waited_at, self._is_short = 0, False
        stages = [type(each).__name__ for each in step.transforms]
        spec = getattr(call.arguments.get("x"), "element_spec", None)
        shapes = (spec, call.arguments.get("batch_size"), self._model.get_build_config())
        self.form = repr((identity.describe_model(self._model), shapes, stages))

    def as_written(self) -> _FirstSteps:
        return self._first

    def key(self) -> str:
        return repr((identity.describe_machine(), self.form))

    def compilations(self) -> int:
        steps = self._known.variants.steps if self._known.variants else ()
        return sum(len(step.forms) for step in {self._step, *steps})

    def seconds_saved_directly(self) -> float:
        return 0.0

    def steps_to_warm_up(self) -> int:
        return 2

    def finished(self, logs: Any) -> Any:
        # Python runs while a short step computes. Waiting for each would time them one after the other.
        if not self._is_short or self._known.steps - self._waited_at >= _STEPS_TO_WATCH // 2:
            self._waited_at = self._known.steps
            jax.block_until_ready(logs)
        return logs

    def facts(self, step_seconds: float) -> FitFacts:
        refusals = dict(self._refusals)
        try:
            payback.require_noticeable(payback.EXACT_SAVINGS["steps-per-execution"], step_seconds)
            self._is_short = True
        except Refusal as refusal:
            self._is_short = False
            if policy.current().weighs_cost:
                refusals.setdefault("steps-per-execution", refusal.at(None))
        return FitFacts(step_seconds, xla=True, refusals=refusals)

    @functools.cached_property
    def _refusals(self) -> dict[str, Refusal]:
        return variants.refusals(self._model, self._arguments)

    def setup_seconds(self, move: str, steps: int, measured: float | None) -> float:
        if move in self._known.built:
            return 0.0
        first = self._known.first_step_seconds
        once = _SETUP_IN_TRACES[move] * first if measured is None else measured
        # Each form of batch is compiled again in another precision. Groups leave the others to Keras.
        forms = max(len(self._step.forms), 2) if move in moves.PRECISION_MOVES else 1
        return once + (forms - 1) * first

    def build(self, settings: StepSettings) -> JitRunner:
        known, batch = self._known, self._first.usual_batch
        trainable = {str([weight.trainable for weight in self._model.weights])}
        if known.variants is None or known.shapes != trainable:
            known.variants, known.built, known.shapes = JitVariants(self._step, batch), set(), trainable
        if settings.precision != "float32" and f"precision-{settings.precision}" not in known.built:
            with self._tracing():
                known.variants.require_alike_in_precision(settings)
        runner = known.variants.runner(settings, known.variants.single_step(settings))
        runner.loop_on(batch)
        known.built |= moves.made_in(settings)
        return runner

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        """Undo what the script's Python does in a new trace."""
        data = FitInput(self._arguments)
        with contextlib.ExitStack() as stack:
            stack.enter_context(state.attributes_kept(self._model))
            # An input reads ahead meanwhile. If it draws in Python, it must not repeat its draws.
            if data.kind == "arrays" or (data.kind == "dataset" and datasets.ends_unnoticed(data.x)):
                stack.enter_context(state.random_state_kept())
            yield
