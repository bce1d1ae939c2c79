"""What a benchmark hands back, and its Markdown."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Result:
    cells: Mapping[str, str]  # one row, by column heading
    misses: tuple[str, ...] = ()
    lead: float | None = None  # in a race, tfspeed's speed over the expert's
    search: float = 0.0  # and the seconds of its search
    gain: float | None = None  # tfspeed's speed over that of a production pipeline as written


def markdown(results: Iterable[Result]) -> str:
    """One table for each set of headings."""
    tables: dict[tuple[str, ...], list[Iterable[str]]] = {}
    for result in results:
        row = (*result.cells.values(), "no" if result.misses else "yes")
        tables.setdefault((*result.cells, "Met"), []).append(row)
    return "\n\n".join(
        "\n".join(f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows))
        for headings, rows in tables.items()
    )
