"""On an accelerator, a `fit` is fed from the device from its first step, and trains as Keras alone does."""

import gc
import threading
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import transfer
from support.pipelines import apply, parts
from support.policies import gain_of
from support.training import assert_same_state, classifier, fit_by, state_of, table
from tensorflow.python.eager.context import Context

import tfspeed
from tfspeed.adapters import state
from tfspeed.adapters.calls import ModelCall
from tfspeed.compiler.frontend.lift import lift
from tfspeed.experiment.budget import Budget
from tfspeed.internals.patches import patched
from tfspeed.plan.settings import Plan, StepSettings
from tfspeed.report.record import Report
from tfspeed.runtime import device_memory, device_table
from tfspeed.session.step_optimizer import StepOptimizer
from tfspeed.settings import REWRITES, Settings
from tfspeed.training.frozen.on_tensorflow import steps
from tfspeed.training.search.trial_runner import trial_runner_for
from tfspeed.training.step import compiled_loop
from tfspeed.training.step.feed.arrays import ArrayBatches
from tfspeed.training.step.feed.groups import Group
from tfspeed.training.step.feed.pipelines import PipelineBatches
from tfspeed.training.step.feed.split import SplitPipeline
from tfspeed.training.step.runner import StepRunner
from tfspeed.training.step.single_step import KerasStep

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
DEVICE = "/CPU:1"
X, Y = table(100)
Y = Y.astype("int32")
PIXELS = np.random.default_rng(0).integers(0, 256, (44, 12, 12, 3), "uint8")


@pytest.fixture(autouse=True)
def simulated(monkeypatch, use_policy):
    use_policy(weighs_cost=False)
    monkeypatch.setattr(device_memory, "is_accelerator", DEVICE.__eq__)
    monkeypatch.setattr(device_memory, "capacity", lambda _: 1 << 24)
    monkeypatch.setattr(device_memory, "_peak", lambda _: 0)
    with tf.device(DEVICE):
        yield
    assert not [
        thread for thread in threading.enumerate() if thread.name.startswith(("tfspeed-feed", "tfspeed-last"))
    ]


@pytest.fixture
def stacks(monkeypatch):
    """The device and the type of the first tensor of each group that a compiled loop takes."""
    found, stacked = [], Group.stacked

    def noting(group, *arguments):
        found.append((group.tensors[0].backing_device[-5:], group.tensors[-1].dtype))
        return stacked(group, *arguments)

    monkeypatch.setattr(Group, "stacked", noting)
    return found


def run(model, *data, skip=(), **arguments):
    participant = StepOptimizer(Settings.checked(1e6, (), ("xla", *skip)))
    call = ModelCall("fit", model, {**dict(zip("xy", data, strict=False)), "verbose": 0, **arguments})
    participant.around_model_call(call, lambda made: made.model.fit(**made.arguments))
    return {
        made.rewrite: made.reason if made.outcome == "kept" else made.code
        for made in participant.contribute(Report()).decisions
    }


def on_host(make):
    with tf.device("/CPU:0"):
        return make()


@pytest.fixture(scope="module")
def on_arrays():
    with tf.device(DEVICE):
        model = classifier(jit_compile=True)
        return model.fit(X, Y, batch_size=8, epochs=2, verbose=0).history, state_of(model)


def assert_trained_as(model, history, expected):
    assert model.history.history["loss"] == pytest.approx(history["loss"], 1e-5)
    assert_same_state(state_of(model), expected, 1e-5)


def test_arrays_stay_on_the_device_and_each_program_is_compiled_once(on_arrays, stacks):
    called = []

    def note(original, held, name, *arguments):
        called.append((name, threading.current_thread().name))
        return original(held, name, *arguments)

    model = classifier(jit_compile=True)
    with patched((Context, "call_function", note)):
        made = run(model, *on_host(lambda: (tf.constant(X), tf.constant(Y))), batch_size=8, epochs=2)
    assert_trained_as(model, *on_arrays)
    assert "stay on the device" in made["arrays"]
    assert "one program" in made["steps-per-execution"]
    assert (stacks[0], stacks[-1]) == (("CPU:0", tf.int32), ("CPU:1", tf.int64))
    # The loop, and the step for the short batch, which another thread has had compiled meanwhile.
    [short] = {name for name, thread in called if thread == "tfspeed-last-batch"}
    assert len({name for name, _ in called} - {short}) == 1


