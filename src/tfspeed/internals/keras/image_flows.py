"""Know the module of ImageDataGenerator, in Keras 3 and in Keras 2, and call its code in parts."""

import copy
import functools
import importlib
import inspect
import io
import sys
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np

_MODULES = {"keras": "keras.src.legacy.preprocessing.image", "tf_keras": "tf_keras.src.preprocessing.image"}
_MAKE_BATCH = "_get_batches_of_transformed_samples"
_GENERATORS_METHODS = ("get_random_transform", "apply_transform", "standardize")
_HELPERS = (
    "apply_affine_transform",
    "transform_matrix_offset_center",
    "apply_channel_shift",
    "apply_brightness_shift",
    "flip_axis",
)
_LOADING = ("load_img", "img_to_array", "array_to_img")


@functools.cache
def image_module(library: str) -> "ImageModule | None":
    try:
        return (
            ImageModule(library, importlib.import_module(_MODULES[library])) if library in _MODULES else None
        )
    except ImportError:
        return None  # It has been deprecated for years, and may go.


class ImageModule:
    def __init__(self, library: str, module: Any) -> None:
        self._library, self._module = library, module
        self._of_files = (module.DirectoryIterator, module.DataFrameIterator)
        self._flows = (*self._of_files, module.NumpyArrayIterator)
        self.batch_methods = [
            (module.BatchFromFilesMixin, _MAKE_BATCH),
            (module.NumpyArrayIterator, _MAKE_BATCH),
        ]

    def is_flow(self, value: object) -> bool:
        return issubclass(type(value), self._flows)

    def reads_files(self, flow: object) -> bool:
        return type(flow) in self._of_files

    def what_is_changed(self, flow: Any) -> str | None:
        """Return the name of a class or a function that makes the flow's pictures and is not Keras's own."""
        module, generator = self._module, flow.image_data_generator
        if type(flow) not in self._flows:
            return type(flow).__name__
        if type(generator) is not module.ImageDataGenerator:
            return type(generator).__name__
        own = (name for name in _GENERATORS_METHODS if name in vars(generator))
        holders = [(type(generator), _GENERATORS_METHODS), (module, _HELPERS), (module.image_utils, _LOADING)]
        found = [(name, getattr(holder, name), self._library) for holder, names in holders for name in names]
        if (pillow := sys.modules.get("PIL.Image")) is not None:
            found += [("PIL.Image.open", pillow.open, "PIL"), ("Image.resize", pillow.Image.resize, "PIL")]
            found += [("Image.convert", pillow.Image.convert, "PIL")]
        patched = (name for name, function, library in found if not _is_from(function, f"{library}."))
        is_replaced = _MAKE_BATCH in vars(flow) or not _is_from(self._batch_method(flow), f"{self._library}.")
        return next(own, None) or next(patched, _MAKE_BATCH if is_replaced else None)

    def draws_alone(self, generator: Any) -> bool:
        """Return whether no code but Keras's runs between the draws for two pictures."""
        function = generator.preprocessing_function
        return function is None or _is_from(function, f"{self._library}.src.applications.")

    def decoding_of(self, flow: Any) -> str:
        """Return a name for all that a decoded picture depends on, besides its file."""
        pillow = (sys.modules.get(name) for name in ("PIL.ImageFile", "PIL.Image"))
        limits = map(getattr, pillow, ("LOAD_TRUNCATED_IMAGES", "MAX_IMAGE_PIXELS"), (False, None))
        return repr((self._module.__name__, _loading_of(flow), *limits))

    def decoded(self, flow: Any, file: io.BytesIO | str) -> np.ndarray:
        with self._module.image_utils.load_img(file, **_loading_of(flow)) as image:
            return np.asarray(image)

    def as_floats(self, flow: Any, picture: np.ndarray) -> np.ndarray:
        """Return a copy of a decoded picture, laid out as Keras would have loaded it."""
        floats: np.ndarray = self._module.image_utils.img_to_array(picture, data_format=flow.data_format)
        return floats.copy("K") if floats.dtype == picture.dtype else floats

    def resampled(
        self, planes: np.ndarray, drawn: Mapping[str, Any], mode: str, order: int, filler: float
    ) -> np.ndarray:
        return np.asarray(
            self._module.apply_affine_transform(planes, **drawn, fill_mode=mode, order=order, cval=filler)
        )

    def transform_moved(self, generator: Any, picture: np.ndarray, drawn: Mapping[str, Any]) -> np.ndarray:
        """Return what `apply_transform` makes of a picture after it has resampled it."""
        return np.asarray(
            self._without_resampling(type(generator).apply_transform)(generator, picture, drawn)
        )

    @staticmethod
    @functools.lru_cache(maxsize=4)
    def _without_resampling(apply_transform: FunctionType) -> Callable[..., Any]:
        return _with_globals(apply_transform, apply_affine_transform=_first)

    def batch_of(self, flow: Any, indices: Any, pictures: Iterator[np.ndarray]) -> Any:
        """Return the batch that Keras's method makes, if these are the pictures that it has finished."""
        twin = copy.copy(flow)
        twin.image_data_generator = SimpleNamespace(
            get_random_transform=_first, apply_transform=_first, standardize=lambda _: next(pictures)
        )
        loading = SimpleNamespace(
            load_img=lambda *_, **__: _NO_PICTURE,
            img_to_array=_first,
            array_to_img=self._module.image_utils.array_to_img,
        )
        return _with_globals(self._batch_method(flow), image_utils=loading)(twin, indices)

    def _batch_method(self, flow: Any) -> Any:
        """Return the flow's method for a batch, from under the patches of ours."""
        method = getattr(type(flow), _MAKE_BATCH)
        return inspect.unwrap(method, stop=lambda wrapper: not _is_from(wrapper, "tfspeed."))


_NO_PICTURE = np.empty(0)


def _first(value: Any, *_: Any, **__: Any) -> Any:
    return value


def _loading_of(flow: Any) -> dict[str, Any]:
    names = ("color_mode", "target_size", "interpolation", "keep_aspect_ratio")
    return {name: getattr(flow, name) for name in names}


def _is_from(function: object, package: str) -> bool:
    # Not by `__module__`, which a wrapper copies.
    return isinstance(function, FunctionType) and function.__globals__.get("__name__", "").startswith(package)


def _with_globals(function: FunctionType, **replaced: Any) -> Callable[..., Any]:
    """Return a copy of the function that finds other things under these names. Others are not affected."""
    space = {**function.__globals__, **replaced}
    return FunctionType(function.__code__, space, None, function.__defaults__, function.__closure__)
