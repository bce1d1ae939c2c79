"""A program that prints what the installed TensorFlow and Keras say of themselves, as JSON.

It runs in a process of its own, since a broken installation may crash it. Each line that it prints replaces
the one before, so a crash leaves what was learned until then.
"""

import contextlib
import json
import os
import sys
from typing import Any

MARK = "tfspeed-installation "


def main() -> None:
    facts: dict[str, Any] = {}

    def publish(**more: Any) -> None:
        facts.update(more)
        print(f"\n{MARK}{json.dumps(facts)}", flush=True)

    # On import, JAX would look for a TPU, and on its first call take most of each GPU's memory.
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", TPU_SKIP_MDS_QUERY="1")
    import tensorflow as tf

    publish(tensorflow=tf.__version__, cuda_build=tf.test.is_built_with_cuda())
    with contextlib.suppress(ImportError, AttributeError):
        from tensorflow.python.util import _pywrap_util_port

        publish(onednn=_pywrap_util_port.IsMklEnabled())
    # Listing them takes no memory on a GPU. Running an op does, so the one below stays on the CPU.
    publish(gpus=len(tf.config.list_physical_devices("GPU")))
    tf.config.set_visible_devices([], "GPU")
    publish(computes=float(tf.reduce_sum(tf.matmul(tf.ones([2, 2]), tf.ones([2, 2])))) == 8)

    import keras

    publish(keras=keras.__version__, backend=(backend := keras.backend.backend()))
    if backend in ("jax", "torch"):
        publish(backend_version=sys.modules[backend].__version__)
        publish(backend_gpus=_gpus_of_jax() if backend == "jax" else sys.modules[backend].cuda.device_count())
    if os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True"):
        import tf_keras

        publish(legacy_keras=tf_keras.__version__)


def _gpus_of_jax() -> int:
    import jax

    if "cuda" not in (jax.config.jax_platforms or "cuda").replace("gpu", "cuda"):
        return 0
    jax.config.update("jax_platforms", "cuda")
    try:
        return jax.local_device_count()
    except (RuntimeError, AssertionError):
        return 0


if __name__ == "__main__":
    main()
