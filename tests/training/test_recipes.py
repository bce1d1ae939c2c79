"""Carrying out a recipe, and the progressive callbacks alone."""

import collections

import keras
import numpy as np
import pytest
import tensorflow as tf
from support.training import classifier, fit_by, table

import tfspeed
from tfspeed.adapters import input_copies
from tfspeed.adapters.inputs import FitInput
from tfspeed.plan.settings import Plan, Recipe, StepSettings
from tfspeed.training import callbacks
from tfspeed.training.recipes import applying, progressive, rates

X, Y = table()
IMAGES = np.random.default_rng(0).random((16, 16, 16, 1), "float32")


class Drifting(keras.Model):
    """Its weight has a gradient of -1, so under SGD it is the sum of the learning rates."""

    def __init__(self):
        super().__init__()
        self.total = self.add_weight((), "zeros")
        self.compile(keras.optimizers.SGD(0.5), lambda _, predicted: -predicted)

    def call(self, inputs):
        return self.total * tf.ones((tf.shape(inputs)[0], 1))


@pytest.mark.parametrize(
    ("recipe", "steps", "rates_of_steps"),
    [
        (Recipe(32, 2, "one-cycle", 1.0), 10, [0.04, 0.424, 0.808, *(np.arange(7, 0, -1) / 7.5)]),
        (Recipe(32, 2, "warm-up"), 10, [0.04 * 2, *[2] * 9]),
        (Recipe(sample_from=0.5), 10 + 15 + 19, [0.5] * 44),
    ],
    ids=["one cycle", "scaled and warmed up", "sampling"],
)
@pytest.mark.parametrize("as_dataset", [False, True], ids=["arrays", "dataset"])
def test_a_recipe_sets_each_steps_rate_and_leaves_the_optimizers(recipe, steps, rates_of_steps, as_dataset):
    model, plan = (
        Drifting(),
        Plan(step=StepSettings(steps_per_execution=1 if as_dataset else 4), recipe=recipe),
    )
    given = (
        {"x": tf.data.Dataset.from_tensor_slices((X, Y)).batch(8)}
        if as_dataset
        else {"x": X, "y": Y, "batch_size": 8}
    )
    fit_by(model, **given, plan=plan, epochs=3, shuffle=False)
    assert int(model.optimizer.iterations) == steps
    assert float(model.total) == pytest.approx(sum(rates_of_steps), rel=1e-5)
    assert model.optimizer.get_config()["learning_rate"] == 0.5


def test_a_shortened_training_still_ends_with_validation():
    plan = Plan(recipe=Recipe(epochs=3))
    history = fit_by(Drifting(), X, Y, plan=plan, epochs=10, validation_data=(X, Y), validation_freq=2)
    assert (len(history["loss"]), len(history["val_loss"])) == (3, 2)


