"""What a converted model sees of the stand-ins, and how each of its calls reaches a row."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from quantir.errors import UnsupportedError
from quantir.frontend.torch.converted.activations import ACTIVATIONS, overwritten, tabulated
from quantir.frontend.torch.converted.functions import FUNCTIONS, MAKERS
from quantir.frontend.torch.converted.operators import OPERATORS, rectified
from quantir.frontend.torch.converted.packed import STAND_INS, Packed
from quantir.frontend.torch.converted.tensors import Quantized
from quantir.torch_internals import OpOverload, OpOverloadPacket, pytree, schema, untraced

_RESHAPES_IN_PLACE = ("detach_", "squeeze_", "t_", "transpose_", "unsqueeze_")


class Handle:
    """A stand-in as the model holds it. PyTorch's functions hand any call with one to `_dispatch`."""

    def __init__(self, stand_in: Any) -> None:
        self.stand_in = stand_in

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _dispatch(function, args, kwargs or {})

    def unpack(self) -> Any:
        return handles(Packed.unpack(self.stand_in))


class TensorHandle(Handle, Tensor):
    """That of a quantized tensor, which must pass `isinstance(x, Tensor)`. Its own storage is empty."""

    def __new__(cls, _stand_in: Quantized) -> TensorHandle:
        with untraced():
            return torch.empty(0).as_subclass(cls)


def _handle(stand_in: Any) -> Handle:
    return TensorHandle(stand_in) if isinstance(stand_in, Quantized) else Handle(stand_in)


def handles(values: Any) -> Any:
    return pytree.tree_map_only(STAND_INS, _handle, values)


def stand_ins(values: Any) -> Any:
    return pytree.tree_map_only(Handle, lambda handle: handle.stand_in, values)


def _is_operator(function: object) -> bool:
    is_op = isinstance(function, OpOverload | OpOverloadPacket)
    return is_op and str(function).startswith(("quantized.", "sparse."))


def always_has_a_row(function: object) -> bool:
    """Whether the function is spelled otherwise even if it is given no stand-in."""
    name = getattr(function, "__name__", "")
    is_maker = name in MAKERS and function in (getattr(torch, name), Tensor.dequantize)
    return is_maker or _is_operator(function)


@torch.compiler.assume_constant_result
def _later_parameters(name: str, count: int, keywords: tuple[str, ...]) -> tuple[tuple[str, Any], ...]:
    """The names and defaults of all but the first `count` parameters, in the overload that fits a call."""
    op = operator.attrgetter(name)(torch.ops)
    for overload in op.overloads():
        parameters = schema(getattr(op, overload)).arguments
        rest = parameters[count:]
        is_complete = all(each.name in keywords or each.has_default_value() for each in rest)
        if is_complete and count <= len(parameters) and set(keywords) <= {each.name for each in rest}:
            return tuple((each.name, each.default_value) for each in rest)
    raise TypeError(f"torch.ops.{name} does not take these arguments")


def _operator(op: OpOverloadPacket, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    name, count = op.__name__, sum(isinstance(each, Quantized) for each in (*args, *kwargs.values()))
    if name in ACTIVATIONS and count == 1:
        return tabulated(name, op, *args, **kwargs)
    plain = name if name in OPERATORS else name.replace("_relu", "")
    if plain not in OPERATORS or (plain in ("add", "mul") and count != 2):
        raise UnsupportedError(
            f"torch.ops.{op} is not supported. Leave that layer in float, or quantize the model with PT2E."
        )
    later = _later_parameters(str(op), len(args), tuple(kwargs))
    result = OPERATORS[plain](*args, *(kwargs.get(*each) for each in later))
    return result if plain == name else rectified(result)


def _function(name: str, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if not args and "input" in kwargs:
        args, kwargs = [kwargs["input"]], {key: each for key, each in kwargs.items() if key != "input"}
    plain = name if name in FUNCTIONS else name.strip("_")
    if plain in ACTIVATIONS and not plain.startswith(("add", "mul")):
        return tabulated(plain, function, *args, **kwargs)
    if plain not in FUNCTIONS or kwargs.get("out") is not None:
        raise UnsupportedError(
            f"`{name}` of a quantized tensor is not supported. Dequantize its input first."
        )
    if name != f"{plain}_":
        return FUNCTIONS[plain](function, *args, **kwargs)
    result = FUNCTIONS[plain](getattr(torch, plain), *args, **kwargs)
    if name not in _RESHAPES_IN_PLACE:
        return overwritten(args[0], result)
    args[0].data = result.data
    return args[0]


def _dispatch(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    op = function.overloadpacket if isinstance(function, OpOverload) else function
    args, kwargs = stand_ins((args, kwargs))
    if _is_operator(op):
        return handles(_operator(op, args, kwargs))
    name = op.__self__.__name__ if op.__name__ == "__get__" else op.__name__
    return handles(_function(name, function, args, kwargs))


class QuantizedTensors(TorchFunctionMode):
    """It also catches the calls that make stand-ins. Dynamo traces the arms of `torch.cond` outside it."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        has_handle = any(isinstance(leaf, Handle) for leaf in pytree.tree_leaves((args, kwargs)))
        if has_handle or always_has_a_row(function):
            return _dispatch(function, args, kwargs)
        return function(*args, **kwargs)
