import functools

import pytest
from support.training import classifier, table

from tfspeed.adapters import train_function
from tfspeed.internals.keras import step_traces

X, Y = table(8)


def test_a_step_is_taken_over_once_and_keras_has_its_function_back_even_after_an_error():
    (model := classifier()).make_train_function()
    own, seen = model.train_function, []

    def fail(iterator):
        seen.append(model.train_function)
        raise KeyError

    train_function.next_step(model).preparation = lambda: seen.append("prepared")
    train_function.next_step(model).handler = fail
    assert train_function.original(model) is own
    with pytest.raises(KeyError):
        model.train_on_batch(X, Y)
    assert (seen, model.train_function) == (["prepared", own], own)


def test_a_function_that_the_script_has_assigned_meanwhile_stays():
    (model := classifier()).make_train_function()
    replacement = train_function.Replacement(model, "train", print)
    model.train_function = wrapper = functools.wraps(replacement.original)(lambda iterator: None)
    replacement.restore()
    assert model.train_function is wrapper
    assert not train_function.is_made_by_keras(wrapper)


@pytest.mark.parametrize("kind", ["train", "test", "predict"])
def test_what_is_kept_for_a_function_lasts_until_the_model_is_compiled_again(kind):
    def kept(default):
        getattr(model, f"make_{kind}_function")()
        return step_traces.side_table(getattr(model, f"{kind}_function"), "key", default)

    model = classifier()
    assert [kept(1), kept(2)] == [1, 1]
    model.compile("sgd", "mse")
    assert kept(3) == 3
