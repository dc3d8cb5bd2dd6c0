"""Read the layers of a compressed-tensors checkpoint, keeping their codes narrow."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from quantir.errors import InvalidModelError, UnsupportedError
from quantir.frontend.huggingface.layers import (
    FP8,
    InputQuantizer,
    QuantizedLinear,
    acts_as,
    code_range,
    embedding_with,
    is_transposed_linear,
)
from quantir.frontend.huggingface.ledger import Ledger
from quantir.frontend.huggingface.schemes import ADVICE, Quantization, settings
from quantir.frontend.huggingface.weights import NarrowWeight
from quantir.frontend.narrow_ops import quantize

Load = Callable[[str], torch.Tensor]


def read_quantized_layers(
    model: nn.Module, quantization: Quantization, stored: Container[str], load: Load
) -> dict[str, nn.Module]:
    """The replacement for each of the model's layers that the checkpoint quantizes."""
    from compressed_tensors.quantization import is_cached_attention_module
    from compressed_tensors.utils import is_match, is_narrow_match, match_targets

    layers = {}
    for name, module in model.named_modules(remove_duplicate=False):
        targets = match_targets(name, module, quantization.schemes)
        if not targets or is_match(name, module, quantization.ignore):
            continue
        scheme = quantization.schemes[targets[0]]
        reader = _LayerReader(name, module, stored, load, quantization.compressed)
        if isinstance(module, nn.Linear | nn.Embedding) or is_transposed_linear(module):
            layers[name] = reader.layer(scheme)
            continue
        # A pattern for weights may match other modules by the way, and the format passes over those.
        rounds_activations = scheme.weights is None or is_cached_attention_module(module)
        if reader.has("weight_scale") or (
            rounds_activations and is_narrow_match(model, scheme.targets, name)
        ):
            raise reader.unsupported(f"it is a quantized {type(module).__name__}")
    return layers


