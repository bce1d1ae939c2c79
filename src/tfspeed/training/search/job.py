"""Define what a search knows of the training, and how it asks for trials. Imports no TensorFlow."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from tfspeed.place import Place
from tfspeed.plan.settings import Origin
from tfspeed.report.entries import PipelineRecord
from tfspeed.training.search.moves import FitFacts

# The input as the script wrote it, as it is read under tfspeed, and one batch that is held in memory.
InputVersion = Literal["written", "real", "resident"]
# Calls a method of a TrialRunner in a process with these settings: run_trial(process, "method", *arguments).
RunTrial = Callable[..., Any]


@dataclass(frozen=True)
class TuningJob:
    """Describes the `fit` that is tuned, to a search that may be in another process."""

    facts: FitFacts
    origin: Origin
    place: Place | None
    epochs: int
    first_step_seconds: float
    rewritten: bool = False  # whether its input has been rewritten
    adaptive: bool = True  # whether its optimizer is adaptive, as Adam is and SGD is not
    pipelines: tuple[PipelineRecord, ...] = ()

    @property
    def caches(self) -> bool:
        """Whether the rewritten input has a cache."""
        decisions = (each for record in self.pipelines if record.use == "fit" for each in record.decisions)
        return any((each.rewrite, each.outcome) == ("cache", "kept") for each in decisions)

    @property
    def steps(self) -> int:
        """The steps of the whole training; 0 if that is not known."""
        return self.epochs * self.origin.batches


@dataclass(frozen=True)
class TrainingResult:
    """Holds the time and the validation metrics of one whole training."""

    seconds: float
    epochs: tuple[Mapping[str, float], ...] = field(default=(), repr=False)  # each one's validation metrics
    final: Mapping[str, float] = field(default_factory=dict)
