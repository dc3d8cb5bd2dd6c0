"""Tiny language models with seeded weights, and a byte-level tokenizer for them."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

END = 256
TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}{{ '>' * add_generation_prompt }}"

ARCHITECTURES = {
    "gemma2": {"sliding_window": 4, "attn_logit_softcapping": 2.0},
    "gemma3_text": {"sliding_window": 4},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "granite": {},
    "llama": {},
    "mistral": {"sliding_window": 4},
    "olmo2": {},
    "phi": {},
    "phi3": {},
    "qwen2": {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1},
    "qwen3": {},
}


def tiny_model(model_type, **overrides):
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
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return model.eval().requires_grad_(False)


def byte_tokenizer(chat_template=None):
    vocabulary = {symbol: index for index, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", chat_template=chat_template
    )
