"""Models that `torch.ao.quantization` converted, to quantized or to reference modules.

These pass quantized tensors between ops that read packed weights, and torch.export can trace neither. So a
copy of each module holds stand-ins for them, and runs its own `forward` in a mode that spells each op with
ordinary ones. The rows of that mode are in `activations`, `operators` and `functions`.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from quantir.errors import UnsupportedError
from quantir.frontend.torch.converted import static_lstm
from quantir.frontend.torch.converted.dispatch import (
    QuantizedTensors,
    TensorHandle,
    always_has_a_row,
    handles,
)
from quantir.frontend.torch.converted.packed import unpacked
from quantir.torch_internals import QuantizableLSTMDirection, pytree

_PACKAGES = tuple(f"torch.ao.nn.{name}quantized." for name in ("", "intrinsic.", "sparse."))


def _is_quantized(module: nn.Module) -> bool:
    return any(cls.__module__.startswith(_PACKAGES) for cls in type(module).__mro__)


def _parameters(module: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """The owner and the name of each tensor that holds the scale or the zero point of an activation."""
    if _is_quantized(module):
        names = ("scale", "zero_point")
        yield from ((module, name) for name in names if isinstance(getattr(module, name, None), Tensor))
    if isinstance(module, torch.fx.GraphModule):
        for node in module.graph.find_nodes(op="get_attr"):
            if node.users and all(always_has_a_row(u.target) and node not in u.args[:1] for u in node.users):
                path, _, name = str(node.target).rpartition(".")
                value = getattr(owner := module.get_submodule(path), name)
                if type(value) is Tensor and not value.ndim:
                    yield owner, name


def adapt(module: nn.Module) -> None:
    """Give a module's copy stand-ins for what cannot be traced, and numbers for its parameters."""
    members = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    for name, value in [*vars(module).items(), *members]:
        try:
            stand_in = unpacked(value)
        except RuntimeError as error:
            raise UnsupportedError(
                f"PyTorch cannot unpack `{name}` of the quantized {type(module).__name__}: {error} "
                "Convert the model with another engine, or leave that layer in float."
            ) from error
        if stand_in is not value:
            _replace(module, name, handles(stand_in))
    for owner, name in _parameters(module):
        _replace(owner, name, getattr(owner, name).item())
    if isinstance(module, QuantizableLSTMDirection):
        vars(module)["forward"] = types.MethodType(static_lstm.sweep, module)


def _replace(module: nn.Module, name: str, value: Any) -> None:
    delattr(module, name)
    vars(module)[name] = value


def _is_converted(graph: torch.fx.GraphModule) -> bool:
    targets = (node.target for node in graph.graph.nodes)
    return any(map(_is_quantized, graph.modules())) or any(map(always_has_a_row, targets))


def enter_mode(model: nn.Module) -> None:
    """Make the copy of a whole model run on the stand-ins.

    torch.export skips the `forward` of a `GraphModule` and interprets its graph, so it becomes a plain one.
    """
    forward = model.forward
    if isinstance(model, torch.fx.GraphModule):
        if not _is_converted(model):
            return
        model.__class__ = nn.Module  # type: ignore[assignment]

    @functools.wraps(forward)
    def call(*args: Any, **kwargs: Any) -> Any:
        with QuantizedTensors():
            results = forward(*args, **kwargs)
        if any(isinstance(leaf, TensorHandle) for leaf in pytree.tree_leaves(results)):
            raise UnsupportedError(
                "The model returns a quantized tensor. End it with a `DeQuantStub`, or return `int_repr()`."
            )
        return results

    vars(model)["forward"] = call
