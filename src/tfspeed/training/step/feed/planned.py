"""Make the feed that a plan's `arrays` or `augment_on_device` asks for."""

from collections.abc import Callable

import tensorflow as tf

from tfspeed.adapters.calls import ModelCall
from tfspeed.internals.data import datasets
from tfspeed.plan.settings import StepSettings
from tfspeed.refusal import Refusal
from tfspeed.runtime.device_memory import HOST
from tfspeed.training.step.feed.arrays import ArrayBatches
from tfspeed.training.step.feed.groups import Feed, accelerator_of
from tfspeed.training.step.feed.pipelines import PipelineBatches, require_readable_ahead
from tfspeed.training.step.feed.split import SplitPipeline


def planned_feed(
    call: ModelCall,
    dataset: tf.data.Dataset,
    settings: StepSettings,
    steps_left: Callable[[int], int],
    splits: bool = True,
) -> Feed:
    """Return the feed of the dataset that Keras has made for the call, or raise Refusal."""
    device = accelerator_of(call.model) or HOST
    if settings.arrays:
        return ArrayBatches(dataset, call.arguments, device)
    # A trial reads a private copy of the pipeline, which only the call's IR describes.
    root = call.ir if dataset is call.arguments["x"] and type(dataset) is datasets.Built else None
    require_readable_ahead(call.model, dataset, is_arrays=False, root=root)
    try:
        split = SplitPipeline(dataset, device, root) if splits else None
    except Refusal:
        if device == HOST:  # where there is no bus to send the batches over ahead of their steps
            raise
        split = None
    return PipelineBatches(dataset, device, steps_left, split)
