"""Each key and tensor of a checkpoint is applied as transformers applies it, or is refused by name."""

import json
import shutil

import pytest
import torch
import transformers

import quantir
from test.llm.helpers import ARCHITECTURES, read_with_transformers, tiny_model
from test.quantizer.models import decibels, edit_config, edit_weights, token_ids

FP8 = torch.float8_e4m3fn
TEXT = token_ids(2, 9)
UP = "model.layers.0.mlp.up_proj"
INT8 = {"type": "int", "num_bits": 8, "symmetric": True}
PER_TOKEN = INT8 | {"strategy": "token", "dynamic": True}
PER_CHANNEL = INT8 | {"strategy": "channel"}


def logits(model):
    return model(input_ids=TEXT).logits


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("float"), tiny_model("llama", num_hidden_layers=1)
    model.save_pretrained(folder)
    return folder, logits(model)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "model")


def write(folder, scheme, convert=lambda weight: {"weight": weight}, **keys):
    """Replace the weight of each projection by the tensors that `convert` makes of it."""

    def edit(tensors):
        for name in [name for name in sorted(tensors) if name.endswith("_proj.weight")]:
            parts = convert(tensors.pop(name))
            tensors |= {name.removesuffix("weight") + key: part.clone() for key, part in parts.items()}

    config = {
        "quant_method": "compressed-tensors",
        "quantization_status": "frozen",
        "format": "dense",
        "config_groups": {"group_0": {"targets": ["Linear"]} | scheme},
        "ignore": ["lm_head"],
    } | keys
    edit_weights(folder, edit)
    edit_config(folder, quantization_config=config)


def int8_codes(weight):
    scale = weight.abs().amax(1, keepdim=True) / 127
    return {"weight": (weight / scale).round().to(torch.int8), "weight_scale": scale}


def write_int8(folder, weights=PER_CHANNEL, convert=int8_codes, **keys):
    keys = {"quantization_status": "compressed", "format": "int-quantized"} | keys
    write(folder, {"weights": weights, "input_activations": PER_TOKEN}, convert, **keys)


def fp8_codes_with_zero_points(weight):
    scale = weight.abs().amax(1, keepdim=True) / 256
    zero_point = torch.randint(-128, 128, scale.shape).to(FP8)
    codes = (weight / scale + zero_point.float()).to(FP8)
    return {"weight": codes, "weight_scale": scale, "weight_zero_point": zero_point}


def stored(**tensors):
    return lambda weight: {"weight": weight} | tensors


# The keywords of `write`.
SCHEMES = {
    "inputs alone": {"scheme": {"input_activations": PER_TOKEN}},
    "outputs alone": {"scheme": {"output_activations": PER_TOKEN}},
    "fp8 inputs": {"scheme": {"input_activations": PER_TOKEN | {"type": "float"}}},
    "4-bit inputs": {"scheme": {"input_activations": PER_TOKEN | {"num_bits": 4}}},
    "dynamic zero points": {"scheme": {"input_activations": PER_TOKEN | {"symmetric": False}}},
    "inputs in groups": {
        "scheme": {"input_activations": PER_TOKEN | {"strategy": "group", "group_size": 16}}
    },
    "static inputs": {
        "scheme": {"input_activations": INT8 | {"symmetric": False}},
        "convert": stored(
            input_scale=torch.tensor([0.1]), input_zero_point=torch.tensor([-9], dtype=torch.int8)
        ),
    },
    "fp8 input zero points": {
        "scheme": {"input_activations": INT8 | {"type": "float", "symmetric": False}},
        "convert": stored(input_scale=torch.tensor([0.1]), input_zero_point=torch.tensor([24.0]).to(FP8)),
    },
    "weights yet to be rounded": {
        "scheme": {"weights": PER_CHANNEL},
        "convert": lambda weight: (
            int8_codes(weight) | {"weight": weight, "weight_zero_point": torch.zeros(len(weight), 1).char()}
        ),
    },
    "fp8 weight zero points": {
        "scheme": {
            "weights": PER_CHANNEL | {"type": "float", "symmetric": False},
            "format": "float-quantized",
        },
        "convert": fp8_codes_with_zero_points,
        "quantization_status": "compressed",
        "format": "float-quantized",
    },
}


