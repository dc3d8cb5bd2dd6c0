"""Tiny transformers models, written as llama.cpp's converter lays them out."""

import math
from collections import Counter
from itertools import pairwise

import gguf
import numpy as np
import torch
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

Type = gguf.GGMLQuantizationType
Token = gguf.TokenType

SIZES = {
    "vocab_size": 384,
    "hidden_size": 64,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "eos_token_id": 1,
    "bos_token_id": 2,
}
TOKENS = np.random.default_rng(0).integers(3, 259, 17).tolist()
_ARCHITECTURES = {"mistral": "llama", "ministral3": "mistral3", "gemma3_text": "gemma3", "phi": "phi2"}
_ARCHITECTURES |= {"mixtral": "llama", "qwen3_moe": "qwen3moe"}
# The types that the gguf package cannot write, and the offsets in a block of their float16 scales.
_SCALE_OFFSETS = {
    Type.Q2_K: (80, 82),
    Type.Q3_K: (108,),
    Type.Q4_K: (0, 2),
    Type.Q5_K: (0, 2),
    Type.Q6_K: (208,),
    Type.IQ4_NL: (0,),
    Type.IQ4_XS: (0,),
}


def tiny(model_type="llama", **options):
    """A float32 model in which norms and biases matter."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | options)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for parameter in model.eval().requires_grad_(False).parameters():
        if parameter.dim() == 1:
            parameter += 0.2 * torch.randn_like(parameter)
    return model


def blocks_of(values, kind, random):
    """`values` in that type. For a type without a writer, random blocks of about their mean and spread."""
    size, length = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (values.size // size, length), dtype=np.uint8)
    if kind == Type.NVFP4:
        blocks[:, :4] = random.integers(0x10, 0x20, (len(blocks), 4))
        return blocks.reshape(*values.shape[:-1], -1)
    if kind not in _SCALE_OFFSETS:
        return gguf.quants.quantize(values, kind)

    def with_scales(*scales):
        for offset, scale in zip(_SCALE_OFFSETS[kind], scales, strict=False):
            column = np.broadcast_to(scale, (len(blocks), 1)).astype(np.float16, order="C")
            blocks[:, offset : offset + 2] = column.view(np.uint8)
        return gguf.quants.dequantize(blocks, kind)

    # A second scale multiplies the minimums.
    ratio = -with_scales(1, 0).mean() / with_scales(0, 1).mean() if len(_SCALE_OFFSETS[kind]) == 2 else 0
    scale = values.std() / with_scales(1, ratio).std() * random.uniform(0.5, 1.5, (len(blocks), 1))
    with_scales(scale, scale * ratio)
    return blocks.reshape(*values.shape[:-1], -1)


def byte_vocabulary(size):
    """Byte-level BPE with three special tokens and one merge, padded to `size`."""
    tokens = ["<pad>", "</s>", "<s>", *bytes_to_unicode().values(), "ab"]
    padding = [f"[PAD{n}]" for n in range(len(tokens), size)]
    return in_namespace(
        "tokenizer.ggml",
        model="gpt2",
        pre="gpt-2",
        tokens=tokens + padding,
        token_type=[Token.CONTROL] * 3 + [Token.NORMAL] * 257 + [Token.UNUSED] * len(padding),
        merges=["a b"],
        eos_token_id=1,
        bos_token_id=2,
    )


def learned_merges(text, count):
    """The commonest pairs of `text`, joined one after the other, with no regard for words."""
    pieces, merges = list(text), {}
    for _ in range(count):
        pairs = Counter(pairwise(pieces))
        pair = next(pair for pair, _ in pairs.most_common() if "".join(pair) not in merges)
        merges["".join(pair)], joined = pair, []
        for piece in pieces:
            joined.append(joined.pop() + piece if joined and (joined[-1], piece) == pair else piece)
        pieces = joined
    return merges


def in_namespace(prefix, **entries):
    return {f"{prefix}.{key}": value for key, value in entries.items()}


def _metadata(config, architecture, head_size, rope):
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "expert_count": getattr(config, "num_local_experts", None),
        "expert_used_count": getattr(config, "num_experts_per_tok", None),
        "expert_feed_forward_length": getattr(config, "moe_intermediate_size", None),
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.layer_norm_rms_epsilon": getattr(config, "rms_norm_eps", None),
        "attention.layer_norm_epsilon": getattr(config, "layer_norm_eps", None),
        "attention.temperature_scale": rope.get("llama_4_scaling_beta"),
        "attn_logit_softcapping": getattr(config, "attn_logit_softcapping", None),
        "final_logit_softcapping": getattr(config, "final_logit_softcapping", None),
        "rope.freq_base_swa": config.rope_parameters.get("sliding_attention", {}).get("rope_theta"),
    }
    if architecture not in ("gemma", "gemma2", "phi2"):
        keys["rope.freq_base"] = float(rope["rope_theta"])
    if architecture not in ("qwen2", "phi2", "phi3"):
        keys["attention.key_length"] = keys["attention.value_length"] = head_size
    if architecture in ("llama", "mistral3", "phi2", "phi3"):
        keys["rope.dimension_count"] = int(head_size * rope.get("partial_rotary_factor", 1))
    if architecture in ("llama", "mistral3"):
        keys["vocab_size"] = config.vocab_size
    if architecture in ("gemma2", "gemma3", "phi3"):
        keys["attention.sliding_window"] = config.sliding_window or 0
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= in_namespace(
            "rope.scaling",
            type=rope["rope_type"],
            factor=rope["factor"],
            original_context_length=rope.get("original_max_position_embeddings"),
            yarn_attn_factor=rope.get("attention_factor"),
            yarn_beta_fast=rope.get("beta_fast"),
            yarn_beta_slow=rope.get("beta_slow"),
            yarn_log_multiplier=rope.get("mscale_all_dim"),
        )
    if architecture == "phi3":
        keys["rope.scaling.original_context_length"] = original = config.original_max_position_embeddings
        if rope["rope_type"] == "longrope":
            growth = config.max_position_embeddings / original
            keys["rope.scaling.attn_factor"] = math.sqrt(1 + math.log(growth) / math.log(original))
    return {"general.architecture": architecture} | in_namespace(architecture, **keys)


def _stored_parameters(model):
    """A tied head is not listed, and the file has none. Experts have a tensor for each of their layers."""
    for name, parameter in model.named_parameters():
        if name.endswith("experts.gate_up_proj"):
            for layer, half in zip(("gate", "up"), parameter.chunk(2, 1), strict=True):
                yield name.replace("gate_up_proj", f"{layer}_proj.weight"), half
        else:
            yield name.replace("experts.down_proj", "experts.down_proj.weight"), parameter


def convert(model, kind="F32", **kind_by_tensor):
    """The metadata, and each tensor's data and type. `model` is left with the weights that they stand for."""
    config, random = model.config, np.random.default_rng(0)
    architecture = _ARCHITECTURES.get(config.model_type, config.model_type)
    head_size = model.model.layers[0].self_attn.head_dim
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    tensors = {}
    if rope["rope_type"] == "llama3":  # No key says so: a tensor divides the frequencies.
        plain = rope["rope_theta"] ** -(np.arange(0, head_size, 2) / head_size)
        tensors["rope_freqs.weight"] = np.float32(plain / model.model.rotary_emb.inv_freq.numpy()), Type.F32
    if rope["rope_type"] == "longrope":
        for length in ("long", "short"):
            tensors[f"rope_factors_{length}.weight"] = np.float32(rope[f"{length}_factor"]), Type.F32

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    for name, parameter in _stored_parameters(model):
        name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        role, rows = name.split(".")[-2], np.arange(len(parameter))
        if architecture in ("llama", "mistral3") and role in ("attn_q", "attn_k"):
            rows = rows.reshape(-1, 2, head_size // 2).swapaxes(1, 2).reshape(-1)
        shift = np.float32(architecture.startswith("gemma") and role.endswith("norm"))
        stored_as = Type[kind_by_tensor.get(role, kind)] if parameter.dim() > 1 else Type.F32
        stored_as = Type.F32 if role == "ffn_gate_inp" else stored_as
        blocks = blocks_of(parameter.numpy()[rows] + shift, stored_as, random)
        tensors[name] = blocks, stored_as
        parameter[rows] = torch.from_numpy(gguf.quants.dequantize(blocks, stored_as) - shift)
    return _metadata(config, architecture, head_size, rope) | byte_vocabulary(config.vocab_size), tensors


def write(path, metadata, tensors, **options):
    """A key whose value is None is left out."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if type(value) is int:
            writer.add_uint32(key, value)
        elif value is not None and key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_model(folder, model, kind="F32", **kind_by_tensor):
    return write(folder / "model.gguf", *convert(model, kind, **kind_by_tensor))


@torch.no_grad()
def logits(model):
    return model(torch.tensor([TOKENS])).logits[0].numpy()


def assert_close(actual, wanted, share_of_largest=2e-5):
    assert np.shape(actual) == wanted.shape
    assert np.abs(actual - wanted).max() < share_of_largest * np.abs(wanted).max()
