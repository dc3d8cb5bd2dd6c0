"""The methods whose codes are small floats: transformers' `fp8` and `mxfp4`, and NVIDIA's ModelOpt.

A layer is quantized if it has a scale, so the lists of layers in their configs say nothing more. The first of
two 4-bit codes takes the low half of a byte.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from quantir.arithmetic.formats import FORMATS, WHOLE
from quantir.frontend.huggingface.activations import FP8, CacheQuantizer, InputQuantizer
from quantir.frontend.huggingface.methods.settings import Settings, is_size
from quantir.frontend.huggingface.methods.stored import FLOATS, Quantization, StoredLayer, Weight, blocks

_EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)


def _fp8_weight(layer: StoredLayer, key: str, block: tuple[int, int]) -> Weight:
    codes = layer.tensor("weight", layer.shape, FP8)
    scale = layer.tensor(key, blocks(layer.shape, block), *FLOATS, *_EXPONENTS)
    if scale.dtype in _EXPONENTS:
        return Weight(
            replace(FORMATS["MXFP8"], block=block), {"codes": codes, "scale": scale.view(torch.uint8)}
        )
    return Weight(replace(FORMATS["Block FP8"], block=block), {"codes": codes, "scale": scale})


def _fp8_cache(attention: StoredLayer) -> CacheQuantizer:
    """Tools differ in where they put the two scales. Where there is none, it is 1."""

    def quantizer(side: str) -> InputQuantizer:
        keys = (f"{side}_scale", f"{side}_proj.{side}_scale", "kv_scale")
        return InputQuantizer("fp8", next((attention.scale(key) for key in keys if attention.has(key)), 1.0))

    return CacheQuantizer(quantizer("k"), quantizer("v"))


# transformers


def fp8(keys: Settings, usual_block: list[int] | None = None, usual_scales: str = "float") -> Quantization:
    """Despite its name, `weight_scale_inv` multiplies. vLLM's tools call the scales as ModelOpt does."""
    keys.skip("modules_to_not_convert", "modules_to_convert", "ignored_layers", "dequantize")
    keys.choice("fmt", ["e4m3"], "e4m3")
    keys.choice("expert_dtype", ["fp8"], "fp8")
    static = keys.choice("activation_scheme", ["dynamic", "static"], "dynamic") == "static"
    rounds_cache = keys.choice("kv_cache_scheme", [None, "static"])
    powers = keys.choice("scale_fmt", ["float", "ue8m0"], usual_scales) == "ue8m0"
    block = keys.get("weight_block_size", usual_block)
    if block is not None and not (isinstance(block, list) and len(block) == 2 and all(map(is_size, block))):
        raise keys.invalid("weight_block_size", "two positive integers")
    rows, columns = block or (WHOLE, WHOLE)

    def read_layer(layer: StoredLayer) -> nn.Module | None:
        if not (key := next(filter(layer.has, ("weight_scale_inv", "weight_scale")), None)):
            return None
        if isinstance(layer.module, nn.Embedding):
            return layer.build(_fp8_weight(layer, key, (WHOLE, WHOLE)))
        if static:
            scale = layer.scale("input_scale" if layer.has("input_scale") else "activation_scale")
            inputs = InputQuantizer("fp8", scale)
        else:
            inputs = InputQuantizer(
                "fp8", group_size=columns or None, scale_rule="ue8m0" if powers else "float32"
            )
        return layer.build(_fp8_weight(layer, key, (rows, columns)), inputs)

    return Quantization(read_layer, _fp8_cache if rounds_cache else None)


mxfp8 = partial(fp8, usual_block=[1, 32], usual_scales="ue8m0")


def mxfp4(keys: Settings) -> Quantization:
    """The experts of gpt-oss, whose activations stay in float."""
    keys.skip("modules_to_not_convert", "dequantize")

    def read_layer(layer: StoredLayer) -> nn.Module | None:
        if not layer.has("weight_blocks"):
            return None
        counts = blocks(layer.shape, FORMATS["MXFP4"].block)
        codes = layer.codes("weight_blocks", layer.shape, 4, torch.uint8)
        scale = layer.tensor("weight_scales", counts, *_EXPONENTS).view(torch.uint8)
        return layer.build(Weight(FORMATS["MXFP4"], {"codes": codes, "scale": scale}))

    return Quantization(read_layer)


# ModelOpt


