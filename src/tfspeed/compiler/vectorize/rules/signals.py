"""Fourier transforms. Framing, windows, mel matrices and the DCT are made of these and of array ops."""

from tfspeed.compiler.vectorize.call import Rule
from tfspeed.compiler.vectorize.rules.elementwise import same_op

RULES: dict[str, Rule] = {
    f"{kind}FFT{axes}": same_op for kind in ("", "I", "R", "IR") for axes in ("", "2D", "3D")
}
