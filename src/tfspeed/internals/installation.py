"""A program that prints what the installed TensorFlow and Keras say of themselves, as JSON.

It runs in a process of its own, since a broken installation may crash it. Each line that it prints replaces
the one before, so a crash leaves what was learned until then.
"""

import contextlib
import json
from typing import Any

MARK = "tfspeed-installation "


def main() -> None:
    facts: dict[str, Any] = {}

    def publish(**more: Any) -> None:
        facts.update(more)
        print(f"\n{MARK}{json.dumps(facts)}", flush=True)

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

    publish(keras=keras.__version__, backend=keras.backend.backend())


if __name__ == "__main__":
    main()
