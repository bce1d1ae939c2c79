"""Workers that make their own rows, as threads of this process. Each builds its own dataset."""

import contextlib
import itertools
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from support.fuzzing.random_pipelines import has_state, pipeline
from support.oracle import as_written, noise
from support.pipelines import Dataset, apply, slices

from tfspeed.adapters.calls import ModelCall
from tfspeed.cluster.inputs import choice
from tfspeed.cluster.inputs.choice import InputChooser
from tfspeed.cluster.inputs.own_pipeline import OwnPipeline
from tfspeed.cluster.job import Task
from tfspeed.cluster.transport import batches
from tfspeed.cluster.transport.team import Link, Team
from tfspeed.compiler.ir import Map, walk
from tfspeed.compiler.rewriting.sharding import divide
from tfspeed.compiler.vectorize.random.philox import next_streams
from tfspeed.internals.distribute import trainer
from tfspeed.refusal import Refusal
from tfspeed.runtime.cache import shared
from tfspeed.settings import REWRITES, Settings

ROWS, SEEDS = 17, range(*map(int, os.environ.get("TFSPEED_TEST_SEEDS", "0:22").split(":")))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("pictures")
    for number in range(ROWS):
        pixels = np.random.default_rng(number).integers(0, 255, (8 + number % 3, 9, 3), "uint8")
        tf.io.write_file(str(made / "ab"[number % 2] / f"{number:02}.png"), tf.io.encode_png(pixels))
    for part in range(2):
        with tf.io.TFRecordWriter(str(made / f"part{part}")) as records:
            for name in sorted(made.glob("*/*.png"))[part::2]:
                records.write(name.read_bytes())
    return made


def names(folder):
    return sorted(map(str, folder.glob("*/*.png")))


def decoded(name):
    return tf.image.resize(tf.io.decode_png(tf.io.read_file(name), 3), (8, 8))


def files(folder, listing=names):
    found = listing(folder)
    return slices(found, np.arange(len(found)) % 2).map(
        as_written(lambda name, label: (decoded(name), label))
    )


def with_seeded_draws(folder):
    def augment(image, label):
        image = tf.image.random_flip_left_right(
            image + tf.random.normal([8, 8, 3 * 4], seed=1)[..., :3], seed=2
        )
        limit = tf.cast(image[0, 0, 0] > 99, tf.int32) + 9
        return image + tf.random.truncated_normal([20, 20], seed=4)[0, 0], tf.random.uniform(
            [], 0, limit, tf.int32, seed=3
        )

    return files(folder).map(as_written(augment)).shuffle(5, seed=1).batch(5).repeat(2)


def with_layers(folder):
    flip, later = (
        layers.RandomFlip(seed=1),
        [layers.RandomRotation(0.1, seed=2), layers.RandomContrast(0.2, seed=3)],
    )
    loaded = keras.utils.image_dataset_from_directory(
        folder, image_size=(8, 8), batch_size=None, seed=1, verbose=False
    )
    batched = loaded.map(as_written(lambda image, label: ({"image": flip(image)}, label))).batch(4)

    def on_batch(inputs, labels):
        images = later[1](later[0](inputs["image"])) + tf.random.normal(tf.shape(inputs["image"]), seed=5)
        return tf.reshape(images, [-1, 192]), tf.one_hot(labels, 2), tf.ones(tf.shape(labels))

    return batched.map(as_written(on_batch)).shuffle(3, seed=4).prefetch(1)


def records(folder):
    def read(name):
        pictures = tf.data.TFRecordDataset(name)
        return pictures.map(as_written(lambda data: tf.image.resize(tf.io.decode_png(data, 3), (8, 8))))

    parts = Dataset.list_files(str(folder / "part*"), seed=1).interleave(as_written(read), 2)
    seeded = Dataset.zip(parts, Dataset.random(seed=1).batch(2)).shuffle(9, seed=2)
    return seeded.map(tf.image.stateless_random_flip_up_down).repeat(9).batch(7, drop_remainder=True)


