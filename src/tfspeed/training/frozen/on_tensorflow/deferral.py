"""Take the work on a model's input out of its pipeline, so that it is done only for examples not seen before.

`shuffle | map(read, decode, flip) | batch` becomes `shuffle | map(draw) | batch`, which gives *keys*: file
names, records, draws. The order, the draws and the labels come from the pipeline as they did.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import tensorflow as tf

from tfspeed.compiler.analysis.barriers import is_cache
from tfspeed.compiler.ir import Batch, Effect, Function, Kind, Map, Op, Stage, Trait, Value, edit, families
from tfspeed.compiler.ir.effects import calls_python, effect_of
from tfspeed.compiler.ir.stages import with_function
from tfspeed.compiler.rewriting.chain import composed
from tfspeed.internals.data import datasets
from tfspeed.refusal import Refusal
from tfspeed.training.frozen.on_tensorflow.row_rules import TensorFlowOps

_DRAWS = Effect.RANDOM | Effect.SEEDED | Effect.SEED_STATE
_ROUNDINGS = families.names("Round Rint Floor Ceil Sign")
# These hand on each element that they read, so no example that would have raised an error is spared.
_PASSED = (Kind.PREFETCH, Kind.OPTIONS, Kind.ASSERT_CARDINALITY, Kind.REPEAT, Kind.SHUFFLE, Kind.TAKE)


@dataclass(frozen=True)
class Deferral:
    """Holds a light pipeline, and the work that makes the wanted parts of the original's element from it."""

    light: Stage
    others: dict[int, int]  # the position in the light element of each part that is not deferred
    keys: list[int]  # the positions in it of the arguments of `work`
    work: Function  # on one example; its results are the wanted parts, in their order
    finish: Function | None = None  # on any number of stacked results of `work`


def defer(root: Stage, wanted: Sequence[int]) -> Deferral | None:
    """Return the pipeline without the work on the flat parts at `wanted`, or None if it has none to spare."""
    found = _of_batches(root, wanted)
    return found if found is not None and (found.work.ops or found.finish) else None


def _of_batches(stage: Stage, wanted: Sequence[int]) -> Deferral | None:
    if type(stage) is Batch:
        inner = _of_examples(stage.source, wanted)
        parts = datasets.flat_specs(inner.light.spec)
        if not all(_can_be_key(parts[position]) for position in inner.keys):
            return None
        rows = tf.TensorShape([stage.size if stage.drops_remainder else None])
        spec = tuple(tf.TensorSpec(rows.concatenate(part.shape), part.dtype) for part in parts)
        return replace(inner, light=replace(stage, inputs=(inner.light,), spec=spec))
    if stage.kind in _PASSED and stage.inputs:
        found = _of_batches(stage.source, wanted)
        return found and replace(found, light=stage.reading(found.light))
    if not isinstance(stage, Map):
        return None
    cut = _MapCut.of(stage.function, wanted)
    if cut.carried or not cut.passed or (found := _of_batches(stage.source, cut.passed)) is None:
        return None
    tail, rows = cut.tail, range(len(cut.passed))
    if not all(value.shape.rank for value in tail.arguments):
        return None
    if (rewritten := TensorFlowOps(tail.arguments[0].shape[0], {}).for_any_rows(tail, rows)) is None:
        return None
    finish = rewritten[0] if found.finish is None else composed([found.finish, rewritten[0]])
    return replace(cut.after(stage, found), work=found.work, finish=finish)


def _of_examples(stage: Stage, wanted: Sequence[int]) -> Deferral:
    parts = datasets.flat_specs(stage.spec)
    if wanted and stage.kind in _PASSED and stage.inputs:
        found = _of_examples(stage.source, wanted)
        return replace(found, light=stage if found.light is stage.source else stage.reading(found.light))
    if wanted and stage.kind is Kind.ZIP and stage.inputs:
        return _of_zip(stage, wanted)
    if wanted and isinstance(stage, Map) and (cut := _MapCut.of(stage.function, wanted)).is_of_use:
        found = _of_examples(stage.source, cut.passed)
        keys = [Value(value.dtype, value.shape) for value in cut.carried]
        ops, results = edit.applied(cut.tail, [*found.work.results, *keys])
        work = Function((*found.work.arguments, *keys), (*found.work.ops, *ops), results)
        return replace(cut.after(stage, found), work=work)
    keys = [Value(parts[position].dtype, parts[position].shape) for position in wanted]
    others = {position: position for position in range(len(parts)) if position not in wanted}
    return Deferral(stage, others, list(wanted), Function(tuple(keys), (), tuple(keys)))


def _of_zip(stage: Stage, wanted: Sequence[int]) -> Deferral:
    start, spec, branches = 0, list[tf.TensorSpec](), []
    others, keys, made = dict[int, int](), list[int](), dict[int, Value]()
    for source in stage.inputs:
        width = len(datasets.flat_specs(source.spec))
        own = [position for position in wanted if start <= position < start + width]
        branches.append(found := _of_examples(source, [position - start for position in own]))
        others |= {start + old: len(spec) + new for old, new in found.others.items()}
        keys += [len(spec) + position for position in found.keys]
        made.update(zip(own, found.work.results, strict=True))
        start, spec = start + width, spec + datasets.flat_specs(found.light.spec)
    inputs, works = tuple(found.light for found in branches), [found.work for found in branches]
    arguments, ops = (v for work in works for v in work.arguments), (op for work in works for op in work.ops)
    work = Function(tuple(arguments), tuple(ops), tuple(made[position] for position in wanted))
    light = stage if inputs == stage.inputs else replace(stage, inputs=inputs, spec=tuple(spec))
    return Deferral(light, others, keys, work)


