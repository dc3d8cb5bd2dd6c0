"""Models that `torch.ao.quantization` converted: by `convert`, `convert_fx` or `quantize_dynamic`.

These pass quantized tensors between modules that hold packed weights, and torch.export can trace neither. In
the stand-in, each such module computes in float from dequantized weights, and a quantized tensor is a
fake-quantized one that remembers its parameters. The passes then form the integer ops again.
"""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.ao.nn import quantized as nnq
from torch.utils import _pytree as pytree

from quantir.errors import UnsupportedError

_RANGES = {torch.quint8: (0, 255), torch.qint8: (-128, 127)}

_MOVES = frozenset(
    [
        "__getitem__",
        "chunk",
        "clone",
        "contiguous",
        "detach",
        "dropout",
        "dropout_",
        "expand",
        "flatten",
        "max_pool1d",
        "max_pool2d",
        "max_pool3d",
        "permute",
        "pixel_shuffle",
        "channel_shuffle",
        "repeat",
        "reshape",
        "split",
        "squeeze",
        "t",
        "transpose",
        "unsqueeze",
        "view",
    ]
)
"""Functions whose results hold only values of their input."""

_KEEP_PARAMETERS = frozenset(
    [
        "adaptive_avg_pool1d",
        "adaptive_avg_pool2d",
        "adaptive_avg_pool3d",
        "avg_pool1d",
        "avg_pool2d",
        "avg_pool3d",
        "cat",
        "clamp",
        "hardtanh",
        "hardtanh_",
        "interpolate",
        "mean",
        "pad",
        "relu",
        "relu_",
        "relu6",
        "stack",
    ]
)
"""Functions that round their result to the parameters of their first input."""

_FIXED_PARAMETERS = {"sigmoid": (1 / 256, 0), "hardsigmoid": (1 / 256, 0), "tanh": (1 / 128, 128)}
"""The scale of these functions' results, and their zero point above the least code."""


def _batch_norm(
    x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float
) -> Tensor:
    return F.batch_norm(x, mean, variance, weight, bias, eps=eps)


_QUANTIZED_OPS: dict[str, Callable[..., Tensor]] = {
    "add": operator.add,
    "mul": operator.mul,
    "cat": torch.cat,
    "matmul": torch.matmul,
    "hardswish": F.hardswish,
    "leaky_relu": lambda x, slope, _in_place: F.leaky_relu(x, slope),
    "sigmoid": torch.sigmoid,
    "softmax": torch.softmax,
    "layer_norm": F.layer_norm,
    "group_norm": F.group_norm,
    "batch_norm2d": _batch_norm,
    "batch_norm3d": _batch_norm,
}
"""The float form of each op in `torch.ops.quantized` whose last arguments are its result's parameters."""


@dataclass(frozen=True, eq=False)
class _Quantized:
    """Stands for a quantized tensor, whose dequantized form is `value`."""

    value: Tensor
    scale: float
    zero_point: int
    dtype: torch.dtype
    is_quantized = True

    def dequantize(self) -> Tensor:
        return self.value

    def __getitem__(self, index: Any) -> Any:
        return self.__torch_function__(Tensor.__getitem__, (), (self, index))

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "ndim", "device", "size", "dim", "numel"):
            return getattr(self.value, name)
        method = getattr(Tensor, name)
        return lambda *args, **kwargs: self.__torch_function__(method, (), (self, *args), kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = (
            getattr(function, "__name__", "").removeprefix("_")
            if function is not Tensor.__getitem__
            else "__getitem__"
        )
        first = next(leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, cls))
        args, kwargs = pytree.tree_map_only(cls, cls.dequantize, (args, dict(kwargs or {})))
        if name == "dequantize":
            return first.value
        if _is_quantized_op(function) and name != "relu6":
            return _quantized_op(name, first.dtype, [*args, *kwargs.values()])
        if name in _MOVES:
            wrap = functools.partial(cls, scale=first.scale, zero_point=first.zero_point, dtype=first.dtype)
            return pytree.tree_map_only(Tensor, wrap, function(*args, **kwargs))
        if name in _FIXED_PARAMETERS:
            scale, offset = _FIXED_PARAMETERS[name]
            return _quantize(function(*args, **kwargs), scale, _RANGES[first.dtype][0] + offset, first.dtype)
        if name in _KEEP_PARAMETERS:
            value = F.relu6(args[0]) if name == "relu6" else function(*args, **kwargs)
            return _quantize(value, first.scale, first.zero_point, first.dtype)
        raise UnsupportedError(
            f"`{name}` of a quantized tensor is not supported. Dequantize its input first."
        )


