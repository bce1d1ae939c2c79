"""The search, on a made-up machine whose trials take no real time."""

import contextlib
import random
from dataclasses import replace

import pytest

from tfspeed.experiment.budget import Budget, OutOfTime
from tfspeed.plan.settings import Origin, Plan, Process, Recipe, StepSettings
from tfspeed.refusal import Refusal
from tfspeed.report.entries import PipelineRecord
from tfspeed.report.parts.training import BatchSweep, RateSweep
from tfspeed.settings import Settings
from tfspeed.training.recipes.target import Target, TargetRequest
from tfspeed.training.search.job import TrainingResult, TuningJob
from tfspeed.training.search.moves import FitFacts
from tfspeed.training.search.plan_search import PlanSearch
from tfspeed.training.search.recipe_search import RecipeSearch

REFUSALS = dict.fromkeys(
    ("precision-float16", "augment-on-device", "progressive-resizing"), Refusal("no", "no")
)
JOB = TuningJob(
    FitFacts(0.01, is_dataset=True, cores=2, refusals=REFUSALS),
    Origin("m", "n", 32, 1000),
    None,
    6,
    0,
    True,
)


class Machine:
    """As written a step takes 20 ms, and 10 with its input rewritten. Two epochs of one cycle suffice."""

    fastest_batch = 128

    def __init__(self, **methods):
        vars(self).update(methods)
        self.trained = []

    def run_trial(self, process, method, *arguments):
        return getattr(self, method)(process, *arguments)

    def check(self, process, step):
        if process.intra_op_threads:
            raise Refusal("crashed", "its process ended")

    def sample(self, process, step, source):
        gain = (2 if process.onednn else 1) * (1.25 if step.precision == "bfloat16" else 1)
        return {"written": 0.02, "real": 0.01, "resident": 0.0096}[source] * (3 if step.xla else 1) / gain

    def batch_sizes(self, process, step, sizes, seconds):
        return BatchSweep((), self.fastest_batch)

    def rates(self, process, recipe, seconds):
        return RateSweep((1e-3, 0.1), (2, 1), (2, 1), (0, 0), 1e-3, 0.1)

    def accuracy(self, recipe, seed):
        enough = (recipe.epochs or 6) >= (2 if recipe.schedule == "one-cycle" else 6)
        return 0.9 if enough and (recipe.sample_from == 1 or seed < 2) else 0.88

    def train(self, process, plan, seed, seconds):
        self.trained.append(recipe := plan.recipe)
        epochs = recipe.epochs or 6
        took = 1000 * epochs * self.sample(process, plan.step, "real") * (1 + recipe.sample_from) / 2
        if (took := took * (0.5 if recipe.batch_size >= 1024 else 1)) > seconds:
            raise OutOfTime
        final = {"val_loss": 1.0, "val_accuracy": self.accuracy(recipe, seed)}
        return TrainingResult(took, ({"val_accuracy": 0.85},) * (epochs - 1) + (final,), final)


def searched(machine, allow="precision,recipe", job=JOB, budget=600, target=None):
    search = PlanSearch(
        machine.run_trial,
        job,
        Settings.checked(allow=allow),
        Budget(budget, lambda: 0.0),
        TargetRequest.parsed(target),
    )
    search.run()
    return search.plan(), search.report(search.plan(), "tfspeed.toml", 36.0)


def codes(report, name):
    return [decision.code for decision in report.decisions if decision.rewrite == name]


