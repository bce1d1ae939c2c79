"""Make probes: copies of a pipeline that can be read without changing anything of the user's.

A copy has its own shuffles and variables, calls no Python, and writes no cache. It also starts
quickly, because long shuffle buffers and skips are shortened. The caches that passes add are private to it,
so that the real ones start empty and their budget goes to real data.
"""

import collections
import enum
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import tensorflow as tf

from tfspeed.autotune import stand_ins
from tfspeed.compiler.analysis import barriers
from tfspeed.compiler.analysis.facts import batch_size, written_variables
from tfspeed.compiler.analysis.generators import NAMES_FILES
from tfspeed.compiler.backend.allocator import Allocator, examined_loader, new_storage
from tfspeed.compiler.backend.lower import build
from tfspeed.compiler.ir import Effect, Function, Kind, Op, Trait, Value, edit, families, function_effect
from tfspeed.compiler.ir.ops import BULK, DRAW, DRAW_EACH, ENTRY_OVERHEAD, REPEATABLE, CacheSpec
from tfspeed.compiler.ir.stages import (
    ENDLESS,
    Filter,
    Map,
    Opaque,
    Source,
    Stage,
    caches_in,
    in_series,
    mapped,
    walk,
)
from tfspeed.compiler.passes.cleanup.direct_calls import rounded_otherwise_if_direct
from tfspeed.compiler.passes.pruning.skip_branches import starts_slowly
from tfspeed.compiler.vectorize.random.draws import SWITCH
from tfspeed.experiment.budget import Budget
from tfspeed.internals.data import datasets, outlines, selfcheck
from tfspeed.internals.data.datasets import Element
from tfspeed.internals.data.outlines import size_of
from tfspeed.internals.graph import resources
from tfspeed.machine.cpu import allowed_cores, usable_cores
from tfspeed.refusal import Refusal
from tfspeed.runtime import memory
from tfspeed.runtime.cache.storage import BOX_OVERHEAD, Storage

# With fewer keys than calls at a time, one example would be kept twice, in the place of another.
_MOST_KEYS, _LEAST_KEYS, _FILL_SECONDS = 64, 16, 0.25
_CACHE_BYTES = 256 << 20
_SAMPLE_BYTES = 128 << 20
_RESIDENT_ELEMENTS, _RESIDENT_SHARE_OF_BUDGET = 512, 0.01
_RECURRING_SHARE_OF_BUDGET = 0.05
_OPS_OF_A_SLOW_PROFILE = 200  # from which on a profile does without oneDNN's kernels
_UNKNOWN_LENGTH_STANDS_FOR = 100_000
# How far a probe reads before its first element: of numbers, of records that may be large, and after work.
_CHEAP_LEAD, _TEXT_LEAD, _COSTLY_LEAD = 1024, 64, 16


