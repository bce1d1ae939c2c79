"""Compile one worker's shard of a pipeline, with the rewrites that the chief's search has kept."""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import tensorflow as tf

from tfspeed.autotune.segment import current_target
from tfspeed.cluster.job import Task
from tfspeed.compiler.analysis import late_errors
from tfspeed.compiler.analysis.access_pattern import AccessPattern
from tfspeed.compiler.analysis.caching.identity import identity_on_any_host
from tfspeed.compiler.analysis.facts import analyse, written_variables
from tfspeed.compiler.backend.allocator import Allocator
from tfspeed.compiler.backend.lower import lower_checked
from tfspeed.compiler.compile import AppliedPass, CompiledPipeline, compile
from tfspeed.compiler.frontend.lift import Lifted, lift
from tfspeed.compiler.ir import Kind, Trait, walk
from tfspeed.compiler.ir.ops import CacheSpec
from tfspeed.compiler.ir.stages import after, caches_in, describe
from tfspeed.compiler.pass_list import PASSES
from tfspeed.compiler.passes.cleanup.direct_calls import direct_calls
from tfspeed.compiler.rewriting.sharding.divide import Circumstances, Division, divide
from tfspeed.compiler.rewriting.sharding.shard import head_alone, shard
from tfspeed.failures import raises_failures
from tfspeed.internals.data import outlines
from tfspeed.optimized import epochs
from tfspeed.optimized.bookmark import Bookmark, own_generators
from tfspeed.optimized.endings import Ending
from tfspeed.optimized.unread import is_sound
from tfspeed.refusal import Refusal
from tfspeed.runtime import memory
from tfspeed.runtime.cache.storage import Storage
from tfspeed.settings import Settings

# This worker's rows; all rows; or only the head, which moves the shuffles and seeds on.
Form = Literal["own", "whole", "head"]
_USUAL_FORMS: tuple[Form, ...] = ("own", "head")
_NAMES = [entry.name for entry in PASSES]
# These join examples or set how they are made, so they come after the rows have been picked.
_ON_THE_SHARD = frozenset(_NAMES[_NAMES.index("chunk-map") :])
_EXPOSING_WORK = ("hoist-map", "hoist-filter")
_BATCHES_AHEAD = 3


