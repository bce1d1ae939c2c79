"""The private functions in which TensorFlow and Keras wait for input or compile. Imports neither."""

import importlib
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

_DATASET_OPS = "tensorflow.python.ops.gen_dataset_ops"
_TRAINER = "keras.src.backend.tensorflow.trainer"
_PY_DATASETS = "keras.src.trainers.data_adapters.py_dataset_adapter"
# By library: a module, a function or method in it, and the part of the job that its time belongs to.
_FUNCTIONS = {
    "tensorflow": (
        (_DATASET_OPS, "make_iterator", "input"),
        (_DATASET_OPS, "iterator_get_next", "input"),
        (_DATASET_OPS, "iterator_get_next_as_optional", "input"),
    ),
    "keras": (
        (_TRAINER, "TFEpochIterator.__init__", "input"),
        (_PY_DATASETS, "PyDatasetAdapter.on_epoch_begin", "input"),
        (_PY_DATASETS, "PyDatasetAdapter.on_epoch_end", "input"),
        ("keras", "Model._symbolic_build", "compile"),
    ),
}


def of(library: str) -> Iterator[tuple[Any, str, str]]:
    """Yield the owner and the name of each function, with its part."""
    for module, path, part in _FUNCTIONS[library]:
        holder, _, name = path.rpartition(".")
        found = importlib.import_module(module)
        yield attrgetter(holder)(found) if holder else found, name, part


def tracer() -> tuple[Any, str]:
    """Return the owner and the name of the function that traces a tf.function."""
    module = importlib.import_module("tensorflow.python.eager.polymorphic_function.tracing_compilation")
    return module, "_create_concrete_function"


def is_compiled_by_xla(function: Any) -> bool:
    return bool(function._jit_compile)
