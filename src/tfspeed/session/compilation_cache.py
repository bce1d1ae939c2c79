"""Turn JAX's persistent compilation cache on, for Keras and for a script's own `jax.jit` alike."""

from collections.abc import Iterable

from tfspeed.internals import jax_cache
from tfspeed.report.entries import Decision
from tfspeed.report.record import Report
from tfspeed.report.units import counted
from tfspeed.runtime import compiled_programs
from tfspeed.session.participant import Library, Participant, Patch
from tfspeed.settings import Settings

_NAME = "compilation-cache"


class CompilationCache(Participant):
    ACTIVITY = "keeping JAX's compiled programs"
    CONSEQUENCE = "JAX compiles them as it does without tfspeed."

    def __init__(self, settings: Settings) -> None:
        self.programs = compiled_programs.CompiledPrograms(compiled_programs.default_folder())
        self._is_on = _NAME not in settings.skip

    def patches(self, library: Library) -> Iterable[Patch]:
        return jax_cache.patches(self.programs) if library == "jax" and self._is_on else ()

    def contribute(self, report: Report) -> Report:
        if not (found := self.programs.found):
            return report
        reason = f"JAX read {counted(found, 'program')} that it had compiled before"
        return report.adding(decisions=[Decision(_NAME, "kept", "faster", reason)])
