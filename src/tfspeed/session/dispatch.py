"""Call the participants' hooks, so that the failure of one is neither the script's nor another's."""

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, TypeVarTuple

from tfspeed.failures import Guard
from tfspeed.session.participant import Participant

Event = TypeVar("Event")
Events = TypeVarTuple("Events")
Hook = Callable[..., Any]  # a method of `Participant`

# True while a participant works. What it reads and calls is none of the script's doing.
_is_ours = contextvars.ContextVar("tfspeed_at_work", default=False)
is_ours = _is_ours.get


def as_ours(work: Callable[..., Any], /, *arguments: Any) -> Any:
    """Call `work` so that its calls of TensorFlow and Keras reach no hook."""
    return _called(True, work, *arguments)


def as_the_script(work: Callable[..., Any], /, *arguments: Any) -> Any:
    """Call `work`, which runs the script's code, so that its calls reach the hooks again."""
    return _called(False, work, *arguments)


def _called(ours: bool, work: Callable[..., Any], *arguments: Any) -> Any:
    token = _is_ours.set(ours)
    try:
        return work(*arguments)
    finally:
        _is_ours.reset(token)


class Dispatcher:
    def __init__(self, participants: Sequence[Participant]) -> None:
        self._guards = [
            (each, Guard(each.ACTIVITY, each.CONSEQUENCE, each.on_failure)) for each in participants
        ]
        self.wants_every_call = any(each.WANTS_EVERY_CALL for each in participants)
        self.overriding = functools.cache(self._overriding)

    def _overriding(self, hook: Hook) -> list[tuple[Hook, Guard]]:
        """Return the methods that override this hook, in order, each with its participant's guard."""
        methods = ((getattr(each, hook.__name__), guard) for each, guard in self._guards)
        return [(method, guard) for method, guard in methods if method.__func__ is not hook]

    def notify(self, hook: Callable[[Participant, *Events], None], *events: *Events) -> None:
        """Call the hook of each participant that has not failed."""
        token = _is_ours.set(True)
        try:
            for method, guard in self.overriding(hook):
                if not guard.failed:
                    with guard:
                        method(*events)
        finally:
            _is_ours.reset(token)

    def ask(self, hook: Callable[[Participant, Event], bool], event: Event) -> bool:
        """Call the hook of each participant that has not failed, and return whether any has said yes."""
        answer = False
        for method, guard in self.overriding(hook):
            if not guard.failed:
                with guard:
                    answer = _called(True, method, event) or answer
        return answer

    def fold(
        self, hook: Callable[[Participant, Event], Event], event: Event, also_failed: bool = False
    ) -> Event:
        """Give each participant what the one before it has returned."""
        for method, guard in self.overriding(hook):
            if also_failed or not guard.failed:
                with guard:
                    event = as_ours(method, event)
        return event

    def around(
        self,
        hook: Callable[[Participant, Event, Callable[[Event], Any]], Any],
        event: Event,
        original: Callable[[Event], Any],
    ) -> Any:
        """Nest the participants around the script's own call, the first one outermost."""
        proceed: Callable[[Event], Any] = functools.partial(_called, False, original)
        for method, guard in reversed(self.overriding(hook)):
            if not guard.failed:
                proceed = functools.partial(_through, method, guard, proceed)
        return _called(True, proceed, event)


def _through(method: Hook, guard: Guard, proceed: Callable[[Event], Any], event: Event) -> Any:
    """Call one `around_` hook. If it fails, the script's call is still made once, with its own outcome."""
    results: list[Any] = []
    errors: list[Exception] = []

    def watched(changed: Event) -> Any:
        try:
            results.append(proceed(changed))
        except Exception as error:
            errors.append(error)
            raise
        return results[-1]

    try:
        with guard:
            try:
                return method(event, watched)
            except Exception as error:
                if not errors or error is not errors[-1]:
                    raise
        if errors:
            raise errors[-1]
        return results[-1] if results else proceed(event)
    finally:
        errors.clear()  # An error refers to this frame, and the cycle would keep a finished iterator alive.
