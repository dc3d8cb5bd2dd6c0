"""What Triton makes of the kernels for GPUs that are absent."""

import functools
import re

import pytest
import torch
import torch.nn.functional as F

import quantir
from benchmarks.portable import models, quantized
from e2e_tests.builders import I8, U8, dq, ints, q, randn
from e2e_tests.configs.triton import TARGETS
from e2e_tests.random_weights import random_linear
from quantir.arithmetic.formats import FORMATS
from quantir.backends.triton.assembly import assemble
from quantir.cli.main import main
from quantir.runtime.triton.targets import TARGETS as EVERY_TARGET
from test.backends.triton.programs import build

slow = pytest.mark.slow
_INT8 = {
    "sm_80": r"mma\.sync\S+s32\.s8\.s8",
    "sm_90": r"wgmma\.mma_async\S+s32\.s8\.s8",
    "gfx942": r"v_mfma_i32_\w+_i8",
}
_FP8 = {
    "sm_89": r"mma\.sync\S+e4m3\.e4m3",
    "sm_90": r"wgmma\.mma_async\S+e4m3\.e4m3",
    "gfx942": r"v_mfma_f32_\w+_fp8_fp8",
}
_HALF = {"sm_80": r"mma\.sync\S+f16\.f16", "sm_90": r"mma\S+f16\.f16", "gfx942": r"v_mfma_f32_\w+_f16"}


def fitting(compiled, **options):
    """The kernels, none of which spills or asks for more than the target has."""
    target, kernels = EVERY_TARGET[compiled.program.target], assemble(compiled.program, **options)
    for each in kernels:
        assert each.shared_bytes <= target.shared_bytes, each.kernel
        assert each.registers <= (255 if target.is_nvidia else 512), each.kernel
        assert options or not each.spilled_bytes, each.kernel
    return kernels


def of_kind(kernels, kind):
    texts = [each.text for each in kernels if each.kernel.startswith(kind)]
    assert texts
    return texts


def layer(target):
    weight = ints(I8, 256, 256)
    return build(
        lambda x: q(F.linear(dq(x, 0.1, 0), dq(weight, 0.1, 0)).relu(), 0.3, 1, U8),
        ints(I8, 4096, 256),
        target=target,
    )


@pytest.mark.parametrize(
    "target", ["sm_90", *(pytest.param(each, marks=slow) for each in ("sm_80", "gfx942"))]
)
def test_a_quantized_layer_is_one_kernel_on_integer_matrix_instructions(target):
    (kernel,) = fitting(layer(target))
    assert re.search(_INT8[target], kernel.text)


@slow
@pytest.mark.parametrize("target", EVERY_TARGET)
def test_every_tile_fits_every_target(target):
    assert len(fitting(layer(target), every_tile=True)) > 1


@slow
@pytest.mark.parametrize("target", _FP8)
def test_float8_runs_on_float8_instructions(target):
    model = models.Matmul(512, torch.float8_e4m3fn)
    compiled = quantir.compile(model, (model.codes,), backend="triton", target=target, cache=False)
    assert re.search(_FP8[target], *of_kind(fitting(compiled), "dot"))


@slow
def test_arithmetic_is_neither_contracted_nor_approximate():
    compiled = build(lambda x, s: ((x / s).round() * s + x).sqrt(), randn(1024), randn(1024), target="sm_80")
    (kernel,) = assemble(compiled.program)
    floats = set(re.findall(r"\b(?:add|mul|fma|div|sqrt|rcp)\S*\.f32", kernel.text))
    assert floats == {"div.rn.f32", "mul.rn.f32", "add.rn.f32", "sqrt.rn.f32"}


@slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", ["Q4_K", "Q5_K", "Q6_K", "GPTQ", "NF4, nested", "NVFP4"])
def test_weights_are_widened_within_the_registers(name, target):
    linear = random_linear(FORMATS[name], (512, 2048))
    for x in (randn(1, 2048), randn(256, 2048)):
        (kernel,) = assemble(
            quantir.compile(linear, (x,), backend="triton", target=target, cache=False).program
        )
        # ptxas gives up two words sooner than pass 128 registers, where fewer warps would fit.
        assert kernel.spilled_bytes <= (8 if kernel.registers == 128 else 0)
        assert kernel.shared_bytes <= EVERY_TARGET[target].shared_bytes


@functools.lru_cache(1)
def _lowered(name):
    workload = next(each for each in models.FULL if each.name == name)
    return quantized.quantized(workload, workload.batch), workload.inputs(workload.batch)


@slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", ["resnet50", "minilm"])
def test_whole_int8_models(name, target):
    compiled = quantir.compile(*_lowered(name), backend="triton", target=target, cache=False)
    assert {each.kernel for each in compiled.report()} <= {"int8 dot", "fused-attention"}
    dots = of_kind(fitting(compiled), "dot")
    assert all(re.search(f"{_INT8[target]}|{_INT8['sm_80']}", text) for text in dots)


@slow
@pytest.mark.parametrize("target", TARGETS)
def test_a_four_bit_llama_of_any_length(target):
    from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
    }
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=2048, use_cache=False))
    quantize_(model.eval().half(), IntxWeightOnlyConfig(torch.int4, PerGroup(32)))
    ids, shapes = torch.zeros(1, 8, dtype=torch.int64), ({1: torch.export.Dim("tokens")},)
    compiled = quantir.compile(
        model, (ids,), dynamic_shapes=shapes, backend="triton", target=target, cache=False
    )
    kernels = fitting(compiled)
    assert all(re.search(_HALF[target], text) for text in of_kind(kernels, "dot"))
    assert of_kind(kernels, "attention")


def test_the_command_prints_each_form(tmp_path, capsys):
    (source := tmp_path / "double.mlir").write_text("""
    func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
      %y = linalg.add ins(%x, %x : tensor<4xf32>, tensor<4xf32>) outs(%x : tensor<4xf32>) -> tensor<4xf32>
      return %y : tensor<4xf32>
    }""")
    for form, expected in {"loops": "kernel t0", "source": "tl.store", "assembly": "amdgcn"}.items():
        assert main(["compile", str(source), "--backend=triton", "--target=gfx942", f"--emit={form}"]) == 0
        assert expected in capsys.readouterr().out
