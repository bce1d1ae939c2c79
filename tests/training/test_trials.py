"""Trials leave nothing behind, or do not take place."""

import keras
import pytest
import tensorflow as tf
from support.training import assert_same_state, state_of, table, ticking

import tfspeed
from tfspeed.adapters import state
from tfspeed.refusal import Refusal

X, Y = table(32)


def model_with(effect, wrap=lambda step: step):
    class Model(keras.Sequential):
        @wrap
        def train_step(self, data):
            effect()
            return keras.Sequential.train_step(self, data)

    keras.utils.set_random_seed(0)
    model = Model([keras.Input((5,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(momentum=0.5), "mse")
    return model


@pytest.mark.parametrize("function", ["tune", "find_learning_rate", "find_batch_size"])
def test_a_step_that_reads_a_second_iterator_is_not_taken(function, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    numbers = iter(tf.data.Dataset.range(99))
    with pytest.raises(ValueError, match="IteratorGetNext"):
        getattr(tfspeed, function)(model_with(numbers.get_next), X, Y)
    assert int(next(numbers)) == 0


def test_a_tf_function_of_the_script_keeps_no_trace_of_a_sweep():
    plain, ours = (model_with(lambda: None, tf.function(autograph=False)) for _ in range(2))
    losses = tfspeed.find_learning_rate(ours, X, Y, lowest=1e-3, highest=0.1, steps=10).losses
    assert losses[-1] < losses[0]
    for model in (plain, ours):
        model.fit(X, Y, verbose=0)
    assert_same_state(state_of(ours), state_of(plain))


def test_a_process_of_trials_may_call_python_but_writes_no_file(tmp_path):
    calls, path = [], tmp_path / "notes.txt"
    with state.preserved(model := model_with(lambda: tf.py_function(lambda: calls.append(1), [], [])), False):
        model.train_on_batch(X, Y)
    with (
        state.preserved(model := model_with(lambda: tf.io.write_file(str(path), "new")), False),
        pytest.raises(Refusal, match="WriteFile"),
    ):
        model.train_on_batch(X, Y)
    assert calls == [1]
    assert not path.exists()


def test_explain_measures_the_input_alone_where_the_step_may_not_be_taken(use_policy):
    use_policy(clock=ticking(0.05))
    numbers = iter(tf.data.Dataset.range(99))
    report = tfspeed.explain((X, Y), model_with(numbers.get_next))
    assert any("The model was not timed" in note for note in report.parts[0].notes)
    assert int(next(numbers)) == 0