@dataclass(frozen=True)
class _LayerReader:
    name: str
    module: nn.Module
    stored: Container[str]
    load: Load
    compressed: bool

    def layer(self, scheme: Any) -> nn.Module:
        with settings(dict(scheme), f"The scheme of `{self.name}`") as keys:
            keys.skip("targets", "format")
            weight = self.weight(keys.get("weights"))
            inputs, outputs = (
                self.quantizer(side, keys.get(f"{side}_activations")) for side in ("input", "output")
            )
        if isinstance(self.module, nn.Embedding) and not inputs and not outputs:
            return embedding_with(self.module, weight)
        if not acts_as(self.module, nn.Linear) and not is_transposed_linear(self.module):
            raise self.unsupported(f"it is a {type(self.module).__name__}, which cannot take this scheme")
        layer = QuantizedLinear(weight, None if self.module.bias is None else self.tensor("bias"), inputs)
        layer.output_quantizer = outputs
        return layer

    def weight(self, args: Any) -> NarrowWeight:
        transposed = is_transposed_linear(self.module)
        if args is None:
            weight = self.tensor("weight")
            if weight.dtype.itemsize == 1:
                raise InvalidModelError(f"`{self.name}.weight` holds codes, but its scheme has no `weights`.")
            return NarrowWeight(weight.T.contiguous() if transposed else weight)

        shape = self.module.get_parameter("weight").shape
        with self.arguments(args, "weights") as keys:
            dtype, bits = self.storage(keys, "weights")
            keys.skip("actorder", "scale_dtype", "zp_dtype")  # The stored tensors show all that these do.
            if keys["dynamic"]:
                raise self.unsupported("its weights are `dynamic`")
            scale = self.weight_scale(keys, shape)
            zero_point = self.zero_point("weight", keys["symmetric"])
        try:
            if zero_point is not None:
                zero_point = _unpacked(zero_point, bits, scale.shape, axis=0)
            codes = self.codes(scale, zero_point, dtype, bits)
        except (ValueError, RuntimeError) as error:
            raise InvalidModelError(
                f"`{self.name}`: its packed tensors do not fit its shape: {error}"
            ) from error
        parts = [codes, scale] if zero_point is None else [codes, scale, zero_point]
        codes, scale, *zero_points = ((part.T if transposed else part).contiguous() for part in parts)
        return NarrowWeight(codes, scale, zero_points[0] if zero_points else None, bits)

    def weight_scale(self, keys: Ledger[Any], shape: torch.Size) -> torch.Tensor:
        strategy = keys["strategy"]
        blocks: dict[str, Any] = {
            "tensor": shape,
            "channel": (1, shape[1]),
            "group": (1, keys.get("group_size")),
            "block": keys.get("block_structure"),
        }
        if strategy not in blocks:
            raise self.unsupported(f"its weights have the `strategy` {strategy!r}")
        if not self.has("weight_scale"):
            raise InvalidModelError(
                f"The checkpoint has no `{self.name}.weight_scale`, though a scheme targets that layer. "
                "If the layer is meant to be in float, add it to `ignore` in config.json."
            )
        scale = self.tensor("weight_scale")
        if scale.numel() == 1 or (scale.dim() == 1 and strategy == "channel"):
            scale = scale.reshape(-1, 1)
        if scale.dim() != 2 or not scale.is_floating_point():
            raise self.unsupported(f"its weight scale is {scale.dtype} of the shape {list(scale.shape)}")
        block = [min(step, size) for step, size in zip(blocks[strategy], shape, strict=True)]
        if strategy == "channel" and is_transposed_linear(self.module):
            block = [shape[0], 1] if scale.shape[0] == 1 else block
        if [count * step for count, step in zip(scale.shape, block, strict=True)] != list(shape):
            raise self.unsupported(
                f"scales of {list(scale.shape)}, each for {block} weights, do not tile its {list(shape)}"
            )
        return scale

    def codes(
        self, scale: torch.Tensor, zero_point: torch.Tensor | None, dtype: torch.dtype, bits: int
    ) -> torch.Tensor:
        shape = self.module.get_parameter("weight").shape
        if self.has("weight_shape") and (declared := self.tensor("weight_shape").tolist()) != list(shape):
            raise ValueError(f"`weight_shape` is {declared}")
        weight = self.tensor("weight_packed" if self.has("weight_packed") else "weight")
        weight = _unpacked(weight, bits, shape, axis=1)
        if not self.compressed and weight.is_floating_point() and weight.dtype.itemsize > 1:
            rounded: torch.Tensor = quantize(
                weight.float(), scale, zero_point, *code_range(dtype, bits), dtype
            )
            return rounded
        if weight.dtype != dtype:
            raise self.unsupported(f"its weight is stored as {weight.dtype}, and not compressed to {dtype}")
        return weight

    def quantizer(self, side: str, args: Any) -> InputQuantizer | None:
        if args is None:
            return None
        with self.arguments(args, f"{side}_activations") as keys:
            dtype, bits = self.storage(keys, f"{side}_activations")
            storage: Literal["int8", "fp8"] = "fp8" if dtype == FP8 else "int8"
            strategy, symmetric = keys["strategy"], keys["symmetric"]
            if strategy == "tensor" and not keys["dynamic"]:
                keys.skip("scale_dtype", "zp_dtype")
                scale, zero_point = self.tensor(f"{side}_scale"), self.zero_point(side, symmetric)
                offset = 0 if zero_point is None else self.scalar(f"{side}_zero_point", zero_point)
                return InputQuantizer(storage, self.scalar(f"{side}_scale", scale), offset, bits=bits)
            if strategy not in ("tensor", "token", "group") or not keys["dynamic"]:
                raise self.unsupported(f"its `{side}_activations` have a stored scale for each {strategy}")
            if args.scale_dtype == torch.float32:
                keys.skip("scale_dtype")
            if symmetric or args.zp_dtype == dtype:
                keys.skip("zp_dtype")
            group_size = keys["group_size"] if strategy == "group" else None
            return InputQuantizer(storage, None, 0, strategy != "tensor", group_size, symmetric, bits)

    def arguments(self, args: Any, kind: str) -> Ledger[Any]:
        keys = settings(dict(args), f"The `{kind}` scheme of `{self.name}`")
        keys.skip("observer", "observer_kwargs")  # They say how the scales were calibrated.
        return keys

    def storage(self, keys: Ledger[Any], kind: str) -> tuple[torch.dtype, int]:
        type_, bits = keys["type"], keys["num_bits"]
        if (type_, bits) == ("float", 8) or (type_ == "int" and 1 <= bits <= 8):
            return torch.int8 if type_ == "int" else FP8, bits
        raise self.unsupported(f"its `{kind}` are of the `type` {type_!r} with {bits} bits")

    def zero_point(self, side: str, symmetric: bool) -> torch.Tensor | None:
        """Some writers store zeros for a symmetric scheme."""
        key = f"{side}_zero_point"
        if not symmetric:
            return self.tensor(key)
        if self.has(key) and self.tensor(key).float().any():
            raise InvalidModelError(f"`{self.name}.{key}` is not zero, but its scheme is `symmetric`.")
        return None

    def has(self, key: str) -> bool:
        return f"{self.name}.{key}" in self.stored

    def tensor(self, key: str) -> torch.Tensor:
        return self.load(f"{self.name}.{key}")

    def scalar(self, key: str, tensor: torch.Tensor) -> float:
        if tensor.numel() != 1:
            raise InvalidModelError(
                f"`{self.name}.{key}` has {tensor.numel()} elements where one is expected."
            )
        return float(tensor)

    def unsupported(self, finding: str) -> UnsupportedError:
        return UnsupportedError(
            f"`{self.name}`: {finding}. Linear and embedding layers are supported, with weights and "
            f"activations in fp8 or in integers of at most 8 bits. {ADVICE}"
        )


def _unpacked(tensor: torch.Tensor, bits: int, shape: torch.Size, axis: Literal[0, 1]) -> torch.Tensor:
    from compressed_tensors.compressors import unpack_from_int32

    if tensor.dtype == torch.int32:
        tensor = unpack_from_int32(tensor, bits, shape, packed_dim=axis)
    return tensor.reshape(shape)
