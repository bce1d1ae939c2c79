"""Work on the examples that a reading has left in a shuffle's buffer, as the pipeline as written had done.

With `map(f) | shuffle(n)` rewritten as `shuffle(n) | map(f)`, a reader that stops after k examples has left
n - 1 of them untouched. They are those of `take(k + n - 1) | shuffle(n) | skip(k)`, in the same orders.
"""

import math
import os
import re
import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import tensorflow as tf

from tfspeed.compiler.analysis.access_pattern import AccessPattern
from tfspeed.compiler.analysis.facts import analyse
from tfspeed.compiler.analysis.late_errors import name_of
from tfspeed.compiler.backend.lower import lower
from tfspeed.compiler.compile import CompiledPipeline, compile
from tfspeed.compiler.frontend.lift import Lifted
from tfspeed.compiler.ir import Filter, Kind, Map, Shuffle, Stage, Trait, walk
from tfspeed.compiler.ir.stages import ENDLESS, UNKNOWN_LENGTH, after
from tfspeed.compiler.rewriting.zips import with_maps_after
from tfspeed.internals.callers import DATA_ERRORS
from tfspeed.internals.data import datasets, rebuilding
from tfspeed.internals.data.iterator_states import ShuffleGenerator
from tfspeed.internals.data.side_tables import SideTable
from tfspeed.optimized import replay
from tfspeed.optimized.bookmark import Bookmark, move_generators

# An example outlasts so many turns of the buffer with a chance below that of a clash of 64-bit hashes.
_TURNS_TO_LEAVE = 45
_TICK_SECONDS = 0.011  # by which the clock of files' times may lag
_MISSING_FILE = re.compile(r"(?:^|\}\} |: )((?:(?!\}\} |: ).)+); No such file", re.MULTILINE)
_READ_AT_ONCE = 64  # Ctrl-C is heard only between two reads.
_sound: SideTable[bool] = SideTable(shared_by_copies=True)  # the shuffles whose examples have all passed


def is_sound(shuffle: Shuffle) -> bool:
    return bool(_sound.get(shuffle.owner))


def note_sound(shuffle: Shuffle) -> None:
    _sound.set(shuffle.owner, True)


def first_error(
    written: Shuffle, given: int, lifted: Lifted, options: tf.data.Options, bookmark: Bookmark
) -> tf.errors.OpError | None:
    """Return the error of an example that waited in the buffer, when the shuffle had `given` so many."""
    if 0 <= written.length <= given:
        note_sound(written)
        return None
    # Only the work is to be spared for the examples that were given, so it must be told from the reading.
    root = compile(CompiledPipeline.as_written(lifted), ["hoist-map"]).root
    shuffle = next(s for s in walk(root) if isinstance(s, Shuffle) and s.owner is written.owner)
    source, maps = _without_last_maps(shuffle.source, root)
    size = size if (size := shuffle.number("buffer_size")) > 0 else datasets.PRACTICALLY_ENDLESS
    entered = given + min(size, datasets.PRACTICALLY_ENDLESS) - 1
    left, count = after(source, Kind.TAKE, count=entered), entered
    if replay.is_exact(written, options):  # Otherwise nothing tells which of them have been given.
        left, count = after(_reading(shuffle, left), Kind.SKIP, count=given), entered - given
    for each in maps:
        left = _reading(each, left, each.spec)

    # Another iterator may be reading ahead, and must go on drawing from the seeded generators undisturbed.
    seeded = filter(replay.is_seeded, replay.reshuffling(written))
    seeds = {name_of(each): (each.number("seed"), each.number("seed2")) for each in seeded}
    bookmark = bookmark.on_others({name: ShuffleGenerator(None, pair) for name, pair in seeds.items()})

    def has(stage: Stage, elements: int) -> bool | tf.errors.OpError:
        return _has_so_many(lower(stage, lifted.written), elements, bookmark)

    # These readings may meet examples that the program's did not, so their errors do not count.
    surely_given = (given - _TURNS_TO_LEAVE * size) // 2 if _repeats(source) else given
    has_come_round = (
        _repeats(root) and surely_given > 0 and not any(has(one, surely_given + 1) for one in _rounds(source))
    )
    found = not has_come_round and has(left, count)
    if not found:
        note_sound(written)
    return None if isinstance(found, bool) else found


