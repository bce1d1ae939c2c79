import sys

import pytest
import tensorflow as tf

from tfspeed.adapters.calls import ModelCall
from tfspeed.autotune import search
from tfspeed.report.entries import PipelineRecord
from tfspeed.session.input_optimizer import InputOptimizer
from tfspeed.settings import Settings


@pytest.mark.parametrize("rebuilt", [False, True])
@pytest.mark.parametrize("calls", [[12], [6, 6], [1] * 12, [2, 10]])
def test_the_inputs_time_counts_every_call_that_reads_the_data(monkeypatch, rebuilt, calls):
    def a_second_for_each(dataset, settings, reader, quiet):
        times = {"seconds_before": 1.0, "seconds_after": 1.0, "elements": reader.elements(len(dataset))}
        return search.Outcome(dataset, PipelineRecord(reader.use, "range", "range", **times))

    monkeypatch.setattr(search, "search", a_second_for_each)
    uses, dataset = InputOptimizer(Settings(), quiet=True), tf.data.Dataset.range(10)
    for epochs in calls:
        dataset = tf.data.Dataset.range(10) if rebuilt else dataset
        uses.around_model_call(
            ModelCall("fit", None, {"x": dataset, "epochs": epochs}, caller=sys._getframe()), id
        )
    assert uses.input_time.seconds_as_written == pytest.approx(120)


def test_passes_of_one_kind_are_no_reason_to_search_for_another(monkeypatch):
    searched = []

    def search_in_vain(dataset, settings, reader, quiet):
        searched.append((reader.use, reader.epochs))
        return search.Outcome(dataset, PipelineRecord(reader.use, "range", "range"))

    monkeypatch.setattr(search, "search", search_in_vain)
    uses, dataset, here = InputOptimizer(Settings(), quiet=True), tf.data.Dataset.range(10), sys._getframe()
    fit = ModelCall("fit", None, {"validation_data": dataset, "epochs": 10}, caller=here)
    uses.around_model_call(fit, id)
    uses.around_model_call(fit, id)
    uses.around_model_call(ModelCall("evaluate", None, {"x": dataset}, caller=here), id)
    assert searched == [("validation", 10)]
    uses.around_model_call(fit, id)
    assert searched[1:] == [("validation", 30)]
