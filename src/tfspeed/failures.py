"""What becomes of tfspeed's own failures."""

import os


def raises_failures() -> bool:
    """Whether they surface, as tests and bug reports want, or fall back to the original."""
    return os.environ.get("TFSPEED_RAISE") == "1"


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


def described(error: BaseException) -> str:
    return f"{type(error).__name__}: {first_line(error)}"
