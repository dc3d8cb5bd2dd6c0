"""Tiny language models with seeded weights, and a byte-level tokenizer for them."""

from string import ascii_lowercase

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

END = 256
TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}{{ '>' * add_generation_prompt }}"

ARCHITECTURES = {
    "bloom": {},  # It has attention code of its own, with a bias that grows with the distance.
    # It writes to views, so it is traced twice, and its keys are wider than its values.
    "deepseek_v3": {
        **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim"), 8),
        **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace"), 1),
        **dict.fromkeys(("n_routed_experts", "num_key_value_heads", "v_head_dim"), 4),
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
    },
    "gemma2": {"sliding_window": 4, "attn_logit_softcapping": 2.0},
    "gemma3_text": {"sliding_window": 4},
    # Its last two layers attend with the keys and values of the first two.
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "sliding_window": 4,
        "global_head_dim": 8,
        "vocab_size_per_layer_input": 257,
        "hidden_size_per_layer_input": 8,
    },
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 4},
    "gptj": {"rotary_dim": 4},
    "granite": {},
    "lfm2": {"num_hidden_layers": 3, "layer_types": ["conv", "conv", "full_attention"]},
    "llama": {"sliding_window": 4},  # Llama has no window, and ignores the key.
    # It attends within chunks, and scales its queries by their position in the cache.
    "llama4_text": {
        "num_hidden_layers": 4,
        "intermediate_size_mlp": 32,
        "num_local_experts": 2,
        "attention_chunk_size": 4,
        "floor_scale": 3,
    },
    "mamba": {"state_size": 4},
    "mamba2": {"num_heads": 8, "n_groups": 2, "state_size": 8, "chunk_size": 8},
    "mistral": {"sliding_window": 4},
    "mixtral": {"num_local_experts": 4},
    "olmo2": {},
    "phi": {},
    "phi3": {},
    "qwen2": {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1},
    "qwen3": {},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
}


def tiny_model(model_type, auto=transformers.AutoModelForCausalLM, **overrides):
    settings = {
        "vocab_size": 257,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "max_position_embeddings": 320,
        "initializer_range": 0.3,  # Large enough for attention to be far from uniform.
        "pad_token_id": None,
        "bos_token_id": END,
        "eos_token_id": END,
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **settings | overrides)
    model = auto.from_config(config, attn_implementation="eager")
    return model.eval().requires_grad_(False)


def byte_tokenizer(chat_template=None):
    vocabulary = {symbol: index for index, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", chat_template=chat_template
    )


def byte_fallback_tokenizer():
    """Like Llama 2's and Gemma's: a character outside the vocabulary takes a token for each of its bytes."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *ascii_lowercase]
    return transformers.LlamaTokenizer(vocab={piece: index for index, piece in enumerate(pieces)}, merges=[])


def read_with_transformers(folder, cls=transformers.AutoModelForCausalLM, **options):
    model, report = cls.from_pretrained(folder, dtype=torch.float32, output_loading_info=True, **options)
    assert not report["missing_keys"]
    assert not report["mismatched_keys"]
    return model.requires_grad_(False)
