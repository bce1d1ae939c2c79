"""Check that TensorFlow and Keras work, and are installed once each."""

import re
import signal
from collections.abc import Iterator

from tfspeed.machine.system_info import (
    BACKENDS,
    KERAS_PACKAGES,
    PLATFORM_BUILDS,
    TENSORFLOW_PACKAGES,
    SystemInfo,
)
from tfspeed.report.parts.checkup import CheckResult, failed, passed

_OLDEST_TENSORFLOW, _OLDEST_KERAS = (2, 18), (3, 7)


def tensorflow(system: SystemInfo) -> Iterator[CheckResult]:
    installation = system.installation
    if not (installation.tensorflow and installation.computes):
        if str(signal.strsignal(signal.SIGILL)) in (installation.failure or ""):
            cure = "This build needs instructions that the CPU or its emulator lacks. Use one built for it."
        elif installed := [name for name in TENSORFLOW_PACKAGES if name in system.packages]:
            cure = f"Run `pip check`, then `pip install --force-reinstall {installed[0]}`."
        else:
            cure = "Run `pip install tensorflow`."
        yield failed(
            "TensorFlow",
            "broken-tensorflow",
            cause=f"TensorFlow does not work ({installation.failure or 'it multiplies wrongly'})",
            cost="nothing can train",
            cure=cure,
            kind="wrong",
        )
    elif _release(installation.tensorflow) < _OLDEST_TENSORFLOW:
        yield failed(
            "TensorFlow",
            "old-tensorflow",
            cause=f"TensorFlow {installation.tensorflow} is older than {_dotted(_OLDEST_TENSORFLOW)}",
            cost="tfspeed may leave scripts as written",
            cure="Run `pip install --upgrade tensorflow`.",
        )
    else:
        cuda = "with" if installation.cuda_build else "without"
        yield passed("TensorFlow", f"{installation.tensorflow}, built {cuda} CUDA")


def clashes(system: SystemInfo) -> Iterator[CheckResult]:
    installed = system.packages
    versions = [installed.get(name) for name in TENSORFLOW_PACKAGES]
    strays = [name for name in PLATFORM_BUILDS if installed.get(name) not in versions]
    for library, names in (("TensorFlow", (*TENSORFLOW_PACKAGES, *strays)), ("Keras", KERAS_PACKAGES)):
        present = [name for name in names if name in installed]
        if len(present) > 1:
            listed = " and ".join(f"{name} {installed[name]}" for name in present)
            keep = "'tensorflow[and-cuda]'" if library == "TensorFlow" and system.driver.gpus else present[0]
            yield failed(
                "Packages",
                f"clashing-{library.lower()}",
                cause=f"{listed} write the same files",
                cost="what runs depends on the order in which they were installed",
                cure=f"Run `pip uninstall {' '.join(present)}`, then install one: `pip install {keep}`.",
                kind="wrong",
            )


def keras(system: SystemInfo) -> Iterator[CheckResult]:
    installation = system.installation
    backend = installation.backend or system.environment.get("KERAS_BACKEND") or "tensorflow"
    if not installation.computes:
        return
    if backend not in BACKENDS:
        yield failed(
            "Keras",
            "other-backend",
            cause=f"Keras is set to run on {backend}",
            cost="that backend cannot train a model",
            cure="Set KERAS_BACKEND to tensorflow, jax or torch, or change it in ~/.keras/keras.json.",
        )
    elif installation.keras is None:
        yield failed(
            "Keras",
            "broken-keras",
            cause=f"Keras does not import ({installation.failure})",
            cost="no Keras model can train",
            cure="Check ~/.keras/keras.json, then run `pip install --force-reinstall keras`."
            if backend == "tensorflow"
            else f"It is set to use {BACKENDS[backend]}: run `pip install {backend}`, or set KERAS_BACKEND.",
            kind="wrong",
        )
    elif (release := _release(installation.keras)) < _OLDEST_KERAS:
        is_legacy = release < (3,)
        yield failed(
            "Keras",
            "legacy-keras" if is_legacy else "old-keras",
            cause=f"Keras {installation.keras} is older than {_dotted(_OLDEST_KERAS)}",
            cost="tfspeed does not see its calls of fit" if is_legacy else "tfspeed may leave fit as written",
            cure="Run `pip install --upgrade keras`.",
        )
    elif installation.legacy_keras:
        advice = "`tune`, `launch` and `compress` need Keras 3."
        yield passed("Keras", f"tf_keras {installation.legacy_keras}, by TF_USE_LEGACY_KERAS", advice)
    elif system.environment.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True"):
        yield failed(
            "Keras",
            "legacy-keras",
            cause="TF_USE_LEGACY_KERAS makes tf.keras mean tf_keras, which does not import",
            cost="no model of tf.keras can train",
            cure="Unset it, or run `pip install tf-keras`.",
            kind="wrong",
        )
    else:
        named = " ".join(filter(None, (BACKENDS[backend], installation.backend_version)))
        yield passed("Keras", f"{installation.keras}, on {named}")


def _dotted(release: tuple[int, ...]) -> str:
    return ".".join(map(str, release))


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
