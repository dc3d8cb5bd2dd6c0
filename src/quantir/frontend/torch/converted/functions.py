"""PyTorch's ordinary functions and methods on quantized tensors, but for the activations.

A row takes the function and then its arguments. A method that works in place shares the row of its function.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from quantir.errors import UnsupportedError
from quantir.frontend.torch.converted import averages, packed
from quantir.frontend.torch.converted.operators import OPERATORS, Row, concatenate
from quantir.frontend.torch.converted.tensors import Quantized, limits, quantize, real
from quantir.frontend.torch.dynamic_ranges import choose_parameters
from quantir.torch_internals import is_traceable_wrapper_subclass, pytree

Function = Callable[..., Any]

_FACTS = """
    __len__ device dim is_contiguous is_cuda is_nested layout ndim ndimension numel requires_grad shape size
    stride
"""
_VIEWS = """
    T mT data __getitem__ chunk contiguous cpu detach diagonal expand expand_as flatten moveaxis movedim
    narrow permute ravel reshape reshape_as select split split_with_sizes squeeze swapaxes swapdims t
    tensor_split transpose unbind unflatten unfold unsqueeze
"""
_SELECTIONS = """
    channel_shuffle dropout dropout1d dropout2d dropout3d flip index_select max max_pool1d max_pool2d
    max_pool3d min pixel_shuffle pixel_unshuffle repeat repeat_interleave sort tile topk
"""


def _in_float(function: Function, *args: Any, **kwargs: Any) -> Any:
    return function(*real(args), **{name: real(value) for name, value in kwargs.items()})


def _viewed(function: Function, x: Quantized, *args: Any, **kwargs: Any) -> Any:
    """A view shares its tensor's data, so that it sees what is done to that in place."""
    return pytree.tree_map(x.holding, _in_float(function, x.data, *args, **kwargs))


def _selected(function: Function, x: Quantized, *args: Any, **kwargs: Any) -> Any:
    """The results hold only elements of the input, or their positions."""
    results = _in_float(function, x, *args, **kwargs)
    return pytree.tree_map(lambda each: x.holding(each) if each.is_floating_point() else each, results)


def _rounded(function: Function, x: Quantized, *args: Any, **kwargs: Any) -> Quantized:
    """The result has the input's parameters."""
    return x.rounding(_in_float(function, x, *args, **kwargs))


def _cat(_: Function, tensors: list[Quantized], dim: int = 0) -> Quantized:
    return concatenate(list(tensors), dim)


def _stack(_: Function, tensors: list[Quantized], dim: int = 0) -> Quantized:
    """Eager mode concatenates along the axis that follows the new one, if there is any."""
    first = tensors[0]
    if (dim := dim % (first.ndim + 1)) == first.ndim:
        return first.rounding(torch.stack(real(tensors), dim))
    return first.holding(
        concatenate(list(tensors), dim).data.unflatten(dim, (len(tensors), first.shape[dim]))
    )


def _pad(function: Function, x: Quantized, *args: Any, mode: str = "constant", **kwargs: Any) -> Quantized:
    if mode == "constant":
        return _rounded(function, x, *args, **kwargs)
    return x.holding(function(x.value, *args, mode=mode, **kwargs).contiguous())


def _max_pool(rank: int, _: Function, *args: Any, **kwargs: Any) -> Any:
    return _selected(getattr(torch, f"max_pool{rank}d"), *args, **kwargs)


def _to(_: Function, x: Quantized, *args: Any, **kwargs: Any) -> Quantized:
    if any(isinstance(each, torch.dtype) and each != x.dtype for each in (*args, *kwargs.values())):
        raise UnsupportedError("`to` cannot change the dtype of a quantized tensor. Call `dequantize`.")
    return x.holding(x.data.to(memory_format=kwargs.get("memory_format", torch.preserve_format)))


def _dequantize(function: Function, x: Any) -> Any:
    """A reference model also calls this on float16. Another library's tensor has its own meaning for it."""
    if isinstance(x, list | tuple):
        return tuple(_dequantize(function, each) for each in x)
    return function(x) if is_traceable_wrapper_subclass(x) else real(x).to(torch.float32, copy=True)


