"""Batch matrix products, the ops on square matrices, and Fourier transforms."""

import string

import tensorflow as tf

from tfspeed.compiler.analysis.numerics.terms import TRANSFORMS
from tfspeed.compiler.ir.families import names
from tfspeed.compiler.vectorize.call import Call, Result
from tfspeed.compiler.vectorize.rules.elementwise import all_stacked, same_op


def multiply_matrices(call: Call) -> Result:
    flip_left, flip_right = call.op.attr("transpose_a"), call.op.attr("transpose_b")
    if call.is_shared(1) and not flip_left and 0 not in call.shape(0):
        # One tall product is faster than many small ones.
        [product] = call.emit(tf.reshape(call.stacked(0), [-1, call.shape(0)[1]]), call.shared(1))
        return tf.reshape(product, [call.size, *call.result_shape()])
    return tf.matmul(call.aligned(0, 2), call.aligned(1, 2), flip_left, flip_right)


def multiply_stacks(call: Call) -> Result:
    rank = max(call.rank(0), call.rank(1))
    return call.emit(call.aligned(0, rank), call.aligned(1, rank))


def einsum(call: Call) -> Result:
    equation = call.op.attr("equation").decode()
    terms, result = equation.split("->")
    batch = next(letter for letter in string.ascii_letters if letter not in equation)
    labelled = [term if call.is_shared(i) else batch + term for i, term in enumerate(terms.split(","))]
    inputs = [call.shared(i) if call.is_shared(i) else call.stacked(i) for i in range(len(labelled))]
    return call.emit(*inputs, equation=f"{','.join(labelled)}->{batch}{result}")


RULES = {
    "MatMul": multiply_matrices,
    **dict.fromkeys(("BatchMatMulV2", "BatchMatMulV3"), multiply_stacks),
    "Einsum": einsum,
    **dict.fromkeys(names("MatrixInverse MatrixDeterminant Cholesky"), same_op),
    **dict.fromkeys(names("MatrixBandPart MatrixDiagV3 MatrixDiagPartV3"), same_op),
    # Framing, windows, mel matrices and the DCT are made of these and of array ops.
    **dict.fromkeys(TRANSFORMS, same_op),
    **dict.fromkeys(("MatrixSolve", "BatchMatMul"), all_stacked),
}
