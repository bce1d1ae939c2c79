import types

import numpy as np
import pytest
import tensorflow as tf
from support.pipelines import Dataset, assert_same_elements, epoch
from support.python_loaders import permitted


@pytest.fixture
def source(tmp_path):
    """A generator over a file's numbers, which notes each pass that it starts in another file."""
    data, log = str(tmp_path / "data"), str(tmp_path / "log")
    config = types.SimpleNamespace(scale=1)

    def generate():
        with open(log, "a") as file:
            file.write(".")
        for number in np.loadtxt(data, int):
            yield number * config.scale

    np.savetxt(data, np.arange(300), "%d")
    dataset = Dataset.from_generator(generate, output_signature=tf.TensorSpec([], tf.int64)).batch(7)
    return types.SimpleNamespace(
        dataset=dataset, data=data, config=config, passes=lambda: len((tmp_path / "log").read_text())
    )


def live_passes(source, fast, epochs):
    before = source.passes()
    for _ in range(epochs):
        np.testing.assert_array_equal(epoch(fast)[0], np.arange(300))
    return source.passes() - before


def test_a_generator_is_replayed_once_two_whole_passes_agree(source):
    fast = permitted("cache-generator", source.dataset)
    assert fast.shape == "tensor | generator | rebatch(7)"
    next(iter(fast))
    assert live_passes(source, fast, 5) == 2


def test_a_generator_that_does_not_fit_is_read_every_time(source):
    assert live_passes(source, permitted("cache-generator", source.dataset, memory=1000), 4) == 4


def test_a_generator_whose_second_pass_differs_late_is_never_replayed(source):
    fast = permitted("cache-generator", source.dataset)
    for last in range(4):
        np.savetxt(source.data, [*range(299), last], "%d")
        assert epoch(fast)[0][-1] == last


def test_a_recording_is_dropped_when_the_script_sets_what_the_generator_reads(source):
    fast = permitted("cache-generator", source.dataset)
    live_passes(source, fast, 3)
    source.config.scale = 2
    np.testing.assert_array_equal(epoch(fast)[0], np.arange(300) * 2)


def test_arguments_structure_strings_and_changing_shapes_survive():
    def generate(count):
        for i in range(count):
            yield {"row": np.arange(i // 3), "name": f"n{i}\0", "any": np.ones((2, i // 5), "float32")}

    def build():
        specs = {"row": tf.TensorSpec([None], tf.int64), "name": tf.TensorSpec([], tf.string)}
        return Dataset.from_generator(
            generate, args=[11], output_signature={**specs, "any": tf.TensorSpec(None)}
        )

    fast = permitted("cache-generator", build())
    assert fast.applied
    assert_same_elements(fast, build(), epochs=4)


def test_a_random_generator_is_read_ahead_but_not_cached():
    def generate():
        yield from np.random.permutation(30)

    numbers = Dataset.from_generator(generate, output_signature=tf.TensorSpec([], tf.int64)).batch(7)
    fast = permitted("cache-generator prefetch", numbers)
    assert fast.applied == ["prefetch"]
    assert "random" in fast.codes
    assert sorted(epoch(fast)[0]) == [*range(30)]


def test_a_generator_that_is_not_read_to_its_end_often_is_not_cached(source):
    assert permitted("cache-generator", source.dataset, epochs=2).codes == {"read-once"}
    assert permitted("cache-generator", source.dataset.take(3)).codes == {"read-once"}