def team_of(size):
    pairs = [socket.socketpair() for _ in range(size - 1)]
    for connection in itertools.chain(*pairs):
        connection.settimeout(120)
    links = [
        [Link(n + 1, ends[0], None) for n, ends in enumerate(pairs)],
        *([Link(0, e[1], None)] for e in pairs),
    ]
    return [Team(Task(rank, size), own) for rank, own in enumerate(links)]


def on_workers(inputs, read, joined=1, chiefs=None, callbacks=(), **arguments):
    """Each worker's reading of its own input, and the path that the chief reports."""

    def work(team, x):
        call = ModelCall("fit", None, {"x": x, "callbacks": callbacks if team.is_chief else ()})
        chooser = InputChooser(
            call.with_arguments(x=x if chiefs is None else chiefs), team, Settings(), joined
        )
        adapter = trainer.get_data_adapter(x, **arguments)
        epochs = SimpleNamespace(data_adapter=adapter, _distributed_dataset=adapter.get_tf_dataset())
        try:
            chooser.feed(epochs, arguments, lambda: adapter)
            return read(trainer.source_of(epochs), chooser), chooser.paths["fit"]
        except BaseException:
            for link in team.links:
                link.ended.set()
                link.data.shutdown(socket.SHUT_RDWR)
            raise

    teams = team_of(len(inputs))
    with ThreadPoolExecutor(len(inputs)) as pool:
        done = list(pool.map(work, teams, inputs))
    for link in (link for team in teams for link in team.links):
        link.data.close()
    return [readings for readings, _ in done], done[0][1]


def whole(readings):
    """The batches that the steps see, and for each whether the workers made it."""
    found = []
    for step, chiefs in enumerate(readings[0]):
        if is_own := isinstance(chiefs, batches.OwnRows):
            parts = [each[step].part for each in readings]
            assert [len(tf.nest.flatten(part)[0]) for part in parts] == list(chiefs.counts)
        found.append((batches.joined(parts) if is_own else chiefs, is_own))
    return [batch for batch, _ in found], [is_own for _, is_own in found]


def assert_same(got, expected):
    assert len(got) == len(expected)
    for ours, theirs in zip(got, expected, strict=True):
        tf.nest.assert_same_structure(ours, theirs)
        for part, reference in zip(tf.nest.flatten(ours), tf.nest.flatten(theirs), strict=True):
            assert (part.dtype, part.shape) == (reference.dtype, reference.shape)
            np.testing.assert_allclose(part, reference, rtol=1e-5, atol=1e-4)


def epochs_of(source, _=None):
    found = []
    for _ in range(2):
        found += itertools.islice(source, 99)  # A worker that gets its rows from the chief sees no end.
        iter(source)  # Keras makes one that it never reads.
    return found


@pytest.mark.parametrize(("build", "workers"), [(with_seeded_draws, 3), (with_layers, 2)])
def test_the_workers_rows_are_those_of_one_process(folder, build, workers):
    inputs, written = [build(folder) for _ in range(workers)], build(folder)
    for dataset in (inputs[0], written):
        list(dataset)  # Only the chief's shuffles and seeds have moved on.
    readings, path = on_workers(inputs, epochs_of)
    got, own = whole(readings)
    assert path.own_rows, path.reason
    assert all(own)
    assert_same(got, epochs_of(written))


def test_the_others_take_up_the_place_that_the_chief_has_reached_alone(folder):
    def resumed(source, chooser):
        iterator, past = iter(source), []
        for needs_batches in (True, False) if chooser.team.is_chief else ():
            with chooser.reading_alone(needs_batches):
                past += itertools.islice(iterator, 2)
        return [*itertools.islice(iterator, 4), *past[:2]]

    readings, _ = on_workers([records(folder), records(folder)], resumed)
    expected = list(records(folder).take(8))
    assert whole(readings)[1] == [True] * 4 + [False] * 2
    assert_same(whole(readings)[0], expected[4:] + expected[:2])


