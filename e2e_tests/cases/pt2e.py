"""PT2E in each width and granularity, made by `prepare_pt2e` and `convert_pt2e`."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from ..builders import I8, I16, U8, U16, Fn, ints, pow2, qd, randn, seeded
from ..framework import FLOAT_SUMS, WHOLE_MODEL, Example, case
from ..quantizers import affine_spec, contractions, pt2e, spec, x86


def _linear(activations, weights):
    return pt2e(seeded(nn.Linear(64, 10)), (randn(2, 5, 64),), contractions(activations, weights))


class _Parallel(nn.ModuleList):
    """Layers side by side, so that none sees the rounding of another."""

    def forward(self, x):
        return [layer(x) for layer in self]


@case(integer=True, allowance=FLOAT_SUMS)
def pt2e_int8_per_tensor():
    """Signed activations and weights, each with a zero point."""
    return _linear(spec(I8), spec(I8))


@case(integer=True, allowance=FLOAT_SUMS)
def pt2e_uint8_weights_per_channel():
    """Unsigned weights with a zero point for each channel."""
    return _linear(spec(U8), spec(U8, axis=0))


@case(integer=True, allowance=FLOAT_SUMS)
def pt2e_int16_activations():
    """Sixteen-bit activations with eight-bit weights."""
    return _linear(spec(I16), spec(I8, axis=0, symmetric=True))


@case(integer=True, allowance=FLOAT_SUMS)
def pt2e_uint16_activations_int16_weights():
    """Products of two 16-bit codes, whose sum needs more than 32 bits."""
    return _linear(spec(U16), spec(I16, symmetric=True))


@case(integer=True, allowance=FLOAT_SUMS)
def pt2e_four_bits():
    """Unsigned four-bit activations with signed four-bit weights."""
    return _linear(spec(U8, 0, 15), spec(I8, -8, 7, axis=0, symmetric=True))


@case(allowance=FLOAT_SUMS)
def pt2e_scales_along_the_sum():
    """Weights with a scale for each input feature, which cannot be moved out of the sum."""
    return _linear(spec(U8), spec(I8, axis=1, symmetric=True))


@case(integer=True, allowance=FLOAT_SUMS)
def pt2e_tokens_and_groups():
    """Parameters for each token, chosen at run time, with four-bit weights in groups."""
    from torchao.quantization.granularity import PerGroup, PerToken

    return _linear(
        affine_spec(PerToken(), -128, 127, dynamic=True), affine_spec(PerGroup(32), -8, 7, symmetric=True)
    )


@case(allowance=FLOAT_SUMS)
def pt2e_unsigned_groups_weight_only():
    """Unsigned four-bit weights with a zero point for each group, under float activations."""
    from torchao.quantization.granularity import PerGroup

    return _linear(None, affine_spec(PerGroup(16), 0, 15))


@case(integer=True, allowance=FLOAT_SUMS)
def pt2e_convolutions_1d():
    """Strided, dilated, grouped, depthwise and transposed convolutions over a dynamic length."""
    layers = [
        nn.Conv1d(4, 6, 3, stride=2, padding=1),
        nn.Conv1d(4, 6, 3, dilation=2, groups=2),
        nn.Conv1d(4, 8, 4, padding="same", groups=4),
        nn.Conv1d(4, 6, 3, padding=2, padding_mode="reflect"),
        nn.ConvTranspose1d(4, 6, 3, stride=2, padding=1, output_padding=1, groups=2),
    ]
    shapes, others = ({0: Dim.DYNAMIC, 2: Dim.DYNAMIC},), [(randn(1, 4, 20, seed=2),)]
    quantizer = contractions(spec(U8), spec(I8))
    return pt2e(
        seeded(_Parallel(layers)), (randn(2, 4, 9),), quantizer, dynamic_shapes=shapes, other_args=others
    )


@case(integer=True, allowance=FLOAT_SUMS)
def pt2e_convolutions_2d():
    """The same kinds in two dimensions, with unequal settings along the axes."""
    layers = [
        nn.Conv2d(4, 6, (3, 2), stride=(2, 1), padding=(0, 1)),
        nn.Conv2d(4, 6, 3, dilation=(2, 1), groups=2),
        nn.Conv2d(4, 8, 2, padding="same", groups=4),
        nn.ConvTranspose2d(4, 6, 3, stride=2, dilation=(1, 2), groups=2),
    ]
    return pt2e(seeded(_Parallel(layers)), (randn(2, 4, 7, 6),), contractions(spec(I8), spec(I8)))


@case(integer=True, allowance=FLOAT_SUMS)
def pt2e_matmuls_of_activations():
    """Batched, broadcast and vector products, over a summed length that is dynamic."""

    class Products(nn.Module):
        def forward(self, a, b, v):
            return a @ b, a @ v, v @ b, v @ v

    depth = Dim("depth", max=4096)
    args, others = [(randn(2, 3, 4, k), randn(3, k, 5, seed=2), randn(k, seed=3)) for k in (9, 40)]
    shapes = ({3: depth}, {1: depth}, {0: depth})
    return pt2e(Products(), args, contractions(spec(U8), None), dynamic_shapes=shapes, other_args=[others])


@case(integer=True, allowance=WHOLE_MODEL)
def pt2e_wide_layers_behind_a_rectifier():
    """Two of them meet in a sum. Inputs past the calibrated range make their small codes large."""

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.narrow, self.widen, self.shortcut = (
                nn.Conv2d(*sizes) for sizes in [(3, 64, 3), (64, 80, 1, 2), (80, 96, 1), (64, 96, 1, 2)]
            )

        def forward(self, x):
            x = self.stem(x).relu()
            return self.widen(self.narrow(x).relu()) + self.shortcut(x)

    others = [(randn(2, 3, 9, 9, seed=2) * scale,) for scale in (0.2, 4)]
    return pt2e(seeded(Block()), (randn(2, 3, 9, 9),), x86(), other_args=others)


@case(integer=True, allowance=WHOLE_MODEL)
def pt2e_tied_weights():
    """One matrix is an embedding table and the weight of two linear layers."""
    model = Fn(
        lambda m, ids: F.linear(F.linear(F.embedding(ids, m.w), m.w).tanh(), m.w), w=randn(16, 16) * 0.3
    )
    return pt2e(
        model, (torch.arange(12).reshape(2, 6),), contractions(spec(U8), spec(I8, axis=0, symmetric=True))
    )


@case(integer=True, allowance=FLOAT_SUMS)
def pt2e_dynamic_over_dynamic_shapes():
    """Parameters chosen at run time, for any batch and sequence, one of each included."""
    shapes, others = ({0: Dim("batch"), 1: Dim("tokens")},), [(randn(1, 1, 32),), (randn(3, 17, 32, seed=2),)]
    model = seeded(nn.Linear(32, 8))
    return pt2e(model, (randn(2, 5, 32),), x86(is_dynamic=True), dynamic_shapes=shapes, other_args=others)


@case(integer=True, allowance=FLOAT_SUMS)
def decomposed_tokens_and_groups():
    """The per-token and per-group ops of `quantized_decomposed`, as ExecuTorch's 8da4w spells them."""

    def fn(m, x):
        s, z = qd.choose_qparams_per_token_asymmetric(x, I8)
        x = qd.dequantize_per_token(
            qd.quantize_per_token(x, s, z, -128, 127, I8), s, z, -128, 127, I8, torch.float32
        )
        return F.linear(x, qd.dequantize_per_channel_group(m.w, m.s, m.z, -8, 7, I8, 16, torch.float32))

    model = Fn(fn, w=ints(I8, 6, 32, lo=-8, hi=7), s=pow2(12).reshape(6, 2), z=torch.zeros(6, 2))
    return Example(
        model, (randn(2, 3, 32),), dynamic_shapes=(({1: Dim("n")},),), other_args=[(randn(2, 1, 32),)]
    )


