"""Apply a plan's passes to a pipeline. Nothing is timed, but legality and results are checked afresh."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import tensorflow as tf

from tfspeed.autotune.cache_survey import survey
from tfspeed.autotune.lengths import estimated_length
from tfspeed.autotune.pass_decisions import decisions_of
from tfspeed.autotune.plans import entries
from tfspeed.autotune.probe import Prober
from tfspeed.autotune.segment import Segment
from tfspeed.autotune.verify import Verifier
from tfspeed.compiler.analysis import barriers, buffers
from tfspeed.compiler.analysis.access_pattern import ASSUMED_EPOCHS, AccessPattern
from tfspeed.compiler.compile import CompiledPipeline
from tfspeed.compiler.frontend.lift import lift
from tfspeed.compiler.ir import Stage
from tfspeed.compiler.ir.stages import caches_in, walk
from tfspeed.experiment import engine
from tfspeed.experiment.decisions import REASONS, declined
from tfspeed.messages import say
from tfspeed.plan.pipelines import PlannedPipeline, entry_for
from tfspeed.refusal import Refusal
from tfspeed.report.entries import Decision
from tfspeed.runtime import memory
from tfspeed.settings import Settings

# Applying a plan is no search, so a small budget does not hold it back. This only ends a check that hangs.
SECONDS_TO_APPLY = 60.0

_say_once = functools.cache(say)  # A sweep builds one pipeline many times.


@dataclass(frozen=True)
class Applied:
    version: CompiledPipeline
    lowered: tf.data.Dataset | None  # None where nothing has changed
    decisions: tuple[Decision, ...]
    remarks: tuple[str, ...] = ()  # on what did not go as planned


def tell(settings: Settings, remark: str) -> None:
    _say_once(f"{settings.plan}: {remark}")


def is_planned(dataset: tf.data.Dataset, use: str, settings: Settings) -> bool:
    return entry_for(entries.identify(lift(dataset).root, use), settings.planned) is not None


def entry_to_follow(
    pipeline: PlannedPipeline, settings: Settings, elements: Callable[[], float | None]
) -> PlannedPipeline:
    """Return the plan's entry for a pipeline, or raise a Refusal that says why it must be searched."""
    if (entry := entry_for(pipeline, settings.planned)) is None:
        is_known = any(each.read_by == pipeline.read_by for each in settings.planned)
        raise _unplanned(pipeline, "has changed or is new" if is_known else "is not in the plan")
    if entry.search_above and not entry.passes and (elements() or 0) > entry.search_above:
        raise _unplanned(pipeline, "is read for much longer than when the plan was made")
    return entry


def _unplanned(pipeline: PlannedPipeline, why: str) -> Refusal:
    subject = f"the {pipeline.read_by} pipeline ({pipeline.stages})"
    return Refusal("not-planned", f"{subject} {why}, so it is searched as without a plan")


def follow_plan(
    written: CompiledPipeline, settings: Settings, access: AccessPattern, prober: Prober
) -> tuple[PlannedPipeline, Applied]:
    """Return the pipeline's entry and what it makes of the pipeline. Raise a Refusal if it cannot serve."""
    root = written.lifted.root
    pipeline = entries.identify(root, access.use)
    entry = entry_to_follow(
        pipeline, settings, lambda: entries.expected_elements(access, estimated_length(root, prober))
    )
    if entry.read_by in ("", access.use) and access.epochs == 1:
        # A plan has a cache only for data that came round again, as it does in a loop of one-epoch calls.
        access = replace(access, epochs=ASSUMED_EPOCHS, steps=None)
    try:
        applied = _apply(entry, written, settings, access, prober)
    except Refusal as refusal:
        raise _unplanned(pipeline, f"cannot take the plan's passes ({refusal.reason})") from None
    return entry, replace(applied, remarks=(*applied.remarks, *_on_memory(applied.version, access.use)))


def _apply(
    entry: PlannedPipeline, best: CompiledPipeline, settings: Settings, access: AccessPattern, prober: Prober
) -> Applied:
    root, lowered = best.lifted.root, None
    names, verifier = entries.stage_names(root), Verifier(root, prober)
    ends = {names[end.tag]: end for end in barriers.segment_ends(root)} | {"": root}
    skipped = settings.skip | ({"cache", "cache-generator"} if settings.cache is False else set())
    decisions: list[Decision] = []
    remarks: list[str] = []
    for place, group in itertools.groupby(entry.steps, key=lambda step: step[1]):
        wanted = [name for name, _ in group if name not in skipped]
        if place not in ends:
            known = ", ".join(sorted(ends.keys() - {""}))
            raise Refusal("not-planned", f"no pass can end at {place!r}, only at {known}")
        if not wanted:
            continue
        memory.require_room_to_search(buffers.largest_element_bytes(barriers.segment(ends[place])))
        measure = functools.partial(survey, planned=entry.caches)
        segment, done = Segment(access, prober, verifier, ends[place].tag, None, measure), len(best.steps)
        moves = [engine.Move(name) for name in wanted]
        trials = list(engine.together(segment, best, moves, prober.budget, is_timed=False))
        for trial in trials:
            if not trial.kept or trial.candidate is None:
                raise Refusal(trial.code, trial.reason or REASONS.get(trial.code, trial.code))
            best, lowered = trial.candidate, segment.lowered[trial.candidate]
        decisions += (replace(each, code="planned") for each in decisions_of(trials, {}, done))
        for name in wanted:
            if all(step.name != name for step in best.steps[done:]):
                why = _why_left_out(name, segment, ends[place], entry, settings)
                decisions.append(declined(name, why))
                # An entry of another reader is only borrowed: `evaluate` needs no cache.
                if entry.read_by in ("", access.use) or why.code != "read-once":
                    remarks.append(f"{name} is left out of the {access.use} pipeline: {why.reason}")
    return Applied(best, lowered, tuple(decisions), tuple(remarks))


def _why_left_out(
    name: str, segment: Segment, end: Stage, entry: PlannedPipeline, settings: Settings
) -> Refusal:
    refusal = next(iter(segment.refusals.get(name, ())), None)
    why = refusal or Refusal("not-planned", "it finds nothing to change", end.place)
    if why.code not in ("memory", "read-once") and (missing := set(entry.found_with) - settings.allow):
        hint = f"it was planned with --allow {','.join(sorted(missing))}, which a plan does not switch on"
        return Refusal(why.code, f"{why.reason}; {hint}" if refusal else hint, why.place)
    return why


def _on_memory(version: CompiledPipeline, use: str) -> Iterator[str]:
    is_counted = any(stage.length > 0 for stage in walk(version.lifted.root))
    for cache in dict.fromkeys(caches_in(version.root)):
        share = cache.room / max(cache.examples * cache.example_bytes, 1)
        if share < 1 and is_counted and cache.on_disk is None:
            yield f"only about {share:.0%} of the {use} pipeline's cache fits the memory budget here"
