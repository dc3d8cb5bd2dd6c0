"""Branches, loops and recurrent layers, and the ops whose sizes or loops depend on their inputs."""

import numpy as np
import onnx
import torch
from torch import nn
from torch.export import Dim

from .. import onnx_builders
from ..builders import Fn, randn, seeded
from ..framework import Allowance, Example, case
from ..onnx_builders import runtime

ROUNDING = Allowance("sums and transcendental functions round differently", relative=1e-5, absolute=1e-5)


def _dynamic(function, *inputs):
    """A function of one tensor, whose first axis is dynamic."""
    first, *others = ((x,) for x in inputs)
    shapes = (({0: Dim.DYNAMIC},),)
    return Example(Fn(lambda m, x: function(x)), first, dynamic_shapes=shapes, other_args=others)


def _parsed(text, *calls, **weights):
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["" : 21]>\n' + text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    first, *others = (tuple(map(np.asarray, call)) for call in calls)
    return Example(model, first, other_args=others, specialize=False, reference=runtime(model))


def _whole(*shape, seed=0):
    return np.round(4 * onnx_builders.randn(*shape, seed=seed))


@case(slow=True)
def while_loop():
    """The values decide how often the body runs, which may be never."""

    def fn(x):
        start = (torch.zeros((), dtype=torch.int64), x)
        return tuple(torch.while_loop(lambda n, v: v.abs().max() > 1, lambda n, v: (n + 1, v / 2), start))

    return _dynamic(fn, 50 * randn(6), randn(3) / 100)


@case(allowance=ROUNDING, slow=True)
def gru_of_any_length():
    """Both directions of one layer."""
    model = seeded(nn.GRU(3, 5, bidirectional=True))
    others = [(randn(steps, 2, 3),) for steps in (1, 9)]
    return Example(model, (randn(4, 2, 3),), dynamic_shapes=({0: Dim("steps")},), other_args=others)


@case(source="onnx", integer=True)
def onnx_loop_of_quantized_products():
    """Two variables start as one tensor and trade places. Odd rows of bytes and bools are stacked."""
    text = """
    g (int64 trips, float[n, 5] x) => (float[n, 5] p, float[n, 5] q, uint8[?, n, 5] all, bool[?, n, 5] signs)
    <float step = {0.5}, float unit = {0.25}, uint8 middle = {128}> {
        w = DequantizeLinear(codes, unit)
        p, q, all, signs = Loop(trips, "", x, x) <
            body = step (int64 i, bool go, float[n, 5] a, float[n, 5] b)
                => (bool more, float[n, 5] c, float[n, 5] d, uint8[n, 5] code, bool[n, 5] sign) {
                more = Identity(go)
                c = Identity(b)
                code = QuantizeLinear(a, step, middle)
                rounded = DequantizeLinear(code, step, middle)
                d = MatMul(rounded, w)
                sign = Less(d, b)
            }
        >
    }"""
    calls = [(trips, _whole(n, 5)) for trips, n in [(5, 3), (1, 1)]]
    return _parsed(text, *calls, codes=onnx_builders.ints(np.int8, 5, 5, lo=-4, hi=4))


@case(source="onnx", slow=True)
def onnx_branch_in_a_scan():
    """One arm gives a slice of a tensor from outside, and the other computes."""
    text = """
    g (float[3] start, float[t, 3] x, float[7] y) => (float[3] last, float[t, 3] rows)
    <float zero = {0}, int64[1] first = {1}, int64[1] end = {4}> {
        last, rows = Scan(start, x) <
            num_scan_inputs = 1,
            body = step (float[3] state, float[3] row) => (float[3] next, float[3] out) {
                total = ReduceSum <keepdims = 0> (row)
                positive = Greater(total, zero)
                next = If(positive) <
                    then_branch = t () => (float[3] a) { a = Add(state, row) },
                    else_branch = e () => (float[3] b) { b = Slice(y, first, end) }
                >
                out = Sub(next, row)
            }
        >
    }"""
    return _parsed(text, *((_whole(3), _whole(t, 3, seed=t), _whole(7)) for t in (9, 1)))


@case(slow=True)
def sizes_from_values():
    """What a mask selects feeds further ops, and may be nothing."""

    def fn(x):
        chosen = x[x > 0]
        return 2 * chosen, chosen.sum(), x.nonzero(), torch.unique(chosen, return_counts=True)

    return _dynamic(fn, (2 * randn(9)).round(), torch.zeros(4))


@case(source="onnx", slow=True)
def onnx_sizes_from_values():
    """Suppression may leave no box, and `k` and an axis come at run time."""
    text = """
    g (float[1, n, 4] boxes, float[1, 2, n] scores, float floor, int64[1] k, int64[1] axis)
        => (int64[?, 3] kept, float[?, 4] chosen, float[1, 2, ?] top, int64[1, 2, ?] at, float[?, ?, ?] sums)
    <int64 most = {3}, float overlap = {0.25}, int64 last = {2}, int64[2] rows = {-1, 4}> {
        kept = NonMaxSuppression(boxes, scores, most, overlap, floor)
        which = Gather <axis = 1> (kept, last)
        flat = Reshape(boxes, rows)
        chosen = Gather(flat, which)
        top, at = TopK(scores, k)
        sums = ReduceSum(boxes, axis)
    }"""
    calls = [
        (_whole(1, n, 4), onnx_builders.randn(1, 2, n), np.float32(floor), [k], [axis])
        for n, floor, k, axis in [(7, -1, 3, 1), (4, 9, 0, -1)]
    ]
    return _parsed(text, *calls)


@case(allowance=ROUNDING, slow=True)
def searches_and_running_extremes():
    """Of a dynamic length, with ties."""

    def fn(x):
        return torch.searchsorted(x.sort().values, x, right=True), x.cummax(0), x.logcumsumexp(0)

    return _dynamic(fn, (2 * randn(9)).round(), randn(2))


@case(allowance=ROUNDING, slow=True)
def spectra():
    """A short-time transform, a product of complex tensors, and an inverse transform of a prime length."""

    def fn(m, x):
        frames = torch.stft(x, 80, 40, window=m.window, return_complex=True)
        return torch.view_as_real(frames * frames.conj().flip(0)), torch.fft.irfft(frames[:, 0], 131)

    return Fn(fn, window=torch.hann_window(80)), (randn(120) / 8,)


@case(allowance=ROUNDING, slow=True)
def spectrum_of_any_length():
    """The passes of the transform are a loop."""
    return _dynamic(lambda x: torch.view_as_real(torch.fft.rfft(x)), randn(6), randn(13))


@case(allowance=ROUNDING, slow=True)
def factorizations():
    """Each loops over the columns, and one exchanges rows."""

    def fn(m, x):
        return torch.linalg.det(x), torch.linalg.cholesky(x @ x.mT + m.diagonal)

    return Fn(fn, diagonal=torch.eye(3)), (randn(2, 3, 3),)
