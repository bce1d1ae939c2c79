"""Give each column of a table the narrowest type that holds all its cells as they were written."""

import collections
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import lru_cache, partial
from typing import Any

from tfspeed.records.format.manifest import PackError
from tfspeed.report.parts.pack import Note
from tfspeed.report.units import counted

DECIMAL_MARKS, _MINUS = ".,", "\u2212"
_SPREADSHEET_ERRORS = ("#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!")
_MISSING = frozenset(("", "na", "n/a", "nan", "null", "none", "?", "-", *_SPREADSHEET_ERRORS))
_BOOLEANS = {"true": True, "false": False}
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
    for mark, other in zip(DECIMAL_MARKS, reversed(DECIMAL_MARKS), strict=True)
}
_INFINITY = re.compile(r"[-+]?inf(inity)?", re.I | re.ASCII)
_NUMERIC = re.compile(
    r"[-+\u2212(]?[$\u20ac\u00a3\u00a5]? ?[-+]?[.,]?\d[-\d\s,.'\u2019/:]*"
    r"([eE][-+]?\d+)?[%$\u20ac\u00a3\u00a5]?\)?"
)

LineAndCell = tuple[int, str]


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in _MISSING


def looks_numeric(cell: str) -> bool:
    """Return whether the cell is a number, an amount, a date or a code of digits, and so hardly a name."""
    return len(cell) <= _LONGEST_NUMBER and bool(_NUMERIC.fullmatch(cell) or _INFINITY.fullmatch(cell))


def parse_number(cell: str, mark: str) -> int | float | None:
    """Parse a cell with `mark` as its decimal point. One with a leading zero, as 01234, is no number."""
    return _parse_cell(cell.strip(), mark)[0] if len(cell) <= _LONGEST_NUMBER else None


@lru_cache(2**14)
def _parse_cell(cell: str, mark: str) -> tuple[int | float | None, tuple[str, ...]]:
    """Return the cell's number, and the traits that bear on its column's type."""
    if not (match := _NUMBERS[mark].fullmatch(cell)):
        return (float(cell), ("not int64",)) if _INFINITY.fullmatch(cell) else (None, ("text",))
    whole, fraction, exponent = re.sub(r"\D", "", match["whole"] or "0"), match["fraction"], match["exponent"]
    exact = Decimal(f"{match['sign'].replace(_MINUS, '-')}{whole}.{fraction or 0}e{exponent or 0}")
    value, digits = float(exact), len((whole + (fraction or "")).strip("0"))
    is_whole = fraction is None and exponent is None
    printed = [] if is_whole else [repr(value), f"{value:.{max(digits - 1, 0)}e}"]
    fits = exact == Decimal(value) or exact in map(Decimal, printed)
    traits = {
        "fraction": fraction is not None,
        # As 12E34, 192.168.100.200 and 100 200 may be.
        "code": fraction is None
        and (match["gap"] in (".", " ") or (whole[1:] and (exponent or "").isdigit())),
        "long id": is_whole and not -(2**63) <= exact < 2**63,
        "not int64": not is_whole or not -(2**63) <= exact < 2**63,
        "not float32": not fits or digits > _FLOAT32_DIGITS or (value and not 1e-37 < abs(value) < 1e6),
        "not float64": not fits,
        "lost": not fits and (is_whole or not 1e-300 < abs(value) < 2**53),
    }
    return int(exact) if is_whole else value, tuple(trait for trait in traits if traits[trait])


