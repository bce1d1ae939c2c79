"""Spare `fit`, `evaluate` and `predict` on small arrays their tf.data pipeline. Imports no TensorFlow."""

import collections
from typing import Any

from tfspeed.adapters import frameworks
from tfspeed.adapters.calls import Method, ModelCall, Proceed
from tfspeed.place import Place, file_and_line
from tfspeed.report.entries import Decision
from tfspeed.report.record import Report
from tfspeed.report.units import counted
from tfspeed.session.participant import Participant


class SingleBatchPath(Participant):
    """Replaces the call's `x` with its ready batches. So it comes after all participants that read `x`."""

    ACTIVITY = "passing small arrays straight to the model"
    CONSEQUENCE = "From here on, Keras builds a pipeline for each call."

    def __init__(self) -> None:
        self._calls: collections.Counter[tuple[Method, Place | None]] = collections.Counter()

    def around_model_call(self, call: ModelCall, proceed: Proceed) -> Any:
        if frameworks.name_of(call.model) != "tensorflow":
            return proceed(call)
        from tfspeed.adapters.small_arrays import without_pipeline

        if (direct := without_pipeline(call)) is None:
            return proceed(call)
        self._calls[call.method, call.place] += 1
        return proceed(direct)

    def contribute(self, report: Report) -> Report:
        return report.adding(decisions=(_decision(*key, count) for key, count in self._calls.items()))


def _decision(method: Method, place: Place | None, count: int) -> Decision:
    reason = f"{counted(count, 'call')} of {method}() on small arrays built no input pipeline"
    return Decision("single-batch", "kept", "faster", reason, *file_and_line(place))
