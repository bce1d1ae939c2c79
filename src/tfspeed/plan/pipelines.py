"""Define what a plan holds of each input pipeline, and how an entry finds its pipeline again."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

UP_TO = " up to "  # stands between a pass and the stage at which it ends


def _key(default: Any, meaning: str) -> Any:
    return field(
        default=default, metadata={"meaning": meaning, "choices": (), "least": 0, "most": float("inf")}
    )


@dataclass(frozen=True)
class PlannedCache:
    """Says where a cache cuts a map, so that the possible cuts need not be timed."""

    up_to: str = _key("", "")  # the last costly op that is kept
    example_bytes: int = _key(0, "")
    example_seconds: float = _key(0.0, "")


@dataclass(frozen=True)
class PlannedPipeline:
    """Holds the passes for one pipeline, and what tells that pipeline from the script's others."""

    read_by: str = _key("", "")
    stages: str = _key("", "")
    elements: str = _key("", "")
    passes: tuple[str, ...] = _key((), "applied in this order; with none, it stays as written")
    caches: tuple[PlannedCache, ...] = _key((), "")
    search_above: int = _key(0, "search again if a job reads more elements than this")
    found_with: tuple[str, ...] = _key((), "a run needs these words of --allow too")
    gain: float = _key(0.0, "as measured, with the input running alone")
    libraries: str = _key("", "")
    signature: str = _key("", "identifies the pipeline; without it, `stages` must match")

    @property
    def steps(self) -> list[tuple[str, str]]:
        """Each pass, with the stage at which it ends. That is empty for the pipeline's own end."""
        return [(name, end) for name, _, end in (each.partition(UP_TO) for each in self.passes)]


def entry_for(pipeline: PlannedPipeline, entries: Sequence[PlannedPipeline]) -> PlannedPipeline | None:
    """Return the entry for a pipeline. One of another reader serves only the very same code."""

    def fits(entry: PlannedPipeline) -> bool:
        same_reader, same_stages = entry.read_by in ("", pipeline.read_by), entry.stages == pipeline.stages
        if entry.signature == pipeline.signature:
            return same_reader or same_stages
        return same_reader and same_stages and not entry.signature

    def likeness(entry: PlannedPipeline) -> tuple[bool, ...]:
        names = ("read_by", "stages", "elements")
        return (*(getattr(entry, name) == getattr(pipeline, name) for name in names), bool(entry.passes))

    def differs_by_release(entry: PlannedPipeline) -> bool:
        # Another release may trace the same code to other ops.
        same_code = _outside(entry) == _outside(pipeline) and entry.elements == pipeline.elements
        return same_code and entry.libraries not in ("", pipeline.libraries)

    found = max(filter(fits, entries), key=likeness, default=None)
    return found or next(filter(differs_by_release, entries), None)


def merged(
    earlier: Iterable[PlannedPipeline], later: Iterable[PlannedPipeline]
) -> tuple[PlannedPipeline, ...]:
    """Return one entry for each pipeline. A later one replaces those for other versions of its code."""
    new: dict[object, PlannedPipeline] = {}
    for entry in later:
        key = _outside(entry), entry.signature, entry.elements
        if entry.passes or key not in new or not new[key].passes:
            new[key] = entry
    earlier = tuple(earlier)
    # `explain` saves one dataset at a time, so another with the same stages need not be an earlier version.
    edited = {_outside(each) for each in new.values() if each not in earlier and each.read_by != "optimize"}
    same_work = set(map(_work, new.values()))
    kept = (each for each in earlier if _outside(each) not in edited and _work(each) not in same_work)
    return (*kept, *new.values())


def _work(entry: PlannedPipeline) -> tuple[str, ...]:
    return entry.read_by, entry.signature or entry.stages, entry.elements


def _outside(entry: PlannedPipeline) -> tuple[str, str]:
    return entry.read_by, entry.stages