def test_the_winners_make_the_plan_and_the_waterfall():
    plan, report = searched(Machine())
    assert (plan.process, plan.step) == (Process(onednn=True), StepSettings(precision="bfloat16"))
    assert plan.recipe == Recipe(128, 2, "one-cycle", 0.022)
    expected = (("as written", 120), ("input", 60), ("step settings", 30), ("precision", 24), ("recipe", 8))
    assert plan.measured.waterfall() == expected
    assert codes(report, "intra-op-threads") == ["crashed"]
    assert codes(report, "one-cycle") == ["misses-target", "faster"]
    assert codes(report, "progressive-sampling") == ["misses-target"]  # only with its third seed
    part = report.parts[0]
    assert (part.target, part.reached, part.share_of_ceiling) == (0.9, (0.9,) * 3, pytest.approx(0.96))
    assert (part.cost, part.cost_as_written) == (pytest.approx(0.08), pytest.approx(1.2))
    assert replace(part, tuning_seconds=300).accounted(None).repaid_after_runs == 3


def test_without_permission_neither_precision_nor_recipe_is_tried():
    plan, _ = searched(machine := Machine(), allow="")
    assert (plan.changes(), machine.trained) == (("onednn = true",), [])


def test_an_interruption_keeps_the_best_so_far():
    def check(process, step):
        if process.intra_op_threads:
            raise KeyboardInterrupt

    search = PlanSearch(Machine(check=check).run_trial, JOB, Settings(), Budget(600, lambda: 0.0))
    with pytest.raises(KeyboardInterrupt):
        search.run()
    assert search.plan().process == Process(onednn=True)
    assert "2.00x as fast" in repr(search.report(search.plan(), "tfspeed.toml", None))


def test_a_search_that_is_cut_short_still_shows_what_the_input_gained():
    def sample(*_):
        raise OutOfTime

    job = replace(JOB, pipelines=(PipelineRecord("fit", "a", "b", seconds_before=0.04, seconds_after=0.001),))
    plan, report = searched(Machine(sample=sample), allow="", job=job)
    assert plan.measured.waterfall() == (("as written", 240), ("input", 60))
    assert "cut short" in report.parts[0].basis


def test_a_batch_too_large_for_the_scripts_optimizer_gets_layer_wise_rates():
    def accuracy(recipe, seed):
        return 0.9 if recipe.batch_size < 1024 or recipe.optimizer == "lamb" else 0.5

    plan, _ = searched(Machine(fastest_batch=2048, accuracy=accuracy))
    assert (plan.recipe.batch_size, plan.recipe.optimizer) == (2048, "lamb")


def test_a_scripts_own_schedule_leaves_only_recipes_that_keep_it():
    facts = replace(JOB.facts, refusals={**REFUSALS, "rates": Refusal("own-schedule", "its own")})
    plan, report = searched(machine := Machine(), job=replace(JOB, facts=facts), target="85%")
    assert codes(report, "one-cycle") == ["own-schedule"]
    assert plan.recipe == Recipe(epochs=1)
    assert not any(recipe.changes_rates for recipe in machine.trained)


def test_a_budget_too_small_for_the_script_needs_a_target():
    _, report = searched(machine := Machine(), budget=40)
    assert (codes(report, "recipe"), machine.trained) == (["out-of-time"], [])
    plan, _ = searched(machine, budget=40, target=0.89)
    assert plan.recipe.epochs == 2
    assert Recipe() not in machine.trained


def test_a_winner_that_owes_its_place_to_luck_gives_way_to_the_next_that_holds():
    def accuracy(recipe, seed):
        steps = (recipe.epochs or 6) * (1 + recipe.sample_from) / 2
        return 0.9 if steps >= 3 or (steps >= 2 and seed < 2) else 0.893

    plan, report = searched(Machine(accuracy=accuracy))
    assert plan.recipe == Recipe(128, 3, "one-cycle", 0.022)
    # Two epochs, and then three of which the first are short.
    assert codes(report, "one-cycle") == ["misses-target", "not-confirmed", "not-confirmed", "faster"]
    assert report.parts[0].reached == (0.9,) * 3


