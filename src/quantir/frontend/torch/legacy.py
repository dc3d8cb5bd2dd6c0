"""Models that `torch.ao.quantization` converted: by `convert`, `convert_fx` or `quantize_dynamic`.

These pass quantized tensors between modules that hold packed weights, and torch.export can trace neither. In
the stand-in, each such module computes in float from dequantized weights, on the tensors of
`legacy_tensors`. The passes then form the integer ops again.
"""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.ao.nn import quantized as nnq

from quantir.errors import UnsupportedError
from quantir.frontend.torch.legacy_tensors import Quantized, quantize_per_tensor, requantize
from quantir.frontend.torch.recurrent import quantized_by_its_range, recurrent
from quantir.torch_internals import is_quantized_op


class _Quantize(nn.Module):
    def __init__(self, module: Any) -> None:
        super().__init__()
        self.result = float(module.scale), int(module.zero_point), module.dtype

    def forward(self, x: Tensor) -> Quantized:
        return quantize_per_tensor(x, *self.result)


class _Weight(nn.Module):
    """A weight that has been unpacked: codes with their parameters, or float16."""

    codes: Tensor
    scales: Tensor | None
    zero_points: Tensor
    bias: Tensor | None

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.register_buffer("bias", bias)
        if not weight.is_quantized:
            codes, scales, zero_points, self.axis = weight.half(), None, None, 0
        elif weight.qscheme() == torch.per_tensor_affine:
            codes, self.axis = weight.int_repr(), 0
            scales, zero_points = (
                torch.full(weight.shape[:1], n) for n in (weight.q_scale(), weight.q_zero_point())
            )
        else:
            codes, self.axis = weight.int_repr(), weight.q_per_channel_axis()
            scales, zero_points = weight.q_per_channel_scales().float(), weight.q_per_channel_zero_points()
        for name, tensor in (("codes", codes), ("scales", scales), ("zero_points", zero_points)):
            self.register_buffer(name, tensor)

    def weight(self) -> Tensor:
        if self.scales is None:
            return self.codes.float()
        limits = torch.iinfo(self.codes.dtype)
        return torch.ops.quantized_decomposed.dequantize_per_channel(
            self.codes, self.scales, self.zero_points, self.axis, limits.min, limits.max, self.codes.dtype
        )


class _Layer(_Weight):
    """A linear, convolution or embedding layer."""

    def __init__(self, module: Any) -> None:
        super().__init__(module.weight(), module.bias() if hasattr(module, "bias") else None)
        self.apply_weight = _float_form(module)
        self.is_convolution = hasattr(module, "kernel_size")
        self.is_dynamic = ".dynamic" in type(module).__module__
        self.has_relu = type(module).__name__.rstrip("123d").endswith("ReLU")
        self.result: tuple[Any, Any] = getattr(module, "scale", None), getattr(module, "zero_point", None)

    def forward(self, x: Any) -> Any:
        value = x.value if isinstance(x, Quantized) else x
        if self.is_dynamic and self.scales is not None:
            value = quantized_by_its_range(value, _highest_code())
        value = self.apply_weight(value, self.weight(), self.bias)
        value = value.relu() if self.has_relu else value
        if not isinstance(x, Quantized):
            return value
        return requantize(value, *self.result, x.dtype, channels_last=self.is_convolution)


