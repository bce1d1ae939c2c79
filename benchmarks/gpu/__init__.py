"""Race plain `tfspeed run` of six whole jobs against their forms by hand, on a GPU or shrunk for a CPU."""

import math
import statistics
from collections.abc import Iterator, Mapping

from benchmarks.gpu.checks import run_checks
from benchmarks.gpu.timing import Job, Timing, timings
from benchmarks.results import Result
from tfspeed.machine import gpus

ON_A_GPU = (
    Job("cnn", epochs=10),
    Job("small_images", epochs=10),
    Job("deblur", epochs=10),
    Job("chess", epochs=10),
    Job("resnet50", epochs=10, forms=("plain", "expert", "tfspeed")),
    Job("transfer", epochs=10),
)
ON_A_CPU = (
    Job("cnn", epochs=6, shrink=5),
    Job("small_images", epochs=4, shrink=40),
    Job("deblur", epochs=4, shrink=16),
    Job("chess", epochs=4),
    Job("transfer", epochs=30, shrink=6),
)
MEAN_TARGET, LEAST = 1.5, 0.97  # of the expert's speed on a GPU, as whole first runs
TRANSFER_TARGET, TRANSFER_EPOCH = 5, 2  # on a CPU: times plain's speed, and times the record's epoch
# A GPU adds up gradients in an order that varies, so two seeded runs of `python` part as well.
LOSS_TOLERANCE = {"gpu": 0.05, "cpu": 1e-3}


def _build_files() -> None:
    from benchmarks import files

    files.jpeg_folders()
    files.blurred_pairs()


def _cells(job: Job, found: Mapping[str, Timing]) -> dict[str, str]:
    def shown(form: str) -> str:
        if (timing := found.get(form)) is None:
            return "as the expert"
        use = "" if timing.gpu_percent is None else f", GPU {timing.gpu_percent:.0f}%"
        return f"{timing.seconds:.1f} s ({timing.epoch:.2f} s{use})"

    losses = (f"{found[form].losses[-1]:.4f}" for form in ("plain", "tfspeed"))
    return {
        "Job: whole (later epoch)": f"{job.name}, {job.epochs} epochs",
        **{form: shown(form) for form in ("plain", "expert", "record", "tfspeed")},
        "Last loss: python, tfspeed": ", ".join(losses),
    }


def _other_loss(job: Job, found: Mapping[str, Timing], device: str) -> list[str]:
    ours, plain = found["tfspeed"].losses[0], found["plain"].losses[0]
    is_same = math.isclose(ours, plain, rel_tol=LOSS_TOLERANCE[device])
    return [] if is_same else [f"{job.name}: the first epoch's loss is {ours}, not {plain}"]


def on_a_gpu() -> Iterator[Result]:
    with gpus.driver() as driver:
        visible = gpus.visible(driver.gpus)
    if not visible:
        yield Result({"On a GPU": "nothing was run", "Found": "NVIDIA's driver shows no GPU"})
        return
    yield from run_checks(meanwhile=_build_files)
    leads = []
    for job, found in timings(ON_A_GPU, overlap=True):
        leads.append(lead := found["expert"].seconds / found["tfspeed"].seconds)
        misses = [f"{job.name}: {lead:.2f}x the expert, under {LEAST}x"] if lead < LEAST else []
        cells = {**_cells(job, found), "tfspeed / expert": f"{lead:.2f}x"}
        yield Result(cells, (*misses, *_other_loss(job, found, "gpu")))
    mean = statistics.geometric_mean(leads)
    cells = {
        "GPU": visible[0].name,
        "tfspeed / expert, geometric mean": f"{mean:.2f}x",
        "Target": f"{MEAN_TARGET}x",
    }
    yield Result(cells, (f"on a GPU: {mean:.2f}x the expert, under {MEAN_TARGET}x",) * (mean < MEAN_TARGET))


def on_a_cpu(job: Job) -> Iterator[Result]:
    _build_files()
    for _, found in timings([job], overlap=False):
        ours, misses = found["tfspeed"], _other_loss(job, found, "cpu")
        behind = ours.epoch / min(found["expert"].epoch, found["record"].epoch)
        if behind > (TRANSFER_EPOCH if job.name == "transfer" else 1 / LEAST):
            misses.append(f"{job.name}: later epochs take {behind:.2f} times as long as the best by hand")
        if job.name == "transfer" and (gain := found["plain"].seconds / ours.seconds) < TRANSFER_TARGET:
            misses.append(f"transfer: {gain:.1f}x, under {TRANSFER_TARGET}x")
        yield Result(_cells(job, found), tuple(misses))


PARTS = {"gpu": on_a_gpu}
CPU_PARTS = {f"job-{job.name}": lambda job=job: on_a_cpu(job) for job in ON_A_CPU}
