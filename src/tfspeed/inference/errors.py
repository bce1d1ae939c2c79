"""What `compress` refuses. Imports nothing, so that the command can check before TensorFlow starts."""

from importlib.util import find_spec


class CannotCompress(ValueError):
    """The cause is in the model, the data or the settings, and the message names it."""


class MissedLimit(UserWarning):
    """The file is larger than `max_size`, drops more than `max_drop`, or lacks the `io_dtype`."""


def require_extra() -> None:
    if not (find_spec("ai_edge_litert") and find_spec("ai_edge_quantizer")):
        raise ImportError(
            'compress needs ai-edge-litert and ai-edge-quantizer: run `pip install ".[compress]"` in a clone '
            "of tfspeed"
        )
