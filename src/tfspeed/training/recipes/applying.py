"""What a recipe makes of a `fit`, on one device or on several."""

from tfspeed.adapters.calls import ModelCall
from tfspeed.refusal import Refusal
from tfspeed.training import callbacks, data
from tfspeed.training.plan.settings import Plan, Recipe
from tfspeed.training.recipes import rates


def batched(call: ModelCall, plan: Plan, replicas: int = 1) -> tuple[ModelCall, float]:
    """With a batch of the recipe's size for each replica, and that size as a multiple of the script's.

    Raises Refusal where the script rules the recipe out.
    """
    recipe, growth = plan.recipe, 1.0
    if (recipe.changes_rates or replicas > 1) and (why := callbacks.own_schedule(call.model, call.arguments)):
        raise Refusal("own-schedule", why)
    if recipe.optimizer != "script":
        rates.require_replaceable(call.model.optimizer)
    if recipe.batch_size:
        growth = data.growth_to(recipe.batch_size, call.arguments, plan.tuned_for.batch_size)
    return data.with_larger_batches(call, growth * replicas), growth


def schedule(call: ModelCall, recipe: Recipe, growth: float, replicas: int = 1) -> tuple[str, float] | None:
    """Its name and its peak. None where the script's rate stays."""
    if recipe.schedule == "script" and not recipe.learning_rate and growth * replicas == 1:
        return None
    optimizer = call.model.optimizer
    for_one = recipe.learning_rate or float(optimizer.learning_rate) * rates.scaling(optimizer, growth)
    name = "warm-up" if recipe.schedule == "script" and replicas > 1 else recipe.schedule
    return name, for_one * rates.scaling(optimizer, replicas)
