"""Checkpoints as other tools write them.

A `Method` is a quantization config and an `encode` function. That takes a weight, and gives the tensors to
store for it, the values that they stand for, and a function that rounds the layer's input.
"""

import copy
import json
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from test.quantizer.models import edit_config, edit_weights

FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)


@dataclass(frozen=True)
class Method:
    config: dict
    encode: Callable

    def setting(self, **keys):
        return replace(self, config=self.config | keys)


def unrounded(x):
    return x


def write_layer(folder, method, outputs, inputs, edit=lambda tensors: None):
    """A checkpoint of a `Sequential` of one layer. Returns that module, the weight and the input rounding."""
    stored, values, round_input = method.encode(torch.randn(outputs, inputs) / 16)
    edit(stored)
    tensors = {f"0.{key}": tensor.contiguous() for key, tensor in stored.items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": method.config}))
    return torch.nn.Sequential(torch.nn.Linear(inputs, outputs, bias=False)), values, round_input


def write_model(folder, model, method, endings=("_proj", "w1", "w2", "w3"), **others):
    """Quantize the layers whose stored names end so. Returns the float model that computes the same.

    `others` has the `Method` for some further endings. The result does not round the inputs of experts.
    """
    model.save_pretrained(folder)
    floats = {key: each.clone() for key, each in load_file(folder / "model.safetensors").items()}
    quantized, roundings = dict(floats), {}
    for name in sorted(key.removesuffix(".weight") for key in floats if key.endswith(".weight")):
        if name.endswith((*endings, *others)):
            encode = others.get(name.rpartition(".")[2], method).encode
            stored, floats[f"{name}.weight"], roundings[name] = encode(quantized.pop(f"{name}.weight"))
            quantized |= {f"{name}.{key}": tensor.contiguous() for key, tensor in stored.items()}
    save_file({key: each.contiguous() for key, each in floats.items()}, folder / "model.safetensors")
    reference = copy.deepcopy(type(model).from_pretrained(folder)).requires_grad_(False)
    for name, layer in reference.named_modules():
        if name in roundings:
            layer.register_forward_pre_hook(lambda _, inputs, name=name: roundings[name](inputs[0]))
    (folder / "model.safetensors").unlink()
    save_file(quantized, folder / "model.safetensors")
    edit_config(folder, quantization_config=method.config)
    return reference


def pack(codes, bits, word=np.int32):
    """Each row as one long number, with its first code in the lowest bits."""
    size = np.dtype(word).itemsize
    length = -(-codes.shape[1] * bits // (8 * size)) * size
    numbers = (sum(code << bits * n for n, code in enumerate(row)) for row in codes.tolist())
    data = b"".join(number.to_bytes(length, "little") for number in numbers)
    return torch.from_numpy(np.frombuffer(data, word).reshape(len(codes), -1).copy())


# Integers in groups


def group_codes(weight, bits, group_size, symmetric, order="sorted"):
    """Unsigned codes, zero points and scales by [output, group], each input's group, and the values."""
    outputs, inputs = weight.shape
    group_size, middle = inputs if group_size == -1 else group_size, 2 ** (bits - 1)
    shape = (outputs, -(-inputs // group_size))
    groups = (torch.arange(inputs) if order == "sorted" else torch.randperm(inputs)) // group_size
    groups = torch.randint(shape[1], (inputs,)) if order == "uneven" else groups
    scale = ((1 + torch.rand(shape)) * weight.abs().max() / 2**bits).half()
    zero = torch.full(shape, middle) if symmetric else torch.randint(2**bits, shape)
    codes = (weight / scale[:, groups] + zero[:, groups]).round().clamp(0, 2**bits - 1).long()
    return codes, zero, scale, groups.int(), (codes - zero[:, groups]) * scale.float()[:, groups]


def gptq(bits=4, group_size=32, sym=False, order="sorted", v2=False, word="int32"):
    def encode(weight):
        codes, zero, scale, groups, values = group_codes(weight, bits, group_size, sym, order)
        zero = zero if v2 else (zero - 1) % 2**bits
        stored = {"qweight": pack(codes, bits, word).T, "qzeros": pack(zero.T, bits, word), "scales": scale.T}
        return stored | {"g_idx": groups}, values, unrounded

    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": sym}
    config |= {"desc_act": order != "sorted"} | ({"checkpoint_format": "gptq_v2"} if v2 else {})
    return Method(config | ({} if word == "int32" else {"pack_dtype": word}), encode)


def awq(group_size=32):
    def interleaved(codes):
        return pack(codes.unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1), 4)

    def encode(weight):
        codes, zero, scale, _, values = group_codes(weight, 4, group_size, symmetric=False)
        stored = {"qweight": interleaved(codes.T), "qzeros": interleaved(zero.T), "scales": scale.T}
        return stored, values, unrounded

    config = {"quant_method": "awq", "bits": 4, "group_size": group_size, "zero_point": True}
    return Method(config | {"version": "GEMM"}, encode)


def reordered_groups(bits=4, group_size=32, symmetric=True):
    """`actorder: "group"`, which compressed-tensors used to write and no longer reads."""

    def encode(weight):
        codes, zero, scale, groups, values = group_codes(weight, bits, group_size, symmetric, "shuffled")
        stored = {"weight_packed": pack(codes, bits), "weight_scale": scale, "weight_g_idx": groups}
        stored |= {} if symmetric else {"weight_zero_point": pack(zero.T, bits).T}
        return stored | {"weight_shape": torch.tensor(weight.shape)}, values, unrounded

    weights = {"num_bits": bits, "strategy": "group", "group_size": group_size, "symmetric": symmetric}
    config = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights | {"actorder": "group"}}},
        "ignore": ["lm_head"],
    }
    return Method(config, encode)