def _static_fp8(layer: StoredLayer, _group_size: int) -> nn.Module:
    weight = _fp8_weight(layer, "weight_scale", (WHOLE, WHOLE))
    return layer.build(weight, InputQuantizer("fp8", layer.scale("input_scale")))


def _dynamic_fp8(layer: StoredLayer, _group_size: int) -> nn.Module:
    return layer.build(_fp8_weight(layer, "weight_scale", (1, WHOLE)), InputQuantizer("fp8"))


def _block_fp8_weights(layer: StoredLayer, group_size: int) -> nn.Module:
    return layer.build(_fp8_weight(layer, "weight_scale", (group_size, group_size)))


def _nvfp4_weight(layer: StoredLayer, group_size: int) -> Weight:
    format_ = replace(FORMATS["NVFP4"], block=(1, group_size))
    parts = {
        "codes": layer.codes("weight", layer.shape, 4, torch.uint8),
        "scale": layer.tensor("weight_scale", blocks(layer.shape, format_.block), FP8),
        "scale_scale": layer.tensor("weight_scale_2", (), *FLOATS).float(),
    }
    return Weight(format_, parts)


def _nvfp4(layer: StoredLayer, group_size: int) -> nn.Module:
    weight, outer = _nvfp4_weight(layer, group_size), layer.scale("input_scale")
    inputs = InputQuantizer("fp4", group_size=group_size, bits=4, scale_rule="modelopt", global_scale=outer)
    return layer.build(weight, inputs)


# The reader of each `quant_algo`, and the size of its groups where the config gives none.
_ALGORITHMS: dict[str, tuple[Callable[[StoredLayer, int], nn.Module], int]] = {
    "fp8": (_static_fp8, 1),
    "fp8_pb_wo": (_block_fp8_weights, 128),
    "fp8_per_channel_per_token": (_dynamic_fp8, 1),
    "nvfp4": (_nvfp4, 16),
    "w4a16_nvfp4": (lambda layer, size: layer.build(_nvfp4_weight(layer, size)), 16),
}


def modelopt(keys: Settings) -> Quantization:
    """`config_groups` restates `quant_algo` in compressed-tensors' words, but for the size of a group."""
    keys.skip("producer", "ignore", "exclude_modules")
    mixed = keys.choice("quant_algo", [*_ALGORITHMS, "mixed_precision", None]) == "mixed_precision"
    groups = Settings(keys.get("config_groups", {}), "The checkpoint's `config_groups`")
    weights = Settings(groups.get("group_0", {}), "The checkpoint's `group_0`").get("weights", {})
    restated = Settings(weights, "The checkpoint's `weights`")

    def reader(own: Settings) -> Callable[[StoredLayer], nn.Module]:
        read, usual_size = _ALGORITHMS[own.choice("quant_algo", _ALGORITHMS)]
        group_size = own.size("group_size", restated.size("group_size", usual_size))
        return lambda layer: read(layer, group_size)

    usual, readers = reader(keys) if "quant_algo" in keys and not mixed else None, {}
    listed = Settings(
        keys.get("quantized_layers", {}) if mixed else {}, "The checkpoint's `quantized_layers`"
    )
    for name, entries in listed.items():
        with Settings(entries, f"`{name}` of the checkpoint's `quantized_layers`") as own:
            readers[f"{name}."] = reader(own)

    def read_layer(layer: StoredLayer) -> nn.Module | None:
        if not layer.has("weight_scale"):
            return None
        read = next((readers[name] for name in readers if f"{layer.stored_name}.".startswith(name)), usual)
        if read is None:
            raise layer.invalid("weight_scale", "is stored, but that layer has no `quant_algo`")
        return read(layer)

    return Quantization(read_layer, _fp8_cache if _rounds_cache(keys) else None)


def _rounds_cache(keys: Settings) -> bool:
    if isinstance(scheme := keys.get("kv_cache_scheme"), dict):
        with Settings(scheme, "The checkpoint's `kv_cache_scheme`") as own:
            for key, value in (
                ("type", "float"),
                ("num_bits", 8),
                ("dynamic", False),
                ("strategy", "tensor"),
            ):
                own.choice(key, [value], value)
    else:
        keys.choice("kv_cache_scheme", ["fp8", None])
    return keys.choice("kv_cache_quant_algo", ["fp8", "none", None]) == "fp8" or scheme is not None
