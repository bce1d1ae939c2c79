"""Watch a script from its first import of TensorFlow to its end, and then report."""

import atexit
import functools
import importlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

# Imported before the script runs, whose folder may hold modules with the names of our dependencies.
import tfspeed.experiment.remembered  # noqa: F401
from tfspeed.adapters.calls import Participant
from tfspeed.internals.imports import after_import
from tfspeed.report.outputs import Outputs
from tfspeed.report.record import Report
from tfspeed.session import gc_pause, hooks
from tfspeed.session.chain import CallChain, as_ours
from tfspeed.session.input_optimizer import InputOptimizer
from tfspeed.session.observer import Observer
from tfspeed.settings import Settings


@dataclass(eq=False)
class Session:
    chain: CallChain
    outputs: Outputs
    process: int = field(default_factory=os.getpid)

    @functools.cached_property
    def report(self) -> Report:
        report = Report()
        for participant in self.chain.participants:
            with self.chain.guard():
                report = as_ours(participant.contribute, report)
        return report

    def finish(self) -> bool:
        """Whether the report could be saved. A child that the script forked has none."""
        return os.getpid() != self.process or as_ours(self.outputs.deliver, self.report)


def start(
    settings: Settings,
    outputs: Outputs,
    *,
    before_input: Sequence[Participant] = (),
    after_input: Sequence[Participant] = (),
    observer: Observer | None = None,
) -> Session:
    """Those `before_input` get each call as written, and those `after_input` with its data optimized."""
    if outputs.html is not None:
        importlib.import_module("tfspeed.report.page")
    uses = InputOptimizer(settings, outputs.quiet, lists_stages=outputs.html is not None)
    uses.observer = observer or Observer(outputs.quiet)
    uses.observer.guard = uses.guard
    chain = CallChain([uses.observer, *before_input, uses, *after_input], uses.guard)
    for library in ("keras", "tensorflow"):
        after_import(library, functools.partial(_imported, library, uses, chain), gc_pause.paused())
    session = Session(chain, outputs)
    # Registered first, so it runs after the script's own handlers.
    atexit.register(session.finish)
    return session


def _imported(library: Literal["keras", "tensorflow"], uses: InputOptimizer, chain: CallChain) -> None:
    hooks.install(library, uses, chain)
    for participant in chain.participants:
        with chain.guard():
            as_ours(participant.on_import, library)
