"""An optimized dataset's iterator is saved and restored exactly as that of the pipeline as written."""

import itertools
import types

import keras
import numpy as np
import pytest
import tensorflow as tf
from support.pipelines import Dataset, apply, slices

from tfspeed.compiler.frontend.lift import lift
from tfspeed.compiler.ir.stages import describe
from tfspeed.internals import callers

Refused = tf.errors.FailedPreconditionError  # A function that names it would be read as written.


def numbers(count=24):
    return slices(np.arange(count, dtype="float32"))


def doubled(dataset):
    return dataset.map(lambda x: x * 2).batch(3)


def optimized(dataset, names="batch-map gather-rows"):
    fast = apply(names, dataset, verify=False, takeover=True)
    assert fast.shape != describe(lift(dataset).root)
    return fast


def read(iterator, count=None):
    return [np.asarray(batch).round(3).tolist() for batch in itertools.islice(iterator, count)]


def both(build, script):
    """The script's results as written and optimized."""
    return script(build()), script(optimized(build()))


def never_ahead(dataset):
    """How far tf.data has read into the next repetition would decide which orders a checkpoint holds."""
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.map(lambda x: x * 2).padded_batch(3).repeat().with_options(options)


def failing(x):
    return tf.debugging.check_numerics(x / (x - 7) * (x - 7), "bad")


PIPELINES = {
    "seeded shuffle": lambda: doubled(numbers().shuffle(9, seed=1)),
    "two shuffles, repeated": lambda: never_ahead(numbers(9).shuffle(9, seed=1).shuffle(4, seed=2)),
    "seeded draws": lambda: doubled(numbers().map(lambda x: x + tf.random.uniform([], seed=3))).prefetch(2),
}


@pytest.mark.parametrize("before", [0, 5])
@pytest.mark.parametrize("name", list(PIPELINES)[:2])
def test_a_checkpoint_goes_from_either_form_into_either(name, before, tmp_path):
    def saving(dataset):
        read(dataset, 1 if "repeated" not in name else 0)  # The shuffle is in its second epoch.
        iterator = iter(dataset)
        first = read(iterator, before)
        saved = tf.train.Checkpoint(things=[{"iterator": iterator}])
        path = saved.write(str(tmp_path / str(id(dataset))))
        then = read(iterator, 3)
        saved.read(path)
        return path, [first, then, read(iterator, 7), read(dataset, 2 if "repeated" not in name else 0)]

    (theirs, expected), (ours, got) = both(PIPELINES[name], saving)
    assert got == expected

    def restoring(path, dataset):
        iterator = iter(dataset)
        tf.train.Checkpoint(things=[{"iterator": iterator}]).read(path).assert_consumed()
        return read(iterator, 7)

    resumed = restoring(theirs, PIPELINES[name]())
    assert restoring(ours, PIPELINES[name]()) == resumed
    assert restoring(theirs, optimized(PIPELINES[name]())) == resumed


@pytest.mark.parametrize("repeats", [1, 3])
def test_an_unseeded_shuffle_loses_and_repeats_no_example(repeats, tmp_path):
    iterator = iter(optimized(doubled(numbers().shuffle(10).repeat(repeats))))
    seen = read(iterator, 8 * repeats - 5)[8 * repeats - 8 :]
    assert iterator.listener is not None
    path = tf.train.Checkpoint(iterator=iterator).write(str(tmp_path / "saved"))
    rest = read(iterator)
    assert sorted(np.ravel(seen + rest)) == list(range(0, 48, 2))
    plain = iter(doubled(numbers().shuffle(10).repeat(repeats)))
    tf.train.Checkpoint(iterator=plain).read(path)
    assert read(plain) == rest


def test_what_compiled_functions_read_is_counted_and_they_read_on(tmp_path):
    def script(dataset):
        iterator = iter(dataset)
        given = tf.function(lambda batches: next(batches), autograph=False)
        captured = tf.function(lambda: iterator.get_next_as_optional().get_value(), autograph=False)
        first = [given(iterator), captured(), given(iterator), captured()]
        holder = tf.Module()
        holder.iterator = iterator
        saved = tf.train.Checkpoint(holder=holder)
        path = saved.write(str(tmp_path / "saved"), tf.train.CheckpointOptions(enable_async=True))
        saved.sync()
        then = [captured(), given(iterator)]
        saved.read(path)
        return read([*first, *then, captured(), *iterator])

    expected, got = both(PIPELINES["seeded shuffle"], script)
    assert got == expected


