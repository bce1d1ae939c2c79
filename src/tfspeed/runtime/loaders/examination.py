"""Guard `pure-python`: call a loader twice on a few inputs, watch what it does, and undo it."""

import copy
import functools
import hashlib
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

import numpy as np
import tensorflow as tf

from tfspeed.internals.graph import python_calls
from tfspeed.place import Place
from tfspeed.refusal import Refusal
from tfspeed.runtime.loaders import random_streams
from tfspeed.runtime.loaders.reach import Reach

_LONGEST_WAIT_SECONDS = 10.0
# Names are read too, because the few inputs may all miss the branch that draws.
_DRAWING = re.compile(r"(^|_)rand|Random|shuffle|^choices?$|permutation|^rvs$|_rng$|^sample$")
_SEEDING = frozenset(["seed", "set_state", "setstate", "set_seed", "set_random_seed", "manual_seed"])
_NATIVE_DRAW = re.compile(r"rand|bernoulli|(normal|uniform)_$")
_MOST_DRAWN_BYTES = 256 << 20


class Gate:
    """Lets a search stop calling the user's Python and leave no trace, though its probes may be reading."""

    def __init__(self) -> None:
        self.closed = False
        self._inside = 0
        self._change = threading.Condition()
        self._functions: list[Callable[..., Any]] = []
        self._saved: dict[int, tuple[random_streams.Stream, bytes]] = {}

    def protect(self, known: Iterable[random_streams.Stream]) -> None:
        with self._change:
            for stream in known:
                self._saved.setdefault(id(stream), (stream, random_streams.state_of(stream)))

    def through(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return `function` behind the gate. Once that is closed, the result no longer holds on to it."""
        with self._change:
            self._functions.append(function)
            return functools.partial(self._call, len(self._functions) - 1)

    def iterating(self, start: Callable[[], Iterator[Any]]) -> Callable[[], Iterator[Any]]:
        """Return a function like `start`, whose iterators advance only through the gate."""
        begin, advance = self.through(start), self.through(next)
        return lambda: iter(functools.partial(advance, begin()), None)

    def _call(self, position: int, *arguments: Any) -> Any:
        with self._change:
            if self.closed:
                raise StopIteration  # TensorFlow takes this one quietly, as the end of the data.
            function, self._inside = self._functions[position], self._inside + 1
        try:
            return function(*arguments)
        finally:
            with self._change:
                self._inside -= 1
                self._change.notify_all()

    def close(self) -> bool:
        """Wait for the calls under way, and put the random streams back. Return whether any had moved."""
        with self._change:
            self.closed = True
            self._change.wait_for(lambda: not self._inside, _LONGEST_WAIT_SECONDS)
            moved = [(s, state) for s, state in self._saved.values() if random_streams.state_of(s) != state]
            self._saved, self._functions = {}, []
        for stream, state in moved:
            random_streams.set_state(stream, state)
        return bool(moved)


@dataclass(frozen=True)
class LoaderSample:
    """Holds what a call gave after every stream was seeded with `seed`."""

    arguments: tuple[Any, ...]
    seed: int
    parts: list[np.ndarray]
    reproducible: bool


class _HiddenState(BaseException):
    """Stops the loader before it touches what we could not restore. Its `except Exception` lets it by."""


@dataclass
class Examination:
    """Tests a loader, and raises a Refusal if it is not the pure function that the user took it for."""

    reach: Reach
    samples: list[LoaderSample] = field(default_factory=list)
    moved: list[random_streams.Stream] = field(default_factory=list)
    drawn: dict[bytes, Any] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _names: set[str] = field(default_factory=set)
    _fresh_entropy: bool = False

    def __post_init__(self) -> None:
        if used_up := self.reach.consumed or next(iter(self.reach.names & {"stdin", "input"}), None):
            reason = (
                f"{_quoted(used_up)} is an iterator, an open file or a queue, and gives each item once, "
                "so calling it to check it would take examples from the training; look examples up by index"
            )
            raise Refusal("one-shot", reason)

    @property
    def draws(self) -> bool:
        named = any(map(_DRAWING.search, self.reach.names | self._names))
        return bool(named or self.moved or self.reach.streams or self._fresh_entropy)

    def call_twice(self, read: Callable[..., Iterable[Any]], arguments: tuple[Any, ...]) -> None:
        """Call the loader twice with equal seeds, and keep a sample. `read` gives one result or several."""
        seed, known = len(self.samples), self.reach.all_streams
        runs = []
        with random_streams.restored(known):
            for _ in range(2):
                random_streams.seed_all(known, seed)
                before = [random_streams.state_of(stream) for stream in known]
                runs.append(self._watched(read, copy.deepcopy(arguments)))
                after = map(random_streams.state_of, known)
                self.moved += [s for s, old, new in zip(known, before, after, strict=True) if old != new]
        # A first call also imports modules, whose names say nothing of the loader.
        (raw, first, _), (_, second, names) = runs
        self._names |= names
        if not same(parts_of(raw), first):
            reason = "it writes each result into the same array, which two calls cannot share; return a copy"
            raise Refusal("python-state", reason)
        if not (reproducible := same(first, second)) and not self._fresh_entropy:
            reason = "two calls on one input gave other results, although `random` and NumPy drew the same"
            raise Refusal("python-state", reason)
        if self.draws and _SEEDING & (self.reach.names | self._names):
            reason = "it sets a random seed, which calls side by side would overwrite; seed once, outside it"
            raise Refusal("python-seeds", reason)
        self.samples.append(LoaderSample(copy.deepcopy(arguments), seed, first, reproducible))

    def require_unchanged(self) -> None:
        if (name := self.reach.changed()) is not None:
            self.reach.restore()
            reason = f"calling it changes {_quoted(name)}, so its calls must stay as they are, one at a time"
            raise Refusal("python-state", reason)

    def with_equal_draws(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return `function` with its results remembered, so that two versions get the same draws."""

        def remembering(*arguments: Any) -> Any:
            if not self.draws:
                return function(*arguments)
            key = digest_of(parts_of(arguments))
            with self._lock:
                if key not in self.drawn:
                    size = sum(part.nbytes for sample in self.samples[:1] for part in sample.parts)
                    if len(self.drawn) * size > _MOST_DRAWN_BYTES:
                        del self.drawn[next(iter(self.drawn))]
                    self.drawn[key] = function(*arguments)
                return self.drawn[key]

        return remembering

    def _watched(
        self, read: Callable[..., Iterable[Any]], arguments: tuple[Any, ...]
    ) -> tuple[list[Any], list[np.ndarray], set[str]]:
        """Return the results, copies taken as each was made, and the names in the code that ran."""
        raw, parts, names = [], [], set[str]()

        def watch(frame: FrameType, event: str, callee: Any) -> None:
            if event == "call":
                if frame.f_code.co_filename.endswith(python_calls.HIDDEN_STATE_FILES):
                    raise _HiddenState
                if frame.f_globals is not globals():
                    names.update(frame.f_code.co_names)
            elif event == "c_call":
                self._fresh_entropy |= callee.__name__ == "urandom"
                if _NATIVE_DRAW.match(callee.__name__) and random_streams.stream_in(callee.__self__) is None:
                    raise _HiddenState

        earlier = sys.getprofile()
        sys.setprofile(watch)
        try:
            for result in read(*arguments):
                raw.append(result)
                sys.setprofile(None)
                parts += parts_of(result)
                sys.setprofile(watch)
        except _HiddenState:
            reason = "it uses a TensorFlow variable, or other random numbers than those of `random` and NumPy"
            raise Refusal("python-state", reason) from None
        finally:
            sys.setprofile(earlier)
            self.require_unchanged()
        return raw, parts, names


def require_independent(examinations: Sequence[Examination], whole_pipeline: bool) -> None:
    """Raise a Refusal if the loaders' own random generators may be meant to stay in step."""
    # Two streams with one seed keep an image and its mask together only while each is drawn from in turn.
    own = {id(s): s for e in examinations for s in e.reach.streams if not random_streams.is_global(s)}
    seeded = [stream for stream in own.values() if not random_streams.is_unseeded(stream)]
    if len(seeded) > whole_pipeline:
        reason = "calls side by side would take its seeded random generator out of step with another"
        raise Refusal("python-seeds", reason)


def _quoted(name: str) -> str:
    """Return a name of the script's as code, and a description as it is."""
    return name if " " in name else f"`{name}`"


def parts_of(result: Any) -> list[np.ndarray]:
    """Return copies of the arrays in a result."""
    flat = tf.nest.flatten(result, expand_composites=True)
    return [np.array(part.numpy() if tf.is_tensor(part) else part) for part in flat]


def digest_of(parts: Sequence[np.ndarray]) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(repr(part.shape).encode())
        digest.update(repr(part.tolist()).encode() if part.dtype == object else part.tobytes())
    return digest.digest()


def same(one: Sequence[np.ndarray], other: Sequence[np.ndarray]) -> bool:
    return len(one) == len(other) and all(
        a.dtype == b.dtype and np.array_equal(a, b, equal_nan=a.dtype.kind in "fc")
        for a, b in zip(one, other, strict=True)
    )


@dataclass(frozen=True, eq=False)
class ExaminedLoader:
    """Describes a Python call that is under examination or has passed it, and how probes may make it."""

    token: bytes  # by which TensorFlow finds the function
    code: Any  # what the user passed to TensorFlow
    place: Place | None
    read_epoch: Callable[..., Iterator[Any]] | None  # only a generator has it
    examination: Examination
    gate: Gate
    # The tokens that probes call instead. In comparing, equal inputs get equal draws.
    for_timing: bytes = b""
    for_comparing: bytes = b""

    @property
    def draws(self) -> bool:
        return self.examination.draws

    @property
    def is_generator(self) -> bool:
        return self.read_epoch is not None

    def probed_as(
        self, token: bytes, timing: Callable[..., Any], comparing: Callable[..., Any], may_end: bool = False
    ) -> "ExaminedLoader":
        """Return a copy whose probes call these functions, in the way in which `token`'s is called.

        Only the call for a generator's next element `may_end` the data.
        """
        gated = map(self.gate.through, (timing, comparing))
        if not may_end:
            gated = map(_stopping_quietly, gated)
        first, second = (python_calls.register_beside(token, function) for function in gated)
        return replace(self, for_timing=first, for_comparing=second)


def _stopping_quietly(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that gives no values in place of a `StopIteration`, which fails with no log line.

    In a `filter`, a `flat_map` or the start of a generator, TensorFlow logs that exception as a fault.
    """

    def call(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except StopIteration:
            return []

    return call
