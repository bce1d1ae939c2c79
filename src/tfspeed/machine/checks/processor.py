"""Whether TensorFlow uses what the CPU has, with as many threads as it may run."""

from collections.abc import Iterator

from tfspeed.machine.checks.lines import CheckResult, faulty, fine
from tfspeed.machine.cpu import BFLOAT16
from tfspeed.machine.stack import SystemInfo
from tfspeed.report import units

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


def _has(stack: SystemInfo) -> dict[str, bool]:
    known = _X86 if "sse2" in stack.features else _ARM
    return {name: bool(stack.features & flags) for name, flags in known.items()}


def instructions(stack: SystemInfo) -> Iterator[CheckResult]:
    if not stack.features:
        yield fine("CPU", f"{stack.cpu}; this system does not tell its instructions")
        return
    has = _has(stack)
    told = [
        f"{word} {', '.join(names)}"
        for word, present in (("has", True), ("lacks", False))
        if (names := [name for name in has if has[name] == present])
    ]
    advice = "`tfspeed tune --allow precision` tries bfloat16." if has["bfloat16"] else ""
    yield fine("CPU", "; ".join([stack.cpu, *told]), advice)
    if unused := stack.installation.unused_features:
        advice = "Nothing: matrix products and convolutions choose their instructions as they run."
        yield fine("Build", f"its plain kernels do not use {', '.join(unused)}", advice)


def onednn(stack: SystemInfo) -> Iterator[CheckResult]:
    enabled = stack.installation.onednn
    if enabled is None:
        return
    wasted = [name for name in _NEED_ONEDNN if _has(stack).get(name)]
    caps = [
        (name, stack.environment[name])
        for name in ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA")
        if (stack.environment.get(name) or "ALL").upper() not in _UNCAPPED
    ]
    if enabled and caps:
        yield faulty(
            "oneDNN",
            "capped-instructions",
            cause=f"{caps[0][0]} holds oneDNN to {caps[0][1]}",
            cost="any newer instructions of this CPU go unused",
            cure=f"Unset {caps[0][0]}, unless results must match those of an older machine.",
        )
    elif enabled:
        yield fine("oneDNN", "on")
    elif wasted and "TF_ENABLE_ONEDNN_OPTS" in stack.environment:
        yield faulty(
            "oneDNN",
            "onednn-off",
            cause="TF_ENABLE_ONEDNN_OPTS turns oneDNN off",
            cost=f"most kernels do without this CPU's {', '.join(wasted)}",
            cure="Set TF_ENABLE_ONEDNN_OPTS=1. Results change only by rounding.",
        )
    else:
        why = (
            "as TF_ENABLE_ONEDNN_OPTS asks"
            if "TF_ENABLE_ONEDNN_OPTS" in stack.environment
            else "the default here"
        )
        yield fine("oneDNN", f"off, {why}", "To train on the CPU, time TF_ENABLE_ONEDNN_OPTS=1 too.")


def cores(stack: SystemInfo) -> Iterator[CheckResult]:
    found = f"{stack.allowed_cores} logical, on {units.counted(stack.sockets, 'socket')}"
    if stack.quota is not None:
        found += f", with a quota of {stack.quota:g}"
    advice = "Memory across sockets is slow: time `numactl -N 0 -m 0 COMMAND` too, or one worker a socket."
    yield fine("Cores", found, advice if stack.sockets > 1 else "")


def threads(stack: SystemInfo) -> Iterator[CheckResult]:
    usable = stack.usable_cores
    # TensorFlow counts the cores of its affinity, and knows nothing of a quota.
    asked = _number(stack, "TF_NUM_INTRAOP_THREADS")
    inside = asked or stack.allowed_cores
    between = _number(stack, "TF_NUM_INTEROP_THREADS") or stack.allowed_cores
    if inside > usable:
        cure = f"Set TF_NUM_INTRAOP_THREADS={usable}"
        if stack.allowed_cores > usable:
            cure += ", or pin the job to that many cores (--cpuset-cpus in Docker), which tf.data heeds too"
        yield faulty(
            "Threads",
            "too-many-threads",
            cause=f"TensorFlow runs an op on {inside} threads and may use {units.counted(usable, 'core')}",
            cost="they wait for each other",
            cure=f"{cure}.",
        )
    # One thread for each physical core is half the logical ones, and often best.
    elif inside < usable // 2 and not stack.installation.gpus:
        yield faulty(
            "Threads",
            "too-few-threads",
            cause=f"TF_NUM_INTRAOP_THREADS holds an op to {inside} of {usable} cores",
            cost="the others idle while the model runs",
            cure="Unset it, unless several jobs share this machine.",
        )
    else:
        yield fine("Threads", f"{inside} inside an op, {between} between ops")


def _number(stack: SystemInfo, variable: str) -> int:
    text = stack.environment.get(variable, "").strip()
    return int(text) if text.isdecimal() else 0
