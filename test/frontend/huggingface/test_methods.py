"""One layer in each quantization method has the values that its tensors stand for, or a clear error."""

import functools
import json
import random

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

import quantir
from quantir.frontend.huggingface.activations import InputQuantizer
from quantir.frontend.huggingface.methods.packing import unpack
from test import checkpoint_writers as writers
from test.checkpoint_writers import (
    awq,
    bitsandbytes,
    fp8,
    gptq,
    modelopt,
    pack,
    write_compressed,
    write_layer,
)

METHODS = {
    "gptq": gptq,
    "gptq, symmetric": lambda: gptq(sym=True),
    "gptq, reordered": lambda: gptq(order="shuffled"),
    "gptq, 3 bits": lambda: gptq(3),
    "awq": awq,
    "weight_g_idx": lambda: writers.reordered_groups(symmetric=False),
    "nf4": bitsandbytes,
    "nf4, nested": lambda: bitsandbytes(nested=True),
    "fp4, nested, stored as floats": lambda: bitsandbytes("fp4", True, 128, torch.bfloat16),
    "block fp8": fp8,
    "block fp8, short blocks": lambda: fp8((128, 128)),
    "block fp8, static": lambda: fp8(static=True),
    "block fp8, ue8m0 in floats": lambda: fp8(exponents=torch.float32),
    "block fp8, ue8m0": lambda: fp8(exponents=torch.float8_e8m0fnu),
    "mxfp8": lambda: fp8((1, 32), exponents=torch.uint8).setting(quant_method="mxfp8", scale_fmt=None),
    "fp8 for the tensor": lambda: fp8(None),
    "fp8 with vLLM's names": lambda: fp8(None, static=True, keys=("weight_scale", "input_scale")),
    "ModelOpt FP8": lambda: modelopt("FP8"),
    "ModelOpt FP8 for each token": lambda: modelopt("FP8_PER_CHANNEL_PER_TOKEN"),
    "ModelOpt NVFP4": lambda: modelopt("NVFP4"),
    "ModelOpt NVFP4 weights": lambda: modelopt("W4A16_NVFP4"),
    "ModelOpt FP8 weights in blocks": lambda: modelopt("FP8_PB_WO"),
}
OUTPUTS, INPUTS = 136, 160


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def activations(*shape):
    """Of uneven sizes, so that taking a neighbour's scale shows."""
    return torch.randn(shape) * 2.0 ** -(torch.arange(shape[-1]) // 16 % 5)


def assert_loads(folder, method, outputs=OUTPUTS, inputs=INPUTS, edit=lambda tensors: None):
    module, values, round_input = write_layer(folder, method, outputs, inputs, edit)
    layer, x = quantir.load_checkpoint(folder, module)[0], activations(2, 3, inputs)
    torch.testing.assert_close(layer.weight, values, rtol=1e-6, atol=0)
    torch.testing.assert_close(layer(x), F.linear(round_input(x), values), rtol=0, atol=1e-5)
    assert layer.narrow_weight.codes.itemsize == 1
    return layer


def assert_compiles(layer, inputs=INPUTS):
    x, shapes = activations(2, 3, inputs), ({1: torch.export.Dim.DYNAMIC},)
    x[0, 1, :40] = 0
    torch.testing.assert_close(
        quantir.compile(layer, (x,), dynamic_shapes=shapes)(x), layer(x), rtol=0, atol=1e-5
    )


def slow_but_for(names, *quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


@pytest.mark.parametrize("name", METHODS)
def test_a_layer_has_its_values_and_rounds_its_input(name, tmp_path):
    layer, x = assert_loads(tmp_path, METHODS[name]()), activations(2, INPUTS)
    torch.save(layer, tmp_path / "layer.pt")
    assert torch.equal(torch.load(tmp_path / "layer.pt", weights_only=False)(x), layer(x))


@pytest.mark.parametrize("name", slow_but_for(METHODS, "gptq, reordered", "ModelOpt NVFP4"))
def test_a_layer_compiles(name, tmp_path):
    assert_compiles(assert_loads(tmp_path, METHODS[name]()))


# Properties


@pytest.mark.parametrize("bits", range(1, 9))
def test_codes_of_any_width_are_unpacked_from_any_word(bits):
    choose = random.Random(bits)
    for word in ["uint8", "int8", "int16", "int32", "int64"] * 4:
        codes = torch.randint(2**bits, (choose.randint(1, 4), choose.randint(1, 70)))
        assert torch.equal(unpack(pack(codes, bits, word), bits, codes.shape[1]).long(), codes)


def random_gptq(choose):
    bits, order = choose.choice([2, 3, 4, 8]), choose.choice(["sorted", "shuffled", "uneven"])
    word = "int32" if bits == 3 else choose.choice(["int8", "int16", "int32", "int64"])
    return gptq(
        bits, choose.choice([-1, 16, 32, 128]), choose.random() < 0.5, order, choose.random() < 0.5, word
    )


# A random method, and what its numbers of outputs and inputs must be multiples of.
RANDOM_METHODS = {
    "gptq": (random_gptq, 1, 1),
    "awq": (lambda choose: awq(choose.choice([-1, 16, 64])), 8, 1),
    "weight_g_idx": (
        lambda choose: writers.reordered_groups(choose.randint(2, 8), 16, choose.random() < 0.5),
        1,
        1,
    ),
    "bitsandbytes": (
        lambda choose: bitsandbytes(
            choose.choice(["nf4", "fp4"]), choose.random() < 0.5, choose.choice([64, 128])
        ),
        1,
        2,
    ),
    "fp8": (lambda choose: fp8((choose.choice([1, 8, 128]), choose.choice([16, 32, 128]))), 1, 1),
    "nvfp4": (lambda choose: modelopt("NVFP4"), 1, 16),
}


@pytest.mark.parametrize("name", RANDOM_METHODS)
def test_random_settings_and_sizes(name, tmp_path):
    choose, (method, *steps) = random.Random(0), RANDOM_METHODS[name]
    for _ in range(25):
        assert_loads(tmp_path, method(choose), *(step * choose.randint(1, 90 // step) for step in steps))


def test_groups_are_sorted_and_middle_zero_points_dropped(tmp_path):
    weight = assert_loads(tmp_path, gptq(sym=True, order="shuffled")).narrow_weight
    assert (weight.format.block, weight.codes.dtype, weight.zero_point) == ((1, 32), torch.int8, None)
    assert not hasattr(assert_loads(tmp_path, gptq()), "order")


# compressed-tensors, against that library

FP4 = {"type": "float", "num_bits": 4}
SCHEMES = {
    name: name for name in ("FP8_BLOCK", "NVFP4", "NVFP4A16", "MXFP4", "MXFP4A16", "MXFP8", "MXFP4xFP8")
} | {
    "fp4 in plain groups": {
        "input_activations": FP4 | {"strategy": "group", "group_size": 64, "dynamic": True}
    },
    "int8 in short blocks": {"weights": {"strategy": "block", "block_structure": [32, 96]}},
}


def compressed_layer(folder, name, compress=True):
    module = torch.nn.Sequential(torch.nn.Linear(256, OUTPUTS)).requires_grad_(False)
    module[0].weight.copy_(activations(OUTPUTS, 256) / 16)
    theirs = write_compressed(folder, module, SCHEMES[name], ignore=(), compress=compress)
    return quantir.load_checkpoint(folder, module), theirs


@pytest.mark.parametrize("compress", [True, False])
@pytest.mark.parametrize("name", SCHEMES)
def test_a_scheme_computes_as_compressed_tensors_does(name, compress, tmp_path):
    (ours, theirs), x = compressed_layer(tmp_path, name, compress), activations(2, 9, 256)
    x[0, 1, :140], x[0, 2] = 0, x[0, 2] * 1e-4
    torch.testing.assert_close(ours(x), theirs(x), rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", slow_but_for(SCHEMES, "MXFP4"))
def test_a_scheme_compiles(name, tmp_path):
    assert_compiles(compressed_layer(tmp_path, name)[0], 256)


def test_fp4_rounds_ties_to_even_and_saturates():
    from compressed_tensors.quantization import FP4_E2M1_DATA

    class Round(torch.nn.Module):
        def forward(self, x):
            return InputQuantizer("fp4", 1.0, bits=4)(x)

    x = torch.arange(-64, 65) / 8
    x = torch.cat([x, x.nextafter(x + 1), x.nextafter(x - 1), torch.tensor([torch.inf, -torch.inf])])
    wanted = FP4_E2M1_DATA.cast_to_fp4(x.clamp(-6, 6))
    assert torch.equal(Round()(x), wanted)
    assert torch.equal(quantir.compile(Round(), (x,))(x), wanted)


def test_a_call_of_quantize_may_leave_out_the_block_and_the_storage(tmp_path):
    """As those in older .pt2 files do."""

    class Codes(torch.nn.Module):
        def forward(self, x):
            return torch.ops.quantir.quantize(x, torch.scalar_tensor(0.5), None, -8, 7, torch.int8)

    x = torch.arange(-20, 20) / 4
    torch.export.save(torch.export.export(Codes(), (x,)), tmp_path / "codes.pt2")
    assert (2 * x).round().clamp(-8, 7).tolist() == quantir.compile(tmp_path / "codes.pt2")(x).tolist()


# Configs

AUTO_ROUND = {"autoround_version": "0.5.1", "data_type": "int", "iters": 200, "act_bits": 16, "act_sym": True}
SPELLINGS = {
    "AutoGPTQ": gptq().setting(
        damp_percent=0.01, true_sequential=True, static_groups=False, model_name_or_path=None,
        model_file_base_name="model", is_marlin_format=False,
    ),
    "optimum": gptq().setting(
        batch_size=1, block_name_to_quantize="model.layers", cache_block_outputs=True, dataset="c4",
        exllama_config={"version": 1}, model_seqlen=2048, modules_in_block_to_quantize=[["0"]],
        module_name_preceding_first_block=["model.embed_tokens"], use_cuda_fp16=False, use_exllama=True,
    ),
    "GPTQModel": gptq(v2=True).setting(
        format="gptq_v2", lm_head=False, pack_dtype="int32", meta={"quantizer": ["gptqmodel:5.0.0"]}
    ),
    "dynamic": gptq(8, 16).setting(
        bits=4, group_size=128, dynamic={"-:1": {}, "+:0": {"bits": 8, "group_size": 16}}
    ),
    "AutoRound as GPTQ": gptq().setting(**AUTO_ROUND, enable_minmax_tuning=True, scale_dtype="torch.float16"),
    "AutoRound": gptq(2).setting(
        **AUTO_ROUND, quant_method="auto-round", packing_format="auto_round:auto_gptq", bits=4,
        extra_config={"0": {"bits": 2}, "lm_head": {"bits": 16, "data_type": "float"}},
    ),
    "AutoRound, true zero points": gptq(v2=True).setting(
        quant_method="auto-round", packing_format="auto_round", checkpoint_format=None
    ),
    "AutoRound as AWQ": awq().setting(
        quant_method="auto-round", packing_format="auto_round:auto_awq", version=None
    ),
    "transformers' AWQ": awq().setting(backend="autoawq", do_fuse=False, modules_to_not_convert=["gate"]),
    "ModelOpt, mixed": modelopt("NVFP4").setting(
        quant_algo="MIXED_PRECISION", quantized_layers={"0": {"quant_algo": "NVFP4", "group_size": 16}}
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", SPELLINGS)
def test_the_keys_that_tools_write_are_read(name, tmp_path):
    assert_loads(tmp_path, SPELLINGS[name])


def test_old_gptq_layers_have_a_bias_of_zero_and_no_g_idx(tmp_path):
    def edit(tensors):
        del tensors["g_idx"]
        tensors["bias"] = torch.zeros(OUTPUTS).half()

    assert assert_loads(tmp_path, gptq(), edit=edit).bias is None


NVFP4_SUMMARY = {
    "quant_algo": "NVFP4",
    "kv_cache_quant_algo": None,
    "group_size": 16,
    "exclude_modules": ["x"],
}
OWN_FILES = {
    "quantize_config.json": (gptq(v2=True), {"bits": 4, "group_size": 32, "checkpoint_format": "gptq_v2"}),
    "quant_config.json": (awq(), {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}),
    "hf_quant_config.json": (
        modelopt("NVFP4"),
        {"producer": {"name": "modelopt"}, "quantization": NVFP4_SUMMARY},
    ),
}


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("name", OWN_FILES)
def test_a_config_may_have_a_file_of_its_own(name, named, tmp_path):
    method, config = OWN_FILES[name]
    (tmp_path / name).write_text(json.dumps(config))
    stub = {"quant_method": method.config["quant_method"]} if named else None
    assert_loads(tmp_path, writers.Method(stub, method.encode))


REFUSALS = {
    "`checkpoint_format` to 'marlin'": gptq().setting(checkpoint_format="marlin"),
    "`is_marlin_format`": gptq().setting(is_marlin_format=True),
    "`bits` to 5": gptq().setting(bits=5),
    "`rotation`": gptq().setting(rotation="hadamard"),
    "`adapter`": gptq().setting(dynamic={"+:0": {"adapter": {"rank": 8}}}),
    "`act_bits` to 8": gptq().setting(act_bits=8),
    "`version` to 'gemv'": awq().setting(version="gemv"),
    "'llm-awq'": awq().setting(backend="llm-awq"),
    "LLM.int8": writers.Method({"quant_method": "bitsandbytes", "load_in_8bit": True}, gptq().encode),
    "`fmt` to 'e5m2'": fp8().setting(fmt="e5m2"),
    "'W4A8_AWQ'": modelopt("FP8").setting(quant_algo="W4A8_AWQ"),
    "`kv_cache_quant_algo` to 'NVFP4'": modelopt("FP8").setting(kv_cache_quant_algo="NVFP4"),
    "has no attention": modelopt("FP8").setting(kv_cache_quant_algo="FP8"),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_is_not_applied_is_refused_by_name(message, tmp_path):
    with pytest.raises(quantir.UnsupportedError, match=message):
        assert_loads(tmp_path, REFUSALS[message], 32, 32)


# Damage

STATE = "weight.quant_state.bitsandbytes__nf4"


@pytest.mark.parametrize("name", METHODS)
def test_a_tensor_of_another_shape_or_dtype_is_invalid_and_a_stray_one_refused(name, tmp_path):
    method = METHODS[name]()
    module, *_ = write_layer(tmp_path, method, 32, 64)
    stored = {f"0.{key}": each.contiguous() for key, each in method.encode(torch.randn(32, 64))[0].items()}

    def assert_refused(error, message, changes):
        save_file(stored | changes, tmp_path / "model.safetensors")
        with pytest.raises(error, match=message):
            quantir.load_checkpoint(tmp_path, module)

    assert_refused(quantir.UnsupportedError, "`0.pre_quant_scale`", {"0.pre_quant_scale": torch.ones(64)})
    for key, tensor in stored.items():
        flat = tensor.flatten()
        for damaged in (torch.cat([flat, flat]), flat[:0], torch.ones(tensor.shape, dtype=torch.bool)):
            if not (damaged.nbytes == tensor.nbytes and "bitsandbytes" in method.config["quant_method"]):
                assert_refused(quantir.InvalidModelError, r"`0\.", {key: damaged})
    for key in list(stored):
        if not key.endswith(("g_idx", "weight_shape")):
            tensor = stored.pop(key)
            assert_refused(quantir.InvalidModelError, r"`0\.", {})
            stored[key] = tensor


@pytest.mark.parametrize("group", [-2, 5])
@pytest.mark.parametrize(("method", "key"), [(gptq(), "g_idx"), (writers.reordered_groups(), "weight_g_idx")])
def test_a_group_out_of_range_is_invalid(method, key, group, tmp_path):
    with pytest.raises(quantir.InvalidModelError, match=f"`0.{key}` names the group {group}"):
        assert_loads(tmp_path, method, edit=lambda tensors: tensors[key][7].fill_(group))


def test_a_reordered_layer_needs_its_groups(tmp_path):
    for method, key in ((gptq(order="shuffled"), "g_idx"), (writers.reordered_groups(), "weight_g_idx")):
        with pytest.raises(quantir.InvalidModelError, match=f"has no `0.{key}`"):
            assert_loads(tmp_path, method, edit=lambda tensors, key=key: tensors.pop(key))


JUNK = [-3, 0, 2**70, 1e300, 0.5, True, "x", "(", [0], [1, 2, 3], [[]], {"(": 1}, {"x": {"bits": []}}]


@pytest.mark.parametrize("name", [*SPELLINGS, "block fp8", "nf4", "weight_g_idx"])
def test_junk_in_a_config_raises_only_our_errors(name, tmp_path):
    method, refused = SPELLINGS.get(name) or METHODS[name](), 0
    module, *_ = write_layer(tmp_path, method, 32, 64)
    for key in method.config:
        for junk in JUNK:
            (tmp_path / "config.json").write_text(
                json.dumps({"quantization_config": method.config | {key: junk}})
            )
            try:
                quantir.load_checkpoint(tmp_path, module)
            except (quantir.InvalidModelError, quantir.UnsupportedError):
                refused += 1
    assert refused >= len(JUNK)


@pytest.mark.parametrize(
    "key", ["quant_type", "blocksize", "shape", "nested_blocksize", "nested_dtype", "nested_offset"]
)
def test_junk_in_the_state_of_bitsandbytes_is_refused(key, tmp_path):
    def edit(junk, tensors):
        state = json.loads(bytes(tensors[STATE].tolist())) | {key: junk}
        tensors[STATE] = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)

    for junk in ("x", None, [3], 1e300):
        with pytest.raises((quantir.InvalidModelError, quantir.UnsupportedError), match=r"`0\.weight"):
            assert_loads(tmp_path, bitsandbytes(nested=True), 8, 64, functools.partial(edit, junk))
