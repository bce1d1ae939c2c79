"""Read, restore and seed Python's and NumPy's random streams. Worker processes import this too."""

import contextlib
import pickle
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

Stream = Any
# The two behind the functions of `random` and `numpy.random`.
GLOBAL: tuple[Stream, ...] = (random.random.__self__, np.random.random.__self__)  # type: ignore[attr-defined]
_LEAST_ENTROPY = 1 << 96


def stream_in(value: object) -> Stream | None:
    """Return the object that holds `value`'s place in a random stream, if it has one."""
    kind = type(value)
    if issubclass(kind, np.random.Generator):
        return value.bit_generator  # type: ignore[attr-defined]
    known = issubclass(kind, random.Random | np.random.RandomState | np.random.BitGenerator)
    return value if known and not issubclass(kind, random.SystemRandom) else None


def is_global(stream: Stream) -> bool:
    return any(stream is other for other in GLOBAL)


def is_unseeded(stream: Stream) -> bool:
    """Return whether the stream is known to have been seeded by the system."""
    # Only NumPy's newer generators remember. Nobody types a seed as long as the system's.
    entropy = getattr(getattr(stream, "seed_seq", None), "entropy", None)
    return isinstance(entropy, int) and entropy >= _LEAST_ENTROPY


def state_of(stream: Stream) -> bytes:
    if isinstance(stream, random.Random):
        return pickle.dumps(stream.getstate())
    return pickle.dumps(
        stream.get_state(False) if isinstance(stream, np.random.RandomState) else stream.state
    )


def set_state(stream: Stream, saved: bytes) -> None:
    state = pickle.loads(saved)
    if isinstance(stream, random.Random):
        stream.setstate(state)
    elif isinstance(stream, np.random.RandomState):
        stream.set_state(state)
    else:
        stream.state = state


def seed_all(streams: Sequence[Stream], seed: int | None) -> None:
    """Give each stream a seed of its own, derived from `seed` or else from the system's entropy."""
    for stream, sequence in zip(streams, np.random.SeedSequence(seed).spawn(len(streams)), strict=True):
        words = sequence.generate_state(4)
        if isinstance(stream, random.Random):
            stream.seed(words.tobytes())
        elif isinstance(stream, np.random.RandomState):
            stream.seed(words)
        else:
            stream.state = type(stream)(sequence).state


@contextlib.contextmanager
def restored(streams: Sequence[Stream]) -> Iterator[None]:
    saved = [state_of(stream) for stream in streams]
    try:
        yield
    finally:
        for stream, state in zip(streams, saved, strict=True):
            set_state(stream, state)
