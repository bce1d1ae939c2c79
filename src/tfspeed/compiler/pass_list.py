"""List the passes, for all who need them. Imports no TensorFlow, so that `--skip` is checked at once."""

import importlib
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class PassEntry:
    """Declares a pass. `batch-map` in `batching` is the function in passes/batching/batch_map.py."""

    name: str
    folder: str
    saves_work: bool = False  # it takes work away, and seldom fails to pay
    preparatory: bool = False  # it mostly opens the way for a later pass, and is measured with that one
    stepping_stone: bool = False  # later passes are tried on top of it, even if it gains nothing alone
    once: bool = False  # it does the same for any version, so one trial tells

    def load(self) -> Any:
        function = self.name.replace("-", "_")
        return getattr(importlib.import_module(f"{__package__}.passes.{self.folder}.{function}"), function)


# In the order in which a search tries them.
PASSES = (
    PassEntry("hoist-map", "batching", saves_work=True, preparatory=True),
    PassEntry("gather-windows", "batching", saves_work=True, preparatory=True),
    PassEntry("gather-slices", "batching", saves_work=True, preparatory=True),
    PassEntry("fold-filter", "pruning", saves_work=True, preparatory=True),
    PassEntry("read-in-line", "pruning", saves_work=True, preparatory=True),
    PassEntry("count-up", "pruning", saves_work=True, preparatory=True),
    PassEntry("hoist-filter", "pruning", saves_work=True, preparatory=True),
    PassEntry("merge-branches", "batching", saves_work=True, preparatory=True),
    PassEntry("drop-unused", "pruning", saves_work=True, preparatory=True),
    PassEntry("move-crop", "pruning", saves_work=True, preparatory=True),
    PassEntry("unbatch-map", "batching", saves_work=True, preparatory=True),
    PassEntry("skip-branches", "pruning", saves_work=True, preparatory=True),
    PassEntry("cache", "caching", saves_work=True, stepping_stone=True),
    PassEntry("parallel-decode", "concurrency", saves_work=True, stepping_stone=True),
    PassEntry("crop-jpeg", "pruning", saves_work=True, stepping_stone=True),
    PassEntry("cache-generator", "caching", saves_work=True, stepping_stone=True),
    PassEntry("shuffle-small", "pruning", saves_work=True, preparatory=True),
    PassEntry("tile-channels", "varying", saves_work=True, stepping_stone=True),
    PassEntry("fuse-pairs", "varying", saves_work=True, stepping_stone=True),
    PassEntry("batch-loop", "batching", saves_work=True, stepping_stone=True),
    PassEntry("chunk-map", "batching", saves_work=True, stepping_stone=True),
    PassEntry("batch-map", "batching", saves_work=True, stepping_stone=True),
    PassEntry("join-rows", "varying", saves_work=True, stepping_stone=True),
    PassEntry("gather-rows", "batching", saves_work=True, stepping_stone=True),
    PassEntry("cache-rows", "caching", saves_work=True, stepping_stone=True),
    PassEntry("chunk-choices", "batching", saves_work=True, stepping_stone=True),
    PassEntry("fetch-rows", "batching", saves_work=True, stepping_stone=True),
    PassEntry("merge-maps", "fusion", stepping_stone=True),
    PassEntry("fuse", "fusion", stepping_stone=True),
    PassEntry("parallel-map", "concurrency"),
    PassEntry("python-workers", "concurrency"),
    PassEntry("parallel-read", "concurrency"),
    PassEntry("reorder", "concurrency"),
    PassEntry("read-ahead", "concurrency", once=True),
    PassEntry("prefetch", "concurrency", once=True),
)
# These follow every pass that has changed the pipeline, and cannot be skipped.
CLEANUP_PASSES = tuple(PassEntry(name, "cleanup") for name in ("rebatch", "fit-buffers", "direct-calls"))