class OwnPipeline:
    """Holds the forms of one dataset that a worker may read. Making it reads nothing, or raises a Refusal."""

    def __init__(
        self,
        dataset: tf.data.Dataset,
        steps: Sequence[AppliedPass],
        settings: Settings,
        task: Task,
        checks_files: bool,
        may_stop: bool = False,
        may_be_stopped: bool = False,
    ) -> None:
        self._task = task
        # The workers of a host share its memory.
        self._allocator = Allocator(settings.memory or memory.total(None) // task.local_size)
        with tf.device("/CPU:0"):
            self._seed = tf.Variable([secrets.randbits(60), 0], dtype=tf.int64, name="seed_generator_state")
        room = memory.available() / (2 * task.local_size) if task.local_size > 1 else float("inf")
        self._job = Circumstances(self._seed.handle, checks_files, not outlines.must_repeat_exactly(), room)
        self._written = CompiledPipeline.as_written(lift(dataset))
        access = AccessPattern(
            "fit", direct=True, may_stop=may_stop, cache=settings.cache, may_be_stopped=may_be_stopped
        )
        could_be_lost = late_errors.could_be_lost(self._written.root, access)
        self._access, self._options = replace(access, may_miss_late_errors=could_be_lost), dataset.options()
        self._late_shuffles: set[int] = set()  # the names of those behind which the work has moved
        ends = (None, self._written.root.tag)
        later = [step for step in steps if step.name in _ON_THE_SHARD and step.end in ends]
        self._later = [step.name for step in later if step.name != "reorder"]
        first = [step for step in steps if step not in later and step.name != "reorder"]
        try:
            self.division, self.identity = self._named_division(first)
        except Refusal:
            if not first:
                raise
            # A rewrite may hide what can be divided as it was written.
            self.division, self.identity = self._named_division([])
        self.spec = tf.nest.map_structure(_of_any_shape, dataset.element_spec)
        self.generators = own_generators(dataset)
        self.seeds = [*outlines.seed_variables(dataset), self._seed.handle]
        self.failure: str | None = None  # why the workers have stopped reading it
        self.caches: dict[CacheSpec, Storage] = {}  # of this worker's rows, where those vary
        self._from_the_start = {form: self._lowered(form, 0) for form in _USUAL_FORMS}
        self.length = self._written.root.length
        repeats = any(stage.has(Trait.REPEATS) for stage in walk(self.division.head))
        # Reading ahead in one iterator can move a shuffle or a seed from which the next one starts.
        self.moves_state = bool(self.generators and repeats) or bool(written_variables(self.division.head))
        self.is_unfinished = False  # its last iterator has batches left

    def _named_division(self, steps: Sequence[AppliedPass]) -> tuple[Division, list[str | None]]:
        """Return the division, and what the workers must agree on besides the elements of its head."""
        division = self._divided(steps)
        # A rewrite can turn the source's arrays into a map's. Only a cache may differ, with a host's memory.
        common = [step for step in steps if step.name != "cache"]
        named = division if len(common) == len(steps) else self._divided(common)
        names = list(map(identity_on_any_host, filter(None, (named.on_example, named.on_rows))))
        if None in names:
            raise Refusal("not-portable", "a map uses something that cannot be compared between workers")
        return division, [describe(named.head), *names]

    def _divided(self, steps: Sequence[AppliedPass]) -> Division:
        version = self._compiled(self._written, [*steps, *_EXPOSING_WORK])
        return divide(analyse(version.root, self._access), self._job)

    def _compiled(self, version: CompiledPipeline, steps: Sequence[AppliedPass | str]) -> CompiledPipeline:
        return compile(version, steps, self._access, current_target(self._allocator), check=raises_failures())

    def ending(self, bookmark: Bookmark) -> Ending | None:
        """Return what checks the examples that a reading leaves in a shuffle's buffer, if any may be bad."""
        lifted = self._written.lifted
        shuffles = late_errors.those_to_check(self._late_shuffles, lifted.root)
        return Ending(shuffles, lifted, self._options, bookmark) if not all(map(is_sound, shuffles)) else None

    def dataset(self, form: Form, skipped: int = 0) -> tf.data.Dataset:
        """Return one form, without its first batches. All forms share the script's shuffles and seeds."""
        is_known = not skipped and form in self._from_the_start
        return self._from_the_start[form] if is_known else self._lowered(form, skipped)

    def _lowered(self, form: Form, skipped: int) -> tf.data.Dataset:
        division, lifted = self.division, self._written.lifted
        if form == "head":
            root = head_alone(division, skipped)
        else:
            rank, workers = (self._task.rank, self._task.size) if form == "own" else (0, 1)
            root = shard(division, rank, workers, skipped)
            # A division leaves their tags on the stages that it takes work from.
            self._late_shuffles |= late_errors.shuffles_that_hold_back_errors(lifted.root, root, False)
            root = self._compiled(replace(self._written, root=root), self._later).root
            root = direct_calls(lifted.root, analyse(root, self._access, current_target(self._allocator)))
            root = after(root, Kind.PREFETCH, buffer_size=_BATCHES_AHEAD, legacy_autotune=False)
        length = lifted.root.length
        root = replace(root, length=max(length - skipped, 0) if length >= 0 else length)
        options = tf.data.Options()
        # A warm start would read before the workers have the chief's place.
        options.deterministic, options.experimental_warm_start = True, False
        dataset = lower_checked(root, Lifted(root, lifted.written), self._allocator).with_options(options)
        epochs.claim_memory(dataset, root, self._allocator)
        if form == "own" and any(stage.has(Trait.SHUFFLES | Trait.REPEATS) for stage in walk(division.head)):
            self.caches.update((cache, self._allocator.storage_of(cache)) for cache in caches_in(root))
        return dataset


def _of_any_shape(part: tf.TypeSpec) -> tf.TypeSpec:
    return tf.TensorSpec(None, part.dtype) if isinstance(part, tf.TensorSpec) else part
