import pytest
import tensorflow as tf
from support.oracle import assert_batches, noise

WAVES = noise(7, 216)
MEL = tf.signal.linear_to_mel_weight_matrix(8, 33, 8000, 80, 3800)


def log_mel(wave):
    return tf.math.log(tf.abs(tf.signal.stft(wave, 64, 20)) @ MEL + 1e-6)


def cube(wave):
    return tf.reshape(wave, [6, 6, 6])


CASES = {
    "log-mel": log_mel,
    "mfcc": lambda x: tf.signal.mfccs_from_log_mel_spectrograms(log_mel(x)),
    "frames": lambda x: (tf.signal.frame(x, 16, 7, pad_end=True), tf.signal.frame(cube(x), 3, 2, axis=0)),
    "inverse-stft": lambda x: tf.signal.inverse_stft(tf.signal.stft(x, 16, 6), 16, 6),
    "complex": lambda x: [
        transform(tf.complex(cube(x), 1.0))
        for transform in (tf.signal.fft, tf.signal.ifft2d, tf.signal.fft3d, tf.signal.fftshift)
    ],
    "real": lambda x: (tf.signal.rfft(x, [256]), tf.signal.irfft2d(tf.signal.rfft2d(cube(x)))),
    "dct": lambda x: [tf.signal.dct(cube(x), kind) for kind in (1, 2, 3, 4)],
}


@pytest.mark.parametrize("name", CASES)
def test_a_transform_stays_inside_each_example(name):
    assert_batches(CASES[name], WAVES, tolerance=1e-4)
