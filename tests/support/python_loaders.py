"""Apply passes to a pipeline with Python in it, as a search would but without timing anything."""

import psutil

from tfspeed.autotune.loaders.permission import Permission
from tfspeed.autotune.probe import Prober
from tfspeed.autotune.segment import Segment
from tfspeed.autotune.verify import Verifier
from tfspeed.compiler.analysis.access_pattern import AccessPattern
from tfspeed.compiler.backend.allocator import Allocator
from tfspeed.compiler.compile import CompiledPipeline
from tfspeed.compiler.frontend.lift import lift
from tfspeed.compiler.ir.stages import describe
from tfspeed.experiment.budget import Budget
from tfspeed.optimized.epochs import optimized

ALLOWED = frozenset({"pure-python"})


def permitted(names, dataset, memory=None, **reading):
    """The rewritten dataset, with its `shape`, its `decisions`, and the `codes` of these and of refusals."""
    access = AccessPattern(**{"direct": True, "epochs": 10, "allow": ALLOWED, **reading})
    prober = Prober(Budget(600), allocator=Allocator(memory))
    permission, result, version = Permission(prober.allocator), None, None
    try:
        lifted, decisions = permission.apply(lift(dataset), access, prober.budget)
        version, root = CompiledPipeline(lifted, lifted.root), lifted.root
        segment = Segment(access, prober, Verifier(root, prober), root.tag, max(root.length, 1))
        for name in names.split():
            if (candidate := segment.apply(name, version)) is not None:
                segment.check(version := candidate)
        result = optimized(version, segment.lowered.get(version, dataset), prober.allocator)
    finally:
        assert permission.close(result and version.root, result) is None
    result.shape, result.decisions = describe(version.root), decisions
    result.applied = [step.name for step in version.steps]
    refusals = (refusal for group in segment.refusals.values() for refusal in group)
    result.codes = {item.code for item in (*decisions, *refusals)}
    return result


def worker_processes():
    children = (child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE)
    return {child.pid for child in children if "loaders.worker" in " ".join(child.cmdline())}
