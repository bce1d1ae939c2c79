"""Format quantities as people read them."""


def duration(seconds: float) -> str:
    for unit, size, up_to in (("µs", 1e-6, 999.5), ("ms", 1e-3, 999.5), ("s", 1, 300), ("min", 60, 180)):
        if abs(seconds) < size * up_to:
            return f"{seconds / size:.3g} {unit}" if seconds else "0 s"
    return f"{seconds / 3600:.1f} h"


def size(count: float) -> str:
    """Format a number of bytes."""
    for unit in ("B", "kB", "MB", "GB"):
        if abs(count) < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def speed(seconds_before: float, seconds_after: float) -> str:
    times = f"{seconds_before / seconds_after:.1f}x"
    return "about as fast as before" if times == "1.0x" else f"{times} as fast"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