def test_a_loop_that_fails_after_its_writes_loses_and_repeats_no_step(on_arrays, monkeypatch):
    calls = []

    def failing(logs):
        calls.append(None)
        if len(calls) == 5:
            raise tf.errors.InternalError(None, None, "RESOURCE_EXHAUSTED: full")
        return logs

    monkeypatch.setattr(compiled_loop, "synchronized", failing)
    made = run(model := classifier(jit_compile=True), X, Y, batch_size=8, epochs=2)
    assert made["steps-per-execution"] == "out-of-memory"
    assert_trained_as(model, *on_arrays)


@pytest.mark.parametrize("is_arrays", [True, False])
def test_a_step_that_runs_out_of_memory_is_taken_again_once_no_group_is_on_the_device(is_arrays, monkeypatch):
    taken, places, take_from, step = [], [], StepRunner.take_from, KerasStep.run

    def failing(held, batch):
        if len(taken) == 8 and len(places) < 2:
            places.append({tensor.backing_device[-5:] for tensor in taken[-1].tensors})
            if len(places) == 1:
                raise tf.errors.InternalError(None, None, "Dst tensor is not initialized.")
        return step(held, batch)

    def make():
        return tf.data.Dataset.from_tensor_slices(arrays).batch(4)

    monkeypatch.setattr(
        StepRunner, "take_from", lambda held, *given: taken.append(given[0]) or take_from(held, *given)
    )
    monkeypatch.setattr(KerasStep, "run", failing)
    arrays = on_host(lambda: (tf.constant(PIXELS), tf.range(44, dtype=tf.int64)))
    data, size = (arrays, 4) if is_arrays else ([on_host(make)], None)
    ours = Noting(jit_compile=True)
    run(ours, *data, batch_size=size, shuffle=False, skip=["steps-per-execution"])
    assert places == [{"CPU:1"}, {"CPU:0"}]
    assert record_of(ours) == as_written(make, 1)


def test_arrays_that_do_not_fit_are_sent_ahead(on_arrays, stacks, monkeypatch):
    monkeypatch.setattr(ArrayBatches, "bytes_to_place", 1 << 23)
    arrays = on_host(lambda: (tf.constant(X), tf.constant(Y)))
    made = run(model := classifier(jit_compile=True), *arrays, batch_size=8, epochs=2)
    assert_trained_as(model, *on_arrays)
    assert ("arrays" in made, "ahead" in made["augment-on-device"], set(stacks)) == (
        False,
        True,
        {("CPU:1", tf.int32)},
    )


class Noting(keras.Model):
    """Writes down a sum over the bits of each batch, so that equal records mean the same batches in order."""

    def __init__(self, **options):
        super().__init__()
        self.record = self.add_weight((64,), "zeros", trainable=False, dtype="int64")
        self.steps = self.add_weight((), "zeros", trainable=False, dtype="int64")
        self.compile("sgd", "mse", **options)

    def train_step(self, batch):
        parts = [tf.bitcast(p, tf.int32) if p.dtype.is_floating else p for p in tf.nest.flatten(batch)]
        numbers = tf.concat([tf.cast(tf.reshape(part, [-1]), tf.int64) for part in parts], 0)
        total = tf.reduce_sum(numbers * (tf.range(tf.size(numbers, tf.int64)) % 1021 + 1))
        self.record.assign_add(tf.one_hot(self.steps.value, 64, dtype=tf.int64) * total)
        self.steps.assign_add(1)
        return {"loss": tf.constant(0.0)}


