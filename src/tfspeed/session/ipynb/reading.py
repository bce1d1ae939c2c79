"""Read the code cells of a notebook file."""

import json
from dataclasses import dataclass
from typing import Any

from tfspeed.refusal import Refusal


@dataclass(frozen=True)
class Cell:
    notebook: str
    number: int  # as the notebook shows it after "Restart and run all"
    source: str
    may_fail: bool = False

    @property
    def file(self) -> str:
        """The name under which it is compiled, from which `place.describe` reads the cell."""
        return f"{self.notebook}, cell {self.number}"


def is_notebook(path: str) -> bool:
    return path.lower().endswith(".ipynb")


def code_cells(path: str, content: bytes) -> list[Cell]:
    """Return the cells that Jupyter would run. Refuse a file that is damaged, or has none in Python."""
    notebook = _parsed(content)
    metadata = _table(notebook.get("metadata"))
    language = _table(metadata.get("kernelspec")).get("language")
    language = language or _table(metadata.get("language_info")).get("name") or "python"
    if "python" not in str(language).lower():
        raise Refusal("not-python", f"the notebook is written in {language}, not in Python")
    cells: list[Cell] = []
    for position, cell in enumerate(notebook["cells"], 1):
        if not isinstance(cell, dict) or cell.get("cell_type") not in ("code", "markdown", "raw"):
            raise _damaged(f"entry {position} of its cells is no cell")
        tags = _table(cell.get("metadata")).get("tags")
        tags = tags if isinstance(tags, list) else []
        if cell["cell_type"] == "code" and "skip-execution" not in tags:
            lines = [source] if isinstance(source := cell.get("source"), str) else source
            if not (isinstance(lines, list) and all(isinstance(line, str) for line in lines)):
                raise _damaged(f"entry {position} of its cells has no source text")
            if (text := "".join(lines).replace("\r\n", "\n")).strip():
                cells.append(Cell(path, len(cells) + 1, text, "raises-exception" in tags))
    if not cells:
        raise Refusal("no-code", "the notebook has no code to run")
    return cells


def _parsed(content: bytes) -> dict[str, Any]:
    if not content.strip():
        raise Refusal("no-code", "the file is empty")
    try:
        notebook = json.loads(content)
    except (ValueError, RecursionError) as error:
        if b"\n<<<<<<< " in content:
            raise _damaged("it has a merge conflict") from None
        if content.startswith(b"version https://git-lfs"):
            raise _damaged("it is only a pointer of Git LFS; run `git lfs pull`") from None
        raise _damaged(f"it is not JSON ({error})") from None
    if "worksheets" in _table(notebook):
        raise Refusal("old-notebook", "it is in format 3; convert it with `jupyter nbconvert --to notebook`")
    if not isinstance(_table(notebook).get("cells"), list):
        raise _damaged("it has no list of cells")
    return notebook


def _table(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _damaged(why: str) -> Refusal:
    return Refusal("bad-notebook", f"this is not a notebook that can be read: {why}")
