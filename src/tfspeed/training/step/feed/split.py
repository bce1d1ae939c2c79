"""Run a pipeline that has been cut: its head in tf.data, and its rest on the device for a whole group."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tfspeed.autotune.probe import Prober
from tfspeed.autotune.segment import current_target
from tfspeed.autotune.verify import Verifier
from tfspeed.compiler.analysis.access_pattern import AccessPattern
from tfspeed.compiler.backend.allocator import Allocator
from tfspeed.compiler.backend.emit import given_tensor, replay
from tfspeed.compiler.backend.lower import lower, too_large_to_serialize
from tfspeed.compiler.compile import CompiledPipeline, compile
from tfspeed.compiler.frontend.lift import Lifted, lift
from tfspeed.compiler.ir import Function, Stage
from tfspeed.compiler.ir.stages import caches_in
from tfspeed.experiment.budget import Budget
from tfspeed.failures import Guard
from tfspeed.internals.data import datasets, rebuilding
from tfspeed.optimized import replay as replaying
from tfspeed.optimized.bookmark import Bookmark, move_generators
from tfspeed.optimized.dataset import CompiledDataset
from tfspeed.optimized.takeover import PipelineForms
from tfspeed.refusal import Refusal
from tfspeed.runtime import device_memory
from tfspeed.runtime.device_memory import HOST, widened
from tfspeed.runtime.device_table import can_hold_tables
from tfspeed.training.step.feed import cut
from tfspeed.training.step.feed.groups import filled_up, rows_at, same_bits
from tfspeed.training.step.feed.resident import Element, ResidentParts
from tfspeed.training.step.single_step import graph_function


def _cut_after_batching(lifted: Lifted, root: Stage, device: str, prober: Prober) -> cut.DeviceCut:
    """Batch the work on large examples too, which gains nothing on the host but lets it leave the host."""
    access, target = AccessPattern(may_stop=True), current_target(prober.allocator)
    batched = compile(CompiledPipeline(lifted, root), ["batch-map"], access, target).root
    room, keeps_caches = device_memory.room(device), can_hold_tables(device)
    if batched is not root:
        with contextlib.suppress(Refusal):
            found = cut.cut(batched, room, keeps_caches)
            Verifier(lifted.root, prober).check(batched)
            return found
    return cut.cut(root, room, keeps_caches)


class SplitPipeline:
    """Holds the head of a dataset, and makes the dataset's batches of its elements."""

    def __init__(
        self, dataset: tf.data.Dataset, device: str, root: Stage | None = None, batching: Budget | None = None
    ) -> None:
        """Cut the dataset, or `root` if that is its rewritten form, or raise Refusal. It is not read.

        With a budget for `batching`, `batch-map` is applied first, and verified within that.
        """
        if dataset.options().experimental_warm_start:
            raise Refusal(
                "own-setting", "with a warm start, Keras's own iterator reads as soon as it is made"
            )
        allocator = Allocator()
        if isinstance(dataset, CompiledDataset):
            lifted, root = dataset.compilation.lifted, dataset.compilation.root
            caches = dict.fromkeys(caches_in(root))
            allocator.storages.update(zip(caches, dataset.compilation.storages, strict=True))
        elif rebuilding.reads_optimized(dataset):
            raise Refusal("nothing-to-move", "stages have been added to the optimized pipeline")
        else:
            lifted = lift(dataset)
        seeded = filter(replaying.is_seeded, replaying.reshuffling(lifted.root))
        if any(too_large_to_serialize(stage, lifted) for stage in seeded):
            raise Refusal("too-large", "taking over the state of a shuffle would copy the arrays before it")
        root = root or lifted.root
        if (
            batching is not None
            and device_memory.is_accelerator(device)
            and isinstance(dataset, CompiledDataset)
        ):
            self._cut = _cut_after_batching(lifted, root, device, Prober(batching, allocator=allocator))
        else:
            self._cut = cut.cut(root, device_memory.room(device), can_hold_tables(device))
        self.head = lower(self._cut.head, lifted.written, allocator)
        self._width = len(self._cut.rest.arguments) - len(self._cut.held)  # of an element, less its entries
        self._resident = ResidentParts(self._cut.cached, self._width, device, allocator)
        self.device, self.spec, self._dataset = device, dataset.element_spec, dataset
        # No traced function may refer to this object, or the dataset's arrays would wait for the collector.
        rest = self._cut.rest
        with tf.device(HOST):
            self._given = [v.captured if v.captured is not None else given_tensor(v) for v in self._cut.held]
            # A function would fetch a whole array from the device in each call. tf.data has such copies.
            self._on_host = list(map(tf.identity, self._given))
            finish = graph_function(lambda *parts: replay(rest, parts))
            self._finish = finish.get_concrete_function(*(value.spec for value in rest.arguments))
        self.has_failed = False  # on the device
        self._held: list[tf.Tensor] = []
        self._program: Callable[..., Any] | None = None
        self._compiling: threading.Thread | None = None

    @property
    def held_bytes(self) -> int:
        """The size of the arrays and of the cached examples that stay on the device."""
        return device_memory.bytes_of(self._given) + self._resident.bytes

    @functools.cached_property
    def _forms(self) -> PipelineForms:
        return PipelineForms(self._dataset)

    def bookmark(self) -> Bookmark:
        """Note the next orders. Nothing may be reading the dataset."""
        return Bookmark(self._forms.generators)

    def iterator(self, bookmark: Bookmark) -> Iterator[Any]:
        """Start the head with the orders of the one unread iterator that was made since the bookmark."""
        now = bookmark.positions()
        bookmark.return_to_making()
        try:
            return datasets.iterator(self.head)
        finally:
            move_generators(now)

    def kind_of(self, element: Element) -> object:
        """Return what the elements that one compiled program serves have in common."""
        fixed = [element[place].numpy().tobytes() for place in sorted(self._cut.fixed)]
        return [tuple(part.shape) for part in element], fixed

    def finished(self, element: Element) -> Any:
        """Return the element's batch, made on the host."""
        with tf.device(HOST):
            parts = (self._resident.on_host(element, place) for place in range(self._width))
            return datasets.structured(self.spec, self._finish(*parts, *self._on_host))

    def compile_for(self, element: Element, size: int, waits: bool) -> None:
        """Begin to compile the rest for `size` such elements, unless that has begun."""
        if self._compiling is None:
            self._compiling = threading.Thread(
                target=self._compile, args=(element, size), name="tfspeed-feed"
            )
            self._kind, self._size = self.kind_of(element), size
            self._compiling.start()
        if waits:
            self._compiling.join()

    def serves(self, element: Element) -> bool:
        return self._program is not None and self.kind_of(element) == self._kind

    def stacked(self, elements: Sequence[Element]) -> list[tf.Tensor]:
        """Return the batches of elements that it `serves`, as one stack on the device for each part."""
        # Another thread may release them, and then it returns none.
        held, program = self._held, self._program
        return [] if program is None else self._call(program, held, elements)

    def release(self) -> None:
        self.has_failed = True
        self._free()

    def close(self) -> None:
        """Free the device's memory at once. Traced functions wait for Python's collector."""
        if self._compiling is not None:
            self._compiling.join()
        self._free()

    def _free(self) -> None:
        self._program, self._held = None, []
        self._resident.release()
        device_memory.give_back(self)

    def _call(self, program: Any, held: Element, elements: Sequence[Element]) -> list[tf.Tensor]:
        stacks = [
            self._stack(elements, place) for place in range(self._width) if place not in self._cut.fixed
        ]
        with tf.device(self.device):
            return list(program(stacks, held, tf.constant(len(elements))))

    def _stack(self, elements: Sequence[Element], place: int) -> tf.Tensor:
        """Return one part of the elements on the device, where the last fills the stack up."""
        rows = filled_up(len(elements), self._size)
        if (found := self._resident.on_device(elements, place, rows)) is not None:
            return found
        with tf.device(HOST):
            stack = tf.stack([self._resident.on_host(element, place) for element in elements])
        with tf.device(self.device):
            return (
                stack
                if len(elements) == len(rows)
                else rows_at(stack, tf.constant(rows, tf.int64), self.device)
            )

    def _compile(self, element: Element, size: int) -> None:
        has_worked = False
        guard = Guard("compiling a pipeline's last maps for the device", "They run on the host.")
        try:
            with guard, contextlib.suppress(tf.errors.OpError):
                if device_memory.take(self, self.device, device_memory.bytes_of(self._given)):
                    self._held = [device_memory.copied_to(self.device, widened(each)) for each in self._given]
                    expected = tf.nest.flatten(self.finished(element))
                    fixed = {place: element[place].numpy() for place in self._cut.fixed}
                    many = functools.partial(_finish_many, self._cut.rest, fixed, expected, size)
                    program = graph_function(many, True)
                    pairs = zip(expected, self._call(program, self._held, [element]), strict=True)
                    has_worked = all(same_bits(theirs, ours[0]) for theirs, ours in pairs)
        finally:
            if has_worked and not self.has_failed:
                self._program = program
            else:
                self.release()


def _finish_many(
    rest: Function,
    fixed: Mapping[int, Any],
    batch: Element,
    size: int,
    stacks: Element,
    held: Element,
    count: tf.Tensor,
) -> list[tf.Tensor]:
    """Make `count` batches like this one, in stacks of `size`. `stacks` lacks the parts that are `fixed`."""
    rest, width = cut.with_exact_quotients(rest), len(stacks) + len(fixed)
    held = [tf.cast(each, value.dtype) for each, value in zip(held, rest.arguments[width:], strict=True)]

    def body(done: tf.Tensor, made: list[tf.TensorArray]) -> Any:
        varying = (stack[done] for stack in stacks)
        # XLA must know what follows from the shapes.
        parts = [tf.constant(fixed[n]) if n in fixed else next(varying) for n in range(width)]
        results = replay(rest, [*parts, *held], optimized=False)
        return done + 1, [array.write(done, part) for array, part in zip(made, results, strict=True)]

    empty = [tf.TensorArray(part.dtype, size, element_shape=part.shape) for part in batch]
    return [array.stack() for array in tf.while_loop(lambda done, _: done < count, body, (0, empty))[1]]