def check_all(written: Shuffle, lifted: Lifted, deadline: float) -> None:
    """Work on all examples that can enter the shuffle, and note it as sound if they pass in time."""
    stages, source = list(walk(written.source)), written.source
    caches = (stage for stage in stages if stage.has(Trait.CACHES))
    if any(replay.is_seeded(each) for cache in caches for each in replay.reshuffling(cache)):
        return  # The cache would keep this reading's order.
    after_a_repeat = filter(_repeats, stages)
    if all(isinstance(s, Map | Filter) or s.has(Trait.KEEPS_ALL | Trait.FLATTENS) for s in after_a_repeat):
        source = _once(source)
    if not _only_counts(source):
        private = Bookmark({name_of(each): ShuffleGenerator(None) for each in replay.reshuffling(source)})
        if not _has_so_many(lower(source, lifted.written), datasets.PRACTICALLY_ENDLESS, private, deadline):
            note_sound(written)


def _repeats(end: Stage) -> bool:
    return any(stage.has(Trait.REPEATS) for stage in walk(end))


def _reading(stage: Stage, source: Stage, spec: object = None) -> Stage:
    return replace(stage, inputs=(source,), spec=source.spec if spec is None else spec, length=UNKNOWN_LENGTH)


def _without_last_maps(end: Stage, root: Stage) -> tuple[Stage, list[Map]]:
    """Return the stages up to `end` without the maps that could as well come last, and those maps."""
    if end.kind is Kind.ZIP:
        end = with_maps_after(end, analyse(root, AccessPattern()), skips_errors=False)
    if not (isinstance(end, Map) or (end.has(Trait.KEEPS_ORDER) and end.has(Trait.PASSABLE))):
        return end, []
    source, maps = _without_last_maps(end.source, root)
    return (source, [*maps, end]) if isinstance(end, Map) else (_reading(end, source), maps)


def _once(stage: Stage) -> Stage:
    """Return the stage with none of the repeats before it."""
    if not _repeats(stage):
        return stage
    inputs = tuple(map(_once, stage.inputs))
    is_dropped = stage.kind in (Kind.REPEAT, Kind.ASSERT_CARDINALITY)
    return inputs[0] if is_dropped else replace(stage, inputs=inputs, length=UNKNOWN_LENGTH)


def _rounds(source: Stage) -> list[Stage]:
    """Return one round of the source, and one of each input that a zip's shorter round would cut off."""
    zips = (stage for stage in walk(source) if stage.kind is Kind.ZIP and _repeats(stage))
    inputs = (_once(each) for stage in zips for each in stage.inputs)
    return [_once(source), *(each for each in inputs if not _only_counts(each))]


def _only_counts(end: Stage) -> bool:
    return end.length == ENDLESS or end.length >= datasets.PRACTICALLY_ENDLESS


def _has_so_many(
    dataset: tf.data.Dataset, elements: int, bookmark: Bookmark, deadline: float = math.inf
) -> bool | tf.errors.OpError:
    """Read up to so many elements, in the orders of the bookmark's iterator, or up to an example's error.

    A dataset that lasts until the deadline is taken to have them.
    """
    dataset = rebuilding.with_generators(dataset, {key: g.handle for key, g in bookmark.generators.items()})
    steps, last = divmod(elements - 1, _READ_AT_ONCE)
    arguments = {"num_shards": _READ_AT_ONCE, "index": last}
    some = datasets.build(
        Kind.SHARD.op, [datasets.take(dataset, elements)], dataset.element_spec, arguments, {}
    )
    now = bookmark.positions()
    try:
        bookmark.return_to_making()
        reading = datasets.flat_iterator(some)
        bookmark.return_to_first_orders()
        try:
            return any(done >= steps or time.monotonic() > deadline for done, _ in enumerate(reading))
        except tf.errors.OpError as error:
            if type(error).__name__ not in DATA_ERRORS:
                raise  # A lack of memory, say, is not the program's.
            return error
    finally:
        move_generators(now)


def may_come_from_a_change(error: tf.errors.OpError, shuffle: Shuffle, since: float) -> bool:
    """Return whether files have changed after this time, when the pipeline as written had read them."""
    sources = (stage.owner for stage in walk(shuffle) if not stage.inputs)
    lists = (names for source in sources for names in datasets.file_names(source))
    names = {name for each in lists for name in np.ravel(np.array(each.numpy(), object))}
    missing = _MISSING_FILE.findall(error.message)
    paths = (*names, *(next(filter(os.path.exists, _upwards(name.strip()))) for name in missing))
    return any(os.path.exists(path) and os.stat(path).st_ctime > since - _TICK_SECONDS for path in paths)


def _upwards(name: str) -> Iterator[str]:
    yield (path := os.path.abspath(name))
    while path != (path := os.path.dirname(path)):
        yield path
