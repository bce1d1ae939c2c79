from dataclasses import replace
from pathlib import Path

import pytest

from tfspeed.plan import plan_file
from tfspeed.plan.pipelines import PlannedCache, PlannedPipeline
from tfspeed.plan.settings import MeasuredTimes, Origin, Plan, Process, Recipe, StepSettings

PLAN = Plan(
    Process(2, 1, False),
    StepSettings(1, 32, True, True, False, "bfloat16"),
    Recipe(256, 2, "one-cycle", 0.008, "lamb", 0.5, 0.25, 0.0),
    Origin('a "CPU"\n[step] \\ é', "model # not a comment", 32, 1875),
    MeasuredTimes(100.0, 0.0, 80.0, 50.0, 17.0, 300.0),
)
ENTRY = PlannedPipeline(
    *("fit", 'slices | map(é") | batch', "float32[?, 3]", ("cache", "batch-map up to parallel_map 2")),
    caches=(PlannedCache("DecodeJpeg", 12, 1e-5),),
    found_with=("reorder",),
    signature="0123",
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tfspeed.toml"


@pytest.mark.parametrize(
    "plan", [PLAN, Plan(), replace(PLAN, pipelines=(ENTRY, PlannedPipeline(stages="range")))]
)
def test_a_plan_comes_back_as_it_was_written(path, plan):
    plan_file.write(plan, path)
    assert plan_file.read(path) == plan
    assert "# steps between returns to Python" in path.read_text()


def test_a_plan_of_version_1_opens():
    plan = plan_file.read(Path(__file__).with_name("plan_version_1.toml"))  # as `tfspeed.tune` wrote it
    assert plan.changes() == ("steps_per_execution = 64", "arrays = true")
    assert (plan.tuned_for.batch_size, plan.tuned_for.batches) == (8, 250)
    assert [name for name, _ in plan.measured.waterfall()] == ["as written", "step settings"]


def test_a_plan_may_be_typed_loosely(path):
    text = 'Version = 1\n\n[Step]\nSteps-Per-Execution = 8\nprecision = "Mixed_BFloat16"\n[recipe]\n'
    path.write_text(text + 'schedule = "one_cycle"\nlearning_rate = 1\n', "utf-8-sig", newline="\r\n")
    expected = Plan(
        step=StepSettings(steps_per_execution=8, precision="bfloat16"), recipe=Recipe(0, 0, "one-cycle", 1.0)
    )
    assert plan_file.read(path) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must start with `version = 2`"),
        ("version = 3", "newer tfspeed"),
        ("version = 1\n[step]\nxla = True", "line 3"),
        ("version = 1\nxla = true", r"xla belongs in \[step\]"),
        ("version = 1\n[step]\narray = true", "did you mean arrays"),
        ("version = 1\n[step]\nxla = 1", 'xla must be true, false or "auto", not 1'),
        ("version = 1\n[step]\nsteps_per_execution = 0", "whole number from 1"),
        ("version = 1\n[step]\nsteps_per_execution = true", "whole number from 1"),
        ("version = 1\n[step]\nxla = true\nXLA = false", "xla is given twice"),
        ("version = 1\n[step]\narrays = true", "needs steps_per_execution"),
        ('version = 1\n[step]\nprecision = "int8"', '"float32", "bfloat16" or "float16"'),
        ("version = 1\n[recipe]\nlearning_rate = nan", "a number from 0 up"),
        ("version = 1\n[recipe]\nlearning_rate = inf", "a number from 0 up"),
        ('version = 1\n[recipe]\noptimizer = "lars"', "needs a learning_rate"),
        ("version = 2\n[pipeline]", r"must be written \[\[pipeline"),
        ("version = 2\n[[pipelines]]", "did you mean pipeline"),
        ("version = 2\n[[pipeline]]", "needs its `signature`"),
        ('version = 2\n[[pipeline]]\npasses = "cache"', "list of words"),
        ('version = 2\n[[pipeline]]\ncaches = [{upto = ""}]', "did you mean up_to"),
        ("version = 1\nstep = 3", "must be a section"),
    ],
)
def test_a_faulty_plan_is_refused_with_its_fault(path, text, message):
    path.write_text(text)
    with pytest.raises(ValueError, match=message):
        plan_file.read(path)


def test_saved_pipelines_join_a_plan_and_replace_their_earlier_versions(path):
    plan_file.write(PLAN, path)
    assert "version = 1" in path.read_text()  # which every release reads
    other, edited = replace(ENTRY, read_by="loop"), replace(ENTRY, signature="4567")
    plan_file.add_pipelines([ENTRY, other, ENTRY], path)
    plan_file.add_pipelines([edited], path)
    assert plan_file.read(path) == replace(PLAN, pipelines=(other, edited))
    assert "version = 2" in path.read_text()


def test_a_missing_plan_is_named(path):
    with pytest.raises(ValueError, match=r"cannot read the plan .*tfspeed\.toml: No such file"):
        plan_file.read(path)


def test_an_earlier_plan_is_kept_and_another_file_is_not_overwritten(path, tmp_path):
    plan_file.write(PLAN, path)
    plan_file.require_replaceable(path)
    plan_file.write(Plan(), path)
    assert plan_file.read(tmp_path / "tfspeed.toml.old") == PLAN
    path.write_text("import keras")
    with pytest.raises(ValueError, match="is not a plan"):
        plan_file.require_replaceable(path)


def test_only_what_the_plan_sets_reaches_the_environment():
    assert Process().environment() == {}
    assert Process(4, 0, False).environment() == {"TF_NUM_INTRAOP_THREADS": "4", "TF_ENABLE_ONEDNN_OPTS": "0"}
