"""The model classes of transformers, in small configurations, quantized as their users would."""

import torch
from torch import nn
from torch.export import Dim

from ..builders import I8, U8, randn
from ..framework import WHOLE_MODEL, Allowance, Example, case
from ..quantizers import contractions, pt2e, spec, torchao

FLOAT_MODEL = Allowance("sums and transcendental functions round differently, in many layers", relative=2e-5)
ENCODER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 64}
TEXT = {"vocab_size": 50, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}
BATCH, TOKENS = Dim("batch", max=64), Dim("tokens", max=64)


def _model(name, config, init=None, **settings):
    """Weights are large enough that no layer's output vanishes."""
    import transformers

    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = getattr(transformers, name)(getattr(transformers, config)(**settings), **(init or {}))
        for module in model.modules():
            if isinstance(module, nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(module.weight, nonlinearity="linear")
            elif isinstance(module, nn.BatchNorm2d):
                nn.init.uniform_(module.weight, 0.8, 1.6)
    return model.eval().requires_grad_(False)


def _ids(*shape):
    return torch.randint(3, 50, shape, generator=torch.Generator().manual_seed(0))


def _padded(batch, tokens):
    mask = torch.ones(batch, tokens, dtype=torch.int64)
    mask[-1, tokens // 2 + 1 :] = 0
    return _ids(batch, tokens), mask


def _static():
    return contractions(spec(U8), spec(I8, symmetric=True))


@case(integer=True, allowance=WHOLE_MODEL, slow=True)
def mobilenet_v2():
    """Depthwise convolutions, ReLU6 and TensorFlow's uneven padding."""
    return pt2e(
        _model("MobileNetV2Model", "MobileNetV2Config", depth_multiplier=0.25), (randn(2, 3, 64, 64),)
    )


@case(integer=True, allowance=WHOLE_MODEL, slow=True)
def efficientnet():
    """Squeeze and excitation, SiLU, and pooling with `ceil_mode`."""
    stages = {"kernel_sizes": [3, 5], "in_channels": [32, 16], "out_channels": [16, 24], "strides": [1, 2]}
    stages |= {"num_block_repeats": [1, 1], "expand_ratios": [1, 6], "depthwise_padding": []}
    sizes = {"width_coefficient": 0.25, "depth_coefficient": 1.0, "hidden_dim": 320}
    return pt2e(
        _model("EfficientNetModel", "EfficientNetConfig", **stages, **sizes),
        (randn(2, 3, 24, 24),),
        _static(),
    )


@case(integer=True, allowance=WHOLE_MODEL, slow=True)
def resnet():
    """Residual sums that the model makes in place, over any batch."""
    model = _model("ResNetModel", "ResNetConfig", embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    return pt2e(
        model, (randn(2, 3, 32, 32),), dynamic_shapes=({0: BATCH},), other_args=[(randn(1, 3, 32, 32),)]
    )


@case(integer=6, allowance=WHOLE_MODEL)
def bert():
    """Static int8 with a padding mask, for any batch and sequence."""
    model = _model("BertModel", "BertConfig", {"add_pooling_layer": False}, **ENCODER, **TEXT)
    shapes = ({0: BATCH, 1: TOKENS},) * 2
    return pt2e(model, _padded(2, 12), dynamic_shapes=shapes, other_args=[_padded(1, 33), _padded(3, 1)])


@case(integer=8, allowance=WHOLE_MODEL)
def vision_transformer():
    """Patches by a strided convolution, and a class token."""
    return pt2e(
        _model("ViTModel", "ViTConfig", image_size=16, patch_size=4, **ENCODER), (randn(2, 3, 16, 16),)
    )


@case(integer=5, allowance=WHOLE_MODEL)
def gpt2():
    """Layers that are `addmm`, a causal mask, and a head that is tied to the embedding."""
    model = _model("GPT2LMHeadModel", "GPT2Config", n_embd=32, n_layer=1, n_head=4, **TEXT)
    return pt2e(model, (_ids(2, 12),), _static())


def _llama(**settings):
    return _model("LlamaForCausalLM", "LlamaConfig", num_key_value_heads=2, **ENCODER, **TEXT, **settings)


@case(allowance=FLOAT_MODEL, slow=True)
def llama_int4_weights():
    """Rotary positions, grouped queries and four-bit weights, for any batch and sequence."""
    from torchao.quantization import IntxWeightOnlyConfig, PerGroup

    options = {"dynamic_shapes": ({0: BATCH, 1: TOKENS},), "other_args": [(_ids(1, 1),), (_ids(3, 20),)]}
    return torchao(_llama(), (_ids(2, 8),), IntxWeightOnlyConfig(torch.int4, PerGroup(32)), **options)


@case(integer=8, allowance=WHOLE_MODEL, slow=True)
def llama_int8_dynamic_with_eager_attention():
    """Attention as the model spells it, with an additive mask."""
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig

    return torchao(
        _llama(attn_implementation="eager"), _padded(2, 8), Int8DynamicActivationInt8WeightConfig()
    )


@case(integer=10, allowance=WHOLE_MODEL, slow=True)
def wav2vec2():
    """Strided and weight-normalized convolutions with group norm, over audio of any length."""
    front = {"conv_dim": (8, 8), "conv_stride": (5, 2), "conv_kernel": (10, 3), "num_conv_pos_embeddings": 8}
    model = _model("Wav2Vec2Model", "Wav2Vec2Config", num_conv_pos_embedding_groups=2, **front, **ENCODER)
    options = {"dynamic_shapes": ({1: Dim.DYNAMIC},), "other_args": [(randn(2, 333, seed=2),)]}
    return pt2e(model, (randn(2, 200),), _static(), **options)


@case(integer=8, allowance=WHOLE_MODEL, slow=True)
def whisper_encoder():
    """Two convolutions over a spectrogram, ahead of a transformer."""
    sizes = {
        "d_model": 32,
        "encoder_layers": 1,
        "decoder_layers": 1,
        "num_mel_bins": 8,
        "max_source_positions": 10,
    }
    heads = {
        "encoder_attention_heads": 4,
        "decoder_attention_heads": 4,
        "encoder_ffn_dim": 64,
        "decoder_ffn_dim": 8,
    }
    return pt2e(
        _model("WhisperModel", "WhisperConfig", **sizes, **heads).encoder, (randn(2, 8, 20),), _static()
    )


@case(allowance=FLOAT_MODEL, slow=True)
def float_bert_by_keywords():
    """A model is called by keywords and returns its own output class."""
    ids, mask = _padded(2, 12)
    return Example(
        _model("BertModel", "BertConfig", **ENCODER, **TEXT),
        kwargs={"attention_mask": mask, "input_ids": ids},
    )
