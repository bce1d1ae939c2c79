import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from support.training import assert_same_state, classifier, state_of, table, ticking

import tfspeed
from tfspeed.adapters import inputs
from tfspeed.plan import plan_file
from tfspeed.training.recipes import batch_size, learning_rate
from tfspeed.training.step.runner import EpochStream

X, Y = table(256)


def shuffled():
    return tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(256, seed=1).batch(32)


def test_the_sweep_finds_a_rate_that_trains_and_leaves_no_trace(tmp_path):
    def made():
        return classifier(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.01, 20))), shuffled()

    plain, dataset = made()
    plain.fit(dataset, shuffle=False, verbose=0)
    model, dataset = made()
    found = tfspeed.find_learning_rate(model, dataset, steps=100)
    assert not model.optimizer.built
    model.fit(dataset, shuffle=False, verbose=0)
    assert_same_state(state_of(model), state_of(plain))
    assert 3e-3 < found.suggestion < 1
    np.testing.assert_allclose(np.diff(np.log10(found.rates)), 8 / 99)
    found.save(tmp_path / "rates.html")
    assert "Rate of change of the loss" in (tmp_path / "rates.html").read_text()
    assert json.loads(json.dumps(found.to_dict(), allow_nan=False))["learning_rate"]["suggestion"]


def test_the_suggestion_is_the_steepest_descent_before_the_loss_diverges():
    exponents = np.linspace(-6, 0, 121)
    noise = np.random.default_rng(0).normal(0, 0.03, 121)
    losses = 2 - np.tanh((exponents + 3) * 2) + 1e4 * np.maximum(exponents + 0.5, 0) ** 2 + noise
    assert learning_rate.analyze(10**exponents, losses.tolist(), 3).suggestion == pytest.approx(1e-3, rel=0.3)
    assert learning_rate.analyze(10**exponents, (2 + noise).tolist(), 3).suggestion is None


@pytest.mark.parametrize(("limit", "expected"), [(10**6, 64), (40, 32)])
def test_the_fastest_batch_is_found_and_one_that_does_not_fit_is_a_result(monkeypatch, limit, expected):
    real = EpochStream.seconds_per_step

    def seconds_per_step(stream, window, least=1):
        if (size := len(next(iter(stream.dataset))[0])) > limit:
            raise tf.errors.ResourceExhaustedError(None, None, "full")
        real(stream, 0)
        return max(size, 64) * 1e-3

    monkeypatch.setattr(EpochStream, "seconds_per_step", seconds_per_step)
    before = state_of(model := classifier())
    found = tfspeed.find_batch_size(model, X, Y, budget=1e6)
    assert found.suggestion == expected
    assert [row.size for row in found.parts[0].sizes] == [8, 16, 32, 64, 128, 256][
        : 6 if expected == 64 else 4
    ]
    assert ("does not fit" in repr(found)) == (expected == 32)
    assert_same_state(state_of(model), before)


def test_a_batch_that_would_exhaust_the_host_is_not_tried(monkeypatch):
    monkeypatch.setattr(batch_size.devices, "accelerators", lambda _: [])
    monkeypatch.setattr(batch_size.memory, "available", lambda: 100)
    with pytest.raises(ValueError, match="may not fit in memory"):
        tfspeed.find_batch_size(classifier(), X, Y)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tfspeed.tune(shuffled(), classifier()), "takes a Keras model"),
        (lambda: tfspeed.tune(classifier(), iter([])), "a PyDataset or arrays"),
        (lambda: tfspeed.tune(classifier(), X, Y, epoch=3), "'epoch', which `fit` does not take"),
        (lambda: tfspeed.tune(classifier(), X, Y, target=0.9), "allow recipe too"),
        (lambda: tfspeed.tune(classifier(), X, Y, price=-1), "price must be"),
        (lambda: tfspeed.find_learning_rate(keras.Sequential(), X, Y), "has not been compiled"),
        (lambda: tfspeed.find_learning_rate(classifier(), X, Y, lowest=1, highest=0.1), "below highest"),
        (lambda: tfspeed.find_learning_rate(classifier(), shuffled().take(0)), "gave no batch"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_tune_leaves_the_model_and_the_data_and_can_train_by_its_plan(all_faster, use_policy, tmp_path):
    use_policy(clock=ticking(0.2), weighs_cost=False)
    plain = classifier("adam")
    plain.fit(shuffled(), epochs=2, shuffle=False, verbose=0)
    model, path = classifier("adam"), tmp_path / "plan.toml"
    tuning = tfspeed.tune(
        model, shuffled(), epochs=2, shuffle=False, skip="xla", plan=path, budget=1e6, price=1
    )
    assert plan_file.read(path).step.steps_per_execution == 64
    assert {d.code for d in tuning.decisions if d.rewrite == "onednn"} == {"needs-process"}
    assert tuning.to_dict()["training"]["cost"] > 0
    tuning.fit(verbose=0)
    assert_same_state(state_of(model), state_of(plain))


def test_a_keras_flow_is_read_by_index_and_through_a_copy():
    from keras.src.legacy.preprocessing.image import ImageDataGenerator

    flow = ImageDataGenerator().flow(np.ones((8, 2, 2, 1)), np.ones(8), batch_size=2, seed=1)
    (model := keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(1)])).compile("sgd", "mse")
    assert len(tfspeed.find_learning_rate(model, flow, steps=10).losses) > 1
    assert (flow.total_batches_seen, inputs.kind_of(flow)) == (0, "py-dataset")
