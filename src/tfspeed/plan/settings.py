"""Define the sections of a plan. Each default means "as the script has it". Imports no TensorFlow."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tfspeed.plan.pipelines import PlannedPipeline

DEFAULT_PLAN = "tfspeed.toml"
DEFAULT_TUNING_BUDGET = 1800.0


def _key(default: Any, meaning: str, *choices: str, least: float = 0, most: float = float("inf")) -> Any:
    """Declare a key of the plan file, with its comment and the values that it may have."""
    rules = {"meaning": meaning, "choices": choices, "least": least, "most": most}
    return field(default=default, metadata=rules)


@dataclass(frozen=True)
class Process:
    """Holds the settings that are fixed once TensorFlow has started."""

    intra_op_threads: int = _key(0, "threads inside one op; 0 leaves it to TensorFlow", most=4096)
    inter_op_threads: int = _key(0, "ops that run at once; 0 leaves it to TensorFlow", most=4096)
    onednn: bool | None = _key(None, "oneDNN's CPU kernels")

    def environment(self) -> Mapping[str, str]:
        values = {
            "TF_NUM_INTRAOP_THREADS": self.intra_op_threads or None,
            "TF_NUM_INTEROP_THREADS": self.inter_op_threads or None,
            "TF_ENABLE_ONEDNN_OPTS": self.onednn,
        }
        return {name: str(int(value)) for name, value in values.items() if value is not None}

    def apply(self) -> None:
        os.environ.update(self.environment())


@dataclass(frozen=True)
class StepSettings:
    input_threads: int = _key(0, "the pipeline's own threads; 0 shares TensorFlow's", most=4096)
    steps_per_execution: int = _key(1, "steps between returns to Python", least=1, most=100_000)
    arrays: bool = _key(False, "gather the batches of NumPy inputs inside those steps")
    xla: bool | None = _key(None, "compile the train step")
    augment_on_device: bool = _key(False, "run the pipeline's last batched maps in the train step")
    precision: str = _key(
        "float32", "the float type that the train step computes in", "float32", "bfloat16", "float16"
    )

    @property
    def changes_function(self) -> bool:
        return self != StepSettings(input_threads=self.input_threads)


@dataclass(frozen=True)
class Recipe:
    """Holds the settings that change what is learnt."""

    batch_size: int = _key(0, "0 keeps the script's", most=1 << 24)
    epochs: int = _key(0, "at most this many; 0 keeps the script's")
    schedule: str = _key("script", "how the learning rate changes", "script", "warm-up", "one-cycle")
    learning_rate: float = _key(0.0, "the schedule's peak; 0 scales the script's with the batch")
    optimizer: str = _key("script", "lamb and lars suit very large batches", "script", "lamb", "lars")
    resize_from: float = _key(1.0, "the first epoch's share of the images' sides", least=0.05, most=1)
    sample_from: float = _key(1.0, "the first epoch's share of the batches", least=0.01, most=1)
    augment_from: float = _key(1.0, "the first epoch's share of batches that the model augments", most=1)

    @property
    def changes_rates(self) -> bool:
        """Whether a schedule of the script's own would be overridden, or would no longer fit."""
        return self != Recipe(
            epochs=self.epochs, resize_from=self.resize_from, augment_from=self.augment_from
        )


@dataclass(frozen=True)
class Origin:
    """Describes the machine and the training that a plan was tuned for."""

    machine: str = _key("", "")
    model: str = _key("", "")
    batch_size: int = _key(0, "as written")
    batches: int = _key(0, "batches in the script's epoch; 0 if not known")


@dataclass(frozen=True)
class MeasuredTimes:
    """Holds the training's time after each kind of change; 0 where there was none."""

    as_written: float = _key(0.0, "seconds of training")
    input: float = _key(0.0, "with the pipeline rewritten")
    step_settings: float = _key(0.0, "and with the settings of the process and the step")
    precision: float = _key(0.0, "and with the precision")
    recipe: float = _key(0.0, "and with the recipe")
    tuning: float = _key(0.0, "seconds that the search took")

    def waterfall(self) -> tuple[tuple[str, float], ...]:
        stages = (name for name in vars(self) if name != "tuning")
        return tuple((name.replace("_", " "), getattr(self, name)) for name in stages if getattr(self, name))


@dataclass(frozen=True)
class Plan:
    process: Process = Process()
    step: StepSettings = StepSettings()
    recipe: Recipe = Recipe()
    tuned_for: Origin = Origin()
    measured: MeasuredTimes = MeasuredTimes()
    pipelines: tuple[PlannedPipeline, ...] = ()

    @property
    def has_only_pipelines(self) -> bool:
        """Whether it says nothing of the training, which is then tuned as it is without a plan."""
        return bool(self.pipelines) and self == Plan(pipelines=self.pipelines)

    def changes(self) -> tuple[str, ...]:
        """Return each pipeline's passes, and each setting that is not at its default as "name = value"."""
        inputs = (
            f"{each.read_by} input ({' + '.join(each.passes)})" for each in self.pipelines if each.passes
        )
        settings = (
            f"{name} = {str(value).lower()}"
            for section in (self.process, self.step, self.recipe)
            for name, value in vars(section).items()
            if value != getattr(type(section)(), name)
        )
        return (*dict.fromkeys(inputs), *settings)
