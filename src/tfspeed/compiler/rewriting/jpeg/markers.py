"""Write the ops that tell from a JPEG's markers how libjpeg will decode it. No file makes them fail."""

from typing import NamedTuple

import tensorflow as tf

_MARK, _START_OF_SCAN, _END_OF_IMAGE, _FIRST_RESTART = 0xFF, 0xDA, 0xD9, 0xD0
_PROGRESSIVE, _HUFFMAN_TABLE, _RESTART_INTERVAL = 0xC2, 0xC4, 0xDD
_FRAMES, _TABLES = (0xC0, 0xC1, _PROGRESSIVE), (0xDB, _HUFFMAN_TABLE, _RESTART_INTERVAL)
_FIRST_REMARK, _ADOBE, _COMMENT = 0xE0, 0xEE, 0xFE
_SIGNATURE = b"\xff\xd8\xff"
# The header of a scan with 1, 3 or 4 components that holds all 64 coefficients in full. \C is any byte.
_SEQUENTIAL = r"\C\x00(\x08\x01\C{2}|\x0c\x03\C{6}|\x0e\x04\C{8})\x00\x3f\x00\C*"
_START_WITHOUT_COLOUR_TRANSFORM = b"\xff\xd8\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"
_TRANSFORM_AT, _FROM_YCBCR = 15, 1  # in Adobe's segment
_SLACK = 32  # zeros after the file, so that the fields of a segment that is cut short can be read
_SMOOTHED_COEFFICIENTS = 10


class Header(NamedTuple):
    """Describes a file. The other fields mean something only if it `is_whole`."""

    is_whole: tf.Tensor  # whether it has one frame, and all of its scans up to the end marker
    sampling: tf.Tensor  # a byte for each of up to three components, the first one highest; 0 for more
    is_ycbcr: tf.Tensor
    as_planes: tf.Tensor  # a file from which the decoder gives the components without converting them


def starts_like_a_jpeg(contents: tf.Tensor) -> tf.Tensor:
    return tf.strings.substr(contents, 0, len(_SIGNATURE)) == _SIGNATURE


def is_plain_jpeg(contents: tf.Tensor) -> tf.Tensor:
    """Return whether each scan, a thumbnail's too, is sequential and runs unbroken to an end marker."""
    pieces = tf.raw_ops.StringSplit(input=tf.reshape(contents, [1]), delimiter=b"\xff").values
    codes = tf.reshape(tf.io.decode_raw(pieces, tf.uint8, fixed_length=1), [-1])
    places = tf.reshape(tf.where(_ends_a_scan(codes)), [-1])
    markers = tf.gather(codes, places)
    following = tf.pad(markers, [[0, 1]])[1:]
    sequential = tf.strings.regex_full_match(tf.gather(pieces, places), _SEQUENTIAL)
    unbroken = tf.reduce_all((markers != _START_OF_SCAN) | (sequential & (following == _END_OF_IMAGE)))
    return unbroken & starts_like_a_jpeg(contents)


