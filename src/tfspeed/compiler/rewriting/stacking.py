"""Tell whether a stage's elements can be stacked where the user did not stack them."""

from collections.abc import Sequence

from tfspeed.compiler.analysis.facts import Facts
from tfspeed.compiler.ir.kinds import Trait
from tfspeed.compiler.ir.stages import Batch, Filter, Map, Stage
from tfspeed.compiler.vectorize.prepare.unchecked_shapes import may_break_shape
from tfspeed.refusal import Refusal

UNCHECKED_SHAPE = Refusal(
    "varying-shape", "nothing checks a shape from set_shape, or from TextVectorization for an empty text"
)


def may_break_its_shape(stage: Stage) -> bool:
    """Return whether an element may have another shape than the stage's spec says."""
    if isinstance(stage, Batch):
        return False
    given = False
    for source in stage.inputs:
        given |= may_break_its_shape(source)
    if isinstance(stage, Map):
        return may_break_shape(stage.function, given)
    inner = (body for op in stage.all_ops() for body in op.bodies)
    return given or any(may_break_shape(body, False) for body in inner)


def may_not_stack(stage: Stage, facts: Facts) -> bool:
    """Return whether stacking the stage's elements could fail where the user's own batch would not."""
    if not may_break_its_shape(stage):
        return False
    later = () if isinstance(stage, Filter) else facts.later_stages(stage)
    consumer = next((s for s in later if not (s.has(Trait.KEEPS_ALL) or _keeps_shapes(s))), None)
    return type(consumer) is not Batch or consumer.size < 2 or consumer.drops_remainder


def _keeps_shapes(stage: Stage) -> bool:
    return isinstance(stage, Map) and may_break_shape(stage.function, True)


def hides_a_broken_shape(stages: Sequence[Stage]) -> bool:
    """Return whether elements may break their declared shape in the run's middle, but not at its end.

    Within maps that follow one another, `prepare` sees to that.
    """
    handed_on = [stages[0].source, *(stage for stage in stages if not isinstance(stage, Map))]
    return any(map(may_break_its_shape, handed_on)) and not may_break_its_shape(stages[-1])
