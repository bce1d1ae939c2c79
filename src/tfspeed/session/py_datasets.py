"""Give Keras a PyDataset with workers in place of the script's, for the length of one call."""

import sys
import weakref
from dataclasses import dataclass, field, replace
from typing import Any

from tfspeed.compiler.analysis.access_pattern import AccessPattern
from tfspeed.report.entries import PipelineRecord
from tfspeed.settings import Settings


def is_py_dataset(value: object) -> bool:
    return "keras" in sys.modules and sys.modules["keras"].utils.PyDataset in type(value).__mro__


@dataclass
class PyDatasets:
    # Those left as written, by id and way of reading. A callback may evaluate one after every epoch.
    _left: weakref.WeakValueDictionary[object, Any] = field(default_factory=weakref.WeakValueDictionary)
    _why_left: dict[object, PipelineRecord] = field(default_factory=dict)

    def faster(
        self, dataset: Any, settings: Settings, reader: AccessPattern, steps: int | None
    ) -> tuple[Any, PipelineRecord | None]:
        from tfspeed.autotune.loaders.py_dataset import with_workers
        from tfspeed.runtime.loaders.with_workers import WithWorkers

        key = (id(dataset), reader, steps)
        if isinstance(dataset, WithWorkers):
            return dataset, None
        if key in self._left:
            return dataset, self._why_left[key]
        fast, record = with_workers(dataset, settings, reader, steps)
        if fast is dataset:
            self._left[key], self._why_left[key] = dataset, replace(record, search_seconds=0)
        return fast, record