def header_of(contents: tf.Tensor) -> Header:
    """Follow the segments of a file that starts like a JPEG, by their lengths, up to its first scan."""
    size, data = tf.strings.length(contents), tf.io.decode_raw(contents + bytes(_SLACK), tf.uint8)

    def step(_: tf.Tensor, start: tf.Tensor, earlier: tf.Tensor, tables: tf.Tensor) -> tuple[tf.Tensor, ...]:
        mark, code, high, low = tf.unstack(tf.cast(tf.slice(data, [start], [4]), tf.int32))
        goes_on, length = (mark == _MARK) & (code != _START_OF_SCAN), 2 + high * 256 + low
        tables += tf.strings.substr(contents, start, tf.where(goes_on & (code < _FIRST_REMARK), length, 0))
        return goes_on, tf.minimum(start + length, size), tf.concat([earlier, [start]], 0), tables

    first, shapes = (True, 2, tf.zeros([0], tf.int32), ""), tuple(map(tf.TensorShape, ([], [], [None], [])))
    _, _, starts, tables = tf.while_loop(lambda goes_on, *_: goes_on, step, first, shapes)
    segments, scan = _fields(data, starts, 20), starts[-1]
    codes, scans = segments[:, 1], tf.strings.substr(contents, scan, -1)
    is_frame = _is_among(codes, *_FRAMES)
    is_known = _is_among(codes, *_FRAMES, *_TABLES, *range(_FIRST_REMARK, _FIRST_REMARK + 16), _COMMENT)
    frame = tf.gather(segments, tf.argmax(tf.cast(is_frame, tf.int32)))
    count, names, factors = frame[9], frame[10:19:3], frame[11:20:3]
    is_sound = (
        tf.reduce_all((is_known & (_lengths(segments) >= 2))[:-1])
        & (tf.reduce_sum(tf.cast(is_frame, tf.int32)) == 1)
        & tf.reduce_all(segments[-1, :2] == [_MARK, _START_OF_SCAN])
    )
    is_whole = is_sound & tf.cond(
        frame[1] == _PROGRESSIVE,
        lambda: _is_refined_to_the_end(data[scan:], names[:count]),
        lambda: is_plain_jpeg(_SIGNATURE[:2] + scans),
    )
    of_three = tf.where(count == 3, tf.reduce_sum(factors * [1 << 16, 1 << 8, 1]), 0)
    # Without a segment of Adobe's, libjpeg may go by the components' names.
    says_ycbcr = tf.reduce_all((codes != _ADOBE) | (segments[:, _TRANSFORM_AT] == _FROM_YCBCR))
    return Header(
        is_whole,
        tf.where(count == 1, factors[0], of_three),
        says_ycbcr & (names[0] != ord("R")),
        tf.strings.join([_START_WITHOUT_COLOUR_TRANSFORM, tables, scans]),
    )


def _is_refined_to_the_end(data: tf.Tensor, components: tf.Tensor) -> tf.Tensor:
    """Return whether progressive scans run to an end marker, and leave the first coefficients exact.

    libjpeg smooths a picture for which they do not, and a window of it in another way than the whole.
    """
    marks = tf.cast(tf.where(data == _MARK)[:, 0], tf.int32)
    starts = tf.gather(marks, tf.where(_ends_a_scan(tf.gather(data, marks + 1)))[:, 0])
    segments = _fields(data, starts, 10)
    is_inside = tf.cumsum(tf.cast(segments[:, 1] == _END_OF_IMAGE, tf.int32)) == 0
    is_known = _is_among(segments[:, 1], _START_OF_SCAN, _HUFFMAN_TABLE, _RESTART_INTERVAL)
    is_apart = starts + 2 + _lengths(segments) <= tf.pad(starts, [[0, 1]])[1:]
    is_sound = tf.reduce_all(~is_inside | (is_known & is_apart)) & ~tf.reduce_all(is_inside)
    # Only a scan of one component can hold more than the first coefficient.
    _, code, _, _, count, name, _, lowest, highest, bits = tf.unstack(segments, axis=1)
    coefficients = tf.range(1, _SMOOTHED_COEFFICIENTS)[:, tf.newaxis]
    is_scan = is_inside & (code == _START_OF_SCAN) & (count == 1)
    covers = is_scan & (lowest <= coefficients) & (coefficients <= highest)
    covers &= name == components[:, tf.newaxis, tf.newaxis]
    # The last scan of each coefficient decides, and is odd here if it leaves no bit out.
    last = tf.reduce_max(tf.where(covers, 2 * starts + tf.cast(bits % 16 == 0, tf.int32), 0), axis=2)
    return is_sound & tf.reduce_all(last % 2 == 1) & (tf.size(tf.unique(components).y) == tf.size(components))


def _ends_a_scan(codes: tf.Tensor) -> tf.Tensor:
    # Inside a scan, 0xFF is followed only by 0 or by one of the eight restart codes.
    return (codes != 0) & (codes // 8 != _FIRST_RESTART // 8)


def _fields(data: tf.Tensor, starts: tf.Tensor, count: int) -> tf.Tensor:
    """Return the first bytes of each segment."""
    return tf.cast(tf.gather(data, starts[:, tf.newaxis] + tf.range(count)), tf.int32)


def _lengths(segments: tf.Tensor) -> tf.Tensor:
    return segments[:, 2] * 256 + segments[:, 3]


def _is_among(codes: tf.Tensor, *known: int) -> tf.Tensor:
    return tf.gather([code in known for code in range(256)], codes)