# bitsandbytes, by that library


def bitsandbytes(kind="nf4", nested=False, block=64, storage=torch.uint8):
    import transformers
    from bitsandbytes import functional

    def encode(weight):
        packed, state = functional.quantize_4bit(
            weight, blocksize=block, compress_statistics=nested, quant_type=kind, quant_storage=storage
        )
        stored = {f"weight.{key}": tensor for key, tensor in state.as_dict(packed=True).items()}
        return stored | {"weight": packed}, functional.dequantize_4bit(packed, state), unrounded

    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=nested
    )
    return Method(config.to_dict(), encode)


# Small floats


def to_fp8(values):
    return values.clamp(-448, 448).to(FP8)


def in_blocks(values, block, powers=False):
    """fp8 codes, a scale for each block, and the values."""
    scale = F.max_pool2d(values.abs()[None], block, ceil_mode=True)[0] / 448
    scale = scale.double().log2().ceil().exp2().float() if powers else scale
    spread = torch.kron(scale, torch.ones(block))[: values.shape[0], : values.shape[1]]
    codes = to_fp8(values / spread)
    return codes, scale, codes.float() * spread


def static_fp8(scale):
    return lambda x: to_fp8(x / scale).float() * scale


def dynamic_fp8(size=None, powers=False):
    return lambda x: in_blocks(x.flatten(0, -2), (1, size or x.shape[-1]), powers)[2].view(x.shape)


def fp8(block=(32, 32), static=False, exponents=None, keys=("weight_scale_inv", "activation_scale")):
    """`exponents` is the dtype of scales that are powers of two."""

    def encode(weight):
        codes, scale, values = in_blocks(weight, tuple(block or weight.shape), bool(exponents))
        scale = (
            scale.to(torch.float8_e8m0fnu).view(exponents) if exponents and exponents.itemsize == 1 else scale
        )
        stored = {"weight": codes, keys[0]: scale if block else scale.reshape(())}
        if static:
            return stored | {keys[1]: (step := torch.tensor(0.011))}, values, static_fp8(step)
        return stored, values, dynamic_fp8(block and block[1], bool(exponents))

    config = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block}
    config |= {"activation_scheme": "static" if static else "dynamic"}
    return Method(config | ({"scale_fmt": "ue8m0"} if exponents else {}), encode)


def to_nvfp4(values, outer):
    """Codes of a sign and three bits, an fp8 scale for each 16, and the values. `outer` multiplies both."""
    groups = values.unflatten(-1, (-1, 16))
    inner = to_fp8(groups.abs().amax(-1, keepdim=True) / (6 * outer))
    scale = inner.float() * outer
    sizes = torch.bucketize(groups.abs() / scale, (E2M1[1:] + E2M1[:-1]) / 2)
    rounded = groups.sign() * E2M1[sizes] * scale
    return (sizes + 8 * (groups < 0)).flatten(-2), inner.squeeze(-1), rounded.flatten(-2)


