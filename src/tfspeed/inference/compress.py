"""The public `tfspeed.compress`: it checks the options, and hands over to `search.driver`."""

import os
import tempfile
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

from tfspeed.atomic import replacing
from tfspeed.inference.settings import CannotCompress, CompressSettings, MissedLimit, require_extra
from tfspeed.report.parts.compress import Compression
from tfspeed.report.record import Report
from tfspeed.report.terminal import progress


@dataclass(frozen=True, repr=False)
class Compressed:
    """The result of `compress`."""

    tflite: bytes  # the file
    model: Any  # the Keras model that it was converted from, or None for a SavedModel
    report: Report

    def save(self, path: str | os.PathLike[str]) -> None:
        with replacing(path) as partial:
            partial.write_bytes(self.tflite)

    def __repr__(self) -> str:
        return repr(self.report)

    def _repr_html_(self) -> str:
        return self.report._repr_html_()


def require_tensorflow_backend() -> None:
    import keras

    if (backend := keras.backend.backend()) != "tensorflow":
        raise CannotCompress(
            f"compress needs Keras to run on TensorFlow, and it runs on {backend}. Save the model as a "
            ".keras file, and compress that with KERAS_BACKEND=tensorflow"
        )


def compress(
    model: Any,
    data: Any,
    *,
    max_drop: float | str = 0.01,
    goal: Literal["latency", "size"] = "latency",
    max_size: float | str | None = None,
    train_data: Any = None,
    epochs: int = 2,
    metric: Any = None,
    higher_is_better: bool | None = None,
    batch_size: int | None = None,
    threads: int = 1,
    io_dtype: Literal["int8", "uint8"] | None = None,
    pixel_range: tuple[float, float] | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    serving: bool = True,
    budget: float | None = None,
    quiet: bool = False,
) -> Compressed:
    """Return the fastest, or the smallest, LiteRT file whose score is within `max_drop` of the model's.

    If no file keeps every limit, the nearest is returned with a warning.

    Args:
        model: A Keras model, or the path of a .keras file, an .h5 file or a SavedModel. Several, in a list
            or a dict by name, are compared.
        data: Held-out examples: `(x, y)`, `x` alone, a Dataset, a PyDataset, or the path of an .npz file, a
            folder of images or a pack.
        max_drop: In the metric's own unit, or as a share of the original's score, such as "2%".
        goal: What to minimize.
        max_size: The largest file to accept, in bytes or as "200kB".
        train_data: Like `data`. With it, pruned and quantization-aware copies are fine-tuned.
        epochs: The epochs of each fine-tuning.
        metric: In place of the compiled one: a name, a Keras metric, a function of labels and predictions,
            or a dict of these by output.
        higher_is_better: Needed only where that cannot be told from the metric.
        batch_size: The batch size to time at. By default 1, or the model's own if it has one.
        threads: The number of threads to time with.
        io_dtype: Give the file integer inputs and outputs in place of float ones.
        pixel_range: What the model expects 0 and 255 of pixels to become, such as (0, 1). By default the
            labels or the model's first layers must show it.
        custom_objects: For loading a model's file.
        serving: Also find the fastest way to call the model in TensorFlow itself.
        budget: The seconds after which no more candidates are made.
        quiet: Show no progress.

    Raises:
        ValueError: If the settings, the model or the data cannot be used, or LiteRT lacks one of its ops.
    """
    given, names = locals(), (option.name for option in fields(CompressSettings))
    settings = CompressSettings(**{name: given[name] for name in names if name in given}).checked()
    require_tensorflow_backend()
    require_extra()
    from tfspeed.inference.search.driver import run_search  # It imports the extra.

    with progress(not quiet) as show, tempfile.TemporaryDirectory(prefix="tfspeed-compress-") as scratch:
        chosen, report = run_search(model, data, train_data, settings, Path(scratch), show)
    [record] = report.parts
    if isinstance(record, Compression) and record.missed:
        warnings.warn(f"tfspeed: {record.verdict()}", MissedLimit, stacklevel=2)
    return Compressed(chosen.content, chosen.source.model if chosen.source.is_keras else None, report)
