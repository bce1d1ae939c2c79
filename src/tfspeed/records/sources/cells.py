"""Give each column of a table the narrowest type that holds all its cells as they were written."""

import collections
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import lru_cache, partial
from typing import Any, NamedTuple

from tfspeed.records.manifest import PackError
from tfspeed.report.pack import Note

MARKS = ".,"
_SPREADSHEET_ERRORS = ("#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!")
_MISSING = frozenset(("", "na", "n/a", "nan", "null", "none", "?", "-", *_SPREADSHEET_ERRORS))
_TRUTHS = {"true": True, "false": False}
_LONGEST_NUMBER = 64
_FLOAT32_DIGITS = 6  # the decimal digits that it always gives back
_NUMBERS = {
    mark: re.compile(
        rf"(?P<sign>[-+\u2212]?)(?=[{mark}]?\d)"
        rf"(?P<whole>0|[1-9]\d*|"
        rf"[1-9]\d{{0,2}}(?P<gap>[{other}'\u2019 \u00a0\u202f])\d{{3}}((?P=gap)\d{{3}})*)?"
        rf"([{mark}](?P<fraction>\d*))?([eE](?P<exponent>[-+]?\d{{1,3}}))?",
        re.ASCII,
    )
    for mark, other in zip(MARKS, reversed(MARKS), strict=True)
}
_INFINITY = re.compile(r"[-+]?inf(inity)?", re.I | re.ASCII)
_NUMERIC = re.compile(
    r"[-+\u2212(]?[$\u20ac\u00a3\u00a5]? ?[-+]?[.,]?\d[-\d\s,.'\u2019/:]*"
    r"([eE][-+]?\d+)?[%$\u20ac\u00a3\u00a5]?\)?"
)

Place = tuple[int, str]  # a line and a cell


class Number(NamedTuple):
    value: int | float
    # Of int64, float32 and float64, those that give it back. "rounded" is float64 less its last decimals.
    types: frozenset[str]
    has_fraction: bool = False
    may_be_code: bool = False  # as 12E34, 192.168.100.200 and 100 200 may


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in _MISSING


def looks_numeric(cell: str) -> bool:
    """Whether it is a number, an amount, a date or a code of digits, and so hardly a name."""
    return len(cell) <= _LONGEST_NUMBER and bool(_NUMERIC.fullmatch(cell) or _INFINITY.fullmatch(cell))


def number(cell: str, mark: str) -> Number | None:
    """With `mark` for the decimal point. A leading zero makes a code, such as 01234, and not a number."""
    return _number(cell.strip(), mark) if len(cell) <= _LONGEST_NUMBER else None


@lru_cache(2**14)
def _number(cell: str, mark: str) -> Number | None:
    if _INFINITY.fullmatch(cell):
        return Number(float(cell), frozenset(("float32", "float64", "rounded")))
    if not (match := _NUMBERS[mark].fullmatch(cell)):
        return None
    whole, fraction, exponent = re.sub(r"\D", "", match["whole"] or "0"), match["fraction"], match["exponent"]
    sign = match["sign"].replace("\u2212", "-")
    written = f"{sign}{whole}.{fraction or 0}e{exponent or 0}"
    value, digits = float(written), len((whole + (fraction or "")).strip("0"))
    is_whole = fraction is None and exponent is None
    if is_whole:
        fits = value == int(sign + whole)
    else:
        fits = Decimal(written) in (Decimal(repr(value)), Decimal(f"{value:.{max(digits - 1, 0)}e}"))
    holds = {
        "int64": is_whole and -(2**63) <= int(sign + whole) < 2**63,
        "float32": fits and digits <= _FLOAT32_DIGITS and (not value or 1e-37 < abs(value) < 1e6),
        "float64": fits,
        "rounded": fits or (not is_whole and 1e-300 < abs(value) < 2**53),
    }
    return Number(
        int(sign + whole) if is_whole else value,
        frozenset(name for name in holds if holds[name]),
        fraction is not None,
        fraction is None and (match["gap"] in (".", " ") or (len(whole) > 1 and (exponent or "").isdigit())),
    )


@dataclass
class Reading:
    """A column so far, under one decimal mark."""

    failure: Place | None = None
    # For each type, the first number that it does not hold.
    misfits: dict[str, Place] = field(default_factory=dict)
    has_fraction: bool = False
    code: Place | None = None