class Halving(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        self.model.optimizer.learning_rate = self.model.optimizer.learning_rate / 2


@pytest.mark.parametrize(
    ("rate", "callbacks"),
    [
        (keras.optimizers.schedules.CosineDecay(0.1, 10), []),
        (0.1, [keras.callbacks.ReduceLROnPlateau("loss")]),
        (0.1, [Halving()]),
    ],
    ids=["schedule", "Keras's callback", "own callback"],
)
def test_a_scripts_own_schedule_is_respected(rate, callbacks):
    model, declined = classifier(keras.optimizers.SGD(rate)), []
    fit_by(
        model,
        X,
        Y,
        plan=Plan(recipe=Recipe(64, 1, "one-cycle", 9.0)),
        declined=declined,
        epochs=2,
        callbacks=callbacks,
    )
    assert [decision.code for decision in declined] == ["own-schedule"]
    assert int(model.optimizer.iterations) == 10


@pytest.mark.parametrize(("name", "rate"), [("lamb", 0.05), ("lars", 20.0)])
def test_a_layer_wise_optimizer_trains_in_place_of_the_scripts(name, rate):
    model = classifier()
    history = fit_by(model, X, Y, plan=Plan(recipe=Recipe(64, 0, "one-cycle", rate, name)), epochs=15)
    assert history["loss"][-1] < 0.8 * history["loss"][0]
    assert (type(model.optimizer), int(model.optimizer.iterations)) == (keras.optimizers.SGD, 0)


def test_lars_steps_in_proportion_to_the_weights():
    kernel = keras.Variable([[3.0, 4.0]])
    rates.Lars(100.0).apply([tf.constant([[0.0, 1e-6]])], [kernel])
    np.testing.assert_allclose(kernel.numpy(), [[3.0, 3.5]], rtol=1e-5)


def test_joined_batches_keep_every_example_and_a_known_length():
    joined = applying.merged(tf.data.Dataset.range(5).batch(2).repeat(2).map(lambda n: {"n": n}), 4)
    assert [batch["n"].numpy().tolist() for batch in joined] == [[0, 1, 2, 3, 4, 0, 1], [2, 3, 4]]
    assert len(joined) == 2


def test_borrowing_a_dataset_moves_neither_its_shuffle_nor_its_seeds_nor_writes(tmp_path):
    def made(name):
        noise = keras.layers.GaussianNoise(1.0, seed=3)
        numbers = tf.data.Dataset.range(20, output_type=tf.float32).cache(str(tmp_path / name))
        return numbers.shuffle(20, seed=1).batch(20).map(lambda batch: noise(batch, training=True))

    ours = made("ours")
    with input_copies.borrowed(ours) as copy:
        first, second = (next(iter(copy)).numpy() for _ in range(2))
    assert not list(tmp_path.glob("ours*"))
    assert not np.array_equal(first, second)
    np.testing.assert_array_equal(list(ours)[0], list(made("theirs"))[0])  # noqa: RUF015  A whole epoch.


def test_a_dataset_whose_cache_file_cannot_be_left_out_is_not_borrowed(tmp_path):
    numbers = tf.data.Dataset.range(1).flat_map(
        lambda _: tf.data.Dataset.range(8).cache(str(tmp_path / "kept"))
    )
    with pytest.raises(ValueError, match="would write"):
        tfspeed.find_learning_rate(Drifting(), numbers.batch(2))
    assert not list(tmp_path.glob("kept*"))


class Noting(keras.Layer):
    """Notes the side and the mean of each batch that is trained on."""

    def __init__(self):
        super().__init__()
        self.notes = []

    def call(self, inputs, training=False):
        if training:
            tf.numpy_function(lambda x: self.notes.append((x.shape[1], float(x.mean()))), [inputs], [])
        return inputs


def convolutional(*first, last=keras.layers.GlobalAveragePooling2D):
    model = keras.Sequential(
        [keras.Input((16, 16, 1)), *first, noting := Noting(), last(), keras.layers.Dense(1)]
    )
    model.compile("sgd", "mse")
    return model, noting.notes


def progressively(model, how, *callbacks, **recipe):
    if how == "plan":
        fit_by(model, IMAGES, Y[:16], plan=Plan(recipe=Recipe(**recipe)), batch_size=2, epochs=3)
    else:
        model.fit(IMAGES, Y[:16], batch_size=2, epochs=3, verbose=0, callbacks=list(callbacks))


@pytest.mark.parametrize("how", ["callbacks", "plan"])
def test_the_three_schedules_work_together(how):
    model, notes = convolutional(keras.layers.RandomBrightness((1, 1), value_range=(0, 9)))
    callbacks = (
        tfspeed.ProgressiveResizing(),
        tfspeed.ProgressiveSampling(),
        tfspeed.ProgressiveAugmentation(),
    )
    progressively(model, how, *callbacks, resize_from=0.5, sample_from=0.5, augment_from=0.0)
    assert [side for side, _ in notes] == [8] * 4 + [12] * 6 + [16] * 8
    assert [sum(mean > 2 for side, mean in notes if side == wanted) for wanted in (8, 12, 16)] == [0, 3, 8]


def test_a_recipe_is_not_laid_over_the_scripts_progressive_callbacks():
    model, declined = Drifting(), []
    fit_by(
        model,
        X,
        Y,
        plan=Plan(recipe=Recipe(64)),
        declined=declined,
        callbacks=[tfspeed.ProgressiveSampling()],
    )
    assert ([decision.code for decision in declined], int(model.optimizer.iterations)) == (
        ["own-schedule"],
        5,
    )


@pytest.mark.parametrize(("hook", "steps"), [("on_epoch_end", 8), ("on_train_batch_begin", 0)])
def test_an_augmentation_may_be_given_and_an_interrupted_schedule_does_not_linger(hook, steps):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    model, notes = convolutional()
    schedules = tfspeed.ProgressiveResizing(), tfspeed.ProgressiveAugmentation(lambda x: x + 9, start=1)
    with pytest.raises(KeyboardInterrupt):
        progressively(model, "callbacks", *schedules, keras.callbacks.LambdaCallback(**{hook: interrupt}))
    model.fit(IMAGES, Y[:16], batch_size=2, verbose=0)
    assert [(side, mean > 9) for side, mean in notes] == [(8, True)] * steps + [(16, False)] * 8


def test_masks_shrink_with_their_images():
    images, masks = tf.zeros((2, 16, 32, 3)), tf.ones((2, 16, 32), tf.int32)
    x, y, weights = progressive.ResizeImages(classifier(), 0.5)(
        lambda batch: batch, (images, masks, tf.ones(2))
    )
    assert (x.shape, y.shape, y.dtype, weights.shape) == ((2, 8, 16, 3), (2, 8, 16), tf.int32, (2,))


def test_a_model_of_fixed_size_is_told_so():
    with pytest.raises(ValueError, match="cannot take images of 8 x 8"):
        progressively(convolutional(last=keras.layers.Flatten)[0], "callbacks", tfspeed.ProgressiveResizing())
    with pytest.raises(ValueError, match="start must be a share from 0 to 1, not 64"):
        tfspeed.ProgressiveResizing(start=64)


def test_a_model_that_is_built_while_its_images_are_small_has_the_full_size():
    layers = [keras.layers.Conv2D(2, 3), keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(1)]
    (model := keras.Sequential(layers)).compile("sgd", "mse")
    x = np.ones((4, 16, 16, 1), "float32")
    model.fit(x, np.ones(4), epochs=3, callbacks=[tfspeed.ProgressiveResizing()], verbose=0)
    assert model.input_shape[1:] == (16, 16, 1)


def test_a_schedule_is_seen_through_the_functions_that_a_callback_calls():
    model = classifier()

    def set_rate(epoch):
        model.optimizer.learning_rate = 0.5**epoch

    setting, printing = (
        {"callbacks": [keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _, g=g: g(epoch))]}
        for g in (set_rate, lambda _: print(model.optimizer.learning_rate))
    )
    closing = {"callbacks": [keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: set_rate(epoch))]}
    seen = [callbacks.own_schedule(model, given) is not None for given in (setting, closing, printing)]
    assert seen == [True, True, False]


