"""Tell the libraries' code in a stack by their private names. Imports no TensorFlow."""

from types import FrameType


def is_keras(frame: FrameType) -> bool:
    """Its trainer, its backend or its loaders."""
    return str(frame.f_globals.get("__name__")).startswith(
        ("keras.src.trainers.", "keras.src.backend.", "keras.src.utils.")
    )


def is_autographs(file: str) -> bool:
    """Whether AutoGraph generated it from a function."""
    return "__autograph_generated" in file
