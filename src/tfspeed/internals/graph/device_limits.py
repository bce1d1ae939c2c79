"""Ask TensorFlow how much memory it may use on a device."""

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.client import pywrap_tf_session
from tensorflow.python.eager import context


def memory_limit(device: str) -> int:
    """Return the bytes that were free there when TensorFlow started, or the script's limit, or else 0."""
    context.ensure_initialized()
    wanted = tf.DeviceSpec.from_string(device).replace(job="localhost", replica=0, task=0).to_string()
    # The public ways to list the devices would set them up a second time.
    listed = pywrap_tfe.TFE_ContextListDevices(context.context()._handle)
    try:
        numbers = range(pywrap_tfe.TF_DeviceListCount(listed))
        found = (n for n in numbers if pywrap_tfe.TF_DeviceListName(listed, n) == wanted)
        return next((int(pywrap_tf_session.TF_DeviceListMemoryBytes(listed, n)) for n in found), 0)
    finally:
        pywrap_tfe.TF_DeleteDeviceList(listed)
