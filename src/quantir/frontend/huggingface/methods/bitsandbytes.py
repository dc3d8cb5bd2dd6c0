"""bitsandbytes' NF4 and FP4: each code is an index into a table, and blocks run over the flattened weight.

    value  = quant_map[code] * absmax
    absmax = nested_quant_map[byte] * nested_absmax + nested_offset        with nested scales

The first of two codes takes the high half of a byte. Sizes are in a tensor that holds JSON.
"""

import json
from dataclasses import replace

import torch
from torch import nn

from quantir.arithmetic.formats import FORMATS, WeightFormat
from quantir.errors import UnsupportedError
from quantir.frontend.huggingface.methods.packing import unpack
from quantir.frontend.huggingface.methods.settings import ADVICE, Settings
from quantir.frontend.huggingface.methods.stored import Parts, Quantization, StoredLayer, Weight
from quantir.frontend.huggingface.tensors import as_bytes

_STATES = {kind: f"weight.quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4")}
_FLOAT32_MAX = torch.finfo(torch.float32).max


def bitsandbytes(keys: Settings) -> Quantization:
    if any([keys.get("load_in_8bit"), keys.get("_load_in_8bit")]):
        raise UnsupportedError(
            "The checkpoint is in bitsandbytes' LLM.int8, which is not supported: which activations it "
            f"rounds depends on the other tokens of a call. NF4 and FP4 are supported. {ADVICE}"
        )
    # Each layer's own state repeats these.
    keys.skip("load_in_4bit", "_load_in_4bit", "llm_int8_skip_modules", "bnb_4bit_quant_type")
    keys.skip("bnb_4bit_use_double_quant", "bnb_4bit_quant_storage", "bnb_4bit_compute_dtype")
    keys.skip("llm_int8_threshold", "llm_int8_has_fp16_weight", "llm_int8_enable_fp32_cpu_offload")
    return Quantization(_read_layer)


def _read_layer(layer: StoredLayer) -> nn.Module | None:
    if not layer.has("weight.absmax") and not any(map(layer.has, _STATES.values())):
        return None
    kind = "fp4" if layer.has(_STATES["fp4"]) else "nf4"
    count, key = layer.shape[0] * layer.shape[1], _STATES[kind]
    try:
        entries = json.loads(bytes(as_bytes(layer.tensor(key, None, torch.uint8))))
    except (ValueError, RecursionError) as error:
        raise layer.invalid(key, f"cannot be read as JSON: {error}") from error

    with Settings(entries, f"`{layer.name}.{key}`") as state:
        state.skip("dtype")
        if state.get("quant_type") != kind:
            raise state.invalid("quant_type", repr(kind))
        if state.get("shape") != list(layer.shape):
            raise state.invalid("shape", f"the layer's {list(layer.shape)}")
        size = state.size("blocksize")
        format_ = replace(FORMATS[kind.upper()], block=(1, size), table=_table(layer, "quant_map", 16))
        scale, parts = _scales(layer, state, -(-count // size))

    pairs = layer.tensor("weight").flatten().view(torch.uint8)  # Bytes, in whichever dtype FSDP wanted.
    if len(pairs) != (count + 1) // 2:
        raise layer.invalid("weight", f"has {len(pairs)} bytes, which do not fit the layer's {count} codes")
    codes = unpack(pairs << 4 | pairs >> 4, 4, count).reshape(layer.shape)
    return layer.build(Weight(replace(format_, scale=scale), parts | {"codes": codes}))


def _scales(layer: StoredLayer, state: Settings, count: int) -> tuple[WeightFormat | str, Parts]:
    if "nested_blocksize" not in state:
        return "float32", {"scale": layer.tensor("weight.absmax", (1, count), torch.float32)}
    state.choice("nested_dtype", ["float32"])
    size, offset = state.size("nested_blocksize"), state.get("nested_offset")
    if not isinstance(offset, int | float) or not abs(offset) <= _FLOAT32_MAX:
        raise state.invalid("nested_offset", "a finite number")
    outer = layer.tensor("weight.nested_absmax", (1, -(-count // size)), torch.float32)
    usual = FORMATS["NF4, nested"].scale
    assert isinstance(usual, WeightFormat)
    return replace(usual, block=(1, size), table=_table(layer, "nested_quant_map", 256)), {
        "scale": layer.tensor("weight.absmax", (1, count), torch.uint8),
        "scale_scale": outer,
        "scale_offset": torch.full_like(outer, float(offset)),
    }


def _table(layer: StoredLayer, key: str, length: int) -> tuple[float, ...]:
    return tuple(layer.tensor(f"weight.{key}", (length,), torch.float32).tolist())
