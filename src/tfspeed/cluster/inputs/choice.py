"""Choose, for each input of a call, whether the workers make their own rows or the chief sends them."""

import contextlib
import functools
import itertools
import json
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from tfspeed.adapters.calls import ModelCall, has_batch_hooks, is_dataset
from tfspeed.autotune.choice import PipelineChoice
from tfspeed.cluster.files import folders
from tfspeed.cluster.inputs.array_rows import ArrayRows, require_worth_sharing
from tfspeed.cluster.inputs.cache_exchange import CacheExchange
from tfspeed.cluster.inputs.own_pipeline import OwnPipeline
from tfspeed.cluster.inputs.pipeline_rows import PipelineRows
from tfspeed.cluster.transport.team import Team
from tfspeed.compiler.compile import AppliedPass
from tfspeed.experiment import engine
from tfspeed.internals.data import outlines
from tfspeed.internals.data.side_tables import SideTable
from tfspeed.internals.distribute import trainer
from tfspeed.messages import say
from tfspeed.optimized.dataset import CompiledDataset
from tfspeed.place import Place, file_and_line
from tfspeed.refusal import Refusal
from tfspeed.report.parts.launch import InputPath
from tfspeed.settings import Settings

NAME = "own-rows"
_FEW_BATCHES = 2
_RACED = "; seeded draws in a parallel map, which were a race, come from each worker's own stream"
# For each of the script's datasets, what was made of it last and from which passes.
_pipelines: SideTable[tuple[str, OwnPipeline | Refusal]] = SideTable()


