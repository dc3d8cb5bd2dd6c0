"""Each shape and dtype rule against PyTorch, on random operands that both should take or both refuse."""

import random

import pytest
import sympy
import torch

from quantir.arithmetic import Scheme
from quantir.errors import ShapeError
from quantir.shape_library import Window, dtypes, shapes

TRIALS = 400
DTYPES = ("float16", "bfloat16", "float32", "float64", "int8", "uint8", "int32", "int64", "bool")


def outcome(function, *arguments, refusal=RuntimeError, **options):
    try:
        return function(*arguments, **options)
    except refusal:
        return None


def ours(rule, *arguments):
    return outcome(rule, *arguments, refusal=ShapeError)


def shape(result):
    return None if result is None else tuple(result.shape)


def zeros(dtype, *sizes):
    return torch.zeros(sizes, dtype=getattr(torch, dtype))


def dtype_name(result):
    return None if result is None else str(result.dtype).removeprefix("torch.")


def agree(pairs):
    """The trials must include both outcomes, or they prove little."""
    pairs = list(pairs)
    assert [(case, a, b) for case, a, b in pairs if a != b] == []
    assert {a is None for _, a, _ in pairs} == {True, False}


def random_shapes(seed, count):
    rng = random.Random(seed)
    for _ in range(TRIALS):
        yield [tuple(rng.choices([1, 2, 3], k=rng.randrange(5))) for _ in range(count)]


@pytest.mark.parametrize("transpose", [False, True])
def test_matmul(transpose):
    def theirs(a, b):
        rhs = torch.zeros(b)
        return shape(outcome(torch.matmul, torch.zeros(a), rhs.mT if transpose and len(b) > 1 else rhs))

    cases = list(random_shapes(0, 2))
    agree((case, ours(shapes.matmul_shape, *case, transpose), theirs(*case)) for case in cases)
    agree((case, ours(shapes.int_matmul_shape, *case, (), (), transpose), theirs(*case)) for case in cases)


def test_operands_that_must_broadcast_in_place():
    def theirs(a, b):
        return shape(outcome(torch.zeros(a).mul_, torch.zeros(b)))

    agree((case, ours(shapes.rescale_shape, *case), theirs(*case)) for case in random_shapes(1, 2))


@pytest.mark.parametrize("transposed", [False, True])
def test_convolution(transposed):
    rng = random.Random(2)

    def trial():
        rank, groups = rng.randint(1, 3), rng.randint(1, 2)
        sizes, kernel, strides, dilations, pads = (
            tuple(rng.randint(*bounds) for _ in range(rank))
            for bounds in ((1, 7), (1, 3), (1, 3), (1, 2), (0, 2))
        )
        extra = tuple(rng.randrange(stride) * transposed for stride in strides)
        channels, depth, outputs = rng.choice([2, 2, 4]), rng.randint(1, 2), 2 * rng.randint(1, 2)
        window = Window(strides, dilations, pads, pads, groups, transposed, extra)
        weight = (depth * groups, outputs // groups) if transposed else (outputs, depth)
        operands = torch.zeros(1, channels, *sizes), torch.zeros(*weight, *kernel), None
        result = outcome(torch.convolution, *operands, strides, pads, dilations, transposed, extra, groups)
        expected = None if result is None or not result.numel() else shape(result.movedim(1, -1))
        case = (1, *sizes, channels), (outputs, *kernel, depth)
        assert ours(shapes.int_conv_shape, *case, (), (), window) == ours(shapes.conv_shape, *case, window)
        return (case, window), ours(shapes.conv_shape, *case, window), expected

    agree(trial() for _ in range(TRIALS))


def test_per_channel_parameters():
    rng = random.Random(3)

    def trial(x):
        axis, count = rng.randrange(len(x)), rng.choice([2, 3])
        operands = torch.zeros(x), torch.ones(count), zeros("int32", count), axis, 0, 255
        results = outcome(torch.ops.aten.fake_quantize_per_channel_affine_cachemask, *operands)
        parameter = tuple(count if i == axis else 1 for i in range(len(x)))
        block = [int(i == axis) for i in range(len(x))]
        inferred = ours(shapes.quantize_shape, x, parameter, parameter, block)
        return (x, axis, count), inferred, results and shape(results[0])

    agree(trial(x) for (x,) in random_shapes(3, 1) if x)


def test_fake_quantize_dtypes():
    def theirs(dtype):
        results = outcome(
            torch.ops.aten.fake_quantize_per_tensor_affine_cachemask, zeros(dtype, 2), 1.0, 0, 0, 255
        )
        return results and dtype_name(results[0])

    rule = dtypes.fake_quantize_dtype
    agree((dtype, ours(rule, dtype, "float32", "int32", Scheme("u8")), theirs(dtype)) for dtype in DTYPES)


def test_quantize_and_dequantize_dtypes():
    import torch.ao.quantization.fx._decomposed

    ops, scheme, tail = torch.ops.quantized_decomposed, Scheme("i8"), (1.0, 0, -128, 127, torch.int8)
    for rule, op in (
        (dtypes.quantize_dtype, ops.quantize_per_tensor),
        (dtypes.dequantize_dtype, ops.dequantize_per_tensor),
    ):
        # quantized_decomposed has no float64 form, though ONNX and torchao do.
        agree(
            (
                x,
                ours(rule, x, "float32", "int32", scheme),
                dtype_name(outcome(op, zeros(x, 2), *tail, refusal=AssertionError)),
            )
            for x in DTYPES
            if x != "float64"
        )


def test_contraction_dtypes():
    def theirs(function, a, b):
        return dtype_name(outcome(function, zeros(a, 32, 8), zeros(b, 8, 8)))

    floats = [(a, b) for a in DTYPES[:4] for b in DTYPES]
    agree((pair, ours(dtypes.float_contraction_dtype, *pair), theirs(torch.mm, *pair)) for pair in floats)
    integers = [("int8", b) for b in ("int8", "float32", "bool")]
    agree(
        (p, ours(dtypes.int_contraction_dtype, *p, "int8", "int8"), theirs(torch._int_mm, *p))
        for p in integers
    )
    assert dtypes.rescale_dtype("int32", "float32") == dtype_name(zeros("int32", 1) * zeros("float32", 1))
    assert ours(dtypes.rescale_dtype, "float32", "float32") is None


def test_symbolic_and_unknown_sizes():
    n = sympy.Symbol("n", integer=True)
    assert shapes.matmul_shape(("batch", 1, n, None), (4, 8, 2)) == ("batch", 4, n, 2)
    assert shapes.quantize_shape(("batch", n), (1, 3), (), (0, 32)) == ("batch", n)
    halving = Window(strides=(2, 2), pad_low=(1, 1), pad_high=(1, 1))
    batch, height, width, _ = shapes.conv_shape(("batch", n, None, 3), (8, 3, 3, 3), halving)
    assert (batch, [height.subs(n, size) for size in (7, 8)], width) == ("batch", [4, 4], None)
    assert ours(shapes.matmul_shape, ("batch", 3), (4, n)) is None
