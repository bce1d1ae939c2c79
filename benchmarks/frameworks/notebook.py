"""Run a script as a cell of a real kernel, and print its output. Usage: plain|enable SCRIPT [ARGS]."""

import sys
from pathlib import Path

from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient
from nbformat import v4


def main(way: str, script: str, *arguments: str) -> None:
    cells = [
        *["import tfspeed\ntfspeed.enable()"] * (way == "enable"),
        f"import sys\n__file__, sys.argv = {script!r}, {[script, *arguments]!r}",
        Path(script).read_text(),
    ]
    notebook = v4.new_notebook(cells=list(map(v4.new_code_cell, cells)))
    kernel = AsyncKernelManager(transport="ipc", ip="kernel")
    NotebookClient(notebook, km=kernel).execute(cleanup_kc=True)
    print(*(output.text for output in notebook.cells[-1].outputs if output.get("name") == "stdout"), sep="")


if __name__ == "__main__":
    main(*sys.argv[1:])
