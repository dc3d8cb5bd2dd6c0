"""Integer contractions with their true results, for testing the GPU back ends below the frontends."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from quantir import dialects
from quantir.api.compiled import Compiled
from quantir.backends.gpu.compiler import compile_module
from quantir.graph.contractions import IntConv, IntMatmul
from quantir.ir.traversal import entry_function
from quantir.ir.types import dtype_of, shape_of
from quantir.runtime.signature import Signature, TensorSpec
from quantir.shape_library import Window

I32 = np.dtype(np.int32)


def codes(shape, dtype, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def linear(rows, k, columns, *, extreme=False):
    """Unsigned activations by a constant [K, columns] weight, both with zero points."""
    x, weight, weight_zero = (
        codes((rows, k), np.uint8),
        codes((k, columns), np.int8, 1),
        codes(columns, np.int8),
    )
    if extreme:
        x[:], weight[:] = 0, -128  # Each product of the signed forms is then the largest, 2^14.
        x[0, 0] = weight[0, 0] = 1

    def body(x):
        return dialects.build(IntMatmul(I32, False, True), x, weight, np.uint8(200), weight_zero)

    return body, [x], (np.int32(x) - 200) @ (np.int32(weight) - weight_zero)


def attention(batch, rows, k, columns):
    """Two signed inputs, in the layout whose sign IREE loses."""
    a, b = codes((batch, rows, k), np.int8), codes((batch, k, columns), np.int8, 1)
    op, zero = IntMatmul(I32, True, True), np.int8(0)
    return lambda a, b: dialects.build(op, a, b, zero, zero), [a, b], np.int32(a) @ b


def convolution(size, channels, outputs, groups=1):
    """3x3 with stride 2, padded with the zero point."""
    x, weight = (
        codes((2, size, size, channels), np.int8),
        codes((outputs, 3, 3, channels // groups), np.int8, 1),
    )
    window = Window(strides=(2, 2), pad_low=(1, 1), pad_high=(1, 1), groups=groups)

    def body(x):
        return dialects.build(IntConv(I32, True, True, window), x, weight, np.int8(-7), np.int8(0))

    padded = np.pad(np.int32(x) + 7, [(0, 0), (1, 1), (1, 1), (0, 0)]).reshape(
        2, size + 2, size + 2, groups, -1
    )
    patches = sliding_window_view(padded, (3, 3), (1, 2))[:, ::2, ::2]
    result = np.einsum("nhwgcyx,goyxc->nhwgo", patches, weight.reshape(groups, -1, *weight.shape[1:]))
    return body, [x], result.reshape(*result.shape[:3], outputs)


def together(*layers):
    """Several layers as one function, since each compilation takes a second or two."""

    def body(*arguments):
        remaining = iter(arguments)
        return [layer(*(next(remaining) for _ in inputs)) for layer, inputs, _ in layers]

    return body, [x for _, inputs, _ in layers for x in inputs], [expected for *_, expected in layers]


def signature_of(module):
    def specs(types):
        return tuple(TensorSpec(f"x{i}", dtype_of(each).name, shape_of(each)) for i, each in enumerate(types))

    main = entry_function(module).type
    return Signature(specs(main.inputs), specs(main.results))


def compiled(module, backend, target=None):
    signature = signature_of(module)
    return Compiled(compile_module(module, backend, target), signature)
