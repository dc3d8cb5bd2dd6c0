"""Fourier transforms and mel filters. A signal's last axis holds its real and perhaps its imaginary part."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from quantir.errors import InvalidModelError, ShapeError
from quantir.frontend.calls import Call, OnnxBuilder, Operator
from quantir.frontend.onnx.tensors import dtype_of
from quantir.graph import Value
from quantir.graph.casts import cast, widened
from quantir.graph.control_flow import branch, require
from quantir.graph.fourier import Complex, fft, frames, irfft, resized, rfft
from quantir.graph.movement import along, narrow, select, stack
from quantir.shape_library import show
from quantir.shape_library.movement import axis_in
from quantir.shape_library.symbolic import Extent, at_most


def _size(g: OnnxBuilder, value: Value, what: str) -> Extent:
    if value.count != 1:
        raise ShapeError(f"its {what} must be one integer, but has the shape {show(value.shape)}")
    (size,) = g.extents(g.reshape(value, []))
    g.require_at_most(1, size, f"its {what} must be positive")
    return g.abbreviated(size)


def _parts(g: OnnxBuilder, x: Value) -> list[Value]:
    if x.rank < 2 or x.shape[-1] not in (1, 2):
        raise ShapeError(f"its signal is {show(x.shape)}, but must end in an axis of the fixed size 1 or 2")
    return [select(g, widened(g, x), x.rank - 1, part) for part in range(1 + (x.shape[-1] == 2))]


def _as_complex(g: OnnxBuilder, parts: list[Value]) -> Complex:
    return Complex(*parts) if len(parts) == 2 else Complex.of(g, parts[0])


def _spectrum(g: OnnxBuilder, parts: list[Value], axis: int, onesided: bool) -> Complex:
    if onesided and len(parts) == 2:
        raise InvalidModelError("a onesided transform needs a real signal")
    return rfft(g, parts[0], axis) if onesided else fft(g, _as_complex(g, parts), axis)


def _dft(g: OnnxBuilder, call: Call) -> Value:
    x, length, given = call[0], call.optional(1), call.optional(2)
    inverse, onesided, parts = call.choice("inverse", 0, 1), call.choice("onesided", 0, 1), _parts(g, call[0])

    def transform(axis: int) -> Value:
        if (axis := axis_in(axis, x.rank)) == x.rank - 1:
            raise ShapeError("its axis is the last, which holds the real and imaginary parts")
        usual = 2 * x.shape[axis] - 2 if inverse and onesided else x.shape[axis]
        n = usual if length is None else _size(g, length, "dft_length")
        g.require_at_most(1, n, "its signal is too short")
        if inverse and onesided:
            return stack(g, [irfft(g, _as_complex(g, parts), axis, n) / n], -1)
        signal = [resized(g, part, axis, n) for part in parts]
        if inverse:
            return stack(g, fft(g, _as_complex(g, signal), axis, inverse=True).map(lambda y: y / n), -1)
        return stack(g, _spectrum(g, signal, axis, onesided), -1)

    if given is None or given.read is not None:
        axis = call.get("axis", 1 if call.opset < 20 else -2) if given is None else given.scalar()
        return cast(g, transform(axis), x.dtype)
    shortest = 0 if length else 2 if inverse and onesided else 1
    axes = [axis for axis in range(x.rank - 1) if not at_most(x.shape[axis], shortest - 1)]
    return cast(g, _for_axis(g, g.reshape(given, []), x.rank, axes, transform), x.dtype)


def _for_axis(
    g: OnnxBuilder, axis: Value, rank: int, candidates: Sequence[int], transform: Callable[[int], Value]
) -> Value:
    """`transform` along an axis that is known only at run time."""
    first, *others = candidates
    is_first = axis.equals(first) | axis.equals(first - rank)
    if not others:
        require(g, is_first, "its axis is out of range, or its signal is too short")
        return transform(first)
    arms = lambda: [transform(first)], lambda: [_for_axis(g, axis, rank, others, transform)]
    return branch(g, is_first, *arms)[0]


def _stft(g: OnnxBuilder, call: Call) -> Value:
    """Exporters often leave out the last axis of a real signal."""
    x, window, given = call[0], call.optional(2), call.optional(3)
    if x.rank not in (2, 3) or (window is not None and window.rank != 1):
        raise ShapeError("its signal must be [batch, length, 1 or 2], and its window a vector")
    length = _size(g, given, "frame_length") if given else window.count if window else x.shape[1]
    if window is not None:
        length = g.same(length, window.count, "its frame and its window differ in length")
    step = _size(g, call[1], "frame_step")
    parts = [frames(g, part, length, step) for part in (_parts(g, x) if x.rank == 3 else [widened(g, x)])]
    if window is not None:
        parts = [part * g.broadcast(widened(g, window), [length]) for part in parts]
    return cast(g, stack(g, _spectrum(g, parts, 2, call.choice("onesided", 1, 0)), -1), x.dtype)


def _mel_weight_matrix(g: OnnxBuilder, call: Call) -> Value:
    """Triangles between corners that are evenly spaced in mels, and then rounded down to whole bins."""
    filters, n = _size(g, call[0], "num_mel_bins"), _size(g, call[1], "dft_length")
    rate, *edges = (cast(g, g.reshape(call[i], []), np.float64) for i in (2, 3, 4))
    low, high = (g.map("log1p", hertz / 700) for hertz in edges)
    mels = cast(g, g.iota(filters + 2), np.float64) * ((high - low) / (filters + 2)) + low
    corners = g.map("floor", g.map("expm1", mels) * 700 * (n + 1) / rate)
    left, centre, right = (narrow(g, corners, 0, start, filters) for start in range(3))
    at = along(g, cast(g, g.iota(n // 2 + 1), np.float64), 0, 2)
    slopes = g.where(at < centre, (at - left) / (centre - left), (right - at) / (right - centre))
    weights = g.where(at.equals(centre), 1, g.where((left < at) & (at < right), slopes, 0))
    return cast(g, weights, dtype_of(call.get("output_datatype", 1)))


OPERATORS: dict[str, Operator] = {"DFT": _dft, "MelWeightMatrix": _mel_weight_matrix, "STFT": _stft}