@case
def decomposed_quantizers_bit_for_bit():
    """Symmetric choices, groups whose zero point is added before rounding, and float64 scales."""

    def fn(m, x):
        s, z = qd.choose_qparams_symmetric.tensor(x, -127, 127, 2.0**-23, I8)
        ts, tz = qd.choose_qparams_per_token(x, I8)
        wide = qd.quantize_per_channel(x, m.wide, m.z[:, 0], 0, -128, 127, I8)
        return (
            (s, z, qd.quantize_per_tensor.tensor(x, s, z, -127, 127, I8)),
            (ts, tz, qd.quantize_per_token(x, ts, tz, -128, 127, I8)),
            qd.quantize_per_channel_group(x, m.s, m.z, -8, 7, I8, 8),
            (wide, qd.dequantize_per_channel(wide, m.wide, m.z[:, 0], 0, -128, 127, I8)),
            qd.dequantize_per_tensor(wide, 0.037, 3, -128, 127, I8, out_dtype=torch.bfloat16),
        )

    buffers = {"s": pow2(8, -2).reshape(4, 2), "z": ints(I8, 4, 2, lo=-3, hi=3).long()}
    return Fn(fn, wide=randn(4).double().abs() / 30, **buffers), ((randn(4, 16) * 8).round() / 8,)
