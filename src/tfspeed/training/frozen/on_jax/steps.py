"""Cut Keras's own trace of a step on JAX. None of the script's Python runs more often than it would have."""

import functools
import inspect
import operator
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import keras
import numpy as np

from tfspeed.adapters.train_function import StepKind
from tfspeed.internals.keras import frozen_weights, jax_trainer
from tfspeed.refusal import Refusal
from tfspeed.training.frozen.batches import Absent, rows_in
from tfspeed.training.frozen.cut import DeviceSpeeds, FrozenCut, choose_cut
from tfspeed.training.frozen.on_jax.equations import JaxOps, JaxprReader, Operand, evaluate, name_of
from tfspeed.training.frozen.parts import SINGLE_EXAMPLES, CutStep, FrozenPart, cut_once, tracing
from tfspeed.training.frozen.rows import Dependence, Node, RowRule, analyse_rows, needed_for

_shape_of = operator.attrgetter("shape")


class _JittedPart(FrozenPart):
    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        super().__init__(name, most_sizes=2)
        self._function = jax.jit(function)

    def weights(self, given: Sequence[Any]) -> Sequence[Any]:
        return given

    def address(self, array: Any) -> int:
        return id(array)

    def run(self, given: Sequence[Any], entries: Sequence[Any]) -> Sequence[Any]:
        return self._function(
            list(given), [e if isinstance(e, jax.Array) else np.asarray(e) for e in entries]
        )


_parts: weakref.WeakValueDictionary[Hashable, _JittedPart] = weakref.WeakValueDictionary()


class _PartOfStep:
    """Runs some of a step's nodes on the arrays that they need of its state and its batch."""

    def __init__(
        self,
        nodes: Sequence[Node],
        inputs: Sequence[Any],
        more: Sequence[Any],
        results: Sequence[Any],
        spent: set[Any],
    ) -> None:
        """The buffers of the inputs that are `spent` may be used for the results."""
        used = {*results, *(value for node in nodes for value in node.inputs)}
        self.positions = [position for position, value in enumerate(inputs) if value in used]
        self._donated = [position for position in self.positions if inputs[position] in spent]
        self._read = [position for position in self.positions if inputs[position] not in spent]
        taken = [*(inputs[position] for position in (*self._donated, *self._read)), *more]

        def part_of_step(donated: list[Any], others: list[Any]) -> list[Any]:
            return evaluate(nodes, dict(zip(taken, (*donated, *others), strict=True)), results)

        self._function = jax.jit(part_of_step, donate_argnums=0)

    def __call__(self, arrays: Sequence[Any], *more: Any) -> list[Any]:
        return self._function(
            [arrays[at] for at in self._donated], [*(arrays[at] for at in self._read), *more]
        )


@dataclass(eq=False, kw_only=True)
class _JittedStep(CutStep):
    weights: Sequence[int]  # their positions in the state
    of_prelude: _PartOfStep | None
    of_rest: _PartOfStep
    # For each result, the position of the state's array that it is. Those stay the very same objects.
    passed_on: Sequence[int | None]
    structure: Any  # of the logs and the next state

    def prepare(self) -> None:
        pass

    def weights_in(self, state: Any) -> Sequence[Any]:
        arrays = jax.tree.leaves(state)
        return [arrays[position] for position in self.weights]

    def prelude(self, state: Any, parts: Sequence[Any], rows: int) -> Sequence[Any]:
        return () if self.of_prelude is None else self.of_prelude([*jax.tree.leaves(state), *parts])

    def rest(self, state: Any, parts: Sequence[Any], features: Sequence[np.ndarray]) -> Any:
        arrays = [*jax.tree.leaves(state), *parts]
        made = iter(self.of_rest(arrays, *features))
        return self.structure.unflatten(next(made) if at is None else arrays[at] for at in self.passed_on)