def with_a_keras_seed():
    seeds = keras.random.SeedGenerator(5)
    return doubled(numbers().map(lambda x: x + keras.random.uniform([], seed=seeds)))


@pytest.mark.parametrize("build", [PIPELINES["seeded draws"], with_a_keras_seed])
def test_a_numpy_iterator_is_saved_in_mid_stream(build):
    def script(dataset):
        iterator = dataset.as_numpy_iterator()
        return read(iterator, 3), iterator.save(), read(iterator)

    (first, _, rest), (our_first, state, our_rest) = both(build, script)
    assert (our_first, our_rest) == (first, rest)
    plain = build().as_numpy_iterator()
    plain.restore(state)
    assert len(read(plain)) == len(rest)


def test_another_iterator_keeps_the_order_that_it_drew_meanwhile():
    def script(dataset):
        iterator = iter(dataset)
        results = [read(dataset), read(iterator, 2), read(dataset)]
        tf.train.Checkpoint(iterator=iterator)
        return [*results, read(iterator), read(dataset)]

    expected, got = both(lambda: doubled(numbers().shuffle(9, seed=1).shuffle(4, seed=2)), script)
    assert got == expected


def test_an_error_that_was_caught_does_not_come_again():
    iterator = iter(optimized(doubled(numbers().map(failing))))
    read(iterator, 2)
    with pytest.raises(tf.errors.InvalidArgumentError):
        next(iterator)
    tf.train.Checkpoint(iterator=iterator)
    assert read(iterator)[-1][-1] == 46


def test_stages_added_to_an_optimized_dataset_are_saved_with_it(tmp_path):
    def added(dataset):
        return Dataset.zip(dataset.repeat().shuffle(3, seed=4), Dataset.range(99)).map(lambda x, _: x + 1)

    def script(dataset):
        iterator = iter(added(dataset))
        first = read(iterator, 2)
        return first, tf.train.Checkpoint(it=iterator).write(str(tmp_path / "saved")), read(iterator, 9)

    expected, got = both(PIPELINES["seeded shuffle"], script)
    assert got == expected
    plain = iter(added(PIPELINES["seeded shuffle"]()))
    tf.train.Checkpoint(it=plain).read(got[1])
    assert read(plain, 9) == expected[2]


@pytest.mark.parametrize(
    "source",
    [
        lambda: Dataset.range(2).flat_map(lambda n: Dataset.range(12 * n, 12 * n + 12).shuffle(12)),
        lambda: Dataset.range(24).map(lambda n: n + 0, 4, deterministic=False).shuffle(5),
    ],
)
def test_a_pipeline_that_no_second_reading_repeats_is_read_as_written(source):
    written = doubled(source())
    iterator = iter(optimized(written, "batch-map"))
    assert iterator._dataset is written


def test_what_tensorflow_cannot_save_stays_fast_and_reads_on_after_the_refusal(tmp_path):
    calls = []

    def noted(x):
        return tf.ensure_shape(tf.numpy_function(lambda v: calls.append(v) or v, [x], tf.float32), [])

    iterator = iter(optimized(doubled(numbers().map(noted)), "batch-map"))
    first = read(iterator, 1)
    with pytest.raises(Refused):
        tf.train.Checkpoint(iterator=iterator).write(str(tmp_path / "saved"))
    assert iterator.listener is not None
    assert np.ravel(first + read(iterator)).tolist() == list(range(0, 48, 2))
    assert calls == list(range(24))


class Asking:
    def __iter__(self):
        self.holder = callers.holder_of_iterator()
        return iter([1])


# Its frame is to count as one of TensorFlow's.
Asking.__iter__ = types.FunctionType(
    Asking.__iter__.__code__, {"__name__": tf.data.Dataset.__module__, "callers": callers}
)


