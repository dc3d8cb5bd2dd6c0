"""Fourier transforms and complex tensors."""

import torch

from ..builders import Fn, randn
from ..framework import Allowance, case

ROUNDING = Allowance("a transform's error is relative to its whole signal", relative=1e-5, absolute=5e-5)


@case(allowance=ROUNDING)
def spectrogram():
    """The magnitudes of a short-time transform."""

    def fn(m, x):
        return torch.stft(x, 400, 160, window=m.window, return_complex=True).abs()

    return Fn(fn, window=torch.hann_window(400)), (randn(2, 1600),)


@case(allowance=ROUNDING, slow=True)
def filter_by_fft():
    """A circular convolution along two axes, of which one has a large prime length."""

    def fn(m, x, kernel):
        return torch.fft.irfft2(torch.fft.rfft2(x) * torch.fft.rfft2(kernel, x.shape), x.shape)

    return Fn(fn), (randn(131, 96), randn(3, 3))
