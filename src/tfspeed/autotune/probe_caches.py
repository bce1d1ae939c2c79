"""Private caches for probes, so that the user's cache starts empty and its budget goes to real data."""

from collections.abc import Sequence

from tfspeed.runtime.cache.storage import EVERY_KEY
from tfspeed.runtime.cache.store import Store

_MOST_KEYS, _LEAST_KEYS, _FILL_SECONDS = 64, 8, 0.25
_MOST_BYTES = 256 << 20


def for_comparing(store: Store) -> Store:
    return _twin(store, min(store.plan.room, _MOST_BYTES), EVERY_KEY)


def for_timing(store: Store) -> Store:
    """A cache that is as warm after a few examples as the real one is over the whole job.

    It keeps only the last bits of each key, so most hits give another example's data, at the same cost.
    It refuses as many of those keys as the real cache would miss, counting the epoch that fills it.
    """
    keys = timing_keys(store)
    room = int(min(_MOST_BYTES, 32 * keys * (store.plan.example_bytes + 1024)))
    return _twin(store, room, (keys - 1, 0, max(round(keys * store.plan.hit_rate), 1) - 1))


def _twin(store: Store, room: int, knobs: Sequence[int]) -> Store:
    twin = Store(store.plan, knobs)
    twin.storage.start_anew(room)
    return twin


def timing_keys(store: Store) -> int:
    keys = _MOST_KEYS
    while keys > _LEAST_KEYS and (
        keys * store.plan.example_seconds > _FILL_SECONDS or 4 * keys * store.plan.example_bytes > _MOST_BYTES
    ):
        keys //= 2
    return keys
