"""The ordinary ops around the quantized parts of a PyTorch model."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from ..builders import I8, I32, INF, NAN, U8, U16, Fn, ints, randn, seeded
from ..framework import Allowance, Example, case

ROUNDING = Allowance("sums and transcendental functions round differently", relative=1e-5, absolute=1e-6)
ANY = Dim.DYNAMIC


def _of(function):
    return Fn(lambda m, *inputs: function(*inputs))


def _dynamic(function, axes, args, *other_args):
    """`axes` lists the dynamic axes of each input."""
    shapes = (tuple(dict.fromkeys(each, ANY) for each in axes),)
    return Example(_of(function), args, dynamic_shapes=shapes, other_args=other_args)


@case(allowance=ROUNDING)
def activation_functions():
    """The activations of torch.nn, which PyTorch decomposes."""
    names = "celu elu gelu glu hardshrink hardsigmoid hardswish leaky_relu logsigmoid mish selu silu softplus"
    return _of(lambda x: {name: getattr(F, name)(x) for name in names.split()}), (randn(2, 32) * 4,)


@case
def nan_and_infinity():
    """NaN passes through clamps and extremes from either side, and is not equal to itself."""

    def fn(x):
        y = x[:, None]
        pairs = torch.maximum(x, y), torch.minimum(x, y), torch.fmax(x, y), x == y, x <= y, x % y, x // y
        singles = F.relu6(x), x.clamp(-1, 1), x.isfinite(), x.nan_to_num(), x.sign(), x.reciprocal()
        return singles, x.amax(), x.argmin(), pairs

    return _of(fn), (torch.tensor([0.0, INF, -INF, NAN, 1.5, -2.5]),)


@case
def integer_arithmetic():
    """Division rounds down or toward zero, narrow types wrap, and mixed types promote."""

    def fn(x, y, byte):
        divisions = x // y, x.div(y, rounding_mode="trunc"), x % y, x.fmod(y), x / y
        return (
            divisions,
            x**3,
            x * y,
            byte + 200,
            byte >> 4,
            byte > x,
            byte.clamp(max=130),
            byte.sum(),
            x.t() @ y,
        )

    return _of(fn), (ints(I8, 3, 8, lo=-127), ints(I8, 3, 8, seed=2) | 1, ints(U8, 3, 8, seed=3))


@case
def bit_casts():
    """Unsigned 16-bit codes cross the boundary, and bits are viewed as wider and narrower types."""

    def fn(codes, x):
        return codes.float(), codes.t(), codes.view(U8), codes.view(I32), x.view(I32), (x.abs() * 2e4).to(U16)

    return _of(fn), (ints(U16, 3, 4), randn(5))


@case
def slices_of_dynamic_axes():
    """Bounds are clamped in each call, even to an axis of one element."""

    def fn(x):
        return (
            x[:, :2],
            x[:, -1],
            x[:, ::2],
            x.flip(1),
            x.roll(2, 1),
            x.repeat(2, 2),
            x.tril(),
            x.t().flatten(),
        )

    return _dynamic(fn, [(0, 1)], (randn(3, 5),), (randn(1, 1),), (randn(2, 9),))


@case
def reshapes_between_symbols():
    """Axes merge and split in a tensor with several dynamic sizes."""

    def fn(x):
        heads = x.view(*x.shape[:2], 2, 3).transpose(1, 2)
        return heads.reshape(-1, x.shape[1], 3), x.flatten(0, 1).view(x.shape[1], -1), x[:, None, :, None]

    return _dynamic(fn, [(0, 1)], (randn(3, 5, 6),), (randn(1, 4, 6),), (randn(4, 1, 6),))


@case
def advanced_indexing():
    """Several index tensors, next to each other or not, with negative positions and a constant mask."""

    def fn(m, x, i, j):
        reads = (
            x[i, j],
            x[i, :, j],
            x[:, i[:, None], j],
            x[..., m.mask],
            x.gather(0, x.argsort(0)),
            x[i[0].item()],
        )
        return reads, x.index_put((i, j), x[0, 0], accumulate=True), x.masked_scatter(x > 0, x.flip(0))

    positions = torch.tensor([2, 0, 2]), torch.tensor([-1, 1, -1])
    return Fn(fn, mask=torch.tensor([True, False, True, True])), (
        torch.arange(48.0).view(3, 4, 4) - 9,
        *positions,
    )


@case
def writes_in_place():
    """A write shows through every view of its tensor, whether the view was taken before it or after."""

    def fn(x):
        y = x * 2
        earlier = y.t()
        y[:, 0] = 1
        y[x[:, 0] > 0] = 3
        return earlier, y.relu_(), (x + 1).mul_(4).clamp_(max=2)

    return _dynamic(fn, [(0,)], (randn(3, 4),), (randn(1, 4),))


@case
def padding_modes():
    """Constant, reflected, replicated and circular padding, with amounts that crop."""
    modes = ("constant", "reflect", "replicate", "circular")
    return _of(lambda x: [F.pad(x, (2, 1, -1, 2), mode) for mode in modes]), (randn(1, 2, 5, 4),)


@case(allowance=ROUNDING, slow=True)
def resampling_of_dynamic_images():
    """Interpolation and adaptive pooling at any height and width."""

    def fn(x):
        larger = [F.interpolate(x, scale_factor=2, mode=mode) for mode in ("nearest", "bilinear")]
        return (
            larger,
            F.adaptive_avg_pool2d(x, 3),
            F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.pixel_shuffle(x, 2),
        )

    return _dynamic(fn, [(0, 2, 3)], (randn(2, 4, 6, 8),), (randn(1, 4, 9, 5),))


@case
def pooling_with_indices():
    """Max pooling reports the first position of each maximum."""

    def fn(x):
        return F.max_pool2d(x, 3, 2, 1, return_indices=True), F.adaptive_max_pool2d(
            x, (2, 3), return_indices=True
        )

    return _of(fn), (ints(I8, 1, 2, 5, 7, lo=0, hi=3).float(),)


@case(allowance=ROUNDING)
def normalization_layers():
    """Group, instance, layer, RMS and batch norm."""
    layers = (
        nn.GroupNorm(2, 4),
        nn.InstanceNorm1d(4, affine=True),
        nn.LayerNorm(6),
        nn.RMSNorm(6),
        nn.BatchNorm1d(4),
    )
    return seeded(nn.Sequential(*layers)), (randn(2, 4, 6) + 3,)


@case(allowance=ROUNDING)
def attention_masks_and_groups():
    """Boolean, additive and causal masks with grouped queries. A fully masked row gives zeros."""

    def fn(query, key, mask):
        masks = (
            {"attn_mask": mask},
            {"attn_mask": torch.where(mask, 0.5, -INF)},
            {"is_causal": True, "scale": 0.3},
        )
        return [F.scaled_dot_product_attention(query, key, key, enable_gqa=True, **each) for each in masks]

    mask = torch.tensor([[1, 0, 1, 1], [0, 0, 0, 0], [1, 1, 1, 0]]).bool()
    return _of(fn), (randn(2, 4, 3, 8), randn(2, 2, 4, 8, seed=2), mask)


@case(allowance=ROUNDING)
def lstm_layers():
    """Two layers in both directions, with a projection."""
    return seeded(nn.LSTM(4, 5, 2, batch_first=True, bidirectional=True, proj_size=3)), (randn(2, 2, 4),)


@case(allowance=ROUNDING)
def embedding_bags():
    """Bags are averaged without their padding, and may be empty."""
    return seeded(nn.EmbeddingBag(10, 4, padding_idx=2)), (
        torch.tensor([1, 2, 3, 4, 2, 9]),
        torch.tensor([0, 2, 2, 5]),
    )


@case
def conditions_and_numbers():
    """`torch.cond` takes either branch, `item` reads a run-time number, and sizes come back as numbers."""

    def fn(x):
        chosen = torch.cond(x[0] > 0, lambda x: x + 1, lambda x: x * 2, (x,))
        return chosen, x * x.max().item(), x.shape[0] * 2, x.shape[0] / 4

    return _dynamic(fn, [(0,)], (randn(3),), (-randn(5),))
