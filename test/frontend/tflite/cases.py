"""Each case adds an op with random parameters to a graph, and returns its results."""

from functools import partial

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from test.frontend.tflite.writer import SAME, VALID

CODES = ("int8", "uint8", "int16")
ALL = (*CODES, "float32")
SIGNED = ("int8", "int16", "float32")
FLOAT = ("float32",)
CASES = {}
"""From a name to the function and the dtypes for which LiteRT has a kernel."""


def case(dtypes=ALL, *names):
    def register(function):
        for name in names:
            CASES[name.lower()] = partial(function, name), dtypes
        if not names:
            CASES[function.__name__] = function, dtypes
        return function

    return register


def fused(g):
    return {"fusedActivationFunction": g.pick(0, 0, 1, 2, 3)}


def window(g, dilated=True):
    options = {"padding": g.pick(SAME, VALID), "strideH": g.size(1, 3), "strideW": g.size(1, 2), **fused(g)}
    return options | ({"dilationHFactor": g.size(1, 2), "dilationWFactor": g.size(1, 2)} if dilated else {})


def image(g, channels=None):
    return g.input([g.size(1, 2), g.size(7, 12), g.size(7, 12), channels or g.size(1, 9)])


def shape_of(g, x):
    return g.tensors[x].shape


def every_code(g, **keywords):
    if g.dtype.kind == "f":
        return g.input([500], **keywords)
    codes = np.arange(256**g.dtype.itemsize).astype(g.dtype)
    return g.input(codes.shape, codes, **keywords)


def weight_form(g, *others):
    """The keywords for weights, and the options that go with them."""
    form = g.pick("float32", "float16", "int8", "int8") if g.dtype.kind == "f" else None
    bias = g.pick("int32", "int64") if g.dtype == np.int16 else None
    keywords = {"form": g.pick(None, None, *others) if g.dtype == np.int8 else form, "bias": bias}
    options = {"quantizedBiasType": getattr(schema.TensorType, bias.upper())} if bias else {}
    return keywords | {"per_channel": g.pick(True, True, False)}, options


@case()
def conv(g):
    groups, each, (keywords, options) = g.pick(1, 1, 2), g.size(1, 6), weight_form(g, "int4")
    x, shape = image(g, groups * each), [groups * g.size(1, 10), g.size(1, 3), g.size(1, 4), each]
    keywords["per_channel"] |= groups > 1
    return g.op("CONV_2D", [x, *g.weights(x, shape, **keywords)], window(g) | options)


@case()
def depthwise_conv(g):
    x, multiplier, (keywords, _) = image(g), g.pick(1, 1, 3), weight_form(g, "int4")
    shape = [1, g.size(1, 3), g.size(1, 4), shape_of(g, x)[3] * multiplier]
    operands = [x, *g.weights(x, shape, 3, form=keywords["form"])]
    return g.op("DEPTHWISE_CONV_2D", operands, window(g) | {"depthMultiplier": multiplier})


@case()
def transposed_conv(g):
    x, options, kernel = image(g), window(g, dilated=False), [g.size(1, 4), g.size(1, 4)]
    (batch, *sizes, channels), outputs = shape_of(g, x), g.size(1, 9)
    rows = zip(sizes, kernel, (options["strideH"], options["strideW"]), strict=True)
    least = [(n - 1) * s + (1 if options["padding"] == SAME else k) + g.size(0, s - 1) for n, k, s in rows]
    weight, bias = g.weights(x, [outputs, *kernel, channels], form=weight_form(g)[0]["form"])
    return g.op("TRANSPOSE_CONV", [[batch, *least, outputs], weight, x, *g.pick([], [bias])], options)


@case()
def fully_connected(g):
    depth, (keywords, options) = g.size(1, 70), weight_form(g, "int4")
    x = g.input([g.size(1, 9), g.size(1, 9), depth])
    weight, bias = g.weights(x, [g.size(1, 40), depth], **keywords)
    options |= {"keepNumDims": g.pick(False, True), "asymmetricQuantizeInputs": g.pick(False, True)}
    return g.op("FULLY_CONNECTED", [x, weight, g.pick(bias, bias, -1)], options | fused(g))


@case(SIGNED)
def batch_matmul(g):
    m, n, k = (g.size(1, 20) for _ in range(3))
    options = {"adjX": g.pick(False, True), "adjY": g.pick(False, True)}
    # With dynamic-range weights and a second batch axis, LiteRT scales some rows by the ranges of others.
    is_dynamic_range = g.dtype.kind == "f" and g.pick(False, True)
    a = g.input([1 if is_dynamic_range else 2, 3, *((k, m) if options["adjX"] else (m, k))])
    shape = [*g.pick([], [3], [2 - is_dynamic_range, 1]), *((n, k) if options["adjY"] else (k, n))]
    if is_dynamic_range:
        options["asymmetricQuantizeInputs"] = g.pick(False, True)
        return g.op(
            "BATCH_MATMUL", [a, g.constant(g.random(shape, "int8").clip(-127), zero_point=0)], options
        )
    return g.op("BATCH_MATMUL", [a, g.input(shape)], options, span=100)


