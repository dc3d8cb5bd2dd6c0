"""The layers of a compressed-tensors checkpoint. A `scheme` and its `args` are that library's objects."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from quantir.arithmetic.formats import FORMATS, WHOLE, WeightFormat
from quantir.errors import InvalidModelError
from quantir.frontend.huggingface.activations import (
    FP8,
    CacheQuantizer,
    CodeType,
    InputQuantizer,
    ScaleRule,
    to_codes,
)
from quantir.frontend.huggingface.layers import is_transposed_linear
from quantir.frontend.huggingface.methods.packing import centred, unpack, words_for
from quantir.frontend.huggingface.methods.settings import Settings
from quantir.frontend.huggingface.methods.stored import (
    FLOATS,
    Parts,
    StoredLayer,
    Weight,
    blocks,
    fits,
)
from quantir.frontend.huggingface.patterns import matching_targets
from quantir.frontend.huggingface.weights import NarrowWeight

_STORAGES = {"int8": "i8", "fp8": "e4m3fn", "fp4": "e2m1"}


def read_layer(schemes: Mapping[str, Any], compressed: bool, layer: StoredLayer) -> nn.Module | None:
    """A weight that is stored in float is yet to be rounded, unless the checkpoint is called `compressed`.

    The converse does not hold: early releases of llm-compressor call a checkpoint of codes "frozen".
    """
    from compressed_tensors.quantization import is_cached_attention_module

    if not (targets := matching_targets(schemes, layer.name, layer.module)):
        return None
    scheme = schemes[targets[0]]
    if not layer.is_layer:
        # A pattern for weights may match other modules by the way, and the format passes over those.
        rounds_activations = scheme.weights is None or is_cached_attention_module(layer.module)
        if layer.has("weight_scale") or (rounds_activations and _is_singled_out(layer, scheme.targets)):
            raise layer.unsupported(f"it is a quantized {type(layer.module).__name__}")
        return None
    with Settings(dict(scheme), f"The scheme of `{layer.name}`") as keys:
        keys.skip("targets", "format")
        weight = _weight(layer, keys["weights"], compressed) if "weights" in keys else _float_weight(layer)
        inputs, outputs = (
            _quantizer(layer, side, keys[f"{side}_activations"]) if f"{side}_activations" in keys else None
            for side in ("input", "output")
        )
    return layer.build(weight, inputs, outputs)


def _is_singled_out(layer: StoredLayer, targets: Sequence[str]) -> bool:
    """Whether one of the targets picks the module, but neither its parent nor a module within it."""
    parent = layer.name.rsplit(".", 1)[0]
    _, *within = layer.module.named_modules(prefix=layer.name)
    own = matching_targets(targets, layer.name, layer.module)
    for name, module in [(parent, layer.model.get_submodule(parent)), *within]:
        own = [target for target in own if not matching_targets([target], name, module)]
    return bool(own)


def read_cache(args: Any, attention: StoredLayer) -> CacheQuantizer:
    return CacheQuantizer(_quantizer(attention, "k", args), _quantizer(attention, "v", args))


# Weights


def _float_weight(layer: StoredLayer) -> NarrowWeight:
    weight = layer.tensor("weight", layer.module.get_parameter("weight").shape)
    if weight.dtype.itemsize == 1:
        raise InvalidModelError(f"`{layer.name}.weight` holds codes, but its scheme has no `weights`.")
    return NarrowWeight(weight.T.contiguous() if is_transposed_linear(layer.module) else weight)


def _weight(layer: StoredLayer, args: Any, compressed: bool) -> Weight:
    """Unlike the other methods, this one stores GPT-2's weights transposed, as that model does."""
    transposed = is_transposed_linear(layer.module)
    shape = (layer.shape[1], layer.shape[0]) if transposed else layer.shape
    if not layer.has("weight_scale"):
        raise InvalidModelError(
            f"The checkpoint has no `{layer.name}.weight_scale`, though a scheme targets that layer. "
            "If the layer is meant to be in float, add it to `ignore` in config.json."
        )
    if layer.has("weight_shape") and (declared := layer.tensor("weight_shape").tolist()) != list(shape):
        raise layer.invalid("weight_shape", f"holds the sizes {declared}, which do not fit {list(shape)}")
    with _arguments(layer, args, "weights") as keys:
        kind, bits = _code_type(layer, keys, "weights")
        keys.skip("actorder", "scale_dtype", "zp_dtype")  # The stored tensors show all that these do.
        if keys["dynamic"]:
            raise layer.unsupported("its weights are `dynamic`")
        scale = layer.tensor("weight_scale", None, *FLOATS, FP8, torch.uint8)
        block = _block(layer, keys, by_column=transposed and scale.shape == (1, shape[1]))
        counts = blocks(shape, block)
        if not fits(scale, counts):
            raise layer.invalid(
                "weight_scale", f"has {list(scale.shape)} scales, which do not tile {list(shape)} as {counts}"
            )
        scale_format, parts = _scales(layer, scale.reshape(counts), keys["strategy"] == "tensor_group")
        if _has_zero_point(layer, "weight", keys["symmetric"]):
            parts["zero_point"] = _zero_points(layer, counts, kind, bits)
    format_ = WeightFormat(bits, _STORAGES[kind], block, scale_format, zero_point="zero_point" in parts)

    key = "weight_packed" if layer.has("weight_packed") else "weight"
    # Releases that made `weight_g_idx` for every layer left it at -1 where it was unused.
    reordered = args.actorder == "group" or (
        "group_size" in keys and layer.has("weight_g_idx") and (layer.tensor("weight_g_idx") != -1).any()
    )
    is_float = not compressed and layer.tensor(key).dtype in FLOATS
    parts["codes"] = layer.tensor(key, shape) if is_float else _codes(layer, key, shape, kind, bits)
    weight = layer.sort_by_group("weight_g_idx", format_, parts) if reordered else Weight(format_, parts)
    weight = _rounded(weight, kind) if is_float else weight
    if not transposed:
        return weight
    if weight.order is not None:
        raise layer.unsupported("its `weight_g_idx` groups the outputs of a transposed weight")
    flipped = {name: part.T if part.dim() else part for name, part in weight.parts.items()}
    return Weight(replace(weight.format, block=weight.format.block[::-1]), flipped)


