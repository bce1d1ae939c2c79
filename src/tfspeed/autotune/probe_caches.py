"""Give probes private caches, so that the user's cache starts empty and its budget goes to real data."""

from tfspeed.compiler.backend.allocator import new_storage
from tfspeed.compiler.ir.allocations import CacheSpec
from tfspeed.runtime.cache.storage import Storage

_MOST_KEYS, _LEAST_KEYS, _FILL_SECONDS = 64, 8, 0.25
_MOST_BYTES = 256 << 20


def for_comparing(cache: CacheSpec) -> Storage:
    storage = new_storage(cache)
    storage.start_anew(min(cache.room, _MOST_BYTES))
    return storage


def for_timing(cache: CacheSpec) -> Storage:
    """Return a storage that is as warm after a few examples as the real one is over the whole job.

    It keeps only the last bits of each key, so most hits give another example's data, at the same cost.
    It refuses as many of those keys as the real cache would miss, counting the epoch that fills it.
    """
    keys = timing_keys(cache)
    storage = new_storage(cache, (keys - 1, 0, max(round(keys * cache.hit_rate), 1) - 1))
    storage.start_anew(int(min(_MOST_BYTES, 32 * keys * (cache.example_bytes + 1024))))
    return storage


def timing_keys(cache: CacheSpec) -> int:
    keys = _MOST_KEYS
    while keys > _LEAST_KEYS and (
        keys * cache.example_seconds > _FILL_SECONDS or 4 * keys * cache.example_bytes > _MOST_BYTES
    ):
        keys //= 2
    return keys
