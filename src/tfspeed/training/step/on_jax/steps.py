"""Take a train step on JAX: through Keras's train function, or traced again with transforms.

The steps are pure. These classes keep the state in the model between them, as `fit` does, so that they can be
used as those for TensorFlow are.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import keras
import numpy as np

from tfspeed.internals.keras import jax_trainer
from tfspeed.refusal import Refusal
from tfspeed.training.step.single_step import Progress, StepTransform, TrainStep, transformed

Form = tuple[Any, ...]  # a batch's structure, and each array's shape and type


def flattened(batch: Any) -> tuple[list[Any], Form]:
    """Return the batch's arrays and its form. A trial's batches hold TensorFlow's tensors."""
    parts, structure = jax.tree.flatten(batch)
    parts = [part.numpy() if hasattr(part, "numpy") else part for part in parts]
    return parts, (structure, *[(np.shape(part), getattr(part, "dtype", type(part))) for part in parts])


def for_jax(batch: Any) -> Any:
    parts, form = flattened(batch)
    return form[0].unflatten(parts)


class JitStep:
    """Takes steps through the train function that Keras has made."""

    spec, steps_per_call, seconds_saved_in_a_step = None, 1, 0.0

    def __init__(
        self, model: keras.Model, train_function: Any, transforms: Sequence[StepTransform] = ()
    ) -> None:
        """`transforms` are those of progressive callbacks, which the function already holds."""
        self.model, self.train_function, self.transforms = model, train_function, transforms
        self.forms: set[Form] = set()  # of the batches so far, each of which was compiled for
        self._latest: Any = None

    def pure(self, state: Any, batch: Any) -> tuple[Any, Any]:
        """Return the logs and the next state. The given state can no longer be used."""
        return self.train_function(state, iter([batch]))

    def state(self) -> Any:
        return jax_trainer.state_of(self.model)

    def keep(self, state: Any) -> None:
        jax_trainer.hold(self.model, state)

    def model_state(self, state: Any) -> jax_trainer.State:
        return state

    def run(self, batch: Any) -> Any:
        parts, form = flattened(batch)
        self.forms.add(form)
        return self.call(self.pure, form[0].unflatten(parts))

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Move the model on by a function like `pure`, and return its logs."""
        logs, state = function(self.state(), *arguments)
        self.keep(state)
        # One call computes while Python prepares the next. A longer queue would hide what a step costs.
        earlier, self._latest = self._latest, jax.tree.leaves(logs)[:1]
        if earlier:
            earlier[0].block_until_ready()
        return logs

    def advance(self, iterator: Iterator[Any], index: int, room: int) -> Progress:
        return 1, self.run(next(iterator))

    def meet_end_of_input(self) -> None:
        """Keras does nothing there, since it reads a batch before it calls the step."""

    def jaxpr(self, batch: Any) -> Any:
        return jax.make_jaxpr(self.pure)(self.state(), for_jax(batch)).jaxpr

    def require_harmless(self, batch: Any) -> None:
        """Raise Refusal if a step that is taken back could leave more behind than printed lines."""
        if any(equation.primitive.name == "io_callback" for equation in equations(self.jaxpr(batch))):
            raise Refusal("side-effects", "the step calls Python through `io_callback`")

    def bytes_per_example(self, batch: Any) -> int:
        """Return an upper bound on the step's memory for each example, as if all arrays were held at once."""
        rows = len(jax.tree.leaves(for_jax(batch))[0])
        arrays = (value.aval for equation in equations(self.jaxpr(batch)) for value in equation.outvars)
        batched = (array for array in arrays if getattr(array, "shape", ())[:1] == (rows,))
        return sum(array.size * array.dtype.itemsize for array in batched) // rows


