"""A stand-in for the user's model that `torch.export` accepts.

Fake-quantize modules branch on flags that they keep in tensors, which export cannot trace. The stand-in has
the same flags as Python numbers. It is a copy of the module tree that shares every weight, so it costs no
memory, and whatever `forward` assigns to its modules while it is traced never reaches the user's.
"""

from __future__ import annotations

import types
from typing import Any

import torch
from torch import nn

from quantir.errors import UnsupportedError
from quantir.frontend.torch import converted, recurrent
from quantir.frontend.torch.rules.fake_quantize import FREEZE_ADVICE
from quantir.tables import format_names
from quantir.torch_internals import copy_members, is_initialized, torchao_code_range

aten = torch.ops.aten

_IDLE_OBSERVERS = ("FixedQParamsObserver", "NoopObserver", "PlaceholderObserver", "ReuseInputObserver")
_PER_CHANNEL = (torch.per_channel_affine, torch.per_channel_symmetric)
_SYMMETRIC = (torch.per_tensor_symmetric, torch.per_channel_symmetric)


def frozen_copy(model: nn.Module) -> nn.Module:
    """The stand-in for `model`. An observer that is still collecting statistics is an error."""
    _refuse_live_observers(model)
    copy = _copy(model, {})
    converted.enter_mode(copy)
    return copy


def _derives_from(module: nn.Module, *names: str) -> bool:
    """torch.ao and torchao each have their own copy of these classes, and torchao may not be installed."""
    return any(
        cls.__name__ in names and cls.__module__.startswith(("torch.ao.", "torchao."))
        for cls in type(module).__mro__
    )


def _is_observing(module: Any) -> bool:
    if _derives_from(module, "ObserverBase", "AffineQuantizedObserverBase"):
        return not _derives_from(module, *_IDLE_OBSERVERS)
    if _derives_from(module, "FixedQParamsFakeQuantize") or _is_dynamic(module):
        return False
    if _derives_from(module, "_LearnableFakeQuantize"):
        return bool(module.static_enabled[0])
    return bool(module.observer_enabled[0]) or not is_initialized(module)


def _is_dynamic(module: Any) -> bool:
    """Whether a fake quantizer chooses its parameters from each input alone, and so has nothing to freeze."""
    observer = getattr(module, "activation_post_process", None)
    return (
        getattr(observer, "is_dynamic", False)
        and getattr(observer, "qscheme", None) == torch.per_tensor_affine
        and _derives_from(module, "FakeQuantize")
        and not _derives_from(module, "FusedMovingAvgObsFakeQuantize")
        and bool(module.observer_enabled[0])
    )


def _refuse_live_observers(model: nn.Module) -> None:
    modules = dict(model.named_modules())
    quantizers = {name: m for name, m in modules.items() if _derives_from(m, "FakeQuantizeBase")}
    owned = {id(child) for quantizer in quantizers.values() for child in quantizer.modules()}
    observers = {
        name: module
        for name, module in modules.items()
        if id(module) not in owned and _derives_from(module, "ObserverBase", "AffineQuantizedObserverBase")
    }
    learnable = any(_derives_from(module, "_LearnableFakeQuantize") for module in quantizers.values())
    for found, advice in (
        (observers, "Calibrate the model and convert it (`convert_pt2e`, or `convert`) before compiling."),
        (
            quantizers,
            FREEZE_ADVICE + learnable * " A `_LearnableFakeQuantize` needs `enable_param_learning()`.",
        ),
    ):
        if live := [name or type(m).__name__ for name, m in found.items() if _is_observing(m)]:
            raise UnsupportedError(
                f"The model has observers that are still collecting statistics: {format_names(live, 5)}. "
                f"Quantir compiles fixed quantization parameters. {advice}"
            )


