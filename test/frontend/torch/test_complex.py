"""Complex tensors and Fourier transforms, against eager mode."""

import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import quantir
from e2e_tests.builders import randn
from test.frontend.torch.eager import assert_like_eager, compiled_from


def complex_randn(*shape):
    return torch.view_as_complex(randn(*shape, 2))


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        angles = torch.outer(torch.arange(32.0), 1e4 ** -torch.arange(0, 1, 0.25))
        self.register_buffer("turns", torch.polar(torch.ones_like(angles), angles))

    def forward(self, x):
        pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
        turned = pairs * self.turns[: x.shape[1]].view(1, x.shape[1], 1, -1)
        return torch.view_as_real(turned).flatten(3).type_as(x)


def assert_for_each(function, inputs, axis):
    compiled = compiled_from(function, inputs[0], dynamic_shapes=(({axis: Dim.AUTO},),))
    for x in inputs:
        torch.testing.assert_close(compiled(x), function(x), rtol=1e-4, atol=1e-4)


def test_rotary_embedding_by_a_complex_buffer():
    model, inputs = Rotary(), [randn(2, length, 3, 8) for length in (5, 32, 2)]
    compiled = compiled_from(model, inputs[0], dynamic_shapes=({1: Dim("length", max=32)},))
    for x in inputs:
        torch.testing.assert_close(compiled(x), model(x))


def test_complex_inputs_and_results_may_be_tensors_or_arrays():
    z, w = complex_randn(3, 4), complex_randn(4, 3).T.conj()
    compiled = pickle.loads(pickle.dumps(compiled_from(torch.mul, z, w)))
    torch.testing.assert_close(compiled(z, w), z * w)
    arrays = z.numpy(), w.resolve_conj().numpy()
    np.testing.assert_allclose(compiled(*arrays), np.multiply(*arrays), rtol=1e-5, strict=True)
    with pytest.raises(quantir.InputError, match=r"is float32, but .* complex64"):
        compiled(torch.view_as_real(z), w)


@pytest.mark.slow
def test_a_spectrogram_and_its_inverse_take_any_length():
    window = torch.hann_window(400)

    def function(x):
        spectrum = torch.stft(x, 400, 160, window=window, return_complex=True)
        return spectrum.abs(), torch.istft(spectrum * 2, 400, 160, window=window)

    assert_for_each(function, [randn(2, length) for length in (1600, 4001)], 1)


@pytest.mark.slow
def test_the_length_of_a_transform_may_be_symbolic():
    def function(x):
        spectrum = torch.fft.rfft(x, norm="ortho")
        return spectrum, torch.fft.irfft(spectrum, x.shape[1]), torch.fft.ifft(x)

    assert_for_each(function, [randn(2, length) for length in (12, 2, 37, 256)], 1)


@pytest.mark.slow
def test_options_of_stft_and_istft():
    window, short = torch.hamming_window(32), torch.hamming_window(21)

    def function(x, z):
        both = torch.stft(x, 32, 12, window=window, onesided=False, return_complex=True)
        one = torch.stft(x, 32, 8, 21, short, center=False, normalized=True, return_complex=True)
        return {
            "both sides": both,
            "one side": one,
            "aligned": torch.stft(
                x[0], 32, 8, 21, short, center=False, return_complex=True, align_to_window=True
            ),
            "complex": torch.stft(z, 32, window=window),
            "inverse of both": torch.istft(both, 32, 12, window=window, onesided=False, length=70),
            "complex inverse": torch.istft(both * 1j, 32, 12, window=window, return_complex=True),
            "longer": torch.istft(both[0, :17], 32, 12, window=window, normalized=True, length=150),
            "short window": torch.istft(one, 32, 8, 21, short),
            "not centred": torch.istft(one, 32, 32, window=window, center=False),
        }

    assert_like_eager(function, randn(2, 100), complex_randn(60), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_arithmetic():
    names = "abs angle sgn reciprocal sqrt rsqrt exp log log2 log10 sin cos tan sinh cosh tanh sigmoid"
    names += " neg square isnan isinf isfinite conj_physical sum mean var std norm any all logical_not"

    def function(z, w, x):
        return {name: getattr(torch, name)(z).clone() for name in names.split()} | {
            "sums": torch.add(z, w, alpha=2j) - x + 1 - (1j - z),
            "products": z * w.conj() * x * (1 + 2j) + x * 1j,
            "quotients": z / w + z / 3 + x / w + 2 / w + (z * 1e30) / (w * 1e30),
            "powers": z**3 + w**-2 + z**0.5 + z**1.5 + w**z + 2**z + z**0,
            "promotion": z * x.double() + z * torch.tensor(2.0, dtype=torch.float64),
            "comparison": (z == w) | (z != x),
            "matmul": z @ w.mH + torch.einsum("ij,kj->ik", z, w) + F.linear(z, w, w[:, 0]),
            "convolution": F.conv1d(z[None], w[:2, :, None].mT.expand(2, 3, 4), w[0, :2], padding=1),
            "casts": z.to(torch.complex128) + x.cfloat() + z.bool(),
            "constants": torch.ones_like(z)
            + torch.full((3, 4), 1j)
            + z.new_zeros(4)
            + torch.eye(3, 4, dtype=z.dtype),
        }

    z = complex_randn(3, 4)
    z[0, :3] = torch.tensor([-2, 3j, 1])
    assert_like_eager(function, z, complex_randn(3, 4) + 3, randn(3, 4), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_views_and_indexing():
    def function(z, x, i):
        written, halved = torch.zeros(3, 6, dtype=z.dtype), z.clone()
        written[:, 1:5] = z
        written[i, 0] = 2j
        halved.imag.mul_(0.5)
        return {
            "views": z.T.reshape(2, 6)[:, 1::2].flip(0).unsqueeze(0).expand(2, -1, -1).roll(1, 2),
            "joined": torch.cat([z, x, *z.chunk(2)]) + torch.stack(z.unbind(1), 1).repeat(3, 1),
            "indexed": z[i] + z.index_select(0, i) + z.gather(0, i[:, None].expand(2, 4)),
            "added": z.index_add(0, i, z[:2], alpha=2).cumsum(1).tril(),
            "masked": torch.where(x > 0, z, x).masked_fill(x < -1, 1j),
            "padded": F.pad(z, [1, 2], value=3.0) + F.pad(z, [2, 1], mode="reflect"),
            "as reals": z.view(torch.float32),
            "as complex": x.view(torch.complex64),
            "shifted": torch.fft.fftshift(z),
            "written": written,
            "written through a view": halved,
        }

    assert_like_eager(function, complex_randn(3, 4), randn(3, 4), torch.tensor([2, 0]), rtol=1e-6, atol=1e-6)


def test_a_later_write_to_a_part_does_not_reach_the_complex_tensor():
    def function(x):
        real = x + 1
        z = torch.complex(real, x)
        return z, real.mul_(2)

    assert_like_eager(function, randn(3))


def test_an_op_without_a_complex_rule_is_refused():
    with pytest.raises(quantir.UnsupportedError, match=r"aten\.cumprod"):
        compiled_from(lambda z: z.cumprod(0), complex_randn(3))