class _Recurrent(nn.Module):
    """A dynamically quantized LSTM or GRU, or one of the cells, which takes a single step."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        vars(self).update({name: each for name, each in vars(module).items() if not name.startswith("_")})
        name, weights = type(module).__name__, module.get_weight()
        self.kind, self.is_cell = name.removesuffix("Cell").lower(), name.endswith("Cell")
        self.kind += f"_{module.nonlinearity}" if self.kind == "rnn" else ""
        biases = module.get_bias().values()
        self.weights = nn.ModuleList(map(_Weight, weights.values(), biases))
        is_quantized = next(iter(weights.values())).is_quantized
        self.highest_code = _highest_code() if is_quantized else 0

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        if not isinstance(input, Tensor):
            raise UnsupportedError(
                "A quantized recurrent layer takes a tensor. Pad the sequences, and do not pack them."
            )
        bidirectional, batch_first = (getattr(self, name, False) for name in ("bidirectional", "batch_first"))
        x = input[None] if self.is_cell else input
        parts: list[Any] = list(self.weights)
        if hx is None:
            zeros = x.new_zeros(len(parts) // 2, x.shape[not batch_first], parts[1].codes.shape[1])
            states = [zeros] * (1 + (self.kind == "lstm"))
        else:
            states = [
                state[None] if self.is_cell else state for state in (hx if self.kind == "lstm" else [hx])
            ]
        pairs = zip(parts[::2], parts[1::2], strict=True)
        weights = [
            each for a, b in pairs for each in (a.weight(), b.weight(), a.bias, b.bias) if each is not None
        ]
        outputs, *last = recurrent(
            x,
            states,
            weights,
            self.kind,
            parts[0].bias is not None,
            bidirectional,
            batch_first,
            self.highest_code,
        )
        last = [state[0] if self.is_cell else state for state in last]
        state = tuple(last) if self.kind == "lstm" else last[0]
        return state if self.is_cell else (outputs, state)


def _highest_code() -> int:
    """The x86 engines quantize activations to seven bits, so that their own kernels do not saturate."""
    return 255 if torch.backends.quantized.engine == "qnnpack" else 127


def _float_form(module: Any) -> Callable[..., Tensor]:
    if isinstance(module, nnq.Linear):
        return F.linear
    if isinstance(module, nnq.Embedding):
        return lambda positions, table, _bias: F.embedding(positions, table)
    rank, transposed = len(module.kernel_size), module.transposed
    names = ["stride", "padding", "dilation", "groups", *["output_padding"] * transposed]
    settings = {name: getattr(module, name) for name in names}
    convolve = getattr(F, f"conv{'_transpose' * transposed}{rank}d")
    if module.padding_mode == "zeros":
        return functools.partial(convolve, **settings)
    amounts = [amount for amount in reversed(settings.pop("padding")) for _ in range(2)]
    return lambda x, *rest: convolve(F.pad(x, amounts, mode=module.padding_mode), *rest, **settings)


_LAYERS = {
    f"{kind}{rank}" for kind in ("Conv", "ConvReLU", "ConvTranspose") for rank in ("1d", "2d", "3d")
} | {"Linear", "LinearReLU", "Embedding"}
_RECURRENT = {"LSTM", "GRU", "LSTMCell", "GRUCell", "RNNCell"}


def _is_converted(module: nn.Module) -> bool:
    package = type(module).__module__
    return (
        package.startswith(("torch.ao.nn.quantized.", "torch.ao.nn.intrinsic.quantized."))
        and ".reference." not in package
    )


def replacement(module: nn.Module) -> nn.Module | None:
    """The traceable form of a module that holds a packed weight or makes a quantized tensor."""
    cls = type(module)
    if isinstance(module, nnq.Quantize):
        return _Quantize(module)
    if _is_converted(module) and cls.__name__ in _RECURRENT and ".dynamic" in cls.__module__:
        return _Recurrent(module)
    if not _is_converted(module) or not any("_packed_params" in n or "_all_weight" in n for n in dir(module)):
        return None
    if cls.__name__ not in _LAYERS or getattr(module, "dtype", None) == torch.quint4x2:
        raise UnsupportedError(
            f"The quantized {cls.__name__} of torch.ao is not supported. Leave that layer in float, or "
            "quantize the model with PT2E."
        )
    return _Layer(module)


def adapted(module: nn.Module) -> nn.Module:
    """The traceable form of a module's copy, which may hold parameters or be a graph that quantizes."""
    if _is_converted(module):
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            if name in ("scale", "zero_point"):
                delattr(module, name)
                vars(module)[name] = buffer.item()
    if not isinstance(module, torch.fx.GraphModule):
        return module
    if not module.graph.find_nodes(op="call_function", target=torch.quantize_per_tensor):
        return module
    graph = copy.deepcopy(module.graph)

    def number(node: torch.fx.Node) -> Any:
        is_parameter = node.op == "get_attr" and any(word in node.name for word in ("scale", "zero_point"))
        value = operator.attrgetter(str(node.target))(module) if is_parameter else None
        return value.item() if isinstance(value, Tensor) and not value.ndim else node

    for node in graph.nodes:
        if node.target is torch.quantize_per_tensor or is_quantized_op(node.target):
            node.args = torch.fx.map_arg(node.args, number)
        if node.target is torch.quantize_per_tensor:
            node.target = quantize_per_tensor
    return torch.fx.GraphModule(module, graph)