def modelopt(algorithm):
    def static(weight):
        return fp8(None, static=True, keys=("weight_scale", "input_scale")).encode(weight)

    def per_token(weight):
        codes, scale, values = in_blocks(weight, (1, weight.shape[1]))
        return {"weight": codes, "weight_scale": scale.flatten()}, values, dynamic_fp8()

    def nvfp4(weight):
        outer, step = weight.abs().max() / (448 * 6), torch.tensor(0.003)
        codes, inner, values = to_nvfp4(weight, outer)
        stored = {"weight": pack(codes, 4, np.uint8), "weight_scale": inner, "weight_scale_2": outer}
        return stored | {"input_scale": step}, values, lambda x: to_nvfp4(x, step)[2]

    def block_weights(weight):
        codes, scale, values = in_blocks(weight, (128, 128))
        return {"weight": codes, "weight_scale": scale[:, None, :, None]}, values, unrounded

    def nvfp4_weights(weight):
        stored, values, _ = nvfp4(weight)
        del stored["input_scale"]
        return stored, values, unrounded

    sizes = {"num_bits": 4, "group_size": 16} if "NVFP4" in algorithm else {"num_bits": 8}
    arguments = {"dynamic": False, "type": "float"} | sizes
    config = {
        "quant_method": "modelopt",
        "quant_algo": algorithm,
        "config_groups": {"group_0": {"input_activations": arguments, "weights": arguments}},
        "ignore": ["lm_head"],
        "producer": {"name": "modelopt", "version": "0.49.0"},
    }
    encoders = {"FP8": static, "FP8_PB_WO": block_weights, "FP8_PER_CHANNEL_PER_TOKEN": per_token}
    return Method(config, (encoders | {"NVFP4": nvfp4, "W4A16_NVFP4": nvfp4_weights})[algorithm])


def write_mxfp4_experts(folder, model):
    """Random codes for gpt-oss's stacks of [expert, input, output]. Leaves their values in `model`."""
    model.save_pretrained(folder)

    def edit(tensors):
        for name in sorted(name for name in tensors if name.endswith("_proj")):
            experts, inputs, outputs = tensors.pop(name).shape
            codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
            exponents = torch.randint(121, 125, codes.shape[:-1], dtype=torch.uint8)
            values = torch.cat([E2M1, -E2M1])[codes.long()] * 2 ** (exponents[..., None] - 127.0)
            model.get_parameter(name).copy_(values.flatten(2).mT)
            tensors[f"{name}_blocks"] = codes[..., ::2] + 16 * codes[..., 1::2]
            tensors[f"{name}_scales"] = exponents

    edit_weights(folder, edit)
    edit_config(folder, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})


# compressed-tensors, by that library


@torch.no_grad()
def write_compressed(folder, model, scheme, kv_cache=None, ignore=("lm_head",), compress=True):
    """Returns that library's simulation of what it saved. `scheme` is a preset's name, or a scheme's keys."""
    from compressed_tensors import quantization as ct
    from compressed_tensors.compressors import ModelCompressor

    groups = {scheme: ["Linear"]} if isinstance(scheme, str) else {"group": {"targets": ["Linear"]} | scheme}
    config = ct.QuantizationConfig(config_groups=groups, kv_cache_scheme=kv_cache, ignore=list(ignore))
    simulated, saved = copy.deepcopy(model), copy.deepcopy(model)
    for each in (simulated, saved):  # A copy made afterwards would still refer to the first one's layers.
        ct.apply_quantization_config(each, config, show_progress=False)
        each.apply(_calibrate)
    compressor = ModelCompressor.from_pretrained_model(saved)
    if compress:
        compressor.compress_model(saved)
    if hasattr(saved, "save_pretrained"):
        saved.save_pretrained(folder)
    else:
        save_file(
            {key: each.contiguous() for key, each in saved.state_dict().items()}, folder / "model.safetensors"
        )
        (folder / "config.json").write_text("{}")
    compressor.update_config(folder)
    return simulated


def _calibrate(module):
    from compressed_tensors.quantization import QuantizationStatus
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    if hasattr(module, "weight_scale"):
        arguments, weight = module.quantization_scheme.weights, module.weight
        block = arguments.block_structure or (1, arguments.group_size or weight.shape[1])
        peaks, outer = F.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0], None
        if hasattr(module, "weight_global_scale"):
            outer = module.weight_global_scale.copy_(generate_gparam(-peaks.max(), peaks.max()))
        module.weight_scale.copy_(calculate_qparams(-peaks, peaks, arguments, outer)[0])
    if hasattr(module, "input_global_scale"):
        module.input_global_scale.fill_(333.0)
    for step, key in ((0.021, "k_scale"), (0.033, "v_scale")):
        if (scale := getattr(module, key, None)) is not None:
            scale.copy_(step * torch.arange(2, scale.numel() + 2).view(scale.shape))
    if hasattr(module, "quantization_scheme"):
        module.quantization_status = QuantizationStatus.FROZEN
