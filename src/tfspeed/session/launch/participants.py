"""A worker's part in the script's calls of `fit`, `evaluate` and `predict`. Imports no TensorFlow."""

import sys
import threading
from dataclasses import dataclass, replace
from typing import Any

from tfspeed.adapters.calls import ModelCall, Proceed, is_dataset
from tfspeed.cluster.calls import Calls, Way
from tfspeed.cluster.job import Refused
from tfspeed.report.parts.launch import Launch
from tfspeed.report.record import Report
from tfspeed.session.participant import Library, Participant


class _LaunchParticipant(Participant):
    ACTIVITY = "preparing the workers"
    CONSEQUENCE = "This worker goes on by itself."


@dataclass(eq=False)
class Arrival(_LaunchParticipant):
    """Decides how a call is made, and keeps the other workers from searching a pipeline by themselves."""

    calls: Calls

    def on_import(self, library: Library) -> None:
        if library == "keras" and sys.modules["keras"].backend.backend() == "tensorflow":
            from tfspeed.cluster import own_training

            own_training.install(self.calls.worker, lambda: bool(self.calls.ways))

    def around_model_call(self, call: ModelCall, proceed: Proceed) -> Any:
        if threading.current_thread() is not threading.main_thread():
            return proceed(call)
        calls, worker = self.calls, self.calls.worker
        if calls.ways:
            return self._inside_a_callback(call, proceed)
        worker.interruption, worker.chance.paused = None, True
        try:
            calls.ways.append(_ours(self._way, call))
            result = proceed(self._prepared(call))
            calls.made += 1
            if calls.way != "alone":
                worker.team.tell(f"the end of {call.method}")
                worker.team.agree("the end", True)
            if calls.way == "split":
                worker.chance.follow_the_chief(worker.team, calls.made)
            return result
        except BaseException as error:
            worker.interruption = error
            raise
        finally:
            worker.chance.paused = False
            calls.ways.clear()

    def _inside_a_callback(self, call: ModelCall, proceed: Proceed) -> Any:
        """Each worker makes it alone, since some callbacks run on the chief only."""
        self.calls.ways.append("alone")
        try:
            return proceed(call)
        finally:
            self.calls.ways.pop()
            if self.calls.ways[0] == "split":
                self.calls.worker.replicas.anything_may_have_changed()

    def _way(self, call: ModelCall) -> Way:
        if (backend := sys.modules["keras"].backend.backend()) != "tensorflow":
            raise Refused(f"launch needs Keras to run on TensorFlow, and it runs on {backend}.")
        from tfspeed.cluster import fitting, own_training

        worker = self.calls.worker
        if (replicas := own_training.replicas_of_own_strategy(call, worker)) is not None:
            self.calls.own_replicas = replicas
            return "own-strategy" if worker.has_own_strategy else "alone"
        if worker.is_out_of_step:
            raise Refused(
                f"an earlier step failed on this worker, so it cannot join the others in {call.method}."
            )
        if worker.has_own_strategy or fitting.is_a_glance(call):
            return "alone"
        worker.team.tell(f"a call of {call.method}")
        return "split"

    def _prepared(self, call: ModelCall) -> ModelCall:
        team, orders = self.calls.worker.team, self.calls.worker.orders
        if team.is_chief and orders.keeps_backup and (self.calls.way, call.method) == ("split", "fit"):
            from tfspeed.cluster.recovery.identity import Identity

            self.calls.identity = _ours(Identity.of, call, orders.backup, orders.job.plan)
        if team.is_chief or self.calls.way == "alone":
            return call
        if self.calls.way == "own-strategy":
            team.hear("the chief's plan")  # which the search then recalls, where the cache is shared
            return call
        loaders = (name for name in ("x", "validation_data") if _is_loader(call.arguments.get(name)))
        return call.with_arguments(**dict.fromkeys(loaders, _THE_CHIEFS))


_THE_CHIEFS = object()


def _is_loader(data: object) -> bool:
    return is_dataset(data) or isinstance(data, sys.modules["keras"].utils.PyDataset)


def _ours(work: Any, *arguments: Any) -> Any:
    """Elsewhere our failure leaves the script as written. Here that would leave other workers waiting."""
    try:
        return work(*arguments)
    except Exception as error:
        raise Refused(f"launch failed: {error!r}") from error


@dataclass(eq=False)
class Distributor(_LaunchParticipant):
    """Makes the call on all replicas, once its input has been optimized."""

    calls: Calls

    def around_model_call(self, call: ModelCall, proceed: Proceed) -> Any:
        if self.calls.way == "alone":
            return proceed(call)
        from tfspeed.cluster import fitting, own_training

        worker, errors = self.calls.worker, []

        def watched(changed: ModelCall) -> Any:
            try:
                return proceed(changed)
            except Exception as error:
                errors.append(error)
                raise

        try:
            if self.calls.way == "own-strategy":
                return watched(own_training.in_step(call, worker))
            return fitting.split(call, watched, self.calls)
        except Exception as error:
            if errors and error is errors[-1]:
                raise
            raise Refused(f"launch failed: {error!r}") from error

    def contribute(self, report: Report) -> Report:
        calls, orders = self.calls, self.calls.worker.orders
        replicas = calls.own_replicas or (calls.worker.replicas.count if calls.records else None)
        part = Launch(
            orders.seat.size, replicas, calls.own_replicas is not None, orders.attempt, tuple(calls.records)
        )
        if calls.records:  # Keras is not told of our replicas, and so seems to leave GPUs idle.
            report = replace(report, findings=tuple(f for f in report.findings if f.code != "idle-gpu"))
        return report.adding(part, decisions=calls.decisions.values())