def _can_be_key(spec: tf.TensorSpec) -> bool:
    return bool(spec.shape.num_elements()) and spec.dtype not in (tf.variant, tf.resource)


@dataclass(frozen=True)
class _MapCut:
    """Divides a map into a head, which stays in the pipeline, and a tail, which is deferred."""

    function: Function
    wanted: Sequence[int]
    head: list[Op]
    passed: list[int]  # the arguments that only the tail reads, so that the work on them is deferred too
    carried: list[Value]  # what else it reads
    tail: Function  # of both

    @classmethod
    def of(cls, function: Function, wanted: Sequence[int]) -> "_MapCut":
        # A draw waits for the checks of an image's shape, which only decides which error comes first.
        checks = {op.done for op in function.ops if effect_of(op) is Effect.PURE}
        ops = [replace(op, after=op.after - checks) if effect_of(op) else op for op in function.ops]
        of_data, staying = set(function.arguments), []
        for op in ops:
            if reads_data := not of_data.isdisjoint(op.inputs):
                of_data.update(op.outputs)
            is_drawn = not reads_data and not all(value.given for value in op.inputs) and bool(op.outputs)
            staying += [op] * (is_drawn or not _can_be_deferred(op))
        # A file's name is how its contents are watched, so no work on it is deferred, in any map.
        stays = [op.inputs[0] for op in ops if op.type == "ReadFile"]
        stays += [value for position, value in enumerate(function.results) if position not in wanted]
        chosen = edit.ancestry(ops, staying, stays)
        head, tail = [op for op in ops if op in chosen], [op for op in ops if op not in chosen]
        results = [function.results[position] for position in wanted]
        read, held = edit.needed_from_outside(tail, results), edit.needed_from_outside(head, stays)
        passed = [at for at, value in enumerate(function.arguments) if value in read and value not in held]
        arguments = [function.arguments[position] for position in passed]
        carried = [value for value in read if value not in arguments]
        deferred = Function((*arguments, *carried), tuple(tail), tuple(results))
        return cls(function, wanted, head, passed, carried, deferred)

    @property
    def is_of_use(self) -> bool:
        return bool(self.tail.arguments) and all(_can_be_key(value.spec) for value in self.carried)

    def after(self, stage: Stage, source: Deferral) -> Deferral:
        """Return `source` with the head as its last stage, and with the carried values among its keys."""
        light = [Value(part.dtype, part.shape) for part in datasets.flat_specs(source.light.spec)]
        renames = {self.function.arguments[old]: light[new] for old, new in source.others.items()}
        results = self.function.results
        others = {at: renames.get(value, value) for at, value in enumerate(results) if at not in self.wanted}
        keys = [*(light[at] for at in source.keys), *(renames.get(value, value) for value in self.carried)]
        element, result = light, source.light
        if self.head or not {*others.values(), *keys} <= set(light):
            element = list(dict.fromkeys((*others.values(), *keys)))
            head = Function(
                tuple(light), tuple(edit.rewired(op, renames) for op in self.head), tuple(element)
            )
            result = with_function(stage, source.light, head)
        places = {old: element.index(value) for old, value in others.items()}
        return Deferral(result, places, list(map(element.index, keys)), source.work)


def _can_be_deferred(op: Op) -> bool:
    inner = {each.type for body in op.bodies for each in body.all_ops()}
    hides_files = inner & families.FILE_READS or {op.type, *inner} & families.DATASET_BUILDERS
    reads_a_fixed_name = op.type in families.FILE_READS and (op.type != "ReadFile" or op.inputs[0].given)
    return effect_of(op) is Effect.PURE and not (hides_files or reads_a_fixed_name or calls_python(op))


def why_always_new(stage: Stage) -> Refusal | None:
    """Return a refusal if a map mixes draws of many outcomes into its data. This only saves a vain try."""
    if is_cache(stage) or stage.has(Trait.CACHES):
        return None
    if isinstance(stage, Map) and _mixes_in_draws(stage.function):
        where = f" on line {stage.place.line}" if stage.place else ""
        return Refusal("not-repeatable", f"the random draws{where} give them new input in every epoch")
    return next(filter(None, map(why_always_new, stage.inputs)), None)


def _mixes_in_draws(function: Function) -> bool:
    of_data, rich = set(function.arguments), set[Value]()
    for op in function.ops:
        effect = effect_of(op)
        is_rich = bool(effect & _DRAWS and not effect & Effect.UNLISTED) or not rich.isdisjoint(op.inputs)
        if op.type in families.SHAPE_QUERIES:
            continue
        if not of_data.isdisjoint(op.inputs):
            if is_rich:
                return True
            of_data.update(op.outputs)
        elif is_rich and op.type not in _ROUNDINGS:
            # One integer is most often a choice among a few, as of a quarter turn.
            few = (v for v in op.outputs if v.dtype.is_bool or (v.dtype.is_integer and v.shape.rank == 0))
            rich |= set(op.outputs) - set(few)
    return False