class RetracedJitStep(JitStep):
    """Takes the model's step with transforms. Its state also holds the variables that those have."""

    def __init__(self, model: keras.Model, transforms: Sequence[StepTransform], batch: Any) -> None:
        jax_trainer.build_for(model, for_jax(batch))
        self._own = _variables_of(model, transforms)
        super().__init__(model, jax.jit(stateless(model, transforms, self._own), donate_argnums=0))

    def pure(self, state: Any, batch: Any) -> tuple[Any, Any]:
        return self.train_function(state, batch)

    def state(self) -> Any:
        return (*super().state(), [variable.value for variable in self._own])

    def keep(self, state: Any) -> None:
        super().keep(self.model_state(state))
        jax_trainer.set_values(self._own, state[-1])

    def model_state(self, state: Any) -> jax_trainer.State:
        return state[:-1]


def _variables_of(model: keras.Model, transforms: Sequence[Any]) -> list[keras.Variable]:
    """Return the variables that the transforms add, with those of an optimizer that they put in."""
    optimizer, found = model.optimizer, list[keras.Variable]()
    for transform in transforms:
        found += getattr(transform, "variables", ())
        if hasattr(transform, "optimizer_for"):
            optimizer = transform.optimizer_for(optimizer)
    if not optimizer.built:
        optimizer.build(model.trainable_variables)
    written = set(map(id, model.optimizer.variables))
    return [*found, *(variable for variable in optimizer.variables if id(variable) not in written)]


def stateless(
    model: keras.Model, transforms: Sequence[StepTransform], own: Sequence[keras.Variable] | None = None
) -> Callable[[Any, Any], Any]:
    """Return the model's `train_step` inside the transforms, which read and assign variables as usual.

    With `own`, the state has one more part: the values of those.
    """
    train_step = model.train_step

    def step(state: Any, batch: Any) -> tuple[Any, Any]:
        parts = [*jax_trainer.variables_of(model), *([] if own is None else [own])]
        mapping = [pair for part in zip(parts, state, strict=True) for pair in zip(*part, strict=True)]
        with keras.StatelessScope(mapping) as scope:
            inner: TrainStep = functools.partial(_in_scope, model, train_step, scope)
            logs = transformed(inner, transforms)(batch)
        return logs, _values_in(scope, parts)

    return step


def _in_scope(model: keras.Model, train_step: Callable[..., Any], scope: Any, batch: Any) -> Any:
    parts = jax_trainer.variables_of(model)  # A transform may have put in another optimizer.
    logs, state = train_step(_values_in(scope, parts), batch)
    for part in zip(parts, state, strict=True):
        for update in zip(*part, strict=True):
            scope.add_update(update)
    return logs


def _values_in(scope: Any, parts: Sequence[Sequence[keras.Variable]]) -> jax_trainer.State:
    return tuple([scope.get_current_value(variable) for variable in part] for part in parts)


def cond(condition: Any, work: Callable[[], Any], otherwise: Any, layer: keras.Layer) -> Any:
    """Return `work()` or `otherwise`. Only in the first case does the layer's state, such as a seed, move."""
    variables = layer.variables

    def branch(make: Callable[[], Any]) -> tuple[Any, Any]:
        with keras.StatelessScope(before) as scope:
            return make(), _values_in(scope, [variables])[0]

    before = [(variable, variable.value) for variable in variables]
    result, values = jax.lax.cond(condition, lambda: branch(work), lambda: branch(lambda: otherwise))
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
    return result


def equations(jaxpr: Any) -> Iterator[Any]:
    """Yield the equations of a trace, with those of its calls, loops and branches."""
    for equation in jaxpr.eqns:
        yield equation
        for value in jax.tree.leaves(equation.params):
            if hasattr(inner := getattr(value, "jaxpr", value), "eqns"):
                yield from equations(inner)


def require_repeatable(step: JitStep, batch: Any) -> None:
    """Raise Refusal unless a step that is taken for a check leaves no trace."""
    jaxpr = step.jaxpr(batch)
    if jaxpr.effects or any("callback" in equation.primitive.name for equation in equations(jaxpr)):
        raise Refusal("side-effects", "the step prints or calls Python")
