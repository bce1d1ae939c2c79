"""Share one budget of each accelerator's memory among the data and the snapshots that tfspeed keeps there."""

import functools
import threading
import weakref

import tensorflow as tf

from tfspeed.internals.graph import device_limits

# The kinds of device that have a memory of their own, and on which XLA's loops are as fast as single steps.
ACCELERATORS = ("GPU",)
HOST = "/CPU:0"
_SHARE = 0.25
_USABLE_SHARE = 0.9  # The rest may lie in pieces that are too small.
_BYTES_IF_UNKNOWN = 1800 << 20
_NO_MEMORY = ("Dst tensor is not initialized", "RESOURCE_EXHAUSTED")

_lock = threading.Lock()
_claims: weakref.WeakKeyDictionary[object, dict[str, int]] = weakref.WeakKeyDictionary()


def accelerator_of(tensor: tf.Tensor | tf.Variable) -> str | None:
    """Return the name of the local accelerator on which the tensor lies, if it lies on one."""
    device = tf.DeviceSpec.from_string(getattr(tensor, "backing_device", tensor.device))
    name = f"/{device.device_type}:{device.device_index}"
    return name if device.job == "localhost" and is_accelerator(name) else None


def is_accelerator(device: str) -> bool:
    return tf.DeviceSpec.from_string(device).device_type in ACCELERATORS


def bytes_of(tensors: object) -> int:
    return sum((part.shape.num_elements() or 0) * part.dtype.size for part in tf.nest.flatten(tensors))


@functools.cache
def capacity(device: str) -> int:
    """Return the bytes that TensorFlow may use there, which leaves out what other processes had taken."""
    return (device_limits.memory_limit(device) if is_accelerator(device) else 0) or _BYTES_IF_UNKNOWN


def budget(device: str) -> int:
    return int(_SHARE * capacity(device))


def room(device: str) -> int:
    """Return what is left of the budget, and at most half of what the job has never yet needed."""
    with _lock:
        claimed = sum(sizes.get(device, 0) for sizes in _claims.values())
    return max(min(budget(device) - claimed, (capacity(device) - _peak(device)) // 2), 0)


def is_tight(device: str) -> bool:
    """Return whether the job has come so near the device's limit that nothing more should stay there."""
    return _peak(device) > _USABLE_SHARE * capacity(device)


def take(owner: object, device: str, size: int) -> bool:
    """Set `size` more bytes aside for as long as `owner` lives, and return whether there was room."""
    if size > room(device):
        return False
    claim(owner, device, size)
    return True


def claim(owner: object, device: str, size: int) -> None:
    """Count `size` more bytes that `owner` needs in any case, so that they leave less room for others."""
    with _lock:
        sizes = _claims.setdefault(owner, {})
        sizes[device] = sizes.get(device, 0) + size


def give_back(owner: object) -> None:
    with _lock:
        _claims.pop(owner, None)


def ran_out(error: tf.errors.OpError) -> bool:
    """Return whether memory was lacking. A failed copy and a failed autotuning are errors of other types."""
    return isinstance(error, tf.errors.ResourceExhaustedError) or any(s in error.message for s in _NO_MEMORY)


def alias_of(tensor: tf.Tensor) -> tf.Tensor:
    """Return another tensor on the same memory. Each keeps its copies on other devices until it dies."""
    with tf.device(tensor.backing_device):
        return tf.identity(tensor)


def copied_to(device: str, tensor: tf.Tensor) -> tf.Tensor:
    alias = alias_of(tensor)
    with tf.device(device):
        return tf.identity(alias)


def widened(tensor: tf.Tensor) -> tf.Tensor:
    """Return the tensor in a type that can stay on a GPU. TensorFlow keeps an int32 on the host."""
    with tf.device(HOST):
        return tf.cast(tensor, tf.int64) if tensor.dtype == tf.int32 else tensor


def kept(owner: object, tensor: tf.Tensor) -> tf.Tensor:
    """Return the tensor, or its copy on the host if its accelerator has no room for `owner` to keep it."""
    device = accelerator_of(tensor)
    return tensor if device is None or take(owner, device, bytes_of(tensor)) else copied_to(HOST, tensor)


def _peak(device: str) -> int:
    if not is_accelerator(device):
        return 0  # The host's use says nothing of a capacity that is a GPU's.
    try:
        return int(tf.config.experimental.get_memory_info(device.lstrip("/"))["peak"])
    except ValueError:  # Not every device counts.
        return 0
