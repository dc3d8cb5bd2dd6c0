"""Constant folding of real PyTorch graphs: the values against eager mode, and what ends up being stored."""

import numpy as np
import torch
import torch.nn.functional as F

import quantir
from quantir.ir.constants import value_of
from quantir.ir.traversal import name_of, walk


class WithBuffers(torch.nn.Module):
    def __init__(self, function, **buffers):
        super().__init__()
        self.function = function
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)

    def forward(self, x):
        return self.function(self, x)


def optimized(model, x, **options):
    return quantir.lower(model, (x,), to="optimized", **options)


def stored_bytes(module):
    arrays = [value_of(op.result) for op in walk(module, "arith.constant")]
    return sum(array.nbytes for array in arrays if array is not None)


def test_folded_values_equal_eager():
    def constants(m, x):
        w, n = m.w, m.n
        return (
            w.softmax(-1),
            w.var(0) + w.amin(),
            F.gelu(w).half().float(),
            F.pad(w.t()[1::2], (1, 2), value=3.0).flip(0),
            F.max_pool1d(w[None], 3, 2, 1),
            w[n.long() % 5].tril(),
            torch.where(w > 0, w, w.sin()) @ w.t(),
            torch.stack([n & 15, n >> 4], -1).flatten(),
            (n.int() - 100) // 7,
            (w.abs() > 1).any(1),
            torch.fake_quantize_per_tensor_affine(w, 0.037, 3, 0, 255),
        )

    generator = torch.Generator().manual_seed(0)
    bytes_ = torch.tensor([0, 7, 128, 201, 255], dtype=torch.uint8)
    model = WithBuffers(constants, w=torch.randn(5, 7, generator=generator), n=bytes_)

    module = optimized(model, torch.zeros(1))

    (results,) = walk(module, "func.return")
    assert {name_of(op) for op in walk(module)} == {
        "builtin.module",
        "func.func",
        "func.return",
        "arith.constant",
    }
    for value, expected in zip(results.operands, model(None), strict=True):
        expected = expected.numpy()
        np.testing.assert_allclose(value_of(value).view(expected.dtype), expected, rtol=2e-6, atol=1e-6)


def test_a_tied_weight_is_stored_once_and_narrow():
    def embed_and_project(m, ids):
        table = m.codes.float() * m.scales
        return F.embedding(ids, table) @ table.t()

    codes = (torch.arange(200 * 64) % 251 - 125).to(torch.int8).view(200, 64)
    model = WithBuffers(embed_and_project, codes=codes, scales=torch.linspace(0.5, 1, 200)[:, None])

    assert stored_bytes(optimized(model, torch.tensor([3, 4]))) == codes.nbytes + model.scales.nbytes


def test_precomputed_scales_leave_only_the_codes():
    def float8_linear(m, x):
        weight = m.weight.float()
        scale = weight.abs().amax(1, keepdim=True) / 448
        return F.linear(x, (weight / scale).to(torch.float8_e4m3fn).float() * scale)

    model = WithBuffers(float8_linear, weight=torch.linspace(-3, 5, 64 * 256).view(64, 256).bfloat16())
    on, off = (optimized(model, torch.ones(2, 256), precompute_scales=setting) for setting in (True, False))

    assert "quantir.reduce" not in str(on)
    assert model.weight.numel() < stored_bytes(on) < 1.1 * model.weight.numel()
    assert "quantir.reduce" in str(off)
    assert stored_bytes(off) >= model.weight.nbytes