class JittedSteps:
    """The `CuttableSteps` of a train or test function of Keras's on JAX."""

    def __init__(self, model: keras.Model, kind: StepKind, function: Any) -> None:
        if not jax_trainer.is_plain():
            raise Refusal("other-backend", "Keras is set to NNX, or to explicit 64-bit types")
        held = inspect.getclosurevars(function).nonlocals
        self._jitted: Any = held.get("step_function")
        self.reads_groups = "multi_step_fn" in held
        self.reads_per_call = 1 if self.reads_groups else model.steps_per_execution
        if not jax_trainer.is_compiled(model) or not hasattr(self._jitted, "trace"):
            raise Refusal("eager", "the script runs its steps eagerly")
        self._model, self._kind = model, kind
        self._cuts: dict[Hashable, CutStep | Refusal] = jax_trainer.side_table(function, CutStep, {})
        self.is_accelerated = jax.default_backend() != "cpu"

    def _variables(self) -> list[list[keras.Variable]]:
        model = self._model
        optimizer = [model.optimizer.variables] if self._kind == "train" else []
        return [model.trainable_variables, model.non_trainable_variables, *optimizer, model.metrics_variables]

    def state(self) -> Any:
        return tuple([variable.value for variable in part] for part in self._variables())

    def batches_in(self, group: Any) -> Sequence[Any]:
        if not self.reads_groups:
            return [group]
        if type(group).__name__ == "PartialBatchList":
            return group
        group = jax.tree.map(np.asarray, group)
        return [jax.tree.map(operator.itemgetter(at), group) for at in range(len(jax.tree.leaves(group)[0]))]

    def flatten(self, state: Any, batch: Any) -> tuple[list[Any], Hashable]:
        parts, structure = jax.tree.flatten(batch)
        shapes = ((np.shape(part), _canonical(getattr(part, "dtype", "float32"))) for part in parts)
        # To unfreeze a layer moves its weights within the state, and JAX then traces the step anew.
        return parts, (structure, *shapes, *(tuple(map(_shape_of, arrays)) for arrays in state))

    def as_written(self, state: Any, batch: Any) -> Any:
        return self._jitted(state, batch)

    def meet_end_of_input(self) -> None:
        pass

    def cut(self, state: Any, batch: Any, room: float) -> CutStep:
        parts, form = self.flatten(state, batch)
        if not all(isinstance(part, np.ndarray | jax.Array | Absent) for part in parts):
            raise Refusal("not-dense", "the batches hold more than arrays")

        def cut() -> CutStep:
            shapes = jax.tree.map(
                lambda each: jax.ShapeDtypeStruct(each.shape, _canonical(each.dtype)), batch
            )
            with tracing():
                traced = self._jitted.trace(state, shapes)
            return self._cut(traced, state, rows_in(parts), room)

        return cut_once(self._cuts, form, cut)

    def _cut(self, traced: Any, state: Any, rows: int, room: float) -> CutStep:
        variables = [variable for part in self._variables() for variable in part]
        if traced.jaxpr.effects:
            raise Refusal("side-effects", "the step prints or calls Python")
        if rows == 1:
            raise SINGLE_EXAMPLES.at(None)
        reader, ops = JaxprReader(), JaxOps(rows)
        inputs = list(map(Operand.of, traced.jaxpr.jaxpr.invars))
        results = reader.read(traced.jaxpr, inputs)
        held, batch = inputs[: len(variables)], inputs[len(variables) :]
        if len(jax.tree.leaves(state)) != len(variables):
            raise Refusal("cannot-trace", "the step has more state than the model's variables")
        frozen, unchanged = set(map(id, frozen_weights.of(self._model))), set(results)
        seeds = set(map(id, frozen_weights.seeds_of(self._model)))
        origins: dict[Any, Dependence] = {
            v: Dependence.BATCH | Dependence.ROWS if ops.row_bytes(v) else Dependence.BATCH for v in batch
        }
        for variable, value in zip(variables, held, strict=True):
            origins[value] = (
                Dependence.WEIGHTS if id(variable) in frozen and value in unchanged else Dependence.LATE
            )
            if id(variable) in seeds:
                origins[value] = Dependence.SEEDS
        analysis = analyse_rows(needed_for(reader.nodes, results), origins, ops)
        cut = choose_cut(analysis, results, ops, DeviceSpeeds.of(self.is_accelerated), rows, room)

        in_state = {value: position for position, value in enumerate(held)}
        in_batch = {value: position for position, value in enumerate(batch)}
        ahead = [value for value in cut.entries if value not in in_batch]
        prelude = _PartOfStep(cut.prelude(in_batch), inputs, [], ahead, set()) if ahead else None
        made = [value for value in results if value not in in_state]
        rest = _PartOfStep(cut.rest(in_batch, made), inputs, cut.kept, made, set(held) - unchanged)
        taken = (*rest.positions, *(prelude.positions if prelude else ()))
        weights = list(
            dict.fromkeys(value for node in cut.frozen for value in node.inputs if value in in_state)
        )
        return _JittedStep(
            frozen=_shared_part(cut, ops, weights),
            entries=list(map(in_batch.get, cut.entries)),
            needed=frozenset(position - len(held) for position in taken if position >= len(held)),
            entry_bytes=[ops.row_bytes(value) or 0 for value in cut.entries],
            seconds=cut.seconds,
            refusal=cut.refusal,
            weights=[in_state[value] for value in weights],
            of_prelude=prelude,
            of_rest=rest,
            passed_on=list(map(in_state.get, results)),
            structure=jax.tree.structure(traced.out_info),
        )


@functools.cache
def _canonical(dtype: Any) -> Any:
    return jax.dtypes.canonicalize_dtype(dtype)


def _shared_part(cut: FrozenCut, ops: JaxOps, weights: Sequence[Any]) -> FrozenPart:
    """Return the part that runs the cut's frozen ops, which another trace may have made already."""
    nodes, entries, kept = cut.frozen, cut.entries, cut.kept
    rules = {node: cut.analysis.rules[node] for node in cut.row_ops}

    def resized(rows: int) -> dict[Node, RowRule | None]:
        return {ops.resized(node, rows) if node in rules else node: rules.get(node) for node in nodes}

    def frozen_layers(held: list[Any], given: list[Any]) -> list[Any]:
        fixed, with_rows = dict(zip(weights, held, strict=True)), dict(zip(entries, given, strict=True))
        sized = resized(len(given[0]))
        return evaluate(list(sized), fixed, kept, with_rows, sized)

    specs = [*((v.shape, v.dtype) for v in weights), *((v.shape[1:], v.dtype) for v in entries)]
    name = f"{name_of(list(resized(-1)), [*weights, *entries], kept)} {specs}"
    return _parts.setdefault(name, _JittedPart(name, frozen_layers))