@case(["int8"])
def batch_matmul_to_sums(g):
    return g.op("BATCH_MATMUL", [g.input([2, 5, 7]), g.input([7, 3])], dtype="int32", scale=1.0)


def _pool(name, g):
    options = window(g, dilated=False) | {"filterHeight": g.size(1, 4), "filterWidth": g.size(1, 7)}
    return g.move(name, [image(g)], options)


case(ALL, "AVERAGE_POOL_2D", "MAX_POOL_2D")(_pool)
case(FLOAT, "L2_POOL_2D")(_pool)


def operands(g):
    return [g.input([9, 20, 11]), g.input(g.pick([9, 20, 11], [11], [9, 1, 1], []))][:: g.pick(1, -1)]


@case(ALL, "ADD", "SUB", "MUL")
def _arithmetic(name, g):
    return g.op(name, operands(g), fused(g), span=20)


@case(["int16"], "ADD_POWERS_OF_TWO", "SUB_POWERS_OF_TWO")
def _shifting(name, g):
    inputs = [g.input([999], scale=2.0**-exponent) for exponent in (12, g.size(12, 16))]
    return g.op(name[:3], inputs[:: g.pick(1, -1)], fused(g), scale=2.0**-12)


@case(["int8", "float32"], "SQUARED_DIFFERENCE")
@case(["int8", "uint8", "float32"], "PRELU")
def _binary(name, g):
    return g.op(name, [g.input([9, 20, 11]), g.input(g.pick([11], [20, 1]))], span=40)


@case(["float32", "int32"], "DIV", "FLOOR_DIV", "FLOOR_MOD")
def _division(name, g):
    divisor = g.random([11], g.dtype)
    return g.op(name, [g.input([20, 11]), g.input([11], np.where(divisor == 0, 7, divisor))])


@case(ALL, "MAXIMUM", "MINIMUM")
def _extreme(name, g):
    return g.move(name, [x := g.input([9, 11]), g.input([11], **g.like(x))])


@case(
    ["int8", "uint8", "float32", "int32"],
    "EQUAL",
    "NOT_EQUAL",
    "LESS",
    "LESS_EQUAL",
    "GREATER",
    "GREATER_EQUAL",
)
def _comparison(name, g):
    return g.op(name, operands(g), dtype="bool")


@case(ALL, "SELECT", "SELECT_V2")
def _select(name, g):
    x, condition = g.input([5, 5]), g.input(g.pick([5], [5, 5]), dtype="bool")
    return g.op(name, [condition, x, g.input([5, 5], **g.like(x))], **g.like(x))


@case(CODES)
def quantize_and_dequantize(g):
    scale = np.float32(g.rng.uniform(0.01, 0.1))
    ties = np.arange(-300, 300, dtype=np.float32) / 2 * scale
    codes = g.op("QUANTIZE", [g.input([600], ties, dtype="float32")], scale=scale)
    return codes, g.op("DEQUANTIZE", [codes], dtype="float32")


@case(CODES)
def requantize(g):
    other = {"int8": CODES, "uint8": CODES[:2], "int16": CODES[::2]}[g.dtype.name]
    return g.op("QUANTIZE", [every_code(g)], dtype=g.pick(*other), span=g.pick(3, 12, 50))


@case(ALL, "RELU", "RELU6", "LEAKY_RELU")
@case(SIGNED, "ABS", "EXP", "LOG")
@case(["int8", "uint8", "float32"], "RELU_N1_TO_1", "RELU_0_TO_1", "HARD_SWISH", "GELU")
@case(["int8", "float32"], "ELU")
@case(FLOAT, "CEIL", "FLOOR", "ROUND", "SIN", "COS", "NEG", "SQUARE", "SIGN")
def _unary(name, g):
    options = {"LEAKY_RELU": {"alpha": g.rng.uniform(0, 1.2)}, "GELU": {"approximate": g.pick(False, True)}}
    return g.op(name, [every_code(g, span=g.pick(2, 12, 40))], options.get(name))


@case(SIGNED, "RSQRT", "SQRT")
def _root(name, g):
    codes = (
        abs(g.random([999], g.dtype).clip(-32767)) if g.dtype != np.int8 else np.arange(256).astype("int8")
    )
    return g.op(name, [g.input(codes.shape, codes, zero_point=-128 * (g.dtype == np.int8))], span=4)


