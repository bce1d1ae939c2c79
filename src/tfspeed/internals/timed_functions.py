"""The private functions in which each library waits for input or compiles. Imports none of them."""

import importlib
import sys
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

_DATASET_OPS = "tensorflow.python.ops.gen_dataset_ops"
_PY_DATASETS = "keras.src.trainers.data_adapters.py_dataset_adapter"
_EPOCHS = "keras.src.trainers.epoch_iterator"
_HANDLERS = "tf_keras.src.engine.data_adapter"
# A module, a function or method in it, and the part of the job that its time belongs to. "batches" marks one
# that returns an iterator, whose elements are waited for; "building" one that compiles and reads a batch.
_BY_LIBRARY = {
    "tensorflow": (
        (_DATASET_OPS, "make_iterator", "input"),
        (_DATASET_OPS, "iterator_get_next", "input"),
        (_DATASET_OPS, "iterator_get_next_as_optional", "input"),
    ),
    "keras": (
        (_PY_DATASETS, "PyDatasetAdapter.on_epoch_begin", "input"),
        (_PY_DATASETS, "PyDatasetAdapter.on_epoch_end", "input"),
    ),
    "tf_keras": (
        (_HANDLERS, "DataHandler.__init__", "input"),
        (_HANDLERS, "KerasSequenceAdapter.on_epoch_end", "input"),
    ),
    "torch._dynamo": (("torch._dynamo.convert_frame", "_compile", "compile"),),
}
_BY_BACKEND = {
    "tensorflow": (
        ("keras.src.backend.tensorflow.trainer", "TFEpochIterator.__init__", "input"),
        ("keras", "Model._symbolic_build", "compile"),
    ),
    "jax": (
        (_EPOCHS, "EpochIterator.__init__", "input"),
        ("keras.src.backend.jax.trainer", "JAXEpochIterator._get_iterator", "batches"),
        ("keras", "Model._symbolic_build", "building"),
    ),
    "torch": (
        (_EPOCHS, "EpochIterator.__init__", "input"),
        (_EPOCHS, "EpochIterator.__next__", "input"),
        ("keras", "Model._symbolic_build", "building"),
    ),
}


def of(library: str) -> Iterator[tuple[Any, str, str]]:
    """Yield the owner and the name of each function, with its part."""
    of_backend = _BY_BACKEND.get(sys.modules["keras"].backend.backend(), ()) if library == "keras" else ()
    for module, path, part in (*_BY_LIBRARY.get(library, ()), *of_backend):
        holder, _, name = path.rpartition(".")
        found = importlib.import_module(module)
        yield attrgetter(holder)(found) if holder else found, name, part


def tracer() -> tuple[Any, str]:
    """Return the owner and the name of the function that traces a tf.function."""
    module = importlib.import_module("tensorflow.python.eager.polymorphic_function.tracing_compilation")
    return module, "_create_concrete_function"


def reader() -> tuple[Any, str]:
    """Return the owner and the name of the function that takes an iterator's element, also in a graph."""
    return importlib.import_module(_DATASET_OPS), "iterator_get_next"


def is_compiled_by_xla(function: Any) -> bool:
    return bool(function._jit_compile)
