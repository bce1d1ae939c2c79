"""Whether TensorFlow and Keras work, and are installed once each."""

import re
import signal
from collections.abc import Iterator

from tfspeed.machine.checks.lines import CheckResult, faulty, fine
from tfspeed.machine.stack import KERASES, PLATFORM_BUILDS, TENSORFLOWS, SystemInfo

_OLDEST_TENSORFLOW = (2, 18)


def tensorflow(stack: SystemInfo) -> Iterator[CheckResult]:
    told = stack.installation
    if not (told.tensorflow and told.computes):
        if str(signal.strsignal(signal.SIGILL)) in (told.failure or ""):
            cure = "This build needs instructions that the CPU or its emulator lacks. Use one built for it."
        elif installed := [name for name in TENSORFLOWS if name in stack.packages]:
            cure = f"Run `pip check`, then `pip install --force-reinstall {installed[0]}`."
        else:
            cure = "Run `pip install tensorflow`."
        yield faulty(
            "TensorFlow",
            "broken-tensorflow",
            cause=f"TensorFlow does not work ({told.failure or 'it multiplies wrongly'})",
            cost="nothing can train",
            cure=cure,
            kind="wrong",
        )
    elif _release(told.tensorflow) < _OLDEST_TENSORFLOW:
        yield faulty(
            "TensorFlow",
            "old-tensorflow",
            cause=f"TensorFlow {told.tensorflow} is older than {'.'.join(map(str, _OLDEST_TENSORFLOW))}",
            cost="tfspeed may leave scripts as written",
            cure="Run `pip install --upgrade tensorflow`.",
        )
    else:
        yield fine("TensorFlow", f"{told.tensorflow}, built {'with' if told.cuda_build else 'without'} CUDA")


def clashes(stack: SystemInfo) -> Iterator[CheckResult]:
    installed = stack.packages
    strays = [name for name in PLATFORM_BUILDS if installed.get(name) not in map(installed.get, TENSORFLOWS)]
    for library, names in (("TensorFlow", (*TENSORFLOWS, *strays)), ("Keras", KERASES)):
        present = [name for name in names if name in installed]
        if len(present) > 1:
            listed = " and ".join(f"{name} {installed[name]}" for name in present)
            keep = "'tensorflow[and-cuda]'" if library == "TensorFlow" and stack.driver.gpus else present[0]
            yield faulty(
                "Packages",
                f"clashing-{library.lower()}",
                cause=f"{listed} write the same files",
                cost="what runs depends on the order in which they were installed",
                cure=f"Run `pip uninstall {' '.join(present)}`, then install one: `pip install {keep}`.",
                kind="wrong",
            )


def keras(stack: SystemInfo) -> Iterator[CheckResult]:
    told = stack.installation
    backend = told.backend or stack.environment.get("KERAS_BACKEND") or "tensorflow"
    if not told.computes:
        return
    if backend != "tensorflow":
        yield faulty(
            "Keras",
            "other-backend",
            cause=f"Keras is set to run on {backend}",
            cost="its models do not run on TensorFlow",
            cure="Set KERAS_BACKEND=tensorflow, or change the backend in ~/.keras/keras.json.",
        )
    elif told.keras is None:
        yield faulty(
            "Keras",
            "broken-keras",
            cause=f"Keras does not import ({told.failure})",
            cost="no Keras model can train",
            cure="Check ~/.keras/keras.json, then run `pip install --force-reinstall keras`.",
            kind="wrong",
        )
    elif _release(told.keras) < (3,) or stack.environment.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True"):
        old = _release(told.keras) < (3,)
        yield faulty(
            "Keras",
            "legacy-keras",
            cause=f"Keras is at {told.keras}" if old else "TF_USE_LEGACY_KERAS makes tf.keras mean Keras 2",
            cost="tfspeed does not see its calls of fit",
            cure="Run `pip install --upgrade keras`."
            if old
            else "Unset it, unless the script needs Keras 2.",
        )
    else:
        yield fine("Keras", f"{told.keras}, on TensorFlow")


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
