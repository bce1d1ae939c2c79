"""Hold the added buffers to the memory budget: `prefetch(AUTOTUNE)` becomes `prefetch(n)`, or nothing."""

import tensorflow as tf

from tfspeed.compiler.analysis.buffers import buffered_bytes, depth_argument, depth_of
from tfspeed.compiler.analysis.facts import Facts
from tfspeed.compiler.ir.stages import Map, Stage, caches_in, in_series, substitute, walk


def fit_buffers(before: Stage, facts: Facts) -> Stage:
    root, target = facts.root, facts.target
    # A cache that has no room yet takes it from idle caches if it must.
    takes_idle = not all(map(target.granted.get, caches_in(root)))
    free = target.free_with_idle_bytes if takes_idle else target.free_bytes
    added = [(stage, name) for stage in walk(root) if (name := depth_argument(stage)) is not None]
    room = max(free - facts.bytes_for_new_caches(), 0) // max(len(added), 1)
    for stage, name in added:
        fitting, depth = room // max(buffered_bytes(stage), 1), depth_of(stage, target.cores)
        if not fitting:
            root = substitute(root, stage, in_series(stage) if isinstance(stage, Map) else stage.source)
        elif fitting < depth or (name == "buffer_size" and stage.number(name) == tf.data.AUTOTUNE):
            limited = stage.with_arguments(**{name: min(fitting, depth)}, legacy_autotune=False)
            root = substitute(root, stage, limited)
    return root
