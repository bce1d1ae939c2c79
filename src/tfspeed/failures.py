"""What becomes of tfspeed's own failures."""

import os


def raises_failures() -> bool:
    """Whether they surface, as tests and bug reports want, or fall back to the original."""
    return os.environ.get("TFSPEED_RAISE") == "1"