@dataclass
class Prober:
    """Makes probes of the versions of one pipeline."""

    budget: Budget
    # Call Python and read unknown stages after all: for a process that ends with the measurement.
    runs_python: bool = False
    stood_in: bool = False  # whether any probe has used made-up data
    allocator: Allocator = field(default_factory=Allocator)
    _timing_caches: dict[tuple[CacheSpec, int], Storage] = field(default_factory=dict)
    _resident: dict[int | None, list[Element]] = field(default_factory=dict)
    _recurring: dict[tuple[object, int], list[Element]] = field(default_factory=dict)

    def for_timing(self, stage: Stage) -> tf.data.Dataset:
        return self._for_reading(stage, _Use.TIMING)

    def for_profiling(self, stage: Stage, edited: Callable[[Function], Function]) -> tf.data.Dataset:
        """Return a probe whose ops take as long as the stage's. Each function is `edited` first."""
        return self._for_reading(stage, _Use.PROFILING, edited)

    def _for_reading(
        self, stage: Stage, use: "_Use", edited: Callable[[Function], Function] = lambda function: function
    ) -> tf.data.Dataset:
        count, caches = recurring_examples(stage), {}
        for cache in caches_in(stage):
            if (cache, count) not in self._timing_caches:
                self._timing_caches[cache, count] = _storage_for_timing(cache, count)
            caches[cache] = self._timing_caches[cache, count]
        return _Probe(self, stage, {}, caches, use, count, edited).dataset

    def for_comparing(
        self,
        stage: Stage,
        samples: Mapping[int | None, Sequence[Element]],
        caches: Mapping[CacheSpec, Storage] | None = None,
    ) -> "_Probe":
        """Return a probe in which stages tagged in `samples` give those elements, and draws are fixed.

        `caches` are those of an earlier copy, to be used again.
        """
        caches = caches or {cache: _storage_for_comparing(cache) for cache in caches_in(stage)}
        return _Probe(self, stage, samples, caches, _Use.COMPARING)

    def sample(self, stage: Stage, count: int, seconds: float) -> list[Element]:
        """Return the stage's first elements: fewer if they are large or slow, or if one of them is bad."""
        elements: list[Element] = []
        size, end = 0, self.budget.spent + seconds
        try:
            probe = self._for_reading(stage, _Use.SAMPLING)
            for element in itertools.islice(datasets.flat_iterator(probe), count):
                self.budget.check()
                elements.append(element)
                size += sum(map(size_of, element))
                if size > _SAMPLE_BYTES or self.budget.spent > end:
                    break
        except tf.errors.OpError:
            pass
        return elements

    def release(self) -> None:
        """Give memory back now: graphs hold on to it until Python next collects cycles."""
        for storage in self._timing_caches.values():
            storage.leave_budget()
        self._resident.clear()
        self._recurring.clear()

    def over_and_over(self, stage: Stage, examples: int) -> tf.data.Dataset:
        """Return the stage's first examples without end, which a cache behind it then soon holds."""
        count = -(-examples // (batch_size(stage) or 1))
        if (key := (stage if stage.tag is None else stage.tag, count)) not in self._recurring:
            self._recurring[key] = self.sample(stage, count, self.budget.seconds * _RECURRING_SHARE_OF_BUDGET)
        if not (elements := self._recurring[key]):
            raise Refusal("no-data", "the pipeline gave no elements")
        return datasets.of_elements(elements, stage.spec).repeat()

    def stand_in_for(self, barrier: Stage) -> tf.data.Dataset:
        """Return what a barrier gives once it is warm: a few elements held in memory, over and over."""
        if barrier.tag not in self._resident:
            if barriers.is_cache(barrier):
                seconds = self.budget.seconds * _RESIDENT_SHARE_OF_BUDGET
                self._resident[barrier.tag] = self.sample(barrier.source, _RESIDENT_ELEMENTS, seconds)
            else:
                self._resident[barrier.tag] = _made_up_elements(barrier)
                self.stood_in = True
        if not (elements := self._resident[barrier.tag]):
            raise Refusal("no-data", "the pipeline gave no elements")
        length = barrier.length if barrier.length >= ENDLESS else _UNKNOWN_LENGTH_STANDS_FOR
        return stand_ins.without_end(barrier, elements).take(length)


class _Use(enum.Enum):
    TIMING, PROFILING, SAMPLING, COMPARING = range(4)


class _Probe:
    def __init__(
        self,
        prober: Prober,
        root: Stage,
        samples: Mapping[int | None, Sequence[Element]],
        caches: Mapping[CacheSpec, Storage],
        use: _Use,
        recurring: int = 0,
        edited: Callable[[Function], Function] = lambda function: function,
    ):
        """With `recurring`, caches are asked for only so many examples, which come round again and again."""
        self._recurring, self._edited, self._use = recurring, edited, use
        self._prober, self._samples, self._is_compared = prober, samples, use is _Use.COMPARING
        written = filter(resources.is_variable, written_variables(root).values())
        variables = {id(handle): resources.copy_variable(handle) for handle in written}
        self._uses, self._orders = collections.Counter[int](), dict[object, int]()
        self._handles = {key: variable.handle for key, variable in variables.items()}
        self.caches, self._is_crowded = caches, _threads_of(root) > usable_cores()
        self.dataset, self.variables = datasets.with_spec(self._copy(root), root.spec, variables), variables

    def _copy(self, stage: Stage) -> tf.data.Dataset:
        if stage.tag in self._samples:
            return datasets.of_elements(self._samples[stage.tag], stage.spec)
        prober = self._prober
        must_not_run = not prober.runs_python or barriers.is_cache(stage) or barriers.may_write_files(stage)
        if barriers.is_barrier(stage) and must_not_run:
            return prober.stand_in_for(stage)
        if isinstance(stage, Source | Opaque):
            return stage.owner
        if stage.kind is Kind.ASSERT_CARDINALITY or (stage.kind is Kind.OPTIONS and self._is_compared):
            return self._copy(stage.source)
        if (replayed := prober.allocator.replayed(stage, self._is_compared)) is not None:
            return replayed
        inputs = []
        for source in stage.inputs:
            inputs.append(self._copy(source))
        functions = {name: self._without_effects(function) for name, function in stage.functions.items()}
        stage = self._shortened(replace(stage, functions=functions))
        if self._may_start_sooner(stage):
            stage = replace(stage, direct=selfcheck.has_direct_calls())
        if self._recurring and _is_first_look_up(stage):
            # The stages before it still do their work, whose results the function ignores.
            inputs, function = [self._beside_recurring(stage.source, inputs[0])], functions["f"]
            ignored = (Value(value.dtype, value.shape) for value in function.arguments)
            stage = replace(
                stage, functions={"f": replace(function, arguments=(*function.arguments, *ignored))}
            )
        elif self._recurring and stage.kind is Kind.ZIP and caches_in(stage):
            # A picture's boxes may come by another branch.
            pairs = zip(stage.inputs, inputs, strict=True)
            inputs = [copy if caches_in(source) else self._in_step(source, copy) for source, copy in pairs]
        return build(
            stage, inputs, lambda function: prober.allocator.bind(self._edited(function), self.caches)
        )

    def _may_start_sooner(self, stage: Stage) -> bool:
        """Return whether a direct call, which is not optimized first, would serve this probe's use."""
        is_large = sum(1 for _ in stage.all_ops()) > _OPS_OF_A_SLOW_PROFILE
        if self._use is _Use.PROFILING:
            other_kernels = rounded_otherwise_if_direct(stage)
            return other_kernels is not None and (is_large or not other_kernels)
        return (
            self._use is not _Use.TIMING and starts_slowly(stage) and rounded_otherwise_if_direct(stage) == []
        )

    def _beside_recurring(self, stage: Stage, copy: tf.data.Dataset) -> tf.data.Dataset:
        both = [self._prober.over_and_over(stage, self._recurring), copy]
        return datasets.build(Kind.ZIP.op, both, tuple(datasets.flat_specs(stage.spec)) * 2, {}, {})

    def _in_step(self, stage: Stage, copy: tf.data.Dataset) -> tf.data.Dataset:
        both = tuple(Value(part.dtype, part.shape) for part in datasets.flat_specs(stage.spec) * 2)
        first = mapped(stage, Function(both, (), both[: len(both) // 2]), None, stage.spec)
        return build(first.with_arguments(force_synchronous=True), [self._beside_recurring(stage, copy)])

    def _seed_for(self, shuffle: Stage) -> int:
        """Return a seed that two shuffles share only if the user's two give the same order."""
        seeds = shuffle.number("seed"), shuffle.number("seed2")
        self._uses[owner := id(shuffle.owner)] += 1
        return self._orders.setdefault(
            (seeds if any(seeds) else owner, self._uses[owner]), len(self._orders) + 1
        )

    def _shortened(self, stage: Stage) -> Stage:
        """Return the stage with settings that start quickly and, for comparing, give one fixed order."""
        worked = any(isinstance(earlier, Map | Filter) for earlier in walk(stage))
        has_text = any(part.dtype == tf.string for part in datasets.flat_specs(stage.spec))
        lead = _COSTLY_LEAD if worked or self._is_compared else _TEXT_LEAD if has_text else _CHEAP_LEAD
        if stage.kind is Kind.OPTIONS:
            # TensorFlow warns of slack wherever a dataset does not end with a prefetch, as a probe may not.
            return stage.with_arguments(
                serialized_options=outlines.without_slack(stage.arguments["serialized_options"])
            )
        if stage.has(Trait.SHUFFLES):
            held, seed = stage.number("buffer_size"), self._seed_for(stage)
            return stage.with_arguments(buffer_size=min(held, lead) if held > 0 else lead, seed=1, seed2=seed)
        if stage.kind is Kind.SKIP:
            return stage.with_arguments(count=min(stage.number("count"), 1 if self._is_compared else lead))
        if self._is_crowded and isinstance(stage, Map) and stage.parallel and batch_size(stage.source):
            # Many batches at once on few cores are no faster, and the first would come only with the last.
            calls = stage.number("num_parallel_calls")
            stage = stage.with_arguments(
                num_parallel_calls=calls if 0 < calls < usable_cores() else usable_cores()
            )
        if stage.kind is Kind.IGNORE_ERRORS:
            return stage.with_arguments(log_warning=False)
        # Parallel calls race for a stream or a variable, such as this probe's copy of a Keras layer's seed.
        racing = Effect.SEEDED | Effect.WRITES
        if self._is_compared and isinstance(stage, Map) and function_effect(stage.function) & racing:
            return in_series(stage)
        return stage.with_arguments(deterministic="true") if self._is_compared else stage

    def _without_effects(self, function: Function) -> Function:
        def without_effects(op: Op) -> Op | Sequence[Op]:
            if op.type in families.PYTHON and self._prober.runs_python:
                return op
            if REPEATABLE in op.attrs:
                return _through_the_gate(self._prober.allocator.bind_workers(op), self._is_compared)
            if op.type in families.PYTHON:
                self._prober.stood_in = True
                return _made_up_call(op, function)
            if self._is_compared and op.type == SWITCH and BULK in op.attrs:
                return replace(op, inputs=(Value.of(False, tf.bool),))
            if op.type == "PrintV2":
                return ()
            return _with_fixed_stream(op) if self._is_compared and op.type in families.DRAWS else op

        function = edit.with_each_op(function, without_effects)
        copies = {
            value: replace(value, captured=self._handles[id(value.captured)])
            for value in function.consumers
            if id(value.captured) in self._handles
        }
        if not copies:
            return function
        return replace(function, ops=tuple(edit.rewired(op, copies) for op in function.ops))


def in_memory_source(elements: Sequence[Element], spec: object, times: int) -> Stage:
    """Return a source that gives these elements from memory, so many times over."""
    return Source(op=Kind.LIST.op, spec=spec, owner=datasets.of_elements(elements, spec).repeat(times))


def _threads_of(root: Stage) -> int:
    """Return the size of the pool on which a pipeline's functions run."""
    owners = (stage.owner for stage in walk(root) if stage.kind is Kind.OPTIONS and stage.owner is not None)
    own = next(filter(None, (owner.options().threading.private_threadpool_size for owner in owners)), 0)
    return int(own or tf.config.threading.get_inter_op_parallelism_threads() or len(allowed_cores()))


def _through_the_gate(op: Op, is_compared: bool) -> Op:
    """Return an op of an examined loader as a probe may run it."""
    if op.loader is None or op.type not in families.PYTHON:
        return op
    loader = examined_loader(op)
    return op.with_attrs(token=loader.for_comparing if is_compared else loader.for_timing)


def _with_fixed_stream(op: Op) -> Op:
    """Give an unseeded op a stream that its counterpart in any other version gets too."""
    if op.attr("seed") or op.attr("seed2"):
        return op
    seeded = op.with_attrs(seed=op.attr(DRAW), seed2=1)
    if BULK not in op.attrs:
        return seeded
    shape, *bounds = op.inputs
    one_shape = Value(shape.dtype, tf.TensorShape([shape.shape[0] - 1]))
    arguments = (one_shape, *(Value(bound.dtype, bound.shape) for bound in bounds))
    drawn = Value(op.outputs[0].dtype, op.outputs[0].shape[1:])
    one = Function(arguments, (replace(seeded, inputs=arguments, outputs=(drawn,)),), (drawn,))
    return Op(DRAW_EACH, op.inputs, op.outputs, functions={"draw": (one,)}, done=op.done, after=op.after)


def _made_up_call(op: Op, function: Function) -> list[Op]:
    """Return ops that give seeded numbers in Python's place: 0 or 1 for integers, which may be indices."""
    ops, shapes = [], barriers.made_up_shapes(op, function) or ()
    for position, (value, shape) in enumerate(zip(op.outputs, shapes, strict=True)):
        numbers, doubled = Value(tf.float32, shape), Value(tf.float32, shape)
        seeds = {"seed": hash(op.attr("token")) % 2**31 + 1, "seed2": position + 1}
        draw = Op("RandomUniform", (Value.of(shape.as_list(), tf.int32),), (numbers,))
        ops += [
            draw.with_attrs(T=tf.int32, dtype=tf.float32, **seeds),
            Op("AddV2", (numbers, numbers), (doubled,)).with_attrs(T=tf.float32),
            Op("Cast", (doubled,), (value,)).with_attrs(SrcT=tf.float32, DstT=value.dtype),
        ]
    return ops


def _made_up_elements(stage: Stage) -> list[Element]:
    parts = [tf.TensorSpec(barriers.made_up_shape(p.shape), p.dtype) for p in datasets.flat_specs(stage.spec)]
    others = (tf.bool, tf.string) if NAMES_FILES in stage.arguments else (tf.bool,)
    if not all(p.shape.is_fully_defined() and (p.dtype.is_numeric or p.dtype in others) for p in parts):
        reason = "a Python or unknown stage cannot be read, and its elements are not numbers of a known rank"
        raise Refusal("cannot-sample", reason)
    size = sum(part.shape.num_elements() * part.dtype.size for part in parts)
    random = np.random.default_rng(0)

    def made_up(position: int, part: tf.TensorSpec, example: int) -> tf.Tensor:
        if part.dtype == tf.string:
            return stand_ins.file_names(stage, position, part.shape, example)
        limit = 1 if part.dtype.is_floating else 2
        return tf.cast(random.random(part.shape.as_list(), "float32") * limit, part.dtype)

    count = min(max(_SAMPLE_BYTES // 4 // max(size, 1), 2), 37)
    return [[made_up(*each, example) for each in enumerate(parts)] for example in range(count)]


def require_room_for(element: Element) -> Element:
    """Return the element, or raise a Refusal if it is too large to search with."""
    memory.require_room_to_search(sum(map(size_of, element)))
    return element


def _storage_for_comparing(cache: CacheSpec) -> Storage:
    storage = new_storage(cache)
    storage.start_anew(min(cache.room, _CACHE_BYTES))
    return storage


def _storage_for_timing(cache: CacheSpec, examples: int) -> Storage:
    """Return a storage with room for as many of these examples as the real one hits over the whole job."""
    storage, held = new_storage(cache), max(round(examples * cache.hit_rate), 1)
    each = cache.example_bytes + BOX_OVERHEAD if cache.row_bytes is None else cache.row_bytes + ENTRY_OVERHEAD
    storage.start_anew(int(min(_CACHE_BYTES, each * (held if held < examples else 32 * examples))))
    return storage


def recurring_examples(root: Stage) -> int:
    """Return how many examples a timing probe asks its caches for: few enough to fill them quickly."""
    keys, caches = _MOST_KEYS, caches_in(root)
    seconds, size = sum(c.example_seconds for c in caches), sum(c.example_bytes for c in caches)
    while keys > _LEAST_KEYS and (keys * seconds > _FILL_SECONDS or 4 * keys * size > _CACHE_BYTES):
        keys //= 2
    batches = (batch_size(stage.source) or 1 for stage in walk(root) if _is_first_look_up(stage))
    return max((-(-keys // size) * size for size in batches), default=0)


def _is_first_look_up(stage: Stage) -> bool:
    def looks_up(each: Stage) -> bool:
        return any(op.cache for op in each.all_ops())

    return (
        isinstance(stage, Map) and looks_up(stage) and not any(map(looks_up, barriers.segment(stage.source)))
    )