def test_each_worker_gets_the_chiefs_rewrites_and_a_cache_of_its_own(folder, monkeypatch):
    def build():
        flipped = as_written(lambda image, label: (tf.image.random_flip_up_down(image, seed=1) / 255, label))
        return (
            slices(names(folder), np.arange(ROWS) % 2)
            .shuffle(ROWS, seed=1)
            .map(as_written(lambda name, label: flipped(decoded(name), label)))
            .batch(5, drop_remainder=True)
        )

    inputs, weights = [build(), build()], {"class_weight": {0: 2.0, 1: 3.0}}
    fast = apply("cache batch-map", inputs[0], verify=False)
    readings, _ = on_workers(inputs, epochs_of, chiefs=fast, **weights)
    assert_same(whole(readings)[0], epochs_of(trainer.get_data_adapter(build(), **weights).get_tf_dataset()))
    own = choice._pipelines.get(inputs[1])[1]
    assert [op.cache.examples for op in own.division.on_example.ops if op.cache] == [ROWS]
    assert own._later == ["batch-map"]


@pytest.mark.parametrize(("workers", "side", "times"), [(2, 8, 1), (3, 160, 2)])
def test_workers_decode_an_example_once_between_them(folder, monkeypatch, workers, side, times):
    def build():
        # Examples of over 256 KiB are kept in boxes, and smaller ones in columns.
        load = as_written(lambda name: tf.image.resize(decoded(name), (side, side)))
        return slices(names(folder)).shuffle(ROWS, seed=1).map(load).batch(6).repeat(times)

    def read(source, chooser):
        found, [storage] = [], source.pipeline.caches.values()
        while len(found) < 4:
            found += itertools.islice(source, 4 - len(found))
        return found, storage.held()

    monkeypatch.setattr(shared, "storage_for", lambda work, folder, new: new())  # as in processes
    inputs = [build() for _ in range(workers)]
    readings, _ = on_workers(inputs, read, chiefs=apply("cache", inputs[0], verify=False))
    assert [held for _, held in readings] == [ROWS] * workers
    assert_same(whole([found for found, _ in readings])[0], list(build().repeat().take(4)))


def test_examples_of_two_shapes_make_no_batch_although_no_worker_has_both(folder):
    def build():
        pictures = slices(names(folder)).map(
            as_written(lambda name: tf.io.decode_png(tf.io.read_file(name), 3))
        )
        return pictures.batch(2).map(lambda images: tf.image.resize(images, (4, 4)))

    readings, _ = on_workers([build(), build()], errors_and_batches)
    assert readings[0] == errors_and_batches(build()) == ([], True)


def test_a_recipes_step_has_the_rows_of_several_batches(folder):
    readings, _ = on_workers([files(folder).batch(4) for _ in range(2)], lambda rows, _: list(rows), joined=2)
    for got, expected in zip(whole(readings)[0], files(folder).batch(8), strict=True):
        assert sorted(np.sum(got[0], (1, 2, 3))) == sorted(np.sum(expected[0], (1, 2, 3)))


@pytest.mark.parametrize(
    ("listing", "steps", "reason"),
    [
        (lambda found: found[::-1], 0, "worker 1 came to other examples"),
        (lambda found: [*found[:11], "missing.png", *found[12:]], 2, "worker 1 could not make its rows"),
    ],
)
def test_the_chief_takes_over_where_a_worker_has_other_data(folder, capsys, listing, steps, reason):
    def build(listing):
        layer = layers.RandomFlip(seed=1)
        drawn = as_written(lambda image, label: (layer(image) + tf.random.uniform([], seed=1), label))
        return files(folder, lambda _: listing(names(folder))).map(drawn).batch(4)

    readings, path = on_workers([build(list), build(listing)], epochs_of)
    got, own = whole(readings)
    assert own == [True] * steps + [False] * (10 - steps)
    assert_same(got, epochs_of(build(list)))
    assert (path.own_rows, reason in path.reason, reason in capsys.readouterr().err) == (False, True, True)


def test_between_hosts_the_contents_of_every_rows_file_are_compared(tmp_path):
    def checksums(rank):
        dataset = slices([str(tmp_path / name) for name in "abcd"]).map(tf.io.read_file).batch(2)
        own = OwnPipeline(dataset, [], Settings(), Task(rank, 2), checks_files=True)
        return [int(checksum) for *_, checksum in own.dataset("own")]

    for name in "abcd":
        (tmp_path / name).write_text(name)
    chiefs = checksums(0)
    (tmp_path / "d").write_text("D")
    assert [ours == theirs for ours, theirs in zip(checksums(1), chiefs, strict=True)] == [True, False]