def _per_tensor(_: Function, input: Tensor, scale: Any, zero_point: Any, dtype: torch.dtype) -> Quantized:
    return quantize(input, scale, zero_point, dtype)


def _per_channel(
    _: Function, input: Tensor, scales: Tensor, zero_points: Tensor, axis: int, dtype: torch.dtype
) -> Quantized:
    if dtype != torch.quint4x2:
        return quantize(input, scales, zero_points, dtype, axis)
    result = quantize(input, scales, zero_points, torch.quint8, axis)
    result.data = result.data.clamp(max=15)
    return result


def _by_range(_: Function, input: Tensor, dtype: torch.dtype, reduce_range: bool) -> Quantized | Tensor:
    if dtype == torch.float16:
        return input.half()
    halved = reduce_range and torch.backends.quantized.engine != "qnnpack"
    low, high = (limit >> halved for limit in limits(dtype))
    return quantize(input, *choose_parameters(input, low, high), dtype)


MAKERS: dict[str, Row] = {
    "quantize_per_tensor": _per_tensor,
    "quantize_per_channel": _per_channel,
    "quantize_per_tensor_dynamic": _by_range,
    "dequantize": _dequantize,
    "_empty_affine_quantized": lambda _, size, *, scale, zero_point, dtype: Quantized(
        torch.zeros(size), scale, zero_point, dtype
    ),
}
"""These apply to plain tensors too."""

FUNCTIONS: dict[str, Row] = {
    **MAKERS,
    **dict.fromkeys(_FACTS.split(), lambda function, x, *args, **kwargs: function(x.data, *args, **kwargs)),
    "dtype": lambda _, x: x.dtype,
    "is_quantized": lambda _, x: True,
    "is_floating_point": lambda _, x: False,
    "__repr__": lambda _, x, **__: f"a {x.dtype} tensor",
    **dict.fromkeys(_VIEWS.split(), _viewed),
    **dict.fromkeys(_SELECTIONS.split(), _selected),
    **dict.fromkeys(["eq", "ne", "lt", "le", "gt", "ge", "argmax", "argmin"], _in_float),
    **dict.fromkeys(["masked_fill", "fill", "std"], _rounded),
    **dict.fromkeys(["cat", "concat"], _cat),
    "stack": _stack,
    "pad": _pad,
    "to": _to,
    "clone": lambda _, x, memory_format=torch.contiguous_format: x.holding(
        x.data.clone(memory_format=memory_format)
    ),
    # The strides here are eager mode's only as far as the channels go, and a copy is harmless.
    "view": lambda _, x, *shape: _viewed(Tensor.reshape, x, *shape),
    "view_as": lambda _, x, other: _viewed(Tensor.reshape, x, other.shape),
    "int_repr": lambda _, x: x.codes.clone(),
    **dict.fromkeys(["q_scale", "q_per_channel_scales"], lambda _, x: x.scale),
    **dict.fromkeys(["q_zero_point", "q_per_channel_zero_points"], lambda _, x: x.zero_point),
    "q_per_channel_axis": lambda _, x: x.axis,
    "qscheme": lambda _, x: torch.per_tensor_affine if x.axis is None else torch.per_channel_affine,
    "prelu": lambda _, x, weight: _rounded(F.prelu, x, weight),
    "quantized_batch_norm": lambda _, *args: OPERATORS["batch_norm2d"](*args),
    **{f"avg_pool{rank}d": partial(averages.average_pool, rank) for rank in (1, 2, 3)},
    **{f"adaptive_avg_pool{rank}d": partial(averages.adaptive_average_pool, rank) for rank in (1, 2, 3)},
    **{f"quantized_max_pool{rank}d": partial(_max_pool, rank) for rank in (1, 2, 3)},
    "mean": averages.mean,
    "interpolate": averages.resize,
    **{f"quantized_{kind}": partial(packed.dynamic_layers, kind) for kind in ("lstm", "gru")},
}
