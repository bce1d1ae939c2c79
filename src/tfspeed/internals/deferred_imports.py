"""Put off the imports that Keras makes for features which a training seldom uses. Imports no TensorFlow.

Keras imports SciPy's signal processing for audio files, pyplot for galleries and IPython for its file editor.
JAX is imported for a converter and a checkpoint. Those modules get stand-ins, which import on first use.
"""

import builtins
import contextlib
import functools
import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from tfspeed.internals.imports import after_import
from tfspeed.internals.patches import Original, Undo, patched

_ORBAX = "keras.src.callbacks.orbax_checkpoint"
# For each module, the package that it imports at its top, and uses only in its functions.
_SELDOM_USED = {
    "keras.src.utils.audio_dataset_utils": "scipy",
    "keras.src.visualization.plot_image_gallery": "matplotlib",
    "keras.src.visualization.plot_bounding_box_gallery": "matplotlib",
    "keras.src.saving.file_editor": "IPython",
    "tensorflow.lite.python.util": "jax",
    _ORBAX: "jax",
    "tensorflow.python.keras.engine.training_v1": "scipy",
    "tensorflow.python.keras.engine.training_arrays_v1": "scipy",
    "tf_keras.src.engine.training_v1": "scipy",
    "tf_keras.src.engine.training_arrays_v1": "scipy",
    "tf_keras.src.preprocessing.image": "scipy",
}
# Submodules that come with a package, and that a script may use after importing only their parent.
_BROUGHT_ALONG = {"matplotlib": "PIL.PngImagePlugin", "IPython": "logging.config", "jax": "http.server"}
_DRAWS_AS_IMPORTED = "jax._src.clusters"  # from NumPy's global generator


def defer_seldom_used(table: Mapping[str, str] = _SELDOM_USED) -> Undo:
    """Give stand-ins to those of the table's modules that are imported from now on."""
    waits = contextlib.ExitStack()
    for importer, package in table.items():
        waits.callback(after_import(importer, lambda: None, _deferring(importer, package)))
    return waits.close


class _Deferred:
    """Stands for a module or a function, which it loads when it is first used."""

    def __init__(self, load: Callable[[], Any]) -> None:
        self.__load = functools.cache(load)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Code that inspects every global asks for these.
            raise AttributeError(name)
        return getattr(self.__load(), name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__load()(*args, **kwargs)


@contextlib.contextmanager
def _deferring(importer: str, package: str) -> Iterator[None]:
    def import_(
        original: Original,
        name: str,
        globals: Any = None,
        locals: Any = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> Any:
        is_listed = name.partition(".")[0] == package and (globals or {}).get("__name__") == importer
        if level or not is_listed or package in sys.modules or importlib.util.find_spec(package) is None:
            return original(name, globals, locals, fromlist, level)
        if package == "jax":
            # JAX's draws must not be missing from a seeded stream, or fall into one that is seeded later.
            if _is_numpy_seeded():
                return original(name, globals, locals, fromlist, level)
            after_import(_DRAWS_AS_IMPORTED, _ignore, _numpy_stream_kept())
        if along := _BROUGHT_ALONG.get(package):
            after_import(along.partition(".")[0], functools.partial(_import_if_it_works, along))

        def load(member: str | None) -> Any:
            module = original(name, None, None, fromlist)
            return sys.modules[name] if member is None else getattr(module, member)

        if fromlist:
            return SimpleNamespace(**{each: _Deferred(functools.partial(load, each)) for each in fromlist})
        whole: Any = _Deferred(functools.partial(load, None))
        if (
            importer == _ORBAX
        ):  # As it is imported, it adds this function to a JAX that is too old to have it.
            whole.monitoring = SimpleNamespace(record_scalar=_ignore)
            after_import(package, _mend_old_jax)
        if "." in name:
            # A script may import only `a`, and use the `a.b` that Keras has imported.
            after_import(package, functools.partial(_import_if_it_works, name))
        for part in reversed(name.split(".")[1:]):  # `import a.b as c` takes `b` from what it is given.
            whole = SimpleNamespace(**{part: whole})
        return whole

    with patched((builtins, "__import__", import_)):
        yield


def _is_numpy_seeded() -> bool:
    random = sys.modules.get("numpy.random")
    return random is not None and getattr(random.get_bit_generator(), "seed_seq", None) is None


@contextlib.contextmanager
def _numpy_stream_kept() -> Iterator[None]:
    random = importlib.import_module("numpy.random")
    state = random.get_state(legacy=False)
    try:
        yield
    finally:
        random.set_state(state)


def _ignore(*_: Any, **__: Any) -> None:
    pass


def _mend_old_jax() -> None:
    if (monitoring := sys.modules.get("jax.monitoring")) is not None:
        vars(monitoring).setdefault("record_scalar", _ignore)


def _import_if_it_works(name: str) -> None:
    with contextlib.suppress(ImportError):
        importlib.import_module(name)