def _quantize(x: Tensor, scale: float, zero_point: int, dtype: torch.dtype) -> _Quantized:
    if dtype not in _RANGES:
        raise UnsupportedError(f"The model has {dtype} activations. Use torch.quint8 or torch.qint8.")
    value = torch.fake_quantize_per_tensor_affine(x, scale, zero_point, *_RANGES[dtype])
    return _Quantized(value, scale, zero_point, dtype)


def _is_quantized_op(function: Any) -> bool:
    return str(getattr(function, "_qualified_op_name", "")).startswith("quantized::")


def _quantized_op(name: str, dtype: torch.dtype, arguments: list[Any]) -> _Quantized:
    base = name.removesuffix("_relu")
    if base not in _QUANTIZED_OPS or (base in ("add", "mul") and len(arguments) != 4):
        raise UnsupportedError(f"torch.ops.quantized.{name} is not supported. Quantize the model with PT2E.")
    *operands, scale, zero_point = arguments
    value = _QUANTIZED_OPS[base](*operands)
    return _quantize(value if base == name else value.relu(), scale, zero_point, dtype)


class _Quantize(nn.Module):
    def __init__(self, module: Any) -> None:
        super().__init__()
        self.result = float(module.scale), int(module.zero_point), module.dtype

    def forward(self, x: Tensor) -> _Quantized:
        return _quantize(x, *self.result)


class _Layer(nn.Module):
    """A linear, convolution or embedding layer with its weight unpacked."""

    codes: Tensor
    scales: Tensor | None
    zero_points: Tensor
    bias: Tensor | None

    def __init__(self, module: Any) -> None:
        super().__init__()
        weight = module.weight()
        self.register_buffer("bias", module.bias() if hasattr(module, "bias") else None)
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
        self.apply_weight = _float_form(module)
        self.is_dynamic = ".dynamic" in type(module).__module__
        self.has_relu = type(module).__name__.rstrip("123d").endswith("ReLU")
        self.result: tuple[Any, Any] = getattr(module, "scale", None), getattr(module, "zero_point", None)

    def weight(self) -> Tensor:
        if self.scales is None:
            return self.codes.float()
        limits = torch.iinfo(self.codes.dtype)
        return torch.ops.quantized_decomposed.dequantize_per_channel(
            self.codes, self.scales, self.zero_points, self.axis, limits.min, limits.max, self.codes.dtype
        )

    def forward(self, x: Any) -> Any:
        value = x.value if isinstance(x, _Quantized) else x
        if self.is_dynamic and self.scales is not None:
            value = _quantized_by_its_range(value)
        value = self.apply_weight(value, self.weight(), self.bias)
        value = value.relu() if self.has_relu else value
        return _quantize(value, *self.result, x.dtype) if isinstance(x, _Quantized) else value


def _quantized_by_its_range(x: Tensor) -> Tensor:
    """The x86 engines use seven bits, so that their own kernels do not saturate."""
    ops, high = torch.ops.quantized_decomposed, 255 if torch.backends.quantized.engine == "qnnpack" else 127
    parameters = (*ops.choose_qparams.tensor(x, 0, high, 6.1e-5, torch.uint8), 0, 255, torch.uint8)
    return ops.dequantize_per_tensor.tensor(ops.quantize_per_tensor.tensor(x, *parameters), *parameters)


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
        for name in ("scale", "zero_point"):
            if (buffer := module._buffers.pop(name, None)) is not None:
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
        if node.target is torch.quantize_per_tensor or _is_quantized_op(node.target):
            node.args = torch.fx.map_arg(node.args, number)
        if node.target is torch.quantize_per_tensor:
            node.target = _quantize
    return torch.fx.GraphModule(module, graph)
