"""Pass a call of a model through the participants, so that their failures are never the script's."""

import collections
import contextvars
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from tfspeed.adapters.calls import ModelCall, Participant, Proceed

# Set while a participant works. What it reads and calls is none of the script's doing.
_ours = contextvars.ContextVar("tfspeed_at_work", default=False)
Guard = Callable[[], AbstractContextManager[None]]


def is_ours() -> bool:
    return _ours.get()


def as_ours(work: Callable[..., Any], *arguments: Any, ours: bool = True) -> Any:
    token = _ours.set(ours)
    try:
        return work(*arguments)
    finally:
        _ours.reset(token)


@dataclass
class CallChain:
    participants: Sequence[Participant]
    guard: Guard
    counts: collections.Counter[str] = field(default_factory=collections.Counter)
    _failed: list[Participant] = field(default_factory=list)

    def run(self, call: ModelCall, method: Proceed) -> Any:
        self.counts[call.method] += 1
        proceed: Proceed = functools.partial(as_ours, method, ours=False)
        for participant in reversed(self.participants):
            if participant not in self._failed:
                proceed = functools.partial(self._through, participant, proceed)
        return as_ours(proceed, call)

    def _through(self, participant: Participant, proceed: Proceed, call: ModelCall) -> Any:
        results: list[Any] = []
        errors: list[Exception] = []

        def watched(changed: ModelCall) -> Any:
            try:
                results.append(proceed(changed))
            except Exception as error:
                errors.append(error)
                raise
            return results[-1]

        with self.guard():
            try:
                return participant.around(call, watched)
            except Exception as error:
                if not errors or error is not errors[-1]:
                    self._failed.append(participant)
                    raise
        if errors:
            raise errors[-1]
        return results[-1] if results else proceed(call)
