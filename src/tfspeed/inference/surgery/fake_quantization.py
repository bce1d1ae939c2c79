"""Fake-quantization layers: they round as int8 will, and still pass gradients.

Saved models hold their class names, configs and order of weights, so those are a stored format.
"""

from typing import Any

import keras
import tensorflow as tf

from tfspeed.inference.surgery.network import kernel_of

_SLOWEST_RATE = 0.01
_NARROWEST = 1e-6
# Adam moves a weight by about the learning rate a step, which is far too little for the logarithm of a range.
_RANGE_GAIN = 30.0


@keras.saving.register_keras_serializable("tfspeed")
class RoundedActivation(keras.Layer):
    """Rounds to 256 levels. Their range follows the batches' extremes, times a factor that is learned.

    The factor lets training give up rare outliers for finer steps, as in Esser et al.'s "Learned step size
    quantization".
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.supports_masking = True

    def build(self, input_shape: Any) -> None:
        def scalar(name: str, start: float, **kwargs: Any) -> Any:
            initializer = keras.initializers.Constant(start)
            return self.add_weight(shape=(), initializer=initializer, name=name, **kwargs)

        self.low = scalar("low", -6.0, trainable=False, aggregation="mean")
        self.high = scalar("high", 6.0, trainable=False, aggregation="mean")
        self.batches = scalar("batches", 0.0, trainable=False, aggregation="mean")
        self.stretch = scalar("stretch", 0.0)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def call(self, inputs: Any, training: bool = False) -> Any:
        low, high = tf.convert_to_tensor(self.low), tf.convert_to_tensor(self.high)
        if training and self.trainable:
            seen = tf.stop_gradient(inputs)
            rate = tf.maximum(1 / (self.batches + 1), _SLOWEST_RATE)
            low += rate * (tf.minimum(tf.reduce_min(seen), 0) - low)
            high += rate * (tf.maximum(tf.reduce_max(seen), _NARROWEST) - high)
            self.low.assign(low)
            self.high.assign(high)
            self.batches.assign(self.batches + 1)
        stretch = tf.convert_to_tensor(self.stretch)
        factor = tf.exp(_RANGE_GAIN * stretch)
        low, high = low * factor, high * factor
        if not training:
            return tf.quantization.fake_quant_with_min_max_vars(inputs, low, high)

        @tf.custom_gradient
        def rounded(values: Any, _stretch: Any) -> Any:
            result = tf.quantization.fake_quant_with_min_max_vars(values, low, high)

            def gradient(upstream: Any) -> Any:
                # Zero where values were clipped, in one kernel.
                place = (values - low) * (6 / (high - low))
                inside = tf.raw_ops.Relu6Grad(gradients=upstream, features=place)
                # Divided by the gain, so that plain SGD moves the logarithm at its own rate.
                return inside, tf.reduce_sum(upstream * result - inside * values) / _RANGE_GAIN

            return result, gradient

        return rounded(inputs, stretch)


@keras.saving.register_keras_serializable("tfspeed")
class RoundedKernel(keras.layers.Wrapper):
    """Calls a convolution or dense layer with each output channel's weights rounded to 255 levels."""

    def __init__(self, layer: Any, **kwargs: Any) -> None:
        super().__init__(layer, **kwargs)
        self.supports_masking = layer.supports_masking

    def compute_output_shape(self, input_shape: Any) -> Any:
        return self.layer.compute_output_shape(input_shape)

    def call(self, inputs: Any) -> Any:
        kernel = kernel_of(self.layer)
        assert kernel is not None
        variable = getattr(self.layer, kernel.name)
        weights = tf.convert_to_tensor(variable)
        rank = len(variable.shape)
        others = [axis for axis in range(rank) if axis - rank not in kernel.writes]
        step = tf.maximum(tf.reduce_max(tf.abs(weights), others, keepdims=True), 1e-9) / 127
        rounded = weights + tf.stop_gradient(tf.round(weights / step) * step - weights)
        with keras.StatelessScope([(variable, rounded)], initialize_variables=False):
            return self.layer.call(inputs)
