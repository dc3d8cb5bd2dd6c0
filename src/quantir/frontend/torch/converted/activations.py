"""Functions of one quantized tensor, element by element.

Such a function has only 256 possible inputs. So it is tabulated at compile time by eager mode's own kernel,
which also says what parameters the result has. That gives the same codes at every tie, with every engine.
A clamp or a formula takes the table's place if it gives the same codes, since it is faster.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import SymFloat, SymInt, Tensor

from quantir.errors import UnsupportedError
from quantir.frontend.torch.converted.tensors import CODES, Quantized, as_channels_last, limits, requantize
from quantir.torch_internals import pytree, quantized_from_codes, untraced

Formula = Callable[..., Tensor]

ACTIVATIONS: dict[str, Formula | None] = {
    "sigmoid": lambda x, *_, **__: x.sigmoid(),
    "hardsigmoid": lambda x, *_, **__: F.hardsigmoid(x),
    "hardswish": lambda x, *_, **__: F.hardswish(x),
    "tanh": torch.tanh,
    "gelu": F.gelu,
    "leaky_relu": lambda x, negative_slope=0.01, *_, **__: F.leaky_relu(x, negative_slope),
    "elu": lambda x, _scale=None, _zero_point=None, alpha=1, *_, **__: F.elu(x, alpha),
    **dict.fromkeys(["relu", "relu6", "hardtanh", "clamp", "clip", "threshold", "celu"]),
    **{
        f"{op}{form}{relu}": None
        for op in ("add", "mul")
        for form in ("", "_scalar")
        for relu in ("", "_relu")
    },
}
"""Each function's name, and a formula to try, which takes its arguments."""

_ERROR = 1e-6
"""A generous bound on the relative error of a formula in float32."""


def _always_gives(real: Tensor, result: Quantized) -> bool:
    """Whether numbers round to the codes of `result`, however their last bits fall."""
    steps = real.double() / result.scale
    margin = _ERROR * (steps.abs() + 32)
    ends = ((steps + side * margin).round() + result.zero_point for side in (-1, 1))
    return all(bool((end.clamp(*limits(result.dtype)) == result.codes).all()) for end in ends)


def tabulated(name: str, function: Formula, *args: Any, **kwargs: Any) -> Quantized:
    out, formula = kwargs.pop("out", None), ACTIVATIONS[name]
    leaves = pytree.tree_leaves((args, kwargs))
    x, *others = (leaf for leaf in leaves if isinstance(leaf, Quantized | Tensor | SymInt | SymFloat))
    if others or not isinstance(x, Quantized) or isinstance(x.scale, Tensor) or x.dtype == torch.qint32:
        raise UnsupportedError(
            f"`{name}` needs one quantized tensor of 8 bits with a fixed scale, and otherwise only numbers. "
            "Dequantize its input first."
        )

    def call(function: Any, operand: Tensor, **more: Tensor) -> Tensor:
        given, named = pytree.tree_map_only(Quantized, lambda _: operand, (args, kwargs))
        return function(*given, **named, **more)

    low, high = limits(x.dtype)
    with untraced():
        every_code = torch.arange(low, high + 1).to(CODES[x.dtype])[None]
        probe = quantized_from_codes(every_code, x.scale, x.zero_point)
        reals = None if formula is None else call(formula, probe.dequantize())
        more = {} if out is None else {"out": quantized_from_codes(every_code, out.scale, out.zero_point)}
        answer = call(function, probe, **more)
        result, target = Quantized.of(answer), x if answer.data_ptr() == probe.data_ptr() else out
        table, least, most = result.codes[0], int(result.codes.min()), int(result.codes.max())
        is_clamp = torch.equal(result.codes, every_code.clamp(least, most))
        has_formula = reals is not None and _always_gives(reals, result)
    if is_clamp:
        result.data = x.codes.clone() if (least, most) == (low, high) else x.codes.clamp(least, most)
    elif has_formula:
        result = requantize(call(formula, x.value), result.scale, result.zero_point, result.dtype)
    else:
        codes = table[x.codes.int() - low]
        result.data = as_channels_last(codes) if x.channels_last else codes
    return result if target is None else overwritten(target, result)


def overwritten(x: Quantized, result: Quantized) -> Quantized:
    """`x` after an in-place op, which shows in its views too."""
    x.data.copy_(result.value if x.data.is_floating_point() else result.codes)
    x.scale, x.zero_point = result.scale, result.zero_point
    return x
