"""One adapter for each framework that trains. Imports none of them."""

import sys
from typing import Any

from tfspeed.adapters.frameworks.keras_2 import Keras2
from tfspeed.adapters.frameworks.keras_3 import Keras3
from tfspeed.adapters.frameworks.keras_on_jax import KerasOnJax
from tfspeed.adapters.frameworks.keras_on_tensorflow import KerasOnTensorFlow
from tfspeed.adapters.frameworks.keras_on_torch import KerasOnTorch

_ADAPTERS = {
    "tensorflow": KerasOnTensorFlow(),
    "jax": KerasOnJax(),
    "torch": KerasOnTorch(),
    "keras-2": Keras2(),
}


def name_of(model: Any) -> str:
    """Return "keras-2" for a model of `tf_keras`, and else the name of Keras 3's backend."""
    legacy = getattr(sys.modules.get("tf_keras"), "Model", None)
    return "keras-2" if legacy in type(model).__mro__ else sys.modules["keras"].backend.backend()


def of(model: Any) -> Keras3:
    return _ADAPTERS.get(name_of(model)) or Keras3()
