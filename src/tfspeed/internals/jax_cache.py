"""Give JAX's persistent compilation cache another store, wherever the script has not chosen one.

JAX's settings stay as they are, so a script can still set its own folder, at any moment.
"""

import sys
from collections.abc import Iterator
from typing import Any

from tfspeed.internals.patches import Original

# JAX keeps only what took a second to compile. A small model's start is dozens of shorter compilations.
_JAX_LEAST_SECONDS, _LEAST_SECONDS = 1.0, 0.005


def patches(store: Any) -> Iterator[tuple[Any, str, Any]]:
    """Yield the patches with which JAX calls the store's `get(key)` and `put(key, value)`."""
    cache, compiler = sys.modules["jax._src.compilation_cache"], sys.modules["jax._src.compiler"]

    def get_cache(original: Original, *args: Any, **kwargs: Any) -> Any:
        return store if _is_left_to_us() else original(*args, **kwargs)

    def write(original: Original, key: str, seconds: float, *args: Any, **kwargs: Any) -> Any:
        least = sys.modules["jax"].config.jax_persistent_cache_min_compile_time_secs
        if _is_left_to_us() and least == _JAX_LEAST_SECONDS and seconds >= _LEAST_SECONDS:
            seconds = max(seconds, least)
        return original(key, seconds, *args, **kwargs)

    yield cache, "_get_cache", get_cache
    yield compiler, "_cache_write", write


def _is_left_to_us() -> bool:
    config = sys.modules["jax"].config
    return (
        config.jax_compilation_cache_dir is None
        and config.jax_enable_compilation_cache
        # The processes of one job compile together, and wait for ever for one that has found its program.
        and sys.modules["jax._src.distributed"].global_state.client is None
    )