@pytest.mark.parametrize(
    ("source", "held"),
    [
        ("for x in data: pass", False),
        ("for i, x in enumerate(data, 1): pass", False),
        ("it = [x for x in zip(range(3), data)]", False),
        ("it = list(data)", False),
        ("it = next(iter(data))", False),
        ("it = list(enumerate(data))", False),
        ("it = enumerate(data)", True),
        ("it = iter(data)", True),
        ("make = iter; it = make(data)", True),
        ("it = list(map(iter, [data]))", True),
        ("for x in (it := iter(data)): pass", True),
    ],
)
def test_only_an_iterator_that_the_program_can_hold_is_prepared(source, held):
    exec(source, {"data": (data := Asking())})
    assert (data.holder is not None) == held


@pytest.fixture
def cached(tmp_path):
    """A pipeline whose fast form calls into this process, and its elements."""
    for number in range(6):
        (tmp_path / f"{number}.txt").write_text(str(number))
    names = slices(np.array([str(tmp_path / f"{number}.txt") for number in range(6)]))
    written = names.map(lambda name: tf.strings.to_number(tf.io.read_file(name))).batch(3)
    fast = apply("cache", written, verify=False, takeover=True)
    assert "cache" in fast.shape
    return written, fast


def test_an_iterator_is_saved_through_a_cache_after_a_compiled_function_has_read_it(cached, tmp_path):
    written, fast = cached
    iterator = iter(fast.repeat())
    step = tf.function(lambda batches: next(batches))
    assert read(step(iterator) for _ in range(3)) == read(written.repeat(), 3)
    path = tf.train.Checkpoint(iterator=iterator).write(str(tmp_path / "saved"))
    plain = iter(written.repeat())
    tf.train.Checkpoint(iterator=plain).read(path)
    assert read(plain, 3) == read(iterator, 3) == read(written.repeat(), 6)[3:]


def test_a_graph_that_leaves_the_process_is_the_one_as_written(cached, tmp_path):
    written, fast = cached
    expected = read(written)
    assert b"PyFunc" not in fast._as_serialized_graph().numpy()

    for dataset in (written, fast):
        assert sorted(read(dataset.take(9).snapshot(str(tmp_path / "snapshot")))) == expected
    assert len(list((tmp_path / "snapshot").iterdir())) == 1

    fast.save(str(tmp_path / "a"))
    fast.save(str(tmp_path / "b"), checkpoint_args={"directory": str(tmp_path / "c"), "max_to_keep": 1})
    assert read(Dataset.load(str(tmp_path / "a"))) == expected
    # Only the checkpoint is read: what TensorFlow's own resumable `save` writes is often damaged.
    saved = tf.train.latest_checkpoint(str(tmp_path / "c"))
    assert any("iterator" in name for name, _ in tf.train.list_variables(saved))


@pytest.mark.parametrize("holds_the_fast_one", [True, False])
def test_a_saved_model_gets_the_dataset_as_written(cached, holds_the_fast_one, tmp_path):
    written, fast = cached
    module = tf.Module()
    module.data = fast if holds_the_fast_one else written
    module.total = tf.function(
        lambda: fast.reduce(0.0, lambda a, x: a + tf.reduce_sum(x)), [], autograph=False
    )
    tf.saved_model.save(module, str(tmp_path / "model"))
    assert b"PyFunc" not in (tmp_path / "model" / "saved_model.pb").read_bytes()
    assert tf.saved_model.load(str(tmp_path / "model")).total() == 15


@pytest.mark.parametrize("other_is_older", [False, True])
def test_a_takeover_keeps_the_orders_that_another_iterator_of_a_repeated_shuffle_left(other_is_older):
    def script(dataset):
        older = iter(dataset) if other_is_older else None
        iterator = iter(dataset)
        first = read(iterator, 2)
        others = read(older or iter(dataset), 7)
        later = read(iterator, 1) + read(iter(dataset), 0) + read(iterator, 4)
        tf.train.Checkpoint(iterator=iterator)
        return first, others, later, read(iterator, 6)

    expected, got = both(lambda: never_ahead(numbers(9).shuffle(9, seed=1)), script)
    assert got == expected
