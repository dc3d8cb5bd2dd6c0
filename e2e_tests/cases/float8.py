"""Float8 casts and scaled matmuls."""

import torch
import torch.nn.functional as F

from ..builders import INF, NAN, U8, Fn, randn
from ..framework import FLOAT_SUMS, Example, case

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
KINDS = (E4M3, E5M2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)


def _around_every_code(dtype):
    grid = torch.arange(128).to(U8).view(dtype).float()
    grid = grid[grid.isfinite()]
    middles = (grid + torch.cat([grid[1:], 2 * grid[-1:] - grid[-2:-1]])) / 2
    x = torch.cat([grid, middles, middles.nextafter(middles * 2), middles.nextafter(middles / 2)])
    return torch.cat([x, -x, torch.tensor([1e9, -1e9, INF, -INF, NAN])])


@case(bitwise=True)
def fp8_casts_of_every_kind():
    """Every code, midpoint and neighbour of a midpoint rounds as in eager mode, and so does overflow."""
    model = Fn(lambda m, *inputs: [x.to(kind).float() for x, kind in zip(inputs, KINDS, strict=True)])
    return model, tuple(map(_around_every_code, KINDS))


@case(bitwise=True)
def fp8_every_bit_pattern():
    """Bytes viewed as float8 widen to float32 and bfloat16."""
    model = Fn(
        lambda m, x: [x.view(kind).to(wide) for kind in KINDS for wide in (torch.float32, torch.bfloat16)]
    )
    return model, (torch.arange(256).to(U8),)


@case
def fp8_inputs_and_results():
    """Float8 tensors cross the boundary, are rearranged, and are cast from one kind to the other."""
    return Fn(lambda m, x, y: (torch.cat([x.t(), y.to(E4M3)]), x.to(E5M2))), (
        randn(3, 4).to(E4M3),
        randn(2, 3),
    )


@case(allowance=FLOAT_SUMS)
def fp8_scaled_mm():
    """Tensor and row scales, mixed kinds, and a bias."""

    def fn(m, x, rows):
        one = torch.tensor(0.5)
        return (
            torch._scaled_mm(x.to(E4M3), m.w.t(), one, one * 3, out_dtype=torch.float32),
            torch._scaled_mm(x.to(E5M2), m.w.t(), rows, m.columns, m.bias, out_dtype=torch.float32),
        )

    buffers = {"w": randn(16, 32, seed=2).to(E4M3), "columns": randn(1, 16).abs(), "bias": randn(16, seed=3)}
    return Fn(fn, **buffers), (randn(16, 32), randn(16, 1, seed=4).abs())


def _scaled_on_each_call(**options):
    def cast(x):
        scale = 448 / x.abs().max().clamp(min=1e-12)
        return (x * scale).clamp(-448, 448).to(E4M3), scale

    def fn(m, x):
        (x, x_scale), (w, w_scale) = cast(x), cast(m.w)
        return torch._scaled_mm(x, w.t(), x_scale.reciprocal(), w_scale.reciprocal(), out_dtype=torch.float32)

    return Example(Fn(fn, w=randn(16, 32, seed=2)), (randn(16, 32),), options=options)


@case(allowance=FLOAT_SUMS)
def fp8_weight_scale_precomputed():
    """A float weight is scaled by its abs-max and cast inside the model, as float8 training does."""
    return _scaled_on_each_call()


@case(allowance=FLOAT_SUMS)
def fp8_weight_scale_on_each_call():
    """The answer is the same without `precompute_scales`."""
    return _scaled_on_each_call(precompute_scales=False)


@case(allowance=FLOAT_SUMS)
def fp8_block_scales():
    """torchao's float8 ops with a scale for each tile of the weight."""
    import torchao.quantization  # noqa: F401  (registers the ops)

    def fn(m, x):
        codes = torch.ops.torchao.quantize_affine_float8_non_decomposed(m.w, m.s, E4M3)
        return codes, F.linear(x, torch.ops.torchao.dequantize_affine_float8_non_decomposed(codes, m.s))

    return Fn(fn, w=randn(8, 32, seed=2), s=randn(2, 4).abs() / 200), (randn(3, 32),)