def _block(layer: StoredLayer, keys: Settings, by_column: bool) -> tuple[int, int]:
    group = (1, keys.get("group_size"))
    choices: dict[str, Any] = {
        "tensor": (WHOLE, WHOLE),
        "channel": (WHOLE, 1) if by_column else (1, WHOLE),
        "group": group,
        "tensor_group": group,
        "block": keys.get("block_structure"),
    }
    if keys["strategy"] not in choices:
        raise layer.unsupported(f"its weights have the `strategy` {keys['strategy']!r}")
    rows, columns = choices[keys["strategy"]]
    return rows, columns


def _scales(layer: StoredLayer, scale: torch.Tensor, nested: bool) -> tuple[WeightFormat | str | None, Parts]:
    if not nested:
        stored_as = {torch.uint8: FORMATS["MXFP4"].scale, FP8: WeightFormat(8, "e4m3fn")}
        return stored_as.get(scale.dtype, "float32"), {"scale": scale}
    scale, outer = layer.tensor("weight_scale", scale.shape, *FLOATS, FP8), layer.scale("weight_global_scale")
    divisor = torch.scalar_tensor(outer, dtype=torch.float32)
    if scale.dtype == FP8:
        return FORMATS["NVFP4, compressed-tensors"].scale, {"scale": scale, "scale_scale": divisor}
    return "float32", {"scale": scale.float() / divisor}


def _zero_points(layer: StoredLayer, counts: tuple[int, int], kind: CodeType, bits: int) -> torch.Tensor:
    key, (rows, columns) = "weight_zero_point", counts
    if kind == "fp4":
        raise layer.unsupported("its 4-bit floats have zero points")
    if layer.tensor(key).dtype != torch.int32:
        return layer.tensor(key, counts, FP8 if kind == "fp8" else torch.int8, *FLOATS)
    words = layer.tensor(key, (words_for(rows, bits, torch.int32), columns))
    return centred(unpack(words.T, bits, rows), bits).T


def _codes(layer: StoredLayer, key: str, shape: tuple[int, int], kind: CodeType, bits: int) -> torch.Tensor:
    if kind == "fp4":
        return layer.codes(key, shape, 4, torch.uint8)
    if kind == "int8" and key == "weight_packed":
        return centred(layer.codes(key, shape, bits, torch.int32), bits)
    codes = layer.tensor(key, shape, FP8 if kind == "fp8" else torch.int8)
    if bits < 8 and not -(2 ** (bits - 1)) <= int(codes.min()) <= int(codes.max()) < 2 ** (bits - 1):
        raise layer.invalid(key, f"has codes of more than {bits} bits")
    return codes


