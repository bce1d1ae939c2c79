"""Race `tfspeed.optimize` against pipelines of production weight, as their authors would write them.

Each module here has a `build` that returns one epoch of such a pipeline, already parallel and prefetched.
"""

import importlib
import pkgutil
import statistics
import time
from collections.abc import Sequence
from functools import partial

import tfspeed
from benchmarks.results import Result
from tfspeed.settings import DEFAULT_BUDGET

NAMES = tuple(module.name for module in pkgutil.iter_modules(__path__) if module.name != "data")
ROUNDS = 3
MEAN_TARGET, LEAST, WITHOUT_CACHE = 2, 0.97, 1.5


def race(name: str) -> list[Result]:
    from benchmarks.race import census, epoch_seconds, moments_agree

    build = importlib.import_module(f"{__name__}.{name}").build
    versions, searches = {"written": build()}, {}
    for label, cache in (("tfspeed", True), ("cache=False", False)):
        written, start = build(), time.perf_counter()
        optimized = tfspeed.optimize(written, cache=cache)
        searches[label] = time.perf_counter() - start
        if optimized is not written:
            versions[label] = optimized

    # Unseeded draws and orders change the shapes of packed or bucketed batches, so those are not compared.
    seen = {label: census(dataset) for label, dataset in versions.items()}
    misses = [
        f"{name}: the version {label!r} yields other data than the one as written"
        for label in versions
        if not moments_agree(seen["written"], seen[label])
    ]
    turns = [{label: epoch_seconds(dataset) for label, dataset in versions.items()} for _ in range(ROUNDS)]
    seconds = {label: statistics.median(turn[label] for turn in turns) for label in versions}
    gains = {label: seconds["written"] / seconds.get(label, seconds["written"]) for label in searches}
    for label, gain in gains.items():
        if gain < LEAST:
            misses.append(f"{name}: {label} gives {gain:.2f}x, under {LEAST}x")
        if searches[label] >= DEFAULT_BUDGET:
            misses.append(f"{name}: the search of {label} used up its budget")
    cells = {
        "Production pipeline": name,
        "Epoch as written": f"{seconds['written']:.2f} s",
        **{label: f"{gain:.2f}x" if label in versions else "unchanged" for label, gain in gains.items()},
        f"{WITHOUT_CACHE}x without a cache": "yes" if gains["cache=False"] >= WITHOUT_CACHE else "no",
        "Searches": ", ".join(f"{each:.1f} s" for each in searches.values()),
    }
    return [Result(cells, tuple(misses), gain=gains["tfspeed"])]


def overall(results: Sequence[Result]) -> Result:
    mean = statistics.geometric_mean(result.gain for result in results if result.gain is not None)
    missed = f"the production pipelines: {mean:.2f}x as a geometric mean, under {MEAN_TARGET}x"
    cells = {"tfspeed / as written, geometric mean": f"{mean:.2f}x", "Target": f"{MEAN_TARGET}x"}
    return Result(cells, (missed,) if mean < MEAN_TARGET else ())


PARTS = {f"production-{name}": partial(race, name) for name in NAMES}
