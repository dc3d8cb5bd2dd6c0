"""Graphs that need gradients: each fake-quantize call becomes an autograd function on Quantir's kernels.

A replacement takes the input, and then the other arguments under the names that PyTorch's schemas give them.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.fx import GraphModule

from quantir.dynamo import kernels
from quantir.dynamo.options import Options
from quantir.errors import InputError
from quantir.torch_internals import pytree, schema


def needs_gradients(graph: GraphModule) -> bool:
    """Whether autograd will record a result of the graph, or a write to one of its inputs."""
    results = graph.graph.output_node().all_input_nodes
    writes = [node for node in graph.graph.nodes if node.op != "placeholder" and not node.users]
    values = pytree.tree_leaves([node.meta.get("example_value") for node in results + writes])
    return any(isinstance(value, Tensor) and value.grad_fn is not None for value in values)


_Settings = tuple[Options, int | None, tuple[int, int]]
"""The options, the axis of the channels if there is one, and the range of the codes."""


class _Masked(torch.autograd.Function):
    """Fake quantization, whose gradient passes straight through wherever the input was in range."""

    @staticmethod
    def forward(context: Any, x: Tensor, scale: Tensor, zero_point: Tensor, settings: _Settings) -> Any:
        options, axis, limits = settings
        value, mask = kernels.run(options, kernels.fake_quantize, [x], [scale, zero_point], axis, limits)
        context.options = options
        context.save_for_backward(mask)
        context.mark_non_differentiable(mask)
        context.set_materialize_grads(False)
        return _own(value), mask

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        gradient, (mask,) = gradients[0], context.saved_tensors
        if gradient is not None and torch.is_grad_enabled():  # A higher derivative will follow.
            gradient = gradient * mask
        elif gradient is not None:
            (gradient,) = kernels.run(context.options, kernels.straight_through, [gradient, mask], [])
        return gradient, None, None, None


class _Learnable(torch.autograd.Function):
    """Fake quantization with gradients for its scale and its float zero point too."""

    @staticmethod
    def forward(
        context: Any, x: Tensor, scale: Tensor, zero_point: Tensor, settings: _Settings, factor: float
    ) -> Tensor:
        options, axis, limits = settings
        rounded = zero_point.round().clamp(*limits)
        context.settings = options, axis, limits, factor
        context.save_for_backward(x, scale, rounded)
        return _own(kernels.run(options, kernels.fake_quantize, [x], [scale, rounded.int()], axis, limits)[0])

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (options, axis, limits, factor), (x, scale, zero_point) = context.settings, context.saved_tensors
        data = [x.float(), gradient.float()]
        parameters = [scale.float(), zero_point.float(), torch.full(scale.shape, factor, dtype=torch.float32)]
        to_x, *shares = kernels.run(options, kernels.learnable_gradients, data, parameters, axis, limits)
        others = [i for i in range(x.ndim) if i != axis]
        sums = [(share.sum(others) if others else share).reshape(scale.shape) for share in shares]
        return to_x, *sums, None, None


def _own(result: Tensor) -> Tensor:
    """Autograd forbids in-place ops on a view that a custom function returns."""
    return result.detach()


def _checked_axis(x: Tensor, axis: int | None, *parameters: Tensor) -> int | None:
    if axis is None:
        return None
    if not -x.ndim <= axis < x.ndim or any(p.shape != (x.shape[axis],) for p in parameters):
        raise InputError(
            f"Fake quantization along axis {axis} of the shape {list(x.shape)} got parameters "
            f"of shapes {[list(p.shape) for p in parameters]}."
        )
    return axis % x.ndim


def _with_mask(options: Options, x: Tensor, scale: Any, zero_point: Any, **rest: Any) -> Any:
    if "fake_quant_enabled" in rest and rest["fake_quant_enabled"].long() < 1:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    low, high = rest["quant_min"], rest["quant_max"]
    if (axis := _checked_axis(x, rest.get("axis"), scale, zero_point)) is None:
        if not isinstance(zero_point, Tensor) and not low <= zero_point <= high:
            raise InputError(f"The zero point {zero_point} lies outside the quantized range [{low}, {high}].")
        scale, zero_point = torch.as_tensor(scale, dtype=torch.float32), torch.as_tensor(zero_point).int()
    return _Masked.apply(x, scale.detach(), zero_point.detach(), (options, axis, (low, high)))


def _without_mask(options: Options, x: Tensor, **named: Any) -> Any:
    return _with_mask(options, x, **named)[0]


def _learnable(options: Options, x: Tensor, scale: Tensor, zero_point: Tensor, **rest: Any) -> Any:
    axis = _checked_axis(x, rest.get("axis"), scale, zero_point)
    limits = (rest["quant_min"], rest["quant_max"])
    return _Learnable.apply(x, scale, zero_point, (options, axis, limits), rest["grad_factor"])


def _with_observer(options: Options, x: Tensor, observer_on: Any, fake_quant_on: Any, **rest: Any) -> Any:
    """PyTorch keeps the statistics. It chooses parameters only when it quantizes, so it gets a tiny probe."""
    off = torch.zeros_like(fake_quant_on)
    if observer_on:
        torch.fused_moving_avg_obs_fake_quant(x.detach(), observer_on, off, **rest)
    if not fake_quant_on:
        return x.clone()
    axis = rest["ch_axis"] if rest["per_row_fake_quant"] else None
    probe = x.new_zeros([size if axis in (i, i - x.ndim) else 1 for i, size in enumerate(x.shape)])
    torch.fused_moving_avg_obs_fake_quant(probe, off, fake_quant_on, **rest)
    return _without_mask(options, x, axis=axis, **rest)


_REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "fake_quantize_per_tensor_affine": _without_mask,
    "fake_quantize_per_tensor_affine_cachemask": _with_mask,
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams": _with_mask,
    "fake_quantize_per_channel_affine": _without_mask,
    "fake_quantize_per_channel_affine_cachemask": _with_mask,
    "_fake_quantize_learnable_per_tensor_affine": _learnable,
    "_fake_quantize_learnable_per_channel_affine": _learnable,
    "fused_moving_avg_obs_fake_quant": _with_observer,
}


def _replacement(target: Any, options: Options) -> Callable[..., Any] | None:
    """What to call in place of `torch.NAME`, `torch.ops.aten.NAME` or one of that op's overloads."""
    target = getattr(target, "overloadpacket", target)
    name = getattr(target, "__name__", "")
    if name not in _REPLACEMENTS:
        return None
    op = getattr(torch.ops.aten, name)
    if target is not op and target is not getattr(torch, name, None):
        return None

    defaults = {argument.name: argument.default_value for argument in schema(op.default).arguments}

    def call(*args: Any, **kwargs: Any) -> Any:
        named = defaults | dict(zip(defaults, args, strict=False)) | kwargs
        x = named.pop("input", named.pop("self"))  # The functions of `torch` have the first name for it.
        if not x.numel():  # There is nothing to compute, and kernels take no empty axes.
            return op(x, **named)
        return _REPLACEMENTS[name](options, x, **named)

    call.__name__ = f"quantir_{name}"
    return call


def _holds_integer_weights(graph: GraphModule) -> bool:
    """Whether the model was converted for inference, by PT2E or by torchao."""
    return any(
        str(node.target).startswith("quantized_decomposed.dequantize")
        or type(node.meta.get("example_value")).__module__.startswith("torchao.")
        for node in graph.graph.nodes
    )


def with_our_fake_quantize(graph: GraphModule, options: Options) -> Callable[..., Any]:
    if _holds_integer_weights(graph):
        warnings.warn(
            "This quantized model is called with gradients enabled, so PyTorch runs it and Quantir does not. "
            "Call it under torch.no_grad() or torch.inference_mode().",
            stacklevel=1,
        )
    for module in graph.modules():  # Checkpointed regions and branches are graphs of their own.
        if isinstance(module, GraphModule):
            for node in module.graph.nodes:
                if node.op == "call_function":
                    node.target = _replacement(node.target, options) or node.target
            module.recompile()
    return graph.forward