@dataclass(eq=False)
class InputChooser:
    """Gives Keras's iterators over epochs their data. All workers must make the same calls."""

    call: ModelCall  # with the chief's input as its search has left it
    team: Team
    settings: Settings
    joined: int = 1  # how many batches of a training pipeline a recipe makes one
    is_served: bool = False  # the tf.data service makes the training batches
    paths: dict[str, InputPath] = field(default_factory=dict)  # by use
    _sources: list[PipelineRows | ArrayRows] = field(default_factory=list)

    def feed(self, epochs: Any, arguments: Mapping[str, Any], make_adapter: Callable[[], Any]) -> None:
        """Choose what `epochs` reads, which Keras has just made with these arguments."""
        if not self.team.links:
            return
        use = "validation" if self.paths else self.call.method
        dealt = trainer.source_of(epochs) if self.team.is_chief else itertools.repeat(None)
        try:
            source = self._own_rows(use, epochs, arguments, make_adapter, dealt)
        except Refusal as refusal:
            self.paths[use] = InputPath(
                use, False, refusal.code, refusal.reason, *file_and_line(refusal.place)
            )
            trainer.set_source(epochs, dealt)
        else:
            self._sources.append(source)
            trainer.set_source(epochs, source)

    @contextlib.contextmanager
    def reading_alone(self, needs_batches: bool) -> Iterator[None]:
        """Let the chief read by itself. The others take up its place afterwards."""
        for source in self._sources:
            source.alone = needs_batches
        try:
            yield
        finally:
            for source in self._sources:
                source.alone = None

    def raise_unread_error(self) -> None:
        """Raise, on the chief, the error of an example that the call has left in a shuffle's buffer."""
        for source in self._sources:
            if isinstance(source, PipelineRows):
                source.raise_unread_error()

    def _own_rows(
        self, use: str, epochs: Any, arguments: Mapping[str, Any], make_adapter: Callable[[], Any], dealt: Any
    ) -> PipelineRows | ArrayRows:
        name = "validation_data" if use == "validation" else "x"
        dataset = _first(self.call.original_arguments.get(name))
        proposed = (
            self._attempt(lambda: self._proposal(name, dataset, epochs)) if self.team.is_chief else None
        )
        refusal, passes = self.team.broadcast("the input", proposed and [_encoded(proposed[0]), proposed[1]])[
            0
        ]
        if refusal is not None:
            raise _decoded(refusal)
        if passes is None:
            rows = self._agreed(lambda: self._arrays(make_adapter()), "arrays")
            self.paths[use] = InputPath(use, True, "same-arrays", "each worker has the same arrays")
            return rows
        checks_files = not self.team.agree("the view of the files", _view_of_files())
        weights, steps = arguments.get("class_weight"), arguments.get("steps_per_epoch")
        # A script may give its callbacks to one worker alone.
        has_hooks = has_batch_hooks(self.call.original_arguments.get("callbacks"))
        may_be_stopped = not self.team.agree("the callbacks", has_hooks) or has_hooks
        pipeline = self._agreed(
            lambda: self._pipeline(dataset, passes, checks_files, steps, may_be_stopped),
            "stages or constants",
            repr(weights),
        )
        reason = "its costly work is done for each row alone" + _RACED * pipeline.division.has_own_streams
        self.paths[use] = InputPath(use, True, "divisible", reason)
        joined, failed = self.joined if use == "fit" else 1, functools.partial(self._note_failure, use)
        caches = CacheExchange.of(pipeline.caches, self.team, shares_files=not checks_files)
        weighting = trainer.class_weighting(weights)
        return PipelineRows(pipeline, self.team, caches, dealt, joined, weighting, failed)

    def _proposal(self, name: str, dataset: Any, epochs: Any) -> Any:
        """Return the passes that the chief's search has kept, or None for arrays, or raise a Refusal."""
        if NAME in self.settings.skip:
            raise Refusal("skipped", f"--skip names {NAME}")
        if not is_dataset(dataset):
            require_worth_sharing(epochs.data_adapter, self.team.task.local_size)
            return None
        if self.is_served and name == "x":
            raise Refusal("not-portable", "the tf.data service makes its batches")
        if outlines.most_elements(dataset) <= _FEW_BATCHES:
            raise Refusal("light", "it has too few batches to repay compiling it for each worker")
        chosen = _first(self.call.arguments.get(name))
        steps = chosen.compilation.steps if isinstance(chosen, CompiledDataset) else ()
        choice = PipelineChoice(tuple((step.name, step.end, dict(step.surveys)) for step in steps))
        return msgspec.to_builtins(choice, str_keys=True)

    def _arrays(self, adapter: Any) -> ArrayRows:
        if not self.team.is_chief:
            require_worth_sharing(adapter, self.team.task.local_size)
        return ArrayRows.of(adapter, self.team)

    def _pipeline(
        self, dataset: Any, passes: Any, checks_files: bool, steps: int | None, may_be_stopped: bool
    ) -> OwnPipeline:
        if not is_dataset(dataset):
            raise Refusal("not-a-dataset", "its input is no pipeline")
        may_stop = bool(steps and steps < outlines.most_elements(dataset))
        key = json.dumps([passes, checks_files, may_stop, may_be_stopped])
        known, made = _pipelines.get(dataset) or (None, None)
        if known != key and not (isinstance(made, OwnPipeline) and made.failure):
            kept = [
                AppliedPass(*each) for each in msgspec.convert(passes, PipelineChoice, str_keys=True).passes
            ]
            refusal, made = self._attempt(
                lambda: OwnPipeline(
                    dataset, kept, self.settings, self.team.task, checks_files, may_stop, may_be_stopped
                )
            )
            made = _pipelines.set(dataset, (key, refusal or made))[1]
        if isinstance(made, Refusal):
            raise made.at(made.place)
        assert made is not None
        if made.failure is not None:
            raise Refusal("other-data", made.failure)
        return made

    @staticmethod
    def _attempt(make: Callable[[], Any]) -> tuple[Refusal | None, Any]:
        try:
            with engine.rejecting_failures():
                return None, make()
        except Refusal as refusal:
            return refusal.at(refusal.place), None

    def _agreed(self, make: Callable[[], Any], what: str, setting: str = "") -> Any:
        """Return what this worker makes, if all make the same, or else raise a Refusal on all."""
        refusal, made = self._attempt(make)
        own = [_encoded(refusal), None if refusal else json.dumps([made.identity, setting])]
        everyones, verdict = [each for each, _ in self.team.gather("the input", own)], None
        for rank, (objection, identity) in enumerate(everyones):
            if objection is not None:
                verdict = verdict or [
                    objection[0],
                    f"on worker {rank}, " * bool(rank) + objection[1],
                    objection[2],
                ]
            elif verdict is None and identity != everyones[0][1]:
                reason = f"worker {rank} has other {what} than worker 0"
                verdict = _encoded(Refusal("other-data", reason))
                self._warn(reason)
        if (verdict := self.team.broadcast("the input", verdict)[0]) is not None:
            raise _decoded(verdict)
        return made

    def _note_failure(self, use: str, reason: str) -> None:
        self.paths[use] = InputPath(use, False, "other-data", reason)
        self._warn(reason)

    def _warn(self, reason: str) -> None:
        if self.team.is_chief:
            say(
                f"{reason}. Worker 0 makes all batches from here on, so the training is the same, but more "
                "workers do not speed up its input. Give every worker the same data under the same names."
            )


def _first(data: Any) -> Any:
    """Return the inputs among validation data, which may be a tuple of one dataset."""
    return data[0] if isinstance(data, tuple) and len(data) == 1 else data


def _view_of_files() -> list[Any]:
    """Return what two processes have in common only if every name means the same file to both."""
    try:
        places = [os.stat(path) for path in ("/proc/self/ns/mnt", "/", ".")]
    except OSError:
        return [folders.kernel(), os.getpid()]
    return [folders.kernel(), [[place.st_dev, place.st_ino] for place in places]]


def _encoded(refusal: Refusal | None) -> list[Any] | None:
    if refusal is None:
        return None
    return [refusal.code, refusal.reason, refusal.place and file_and_line(refusal.place)]


def _decoded(refusal: list[Any]) -> Refusal:
    code, reason, place = refusal
    return Refusal(code, reason, place and Place(*place))
