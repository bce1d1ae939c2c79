"""A job with frozen layers gives the numbers that it gives as written, and runs them once an example."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from keras.callbacks import LambdaCallback
from support.transfer import (
    BATCH,
    COUNT,
    X,
    Y,
    backbone,
    classifier,
    compared,
    compiled,
    fit,
    load,
    runs,
    write_images,
)

import tfspeed
from tfspeed.compiler.analysis.target import TargetMachine
from tfspeed.internals.keras import step_traces
from tfspeed.optimized import seed_uses
from tfspeed.training.frozen.on_tensorflow import sources, steps
from tfspeed.training.frozen.store import FeatureStore
from tfspeed.training.search.payback import TuningState

Dataset = tf.data.Dataset
WHOLE = X[:8], Y[:8]  # with no short batch, which would take a second trace


@pytest.fixture
def made(monkeypatch):
    """The number of rows in each call that decodes."""
    counts, call = [], sources.flat_calls.call

    def counting(trace, arguments):
        results = call(trace, arguments)
        if "deferred_maps" in str(trace.name) and results[0].dtype != tf.string:
            counts.append(len(results[0]))
        return results

    monkeypatch.setattr(sources.flat_calls, "call", counting)
    return counts


def test_each_outcome_of_a_flip_is_kept_and_short_batches_and_validation_share_the_work(monkeypatch):
    # On an accelerator, and where runs must repeat exactly, all is padded to one size.
    sizes, run = set(), steps._TracedPart.run
    monkeypatch.setattr(steps, "_is_accelerated", lambda: True)
    monkeypatch.setattr(steps.outlines, "must_repeat_exactly", lambda: True)
    monkeypatch.setattr(steps._TracedPart, "run", lambda *given: sizes.add(len(given[2][0])) or run(*given))

    def job():
        model = classifier(layers.RandomFlip("horizontal"), metrics=["accuracy"])
        return fit(model, epochs=6, validation_data=(X[:6] + 1, Y[:6]), class_weight={0: 1.0, 1: 2.0})

    [decision] = compared(job)
    training, validation = runs(decision)
    assert COUNT < training <= 2 * COUNT
    assert (decision.outcome, validation, sizes) == ("kept", 6, {BATCH})


def test_rich_augmentation_leaves_validation_to_serve_and_says_so():
    def job():
        model = classifier(layers.RandomBrightness(0.2, name="lighter"))
        return fit(model, X, Y, batch_size=8, validation_split=0.2)

    [decision] = compared(job)
    assert "in training, the frozen layers run in every step: the random draws in lighter" in decision.reason
    assert runs(decision) == [2]


def test_files_are_decoded_once_for_each_flip_and_again_when_one_changes(tmp_path, made, monkeypatch):
    monkeypatch.setattr(TargetMachine, "file_settle_seconds", 0)

    def job():
        names = write_images(tmp_path)
        dataset = Dataset.from_tensor_slices(([name[1:] for name in names], Y))
        dataset = dataset.map(lambda name, label: ("/" + name, label)).map(load).shuffle(5)
        dataset = dataset.map(lambda x, y: (tf.image.random_flip_left_right(x), y)).batch(5)
        rewrite = LambdaCallback(on_epoch_begin=lambda n, _: n == 4 and tf.io.gfile.copy(*names[:2], True))
        return fit(classifier(), dataset, epochs=7, callbacks=[rewrite]), [y for _, y in dataset]

    [decision] = compared(job)
    assert COUNT < sum(made) <= 2 * COUNT + 2
    assert runs(decision) == [sum(made)]


def test_the_maps_behind_a_folder_s_batches_are_deferred_too(tmp_path, made):
    write_images(tmp_path)

    def job():
        dataset = keras.utils.image_dataset_from_directory(tmp_path, image_size=(4, 4), batch_size=5)
        dataset = dataset.map(lambda x, y: (x[..., ::-1] * 0.5, y))
        uses = seed_uses.SeedUses(seeds := seed_uses.seeds_of(dataset))
        numbers = fit(classifier(steps_per_execution=2), dataset, class_weight={0: 1.0, 1: 2.0})
        assert bool(uses.uses_by_others(seeds)) == bool(made)  # Other readers of the shuffle are told.
        return numbers

    assert runs(*compared(job)) == [sum(made)] == [COUNT]


def test_an_endless_iterator_goes_on_when_a_callback_unfreezes_and_compiles(tmp_path):
    names = write_images(tmp_path)

    def job():
        model = classifier(base=(base := backbone()))

        def unfreeze(epoch, logs):
            if epoch == 2:
                base.trainable = True
                compiled(model).make_train_function(force=True)

        images = Dataset.from_tensor_slices(names).map(lambda name: load(name, 0)[0])
        dataset = Dataset.zip(images, Dataset.from_tensor_slices(Y)).shuffle(COUNT).repeat().batch(BATCH)
        return fit(model, dataset, steps_per_epoch=3, callbacks=[LambdaCallback(on_epoch_begin=unfreeze)])

    [decision] = compared(job)
    assert decision.reason.endswith("10 of 24 examples, and then in every step: the script has unfrozen them")


@pytest.mark.parametrize("end", [Dataset.repeat, Dataset.cache])
def test_short_epochs_wait_for_the_data_to_come_round(end):
    def job():
        dataset = Dataset.range(28).map(lambda n: (X[0] + tf.cast(n, tf.float32), n % 2)).batch(2)
        return fit(classifier(), end(dataset), steps_per_epoch=2, epochs=9)

    [decision] = compared(job)
    assert "ran for 28 of 36 examples, with" in decision.reason


def test_trainings_in_two_threads_may_add_the_same_examples():
    store = FeatureStore()
    for keys in (b"ab", b"bc", b"de"):
        store.add([bytes([key]) for key in keys], [np.array(list(keys))], budget=None, since=0)
    held = store.read()
    assert {key: held.columns[0][slot] for key, slot in held.slots.items()} == {
        bytes([k]): k for k in b"abcde"
    }


def test_a_bad_file_raises_the_error_of_the_script(tmp_path):
    names = write_images(tmp_path)
    tf.io.write_file(names[-1], "no picture")

    def job():
        with pytest.raises(tf.errors.InvalidArgumentError, match="Unknown image file format"):
            fit(classifier(), Dataset.from_tensor_slices((names, Y)).map(load).batch(5))
        return []

    compared(job)


def test_a_weight_that_is_changed_in_mid_epoch_is_noticed_even_behind_the_back_of_keras():
    def job():
        model, numbers = classifier(base=(base := backbone())), iter(range(99))
        kernel = base.weights[0].value

        def double(batch, logs):
            if next(numbers) == 2:
                kernel.assign_add(kernel)

        change = LambdaCallback(on_train_batch_end=double)
        return fit(model, *WHOLE, batch_size=BATCH, epochs=4, callbacks=[change])

    assert runs(*compared(job)) == [16]


def test_unfreezing_takes_effect_just_when_it_does_as_written():
    def job():
        model = classifier(base=(base := backbone()))
        frozen = fit(model, *WHOLE, batch_size=BATCH)
        base.trainable = True
        stale = fit(model, *WHOLE, batch_size=BATCH, epochs=1)  # Keras goes on with its trace.
        return frozen, stale, fit(compiled(model), *WHOLE, batch_size=BATCH, epochs=5, initial_epoch=3)

    assert runs(*compared(job)) == [8]


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.base = backbone(layers.Dropout(0.3, (None, 1, 1, 1)), layers.Conv2D(BATCH, 1))
        self.head = layers.Dense(2, "softmax")

    def call(self, x, training=False):
        return self.head(self.base(x / 255, training=training))


def test_the_cut_comes_before_a_dropout_that_is_active_among_the_frozen_layers():
    [decision] = compared(lambda: fit(compiled(Subclassed()), *WHOLE, batch_size=BATCH))
    assert decision.reason.endswith("ran for 8 of 24 examples, with 2.05 kB of results in memory")


def test_skips_named_inputs_an_activity_loss_and_a_trained_end_of_the_backbone():
    def job():
        image, other = keras.Input((4, 4, 3), name="z"), keras.Input((4, 4, 1), name="a")
        skip = layers.Conv2D(4, 3, padding="same", trainable=False)(image / 255)
        deep = layers.Conv2D(4, 3, 2, "same", activity_regularizer="l2", trainable=False)(skip)
        deep = layers.UpSampling2D()(layers.BatchNormalization()(deep))
        output = layers.Conv2D(3, 1)(layers.Concatenate()([deep, skip, other]))
        model = compiled(keras.Model({"z": image, "a": other}, output), "mae")
        return fit(model, {"z": X, "a": X[..., :1] / 99}, X / 255, batch_size=5, sample_weight=X[..., 0] / 99)

    assert runs(*compared(job)) == [COUNT]


def test_a_frozen_text_encoder_hands_on_its_mask():
    words = np.random.default_rng(0).integers(5, size=(COUNT, 4))

    def job():
        tokens = keras.Input((4,), dtype="int32")
        embedded = layers.Embedding(5, 4, mask_zero=True)(tokens)
        attended = layers.Add()([embedded, layers.MultiHeadAttention(4, 4)(embedded, embedded)])
        encoder = keras.Model(tokens, layers.Dense(1, "gelu")(layers.LayerNormalization()(attended)))
        encoder.trainable = False
        model = keras.Model(tokens, layers.Dense(2, "softmax")(layers.SimpleRNN(3)(encoder(tokens))))
        return fit(compiled(model), words, Y, batch_size=5)

    [decision] = compared(job)
    assert decision.reason.endswith("ran for 10 of 30 examples, with 160 B of results in memory")


class Loader(keras.utils.PyDataset):
    def __init__(self, noise):
        super().__init__()
        self.noise, self.epoch = noise, 0

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return X[index::2] + self.noise * self.epoch, Y[index::2]

    def on_epoch_end(self):
        self.epoch += 1


def test_a_python_loader_is_keyed_by_its_contents_and_left_once_nothing_recurs():
    def job():
        return fit(classifier(), Loader(0.5), validation_data=(X[:2] - 1, Y[:2]))

    [decision] = compared(job)
    assert decision.reason.startswith("in training, the frozen layers run in every step: hardly any example")
    assert runs(*compared(lambda: fit(classifier(), Loader(0)))) == [COUNT]


def test_the_backbone_is_traced_once_where_keras_would_trace_it_again_for_new_variables():
    model = classifier()
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    with tfspeed.enable(quiet=True):
        fit(model, *WHOLE, batch_size=BATCH)
    assert step_traces.step_function(model.train_function).experimental_get_tracing_count() == 1
    assert step_traces.side_table(model.train_function, TuningState, TuningState()).seconds_traced_ahead


def test_a_step_of_xla_gets_the_same_draws():
    [decision] = compared(lambda: fit(classifier(layers.RandomFlip(), jit_compile=True), X, Y, batch_size=5))
    assert COUNT < runs(decision)[0] <= 2 * COUNT


def test_nothing_is_kept_for_one_epoch_where_it_would_not_pay_or_without_room(monkeypatch):
    monkeypatch.delattr(steps, "traced_anew")  # Nor is any part of the step traced again.
    model, codes = compiled(keras.Sequential([backbone(), layers.Dense(2, "softmax")])), []
    for epochs, memory in ((1, None), (2, None), (2, 100)):
        with tfspeed.enable(quiet=True, memory=memory) as session:
            fit(compiled(model), *WHOLE, batch_size=8, epochs=epochs)
        codes += [each.code for each in session.report().decisions if each.rewrite == "frozen-layers"]
    assert codes == ["read-once", "cheap-layers", "memory"]
