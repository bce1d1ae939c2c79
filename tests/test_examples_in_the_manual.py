"""The manual's Python runs as it is printed, and its commands parse."""

import re
import shlex
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import typer
from PIL import Image

import tfspeed
from tfspeed.cli.commands import app
from tfspeed.inference.search import driver

ROOT = Path(__file__).parent.parent
PAGES = (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))


def blocks(language):
    for page in PAGES:
        text = page.read_text()
        for block in re.finditer(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
            yield f"{page.name}:{text.count(chr(10), 0, block.start()) + 2}", block[1]


COMMANDS = [
    pytest.param(words[words.index("tfspeed") + 1 :], id=f"{place}+{number}")
    for place, block in blocks("sh")
    for number, line in enumerate(block.splitlines())
    if "tfspeed" in (words := shlex.split(line.partition("|")[0], comments=True))
]


def what_the_reader_has():
    y = np.arange(192) % 2
    x = (np.random.default_rng(0).integers(0, 100, (192, 8, 8, 3)) + 120 * y[:, None, None, None]).astype(
        "uint8"
    )
    for i in range(32):
        Path("photos", str(y[i])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(x[i]).save(f"photos/{y[i]}/{i}.jpg")
    x = x.astype("float32")
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((8, 8, 3)),
            layers.Rescaling(1 / 128, -1),
            layers.RandomFlip(),
            layers.Conv2D(8, 3, activation="relu"),
            layers.GlobalAveragePooling2D(),
            layers.Dense(2, activation="softmax", name="head"),
        ]
    )
    model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy", metrics=["accuracy"])
    train, held_out = (tf.data.Dataset.from_tensor_slices((x, y)).batch(32) for _ in range(2))
    data = {"x": x, "y": y, "x_test": x, "y_test": y, "dataset": train, "train": train, "held_out": held_out}
    return {"tf": tf, "keras": keras, "tfspeed": tfspeed, "model": model, **data}


@pytest.mark.parametrize(("place", "code"), [pytest.param(*block, id=block[0]) for block in blocks("python")])
def test_an_example_runs_and_writes_the_files_that_it_names(place, code, tmp_path, monkeypatch, use_policy):
    use_policy(window_scale=0)
    monkeypatch.setattr(driver, "time_serving", lambda *_: ())  # a process, which the command's test starts
    monkeypatch.chdir(tmp_path)
    names = what_the_reader_has()
    if '"packed' in code:
        tfspeed.pack("photos", "packed")
    code = re.sub(r"budget=\d{3,}", "budget=5", code)  # minutes, which suit a real job
    exec(compile(code, place, "exec"), names)
    assert all(Path(name).stat().st_size for name in re.findall(r'\.save\("(.+?)"\)', code))


@pytest.mark.parametrize("words", COMMANDS)
def test_a_command_has_the_options_that_it_is_shown_with(words):
    command = typer.main.get_command(app).commands[words[0]]
    context = typer.Context(command, **command.context_settings)
    given, left_over, _ = command.make_parser(context).parse_args(words[1:])
    assert left_over == []
    # An unknown option would be taken for the script.
    first = [given[p.name] for p in command.params if p.param_type_name == "argument" and p.name in given][:1]
    assert not any(str(np.ravel(value)[:1]).startswith("['-") for value in first)