def test_workers_whose_maps_hold_other_values_read_nothing(folder):
    def build(classes):
        table = layers.IntegerLookup(vocabulary=classes)
        return files(folder).map(as_written(lambda image, label: (image, table(label)))).batch(4)

    _, path = on_workers([build([0, 1]), build([1, 0])], lambda *_: [])
    assert (path.own_rows, path.code) == (False, "other-data")


def test_arrays_that_a_rewrite_has_moved_into_a_map_are_compared_too():
    def build(last):
        rows = slices(np.append(noise(ROWS), last).astype("float32"), np.arange(ROWS + 1) % 3)
        return (
            rows.filter(as_written(lambda x, y: y > 0))
            .map(as_written(lambda x, y: tf.eye(2) @ (x * tf.eye(2))))
            .batch(4)
        )

    inputs = [build(0), build(1)]
    fast = apply("fold-filter", inputs[0], verify=False)
    _, path = on_workers(inputs, lambda *_: [], chiefs=fast)
    assert ("filter" in fast.shape, path.code) == (False, "other-data")


def test_an_unseeded_draw_for_a_batch_is_one_draw_and_a_race_gets_a_stream_for_each_worker(folder):
    def sometimes(image, label):
        return tf.cond(image[0, 0, 0] >= 0, lambda: tf.random.uniform([], seed=1), lambda: 0.0)

    def build():
        drawn = files(folder).map(as_written(sometimes), num_parallel_calls=2).batch(6)
        return drawn.map(as_written(lambda each: (each, each * 0 + tf.random.uniform([]))))

    readings, path = on_workers([build(), build()], epochs_of)
    got = whole(readings)[0]
    assert len(set(np.concatenate([each for each, _ in got[:3]]))) == ROWS
    assert [len(set(common.numpy())) for _, common in got] == [1] * 6
    assert len({float(common[0]) for _, common in got}) == 6
    assert "race" in path.reason


def errors_and_batches(source, chooser=None):
    """The batches of an epoch, and whether an error has ended it."""
    found = []
    with contextlib.suppress(tf.errors.OpError):
        found += itertools.islice(source, 99)
        return found, False
    return found, True


def noisy(images, labels):
    return images + tf.random.uniform([], seed=1), labels


four_batches = tf.data.experimental.assert_cardinality(4)


@pytest.mark.parametrize(
    ("last", "finish"),
    [
        ("missing.png", lambda rows: rows.batch(4, drop_remainder=True).prefetch(1)),
        ("missing.png", lambda rows: rows.batch(4, drop_remainder=True).map(as_written(noisy))),
        ("missing.png", lambda rows: rows.batch(4, drop_remainder=True).apply(four_batches)),
        ("missing.png", lambda rows: rows.batch(4, drop_remainder=True).repeat()),
        (None, lambda rows: rows.batch(4).map(lambda x, y: tf.ensure_shape(x, [4, 8, 8, 3]))),
    ],
)
def test_a_short_last_batch_raises_the_errors_that_it_did(folder, capsys, last, finish):
    def build():
        return finish(files(folder, lambda _: [*names(folder)[:-1], last or names(folder)[-1]]))

    readings, _ = on_workers([build(), build()], errors_and_batches)
    expected, has_failed = errors_and_batches(build())
    got, own = whole([found for found, _ in readings])
    assert (own, readings[0][1], has_failed) == ([True] * 4, True, True)
    assert "from here on" not in capsys.readouterr().err
    assert_same(got, expected)


def test_a_dropped_remainder_takes_no_draw_and_no_place_from_the_batches(folder):
    def build():
        batched = files(folder).batch(5, drop_remainder=True)
        return batched.map(as_written(noisy)).repeat(2).shuffle(2, seed=1)

    readings, _ = on_workers([build(), build()], epochs_of)
    assert all(whole(readings)[1])
    assert_same(whole(readings)[0], epochs_of(build()))
    assert len(list(OwnPipeline(build(), [], Settings(), Task(0, 2), False).dataset("head", 1))) == 5


