"""Check that TensorFlow uses what the CPU has, with as many threads as it may run."""

from collections.abc import Iterator

from tfspeed.machine.cpu import BFLOAT16
from tfspeed.machine.system_info import SystemInfo
from tfspeed.report import units
from tfspeed.report.parts.checkup import CheckResult, failed, passed

_X86 = {
    "AVX2": {"avx2"},
    "AVX-512": {"avx512f"},
    "VNNI": {"avx512_vnni", "avx_vnni"},
    "bfloat16": BFLOAT16,
    "AMX": {"amx_tile"},
}
_ARM = {"int8 dot products": {"asimddp", "dotprod"}, "bfloat16": BFLOAT16, "SVE": {"sve"}}
_NEED_ONEDNN = ("AVX-512", "VNNI", "bfloat16", "AMX")
_UNCAPPED = ("ALL", "DEFAULT")


def _instruction_sets(system: SystemInfo) -> dict[str, bool]:
    known = _X86 if "sse2" in system.features else _ARM
    return {name: bool(system.features & flags) for name, flags in known.items()}


def instructions(system: SystemInfo) -> Iterator[CheckResult]:
    if not system.features:
        yield passed("CPU", f"{system.cpu}; this system does not tell its instructions")
        return
    has = _instruction_sets(system)
    clauses = [
        f"{word} {', '.join(names)}"
        for word, present in (("has", True), ("lacks", False))
        if (names := [name for name in has if has[name] == present])
    ]
    advice = "`tfspeed tune --allow precision` tries bfloat16." if has["bfloat16"] else ""
    yield passed("CPU", "; ".join([system.cpu, *clauses]), advice)
    if unused := system.installation.unused_features:
        advice = "Nothing: matrix products and convolutions choose their instructions as they run."
        yield passed("Build", f"its plain kernels do not use {', '.join(unused)}", advice)


def onednn(system: SystemInfo) -> Iterator[CheckResult]:
    enabled, is_set = system.installation.onednn, "TF_ENABLE_ONEDNN_OPTS" in system.environment
    if enabled is None:
        return
    wasted = [name for name in _NEED_ONEDNN if _instruction_sets(system).get(name)]
    caps = [
        (name, system.environment[name])
        for name in ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA")
        if (system.environment.get(name) or "ALL").upper() not in _UNCAPPED
    ]
    if enabled and caps:
        yield failed(
            "oneDNN",
            "capped-instructions",
            cause=f"{caps[0][0]} holds oneDNN to {caps[0][1]}",
            cost="any newer instructions of this CPU go unused",
            cure=f"Unset {caps[0][0]}, unless results must match those of an older machine.",
        )
    elif enabled:
        yield passed("oneDNN", "on")
    elif wasted and is_set:
        yield failed(
            "oneDNN",
            "onednn-off",
            cause="TF_ENABLE_ONEDNN_OPTS turns oneDNN off",
            cost=f"most kernels do without this CPU's {', '.join(wasted)}",
            cure="Set TF_ENABLE_ONEDNN_OPTS=1. Results change only by rounding.",
        )
    else:
        why = "as TF_ENABLE_ONEDNN_OPTS asks" if is_set else "the default here"
        yield passed("oneDNN", f"off, {why}", "To train on the CPU, time TF_ENABLE_ONEDNN_OPTS=1 too.")


def cores(system: SystemInfo) -> Iterator[CheckResult]:
    found = f"{system.allowed_cores} logical, on {units.counted(system.sockets, 'socket')}"
    if system.quota is not None:
        found += f", with a quota of {system.quota:g}"
    advice = "Memory across sockets is slow: time `numactl -N 0 -m 0 COMMAND` too, or one worker a socket."
    yield passed("Cores", found, advice if system.sockets > 1 else "")


def threads(system: SystemInfo) -> Iterator[CheckResult]:
    usable = system.usable_cores
    # TensorFlow counts the cores of its affinity, and knows nothing of a quota.
    intra_op = _number(system, "TF_NUM_INTRAOP_THREADS") or system.allowed_cores
    inter_op = _number(system, "TF_NUM_INTEROP_THREADS") or system.allowed_cores
    if intra_op > usable:
        cure = f"Set TF_NUM_INTRAOP_THREADS={usable}"
        if system.allowed_cores > usable:
            cure += ", or pin the job to that many cores (--cpuset-cpus in Docker), which tf.data heeds too"
        yield failed(
            "Threads",
            "too-many-threads",
            cause=f"TensorFlow runs an op on {intra_op} threads and may use {units.counted(usable, 'core')}",
            cost="they wait for each other",
            cure=f"{cure}.",
        )
    # One thread for each physical core is half the logical ones, and often best.
    elif intra_op < usable // 2 and not system.installation.gpus:
        yield failed(
            "Threads",
            "too-few-threads",
            cause=f"TF_NUM_INTRAOP_THREADS holds an op to {intra_op} of {usable} cores",
            cost="the others idle while the model runs",
            cure="Unset it, unless several jobs share this machine.",
        )
    else:
        yield passed("Threads", f"{intra_op} inside an op, {inter_op} between ops")


def _number(system: SystemInfo, variable: str) -> int:
    text = system.environment.get(variable, "").strip()
    return int(text) if text.isdecimal() else 0
