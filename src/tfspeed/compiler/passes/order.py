"""The passes in the order in which they are tried, and their application to a whole pipeline."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from tfspeed.compiler.analysis.access_pattern import AccessPattern
from tfspeed.compiler.analysis.barriers import segment
from tfspeed.compiler.analysis.facts import Facts, analyse
from tfspeed.compiler.ir.ops import DOUBTFUL
from tfspeed.compiler.ir.stages import Filter, Map, Stage, substitute, tagged, walk
from tfspeed.compiler.passes.batching.batch_map import batch_map
from tfspeed.compiler.passes.batching.chunk_map import chunk_map, rejoined
from tfspeed.compiler.passes.batching.gather_rows import gather_rows
from tfspeed.compiler.passes.batching.gather_windows import gather_windows
from tfspeed.compiler.passes.batching.hoist_map import hoist_map
from tfspeed.compiler.passes.batching.unbatch_map import unbatch_map
from tfspeed.compiler.passes.caching.cache import cache
from tfspeed.compiler.passes.caching.cache_generator import cache_generator
from tfspeed.compiler.passes.concurrency import buffers
from tfspeed.compiler.passes.concurrency.parallel_map import parallel_decode, parallel_map
from tfspeed.compiler.passes.concurrency.parallel_read import parallel_read
from tfspeed.compiler.passes.concurrency.prefetch import prefetch, read_ahead
from tfspeed.compiler.passes.concurrency.python_workers import python_workers
from tfspeed.compiler.passes.concurrency.reorder import reorder
from tfspeed.compiler.passes.fusion import direct_calls
from tfspeed.compiler.passes.fusion.fuse import fuse
from tfspeed.compiler.passes.fusion.merge_maps import merge_maps
from tfspeed.compiler.passes.pruning.count_up import count_up
from tfspeed.compiler.passes.pruning.crop_jpeg import crop_jpeg
from tfspeed.compiler.passes.pruning.drop_unused import drop_unused
from tfspeed.compiler.passes.pruning.hoist_filter import hoist_filter
from tfspeed.compiler.passes.pruning.move_crop import move_crop
from tfspeed.compiler.passes.pruning.shuffle_small import shuffle_small
from tfspeed.compiler.rewriting import other_fusions
from tfspeed.compiler.rewriting.proposal import Pass, Rewrite
from tfspeed.experiment.engine import Move
from tfspeed.refusal import Refusal

# These take work away, and seldom fail to pay.
_SAVING: tuple[tuple[Move, Pass], ...] = (
    (Move("hoist-map", preparatory=True), hoist_map),
    (Move("gather-windows", preparatory=True), gather_windows),
    (Move("count-up", preparatory=True), count_up),
    (Move("hoist-filter", preparatory=True), hoist_filter),
    (Move("drop-unused", preparatory=True), drop_unused),
    (Move("move-crop", preparatory=True), move_crop),
    (Move("unbatch-map", preparatory=True), unbatch_map),
    (Move("cache", stepping_stone=True), cache),
    (Move("parallel-decode", stepping_stone=True), parallel_decode),
    (Move("crop-jpeg", stepping_stone=True), crop_jpeg),
    (Move("cache-generator", stepping_stone=True), cache_generator),
    (Move("chunk-map", stepping_stone=True), chunk_map),
    (Move("batch-map", stepping_stone=True), batch_map),
    (Move("gather-rows", stepping_stone=True), gather_rows),
)
_ORDER: tuple[tuple[Move, Pass], ...] = (
    *_SAVING,
    (Move("shuffle-small", preparatory=True), shuffle_small),
    (Move("merge-maps", stepping_stone=True), merge_maps),
    (Move("fuse", stepping_stone=True), fuse),
    (Move("parallel-map"), parallel_map),
    (Move("python-workers"), python_workers),
    (Move("parallel-read"), parallel_read),
    (Move("reorder"), reorder),
    (Move("read-ahead", once=True), read_ahead),
    (Move("prefetch", once=True), prefetch),
)
MOVES = tuple(move for move, _ in _ORDER)
SAVING_MOVES = frozenset(move for move, _ in _SAVING)
_PASSES: Mapping[str, Pass] = {move.name: function for move, function in _ORDER}
_DOUBTFUL = Refusal("rounding", "the form in which TensorFlow runs its arithmetic cannot be told")


@dataclass(frozen=True)
class Applied:
    root: Stage
    rewrites: tuple[Rewrite, ...]
    refusals: tuple[Refusal, ...]


def apply_pass(
    name: str,
    root: Stage,
    access: AccessPattern,
    end: int | None = None,
    observed: Mapping[Stage, object] | None = None,
) -> Applied:
    """Apply a pass wherever it fits in the segment that ends at the tag `end`, by default the last one."""
    rewrites, refusals = [], []
    known = {function for stage in walk(root) for function in stage.functions.values()}
    facts = replace(analyse(root, access), observed=observed or {})
    # From the end backwards: a rewrite leaves what it reads as it is, and its own stages are not visited.
    for stage in list(segment(root if end is None else tagged(root, end))):
        if stage not in facts.downstream:
            continue
        for proposal in _PASSES[name](stage, facts):
            if isinstance(proposal, Refusal):
                refusals.append(proposal)
            elif _changes_doubtful_ops(stage, proposal.new, facts):
                refusals.append(_DOUBTFUL.at(proposal.place))
            elif why := other_fusions.why_not(root, stage, proposal.new, facts):
                refusals.append(why.at(proposal.place))
            else:
                rewrites.append(proposal)
                root = substitute(root, stage, proposal.new)
                facts = replace(analyse(root, access), observed=observed or {})
    # tf.distribute splits the batches of a rebatch between replicas in another way.
    if rewrites and not access.distributed:
        for stage in list(walk(root)):
            if (joined := rejoined(stage)) is not None:
                root = substitute(root, stage, joined)
    if rewrites:
        root = buffers.within_budget(root, access.memory)
        ours = {
            stage for stage in walk(root) if stage.direct or not known.issuperset(stage.functions.values())
        }
        root = direct_calls.settled(root, ours, analyse(root, access))
    return Applied(root, tuple(rewrites), tuple(refusals))


def _changes_doubtful_ops(old: Stage, new: Stage, facts: Facts) -> bool:
    """Such ops keep their bits only in the function that TensorFlow was given."""
    kept = {function for stage in walk(new) for function in stage.functions.values()}
    for stage in walk(old):
        for function in set(stage.functions.values()) - kept:
            if doubtful := [op for op in function.all_ops() if DOUBTFUL in op.attrs]:
                if not isinstance(stage, Map | Filter):
                    return True
                if not all(map(facts.precision.of(function, stage.source, stage).allow, doubtful)):
                    return True
    return False
