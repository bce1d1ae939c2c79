"""Apply the parts of a plan that hold for any `fit`, where the steps are left as written."""

from dataclasses import replace

from tfspeed.adapters.calls import ModelCall, is_dataset
from tfspeed.plan.settings import Plan, Recipe
from tfspeed.training.search import moves


def with_what_holds(call: ModelCall, plan: Plan) -> tuple[ModelCall, list[str]]:
    """Return the call with the plan's input threads and its epochs, and the names of what is left out."""
    left_out = sorted(moves.made_in(replace(plan.step, input_threads=0)))
    if plan.step.input_threads and is_dataset(dataset := call.arguments.get("x")):
        from tfspeed.adapters import inputs

        call = call.with_arguments(x=inputs.with_threads(dataset, plan.step.input_threads))
    # Fewer epochs were judged together with the rest of their recipe.
    if plan.recipe != Recipe(epochs=plan.recipe.epochs):
        left_out.append("recipe")
    elif plan.recipe.epochs:
        from tfspeed.training.recipes import applying

        call = applying.shortened(call, plan.recipe.epochs)
    return call, left_out
