"""Spectrograms: the real Fourier transform, and the ops that lead from its complex result back to floats."""

from __future__ import annotations

import numpy as np

from quantir.errors import ShapeError
from quantir.frontend.tflite.node import Converter, Node
from quantir.graph import Builder, Value
from quantir.graph.casts import cast
from quantir.graph.fourier import Complex, fft, resized, rfft


def _rfft2d(g: Builder, node: Node) -> list[Complex]:
    """The last two axes are first cut, or extended with zeros, to the given lengths."""
    x, lengths = node[0], g.integers(node[1], "lengths")
    if x.dtype != np.float32 or x.rank < 2 or len(lengths) != 2 or min(lengths) < 1:
        raise ShapeError("it takes float32 with at least two axes, and two positive lengths")
    for axis, length in enumerate(lengths, x.rank - 2):
        x = resized(g, x, axis, length)
    return [fft(g, rfft(g, x, x.rank - 1), x.rank - 2)]


def _complex(node: Node) -> Complex:
    if not isinstance(z := node.operand(0), Complex):
        raise ShapeError("its input must be complex")
    return z


def _magnitude(g: Builder, node: Node) -> Value:
    """In float64 the squares neither overflow nor vanish."""
    real, imag = (cast(g, part, np.float64) for part in _complex(node))
    return cast(g, g.map("sqrt", real * real + imag * imag), np.float32)


CONVERTERS: dict[str, Converter] = {
    "COMPLEX_ABS": _magnitude,
    "IMAG": lambda g, node: _complex(node).imag,
    "REAL": lambda g, node: _complex(node).real,
    "RFFT2D": _rfft2d,
}
