"""Take a pipeline's passes from a plan or from an earlier run, in place of searching."""

from collections.abc import Sequence

from tfspeed.autotune import search_policy
from tfspeed.autotune.choice import key_of, record_of
from tfspeed.autotune.plans import applying
from tfspeed.autotune.probe import Prober
from tfspeed.autotune.segment import current_target
from tfspeed.autotune.standing import Standing
from tfspeed.compiler.backend.lower import lower_checked
from tfspeed.compiler.compile import AppliedPass, compile
from tfspeed.experiment.decisions import short_job
from tfspeed.refusal import Refusal


def follow_plan(standing: Standing) -> bool:
    """Apply the plan's entry for this pipeline. Return false if it has none that serves."""
    driver = standing.driver
    prober = Prober(driver.budget, allocator=standing.allocator)
    try:
        entry, applied = applying.follow_plan(standing.best, standing.settings, standing.access, prober)
    except Refusal as refusal:
        standing.remarks = (refusal.reason,)
        return False
    finally:
        prober.release()
    driver.budget.check()
    if applied.lowered is not None:
        standing.adopt(applied.version, applied.lowered)
    standing.followed, standing.remarks = entry, applied.remarks
    driver.add(*applied.decisions)
    driver.update(complete=True)
    return True


def replay(standing: Standing, effort: Sequence[float]) -> bool:
    """Apply the passes that an earlier run kept. Return false if there are none that still apply."""
    driver, root, allocator = standing.driver, standing.best.root, standing.allocator
    found = driver.recall(key_of(root, standing.settings, standing.access), effort)
    if found is None or not found.choice.fits(root):
        return False
    record = record_of(found, standing.access)
    saves_little = record.seconds_saved is not None and record.seconds_saved < search_policy.TRIAL_SECONDS
    weighs_cost = driver.budget.policy.weighs_cost and not standing.settings.thorough
    if found.choice.passes and saves_little and weighs_cost:
        driver.add(short_job((record.elements or 0) * (record.seconds_before or 0)))
        return True
    if steps := [AppliedPass(*fields) for fields in found.choice.passes]:
        again = compile(standing.best, steps, standing.access, current_target(allocator))
        if len(again.steps) < len(steps):
            return False
        standing.adopt(again, lower_checked(again.root, again.lifted, allocator))
    driver.resume(found)
    return True
