"""Collect one model's candidate files, and score each in LiteRT as soon as it is made."""

import functools
import gzip
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tfspeed.experiment.budget import Budget, OutOfTime
from tfspeed.experiment.engine import rejecting_failures
from tfspeed.inference.data.examples import Examples
from tfspeed.inference.data.preparation import PreparedModel
from tfspeed.inference.litert import flatbuffer
from tfspeed.inference.litert.convert import Exported, Shapes, convert, convert_original, export
from tfspeed.inference.litert.runtime import Runner, rejecting_errors
from tfspeed.inference.scoring.metrics import Scorer
from tfspeed.inference.settings import CannotCompress, CompressSettings
from tfspeed.inference.source_model import SourceModel, as_source, outputs_agree
from tfspeed.refusal import Refusal
from tfspeed.report.entries import Decision

Made = TypeVar("Made")


@dataclass(frozen=True, eq=False)
class Candidate:
    """A LiteRT file that may be delivered."""

    search: "ModelSearch" = field(repr=False)
    recipe: str  # its name in the report, such as "narrowed to 50%, int8"
    content: bytes = field(repr=False)
    source: SourceModel  # what the file was converted from
    drops: tuple[float, ...]  # on the search split
    detail: str = ""

    @property
    def fits(self) -> bool:
        return self.search.scorer.fits(self.drops)

    @functools.cached_property
    def gzipped(self) -> int:
        return len(gzip.compress(self.content, compresslevel=6))


@dataclass(frozen=True)
class FloatModel:
    """The original, or a folded or pruned copy of it, from which quantized files are made."""

    prefix: str  # starts their recipes, as "narrowed to 50%, " does; empty for the original
    exported: Exported
    content: bytes  # its float32 file, with its tensors named after layers


@dataclass(eq=False)
class ModelSearch:
    """Holds one model's candidates, and why others were not made. It never reads the final split."""

    model: PreparedModel
    scorer: Scorer
    settings: CompressSettings
    budget: Budget
    scratch: Path
    show: Callable[[str], None]
    is_one_of_several: bool
    input_shapes: Shapes = ()  # of every file; `add_original` finds them
    candidates: list[Candidate] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)

    def add_original(self) -> FloatModel:
        """Add the model as it is. Whatever stops that would stop every other recipe, and is an error."""
        source, examples = self.model.source, self.model.splits.search
        recipe = "int8, quantization-aware" if source.is_quantization_aware else "float32"
        self.show(self.name_of(recipe))
        try:
            exported, content = convert_original(source, examples.x, self.model.batch_size, self.scratch)
            expected = [output[:200] for output in self.model.search_outputs]
            if source.is_quantization_aware:
                if self.settings.io_dtype:
                    content = convert(exported, "int8", self.settings.io_dtype)
            elif not outputs_agree(expected, self.predict(content, examples[:200])):
                raise Refusal(
                    "differs",
                    "its float32 file gives other results than the model. Either the converter has lost "
                    "something, or an example's result depends on chance, on its batch or on earlier calls",
                )
            self.add(recipe, source, content)
        except Refusal as refusal:
            raise CannotCompress(f"{source.name} cannot become a LiteRT file: {refusal}") from refusal
        self.input_shapes = exported.shapes
        return FloatModel("", exported, content)

    def export(self, rewritten: Any) -> Exported:
        """Export a Keras model that has the original's inputs."""
        source = as_source(self.model.source.name, rewritten, self.model.source.structure)
        return export(source, self.input_shapes, self.scratch)

    def float_model(self, name: str, rewritten: Any) -> FloatModel:
        exported = self.export(rewritten)
        return FloatModel(f"{name}, ", exported, convert(exported))

    def runner(self, content: bytes) -> Runner:
        with rejecting_errors():
            return Runner(content, self.model.splits.search.x, self.model.batch_size, self.settings.threads)

    def predict(self, content: bytes, examples: Examples) -> list[np.ndarray]:
        with rejecting_errors():
            outputs = self.runner(content).predict(examples.x)
        if not all(np.isfinite(output).all() for output in outputs):
            raise Refusal("not-finite", "the file gives NaN or infinity")
        return outputs

    def drops(self, content: bytes) -> tuple[float, ...]:
        return self.scorer.drops(self.predict(content, self.model.splits.search))

    def add(self, recipe: str, source: SourceModel, content: bytes, detail: str = "") -> Candidate:
        content = flatbuffer.with_signature_names(content)
        self.candidates.append(Candidate(self, recipe, content, source, self.drops(content), detail))
        return self.candidates[-1]

    def attempt(self, recipe: str, work: Callable[[], Made]) -> Made | None:
        """Return the result of `work`. If it fails or time is up, note that for the report instead."""
        self.show(self.name_of(recipe))
        try:
            self.budget.check()
            with rejecting_failures():
                return work()
        except OutOfTime:
            self.decline(recipe, "out-of-time", "the time budget ran out")
        except Refusal as refusal:
            self.decisions.append(Decision(self.name_of(recipe), "rejected", refusal.code, refusal.reason))
        return None

    def try_file(self, recipe: str, base: FloatModel, make: Callable[[], bytes], detail: str = "") -> bool:
        """Add the file that `make` derives from `base`, and return whether it was made and fits."""
        recipe, source = base.prefix + recipe, base.exported.source
        return bool(self.attempt(recipe, lambda: self.add(recipe, source, make(), detail).fits))

    def decline(self, recipe: str, code: str, reason: str) -> None:
        self.decisions.append(Decision(self.name_of(recipe), "declined", code, reason))

    def name_of(self, recipe: str) -> str:
        return f"{self.model.source.name}: {recipe}" if self.is_one_of_several else recipe