def sparing():
    optimizer = keras.optimizers.AdamW()
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: keras.optimizers.Adam(use_ema=True),
        lambda: keras.optimizers.Adam(gradient_accumulation_steps=2),
        sparing,
    ],
    ids=["average", "accumulation", "decay"],
)
def test_an_optimizer_that_does_more_than_step_is_not_replaced(optimizer):
    model, declined = classifier(optimizer()), []
    fit_by(model, X, Y, plan=Plan(recipe=Recipe(optimizer="lamb")), declined=declined)
    assert [decision.code for decision in declined] == ["own-optimizer"]
    assert model.optimizer.built


@pytest.mark.skipif(not hasattr(keras.optimizers, "MultiOptimizer"), reason="this Keras has none")
def test_an_optimizer_of_optimizers_has_no_rate_to_set_or_to_find():
    inner, declined = keras.optimizers.SGD(), []
    model = classifier(keras.optimizers.MultiOptimizer(lambda variable: inner))
    with pytest.raises(ValueError, match="no single learning rate"):
        tfspeed.find_learning_rate(model, X, Y)
    fit_by(model, X, Y, plan=Plan(recipe=Recipe(schedule="one-cycle")), declined=declined)
    assert [decision.code for decision in declined] == ["own-schedule"]


@pytest.mark.parametrize("steps", [19, 40])
@pytest.mark.parametrize("as_dataset", [False, True], ids=["arrays", "dataset"])
@pytest.mark.filterwarnings("ignore:Your input ran out")
def test_an_epoch_over_all_the_data_stays_one_with_larger_batches(steps, as_dataset):
    # 19 batches of 8 become 5 of 32. In epochs of 4, Keras would make every second one of the fifth alone.
    dataset = tf.data.Dataset.from_tensor_slices((X, Y)).batch(8)
    given = {"x": dataset} if as_dataset else {"x": X, "y": Y, "batch_size": 8}
    plan = Plan(recipe=Recipe(32, 0, "one-cycle", 1.0))
    fit_by(model := Drifting(), **given, plan=plan, epochs=2, steps_per_epoch=steps, shuffle=False)
    assert int(model.optimizer.iterations) == 10
    assert float(model.total) == pytest.approx(0.04 + 0.424 + 0.808 + 28 / 7.5, rel=1e-5)


@pytest.mark.parametrize("given", [{"batch_size": 8}, {}], ids=["the batch's size", "Keras's choice"])
def test_larger_batches_leave_a_counted_validation_its_examples(given):
    model, plan = Drifting(), Plan(recipe=Recipe(64))
    model.test_step = lambda batch: {"rows": tf.shape(batch[0])[0]}
    history = fit_by(model, X, Y, plan=plan, validation_data=(X, Y), validation_steps=2, **given)
    assert history["val_rows"] == [8 if given else 75]


def test_arrays_are_timed_in_the_batches_that_steps_per_epoch_makes():
    with FitInput({"x": X, "y": Y, "steps_per_epoch": 3}).batches() as dataset:
        assert [len(x) for x, _ in dataset] == [50] * 3


def test_joined_batches_keep_their_named_parts():
    pair = collections.namedtuple("Pair", "x y")
    dataset = tf.data.Dataset.from_tensor_slices(pair(X, Y)).batch(8)
    assert applying.merged(dataset, 2).element_spec == dataset.element_spec


def test_a_trial_runs_what_steers_the_training_or_says_that_it_cannot():
    class Logged(keras.callbacks.ReduceLROnPlateau):
        pass

    own = [keras.callbacks.ReduceLROnPlateau(), keras.callbacks.SwapEMAWeights()]
    assert list(map(type, callbacks.copies_for_trial({"callbacks": own}))) == list(map(type, own))
    assert callbacks.unrepeatable_schedule({"callbacks": own}) is None
    assert "Logged" in callbacks.unrepeatable_schedule({"callbacks": [Logged()]}).reason


def test_the_share_of_augmented_batches_holds_for_a_model_with_its_own_optimizer():
    model = Drifting()
    model.own, augmented = keras.optimizers.SGD(), progressive.AugmentSomeBatches(model, 0.5, lambda x: x + 1)

    def step(batch):
        model.own.apply([tf.ones(())], [model.total])
        return int(batch)

    assert sum(augmented(step, tf.zeros(())) for _ in range(10)) == 5
