"""Seeded combinations of attributes and optional inputs, against ONNX Runtime."""

import functools
import random

import numpy as np

from ...framework import Case
from ...onnx_builders import Dynamic, Fixed, f32, i32, i64, ints, randn, runtime, use
from .sweeps import ROUNDING, example

NODES = 16

contrib = functools.partial(use, domain="com.microsoft")


class Draw(random.Random):
    """Each function below takes one, and draws a node from it."""

    def of(self, *choices):
        return self.choice(choices)

    def several(self, count, low, high):
        return [self.randint(low, high) for _ in range(count)]

    def floats(self, *shape):
        return randn(*shape, seed=self.randrange(2**31))

    def data(self, *shape, axes=None):
        x = self.floats(*shape)
        return self.of(x, Dynamic(x, axes))

    def flags(self, *names):
        return {name: self.randint(0, 1) for name in names}


def _window(r, rank):
    padding = r.of(
        {"pads": r.several(2 * rank, 0, 1)}, {"auto_pad": r.of("VALID", "SAME_UPPER", "SAME_LOWER")}
    )
    return {"kernel_shape": r.several(rank, 2, 3), "strides": r.several(rank, 1, 2), **padding}


def pools(r):
    rank = r.randint(1, 3)
    x, window = r.data(2, 2, *r.several(rank, 5, 6)), _window(r, rank)
    window |= r.flags("ceil_mode") if "pads" in window else {}
    if r.randint(0, 1):
        return use("AveragePool", x, **window, **r.flags("count_include_pad"))
    dilations = {"dilations": r.several(rank, 1, 2)} if "pads" in window else {}
    return use("MaxPool", x, outputs=2, **window, **dilations, **r.flags("storage_order"))