@dataclass
class ColumnStatistics:
    name: str
    counts: collections.Counter[str] = field(default_factory=collections.Counter)
    # Under each decimal mark, the first cell that has each trait.
    first: dict[str, dict[str, LineAndCell]] = field(
        default_factory=lambda: {mark: {} for mark in DECIMAL_MARKS}
    )
    first_missing: int = 0
    ambiguous: LineAndCell | None = None  # a cell whose value depends on the decimal mark

    def add_cells(self, lines: Sequence[int], cells: Sequence[str]) -> None:
        """Count these cells. Each different one is parsed once, since most columns repeat themselves."""
        first_lines = dict(zip(reversed(cells), reversed(lines), strict=True))
        for cell, count in collections.Counter(cells).items():
            place = first_lines[cell], cell
            if is_missing(cell):
                self.counts["missing"] += count
                self.first_missing = self.first_missing or place[0]
                continue
            text = cell.strip() if len(cell) <= _LONGEST_NUMBER else ""
            read = [_parse_cell(text, mark) for mark in DECIMAL_MARKS]
            for first, (_, traits) in zip(self.first.values(), read, strict=True):
                for trait in traits:
                    first.setdefault(trait, place)
            if len({value for value, _ in read} - {None}) > 1:
                self.ambiguous = self.ambiguous or place
            self.counts["filled"] += count
            self.counts["booleans"] += count * (cell.lower() in _BOOLEANS)
            # Dates and times are text, and need no note.
            self.counts["numeric"] += count * (looks_numeric(cell) and not re.search(r"\d[-/:]\d", cell))

    @property
    def marks(self) -> str:
        """Return the decimal marks under which every cell is a number."""
        return "".join(
            mark for mark in DECIMAL_MARKS if self.counts["filled"] and "text" not in self.first[mark]
        )


@dataclass(frozen=True)
class ColumnType:
    dtype: str
    value: Callable[[str], Any]
    notes: tuple[Note, ...] = ()


TEXT = ColumnType("string", str)


def infer_types(columns: list[ColumnStatistics], separator: str, decimal: str | None) -> list[ColumnType]:
    shown = {column.marks for column in columns}
    # Where the comma is the decimal mark, a point may set off thousands, and cells have another separator.
    is_continental = ("," in shown and separator != ",") or (separator == ";" and "." not in shown)
    has_codes = not decimal and separator != ";"
    return [_column_type(each, decimal or _decimal_mark(each, is_continental), has_codes) for each in columns]


def _decimal_mark(column: ColumnStatistics, is_continental: bool) -> str:
    """Return the mark that the column's own cells show. Other columns can only raise a doubt."""
    if len(column.marks) < 2 or not column.ambiguous:
        return (column.marks or ".")[0]
    line, cell = column.ambiguous
    if "." in cell and not is_continental:
        return "."
    values = " or ".join(str(parse_number(cell, mark)) for mark in DECIMAL_MARKS)
    raise PackError(
        f"line {line}: {cell!r} in {column.name} could be {values}. Pass --decimal . or --decimal ,"
    )


def _column_type(column: ColumnStatistics, mark: str, has_codes: bool) -> ColumnType:
    first, counts, name = column.first[mark], column.counts, f"column {column.name}"
    if counts["booleans"] == counts["filled"] > 0 and not counts["missing"]:
        return ColumnType("bool", lambda cell: _BOOLEANS[cell.lower()])
    if not counts["filled"] or ("text" in first and counts["numeric"] * 2 <= counts["filled"]):
        return TEXT
    odd = first.get("text")
    # Only a column with fractions shows that what may be a code or an id is a number.
    if "fraction" not in first:
        code = first.get("code")
        code = code if code and (has_codes or "e" in code[1].lower()) else None
        odd = odd or first.get("long id") or code
    if not odd and not counts["missing"] and "not int64" not in first:
        return ColumnType("int64", partial(_value, mark))
    if odd := odd or first.get("lost"):
        why = f"is packed as text, because line {odd[0]} has {odd[1][:40]!r}"
        return ColumnType("string", str, (Note("noted", "numbers-as-text", name, why),))
    notes = []
    if missing := counts["missing"]:
        why = (
            f"has no value in {counted(missing, 'row')}, first on line {column.first_missing}: those are NaN"
        )
        notes.append(Note("noted", "missing-values", name, why))
    if long := first.get("not float64"):
        why = f"has more decimals than float64 holds, first on line {long[0]}. --text keeps them all"
        notes.append(Note("noted", "rounded", name, why))
    return ColumnType("float64" if "not float32" in first else "float32", partial(_value, mark), tuple(notes))


@lru_cache(2**14)
def _value(mark: str, cell: str) -> int | float:
    if is_missing(cell):
        return math.nan
    if (found := parse_number(cell, mark)) is None:
        raise PackError("The table changed while it was being packed. Run again.")
    return found
