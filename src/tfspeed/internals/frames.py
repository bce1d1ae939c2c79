"""Tell the libraries' code in a stack by their private names. Imports no TensorFlow."""

import inspect
import os
import sysconfig
from collections.abc import Iterator
from types import FrameType, TracebackType

# The folders of Python's own modules and of installed packages.
INSTALLED = tuple(sysconfig.get_path(kind) + os.sep for kind in ("stdlib", "purelib", "platlib"))
_OF_KERAS = (
    *("keras.src.trainers.", "keras.src.backend.", "keras.src.utils."),
    *("tf_keras.src.engine.", "tf_keras.src.utils."),
)


def is_keras(frame: FrameType) -> bool:
    """Return whether the frame is in Keras's trainer, its backend or its loaders."""
    return module_of(frame).startswith(_OF_KERAS)


def is_building_a_model(frame: FrameType) -> bool:
    """Return whether Keras is reading one batch to build a model, as it does on JAX and PyTorch."""
    names = (each.f_code.co_name for each in outwards(frame) if is_keras(each))
    return any(name in ("_symbolic_build", "_maybe_symbolic_build") for name in names)


def is_grouping_batches(frame: FrameType) -> bool:
    """Return whether this is Keras on JAX, which adds the same stages anew for each epoch to group steps."""
    return frame.f_code.co_qualname == "TFDatasetAdapter.get_jax_iterator"


def is_a_strategy(frame: FrameType) -> bool:
    """Return whether the frame is in the code that spreads a dataset over replicas."""
    return module_of(frame).startswith(
        ("tensorflow.python.distribute.", "tensorflow.python.data.ops.multi_dev")
    )


def is_autographs(file: str) -> bool:
    """Return whether AutoGraph generated this file from a function."""
    return "__autograph_generated" in file


def without_our_frames(frames: TracebackType | None) -> TracebackType | None:
    """Return a traceback without tfspeed's frames, so that it reads as it would under plain Python."""
    theirs = []
    while frames is not None:
        if not module_of(frames.tb_frame).startswith("tfspeed."):
            theirs.append(frames)
        frames = frames.tb_next
    for frame in reversed(theirs):
        frames = TracebackType(frames, frame.tb_frame, frame.tb_lasti, frame.tb_lineno)
    return frames


def lines_of_call(frame: FrameType) -> range:
    """Return the lines over which the call that this frame is making is written."""
    span = inspect.getframeinfo(frame, 0).positions
    return range(span.lineno or 0, (span.end_lineno or 0) + 1) if span else range(0)


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back
