"""Whether a stage's elements can be stacked where the user did not stack them."""

from collections.abc import Sequence

from tfspeed.compiler.analysis.facts import Facts
from tfspeed.compiler.ir.kinds import Trait
from tfspeed.compiler.ir.stages import Batch, Filter, Map, Stage
from tfspeed.compiler.vectorize.unchecked_shapes import gives_too_few
from tfspeed.refusal import Refusal

UNCHECKED_SHAPE = Refusal(
    "varying-shape", "nothing checks a shape from set_shape, or from TextVectorization for an empty text"
)


def may_fall_short(stage: Stage) -> bool:
    """Whether an element may have another shape than the stage's spec says."""
    if isinstance(stage, Batch):
        return False
    given = False
    for source in stage.inputs:
        given |= may_fall_short(source)
    if isinstance(stage, Map):
        return gives_too_few(stage.function, given)
    inner = (body for op in stage.all_ops() for body in op.bodies)
    return given or any(gives_too_few(body, False) for body in inner)


def may_not_stack(stage: Stage, facts: Facts) -> bool:
    """Whether stacking the stage's elements could fail where the user's own batch would not."""
    if not may_fall_short(stage):
        return False
    consumer = None if isinstance(stage, Filter) else facts.downstream[stage].consumer
    while consumer is not None and (consumer.has(Trait.KEEPS_ALL) or _keeps_shapes(consumer)):
        consumer = facts.downstream[consumer].consumer
    return type(consumer) is not Batch or consumer.size < 2 or consumer.drops_remainder


def _keeps_shapes(stage: Stage) -> bool:
    return isinstance(stage, Map) and gives_too_few(stage.function, True)


def hides_a_shortfall(stages: Sequence[Stage]) -> bool:
    """Whether a batch could be made in the run's middle of elements that fall short, and at its end not.

    Within maps that follow one another, `prepare` sees to that.
    """
    handed_on = [stages[0].source, *(stage for stage in stages if not isinstance(stage, Map))]
    return any(map(may_fall_short, handed_on)) and not may_fall_short(stages[-1])
