"""Check what the user asks of a pack. This imports no TensorFlow, so that a mistake is reported at once."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral
from pathlib import Path
from typing import Any

from tfspeed.records.format.manifest import PackError

SHARD_MEGABYTES, QUALITY = 100, 90
_LONGEST_SIDE = 16_384

# The most that the shorter side may measure, or an exact height and width.
Resize = int | tuple[int, int]


@dataclass(frozen=True)
class Options:
    resize: Resize | None = None
    channels: int = 3
    quality: int = QUALITY
    targets: Path | None = None
    masks: Path | None = None
    label: str | None = None
    images: Path | None = None
    header: int | None = None
    columns: tuple[str, ...] = ()
    decimal: str | None = None
    encoding: str | None = None
    shard_megabytes: float = SHARD_MEGABYTES
    shuffle: bool = True
    seed: int = 0
    # These stay out of the repr, which is part of the recipe of every stored pack. See `recipe_parts`.
    lines: tuple[int, int | None] | None = field(default=None, repr=False)
    separator: str | None = field(default=None, repr=False)
    quotes: str | None = field(default=None, repr=False)
    text: tuple[str, ...] = field(default=(), repr=False)
    class_names: str | None = field(default=None, repr=False)

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> "Options":
        """Pick the options out of a call's arguments. Every spelling of a request gives equal options."""
        given = {option.name: arguments[option.name] for option in fields(cls)}
        folders = {name: given[name] for name in ("targets", "masks", "images")}
        normalized: dict[str, Any] = {
            "resize": _checked_resize(given["resize"]),
            "columns": _names(given["columns"]),
            "text": _names(given["text"]),
            "lines": _checked_lines(given["lines"]),
            "separator": "\t" if given["separator"] in ("tab", "\\t") else given["separator"],
            "shard_megabytes": float(given["shard_megabytes"]),
            **{name: local_path(path).resolve() for name, path in folders.items() if path is not None},
        }
        return cls(**given | normalized)

    def __post_init__(self) -> None:
        rules = {
            "channels": (self.channels in (1, 3), "1 or 3"),
            "quality": (self.quality in range(1, 101), "from 1 to 100"),
            "header": (self.header is None or _is_integer(self.header, 1), "a line's number, from 1"),
            "decimal": (self.decimal in (None, ".", ","), "'.' or ','"),
            "separator": (self.separator is None or _is_separator(self.separator), "one character, or tab"),
            "quotes": (self.quotes in (None, "cells", "text"), "cells or text"),
            "shard_megabytes": (0 < self.shard_megabytes < 1e6, "a number above 0"),
            "seed": (_is_integer(self.seed, 0, 2**32 - 1), "a whole number from 0 to 2**32 - 1"),
        }
        for name, (holds, rule) in rules.items():
            if not holds:
                raise PackError(f"{_flag(name)} is {rule}, not {getattr(self, name)!r}.")
        if self.targets and self.masks:
            raise PackError("Give --targets or --masks, not both.")
        if self.header and self.columns:
            raise PackError("--columns is for a table without a header, so it cannot go with --header.")

    def recipe_parts(self) -> tuple[object, ...]:
        """Return what a pack's recipe holds of the options. A later option counts only if it is used."""
        later = [(each.name, getattr(self, each.name)) for each in fields(self) if not each.repr]
        return (self, *((name, value) for name, value in later if value))

    def allow_only(self, source: str, *names: str) -> None:
        """Refuse the options that do not apply to this source, since they show a misunderstanding."""
        for name, default in vars(Options()).items():
            if name not in (*names, "shard_megabytes", "shuffle", "seed") and getattr(self, name) != default:
                raise PackError(f"{_flag(name)} does not apply to {source}.")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _names(given: Any) -> tuple[str, ...]:
    names = filter(None, given.split(",")) if isinstance(given, str) else given
    return tuple(name.strip() for name in names)


def _is_separator(given: object) -> bool:
    return isinstance(given, str) and len(given) == 1 and given not in '"\r\n'


def _checked_lines(given: Any) -> tuple[int, int | None] | None:
    span = given
    if isinstance(given, str) and (match := re.fullmatch(r"\s*(\d+)\s*-\s*(\d*)\s*", given)):
        span = int(match[1]), int(match[2]) if match[2] else None
    match span:
        case None:
            return None
        case (first, last) if _is_integer(first, 1) and (last is None or _is_integer(last, first)):
            return int(first), last and int(last)
    raise PackError(f"--lines is FIRST-LAST, such as 2-150, or 2- for all from line 2 on; not {given!r}.")


def _checked_resize(given: Any) -> Resize | None:
    size = given
    if isinstance(given, str) and re.fullmatch(r"\s*\d{1,6}\s*([xX\u00d7,]\s*\d{1,6}\s*)?", given):
        sides = [int(side) for side in re.findall(r"\d+", given)]
        size = sides if len(sides) == 2 else sides[0]
    if size is None:
        return None
    if isinstance(size, Integral) and _is_integer(size, 1, _LONGEST_SIDE):
        return int(size)
    if is_integer_pair(size, 1, _LONGEST_SIDE):
        return int(size[0]), int(size[1])
    raise PackError(
        f"--resize is HEIGHTxWIDTH, such as 224x224, or the shorter side, such as 256, from 1 to "
        f"{_LONGEST_SIDE:,}; not {given!r}."
    )


def local_path(given: str | os.PathLike[str]) -> Path:
    if not str(given) or re.match(r"\w{2,}:/", str(given)):
        raise PackError(f"Packing reads and writes files on this machine, and {str(given)!r} is not one.")
    return Path(given).expanduser().absolute()


def is_integer_pair(value: object, least: int, most: float = math.inf) -> bool:
    items = value if isinstance(value, tuple | list) else ()
    return len(items) == 2 and all(_is_integer(item, least, most) for item in items)


def _is_integer(value: object, least: int, most: float = math.inf) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and least <= int(value) <= most