@pytest.mark.parametrize("name", SCHEMES)
def test_a_scheme_gives_the_logits_of_transformers(name, folder, original):
    write(folder, **SCHEMES[name])
    theirs = logits(read_with_transformers(folder))
    assert decibels(theirs, original[1]) < 60
    torch.testing.assert_close(logits(quantir.load_checkpoint(folder)), theirs, rtol=0, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", SCHEMES)
def test_a_scheme_compiles_to_the_layer_of_transformers(name, folder):
    write(folder, **SCHEMES[name])
    theirs, x = read_with_transformers(folder), torch.randn(2, 5, 32)
    logits(theirs)  # The first call unpacks its weights.
    shapes = ({1: torch.export.Dim.DYNAMIC},)
    ours = quantir.compile(quantir.load_checkpoint(folder).get_submodule(UP), (x,), dynamic_shapes=shapes)
    torch.testing.assert_close(ours(x), theirs.get_submodule(UP)(x), rtol=0, atol=1e-5)


def with_zeros(weight):
    zeros = {"weight_zero_point": torch.zeros(len(weight), 1, dtype=torch.int8)}
    return int8_codes(weight) | zeros


# What releases of llm-compressor write for one and the same model. These are the keywords of `write_int8`.
SPELLINGS = {
    "codes called frozen": {"quantization_status": "frozen", "global_compression_ratio": 1.2},
    "written by AutoRound": {"provider": "auto-round"},
    "empty features": {
        "kv_cache_scheme": None,
        "sparsity_config": {},
        "transform_config": {},
        "version": "0.9",
    },
    "no transforms": {"transform_config": {"config_groups": {}}},
    "dense sparsity": {"sparsity_config": {"format": "dense", "sparsity_structure": "2:4", "targets": []}},
    "the first name": {"quant_method": "sparseml", "format": "naive-quantized"},
    "calibration": {
        "weights": PER_CHANNEL
        | {"observer": "mse", "observer_kwargs": {"grid": 9}, "actorder": "static", "group_size": -1}
        | {"block_structure": None, "scale_dtype": None, "zp_dtype": None, "dynamic": False}
    },
    "zero points of zero": {"convert": with_zeros},
    "flat scales": {"convert": lambda weight: {k: v.squeeze(1) for k, v in int8_codes(weight).items()}},
}


@pytest.fixture(scope="module")
def int8_logits(original, tmp_path_factory):
    folder = shutil.copytree(original[0], tmp_path_factory.mktemp("int8") / "model")
    write_int8(folder)
    return logits(read_with_transformers(folder))


@pytest.mark.parametrize("name", SPELLINGS)
def test_keys_that_change_nothing_are_accepted(name, folder, int8_logits):
    write_int8(folder, **SPELLINGS[name])
    torch.testing.assert_close(logits(quantir.load_checkpoint(folder)), int8_logits, rtol=0, atol=1e-5)


@pytest.mark.parametrize("nested", [False, True])
def test_the_scheme_is_found_under_its_former_key(nested, folder, int8_logits):
    write_int8(folder)
    scheme = json.loads((folder / "config.json").read_text())["quantization_config"]
    scheme = {"quantization_config": scheme, "sparsity_config": None} if nested else scheme
    edit_config(folder, quantization_config=None, compression_config=scheme)
    torch.testing.assert_close(logits(quantir.load_checkpoint(folder)), int8_logits, rtol=0, atol=1e-5)


def test_layers_are_ignored_under_the_names_that_they_are_stored_with(folder):
    write_int8(folder, ignore=["lm_head", "re:layers.0.mlp.up"])

    def edit(tensors):
        tensors[f"{UP}.weight"] = tensors[f"{UP}.weight"] * tensors.pop(f"{UP}.weight_scale")
        for name in list(tensors):
            tensors[name.removeprefix("model.")] = tensors.pop(name)

    edit_weights(folder, edit)
    assert type(quantir.load_checkpoint(folder).get_submodule(UP)) is torch.nn.Linear


def also(**tensors):
    return {"convert": lambda weight: int8_codes(weight) | tensors}


def group(**scheme):
    return {"config_groups": {"int8": {"targets": ["Linear"], "weights": PER_CHANNEL}, "other": scheme}}


REFUSALS = {
    "hqq": {"quant_method": "hqq"},
    "marlin-24": {"format": "marlin-24"},
    "`kv_cache_scheme` have a stored scale for each channel": {"kv_cache_scheme": PER_CHANNEL},
    "`sparsity_config`": {"sparsity_config": {"format": "sparse-24-bitmask"}},
    "`transform_config`": {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}},
    "`novelty`": {"novelty": 1},
    "`rounding`": {"weights": PER_CHANNEL | {"rounding": "floor"}},
    "`actorder`": {"weights": PER_CHANNEL | {"actorder": "group"}},
    "with 16 bits": {"weights": PER_CHANNEL | {"num_bits": 16}},
    "quantized LlamaAttention": group(targets=["LlamaAttention"], input_activations=PER_TOKEN),
    "weight_g_idx`": also(weight_g_idx=torch.zeros(32, dtype=torch.int32)),
    "weight_global_scale`": also(weight_global_scale=torch.ones(1)),
    "input_scale`": also(input_scale=torch.ones(1)),
    "output_scale`": also(output_scale=torch.ones(1)),
    "bias`": also(bias=torch.ones(32)),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_would_go_unread_is_refused_by_name(message, folder):
    write_int8(folder, **REFUSALS[message])
    with pytest.raises(quantir.UnsupportedError, match=message):
        quantir.load_checkpoint(folder)


CONTRADICTIONS = {
    "is not zero, but its scheme is `symmetric`": also(weight_zero_point=torch.ones(1)),
    r"no `lm_head\.weight_scale`": {"ignore": []},
    "has no scale or no scheme": {"ignore": ["lm_head", UP]},
}


@pytest.mark.parametrize("message", CONTRADICTIONS)
def test_tensors_that_contradict_the_scheme_are_invalid(message, folder):
    write_int8(folder, **CONTRADICTIONS[message])
    with pytest.raises(quantir.InvalidModelError, match=message):
        quantir.load_checkpoint(folder)


def test_layers_that_the_configuration_leaves_out_are_refused(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    edit_config(tmp_path, num_hidden_layers=1)
    for read in (quantir.load_checkpoint, lambda folder: quantir.quantize(folder, "int4")):
        with pytest.raises(quantir.UnsupportedError, match=r"`model\.layers\.1\."):
            read(tmp_path)


def test_a_configuration_that_names_other_weights_is_refused(folder):
    edit_config(folder, transformers_weights="tuned.safetensors")
    with pytest.raises(quantir.UnsupportedError, match="`transformers_weights`"):
        quantir.load_checkpoint(folder)


def test_an_adapter_beside_the_weights_is_refused(folder):
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(quantir.UnsupportedError, match="PEFT adapter"):
        quantir.load_checkpoint(folder)


def test_the_heads_of_other_tasks_and_former_buffers_are_passed_over(tmp_path):
    model = tiny_model("bert", transformers.AutoModelForPreTraining)
    model.save_pretrained(tmp_path)
    edit_config(tmp_path, architectures=["BertForMaskedLM"])
    edit_weights(
        tmp_path, lambda tensors: tensors.update({"bert.embeddings.position_ids": torch.arange(320)[None]})
    )
    torch.testing.assert_close(logits(quantir.load_checkpoint(tmp_path)), model(TEXT).prediction_logits)


@pytest.mark.parametrize(
    ("model_type", "keys"), [("gemma2", ARCHITECTURES["gemma2"]), ("llama", {"is_causal": False})]
)
def test_keys_of_the_attention_are_applied(model_type, keys, tmp_path):
    model = tiny_model(model_type, **keys)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(logits(quantir.load_checkpoint(tmp_path)), logits(model), rtol=0, atol=1e-4)


def test_a_bfloat16_checkpoint_with_fused_queries_keys_and_values_loads(tmp_path):
    model = tiny_model("molmo2_text", transformers.AutoModel)
    model.bfloat16().save_pretrained(tmp_path)
    theirs = read_with_transformers(tmp_path, type(model))(TEXT)[0]
    torch.testing.assert_close(quantir.load_checkpoint(tmp_path)(TEXT)[0], theirs, rtol=0, atol=1e-5)