def convolutions(r):
    rank, groups = r.randint(1, 2), r.randint(1, 2)
    x, window = r.floats(1, 4, *r.several(rank, 5, 6)), _window(r, rank)
    window |= {"group": groups} | ({"dilations": r.several(rank, 1, 2)} if "pads" in window else {})
    weight = Fixed(r.floats(4, 4 // groups, *window["kernel_shape"]))
    extra = {"output_padding": [r.randrange(stride) for stride in window["strides"]]}
    op, more = r.of(("Conv", {}), ("ConvTranspose", {}), ("ConvTranspose", extra))
    return use(op, x, weight, r.of(None, r.floats(4)), **window, **more)


def resizes(r):
    mode = r.of("nearest", "linear", "cubic")
    attributes = {
        "coordinate_transformation_mode": r.of(
            "half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"
        ),
        "nearest_mode": r.of("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
        "cubic_coeff_a": r.of(-0.5, -0.75),
    }
    scales, sizes = f32([1, 1, r.of(0.5, 1.5, 2, 0.75), r.of(0.4, 1, 3)]), i64([1, 2, *r.several(2, 1, 9)])
    target = r.of([Fixed(scales)], [None, Fixed(sizes)])
    return use("Resize", r.data(1, 2, 4, 6, axes=(2, 3)), None, *target, mode=mode, **attributes)


def movements(r):
    x, axis = r.data(3, 4, 5), r.randint(-3, 2)
    bounds = [r.several(1, -7, 7), r.several(1, -7, 7), [axis], [r.of(-2, -1, 1, 3)]]
    pads = Fixed(i64(r.several(2, -1, 2)))
    return r.of(
        use("Slice", x, *(Fixed(i64(each)) for each in bounds)),
        use("Slice", x, *i64(bounds[:2]), *map(Fixed, i64(bounds[2:]))),
        use("Pad", x, pads, f32(7), Fixed(i64([axis])), mode=r.of("constant", "edge", "wrap")),
        use("Trilu", x, i64(r.randint(-5, 5)), **r.flags("upper")),
        use("OneHot", ints(i32, 2, 3, lo=-5, hi=5).astype(i64), i64(4), f32([2, 3]), axis=axis),
        use("EyeLike", r.data(3, 4), k=r.randint(-4, 4), dtype=r.of(1, 7)),
    )


def reductions(r):
    x, axis = r.data(3, 4, 5), r.randint(-3, 2)
    kind = r.of("L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
    axes = r.of(None, Fixed(i64([])), Fixed(i64([axis])))
    scale = r.floats(*(3, 4, 5)[axis:])
    return r.of(
        use(f"Reduce{kind}", x, axes, **r.flags("keepdims", "noop_with_empty_axes")),
        use("LayerNormalization", x, scale, r.of(None, scale), outputs=3, axis=axis, epsilon=0.1),
        use("LpNormalization", x, axis=axis, p=r.of(1, 2)),
        use("LRN", r.data(1, 5, 2, 2), size=r.of(1, 3), alpha=0.5, beta=0.6, bias=2.0),
    )


def recurrences(r):
    op, gates, functions = r.of(("RNN", 1, 1), ("GRU", 3, 2), ("LSTM", 4, 3))
    direction = r.of("forward", "reverse", "bidirectional")
    count, states = 1 + (direction == "bidirectional"), 1 + (op == "LSTM")
    optional = [r.floats(count, 6 * gates), i32(r.several(2, 0, 3)), *r.floats(states, count, 2, 3)]
    optional += [r.floats(count, 9)] if op == "LSTM" else []
    names = [r.of("Sigmoid", "Tanh", "HardSigmoid", "Softsign", "Elu") for _ in range(functions * count)]
    attributes = r.of({}, {"clip": 0.7}) | r.of({}, {"activations": names, "activation_alpha": [0.3]})
    attributes |= r.flags(*{"GRU": ["linear_before_reset"], "LSTM": ["input_forget"]}.get(op, []))
    required = r.floats(3, 2, 2), Fixed(r.floats(count, 3 * gates, 2)), Fixed(r.floats(count, 3 * gates, 3))
    inputs = [*required, *(r.of(None, each) for each in optional)]
    return use(op, *inputs, outputs=1 + states, hidden_size=3, direction=direction, **attributes)


def attentions(r):
    length, past = r.randint(1, 3), r.of(0, 2)
    keys = r.of(length, 4)
    attributes = {"num_heads": 2, **r.flags("unidirectional"), **r.of({}, {"scale": 0.3})}
    attributes |= r.of({}, {"mask_filter_value": -2.0})
    packed = r.randint(0, 1)
    total = past + (length if packed else keys)
    ends, starts = r.several(2, 1, total), r.several(2, 0, 1)
    masks = [
        i32(r.several(np.prod(shape), 0, 1)).reshape(shape) for shape in ((2, total), (2, length, total))
    ]
    mask = r.of(None, i32(ends), *masks, *[i32(ends + starts)] * packed)
    bias, cache = r.of(None, r.floats(r.randint(1, 2), 2, length, total)), r.floats(2, 2, 2, past, 4)
    if packed:
        inputs = [r.floats(2, length, 8), r.floats(8, 24), r.floats(24), mask]
        inputs += [cache, None] if past else [None, bias]
        return contrib("Attention", *inputs, outputs=2 if past else 1, **attributes)
    inputs = [r.floats(2, length, 8), *r.floats(2, 2, keys, 8), r.of(None, r.floats(24)), mask, bias]
    return contrib(
        "MultiHeadAttention", *inputs, *(cache if past else ()), outputs=3 if past else 1, **attributes
    )


def grouped_attentions(r):
    batch, length, past = r.of((2, 3, 0), (2, 1, 3), (1, 2, 3))
    total, angles = length + past, r.floats(9, 8)
    new = [r.floats(batch, length, width) for width in (64, 32, 32)]
    new = r.of(new, [np.concatenate(new, -1), None, None])
    cache = r.floats(2, batch, 2, past, 16) if past else [None, None]
    positions = r.of(None, i64(r.several(batch * length, 0, 5)).reshape(batch, length))
    inputs = [*new, *cache, i32([total - 1] * batch), i32(total), np.cos(angles), np.sin(angles), positions]
    attributes = r.flags("do_rotary", "rotary_interleaved") | r.of({}, {"softcap": 1.5}, {"scale": 0.1})
    attributes |= {"num_heads": 4, "kv_num_heads": 2, "local_window_size": r.of(-1, 1, 2)}
    bias = r.of(None, r.floats(batch, r.of(1, 4), length, total))
    return contrib("GroupQueryAttention", *inputs, bias, outputs=3, **attributes)


def fusions(r):
    x, transposes = r.floats(3, 3, 3), r.flags("transA", "transB")
    activation, parameters = r.of(("Relu", []), ("LeakyRelu", [0.3]), ("HardSigmoid", [0.3, 0.4]))
    conv = {"activation": activation} | ({"activation_params": parameters} if parameters else {})
    gemm = dict(zip(("activation_alpha", "activation_beta"), parameters, strict=False))
    skip, rows = r.of(x, x[:1], x[0]), r.floats(3, 3)
    return r.of(
        contrib("FusedMatMul", x, -x, alpha=0.5, **transposes, **r.flags("transBatchA", "transBatchB")),
        contrib("FusedGemm", x[0], x[1], rows[0], activation=activation, beta=2.0, **transposes, **gemm),
        contrib("FusedConv", x, r.floats(3, 3, 1), rows[0], r.of(None, -x), **conv),
        contrib("SkipLayerNormalization", x, skip, rows[0], *(r.of(None, row) for row in rows[1:])),
    )


def _example(draw):
    source = Draw(draw.__name__)
    return example([draw(source) for _ in range(NODES)], runtime)


_DRAWS = (
    attentions,
    convolutions,
    fusions,
    grouped_attentions,
    movements,
    pools,
    recurrences,
    reductions,
    resizes,
)

CASES = [
    Case(draw.__name__, "attributes", functools.partial(_example, draw), "onnx", allowance=ROUNDING)
    for draw in _DRAWS
]