def test_a_safer_recipe_that_the_search_found_too_slow_is_not_kept():
    safer = Recipe(128, 3, "one-cycle", 0.022, sample_from=0.5)

    class SlowWhenSafer(Machine):
        def accuracy(self, recipe, seed):
            return 0.9 if (recipe.epochs or 6) >= 3 or (recipe.epochs == 2 and seed < 2) else 0.88

        def train(self, process, plan, seed, seconds):
            result = super().train(process, plan, seed, seconds)
            return replace(result, seconds=99) if plan.recipe == safer else result

    search = RecipeSearch(
        SlowWhenSafer().run_trial,
        JOB,
        Plan(),
        TargetRequest(),
        Budget(6000, lambda: 0.0),
        60,
        runs={safer: []},
    )
    assert [trial.code for trial in search.trials() if trial.candidate == Plan(recipe=safer)] == [
        "not-faster"
    ]


@pytest.mark.parametrize("ending", [OutOfTime, KeyboardInterrupt])
def test_a_recipe_that_new_seeds_have_not_confirmed_is_in_no_plan(ending):
    class Hurried(Machine):
        now = 0.0

        def train(self, process, plan, seed, seconds):
            if seed > 100:
                self.now = 601
                raise ending
            return super().train(process, plan, seed, seconds)

    machine = Hurried()
    search = PlanSearch(
        machine.run_trial, JOB, Settings.checked(allow="recipe"), Budget(600, lambda: machine.now)
    )
    with contextlib.suppress(KeyboardInterrupt):
        search.run()
    assert Recipe(128, 2, "one-cycle", 0.022) in machine.trained
    assert search.plan().recipe == Recipe()


def test_among_noisy_trainings_a_recipe_that_loses_too_much_is_seldom_kept():
    def loss(recipe):
        steps = (recipe.epochs or 6) * (1 + recipe.sample_from) / 2
        return 0 if recipe == Recipe() else 0.0065 + (2 - steps) * 0.008

    def kept(dice):
        def accuracy(recipe, seed):
            return dice.gauss(0.9 - loss(recipe), 0.0015 if recipe.schedule == "one-cycle" else 0.003)

        return searched(Machine(accuracy=accuracy))[0].recipe

    recipes = [kept(random.Random(seed)) for seed in range(200)]
    assert sum(loss(recipe) > 0.005 for recipe in recipes) <= 10
    assert sum(0 < recipe.epochs <= 3 for recipe in recipes) >= 160


@pytest.mark.parametrize(
    ("given", "results", "passes", "fails"),
    [
        (None, {"val_loss": 1, "val_accuracy": 0.9}, 0.898, 0.897),
        (None, {"val_loss": 1, "val_mae": 10}, 10.05, 10.2),
        (None, {"val_loss": 1, "val_mystery": 5}, 1.005, float("nan")),
        ("Loss = 0.5", {"val_loss": 1, "val_accuracy": 0.9}, 0.5, 0.501),
        ("auc", {"val_accuracy": 0.5, "val_AUC": 0.8}, 0.798, 0.797),
    ],
)
def test_the_target_is_the_scripts_own_result_unless_one_is_given(given, results, passes, fails):
    target = Target.of(TargetRequest.parsed(given), [results])
    assert target.shortfall({target.metric: passes}) <= 0 < target.shortfall({target.metric: fails})


@pytest.mark.parametrize("given", ["", "0,9", "nan", "=", "val_mystery=1"])
def test_a_target_that_cannot_be_read_is_refused(given):
    with pytest.raises(ValueError, match=r"target must be|cannot tell"):
        TargetRequest.parsed(given)


@pytest.mark.parametrize(
    ("metric", "worse"), [("val_gloss_accuracy", 0.4), ("val_accent_mae", 0.6), ("val_dice_loss", 0.6)]
)
def test_an_outputs_name_does_not_turn_its_metric_round(metric, worse):
    target = Target.of(TargetRequest(metric), [{metric: 0.5}])
    assert target.shortfall({metric: worse}) > 0 > target.shortfall({metric: 1 - worse})
