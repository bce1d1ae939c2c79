"""Cut a text file into rows of cells with the `csv` module, once its separator and its quoting are known.

Readers that detect a dialect themselves, as DuckDB's does, take the likeliest one without a word, and it can
cost rows. Here a file that fits two dialects is refused.
"""

import collections
import contextlib
import csv
import itertools
import re
from collections.abc import Generator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from tfspeed.records.format.manifest import PackError
from tfspeed.records.sources.cells import looks_numeric
from tfspeed.records.sources.options import Options

_SEPARATORS = "\t;|,"
_SAMPLE_ROWS, _LONGEST_CELL = 200, 2**24
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*')
# A program quotes a cell that holds a tab, a comma, a quote or a line break, or else it quotes all text.
_NEEDLESSLY_QUOTED = re.compile(r'(^|\t)"[^"\t,\r\n]+"(\t|\r?$)')


class BrokenQuote(PackError):
    """Reports that the file cannot be read with quotes around its cells."""


class TextRow(NamedTuple):
    number: int  # where the row starts
    cells: list[str]
    raw_lines: list[str]


@dataclass(frozen=True)
class Dialect:
    path: Path
    encoding: str
    separator: str = ","
    quoted: bool = True  # whether quotes enclose cells. Otherwise they are text


def find_dialect(path: Path, options: Options) -> Dialect:
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    dialect = Dialect(path, options.encoding or "utf-8")
    separator = options.separator or _find_separator(dialect, options)
    dialect = replace(dialect, separator=separator)
    quoted = options.quotes == "cells" if options.quotes else _is_quoted(dialect, options.header or 1)
    return replace(dialect, quoted=quoted)


def read_rows(
    dialect: Dialect, *, strict: bool = True, is_list: bool = False
) -> Generator[TextRow, None, None]:
    """Yield every row that is not empty. Spaces around a cell are dropped, unless they are inside its quotes.

    In a table of one column (`is_list`), programs write an empty cell as two quotes, and that is a row.
    """
    number, raw_lines = 1, []

    def recorded(text: str) -> str:
        if number == 1 and "\0" in text:  # as in UTF-16, which can pass for UTF-8
            raise UnicodeError
        raw_lines.append(text.removeprefix("\ufeff") if number == 1 else text)
        return raw_lines[-1]

    try:
        with dialect.path.open(encoding=dialect.encoding, newline="") as file:
            for row in csv.reader(
                map(recorded, file),
                delimiter=dialect.separator,
                quoting=csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE,
                skipinitialspace=True,
                strict=strict,
            ):
                cells = [cell.strip() for cell in row]
                if cells != row and dialect.quoted:
                    whole = "".join(raw_lines).replace('""', '"')
                    cells = [cell if f'"{cell}"' in whole else cell.strip() for cell in row]
                is_row = any(cells) or (is_list and raw_lines[0].strip() == '""')
                if is_row and not (number == 1 and _EXCEL_HINT.fullmatch(raw_lines[0])):
                    yield TextRow(number, cells, raw_lines)
                number, raw_lines = number + len(raw_lines), []
    except UnicodeError:
        raise PackError(
            f"{dialect.path} is not {dialect.encoding} text. Save it as CSV UTF-8, or name its encoding, as "
            "in --encoding cp1252 or --encoding utf-16."
        ) from None
    except LookupError:
        raise PackError(f"No text encoding is called {dialect.encoding!r}.") from None
    except csv.Error as error:
        raise BrokenQuote(
            f"{dialect.path}, line {number}: a quote is not closed where its cell ends ({error}). If the "
            "file's quotes are part of its text, pass --quotes text."
        ) from None


def sample_rows(dialect: Dialect, first_line: int) -> list[TextRow]:
    found: list[TextRow] = []
    with contextlib.closing(read_rows(dialect, strict=False)) as rows, contextlib.suppress(BrokenQuote):
        found += itertools.islice((row for row in rows if row.number >= first_line), _SAMPLE_ROWS)
    return found


def _find_separator(dialect: Dialect, options: Options) -> str:
    """Return the separator that cuts most rows into the same number of cells."""
    first_line = options.header or (options.lines or (1,))[0]
    samples = {each: [sample_rows(replace(dialect, separator=each), first_line)] for each in _SEPARATORS}
    samples["\t"].append(sample_rows(replace(dialect, separator="\t", quoted=False), first_line))
    scores = {each: max(map(_regular_rows, found)) for each, found in samples.items()}
    best, *others = (each for each in _SEPARATORS if scores[each] == max(scores.values()))
    if not scores[best]:
        return "\t" if dialect.path.suffix.lower() in (".tsv", ".tab") else ","
    if not others or best == "\t":
        return best
    cut = [row for row in samples[best][0] if len(row.cells) > 1]
    if others == [","] and all(looks_numeric(cell) for row in cut[1:] for cell in row.cells if "," in cell):
        return best  # the commas are decimal marks
    raise PackError(
        f"{dialect.path}: its cells could be separated by {best!r} or by {others[0]!r}. "
        f"Pass --separator {best!r} or --separator {others[0]!r}."
    )


def _regular_rows(rows: list[TextRow]) -> int:
    """Count the rows with the commonest number of cells, or return 0 if most rows are not cut at all."""
    widths = list(itertools.dropwhile(lambda width: width == 1, (len(row.cells) for row in rows)))
    cut = [width for width in widths if width > 1]
    if not cut or len(cut) * 2 < len(widths) or len(cut) < min(len(rows), 2):
        return 0
    return max(collections.Counter(cut).values())


def _is_quoted(dialect: Dialect, first_line: int) -> bool:
    """Return whether quotes enclose cells. It reads the whole file, as one quote can swallow many rows."""
    start = sample_rows(dialect, first_line)
    width = max((len(row.cells) for row in start), default=0)
    header = next((row for row in start if len(row.cells) == width), None)
    # Tab-separated values have no quoting of their own, though many programs add it.
    may_be_unquoted = dialect.separator == "\t" and not (header and header.raw_lines[0].count('"') > 1)
    doubtful = None
    try:
        for row in read_rows(dialect):
            if '"' not in row.raw_lines[0]:
                continue
            if _is_whole_without_quotes(row, dialect.separator, width):
                if may_be_unquoted and width > 1:
                    return False
                doubtful = doubtful or row
            elif may_be_unquoted and _NEEDLESSLY_QUOTED.search(row.raw_lines[0]):
                doubtful = doubtful or row
    except BrokenQuote:
        if may_be_unquoted:
            return False
        raise
    if doubtful:
        raise PackError(
            f"{dialect.path}, line {doubtful.number}: the quotes in {doubtful.raw_lines[0].strip()[:60]!r} "
            "could enclose a cell or be part of the text. Pass --quotes cells or --quotes text."
        )
    return True


def _is_whole_without_quotes(row: TextRow, separator: str, width: int) -> bool:
    """Return whether quotes have joined what would otherwise be complete rows."""
    plain = [text.split(separator) for text in row.raw_lines if text.strip()]
    if any(len(cells) != width for cells in plain) or (len(plain) == 1 and len(row.cells) == width):
        return False
    if separator != ",":
        return True
    # Prose is full of commas, so its lines count as rows only if they have numbers in the same places.
    numbers = {tuple(looks_numeric(cell.strip()) for cell in cells) for cells in plain}
    return len(plain) > 1 and len(numbers) == 1 and any(numbers.pop())
