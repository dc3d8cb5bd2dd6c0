"""Read the layers of a compressed-tensors checkpoint, keeping their codes narrow."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import nn

from quantir.errors import InvalidModelError, UnsupportedError
from quantir.extras import require
from quantir.frontend.huggingface.layers import (
    FP8,
    InputQuantizer,
    NarrowWeight,
    QuantizedEmbedding,
    QuantizedLinear,
    acts_as,
    is_transposed_linear,
)
from quantir.frontend.huggingface.tensors import LazyTensor, read


def read_quantized_layers(
    model: nn.Module, tensors: Mapping[str, LazyTensor], raw_config: Any
) -> dict[str, nn.Module]:
    """The replacement for each of the model's layers that the checkpoint holds quantized."""
    config = _parse(raw_config)
    from compressed_tensors.utils import match_targets

    schemes = {target: scheme for scheme in config.config_groups.values() for target in scheme.targets}
    layers = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if f"{name}.weight_scale" in tensors:
            targets = match_targets(name, module, schemes)
            if not targets:
                raise InvalidModelError(
                    f"`{name}` has a weight scale, but no group of config.json targets it."
                )
            layers[name] = _LayerReader(name, module, tensors, schemes[targets[0]]).layer()
    return layers


def _parse(raw_config: Any) -> Any:
    method = raw_config.get("quant_method") if isinstance(raw_config, dict) else None
    if method != "compressed-tensors":
        raise UnsupportedError(
            f"The checkpoint's quantization method is {method!r}, and only 'compressed-tensors' is "
            "supported. Quantize the float model with `quantir quantize`."
        )
    parser = require("compressed_tensors.quantization").QuantizationConfig
    for feature in ("kv_cache_scheme", "transform_config", "sparsity_config"):
        if raw_config.get(feature):
            raise UnsupportedError(f"The checkpoint has a `{feature}`, which is not supported.")
    try:
        return parser.model_validate({"config_groups": raw_config.get("config_groups")})
    except (ValueError, KeyError) as error:
        raise InvalidModelError(f"The `quantization_config` of config.json is invalid: {error}") from error


class _LayerReader:
    def __init__(self, name: str, module: nn.Module, tensors: Mapping[str, LazyTensor], scheme: Any) -> None:
        self.name, self.module, self.tensors, self.scheme = name, module, tensors, scheme

    def layer(self) -> nn.Module:
        if self.scheme.output_activations is not None:
            raise self.unsupported("its output is quantized")
        if isinstance(self.module, nn.Embedding) and acts_as(self.module, nn.Embedding):
            return QuantizedEmbedding(self.module, self.weight())
        if acts_as(self.module, nn.Linear) or is_transposed_linear(self.module):
            bias = self.tensor("bias") if self.has("bias") else None
            return QuantizedLinear(self.weight(), bias, self.input_quantizer())
        raise self.unsupported(f"it is a quantized {type(self.module).__name__}")

    def weight(self) -> NarrowWeight:
        from compressed_tensors.compressors import unpack_from_int32

        args, shape = self.scheme.weights, self.module.get_parameter("weight").shape
        if args is None or not (args.type == "int" or (args.type, args.num_bits) == ("float", 8)):
            raise self.unsupported("its weights are neither integers nor fp8")
        if self.has("weight_g_idx"):
            raise self.unsupported("its groups are reordered by `weight_g_idx`")

        scale = self.tensor("weight_scale")
        scale = scale.reshape(1, 1) if scale.numel() == 1 else scale
        if scale.dim() != 2 or not scale.numel() or not scale.is_floating_point():
            raise self.unsupported(f"its weight scale is {scale.dtype} of the shape {list(scale.shape)}")
        block = args.block_structure or (1, 1)
        if any(size % count for size, count in zip(shape * 2, (*scale.shape, *block), strict=True)):
            raise self.unsupported(f"scales of {list(scale.shape)} do not tile its weight of {list(shape)}")

        try:
            if self.has("weight_packed"):
                codes = unpack_from_int32(self.tensor("weight_packed"), args.num_bits, shape)
            else:
                codes = self.tensor("weight")
            zero_point = None if args.symmetric else self.tensor("weight_zero_point")
            if zero_point is not None and zero_point.dtype == torch.int32:
                zero_point = unpack_from_int32(zero_point, args.num_bits, scale.shape, packed_dim=0)
            parts = [codes.view(shape), scale] + (
                [] if zero_point is None else [zero_point.reshape(scale.shape)]
            )
        except (ValueError, RuntimeError) as error:
            raise InvalidModelError(
                f"`{self.name}`: its packed tensors do not fit its shape: {error}"
            ) from error
        if codes.dtype != (torch.int8 if args.type == "int" else FP8):
            raise self.unsupported(f"its weight is stored as {codes.dtype} and not compressed")
        if is_transposed_linear(self.module):
            parts = [part.T for part in parts]
        codes, scale, *zero_points = (part.contiguous() for part in parts)
        return NarrowWeight(codes, scale, zero_points[0] if zero_points else None, args.num_bits)

    def input_quantizer(self) -> InputQuantizer | None:
        args = self.scheme.input_activations
        if args is None:
            return None
        if args.num_bits != 8 or args.strategy not in ("tensor", "token"):
            raise self.unsupported(f"its input has {args.num_bits} bits and a scale for each {args.strategy}")
        storage: Literal["int8", "fp8"] = "int8" if args.type == "int" else "fp8"
        if args.dynamic:
            if not args.symmetric:
                raise self.unsupported("its input has a dynamic zero point")
            return InputQuantizer(storage, per_token=args.strategy == "token")
        zero_point = 0 if args.symmetric else int(self.scalar("input_zero_point"))
        return InputQuantizer(storage, self.scalar("input_scale"), zero_point)

    def has(self, key: str) -> bool:
        return f"{self.name}.{key}" in self.tensors

    def tensor(self, key: str) -> torch.Tensor:
        if not self.has(key):
            raise InvalidModelError(f"The checkpoint has no `{self.name}.{key}`, which its scheme needs.")
        return read(self.tensors[f"{self.name}.{key}"])

    def scalar(self, key: str) -> float:
        tensor = self.tensor(key)
        if tensor.numel() != 1:
            raise InvalidModelError(
                f"`{self.name}.{key}` has {tensor.numel()} elements where one is expected."
            )
        return float(tensor)

    def unsupported(self, finding: str) -> UnsupportedError:
        return UnsupportedError(
            f"`{self.name}`: {finding}. Linear and embedding layers are supported, with integer or fp8 "
            "weights and with float or 8-bit inputs. Quantize the float model with `quantir quantize`."
        )
