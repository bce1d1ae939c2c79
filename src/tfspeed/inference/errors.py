"""The error and the warning of `compress`. This imports no TensorFlow, so that the command starts at once."""

from importlib.util import find_spec


class CannotCompress(ValueError):
    """Says what in the model, the data or the settings stops `compress`."""


class MissedLimit(UserWarning):
    """Warns that the file is larger than `max_size`, drops more than `max_drop`, or lacks the `io_dtype`."""


def require_extra() -> None:
    if not (find_spec("ai_edge_litert") and find_spec("ai_edge_quantizer")):
        raise ImportError(
            'compress needs ai-edge-litert and ai-edge-quantizer: run `pip install ".[compress]"` in a clone '
            "of tfspeed"
        )