def fractions(g, signed=False):
    """The parameters that LiteRT demands of results from 0, or from -1, to 1."""
    if g.dtype.kind == "f":
        return {}
    if g.dtype == np.int16:
        return {"scale": 2.0**-15}
    return {"scale": 2.0 ** (signed - 8), "zero_point": np.iinfo(g.dtype).min + 128 * signed}


@case(ALL, "LOGISTIC", "TANH")
def _sigmoid(name, g):
    keywords = g.pick(
        {"span": 5}, {"span": 30}, {"scale": 2.0 ** -g.size(11, 12)} if g.dtype == np.int16 else {}
    )
    return g.op(name, [every_code(g, **keywords)], **fractions(g, name == "TANH"))


@case()
def softmax(g):
    x = g.input([60, g.pick(1, 3, 10, 200)], span=g.pick(1, 12, 80))
    return g.op("SOFTMAX", [x], {"beta": g.pick(1.0, 0.7)}, **fractions(g))


@case(["int8", "uint8", "float32"])
def log_softmax(g):
    result = {} if g.dtype.kind == "f" else {"scale": 1 / 16, "zero_point": np.iinfo(g.dtype).max}
    return g.op("LOG_SOFTMAX", [g.input([60, g.pick(1, 3, 10, 200)], span=g.pick(1, 12, 40))], **result)


