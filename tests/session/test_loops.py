import sys
import textwrap

import pytest

from tfspeed.session.loops import extent_at, repetitions


class Data:
    seen = None

    def __iter__(self):
        caller = sys._getframe(1)
        Data.seen = Data.seen or (extent_at(caller), repetitions(caller))
        return iter(range(100))

    def batch(self):
        return self


def first_reading(source, tmp_path):
    path = tmp_path / f"train{len(source)}.py"
    path.write_text(
        "import itertools, types\nargs = types.SimpleNamespace(epochs=3)\n" + textwrap.dedent(source)
    )
    Data.seen, outside = None, repetitions(sys._getframe())
    exec(compile(path.read_text(), path, "exec"), {"data": Data()})
    return Data.seen[0], Data.seen[1] // outside


@pytest.mark.parametrize(
    "source",
    [
        "x = next(iter(data))",
        "for x in data:\n    print(x)\n    break",
        "def first():\n    for x in data:\n        return x\nfirst()",
        "it = iter(data)\nnext(it)\nnext(it)",
        "Checkpoint = dict\nit = iter(data)\nsaved = Checkpoint(it=it)\nfor _ in range(50):\n    next(it)",
        "for _ in range(50):\n    x = next(iter(data))",
    ],
)
def test_a_peek_or_a_checkpointed_iterator_is_no_reading(source, tmp_path):
    assert first_reading(source, tmp_path)[0] is None


@pytest.mark.parametrize(
    ("source", "steps", "may_stop", "turns"),
    [
        ("for x in data: pass", None, False, 1),
        ("for epoch in range(args.epochs):\n    for i, x in enumerate(data): pass", None, False, 3),
        (
            "def train():\n    for x in data: pass\nfor e in range(1, args.epochs * 2 + 1): train()",
            None,
            False,
            6,
        ),
        ("for x in data:\n    for y in range(2):\n        break", None, False, 1),
        ("for step, x in enumerate(data):\n    if step >= 10 * 4:\n        break", 41, True, 1),
        ("for x in data:\n    if x is None:\n        break", None, True, 1),
        ("for _, x in zip(range(20), data): pass", 20, True, 1),
        ("for x in itertools.islice(data, 30): pass", 30, True, 1),
        ("it = iter(data)\nfor e in range(2):\n    for _ in range(7):\n        next(it)", 14, True, 1),
        ("it = iter(data)\nwhile next(it) < 9: pass", None, True, 1),
        ("total = sum(x for x in data)", None, False, 1),
        ("everything = list(data)", None, False, 1),
        (
            "def bar(items):\n    for x in items:\n        yield x\n"
            "for e in range(4):\n    for x in bar(data): pass",
            None,
            False,
            4,
        ),
    ],
)
def test_a_loop_tells_how_much_it_reads(source, steps, may_stop, turns, tmp_path):
    reading, repeated = first_reading(source, tmp_path)
    assert (reading.steps, reading.may_stop, repeated) == (steps, may_stop, turns)


def test_a_dataset_made_in_the_header_is_another_each_time(tmp_path):
    assert first_reading("for x in data.batch(): pass", tmp_path)[0].built_here
    assert not first_reading("for i, x in enumerate(data): pass", tmp_path)[0].built_here
