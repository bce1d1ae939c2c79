"""What the user asks of `compress`, checked. Imports no TensorFlow."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from tfspeed.inference.errors import CannotCompress
from tfspeed.settings import bytes_in

GOALS = ("latency", "size")
IO_DTYPES = ("int8", "uint8")


@dataclass(frozen=True)
class CompressSettings:
    max_drop: float
    relative: bool  # whether max_drop is a share of the original's score
    goal: str
    max_size: int | None
    batch_size: int | None
    threads: int
    io_dtype: str | None
    pixel_range: tuple[float, float] | None
    epochs: int
    budget: float

    @classmethod
    def checked(
        cls,
        *,
        max_drop: float | str = 0.01,
        goal: str = "latency",
        max_size: float | str | None = None,
        batch_size: int | None = None,
        threads: int = 1,
        io_dtype: str | None = None,
        pixel_range: tuple[float, float] | None = None,
        epochs: int = 2,
        budget: float | None = None,
    ) -> "CompressSettings":
        if goal not in GOALS:
            raise CannotCompress(f"goal must be {' or '.join(GOALS)}, not {goal!r}")
        if io_dtype not in (None, *IO_DTYPES):
            raise CannotCompress(f"io_dtype must be {' or '.join(IO_DTYPES)}, not {io_dtype!r}")
        counts = {"batch_size": 1 if batch_size is None else batch_size, "threads": threads, "epochs": epochs}
        for name, count in counts.items():
            if not isinstance(count, Integral) or count < 1:
                raise CannotCompress(f"{name} must be a whole number above 0, not {count!r}")
        if budget is not None and not (isinstance(budget, Real) and budget >= 0):
            raise CannotCompress(f"budget must be a number of seconds, zero or more, not {budget!r}")
        if pixel_range is not None and not _is_range(pixel_range):
            raise CannotCompress(f"pixel_range must be a low and a high value, not {pixel_range!r}")
        return cls(
            *_drop(max_drop),
            goal,
            _size(max_size),
            batch_size and int(batch_size),
            int(threads),
            io_dtype,
            None if pixel_range is None else (float(pixel_range[0]), float(pixel_range[1])),
            int(epochs),
            math.inf if budget is None else budget,
        )


def _is_range(given: Any) -> bool:
    try:
        low, high = given
        return bool(-math.inf < low < high < math.inf)
    except (TypeError, ValueError):
        return False


def _drop(given: float | str) -> tuple[float, bool]:
    text = str(given).strip()
    relative = text.endswith("%")
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise CannotCompress(
            "max_drop must be zero or more: in the metric's own unit, as 0.01 for one point of accuracy, or "
            f"as a share of the original's score, as 2%; not {given!r}"
        )
    return (number / 100 if relative else number), relative


def _size(given: float | str | None) -> int | None:
    try:
        return None if given is None else bytes_in(given, "max_size")
    except ValueError as error:
        raise CannotCompress(str(error)) from None