def _copy(module: nn.Module, copies: dict[int, nn.Module]) -> nn.Module:
    if id(module) in copies:
        return copies[id(module)]
    if isinstance(module, torch.jit.ScriptModule):
        return module
    copy = copies[id(module)] = object.__new__(type(module))

    def rebound(value: Any) -> Any:
        if isinstance(value, types.MethodType) and value.__self__ is module:
            return types.MethodType(value.__func__, copy)
        return _copy(value, copies) if isinstance(value, nn.Module) else value

    state = vars(copy)
    state.update({name: rebound(value) for name, value in vars(module).items()})
    copy_members(copy, rebound)
    if _derives_from(module, "FakeQuantizeBase"):
        _freeze(copy)
    elif _derives_from(module, "IntxFakeQuantizer"):
        state["forward"] = types.MethodType(_intx_forward, copy)
    elif isinstance(module, nn.RNNBase):
        state["forward"] = recurrent.as_one_op(copy.forward)
    converted.adapt(copy)
    return copy


def _freeze(module: Any) -> None:
    if _derives_from(module, "FusedMovingAvgObsFakeQuantize"):
        return  # Its flags are operands of one op, which exports.
    dynamic = _is_dynamic(module)
    enabled = int(module.fake_quant_enabled[0])
    for name, value in (("observer_enabled", 0), ("fake_quant_enabled", enabled)):
        delattr(module, name)
        vars(module)[name] = (value,)
    if enabled and dynamic:
        vars(module)["smallest_scale"] = float(module.activation_post_process.eps)
        vars(module)["forward"] = types.MethodType(_dynamic_forward, module)
    elif _derives_from(module, "_LearnableFakeQuantize", "LearnableFakeQuantize"):
        # Their own forward edits the parameters in place before each use.
        scale, zero_point = module.scale.detach(), module.zero_point.detach()
        if _derives_from(module, "_LearnableFakeQuantize"):
            scale = scale.clamp(min=float(module.eps))
        if module.qscheme in _SYMMETRIC:
            zero_point = torch.zeros_like(zero_point)
        module.scale, module.zero_point = nn.Parameter(scale), nn.Parameter(zero_point)
        vars(module)["forward"] = types.MethodType(_learnable_forward, module)


def _learnable_forward(module: Any, x: torch.Tensor) -> torch.Tensor:
    if not module.fake_quant_enabled[0]:
        return x
    scale, zero_point, limits = module.scale, module.zero_point, (module.quant_min, module.quant_max)
    if module.qscheme in _PER_CHANNEL:
        return aten._fake_quantize_learnable_per_channel_affine(x, scale, zero_point, module.ch_axis, *limits)
    return aten._fake_quantize_learnable_per_tensor_affine(x, scale, zero_point, *limits)


def _dynamic_forward(module: Any, x: torch.Tensor) -> torch.Tensor:
    low, high = module.activation_post_process.quant_min, module.activation_post_process.quant_max
    least, most = x.amin().float().clamp(max=0), x.amax().float().clamp(min=0)
    scale = ((most - least) / float(high - low)).clamp(min=module.smallest_scale)
    zero_point = (low - torch.round(least / scale)).clamp(low, high)
    codes = next(t for t in (torch.uint8, torch.int8, torch.int32) if _holds(t, low, high))
    return torch.fake_quantize_per_tensor_affine(x, scale, zero_point.to(codes).int(), low, high)


def _intx_forward(module: Any, x: torch.Tensor) -> torch.Tensor:
    """torchao spells this quantizer with `round` and `clamp`. Keep its parameters, and name the ops."""
    from torchao.quantization.quant_primitives import ZeroPointDomain

    spelled, config = type(module).forward(module, x), module.config
    low, high = torchao_code_range(config.dtype)
    codes = next((t for t in (torch.int8, torch.uint8) if _holds(t, low, high)), None)
    is_plain = config.zero_point_domain == ZeroPointDomain.INT and not config.range_learning
    if not module.enabled or codes is None or not is_plain:
        return spelled
    block = [*[1] * (x.ndim - 1), getattr(config.granularity, "group_size", x.shape[-1])]
    parameters = (block, module.scale, module.zero_point, codes, low, high)
    return torch.ops.torchao.dequantize_affine(
        torch.ops.torchao.quantize_affine(x, *parameters), *parameters, x.dtype
    )


def _holds(dtype: torch.dtype, low: int, high: int) -> bool:
    return torch.iinfo(dtype).min <= low and high <= torch.iinfo(dtype).max
