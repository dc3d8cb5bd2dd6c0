"""Fourier transforms. PyTorch decomposes all of `torch.fft` into the first three."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from quantir.frontend.torch.dtypes import compute_dtype
from quantir.frontend.torch.rules.complex import on_complex
from quantir.frontend.torch.rules.table import Rules
from quantir.frontend.torch.symbols import Size
from quantir.frontend.torch.tracer import Tracer
from quantir.graph import fourier
from quantir.torch_internals import OpOverload

rules = Rules("Fourier transforms")


def _operand(t: Tracer, z: Tensor) -> fourier.Complex:
    return fourier.Complex(*(t.value(part.to(compute_dtype(part.dtype))) for part in t.parts(z)))


def _result(t: Tracer, z: fourier.Complex, shape: Sequence[Size]) -> Tensor:
    return t.complex(*(t.traced(part, shape) for part in z))


def _with_size(x: Tensor, axis: int, size: Size) -> list[Size]:
    return [*x.shape[:axis], size, *x.shape[axis + 1 :]]


def _along_each(t: Tracer, z: Tensor, axes: Sequence[int], inverse: bool = False) -> Tensor:
    for axis in axes:
        z = _result(t, fourier.fft(t.g, _operand(t, z), axis, inverse), z.shape)
    return z


def _normalized(x: Tensor, sizes: Sequence[Size], mode: int, dtype: torch.dtype) -> Tensor:
    """Modes 1 and 2 divide by the square root of the number of points, and by that number."""
    if mode:
        count = torch.scalar_tensor(math.prod(sizes), dtype=torch.float64)
        x = x * (count.rsqrt() if mode == 1 else count.reciprocal())
    return x.to(dtype)


@on_complex("_fft_c2c")
def complex_to_complex(
    op: OpOverload, t: Tracer, z: Tensor, axes: list[int], mode: int, forward: bool
) -> Tensor:
    return _normalized(_along_each(t, z, axes, not forward), [z.shape[axis] for axis in axes], mode, z.dtype)


@rules("aten._fft_r2c")
def real_to_complex(t: Tracer, x: Tensor, axes: list[int], mode: int, onesided: bool) -> Tensor:
    *others, last = axes
    real = t.value(x.to(compute_dtype(x.dtype)))
    if onesided:
        z = _result(t, fourier.rfft(t.g, real, last), _with_size(x, last, x.shape[last] // 2 + 1))
    else:
        z = _result(t, fourier.fft(t.g, fourier.Complex.of(t.g, real), last), x.shape)
    return _normalized(_along_each(t, z, others), [x.shape[a] for a in axes], mode, x.dtype.to_complex())


@on_complex("_fft_c2r")
def complex_to_real(op: OpOverload, t: Tracer, z: Tensor, axes: list[int], mode: int, n: Size) -> Tensor:
    *others, last = axes
    bins = _operand(t, _along_each(t, z, others, inverse=True))
    x = t.traced(fourier.irfft(t.g, bins, last, t.symbols.extent(n)), _with_size(z, last, n))
    return _normalized(x, [x.shape[axis] for axis in axes], mode, z.dtype.to_real())


def _centred(window: Tensor | None, length: int | None, n: int, dtype: torch.dtype) -> Tensor:
    window = torch.ones(length or n, dtype=dtype.to_real()) if window is None else window
    before = (n - window.shape[0]) // 2
    return functional.pad(window, [before, n - window.shape[0] - before])


def _frames(t: Tracer, x: Tensor, n: int, hop: int) -> Tensor:
    if x.is_complex():
        return t.complex(*(_frames(t, part, n, hop) for part in t.parts(x)))
    t.symbols.require(x.shape[-1] >= n)
    return t.build([*x.shape[:-1], (x.shape[-1] - n) // hop + 1, n], fourier.frames, x, n, hop)


@on_complex("stft")
@rules.each("stft", "default center")
def stft(op: OpOverload, t: Tracer, x: Tensor, n: int, hop: int | None, *rest: Any) -> Tensor:
    window_length, window, *centring, normalized, onesided, return_complex, aligned = rest
    centred, mode = centring or (False, "constant")
    if centred or aligned:
        margin = n // 2 if centred else (n - (window_length or n)) // 2
        x = functional.pad(x.unsqueeze(0), [margin, margin], mode).squeeze(0)
    frames = _frames(t, x, n, hop or n // 4) * _centred(window, window_length, n, x.dtype)
    transform = torch.fft.fft if onesided is False or frames.is_complex() else torch.fft.rfft
    spectrum: Tensor = transform(frames, norm="ortho" if normalized else None).mT
    as_complex = frames.is_complex() if return_complex is None else return_complex
    return spectrum if as_complex else torch.view_as_real(spectrum)


@on_complex("istft")
def istft(
    op: OpOverload,
    t: Tracer,
    z: Tensor,
    n: int,
    hop: int | None,
    window_length: int | None,
    window: Tensor | None,
    center: bool,
    normalized: bool,
    onesided: bool | None,
    length: Size | None,
    return_complex: bool,
) -> Tensor:
    """Its decomposition scatters, and branches on whether the windows leave a gap. Here a gap gives NaN."""
    hop, window = hop or n // 4, _centred(window, window_length, n, z.dtype)
    inverse: Callable[..., Tensor] = torch.fft.ifft if return_complex else torch.fft.irfft
    frames = inverse(z.mT, n, norm="ortho" if normalized else None) * window
    envelope = _overlap_add((window * window).expand(z.shape[-1], n), hop)
    start = n // 2 if center else 0
    signal = _overlap_add(frames, hop) / envelope
    signal = signal[..., start : signal.shape[-1] - start if length is None else start + length]
    return signal if length is None else functional.pad(signal, [0, length - signal.shape[-1]])


def _overlap_add(frames: Tensor, hop: int) -> Tensor:
    """Each run of `hop` samples sums a run of each frame that covers it, so nothing is scattered."""
    count, n = frames.shape[-2:]
    overlap = -(-n // hop)
    runs = functional.pad(frames, [0, overlap * hop - n, overlap - 1, overlap - 1]).unflatten(
        -1, (overlap, hop)
    )
    ages = torch.arange(overlap)
    covering: Any = torch.arange(count + overlap - 1)[:, None] + (overlap - 1 - ages)
    return runs[..., covering, ages, :].sum(-2).flatten(-2).narrow(-1, 0, (count - 1) * hop + n)
