"""Turn ops of the torch dialect into the graph's, so that the passes can work on IR that mixes the two.

    %y = torch.aten.convolution %x, %w, %bias, ...    =>    %nhwc = linalg.transpose %x
                                                            %ohwi = linalg.transpose %w
                                                            %sum = quantir.conv %nhwc, %ohwi
                                                            %biased = quantir.elementwise "add" %sum, %bias
                                                            %y = linalg.transpose %biased

An op is taken if its tensors have known ranks and need no promotion, and its options are constant. torch-mlir
lowers the rest. The PyTorch importer builds the graph's ops itself, so this is for IR from elsewhere.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import tensor

from quantir.dialects.emitter import IrBuilder
from quantir.errors import ShapeError
from quantir.graph import Builder, DType, Value, contractions, movement, pooling, reductions
from quantir.graph.casts import cast
from quantir.ir import bridge
from quantir.ir.rewriting import replace_op
from quantir.ir.traversal import has_uses, producer, torch_name, walk
from quantir.ir.types import dtype_of, tensor_type
from quantir.passes.options import PipelineOptions
from quantir.shape_library import Window

Convert: TypeAlias = Callable[..., Value | Sequence[Value] | None]
"""Takes a builder, the first result's dtype and the op's arguments. It gives None, or raises, to decline."""


def _addmm(
    g: Builder,
    dtype: DType,
    bias: Value | None,
    lhs: Value,
    rhs: Value,
    beta: Any = 1,
    alpha: Any = 1,
    *,
    transposed: bool = False,
) -> Value:
    total = contractions.matmul(
        g, lhs, rhs, transposed, None if bias is None else contractions.sum_dtype(lhs)
    )
    total = total if alpha == 1 else g.map("multiply", total, alpha)
    if bias is not None and beta != 0:
        bias = cast(g, bias, total.dtype)
        total = contractions.add_bias(g, total, bias if beta == 1 else g.map("multiply", bias, beta))
    return cast(g, total, lhs.dtype)


def _convolution(
    names: str, g: Builder, dtype: DType, x: Value, weight: Value, bias: Value | None, *options: Any
) -> Value | None:
    """`names` are those of the options, in order."""
    given, kernel = dict(zip(names.split(), options, strict=False)), weight.shape[2:]
    if not all(isinstance(size, int) for size in weight.shape):
        return None

    def each(name: str) -> tuple[Any, ...]:
        return tuple(given[name] * len(kernel) if len(given[name]) == 1 else given[name])

    if isinstance(given["padding"], str):
        totals = [
            d * (k - 1) * (given["padding"] == "same") for d, k in zip(each("dilation"), kernel, strict=True)
        ]
        low, high = tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)
    else:
        low = high = each("padding")
    transposed = bool(given.get("transposed", "output_padding" in given))
    extra = each("output_padding") if transposed else ()
    window = Window(each("stride"), each("dilation"), low, high, given["groups"], transposed, extra)
    result = contractions.convolve_channels_first(g, g.at_rank(x, weight.rank), weight, bias, window)
    return g.reshape(result, result.shape[-x.rank :])


_GENERAL = partial(_convolution, "stride padding dilation transposed output_padding groups")
_PLAIN = partial(_convolution, "stride padding dilation groups")
_TRANSPOSED = partial(_convolution, "stride padding output_padding groups dilation")

_CONTRACTIONS: dict[str, Convert] = {
    **dict.fromkeys(
        ("mm", "bmm", "matmul", "mv", "dot"), lambda g, dtype, a, b: contractions.matmul(g, a, b)
    ),
    **dict.fromkeys(("addmm", "baddbmm"), _addmm),
    "linear": lambda g, dtype, x, weight, bias: _addmm(g, dtype, bias, x, weight, transposed=weight.rank > 1),
    **dict.fromkeys(("convolution", "_convolution", "_convolution.deprecated"), _GENERAL),
    **{f"conv{rank}d{overload}": _PLAIN for rank in (1, 2, 3) for overload in ("", ".padding")},
    **dict.fromkeys(("conv_transpose1d", "conv_transpose2d.input", "conv_transpose3d.input"), _TRANSPOSED),
}


def _map(function: str, g: Builder, dtype: DType, *arguments: Any) -> Value | None:
    """An `alpha` must be 1. A quotient of integers is a float, and so is declined for its dtype."""
    tensors = [x for x in arguments if isinstance(x, Value)]
    return g.map(function, *tensors) if list(arguments[len(tensors) :]) in ([], [1]) else None


def _reshape(g: Builder, dtype: DType, x: Value, sizes: Sequence[Any]) -> Value:
    rest = math.prod(size for size in sizes if size != -1)
    return g.reshape(x, [x.count // rest if size == -1 else size for size in sizes])


def _expand(g: Builder, dtype: DType, x: Value, sizes: Sequence[Any], *_: Any) -> Value:
    own = (1,) * (len(sizes) - x.rank) + x.shape
    return g.broadcast(
        x, [size if have == 1 and size != -1 else have for have, size in zip(own, sizes, strict=True)]
    )


def _cast(g: Builder, dtype: DType, x: Value, *_: Any) -> Value:
    """Eager mode rounds a float64 to float32 on its way to a half float."""
    by_float32 = x.dtype == np.float64 and dtype.name in ("float16", "bfloat16")
    return cast(g, cast(g, x, np.float32) if by_float32 else x, dtype)


def _reduce(function: str, g: Builder, dtype: DType, x: Value, axes: Any, keep: bool, *_: Any) -> Value:
    return reductions.reduce(g, function, cast(g, x, dtype), axes if axes and x.rank else range(x.rank), keep)


def _sort(g: Builder, dtype: DType, x: Value, axis: int, descending: bool, count: Any = None) -> list[Value]:
    order = reductions.argsort(g, x, axis := axis % x.rank, descending)
    order = order if count is None else movement.narrow(g, order, axis, 0, count)
    return [movement.take_along(g, x, order, axis), order]


def _max_pool(rank: int, g: Builder, dtype: DType, x: Value, *options: Any) -> Value:
    return pooling.pool(g, "maximum", x, pooling.torch_axes(x.shape[-rank:], *options)[1])


def _average_pool(rank: int, g: Builder, dtype: DType, x: Value, *options: Any) -> Value:
    kernel, stride, padding, ceil_mode, with_padding, *divisor = options
    given, padded = pooling.torch_axes(x.shape[-rank:], kernel, stride, padding, [1], ceil_mode)
    counts = g.constant(divisor[0]) if any(divisor) else pooling.window_sizes(g, given, padded, with_padding)
    return pooling.average_pool(g, x, padded, counts)


_RENAMED = {
    **{"add.Tensor": "add", "sub.Tensor": "subtract", "mul.Tensor": "multiply", "div.Tensor": "divide"},
    **{"neg": "negative", "where.self": "where", "pow.Tensor_Tensor": "power"},
}
_SAME_NAME = "abs ceil erf exp floor log maximum minimum round rsqrt sigmoid sqrt tanh"

_OTHERS: dict[str, Convert] = {
    **{name: partial(_map, _RENAMED.get(name, name)) for name in (*_RENAMED, *_SAME_NAME.split())},
    "gelu": lambda g, dtype, x, kind: g.map("gelu_tanh" if kind == "tanh" else "gelu", x),
    "relu": lambda g, dtype, x: g.map("maximum", x, 0),
    **dict.fromkeys(("to.dtype", "_to_copy"), _cast),
    **dict.fromkeys(("view", "reshape", "_unsafe_view"), _reshape),
    **dict.fromkeys(("broadcast_to", "expand"), _expand),
    "index_select": lambda g, dtype, x, axis, at: movement.take(g, x, at, axis % x.rank) if at.rank else None,
    **{
        name: partial(_reduce, how)
        for name, how in {"sum.dim_IntList": "add", "amax": "maximum", "amin": "minimum"}.items()
    },
    "cumsum": lambda g, dtype, x, axis, _: reductions.scan(g, "add", cast(g, x, dtype), axis % x.rank),
    "cumprod": lambda g, dtype, x, axis, _: reductions.scan(g, "multiply", cast(g, x, dtype), axis % x.rank),
    "sort": _sort,
    "sort.stable": lambda g, dtype, x, _, *options: _sort(g, dtype, x, *options),
    "argsort": lambda *arguments: _sort(*arguments)[1],
    "argsort.stable": lambda g, dtype, x, _, *options: _sort(g, dtype, x, *options)[1],
    "topk": lambda g, dtype, x, count, axis, largest, _: _sort(g, dtype, x, axis, largest, count),
    **{f"max_pool{n}d{suffix}": partial(_max_pool, n) for n in (1, 2, 3) for suffix in ("", "_with_indices")},
    **{f"avg_pool{n}d": partial(_average_pool, n) for n in (1, 2, 3)},
    **{
        f"{prefix}adaptive_avg_pool{n}d": lambda g, dtype, x, counts, n=n: pooling.adaptive_average(
            g, x, counts * (n // len(counts))
        )
        for n in (1, 2, 3)
        for prefix in ("", "_")
    },
}


def _dtype(value: ir.Value) -> DType:
    """Raises `TypeError` unless `value` is a tensor of real numbers and of known rank."""
    _, element = bridge.unpack(value.type) or (None, None)
    if not isinstance(element, ir.IntegerType | ir.FloatType):
        raise TypeError(f"{value.type} is not a plain tensor")
    return dtype_of(element)


def _argument(g: IrBuilder, value: ir.Value) -> Any:
    if (known := bridge.torch_constant(value)) is not bridge.UNKNOWN:
        return known
    if (listed := producer(value, "torch.prim.ListConstruct")) is not None:
        return [_argument(g, item) for item in listed.operands]
    if str(value.type) != "!torch.int":
        dtype = _dtype(value)
        return g.wrap(bridge.to_builtin(value), dtype)
    integer = ir.Operation.create("torch_c.to_i64", [ir.IntegerType.get_signless(64)], [value]).result
    return g.extents(g.wrap(tensor.from_elements(tensor_type((), integer.type), [integer])))[0]


def _raised(convert: Convert, op: ir.OpView) -> list[ir.Value] | None:
    g = IrBuilder()
    try:
        built = convert(g, _dtype(op.results[0]), *(_argument(g, operand) for operand in op.operands))
    except (ShapeError, TypeError, ValueError, ZeroDivisionError):  # An argument is not of the form expected.
        return None
    values, results = [built] if isinstance(built, Value) else built or [], list(op.results)
    if not values or values[0].dtype != _dtype(results[0]) or any(map(has_uses, results[len(values) :])):
        return None
    return [*map(g.unwrap, values), *results[len(values) :]]


def _raise_all(module: ir.Module, converters: Mapping[str, Convert]) -> None:
    for op in walk(module, "torch.operator", *(f"torch.aten.{name}" for name in converters)):
        if (name := torch_name(op).removeprefix("aten.")) in converters:
            replace_op(op, partial(_raised, converters[name]))


def raise_contractions(module: ir.Module, options: PipelineOptions) -> None:
    """Turn the torch dialect's matmuls and convolutions into quantir ops, and the ops that add their biases.

    torch-mlir's lowering would bury their operands under broadcasts and pads.
    """
    _raise_all(module, _CONTRACTIONS)


def raise_torch_ops(module: ir.Module, options: PipelineOptions) -> None:
    """Turn the torch dialect's common elementwise ops, views, reductions, sorts and pools into the graph's.

    An op is taken if its tensors have known ranks and need no promotion, and its options are constant.
    """
    _raise_all(module, _OTHERS)
