"""The adapter of Keras 3 on PyTorch, whose steps are eager as a rule."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from tfspeed.adapters.frameworks.keras_3 import Keras3, Rewind
from tfspeed.internals.frameworks import torch_runtime


class KerasOnTorch(Keras3):
    GRADIENT_NAMES = ("backward",)

    @contextlib.contextmanager
    def preserved(self, model: Any, borrowed: bool) -> Iterator[Rewind]:
        from tfspeed.adapters import state, step_effects, train_function
        from tfspeed.internals.keras import keras_models

        if borrowed:
            step_effects.require_only_keras([model, *model.modules()])
        torch, optimizers = sys.modules["torch"], state.optimizers_of(model)
        seeds, tensors = keras_models.global_seed_generator(), _Tensors()
        # Keras reads a batch to build the loss, which moves a shuffle on. A later `fit` must still do so.
        parts = (*optimizers, *torch_runtime.compiled_losses(model))
        restorers = [keras_models.snapshot_attributes(each) for each in parts if not each.built]
        modes = [(module, module.training) for module in model.modules()]
        make_train_function = model.make_train_function

        def note() -> None:
            of_optimizers = (variable for optimizer in optimizers for variable in optimizer.variables)
            variables = (*model.variables, *model.metrics_variables, *of_optimizers, seeds and seeds.state)
            tensors.note(*(variable.value for variable in variables if variable is not None))
            tensors.note(*model.buffers())

        def noting(*arguments: Any) -> Any:
            note()  # Keras has now built the model and its optimizer, and has taken no step.
            return make_train_function(*arguments)

        note()
        gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        with (
            torch.random.fork_rng(gpus),
            state.attributes_kept(model),
            state.random_state_kept(),
            train_function.set_aside(model),
            keras_models.overridden(model, history=None, stop_training=False, make_train_function=noting),
        ):
            try:
                yield tensors.rewind
            finally:
                model.reset_metrics()
                tensors.rewind()
                for module, was_training in modes:
                    module.training = was_training
                for restore in restorers:
                    restore()
                if seeds is None:
                    keras_models.forget_global_seed_generator()


class _Tensors:
    """Keeps the values and gradients that tensors had when they were first noted."""

    def __init__(self) -> None:
        self._first: dict[int, tuple[Any, Any, Any]] = {}

    def note(self, *tensors: Any) -> None:
        for tensor in tensors:
            if id(tensor) not in self._first:
                self._first[id(tensor)] = tensor, tensor.detach().clone(), tensor.grad
                tensor.grad = None

    def rewind(self) -> None:
        with sys.modules["torch"].no_grad():
            for tensor, value, gradient in self._first.values():
                tensor.copy_(value)
                tensor.grad = gradient if gradient is None else gradient.clone()