def test_steps_that_stop_early_leave_no_bad_example_unread_in_a_shuffle(folder):
    inputs = [files(folder).shuffle(9, seed=1).batch(4) for _ in range(2)]
    paths = [on_workers(inputs, lambda *_: [], steps_per_epoch=steps)[1] for steps in (2, 5)]
    assert [path.code for path in paths] == ["not-divisible", "divisible"]


def test_a_callback_that_may_stop_an_epoch_leaves_no_bad_example_in_a_buffer_that_cannot_be_checked(folder):
    inputs = [files(folder).shuffle(9, seed=1).shuffle(5, seed=2).batch(4) for _ in range(2)]
    stopping = [SimpleNamespace(on_train_batch_end=print)]
    paths = [on_workers(inputs, lambda *_: [], callbacks=given)[1] for given in (stopping, ())]
    assert [path.code for path in paths] == ["not-divisible", "divisible"]


@pytest.mark.parametrize("steps", [1, 2])
def test_an_endless_pipeline_raises_the_error_that_its_call_leaves_in_a_shuffle(folder, steps):
    def build():
        rows = files(folder, lambda _: [*names(folder)[:15], "missing.png"])
        return rows.shuffle(9, seed=1).repeat().batch(4)

    def read(source, chooser):
        assert len(list(itertools.islice(source, steps))) == steps
        try:
            chooser.raise_unread_error()
        except tf.errors.NotFoundError:
            return True
        return False

    readings, path = on_workers([build(), build()], read, steps_per_epoch=steps)
    # One batch takes 4 + 8 examples, and two take 8 + 8.
    assert (path.code, readings) == ("divisible", [steps == 2, False])
    twice = [files(folder).shuffle(9, seed=1).shuffle(5, seed=2).repeat().batch(4) for _ in range(2)]
    assert on_workers(twice, lambda *_: [], steps_per_epoch=1)[1].code == "not-divisible"


def test_a_changed_file_is_never_served_from_another_workers_cache(tmp_path, monkeypatch):
    def build():
        return slices(paths).shuffle(12, seed=1).map(as_written(decoded)).batch(4)

    def write(value):
        for path in paths:
            tf.io.write_file(path, tf.io.encode_png(np.full((8, 8, 3), value, "uint8")))

    def read(source, chooser):
        list(itertools.islice(source, 3))
        chooser.team.agree("before", True)
        if chooser.team.is_chief:
            write(2)
        chooser.team.agree("after", True)
        return list(itertools.islice(source, 3))

    paths = [str(tmp_path / str(number)) for number in range(12)]
    write(1)
    monkeypatch.setattr(shared, "storage_for", lambda work, folder, new: new())  # as in processes
    inputs = [build(), build()]
    readings, _ = on_workers(inputs, read, chiefs=apply("cache", inputs[0], verify=False))
    assert all(whole(readings)[1])
    assert_same(whole(readings)[0], list(build()))


def test_a_head_gives_the_same_examples_when_the_chief_reads_it_again(folder):
    def divided(source):
        return OwnPipeline(source.map(as_written(decoded)).batch(4), [], Settings(), Task(0, 2), False)

    def unordered(_):
        return slices(names(folder)).map(tf.identity, num_parallel_calls=2, deterministic=False).take(9)

    def drawn(_):
        return slices(names(folder)).filter(lambda _: tf.random.uniform([], seed=1) < 0.5)

    for source in (Dataset.range(2).flat_map(unordered), Dataset.range(2).interleave(drawn, 2, 1, 2)):
        with pytest.raises(Refusal, match="the same examples twice"):
            divided(source)
    marked = slices(names(folder)).map(lambda name: (name, tf.random.uniform([], seed=1)), 2)
    head = divided(marked.filter(lambda _, draw: draw < 0.5).map(lambda name, _: name)).division.head
    assert not any(stage.parallel for stage in walk(head) if isinstance(stage, Map))


