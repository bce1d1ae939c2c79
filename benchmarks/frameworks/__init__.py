"""Do two examples gain as much on each framework, and from a notebook, as they do on TensorFlow?"""

import math
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.results import Result
from benchmarks.whole_script import EXAMPLES, LOSS_TOLERANCE
from tfspeed.demo.training import TimedRun, time_training

SCRIPTS = ("diamond_prices.py", "fashion_augmentation.py")
NAMES = {"tensorflow": "TensorFlow", "jax": "JAX", "keras-2": "Keras 2", "torch": "PyTorch"}
WAYS = {**NAMES, "notebook": "A notebook, with enable()"}
LEAST_SHARE = 0.8  # of TensorFlow's speed-up. PyTorch's eager steps leave less to gain, so any gain counts.
NOTEBOOK = str(Path(__file__).with_name("notebook.py"))


def compare(epochs: int | None, ways: Sequence[str] = tuple(WAYS)) -> Iterator[Result]:
    """Time whole first runs. Without `epochs`, each example trains for its own number."""
    arguments = [] if epochs is None else [f"--epochs={epochs}"]
    for script in SCRIPTS:
        gains: dict[str, float] = {}
        for way in ways:
            if (environment := _environment(way)) is None:
                print(f"{WAYS[way]} is left out: `make test test-torch` installs it", file=sys.stderr)
                continue
            plain, fast = _time_both(script, way, arguments, environment)
            gains[way] = gain = plain.seconds / fast.seconds
            share = gain / gains.get("tensorflow", math.nan)
            misses = []
            if gain <= 1 if way == "torch" else share < LEAST_SHARE:
                misses.append(f"{script}, {WAYS[way]}: {gain:.2f}x, which is {share:.0%} of TensorFlow's")
            if not math.isclose(fast.loss, plain.loss, rel_tol=LOSS_TOLERANCE):
                misses.append(f"{script}, {WAYS[way]}: it ended at loss {fast.loss}, not {plain.loss}")
            cells = {
                "Script": " ".join([script, *arguments]),
                "On": WAYS[way],
                "python": f"{plain.seconds:.1f} s, loss {plain.loss:.6f}",
                "tfspeed": f"{fast.seconds:.1f} s, loss {fast.loss:.6f}",
                "Speed-up": f"{gain:.2f}x",
                "Of TensorFlow's": f"{share:.0%}",
            }
            yield Result(cells, tuple(misses))


def _environment(way: str) -> dict[str, str] | None:
    if way not in ("jax", "torch"):
        return {}
    folder = Path(os.environ.get("TFSPEED_TEST_FRAMEWORKS", Path(sys.prefix, "frameworks")), way)
    path = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), str(folder))))
    return {"PYTHONPATH": path, "KERAS_BACKEND": way, "JAX_PLATFORMS": "cpu"} if folder.is_dir() else None


def _time_both(
    script: str, way: str, arguments: list[str], environment: dict[str, str]
) -> tuple[TimedRun, TimedRun]:
    source = (EXAMPLES / script).read_text()
    if way == "keras-2":
        source = re.sub(r"^import keras$", "import tf_keras as keras", source, flags=re.MULTILINE)
    before = (
        ([NOTEBOOK, "plain"], [NOTEBOOK, "enable"]) if way == "notebook" else ([], ["-m", "tfspeed", "run"])
    )
    with tempfile.TemporaryDirectory(prefix="tfspeed-benchmark-") as name:
        folder = Path(name)
        (folder / script).write_text(source)
        (folder / "data").symlink_to(EXAMPLES / "data")
        plain, fast = (
            time_training([*words, script, *arguments], folder, echo=False, variables=environment)
            for words in before
        )
    return plain, fast
