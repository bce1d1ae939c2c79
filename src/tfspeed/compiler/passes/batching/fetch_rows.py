"""Take a generator's rows cheaply: `generator | batch(n)` becomes `generator(n rows a call) | batch(n)`.

The generator gets the same calls in the same order. Several are made at once only where a batch would have
made them, with nothing in between that Python could notice. Elsewhere rows are only converted faster.
"""

from tfspeed.compiler.analysis.facts import Facts, element_bytes, own_effect, parallelizes_maps
from tfspeed.compiler.analysis.file_names import reads_in_step
from tfspeed.compiler.analysis.generators import FETCH, LEAD, SMALL_ROW_BYTES, next_row_call
from tfspeed.compiler.ir import Batch, Map, Shuffle, Stage, Trait
from tfspeed.compiler.ir.effects import OBSERVABLE
from tfspeed.compiler.rewriting.proposal import Proposals, Rewrite
from tfspeed.internals.data import datasets
from tfspeed.internals.data.generators import GeneratorState


def fetch_rows(stage: Stage, facts: Facts) -> Proposals:
    if (call := next_row_call(stage)) is None or FETCH in stage.arguments or facts.access.distributed:
        return
    if element_bytes(stage.spec) > SMALL_ROW_BYTES or GeneratorState.of(call.attr("token")) is None:
        return
    size, lead = _in_chunks(stage, facts) or (1, 0)
    how = f"{size} at a time" if size > 1 else "with less work for each"
    new = stage.with_arguments(**{FETCH: size, LEAD: lead})
    yield Rewrite(new, f"the generator's rows are fetched {how}", stage.place)


def _in_chunks(stage: Stage, facts: Facts) -> tuple[int, int] | None:
    """Return the size of the batch that reads the rows, and how far shuffles read ahead of it."""
    # TensorFlow 2.18 crashes when it unbatches empty arrays.
    if not all(part.shape.num_elements() for part in datasets.flat_specs(stage.spec)):
        return None
    if facts.downstream[stage].skips_errors:
        return None
    lead = 0
    for later in facts.later_stages(stage):
        if isinstance(later, Batch):
            return later.size, lead
        if isinstance(later, Shuffle):
            lead += max(later.number("buffer_size") - 1, 0)
        elif not _asks_row_for_row(later, facts.root):
            return None
    return None


def _asks_row_for_row(stage: Stage, root: Stage) -> bool:
    """Return whether the stage takes one row for each that it gives, and Python cannot tell when."""
    # One row more would fetch a whole chunk, which the program's next change to the generator would miss.
    if not isinstance(stage, Map):
        return stage.has(Trait.ANNOTATES)
    if stage.parallel or (parallelizes_maps(root) and not stage.arguments.get("force_synchronous")):
        return False
    return not (own_effect(stage) & OBSERVABLE or reads_in_step(stage, root))