def _rounded(weight: Weight, kind: CodeType) -> Weight:
    """With codes in the place of its floats."""
    format_, parts = weight.format, weight.parts
    scale = parts["scale"]
    if isinstance(format_.scale, WeightFormat):
        scale = NarrowWeight.of(format_.scale, parts, "scale")()
    values, zero_point = parts["codes"].float(), parts.get("zero_point")
    codes = to_codes(values, scale, zero_point, kind, format_.bits, list(format_.block))
    return replace(weight, parts=parts | {"codes": codes})


# Activations


def _quantizer(layer: StoredLayer, side: str, args: Any) -> InputQuantizer:
    what = f"{side}_activations" if layer.is_layer else "kv_cache_scheme"
    with _arguments(layer, args, what) as keys:
        kind, bits = _code_type(layer, keys, what)
        strategy, symmetric = keys["strategy"], keys["symmetric"]
        if kind == "fp4" and not symmetric:
            raise layer.unsupported(f"the 4-bit floats of its `{what}` have zero points")
        if not keys["dynamic"]:
            keys.skip("scale_dtype", "zp_dtype")
            if strategy != "tensor" and (strategy != "attn_head" or layer.is_layer):
                raise layer.unsupported(f"its `{what}` have a stored scale for each {strategy}")
            return _static(layer, side, InputQuantizer(kind, bits=bits), symmetric, strategy == "attn_head")
        if symmetric or args.zp_dtype == args.pytorch_dtype():
            keys.skip("zp_dtype")
        group_size = keys["group_size"] if strategy in ("group", "tensor_group") else None
        rule = _scale_rule(args)
        if rule != "float32" or args.scale_dtype == torch.float32:
            keys.skip("scale_dtype")
        if keys["dynamic"] == "local" and rule != "nvfp4":
            raise layer.unsupported(f"its `{what}` have a global scale, and scales that are not in fp8")
        outer = layer.scale(f"{side}_global_scale") if keys["dynamic"] == "local" else 1.0
        return InputQuantizer(kind, None, 0, strategy != "tensor", group_size, symmetric, bits, rule, outer)


def _scale_rule(args: Any) -> ScaleRule:
    """Releases that had no `scale_dtype` yet chose it by the size of a group of 4-bit floats."""
    from compressed_tensors.quantization.utils.mxfp_utils import should_generate_mx_scales

    implied = args.scale_dtype is None and (args.type, args.num_bits) == ("float", 4)
    if args.symmetric and (should_generate_mx_scales(args) or (implied and args.group_size == 32)):
        return "mx"
    if args.symmetric and (args.scale_dtype == FP8 or (implied and args.strategy == "tensor_group")):
        return "nvfp4"
    return "float32"


def _static(
    layer: StoredLayer, side: str, quantizer: InputQuantizer, symmetric: bool, per_head: bool
) -> InputQuantizer:
    shifted = _has_zero_point(layer, side, symmetric)
    if not per_head:
        zero_point = float(layer.tensor(f"{side}_zero_point", ())) if shifted else 0
        return replace(quantizer, scale=float(layer.tensor(f"{side}_scale", ())), zero_point=zero_point)
    config: Any = layer.module.config
    shape = (getattr(config, "num_key_value_heads", None) or config.num_attention_heads,)
    scales = tuple(layer.tensor(f"{side}_scale", shape, *FLOATS).tolist())
    zero_points = tuple(layer.tensor(f"{side}_zero_point", shape).float().tolist()) if shifted else 0
    return replace(quantizer, scale=scales, zero_point=zero_points)


# Both


def _arguments(layer: StoredLayer, args: Any, what: str) -> Settings:
    keys = Settings(dict(args), f"The `{what}` scheme of `{layer.name}`")
    keys.skip("observer", "observer_kwargs")  # They say how the scales were calibrated.
    return keys


def _code_type(layer: StoredLayer, keys: Settings, what: str) -> tuple[CodeType, int]:
    type_, bits = keys["type"], keys["num_bits"]
    if type_ == "float" and bits in (4, 8):
        return "fp8" if bits == 8 else "fp4", bits
    if type_ == "int" and 1 <= bits <= 8:
        return "int8", bits
    raise layer.unsupported(f"its `{what}` are of the `type` {type_!r} with {bits} bits")


def _has_zero_point(layer: StoredLayer, side: str, symmetric: bool) -> bool:
    """Some writers store zeros for a symmetric scheme."""
    key = f"{side}_zero_point"
    if symmetric and layer.has(key) and layer.tensor(key).float().any():
        raise InvalidModelError(f"`{layer.name}.{key}` is not zero, but its scheme is `symmetric`.")
    return not symmetric
