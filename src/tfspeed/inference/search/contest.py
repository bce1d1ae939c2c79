"""One whole search: every model against the best model's score, then the verdict and its report."""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tfspeed.experiment.budget import Budget
from tfspeed.inference.data.pixels import WHITE, Range
from tfspeed.inference.errors import CannotCompress
from tfspeed.inference.litert.convert import convert, first_file
from tfspeed.inference.scoring.measures import measures_for
from tfspeed.inference.scoring.scores import Scale, scale_of
from tfspeed.inference.search.candidates import search
from tfspeed.inference.search.entrants import Entrant
from tfspeed.inference.search.recipes import Base
from tfspeed.inference.search.serving import serving_calls
from tfspeed.inference.search.trials import Candidate, ModelTrials
from tfspeed.inference.search.verdict import judge
from tfspeed.inference.settings import CompressSettings
from tfspeed.inference.sources import agree, batch_at
from tfspeed.refusal import Refusal
from tfspeed.report.parts.compress import Compression, Metric
from tfspeed.report.record import Report

_USUAL_STEPS = 12


def contest(
    entrants: Sequence[Entrant],
    notes: Sequence[str],
    settings: CompressSettings,
    metric: Any,
    higher_is_better: bool | None,
    serving: bool,
    scratch: Path,
    progress: Callable[[str, float], None],
) -> tuple[Candidate, Report]:
    budget, steps = Budget(settings.budget), itertools.count()

    def show(doing: str) -> None:
        done = next(steps)  # how many there will be is not known
        progress(doing, done / (done + _USUAL_STEPS * len(entrants)))

    first = entrants[0]
    measures = measures_for(first.source, first.parts.search.y, first.searched, metric, higher_is_better)
    scales = [scale_of(measures, first.parts.search.y, entrant.searched, settings) for entrant in entrants]
    sign = 1 if measures[0].higher_is_better else -1
    leader = max(range(len(entrants)), key=lambda number: sign * scales[number].values[0])

    all_trials = [
        ModelTrials(
            e.source,
            e.parts,
            scales[leader],
            settings,
            e.batch_size,
            budget,
            scratch,
            show,
            _ranges(e),
            prefix,
        )
        for e in entrants
        for prefix in [f"{e.source.name}: " if len(entrants) > 1 else ""]
    ]
    bases = [_own_file(trials, entrant) for trials, entrant in zip(all_trials, entrants, strict=True)]
    for trials, base in zip(all_trials, bases, strict=True):
        search(trials, base)

    show("timing the files")
    best = entrants[leader]
    final = scale_of(measures, first.parts.final.y, best.source.predict(best.parts.final.x), settings)
    candidates = [candidate for trials in all_trials for candidate in trials.candidates]
    chosen, is_met, missed, files, decisions = judge(
        candidates, all_trials[leader].candidates[0], final, settings
    )

    own, calls = chosen.trials, None
    if serving:
        batch = batch_at(own.parts.search.x, 0, own.batch_size)
        calls = own.guarded(
            "serving from TensorFlow", lambda: serving_calls(own.original, batch, settings.threads, scratch)
        )
    scaling = entrants[all_trials.index(own)].scaling
    record = Compression(
        goal=settings.goal,
        met=is_met,
        metrics=_metrics(final, best.source.output_names),
        max_size=settings.max_size,
        io_dtype=settings.io_dtype,
        batch_size=own.batch_size,
        threads=settings.threads,
        input_shapes=bases[all_trials.index(own)].exported.shapes,
        calibration_examples=len(own.parts.calibration),
        search_examples=len(own.parts.search),
        final_examples=len(own.parts.final),
        files=files,
        serving=calls or (),
        notes=(*notes, *_doubts(final)),
        missed=missed,
        pixel_range=scaling.to if scaling else None,
    )
    untried = [decision for trials in all_trials for decision in trials.decisions]
    return chosen, Report().adding(record, decisions=decisions + untried)


def _ranges(entrant: Entrant) -> dict[int, Range]:
    """With these, each of the 256 levels of a pixel has its own integer, however dark the calibration was."""
    scaling = entrant.scaling
    return (
        dict.fromkeys(scaling.pixels.inputs, scaling.to) if scaling and scaling.pixels.white == WHITE else {}
    )


def _own_file(trials: ModelTrials, entrant: Entrant) -> Base:
    """The model as it is. Whatever stops this stops every other recipe too."""
    source, parts = entrant.source, entrant.parts
    recipe = "int8, quantization-aware" if source.is_rounded else "float32"
    trials.show(trials.prefix + recipe)
    try:
        exported, content = first_file(source, parts.search.x, trials.batch_size, trials.scratch)
        if source.is_rounded and trials.settings.io_dtype:
            content = convert(exported, "int8", trials.settings.io_dtype)
        sample = parts.search[:200]
        expected = [output[: len(sample)] for output in entrant.searched]
        if not source.is_rounded and not agree(expected, trials.outputs(content, sample)):
            raise Refusal(
                "differs",
                "its float32 file gives other results than the model. Either the converter has lost "
                "something, or an example's result depends on chance, on its batch or on earlier calls",
            )
        trials.add(recipe, source, content)
    except Refusal as rejection:
        raise CannotCompress(f"{source.name} cannot become a LiteRT file: {rejection}") from rejection
    return Base("", exported, content)


def _metrics(final: Scale, outputs: Sequence[str]) -> tuple[Metric, ...]:
    return tuple(
        Metric(
            outputs[measure.output], measure.name, measure.higher_is_better, measure.is_share, value, allowed
        )
        for measure, value, allowed in zip(final.measures, final.values, final.allowed, strict=True)
    )


def _doubts(final: Scale) -> list[str]:
    """Any file is as good as a model that is only guessing."""
    doubts = []
    for measure, value in zip(final.measures, final.values, strict=True):
        classes = max((2, *final.original[measure.output].shape[1:][-1:]))
        if "acc" in measure.name and measure.is_share and value < min(2 / classes, 0.55):
            doubts.append(
                f"The original's {measure.name} is only {value:.1%}, near that of guessing. Check the "
                "labels, and that the inputs are scaled as for training (--pixel-range)."
            )
    return doubts