def augmented():
    def one(image, label):
        image = tf.image.resize_with_crop_or_pad(tf.cast(image, tf.float32) / 255, 16, 16)
        return tf.image.random_flip_left_right(tf.image.random_crop(image, [12, 12, 3])), label

    return tf.data.Dataset.from_tensor_slices((PIXELS, np.arange(44))).shuffle(20).map(one).batch(8)


def records():
    def one(text):
        bits = tf.cast(tf.io.decode_raw(text, tf.uint8)[:, None] // [64, 16, 4, 1] % 4, tf.float32)
        return {"board": tf.reshape(bits, [432, 4]) * 0.1 - 1}, tf.strings.length(text)

    texts = tf.data.Dataset.from_tensor_slices([row.tobytes() for row in PIXELS])
    return texts.shuffle(44).map(one).batch(8, drop_remainder=True)


def scaled():
    pixels = tf.data.Dataset.from_tensor_slices((PIXELS, np.arange(44))).shuffle(44).batch(8)
    return (
        pixels.map(lambda x, y: (tf.cast(x, tf.float32), y)).map(lambda f, y: (f / 127.5 - 1, y)).prefetch(1)
    )


def seeded(make):
    keras.utils.set_random_seed(0)
    return on_host(make)


def record_of(model):
    return model.record.numpy().tolist()


def as_written(make, epochs=2):
    (plain := Noting()).fit(seeded(make), epochs=epochs, shuffle=False, verbose=0)
    return record_of(plain)


@pytest.mark.parametrize(("make", "xla"), [(augmented, True), (records, False)])
def test_a_pipeline_is_finished_on_the_device_with_the_same_bits(make, xla):
    fast = on_host(lambda: apply("batch-map gather-rows", seeded(make), verify=False, takeover=True))
    made = run(ours := Noting(jit_compile=xla), fast, epochs=2, shuffle=False)
    assert "finished on the device" in made["augment-on-device"]
    assert record_of(ours) == as_written(make)


def test_the_form_that_a_session_has_found_is_cut_and_its_arrays_stay_on_the_device(monkeypatch, use_policy):
    use_policy(compare=gain_of(2))
    held, stacked = [], SplitPipeline.stacked
    monkeypatch.setattr(
        SplitPipeline, "stacked", lambda split, kept: held.extend(split._held) or stacked(split, kept)
    )
    with tfspeed.enable(quiet=True, skip=["xla", *set(REWRITES) - {"gather-rows"}]):
        (ours := Noting(jit_compile=True)).fit(seeded(scaled), epochs=3, shuffle=False, verbose=0)
    assert (PIXELS.shape, "CPU:1") in [(tuple(each.shape), each.backing_device[-5:]) for each in held]
    assert record_of(ours) == as_written(scaled, 3)


@pytest.mark.parametrize(("peak", "place"), [(0, "CPU:1"), (14 << 20, "CPU:0")])
def test_large_batches_are_sent_ahead_only_if_the_first_step_has_left_room(peak, place, monkeypatch):
    dataset = on_host(lambda: tf.data.Dataset.from_tensors(tf.zeros([1, 1 << 17])).repeat(2))
    feed, iterator = PipelineBatches(dataset, DEVICE, lambda step: 2 - step), on_host(lambda: iter(dataset))
    feed.group_at(iterator, 0)
    monkeypatch.setattr(device_memory, "_peak", lambda _: peak)
    assert feed.group_at(iterator, 1).batch(1).backing_device.endswith(place)
    feed.close()


@pytest.mark.parametrize("kind", ["arrays", "uncut", "cut"])
def test_the_input_leaves_the_device_with_its_fit_and_not_at_some_later_collection(kind):
    def data():
        pixels = tf.constant(PIXELS)
        batches = on_host(lambda: tf.data.Dataset.from_tensor_slices({"x": pixels}).batch(22))
        cast = on_host(lambda: batches.map(lambda batch: tf.cast(batch["x"], tf.float32)))
        held.append(weakref.ref(pixels))
        return {"arrays": pixels, "uncut": batches, "cut": cast}[kind]

    held, model = [], Noting()
    gc.disable()
    try:
        run(model, data(), shuffle=False, skip=["steps-per-execution"], epochs=2)
        assert held[0]() is None
    finally:
        gc.enable()


def test_a_batch_that_the_host_finishes_fetches_no_whole_array_from_the_device():
    pixels, places = tf.identity(PIXELS), []
    written = on_host(lambda: tf.data.Dataset.from_tensor_slices(pixels).shuffle(44).batch(8))
    split = on_host(lambda: SplitPipeline(apply("gather-rows", written, verify=False), DEVICE))
    finish = split._finish
    split._finish = lambda *given: places.extend(each.backing_device[-5:] for each in given) or finish(*given)
    assert split.finished(on_host(lambda: next(iter(split.head)))).shape == (8, 12, 12, 3)
    assert (split._given[0].backing_device[-5:], set(places)) == ("CPU:1", {"CPU:0"})


def test_a_plan_finishes_the_batches_on_the_device_from_the_first():
    plan = Plan(step=StepSettings(steps_per_execution=4, augment_on_device=True))
    fit_by(ours := Noting(jit_compile=True), seeded(scaled), plan=plan, epochs=2, shuffle=False)
    assert record_of(ours) == as_written(scaled)


def test_no_batch_is_read_beyond_an_epoch_and_an_error_comes_in_its_place():
    def make():
        numbers = tf.data.Dataset.range(99).map(
            lambda n: tf.debugging.check_numerics(1 / tf.cast(23 - n, "float32"), "")
        )
        return numbers.batch(2)

    models = Noting(), Noting(jit_compile=True)
    arguments = {"steps_per_epoch": 5, "epochs": 3, "shuffle": False}
    with pytest.raises(Exception, match="had Inf"):
        models[0].fit(on_host(make), verbose=0, **arguments)
    with pytest.raises(Exception, match="had Inf"):
        run(models[1], on_host(make), **arguments)
    assert (int(models[1].steps), record_of(models[1])) == (11, record_of(models[0]))


def test_a_pipeline_that_reads_the_model_is_not_read_ahead():
    model = Noting()
    numbers = on_host(lambda: tf.data.Dataset.range(8).batch(2).map(lambda n: n + model.steps.value))
    assert (
        run(model, numbers, shuffle=False, skip=["steps-per-execution"])["augment-on-device"]
        == "side-effects"
    )


def test_a_snapshot_keeps_on_the_host_what_the_budget_has_no_room_for(monkeypatch):
    variables = [tf.Variable(tf.ones([800_000])) for _ in range(2)]
    (snapshot := state.Snapshot()).note(variables)
    assert [value.backing_device[-5:] for _, value in snapshot._values.values()] == ["CPU:1", "CPU:0"]
    for variable in variables:
        variable.assign_add(variable)
    snapshot.rewind()
    assert [float(variable[0]) for variable in variables] == [1, 1]
    monkeypatch.setattr(device_memory, "_peak", lambda _: (1 << 24) - 100)
    assert (device_memory.room(DEVICE), device_memory.is_tight(DEVICE)) == (50, True)


def test_a_trial_of_the_cut_leaves_the_model_and_the_next_order_as_they_were():
    dataset, model = seeded(scaled), Noting()
    call = ModelCall("fit", model, {"x": dataset, "shuffle": False}, ir=lift(dataset).root)
    with trial_runner_for(call, borrows=True) as trials:
        assert "augment-on-device" not in trials.describe().facts.refusals
        trials.sample(settings := StepSettings(augment_on_device=True))
        feed = trials._streams[settings, "real"][0]._runner.feed
        assert "finished on the device" in feed.summary()["augment-on-device"]
    assert not int(model.steps)
    assert next(iter(dataset))[1].numpy().tolist() == next(iter(seeded(scaled)))[1].numpy().tolist()


@pytest.fixture
def sent(monkeypatch):
    """The device of each example that is written to a table."""
    found, write = [], tf.raw_ops.ResourceScatterUpdate

    def noting(resource, indices, updates):
        if tf.executing_eagerly():
            found.extend([resource.device[-5:]] * len(indices))
        return write(resource=resource, indices=indices, updates=updates)

    monkeypatch.setattr(tf.raw_ops, "ResourceScatterUpdate", noting)
    return found


def crops(names):
    def load(name):
        crop = tf.image.random_crop(tf.io.decode_png(tf.io.read_file(name), 3), [5, 7, 3])
        return tf.cast(crop, tf.float32) / 255

    return tf.data.Dataset.from_tensor_slices(names).shuffle(6).map(load).batch(3)


def resized(names):
    def load(name):
        return tf.image.resize(tf.io.decode_png(tf.io.read_file(name), 3), [6, 6])

    files = tf.data.Dataset.from_tensor_slices(names).shuffle(6)
    return files.map(load).batch(3).prefetch(1).map(lambda pictures: pictures / 255)


@pytest.mark.parametrize("make", [crops, resized])
def test_a_cached_picture_is_sent_once_and_again_when_its_file_changes(make, tmp_path, sent):
    names = [str(tmp_path / f"{number}.png") for number in range(6)]

    def write(number, picture):
        on_host(lambda: tf.io.write_file(names[number], tf.io.encode_png(picture)))

    def epoch():
        expected = on_host(lambda: [parts(batch) for batch in written])
        sent.clear()
        feed.before_iterator()
        iterator = on_host(lambda: iter(fast))
        feed.begin_epoch()
        np.testing.assert_array_equal([parts(feed.group_at(iterator, n).batch(n)) for n in (0, 1)], expected)
        return sent

    for number in range(6):
        write(number, PIXELS[number])
    written = seeded(lambda: make(names))
    fast = on_host(lambda: apply("cache", seeded(lambda: make(names)), verify=False))
    split = on_host(lambda: SplitPipeline(fast, DEVICE, batching=Budget(600)))
    feed = PipelineBatches(fast, DEVICE, lambda step: 2 - step, split)
    epoch(), epoch()
    assert epoch() == []
    write(2, PIXELS[9])
    assert set(epoch()) == {"CPU:1"}
    assert device_memory.budget(DEVICE) - device_memory.room(DEVICE) > split.held_bytes > PIXELS[:6].nbytes
    # A picture of another size cannot join the others, and a lack of memory empties any table.
    write(3, PIXELS[9, 1:]) if make is crops else device_table.release_all()
    assert (epoch(), split.held_bytes < PIXELS[0].nbytes, split.has_failed) == ([], True, False)
    feed.close()


def test_features_on_the_device_follow_the_weights_and_leave_it_for_a_step_that_lacks_memory(
    monkeypatch, sent
):
    places, call = [], steps._CopiedOps.__call__

    def failing(ops, batch, rows, *features):
        places.append(getattr(features[0], "backing_device", "numpy")[-5:])
        if len(places) == 9:
            raise tf.errors.ResourceExhaustedError(None, None, "full")
        return call(ops, batch, rows, *features)

    def job():
        model = transfer.classifier(base=(base := transfer.backbone()), jit_compile=True)
        kernel = base.weights[0]
        edit = keras.callbacks.LambdaCallback(on_epoch_end=lambda n, _: n == 1 and kernel.assign(-kernel))
        return transfer.fit(model, transfer.X[:8], transfer.Y[:8], batch_size=4, epochs=5, callbacks=[edit])

    monkeypatch.setattr(steps._CopiedOps, "__call__", failing)
    [decision] = transfer.compared(job)
    assert "on the device" in decision.reason
    assert places == [*["numpy", "numpy", "CPU:1", "CPU:1"] * 2, "CPU:1", "CPU:1", "numpy"]
    assert (sent, device_memory.room(DEVICE)) == (["CPU:1"] * 16, device_memory.budget(DEVICE))
