"""Load the model to compress, and wrap it as a function of a flat list of inputs."""

import contextlib
import functools
import json
import os
import textwrap
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import keras
import numpy as np
import tensorflow as tf

from tfspeed.failures import first_line
from tfspeed.inference.settings import CannotCompress
from tfspeed.inference.surgery import network
from tfspeed.inference.surgery.quantization_aware import is_quantization_aware
from tfspeed.internals.keras import keras_models, model_graph

_BATCH = 32
_EXPORT_IT = "With tf_keras, write it as a SavedModel, by model.export('folder'), and compress that folder"


@dataclass(frozen=True)
class SourceModel:
    """A Keras model or a SavedModel, behind one way to call it."""

    name: str
    model: Any  # a Keras model, or a loaded SavedModel
    structure: Any  # a named TensorSpec for each input, nested as the model takes them
    output_names: tuple[str, ...]
    call: Callable[[Sequence[Any]], list[Any]]
    runnable: Any  # what `call` runs: the model, or its float32 copy if it has mixed precision

    @property
    def inputs(self) -> list[Any]:
        return keras.tree.flatten(self.structure)

    @property
    def is_keras(self) -> bool:
        return isinstance(self.model, keras.Model)

    @property
    def is_quantization_aware(self) -> bool:
        return self.is_keras and is_quantization_aware(self.model)

    @property
    def parameters(self) -> int:
        weights = self.model.weights if self.is_keras else _signature(self.model).variables
        return sum(int(np.prod(weight.shape)) for weight in weights if "float" in str(weight.dtype))

    def predict(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        size = self.inputs[0].shape[0] or _BATCH
        return in_batches(lambda batch: [output.numpy() for output in self._traced(*batch)], inputs, size)

    @functools.cached_property
    def _traced(self) -> Any:
        return tf.function(lambda *batch: self.call(batch))


def in_batches(
    run: Callable[[list[np.ndarray]], list[np.ndarray]], inputs: Sequence[np.ndarray], size: int
) -> list[np.ndarray]:
    """Run on whole batches only: the last is padded, and its padding is dropped from the results."""
    count = len(inputs[0])
    results = [run(batch_at(inputs, start, size)) for start in range(0, count, size)]
    if any(output.shape[:1] != (size,) for output in results[0]):
        raise CannotCompress("each of the model's outputs must have one row an example")
    return [np.concatenate(output)[:count] for output in zip(*results, strict=True)]


def batch_at(inputs: Sequence[np.ndarray], start: int, size: int) -> list[np.ndarray]:
    return [array.take(range(start, start + size), axis=0, mode="wrap") for array in inputs]


def outputs_agree(expected: Sequence[np.ndarray], found: Sequence[np.ndarray]) -> bool:
    """Return whether outputs are equal up to float rounding, which may also tip the odd argmax."""

    def is_close(old: np.ndarray, new: np.ndarray) -> bool:
        if old.shape != new.shape:
            return False
        old, new = old.astype(np.float64), new.astype(np.float64)
        return np.isclose(new, old, rtol=1e-3, atol=0.01 * old.std() + 1e-7).mean() >= 0.99

    return all(map(is_close, expected, found))


def open_model(model: Any, custom_objects: Mapping[str, Any] | None = None) -> Any:
    if isinstance(model, keras.Model):
        return model
    if any(kind.__module__.partition(".")[0] == "tf_keras" for kind in type(model).__mro__):
        raise CannotCompress(f"the model is a Keras 2 model, and compress reads Keras 3. {_EXPORT_IT}")
    if not isinstance(model, str | os.PathLike):
        raise CannotCompress(f"the model must be a Keras 3 model or a path, not {type(model).__name__}")
    path = Path(model)
    if not path.exists():
        raise CannotCompress(f"{path} does not exist")
    is_saved_model = (path / "saved_model.pb").is_file()
    if path.name.endswith(".weights.h5"):
        raise CannotCompress(
            f"{path} holds only weights: save the whole model, with model.save('model.keras')"
        )
    if not is_saved_model and path.suffix not in (".keras", ".h5", ".hdf5"):
        raise CannotCompress(f"{path} is not a .keras file, an .h5 file or a SavedModel's folder")
    try:
        if is_saved_model:
            return tf.saved_model.load(str(path))
        # Legacy files name their losses and metrics by the short names, which Keras's reader does not know.
        short = {} if path.suffix == ".keras" else {name: keras.losses.get(name) for name in ("mse", "mae")}
        return keras.saving.load_model(path.absolute(), {**short, **(custom_objects or {})}, safe_mode=True)
    except Exception as error:
        if (version := _keras_version(path)).startswith("2."):
            raise CannotCompress(
                f"{path} was saved by Keras 2 ({version}). {_EXPORT_IT}. Keras 3 cannot load it: "
                f"{textwrap.shorten(_why_not_loaded(error), 160)}"
            ) from error
        raise CannotCompress(f"{path} cannot be loaded: {_why_not_loaded(error)}") from error


def _keras_version(path: Path) -> str:
    """Return the version of Keras that saved a file, or "". An old .keras file is an HDF5 file."""
    with contextlib.suppress(OSError, KeyError, TypeError, ValueError, zipfile.BadZipFile):
        if h5py.is_hdf5(path):
            with h5py.File(path) as file:
                return tf.compat.as_str(file.attrs["keras_version"])
        with zipfile.ZipFile(path) as archive:
            return str(json.loads(archive.read("metadata.json"))["keras_version"])
    return ""


def _why_not_loaded(error: BaseException) -> str:
    while error.__context__ is not None and "could not be deserialized" in str(error):
        error = error.__context__
    if "safe_mode" in str(error):
        return (
            "it holds Python code, such as a Lambda layer, which safe mode does not run. If you trust the "
            "file, load it yourself and give the model to tfspeed.compress"
        )
    if any(words in str(error) for words in ("Could not locate", "Unknown layer")):
        cause = first_line(error).partition(". ")[0]
        return f"{cause}. Give the file that defines it with --code, or use custom_objects="
    return first_line(error)


def input_specs(model: Any) -> Any:
    """Return the model's nested input specs, or None where only data can tell, as for a subclass."""
    if isinstance(model, keras.Model):
        graph = model_graph.functional(model)
        return graph and keras.tree.map_structure(
            lambda tensor: tf.TensorSpec(tensor.shape, _widened(tensor.dtype), tensor.name),
            model_graph.input_structure(graph),
        )
    by_name = _signature(model).structured_input_signature[1]
    specs = {name: tf.TensorSpec(spec.shape, spec.dtype, name) for name, spec in by_name.items()}
    # A signature forgets the order of its inputs. The function that Keras exports beside it does not.
    served = keras.tree.flatten(getattr(getattr(model, "serve", None), "input_signature", None) or [])
    order = [spec.name for spec in served]
    return [specs[name] for name in order] if set(order) == set(specs) else specs


def as_source(name: str, model: Any, structure: Any) -> SourceModel:
    specs = keras.tree.flatten(structure)
    if not isinstance(model, keras.Model):
        signature = _signature(model)
        names = tuple(sorted(signature.structured_outputs, key=lambda name: (len(name), name)))

        def call_signature(inputs: Sequence[Any]) -> list[Any]:
            outputs = signature(**{spec.name: x for spec, x in zip(specs, inputs, strict=True)})
            return [outputs[name] for name in names]

        return SourceModel(name, model, structure, names, call_signature, model)

    runnable = model
    if model_graph.functional(model) and any(map(network.is_half_precision, keras_models.all_layers(model))):
        runnable = network.build(network.in_float32(network.read(model)))

    def call(inputs: Sequence[Any]) -> list[Any]:
        return keras.tree.flatten(runnable(keras.tree.pack_sequence_as(structure, inputs), training=False))

    return SourceModel(name, model, structure, _output_names(model, structure), call, runnable)


def _output_names(model: Any, inputs: Any) -> tuple[str, ...]:
    if graph := model_graph.functional(model):
        outputs = graph.output
    else:
        zeros = keras.tree.map_structure(lambda spec: tf.zeros([1, *spec.shape[1:]], spec.dtype), inputs)
        outputs = model(zeros, training=False)
    paths = [path for path, _ in keras.tree.flatten_with_path(outputs)]
    if isinstance(outputs, dict):
        return tuple("_".join(map(str, path)) for path in paths)
    names = getattr(graph, "output_names", ())
    return tuple(names if len(set(names)) == len(paths) else (f"output_{n}" for n in range(len(paths))))


def _signature(model: Any) -> Any:
    signatures = model.signatures
    if "serving_default" not in signatures and len(signatures) != 1:
        raise CannotCompress(
            f"the SavedModel needs one signature, or one named serving_default; it has {sorted(signatures)}"
        )
    return signatures.get("serving_default") or next(iter(signatures.values()))


def _widened(dtype: str) -> str:
    return "float32" if dtype == "bfloat16" else dtype