def test_a_stream_whose_seeds_a_rewrite_has_made_constants_is_not_left_to_each_worker(folder):
    def from_a_stream(image, label):
        return next_streams(1, 2, tf.cast(image[0, 0, 0], tf.int64), tf.constant(1))

    rewritten = files(folder).map(as_written(from_a_stream), num_parallel_calls=2).batch(6)
    with pytest.raises(Refusal) as refused:
        OwnPipeline(rewritten, [], Settings(), Task(0, 2), checks_files=False)
    assert refused.value.code == "seeded"


def mixed(images, labels):
    return images + images[::-1], labels


def flipped_twice(rows):
    layer = layers.RandomFlip(seed=1)
    flip = as_written(lambda image, label: (layer(image), label))
    return rows.map(flip).batch(4).map(flip)


@pytest.mark.parametrize(
    ("build", "code"),
    [
        (flipped_twice, "seeded"),
        (lambda rows: rows.batch(4).map(as_written(mixed)), "not-divisible"),
        (lambda rows: rows.batch(4).map(lambda x, y: x - tf.reduce_mean(x)), "not-divisible"),
        (lambda rows: rows.filter(lambda x, y: x[0, 0, 0] > 9).batch(4), "not-divisible"),
        (lambda rows: rows.batch(4).map(lambda x, y: tf.floor(tf.reduce_mean(x, 1))), "rounding"),
        (lambda rows: rows.ignore_errors().batch(4), "not-divisible"),
        (lambda rows: rows.padded_batch(4), "not-divisible"),
        (lambda rows: rows.map(lambda x, y: tf.random.shuffle(x, seed=1)).batch(4), "seeded"),
        (lambda rows: rows.map(lambda x, y: tf.numpy_function(abs, [x], x.dtype)).batch(4), "not-portable"),
        (lambda rows: rows.shuffle(4).batch(4), "not-portable"),
        (lambda rows: rows.cache().batch(4), "light"),
        (lambda rows: rows.skip(2).batch(4), "not-divisible"),
        (lambda rows: rows.batch(4).shard(2, 0), "not-divisible"),
        (lambda rows: rows.shuffle(9, seed=1).batch(4).take(2), "not-divisible"),
    ],
)
def test_what_needs_more_than_a_row_stays_with_the_chief(folder, build, code):
    with pytest.raises(Refusal) as refused:
        OwnPipeline(build(files(folder)), [], Settings(), Task(0, 2), checks_files=False)
    assert refused.value.code == code


def test_workers_take_their_rows_from_equal_arrays_only():
    x, y = noise(ROWS, 64, 64).astype("float64"), np.arange(ROWS)
    arguments = {"y": y, "sample_weight": y / 2, "batch_size": 8, "shuffle": True}
    keras.utils.set_random_seed(1)
    readings, path = on_workers([x, x.copy()], epochs_of, **arguments)
    assert_same(whole(readings)[0], epochs_of(trainer.get_data_adapter(x, **arguments).get_tf_dataset()))
    other = x.copy()
    other[-1, -1, -1] += 1
    assert (path.own_rows, on_workers([x, other], lambda *_: [], **arguments)[1].code) == (True, "other-data")


@pytest.mark.parametrize("seed", [*filter(has_state, SEEDS)])
def test_a_random_pipeline_is_divided_rightly_or_not_at_all(seed, monkeypatch):
    def read(source, chooser):
        if not chooser.paths["fit"].own_rows:
            return []
        return errors_and_batches(source) if expected is None else epochs_of(source)

    monkeypatch.setattr(divide, "_LEAST_OPS", 0)
    try:
        expected = epochs_of(pipeline(seed))
    except tf.errors.OpError:
        expected = None
    inputs = [pipeline(seed) for _ in range(2)]
    fast = apply(" ".join(REWRITES), inputs[0], verify=False) if seed % 2 else None
    readings, path = on_workers(inputs, read, chiefs=fast)
    if expected is None:
        assert readings[0] == [] or readings[0][1] == errors_and_batches(pipeline(seed))[1]
    else:
        assert path.code != "other-data"
        assert_same(whole(readings)[0], expected if path.own_rows else [])