@dataclass
class Column:
    name: str
    readings: dict[str, Reading] = field(default_factory=lambda: {mark: Reading() for mark in MARKS})
    filled: int = 0
    like_numbers: int = 0
    truths: int = 0
    missing: int = 0
    first_missing: int = 0
    two_ways: Place | None = None  # a number that the mark changes

    def see(self, lines: Sequence[int], cells: Sequence[str]) -> None:
        """Each different cell is looked at once, since most columns repeat themselves."""
        first_lines = dict(zip(reversed(cells), reversed(lines), strict=True))
        for cell, count in collections.Counter(cells).items():
            self._see(first_lines[cell], cell, count)

    def _see(self, line: int, cell: str, count: int) -> None:
        if is_missing(cell):
            self.missing += count
            self.first_missing = self.first_missing or line
            return
        point, comma = (number(cell, mark) for mark in MARKS)
        for reading, found in zip(self.readings.values(), (point, comma), strict=True):
            if found is None:
                reading.failure = reading.failure or (line, cell)
                continue
            for name in ("int64", "float32", "float64", "rounded"):
                if name not in found.types:
                    reading.misfits.setdefault(name, (line, cell))
            reading.has_fraction |= found.has_fraction
            reading.code = reading.code or ((line, cell) if found.may_be_code else None)
        if point and comma and point.value != comma.value:
            self.two_ways = self.two_ways or (line, cell)
        self.filled += count
        # Dates and times are text, and need no note.
        self.like_numbers += count * (looks_numeric(cell) and not re.search(r"\d[-/:]\d", cell))
        self.truths += count * (cell.lower() in _TRUTHS)

    @property
    def marks(self) -> str:
        """Those under which every cell is a number."""
        return "".join(mark for mark, reading in self.readings.items() if self.filled and not reading.failure)


@dataclass(frozen=True)
class Type:
    dtype: str
    value: Callable[[str], Any]
    notes: tuple[Note, ...] = ()


TEXT = Type("string", str)


def types_of(columns: list[Column], separator: str, decimal: str | None) -> list[Type]:
    shown = {column.marks for column in columns}
    # Where the comma is the decimal mark, a point may set off thousands, and cells have another separator.
    is_continental = ("," in shown and separator != ",") or (separator == ";" and "." not in shown)
    return [
        _type(column, decimal or _mark(column, is_continental), has_codes=not decimal and separator != ";")
        for column in columns
    ]


def _mark(column: Column, is_continental: bool) -> str:
    """A column's own cells decide. Other columns can raise a doubt, and never change a value."""
    if len(column.marks) < 2 or not column.two_ways:
        return (column.marks or ".")[0]
    line, cell = column.two_ways
    if "." in cell and not is_continental:
        return "."
    values = " or ".join(str(found.value) for mark in MARKS if (found := number(cell, mark)))
    raise PackError(
        f"line {line}: {cell!r} in {column.name} could be {values}. Pass --decimal . or --decimal ,"
    )


def _type(column: Column, mark: str, has_codes: bool) -> Type:
    reading, name = column.readings[mark], f"column {column.name}"
    if column.truths and column.truths == column.filled + column.missing:
        return Type("bool", lambda cell: _TRUTHS[cell.lower()])
    if not column.filled or (reading.failure and column.like_numbers * 2 <= column.filled):
        return TEXT
    # Only a column with fractions shows that what may be a code is a number.
    code = None if reading.has_fraction else reading.code
    odd = reading.failure or (code if code and (has_codes or "e" in code[1].lower()) else None)
    if not odd and not column.missing and "int64" not in reading.misfits:
        return Type("int64", partial(_value, mark))
    # An id that is too long for int64 is no more a float where float64 happens to hold it.
    too_long = reading.misfits.get("int64")
    if too_long and (reading.has_fraction or not too_long[1].lstrip("+-").isdigit()):
        too_long = None
    if odd := odd or reading.misfits.get("rounded") or too_long:
        why = f"is packed as text, because line {odd[0]} has {odd[1][:40]!r}"
        return Type("string", str, (Note("noted", "numbers-as-text", name, why),))
    notes = []
    if column.missing:
        why = f"has no value in {column.missing:,} rows, first on line {column.first_missing}: those are NaN"
        notes.append(Note("noted", "missing-values", name, why))
    if long := reading.misfits.get("float64"):
        why = f"has more decimals than float64 holds, first on line {long[0]}. --text keeps them all"
        notes.append(Note("noted", "rounded", name, why))
    return Type("float64" if "float32" in reading.misfits else "float32", partial(_value, mark), tuple(notes))


@lru_cache(2**14)
def _value(mark: str, cell: str) -> int | float:
    if is_missing(cell):
        return math.nan
    if (found := number(cell, mark)) is None:
        raise PackError("The table changed while it was being packed. Run again.")
    return found.value
