"""Each cell of the manual's table of frameworks is what the command does."""

import json
import re
import sys
from pathlib import Path

import pytest
from support import forking
from support.frameworks import environment

TESTS = Path(__file__).parent.parent
# The check of each row, and the framework and the way of reading of each column.
ROWS = {
    "`run`: the pipeline compiler": "compiler",
    "`run`: the findings": "findings",
    "`run`: the job's clock": "clock",
    "`run`: step settings": "steps",
    **{f"`{name}`": name for name in ("profile", "explain", "tune", "launch", "compress", "doctor")},
}
COLUMNS = {
    "Keras on TensorFlow": ("tensorflow", "fit"),
    "Keras on JAX": ("jax", "fit"),
    "Keras on PyTorch": ("torch", "fit"),
    "Keras 2": ("keras-2", "fit"),
    "TensorFlow loop": ("tensorflow", "loop"),
    "JAX loop": ("jax", "loop"),
    "PyTorch loop": ("torch", "loop"),
}
_REFUSAL_OF_TUNE = "training/on_jax/test_jax.py::test_tune_refuses_before_running_only_what_the_source_tells"
# Cells that take processes of their own, with the tests that show them.
ELSEWHERE = {
    ("tensorflow", "tune/fit"): (
        "yes",
        "cli/test_tune.py::test_ctrl_c_writes_the_best_so_far_and_run_applies_a_plan",
    ),
    ("jax", "tune/fit"): ("yes", "training/on_jax/test_jax.py::test_the_cases_on_jax"),
    ("torch", "tune/fit"): ("refuses", _REFUSAL_OF_TUNE),
    ("keras-2", "tune/fit"): ("refuses", _REFUSAL_OF_TUNE),
    ("tensorflow", "launch/fit"): (
        "yes",
        "cluster/test_training.py::test_devices_end_with_the_results_of_one_process",
    ),
    ("tensorflow", "compress/fit"): (
        "yes",
        "cli/test_compress.py::test_the_command_writes_the_file_and_both_reports",
    ),
}
BEYOND_THE_TABLE = {
    "tensorflow": (),
    "jax": ("gpu_memory", "busy_device", "grouped_steps", "faults_of_a_jax_step", "compiled_before_its_loop"),
    "torch": ("gpu_memory", "loop_without_a_dataset", "compiled_by_torch"),
    "keras-2": ("steps_that_read_twice", "sequence", "sorted_loader"),
}


def cells():
    """Return the word of each filled cell, by its framework and its check."""
    page = (TESTS.parent / "docs/frameworks.md").read_text()
    table = re.search(r"(^\|.*\n)+", page, re.MULTILINE)[0]
    headings, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
    assert (headings[1:], [row[0] for row in rows]) == (list(COLUMNS), list(ROWS))
    return {
        (framework, f"{ROWS[row]}/{way}"): word
        for row, *words in rows
        for (framework, way), word in zip(COLUMNS.values(), words, strict=True)
        if word or way == "fit"
    }


@pytest.mark.parametrize(
    "framework", ["tensorflow", "jax", "keras-2", pytest.param("torch", marks=pytest.mark.torch)]
)
def test_the_commands_do_what_the_table_says(framework, tmp_path):
    said = {key[1]: word for key, word in cells().items() if key[0] == framework and key not in ELSEWHERE}
    said.update(dict.fromkeys(BEYOND_THE_TABLE[framework], "yes"))
    command = [sys.executable, Path(__file__).with_name("checks.py"), framework, *said]
    imported = forking.COMMON_IMPORTS if framework == "tensorflow" else ()
    done = forking.run(command, tmp_path, environment(framework), imported)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == said, done.stderr


@pytest.mark.parametrize("cell", ELSEWHERE, ids="-".join)
def test_the_other_cells_have_tests_of_their_own(cell):
    word, test = ELSEWHERE[cell]
    file, _, name = test.partition("::")
    assert cells()[cell] == word
    assert f"def {name}(" in (TESTS / file).read_text()
