"""Time every candidate, choose one, prove it on the final part of the data, and record it all."""

from collections.abc import Mapping, Sequence

from tfspeed.inference.litert import flatbuffer
from tfspeed.inference.litert.runtime import Runner, rejecting_errors
from tfspeed.inference.scoring import timing
from tfspeed.inference.scoring.scores import Scale
from tfspeed.inference.search.choice import best_of
from tfspeed.inference.search.trials import Candidate
from tfspeed.inference.settings import CompressSettings
from tfspeed.refusal import Refusal
from tfspeed.report.parts.compress import File, Latency, Score
from tfspeed.report.record import Decision

Why = tuple[str, str]  # a code and a reason


def judge(
    candidates: Sequence[Candidate], baseline: Candidate, final: Scale, settings: CompressSettings
) -> tuple[Candidate, bool, tuple[str, ...], tuple[File, ...], list[Decision]]:
    """The file to deliver, whether it is what was asked for, the limits it misses, and the records."""
    runners = {candidate: candidate.trials.runner(candidate.content) for candidate in candidates}
    calls = {candidate: runner.time_one_call for candidate, runner in runners.items()}
    latency = dict(zip(calls, timing.latencies(list(calls.values())), strict=True))
    scores = {candidate: _scores(candidate, final) for candidate in candidates}

    # The final part only ever vetoes: it is not consulted until a file has been chosen without it.
    out = {c: why for c in candidates if (why := _unwanted(c, runners[c], settings))}
    chosen = None
    while chosen is None and (left := [candidate for candidate in candidates if candidate not in out]):
        chosen = best_of(left, settings.goal, calls)
        if not _holds(scores[chosen], final):
            out[chosen], chosen = ("not-confirmed", "over the budget on the final examples"), None
    is_compressed = (
        chosen is not baseline
        or baseline.source.is_rounded
        or any(c not in out and _holds(scores[c], final) and c.recipe != baseline.recipe for c in candidates)
    )
    is_met = chosen is not None and is_compressed
    if chosen is None:
        too_large = [c for c, (code, _) in out.items() if code == "too-large" and _holds(scores[c], final)]
        chosen = min(too_large, key=lambda c: len(c.content), default=baseline)

    listed = [candidate for candidate in candidates if scores[candidate]]
    costs = {c: (*(s.drop for s in scores[c]), len(c.content), latency[c].median) for c in listed}
    files = tuple(
        File(
            model=c.trials.original.name,
            recipe=c.recipe,
            detail=c.detail,
            scores=scores[c],
            search_drops=c.drops,
            fits=c.fits and _holds(scores[c], final),
            bytes=len(c.content),
            gzipped_bytes=c.gzipped,
            latency=latency[c],
            parameters=c.source.parameters,
            multiply_adds=_an_example(c, runners[c]),
            on_front=not any(_beats(other, costs[c]) for other in costs.values()),
            chosen=c is chosen,
            baseline=c is baseline,
        )
        for c in listed
    )
    limits = {
        "max_drop": chosen.fits and _holds(scores[chosen], final),
        "max_size": settings.max_size is None or len(chosen.content) <= settings.max_size,
        "io_dtype": settings.io_dtype is None or runners[chosen].has_integer_ends,
    }
    missed = tuple(name for name, is_kept in limits.items() if not is_kept)
    decisions = [_decision(c, chosen, baseline, out, latency, settings) for c in candidates]
    return chosen, is_met, missed, files, decisions


def _scores(candidate: Candidate, final: Scale) -> tuple[Score, ...]:
    """None at all if the file fails on these examples."""
    try:
        return final.scores(candidate.trials.outputs(candidate.content, candidate.trials.parts.final))
    except Refusal:
        return ()


def _holds(scores: tuple[Score, ...], final: Scale) -> bool:
    return bool(scores) and final.fits([score.drop for score in scores])


def _unwanted(candidate: Candidate, runner: Runner, settings: CompressSettings) -> Why | None:
    if not candidate.fits:
        return "over-budget", "on the search's examples"
    if settings.io_dtype is not None and not runner.has_integer_ends:
        return "other-dtypes", f"its inputs and outputs are not {settings.io_dtype}"
    if settings.max_size is not None and len(candidate.content) > settings.max_size:
        return "too-large", f"it is above {settings.max_size:,} bytes"
    return None


def _an_example(candidate: Candidate, runner: Runner) -> int | None:
    try:
        with rejecting_errors():
            total = flatbuffer.multiply_adds(candidate.content, runner.tensor_shapes)
    except Refusal:  # it runs only with XNNPACK
        return None
    return total and total // runner.batch_size


def _beats(one: Sequence[float], other: Sequence[float]) -> bool:
    return one != other and all(a <= b for a, b in zip(one, other, strict=True))


def _decision(
    candidate: Candidate,
    chosen: Candidate,
    baseline: Candidate,
    out: Mapping[Candidate, Why],
    latency: Mapping[Candidate, Latency],
    settings: CompressSettings,
) -> Decision:
    gain = latency[baseline].median / latency[candidate].median
    by_size = settings.goal == "size"
    if candidate is chosen and candidate in out:
        return Decision(candidate.name, "kept", "fallback", "no file meets all that was asked", gain=gain)
    if candidate is chosen:
        word = "smallest" if by_size else "fastest"
        return Decision(candidate.name, "kept", word, f"the {word} file that fits", gain=gain)
    lost = ("not-smaller", "than the one kept") if by_size else ("not-faster", "than the one kept")
    return Decision(candidate.name, "rejected", *out.get(candidate, lost), gain=gain)
