"""Once every example is in its cache, leave out the code for those that are not.

tf.data optimizes and instantiates each function again for every iterator, at about 0.2 ms an op.
In a short epoch the work that a full cache never does would cost as much as all the rest.
"""

import math
import threading
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import tensorflow as tf

from tfspeed.experiment.budget import Budget
from tfspeed.internals import datasets
from tfspeed.pipeline.caching.keys import keys_of
from tfspeed.pipeline.caching.store import Store, store_of, stores_of
from tfspeed.pipeline.facts import own_effect
from tfspeed.pipeline.graph import edit, families
from tfspeed.pipeline.graph.ir import CACHED, Function, Op
from tfspeed.pipeline.graph.simplify import simplify
from tfspeed.pipeline.lift import Lifted
from tfspeed.pipeline.lower import lower
from tfspeed.pipeline.probe import Prober
from tfspeed.pipeline.stages import IN_MEMORY, Map, Shuffle, Source, Stage, walk

# In a longer epoch the start hardly counts, and listing its keys would.
_MOST_EXAMPLES = 20_000
_KEEPING_ALL = ("ZipDataset", "ConcatenateDataset", "PrefetchDataset", "OptionsDataset")


def always_the_same_examples(stage: Stage) -> bool:
    """Whether every pass gives the same few examples, in whatever order, and a probe gives them too."""

    def keeps_all(member: Stage) -> bool:
        if isinstance(member, Map):
            ops = member.function.all_ops()
            return not own_effect(member) and all(op.type in families.DATA_OPERANDS for op in ops)
        if member.op == "ZipDataset":
            return not any(isinstance(earlier, Shuffle) for earlier in walk(member))
        in_memory = isinstance(member, Source) and member.op in IN_MEMORY
        return in_memory or isinstance(member, Shuffle) or member.op in _KEEPING_ALL

    return 0 < stage.length <= _MOST_EXAMPLES and all(map(keeps_all, walk(stage)))


class WhenComplete:
    """Called before each pass. Gives the lean form of the pipeline if every look-up in that pass will hit."""

    def __init__(self, root: Stage, lifted: Lifted) -> None:
        self._root, self._lifted, self._stores = root, lifted, stores_of(root)
        self._wanted: dict[Store, float] = {}
        self._lean: tf.data.Dataset | None = None
        self._lock = threading.Lock()

    @classmethod
    def of(cls, root: Stage, lifted: Lifted) -> "WhenComplete | None":
        stores = stores_of(root)
        # The lean form looks at the files when it starts, which an endless pass does only once.
        fit = stores and root.length != tf.data.INFINITE_CARDINALITY and all(s.plan.arguments for s in stores)
        return cls(root, lifted) if fit else None

    def __call__(self) -> tf.data.Dataset | None:
        with self._lock:
            if not all(
                (store in self._wanted or store.held()) and store.freeze_if_holding(self._count(store))
                for store in self._stores
            ):
                return None
            if self._lean is None:
                self._lean = lower(_without_misses(self._root), self._lifted.written)
            return self._lean

    def _count(self, store: Store) -> float:
        """Of distinct examples; infinite if two share a first hash, by which alone the lean form looks."""
        if store not in self._wanted:
            assert store.plan.arguments is not None
            batches = Prober(Budget(math.inf)).for_timing(store.plan.arguments).batch(_MOST_EXAMPLES)
            keys = np.unique(keys_of(next(datasets.flat_iterator(batches))), axis=0)
            self._wanted[store] = len(keys) if len(set(keys[:, 0])) == len(keys) else math.inf
        return self._wanted[store]


def _without_misses(stage: Stage) -> Stage:
    inputs = tuple(map(_without_misses, stage.inputs))
    functions = {name: _with_hits_only(function) for name, function in stage.functions.items()}
    changed = inputs != stage.inputs or functions != stage.functions
    return replace(stage, inputs=inputs, functions=functions) if changed else stage


def _with_hits_only(function: Function) -> Function:
    lean = edit.with_each_op(function, _hit)
    return function if lean is function else simplify(lean)


def _hit(op: Op) -> Op | Sequence[Op]:
    if CACHED not in op.attrs:
        return op
    store = store_of(op)
    operands = op.inputs[: len(store.plan.body.arguments)]
    one = operands[0].shape.rank == store.plan.body.arguments[0].shape.rank
    ops, results = edit.spliced(lambda *values: store.read_frozen(values, one), operands)
    renames = (
        Op("Identity", (new,), (old,)).with_attrs(T=old.dtype)
        for new, old in zip(results, op.outputs, strict=True)
    )
    return [*ops, *renames]