@case(CODES)
def quantized_div(g):
    """LiteRT shifts by 32 bits or more for a quotient under about half a step, so there is none."""
    a, b = g.random([2, 2000], g.dtype) | 1
    a[abs(a) < np.iinfo(g.dtype).max // 4] = np.iinfo(g.dtype).max
    a, b = (g.input([2000], codes, zero_point=0) for codes in (a, b))
    return g.op("DIV", [a, b], fused(g), scale=g.scale(a) / g.scale(b) / g.rng.uniform(10, 50))


@case(["int8", "uint8", "float32"])
def l2_normalization(g):
    return g.op("L2_NORMALIZATION", [g.input([300, g.pick(1, 2, 30)])], **fractions(g, signed=True))


@case(ALL, "MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")
@case(["bool"], "REDUCE_ANY", "REDUCE_ALL")
def _reduction(name, g):
    x, axes = image(g), g.pick([1, 2], [1, 2], [-1], [0, 2, 2])
    result = (
        g.like(x)
        if name.startswith("REDUCE") or g.pick(False, True)
        else {"span": 4 if name == "MEAN" else 99}
    )
    return g.op(name, [x, axes], {"keepDims": g.pick(False, True)}, **result)


@case(["int8", "uint8", "float32"], "ARG_MAX", "ARG_MIN")
def _position(name, g):
    dtype = g.pick("int32", "int64")
    options = {"outputType": getattr(schema.TensorType, dtype.upper())}
    return g.op(name, [g.input([4, 300, 5]), [g.size(-1, 2)]], options, dtype=dtype)


@case()
def top_k(g):
    x = g.input([4, 300])
    return g.add("TOPK_V2", [x, g.constant(g.size(1, 9))], [g.tensor(**g.like(x)), g.tensor(dtype="int32")])


@case(["float32", "int32"])
def cumsum(g):
    options = {"exclusive": g.pick(False, True), "reverse": g.pick(False, True)}
    return g.op("CUMSUM", [g.input([4, 9]), g.constant(g.size(-1, 1))], options)


@case(ALL, "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def _resize(name, g):
    options = g.pick({}, {"alignCorners": True}, {"halfPixelCenters": True})
    return g.move(name, [image(g), [g.size(1, 30), g.size(1, 30)]], options)


@case()
def concatenation(g):
    x = g.input([3, 50, 4])
    other = g.input([3, 20, 4], **({} if g.dtype == np.uint8 else g.like(x)))
    return g.move("CONCATENATION", [x, other, x], {"axis": g.pick(1, -2)})


@case(ALL, "PAD", "PADV2", "MIRROR_PAD")
def _pad(name, g):
    x, amounts = g.input([3, 4, 5]), g.rng.integers(0, 3, (3, 2)).tolist()
    filler = [g.constant(g.random([], g.dtype)[...], **g.like(x))] if name == "PADV2" else []
    return g.move(name, [x, amounts, *filler], {"mode": g.size(0, 1)} if name == "MIRROR_PAD" else None)


@case(["int8", "float32"])
def strided_slice(g):
    count = g.size(1, 4)
    strides = [g.pick(1, 1, 2, -1, -3) for _ in range(count)]
    begins, ends = ([sign * g.size(1, 7) * np.sign(step) for step in strides] for sign in (-1, 1))
    options = {"beginMask": g.size(0, 15), "endMask": g.size(0, 15)}
    if special := g.pick(None, "ellipsisMask", "newAxisMask", "shrinkAxisMask"):
        options[special] = 1 << (at := g.size(0, count - 1))
        begins[at], strides[at] = g.size(-5, 4), 1
    return g.move("STRIDED_SLICE", [g.input([5, 6, 5, 7]), begins, ends, strides], options)


@case(["int8", "float32"])
def gather(g):
    batch = g.size(0, 1)
    indices = g.input([4, 3], g.rng.integers(0, 4, (4, 3), np.int32), dtype="int32")
    return g.move(
        "GATHER", [g.input([4, 5, 6, 4]), indices], {"axis": g.pick(batch, 2, -1), "batchDims": batch}
    )


@case(FLOAT)
def embedding_lookup(g):
    table = g.weights(None, [9, 6], form=g.pick("float32", "int8", "int4"), per_channel=g.pick(False, True))[
        0
    ]
    return g.op("EMBEDDING_LOOKUP", [g.input([7], g.rng.integers(0, 9, 7, np.int32), dtype="int32"), table])


@case(["int8", "float32"])
def views(g):
    x = g.input([4, 6, 2, 8])
    parts = [[g.tensor(**g.like(x)) for _ in range(2)] for _ in range(3)]
    return [
        g.move("RESHAPE", [x, [-1, 12]]),
        g.move("RESHAPE", [x], {"newShape": [4, 96]}),
        g.move("TRANSPOSE", [x, g.rng.permutation(4).tolist()]),
        g.move("SQUEEZE", [g.move("EXPAND_DIMS", [x, [-2]])], {"squeezeDims": g.pick(None, [3])}),
        g.move("SLICE", [x, [1, 0, 1, 2], [2, -1, 1, -1]]),
        g.move("PACK", [x, x], {"valuesCount": 2, "axis": g.size(-2, 3)}),
        g.move("TILE", [x, [1, 2, 3, 1]]),
        g.move("REVERSE_V2", [x, [1]]),
        g.move("BROADCAST_TO", [x, [2, 4, 6, 2, 8]]),
        g.move("GATHER_ND", [x, [[1, 2], [3, 0]]]),
        g.move("SPACE_TO_DEPTH", [x], {"blockSize": 2}),
        g.move("DEPTH_TO_SPACE", [x], {"blockSize": 2}),
        g.move("SPACE_TO_BATCH_ND", [x, [2, 3], [[1, 1], [0, 1]]]),
        g.move("BATCH_TO_SPACE_ND", [x, [2, 2], [[1, 2], [0, 1]]]),
        *g.add("UNPACK", [x], parts[0], {"num": 2, "axis": 2}),
        *g.add("SPLIT", [g.constant(-1), x], parts[1], {"numSplits": 2}),
        *g.add("SPLIT_V", [x, g.constant([-1, 2]), g.constant(1)], parts[2], {"numSplits": 2}),
    ]


@case(FLOAT)
def sizes_and_logic(g):
    x = g.input([3, 4])
    shape = g.op("SHAPE", [x], {"outType": schema.TensorType.INT32}, dtype="int32")
    mask, other = g.input([3, 4], dtype="bool"), g.input([4], dtype="bool")
    whole = g.op("CAST", [x], dtype="int32")
    one, zero = (g.constant(np.array(n, np.float32)) for n in (1, 0))
    return [
        g.op("FILL", [shape, one]),
        g.op("RANGE", [g.constant(7), g.op("RANK", [x], dtype="int32"), g.constant(-2)], dtype="int32"),
        g.op("BROADCAST_ARGS", [shape, [2, 1, 1]], dtype="int32"),
        g.op("ONE_HOT", [whole, g.constant(3), one, zero], {"axis": g.size(-1, 1)}),
        g.op("ADD_N", [x, g.op("ZEROS_LIKE", [x]), g.op("POW", [x, np.array(3, np.float32)])]),
        g.op("REDUCE_PROD", [x, [0]]),
        g.op("WHERE", [mask], dtype="int64"),
        g.op("LOGICAL_OR", [g.op("LOGICAL_NOT", [mask], dtype="bool"), other], dtype="bool"),
        g.op("LOGICAL_AND", [mask, other], dtype="bool"),
    ]


@case(FLOAT)
def spectrogram(g):
    x, complex64 = g.input([2, g.size(2, 5), g.size(20, 40)]), {"dtype": "complex64"}
    z = g.op("RFFT2D", [x, [g.pick(1, 4), g.pick(16, 32)]], **complex64)
    z = g.op("TRANSPOSE", [z, [2, 0, 1]], **complex64) if g.pick(True, False) else z
    z = g.op("EXPAND_DIMS", [g.op("RESHAPE", [z, [2, -1]], **complex64), g.constant(1)], **complex64)
    z = g.op("SQUEEZE", [z], **complex64)
    return [g.op(name, [z]) for name in ("COMPLEX_ABS", "REAL", "IMAG", "CAST")]


def add_case(g, name):
    results = CASES[name][0](g)
    g.outputs += [results] if isinstance(results, int) else results
