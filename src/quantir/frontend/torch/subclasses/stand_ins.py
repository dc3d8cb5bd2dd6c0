"""Plain tensors that behave as a subclass would while a model is traced.

Such a tensor holds the dequantized values, which is all that most functions see of a subclass. It may also
have a handler, which gets the first try at each function that is called on it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from quantir.frontend.torch.schemas import leaves_of

T = TypeVar("T")

Handler = Callable[[str, Callable[..., Any], Sequence[Any], dict[str, Any]], Any]
"""Takes a function's name, the function and its arguments. `NotImplemented` leaves the call as it is."""

_HANDLER = "quantir_handler"


def lookup(table: Mapping[tuple[str, str], T], instance: object) -> T | None:
    """The entry for the nearest of an object's classes. A key is the names of a package and of a class."""
    keys = ((each.__module__.partition(".")[0], each.__name__) for each in type(instance).__mro__)
    return next((table[key] for key in keys if key in table), None)


def handled_by(handler: Handler | None, tensor: Tensor) -> Tensor:
    vars(tensor)[_HANDLER] = handler
    return tensor


def handler_of(value: object) -> Any:
    return vars(value).get(_HANDLER) if isinstance(value, Tensor) else None


class Interception(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_dynamo_compiling():
            is_property = getattr(function, "__name__", "") == "__get__"
            name = getattr(function.__self__ if is_property else function, "__name__", "")
            for handler in filter(None, map(handler_of, leaves_of([*args, *kwargs.values()]))):
                if (result := handler(name, function, args, kwargs)) is not NotImplemented:
                    return result
        return function(*args, **kwargs)


class Weight(nn.Module):
    """The codes and scales of one tensor."""

    def __init__(self, dtype: torch.dtype, **parts: Tensor | None) -> None:
        super().__init__()
        self.dtype = dtype
        for name, part in parts.items():
            self.register_buffer(name, None if part is None else part.detach().contiguous())

    def dequantize(self) -> Tensor:
        raise NotImplementedError

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """`F.linear`, as the library computes it. `weight` is the dequantized tensor."""
        raise NotImplementedError

    def handle(self, name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        weight = args[1] if len(args) > 1 else kwargs.get("weight")
        is_own = name == "linear" and handler_of(weight) == self.handle
        return self.linear(*args, **kwargs) if is_own else NotImplemented

    def tensor(self) -> Tensor:
        return handled_by(self.handle, self.dequantize())


def substitute(module: nn.Module, weight: Weight, *names: str) -> None:
    """Make these attributes of the module read as the weight's tensor."""
    holder, kind = f"{names[0]}_parts", type(module)
    module.add_module(holder, weight)
    members = dict.fromkeys(names, property(lambda self: getattr(self, holder).tensor()))
    module.__class__ = type(kind.__name__, (kind,), {"__module__": kind.__module__, **members})
