"""Tell an earlier output, which may be replaced, from a file of the user's."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

_MOST_BYTES = 16 << 20


@dataclass(frozen=True)
class Format:
    """Recognizes one kind of output file."""

    name: str
    suffixes: tuple[str, ...]
    # Each is given the start of a file.
    is_ours: Callable[[bytes], bool]
    is_document: Callable[[bytes], bool]  # in this format, by whomever

    def may_replace(self, path: Path) -> bool:
        """Return whether the file is missing, empty, an earlier output, or a damaged one with our suffix."""
        try:
            with path.open("rb") as file:
                start = file.read(_MOST_BYTES)
        except OSError:
            return not path.exists()
        if not start.strip():
            return path.suffix != ".py"  # An empty one still makes a package.
        if self.is_ours(start):
            return True
        return (
            path.suffix.lower() in self.suffixes and len(start) < _MOST_BYTES and not self.is_document(start)
        )


def _first_value(start: bytes) -> object:
    """Parse only the first JSON value, so that JSON Lines count too. Return None if there is none."""
    try:
        text = start.decode(json.detect_encoding(start), errors="replace")
        return json.JSONDecoder().raw_decode(text.lstrip())[0]
    except (ValueError, RecursionError):
        return None


def _is_report(start: bytes) -> bool:
    value = _first_value(start)
    return isinstance(value, dict) and value.keys() >= {"version", "findings", "decisions", "pipelines"}


def _has_lines(start: bytes) -> bool:
    return b"\n" in start.strip()


def _is_json(start: bytes) -> bool:
    value = _first_value(start)
    # Settings with comments do not parse, and neither does a report that was cut short.
    return bool(value) or (_has_lines(start) and not start.startswith(b'{\n  "version"'))


JSON = Format("JSON report", (".json",), _is_report, _is_json)
PAGE = Format(
    "report page",
    (".html", ".htm"),
    lambda start: b"<title>tfspeed: " in start[:1000],
    lambda start: _has_lines(start) or b"</" in start,
)
SAMPLES = Format(
    "table of samples",
    (".csv",),
    lambda start: start.startswith(b"seconds,cpu_cores,"),
    lambda start: _has_lines(start) or b"," in start,
)
LITERT = Format("LiteRT file", (".tflite",), lambda start: start[4:8] == b"TFL3", lambda _: False)
