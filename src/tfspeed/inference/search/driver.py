"""Run one `compress` from end to end: prepare the models, make candidate files, select one, and report."""

import itertools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tfspeed.experiment.budget import Budget
from tfspeed.inference.data.preparation import prepare_models
from tfspeed.inference.scoring.metrics import Scorer, choose_metrics, make_scorer
from tfspeed.inference.search.candidates import add_candidates
from tfspeed.inference.search.model_search import Candidate, ModelSearch
from tfspeed.inference.search.selection import select
from tfspeed.inference.search.serving import time_serving
from tfspeed.inference.settings import CompressSettings
from tfspeed.inference.source_model import batch_at
from tfspeed.report.parts.compress import Compression, Metric
from tfspeed.report.record import Report

_USUAL_STEPS = 12  # of the progress bar, for each model


def run_search(
    models: Any,
    data: Any,
    train_data: Any,
    settings: CompressSettings,
    scratch: Path,
    progress: Callable[[str, float], None],
) -> tuple[Candidate, Report]:
    """Return the file to deliver and its report. Of several models, the best one's score is the reference."""
    progress("reading the model and the data", 0)
    prepared, notes = prepare_models(models, data, train_data, settings)
    budget, steps = Budget(math.inf if settings.budget is None else settings.budget), itertools.count()

    def show(doing: str) -> None:
        done = next(steps)  # how many there will be is not known
        progress(doing, done / (done + _USUAL_STEPS * len(prepared)))

    first, labels = prepared[0], prepared[0].splits.search.y
    metrics = choose_metrics(first.source, labels, first.search_outputs, settings)
    scorers = [make_scorer(metrics, labels, model.search_outputs, settings) for model in prepared]
    sign = 1 if metrics[0].higher_is_better else -1
    best = max(range(len(prepared)), key=lambda number: sign * scorers[number].values[0])

    searches = [
        ModelSearch(model, scorers[best], settings, budget, scratch, show, len(prepared) > 1)
        for model in prepared
    ]
    # The originals come first, so that one that LiteRT cannot run is refused before any time is spent.
    originals = [search.add_original() for search in searches]
    for search, original in zip(searches, originals, strict=True):
        add_candidates(search, original)

    show("timing the files")
    reference = prepared[best]
    final_outputs = reference.source.predict(reference.splits.final.x)
    final = make_scorer(metrics, first.splits.final.y, final_outputs, settings)
    candidates = [candidate for search in searches for candidate in search.candidates]
    selection = select(candidates, searches[best].candidates[0], final, settings)

    search, serving = selection.chosen.search, None
    model = search.model
    if settings.serving:
        batch = batch_at(model.splits.search.x, 0, model.batch_size)
        serving = search.attempt(
            "serving from TensorFlow", lambda: time_serving(model.source, batch, settings.threads, scratch)
        )
    record = Compression(
        goal=settings.goal,
        met=selection.met,
        metrics=tuple(
            Metric(output, each.name, each.higher_is_better, each.is_share, value, settings.drop_from(value))
            for output, each, value in zip(reference.source.output_names, metrics, final.values, strict=True)
        ),
        max_size=settings.max_size,
        io_dtype=settings.io_dtype,
        batch_size=model.batch_size,
        threads=settings.threads,
        input_shapes=search.input_shapes,
        calibration_examples=len(model.splits.calibration),
        search_examples=len(model.splits.search),
        final_examples=len(model.splits.final),
        files=selection.files,
        serving=serving or (),
        notes=(*notes, *_notes_on_guessing(final)),
        missed=selection.missed,
        pixel_range=model.scaling.to if model.scaling else None,
    )
    not_made = [decision for search in searches for decision in search.decisions]
    return selection.chosen, Report().adding(record, decisions=selection.decisions + not_made)


def _notes_on_guessing(final: Scorer) -> Iterator[str]:
    """Warn of an accuracy near that of guessing, which any file would match."""
    for metric, value, output in zip(final.metrics, final.values, final.original, strict=True):
        classes = max((2, *output.shape[1:][-1:]))
        if "acc" in metric.name and metric.is_share and value < min(2 / classes, 0.55):
            yield (
                f"The original's {metric.name} is only {value:.1%}, near that of guessing. Check the "
                "labels, and that the inputs are scaled as for training (--pixel-range)."
            )
