"""A place in the user's source code."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Place:
    file: str
    line: int


def file_and_line(place: Place | None) -> tuple[str | None, int | None]:
    return (None, None) if place is None else (place.file, place.line)
