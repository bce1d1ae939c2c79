"""Candidate files, each scored in LiteRT as soon as it is made."""

import functools
import gzip
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tfspeed.experiment.budget import Budget, OutOfTime
from tfspeed.experiment.engine import rejecting_failures
from tfspeed.inference.data.examples import Examples, ExampleSplits
from tfspeed.inference.litert import flatbuffer
from tfspeed.inference.litert.runtime import Runner, rejecting_errors
from tfspeed.inference.scoring.scores import Scale
from tfspeed.inference.settings import CompressSettings
from tfspeed.inference.sources import SourceModel
from tfspeed.refusal import Refusal
from tfspeed.report.record import Decision

Made = TypeVar("Made")


@dataclass(frozen=True, eq=False)
class Candidate:
    trials: "ModelTrials" = field(repr=False)
    recipe: str
    content: bytes = field(repr=False)
    source: SourceModel  # what the file was converted from
    drops: tuple[float, ...]  # on the search's data
    detail: str = ""

    @property
    def fits(self) -> bool:
        return self.trials.scale.fits(self.drops)

    @property
    def name(self) -> str:
        return self.trials.prefix + self.recipe

    @functools.cached_property
    def gzipped(self) -> int:
        return len(gzip.compress(self.content, compresslevel=6))


@dataclass(eq=False)
class ModelTrials:
    """All that is tried on one model. Nothing here reads the final part of the data."""

    original: SourceModel
    parts: ExampleSplits
    scale: Scale
    settings: CompressSettings
    batch_size: int
    budget: Budget
    scratch: Path
    show: Callable[[str], None]
    input_ranges: Mapping[int, tuple[float, float]]  # of the inputs that hold 8-bit pixels, by place
    prefix: str = ""  # names the model, where there are several
    candidates: list[Candidate] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)

    def runner(self, content: bytes) -> Runner:
        with rejecting_errors():
            return Runner(content, self.parts.search.x, self.batch_size, self.settings.threads)

    def outputs(self, content: bytes, examples: Examples) -> list[np.ndarray]:
        with rejecting_errors():
            outputs = self.runner(content).predict(examples.x)
        if not all(np.isfinite(output).all() for output in outputs):
            raise Refusal("not-finite", "the file gives NaN or infinity")
        return outputs

    def drops(self, content: bytes) -> tuple[float, ...]:
        return self.scale.drops(self.outputs(content, self.parts.search))

    def add(self, recipe: str, source: SourceModel, content: bytes, detail: str = "") -> Candidate:
        content = flatbuffer.finished(content)
        self.candidates.append(Candidate(self, recipe, content, source, self.drops(content), detail))
        return self.candidates[-1]

    def attempt(
        self, recipe: str, source: SourceModel, make: Callable[..., bytes], *arguments: Any, detail: str = ""
    ) -> Candidate | None:
        return self.guarded(recipe, lambda: self.add(recipe, source, make(*arguments), detail))

    def guarded(self, recipe: str, work: Callable[[], Made]) -> Made | None:
        """One recipe's failure is a line of the report, and the search goes on."""
        self.show(self.prefix + recipe)
        try:
            self.budget.check()
            with rejecting_failures():
                return work()
        except OutOfTime:
            self.decline(recipe, "out-of-time", "the budget of time was spent")
        except Refusal as rejection:
            self.decisions.append(Decision(self.prefix + recipe, "rejected", rejection.code, str(rejection)))
        return None

    def decline(self, recipe: str, code: str, reason: str) -> None:
        self.decisions.append(Decision(self.prefix + recipe, "declined", code, reason))


def any_fits(candidates: Sequence[Candidate | None]) -> bool:
    return any(candidate is not None and candidate.fits for candidate in candidates)
