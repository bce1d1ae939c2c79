"""An error comes where it does in the pipeline as written, and reading goes on from the same example."""

import contextlib
import traceback

import keras
import numpy as np
import pytest
import tensorflow as tf
from support.pipelines import Dataset, apply, slices

from tfspeed.compiler.frontend.lift import lift
from tfspeed.compiler.ir.stages import describe
from tfspeed.internals import callers

Bad = tf.errors.InvalidArgumentError  # By another name, so that a function shows no sign of catching it.


def texts(bad=(13, 30)):
    return slices(np.array(["n/a" if i in bad else str(i) for i in range(45)]))


def parsed(dataset):
    return dataset.map(lambda text: tf.strings.to_number(text, tf.int32))


def filtered(dataset):
    return parsed(dataset).filter(lambda n: n % 5 > 0).batch(4)


def optimized(dataset):
    fast = apply("chunk-map batch-map gather-rows prefetch", dataset, verify=False, takeover=True)
    assert fast.shape.removesuffix(" | prefetch") != describe(lift(dataset).root)
    return fast


def read_on(step):
    results = []
    while len(results) < 40:
        try:
            results.append(step().numpy().tolist())
        except (StopIteration, tf.errors.OutOfRangeError):
            break
        except Bad:
            results.append("error")
    return results


PIPELINES = {
    "a filter": lambda: filtered(texts()),
    "in the first batch": lambda: filtered(texts(range(0, 45, 2)).shuffle(9, seed=1).shuffle(5, seed=2)),
    "a seeded shuffle, repeated": lambda: filtered(texts().shuffle(20, seed=1).repeat(2)),
    "a dropped remainder": lambda: parsed(texts()).prefetch(1).batch(4, drop_remainder=True),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_an_iterator_reads_on_with_the_next_example(name):
    def script(dataset):
        return [read_on(iter(dataset).__next__) for _ in range(2)]

    expected = script(PIPELINES[name]())
    assert "error" in expected[0]
    assert script(optimized(PIPELINES[name]())) == expected


def test_an_unseeded_shuffle_repeats_no_example_and_loses_only_part_of_a_batch():
    dataset = optimized(parsed(texts([13]).shuffle(45)).filter(lambda n: n >= 0).batch(4))
    results = read_on(iter(dataset).__next__)
    numbers = [number for batch in results if batch != "error" for number in batch]
    assert results.count("error") == 1
    assert len(set(numbers)) == len(numbers) >= 41


def until_the_error(dataset):
    seen = []
    with pytest.raises(Bad) as caught:
        seen.extend(batch.numpy().tolist() for batch in dataset)
    assert "switchable" not in "".join(traceback.format_tb(caught.tb))
    return seen


@pytest.mark.parametrize("added", [lambda dataset: dataset, lambda dataset: dataset.prefetch(1)])
def test_a_loop_gets_every_batch_before_the_error(added):
    def build():
        return filtered(texts([11]).shuffle(2, seed=3))

    written, fast = build(), added(optimized(build()))
    assert [until_the_error(fast) for _ in range(3)] == [until_the_error(written) for _ in range(3)]


def test_fit_trains_every_batch_before_the_error():
    def steps(change):
        model, done = (
            keras.Sequential([keras.Input([]), keras.layers.Reshape([1]), keras.layers.Dense(1)]),
            [],
        )
        model.compile("sgd", "mse", run_eagerly=True)
        noting = keras.callbacks.LambdaCallback(on_train_batch_end=lambda step, logs: done.append(step))
        data = change(filtered(texts([11])).map(lambda n: (n, n)))
        with pytest.raises(Bad):
            model.fit(data, callbacks=[noting], verbose=0, shuffle=False)
        return done

    assert steps(optimized) == steps(lambda dataset: dataset) == [0, 1]


def from_python():
    signature = tf.TensorSpec([], tf.string)
    return Dataset.from_generator(lambda: iter(texts().as_numpy_iterator()), output_signature=signature)


@pytest.mark.parametrize(
    ("build", "compiled"),
    [
        (lambda: parsed(texts([2, 20])).shuffle(9, seed=1).batch(4), False),
        (lambda: parsed(from_python()).repeat(2).batch(4), False),
        (lambda: filtered(texts()), True),
    ],
)
def test_a_program_that_names_the_error_gets_it_in_place_where_no_takeover_could(build, compiled):
    def script(dataset):
        iterator, results = iter(dataset), []
        step = tf.function(lambda batches: batches.get_next()) if compiled else next
        while len(results) < 7:
            try:
                results.append(step(iterator).numpy().tolist())
            except tf.errors.InvalidArgumentError:
                results.append("error")
        return results

    assert script(optimized(build())) == script(build())


def test_a_loop_inside_a_try_gets_no_batch_from_behind_the_error():
    def script(dataset):
        seen = []
        try:
            for batch in dataset:
                seen.append(batch.numpy().tolist())
        except Exception:  # noqa: BLE001
            return seen

    def build():
        return parsed(texts([25])).shuffle(20, seed=1).batch(2)

    assert script(optimized(build())) == script(build()) is not None


def test_reading_that_meets_no_error_stays_fast():
    iterator = iter(optimized(filtered(texts([]))))
    try:
        assert len(list(iterator)) == 9
    except tf.errors.OpError:
        pytest.fail("no example is bad")
    assert iterator.listener is not None


def test_an_error_is_not_lost_when_a_file_has_gone_that_was_read_before(tmp_path):
    def script(change, rest):
        paths = [tmp_path / str(number) for number in range(400)]
        for path in paths:
            path.write_text(path.name)
        rows = slices(list(map(str, paths))).repeat(2).map(lambda p: tf.strings.to_number(tf.io.read_file(p)))
        iterator = iter(change(rest(rows).batch(4)))
        for step in range(200):
            if step == 70:
                paths[200].unlink()
            try:
                next(iterator)
            except tf.errors.NotFoundError:
                return step

    def fast(dataset):
        return apply("chunk-map batch-map", dataset, verify=False, takeover=True)

    for rest in (lambda rows: rows, lambda rows: rows.filter(lambda n: n >= 0)):
        assert script(fast, rest) == script(lambda dataset: dataset, rest) == 150


def test_an_error_that_is_in_its_place_is_raised_before_anything_is_read_again():
    written = parsed(texts([13])).prefetch(1).batch(4)
    iterator = iter(optimized(written))
    with pytest.raises(Bad):
        list(iterator)
    assert iterator.listener is not None
    assert next(iterator).numpy().tolist() == [14, 15, 16, 17]


@pytest.mark.parametrize(
    ("source", "catches"),
    [
        ("with nullcontext():\n ask()", False),
        ("try:\n ask()\nfinally:\n pass", False),
        ("try:\n ask()\nexcept KeyboardInterrupt:\n raise Exception", False),
        ("try:\n ask()\nexcept (KeyError, OSError):\n pass\nexcept:\n pass", True),
        ("try:\n with nullcontext():\n  ask()\nexcept (KeyError, Exception) as e:\n pass", True),
        ("try:\n (lambda: ask())()\nexcept Exception:\n pass", False),
        ("for _ in 'a':\n try:\n  (lambda: ask())()\n except Exception:\n  pass", True),
    ],
)
def test_only_a_handler_that_could_go_on_counts_as_catching(source, catches):
    answers = []
    asking = {"__name__": "tfspeed.asking", "answers": answers, "callers": callers}
    exec("def ask():\n answers.append(callers.catches_errors())", asking)
    exec(source, {"__name__": "script", "ask": asking["ask"], "nullcontext": contextlib.nullcontext})
    assert answers == [catches]
