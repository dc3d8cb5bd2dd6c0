"""GPTQ, AWQ and AutoRound: unsigned codes, with a scale and a zero point for each group of inputs.

    value[output, input] = (code - zero_point[group, output]) * scales[group, output]

| Tensor    | Axes            | GPTQ packs it along | AWQ packs it along           |
|-----------|-----------------|---------------------|------------------------------|
| `qweight` | [input, output] | the inputs          | the outputs, even ones first |
| `qzeros`  | [group, output] | the outputs         | the outputs, even ones first |

GPTQ's `g_idx` gives each input its group. Its first format stores each zero point less one, modulo 2**bits.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from quantir.arithmetic.formats import FORMATS, WHOLE
from quantir.frontend.huggingface.methods.packing import centred, unpack, words_for
from quantir.frontend.huggingface.methods.settings import Settings
from quantir.frontend.huggingface.methods.stored import FLOATS, Quantization, StoredLayer, Weight, blocks
from quantir.frontend.huggingface.patterns import expression

_WORDS = {"int8": torch.int8, "int16": torch.int16, "int32": torch.int32, "int64": torch.int64}
_AWQ_SLOTS = [0, 4, 1, 5, 2, 6, 3, 7]  # Where each of eight outputs lies in their word.

# fmt: off
# How the codes were found.
_SEARCH = (
    "act_group_aware", "amp", "autoround_version", "batch_size", "cache_block_outputs", "damp_auto_increment",
    "damp_percent", "dataset", "disable_opt_rtn", "enable_alg_ext", "enable_minmax_tuning",
    "enable_norm_bias_tuning", "enable_quanted_input", "gradient_accumulate_steps", "hyb_act", "iters",
    "low_gpu_mem_usage", "lr", "meta", "minmax_lr", "model_name_or_path", "model_seqlen",
    "module_name_preceding_first_block", "mse", "nblocks", "nsamples", "n_samples", "pack_impl",
    "pad_token_id", "provider", "seqlen", "static_groups", "supported_types", "tokenizer", "train_bs",
    "true_sequential", "v2", "v2_alpha", "gptaq", "gptaq_alpha",
)
# Which kernels to run.
_KERNELS = (
    "disable_exllama", "disable_exllamav2", "do_fuse", "exllama_config", "fuse_max_seq_len",
    "max_input_length", "modules_to_fuse", "use_cuda_fp16", "use_exllama",
)
# What the stored tensors show: which layers have codes, and their zero points.
_SHOWN = (
    "block_name_to_quantize", "embed", "lm_head", "model_file_base_name",
    "modules_in_block_to_quantize", "modules_to_not_convert", "quant_block_list", "scale_dtype", "sym",
    "to_quant_block_names", "zero_point",
)
# fmt: on


@dataclass(frozen=True)
class _Layout:
    """`zero_bias` is what a stored zero point lacks."""

    bits: int
    group_size: int
    awq: bool
    zero_bias: int = 0
    word: torch.dtype = torch.int32
    reordered: bool = False


def gptq(keys: Settings) -> Quantization:
    formats = ("gptq", "gptq_v2")
    name = keys.choice("checkpoint_format", formats, keys.choice("format", formats, "gptq"))
    keys.choice("is_marlin_format", [False], False)
    keys.choice("method", ["gptq"], "gptq")
    keys.skip("backend")
    word = _WORDS[keys.choice("pack_dtype", _WORDS, "int32")]
    return _quantization(keys, _Layout(0, 128, awq=False, zero_bias=int(name == "gptq"), word=word))


def awq(keys: Settings) -> Quantization:
    for key in ("version", "format", "checkpoint_format"):
        keys.choice(key, ["gemm"], "gemm")
    if keys.get("backend") == "llm-awq":  # That one has a packing of its own, and the others share this one.
        keys.choice("backend", ["autoawq"])
    keys.choice("method", ["awq"], "awq")
    keys.choice("pack_dtype", ["int32"], "int32")
    return _quantization(keys, _Layout(4, 128, awq=True))


def auto_round(keys: Settings) -> Quantization:
    """Early releases name the packing as the `backend`."""
    packings = {
        "auto_round:auto_gptq": _Layout(0, 128, awq=False, zero_bias=1),
        "auto_round:gptq": _Layout(0, 128, awq=False, zero_bias=1),
        "auto_round:gptqmodel": _Layout(0, 128, awq=False),
        "auto_round": _Layout(0, 128, awq=False),
        "auto_round:auto_awq": _Layout(4, 128, awq=True),
        "auto_round:awq": _Layout(4, 128, awq=True),
    }
    backend = keys.get("backend", "auto")
    packing = keys.choice("packing_format", packings, "auto_round:gptq" if backend == "auto" else backend)
    return _quantization(keys, packings[packing])


def _quantization(keys: Settings, defaults: _Layout) -> Quantization:
    layout = _with_sizes(keys, defaults)
    overrides = [*_overrides(keys, "dynamic", layout), *_overrides(keys, "extra_config", layout)]

    def read_layer(layer: StoredLayer) -> nn.Module | None:
        if not layer.has("qweight"):
            return None
        chosen = next((each for matches, each in overrides if matches(layer.stored_name)), layout)
        if chosen is None:
            raise layer.invalid("qweight", "holds codes, but the configuration leaves that layer in float")
        weight = _read_weight(layer, chosen)
        # AutoGPTQ gave every layer a bias.
        if layer.has("bias") and getattr(layer.module, "bias", None) is None and layer.tensor("bias").any():
            raise layer.invalid("bias", "is not zero, but the layer has no bias")
        return layer.build(weight)

    return Quantization(read_layer)


def _with_sizes(keys: Settings, layout: _Layout) -> _Layout:
    keys.skip(*_SEARCH, *_KERNELS, *_SHOWN)
    keys.choice("data_type", ["int", "int_sym", "int_asym"], "int")
    keys.choice("act_bits", [16, 32], 16)
    keys.skip("act_data_type", "act_dynamic", "act_group_size", "act_sym")
    widths = [4] if layout.awq else [2, 3, 4, 8] if layout.word == torch.int32 else [2, 4, 8]
    bits = keys.choice("bits", widths, keys.get("w_bit", layout.bits or None))
    size = keys.get("group_size", keys.get("q_group_size", layout.group_size or -1))
    size = WHOLE if size == -1 else keys.size("group_size", size)
    reordered = keys.get("desc_act", layout.reordered) and not keys.get("static_groups") and size != WHOLE
    return replace(layout, bits=bits, group_size=size, reordered=bool(reordered) and not layout.awq)


def _overrides(
    keys: Settings, key: str, layout: _Layout
) -> list[tuple[Callable[[str], Any], _Layout | None]]:
    """The layouts that GPTQModel and AutoRound give to some layers. None is for one that stays in float."""
    if not isinstance(patterns := keys.get(key, {}), dict):
        raise keys.invalid(key, "an object")
    found: list[tuple[Callable[[str], Any], _Layout | None]] = []
    for pattern, entries in patterns.items():
        text = pattern.removeprefix("+:").removeprefix("-:")
        matches = expression(text) if key == "dynamic" else _whole_components(expression(text, whole=True))
        own = Settings(
            {} if pattern.startswith("-:") else entries, f"`{pattern}` of the checkpoint's `{key}`"
        )
        if pattern.startswith("-:") or own.get("bits") in (16, 32):
            found.append((matches, None))
            continue
        with own:
            found.append((matches, _with_sizes(own, layout)))
    return found


def _whole_components(matches: Callable[[str], bool]) -> Callable[[str], bool]:
    """AutoRound names a layer in full, or by a pattern for its last components."""
    return lambda name: any(matches(name.split(".", n)[-1]) for n in range(name.count(".") + 1))


def _read_weight(layer: StoredLayer, layout: _Layout) -> Weight:
    (outputs, inputs), bits = layer.shape, layout.bits
    format_ = replace(FORMATS["AWQ" if layout.awq else "GPTQ"], bits=bits, block=(1, layout.group_size))
    _, groups = blocks(layer.shape, format_.block)
    if layout.awq:
        codes, zero_point = _awq_codes(layer, "qweight", inputs).T, _awq_codes(layer, "qzeros", groups)
    else:
        words = layer.tensor("qweight", (words_for(inputs, bits, layout.word), outputs), layout.word)
        codes = unpack(words.T, bits, inputs)
        zero_point = layer.codes("qzeros", (groups, outputs), bits, layout.word)
    zero_point = (zero_point + layout.zero_bias) & (2**bits - 1)

    parts = {"codes": codes, "scale": layer.tensor("scales", (groups, outputs), *FLOATS).T}
    if (zero_point == 2 ** (bits - 1)).all():
        format_, parts["codes"] = replace(format_, storage="i8", zero_point=False), centred(codes, bits)
    else:
        parts["zero_point"] = zero_point.T
    if layout.reordered or layer.has("g_idx"):
        return layer.sort_by_group("g_idx", format_, parts)
    return Weight(format_, parts)


def _awq_codes(layer: StoredLayer, key: str, rows: int) -> torch.Tensor:
    outputs = layer.shape[0]
    slots = layer.codes(key, (rows, outputs + -outputs % 8), 4, torch.int32)
    return slots.unflatten(1, (-1, 8))[..., _AWQ_SLOTS].flatten(1)[:, :outputs]
