"""Weights in blocks times int8 activations in blocks, and rows whose bits do not depend on their company."""

import dataclasses
import functools
from contextlib import closing

import numpy as np
import pytest
import torch
from torch import nn

from e2e_tests.random_weights import random_parts
from quantir import pipeline
from quantir.api.sources import open_source
from quantir.arithmetic.formats import FORMATS, WeightFormat
from quantir.backends.cpu import CpuOptions, ProgramBuilder, compile_module
from quantir.backends.cpu.compiler import emit_assembly
from quantir.frontend.huggingface.activations import BLOCK_INT8, InputQuantizer
from quantir.frontend.huggingface.layers import QuantizedLinear
from quantir.frontend.huggingface.weights import NarrowWeight
from quantir.runtime.cpu import CpuExecutable, Guard
from quantir.runtime.targets import TARGETS, find_target, runs_here
from test.backends.test_stacks import Stacked
from test.backends.test_weight_formats import assert_narrow
from test.weight_formats import random_weight

SHAPE = (44, 512)
ON_INTEGERS = (
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
    *("GPTQ", "AWQ", "int4", "int8"),
)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def lowered(model, x, most):
    shapes = most and ({0: torch.export.Dim("rows", min=1, max=most)},)
    imported = open_source(model, (x,), None, shapes).import_model()
    return pipeline.lower(imported), imported.signature


def options_for(target, threads):
    return CpuOptions(target, threads, isolate_buffers=True, emulate=not runs_here(find_target(target)))


class Built:
    """A model of up to `most` rows, which runs between guard pages."""

    def __init__(self, model, x, most=None, target="x86-64-v3", threads=2):
        module, signature = lowered(model, x, most)
        self.program = compile_module(module, signature, options_for(target, threads))
        self._executable = CpuExecutable(self.program, signature, Guard.AFTER)

    def __call__(self, x, threads=2):
        return self._executable.run([x.numpy()], threads)[0]


def activations(rows, columns=SHAPE[1]):
    """The blocks differ in size, and one is all zeros."""
    generator = torch.Generator().manual_seed(0)
    sizes = torch.rand(rows, columns // 32, generator=generator).repeat_interleave(32, 1) * 10
    sizes[0, :32] = 0
    return torch.randn(rows, columns, generator=generator) * sizes


def assert_multiplies(built, x, values, quantizer=BLOCK_INT8):
    rounded = quantizer(x).double().numpy()
    assert (np.abs(built(x) - rounded @ values.T) <= 1e-6 * (np.abs(rounded) @ np.abs(values.T))).all()


def test_the_blocks_are_those_of_q8_0_with_a_scale_that_is_not_rounded():
    x = activations(64)
    blocks = x.numpy().reshape(-1, 32)[1:]
    scale = np.abs(blocks).max(1, keepdims=True) / np.float32(127)
    np.testing.assert_array_equal(BLOCK_INT8(x).reshape(-1, 32)[1:], np.rint(blocks / scale) * scale)


@pytest.mark.parametrize(
    "name", [name if name in ("Q4_0", "Q4_K", "Q6_K", "Q8_0", "IQ4_NL") else slow(name) for name in FORMATS]
)
def test_each_format_is_multiplied_and_stays_narrow(name):
    weight, values = random_weight(FORMATS[name], (160, 512))
    built = Built(QuantizedLinear(weight, None, BLOCK_INT8), x := activations(71), most=256)
    for rows in (1, 2, 5, 71):
        assert_multiplies(built, x[:rows], values)
    (report,) = built.program.contractions
    assert report.integer == (name in ON_INTEGERS) == (not report.why)
    assert_narrow(built, FORMATS[name], values)


@pytest.mark.parametrize(
    ("target", "name"),
    [
        (target, name) if (target, name) in quick else slow(target, name)
        for quick in [{("x86-64-v4-vnni", "Q8_0"), ("armv8-dotprod", "Q5_K"), ("x86-64-v2", "GPTQ")}]
        for target in [*TARGETS, "portable"]
        for name in ("Q4_0", "Q3_K", "Q5_K", "Q8_0", "GPTQ")
    ],
)
def test_every_cpu_level_keeps_one_copy_for_few_rows_and_many(target, name):
    weight, values = random_weight(FORMATS[name], SHAPE)
    layer, x = QuantizedLinear(weight, None, BLOCK_INT8), activations(21)
    few, (module, signature) = lowered(layer, x[:9], 16), lowered(layer, x, 256)
    many = module, dataclasses.replace(signature, name="many")
    with closing(ProgramBuilder(options_for(target, 3))) as builder:
        builder.add(*few)
        builder.add(*many)
        program = builder.finish()
    for (_, signature), rows in ((few, 9), (many, 21)):
        executable = CpuExecutable(program, signature, Guard.AFTER)
        assert_multiplies(lambda x, run=executable.run: run([x.numpy()], 2)[0], x[:rows], values)
    assert program.weights.size * 8 < 1.25 * values.size * FORMATS[name].bits_per_weight
    assert {each.integer for each in program.contractions} == {target in TARGETS}


@pytest.mark.parametrize("name", ["Q4_K", *map(slow, ("Q4_0", "Q5_0", "Q6_K", "Q8_0"))])
def test_smmla_takes_a_prompt_and_sdot_a_lone_row_with_the_same_bits(name):
    weight, values = random_weight(FORMATS[name], SHAPE)
    layer, x = QuantizedLinear(weight, None, BLOCK_INT8), activations(71)
    module, signature = lowered(layer, x, 256)
    assembly = emit_assembly(module, signature, CpuOptions("armv8-i8mm"))
    assert "smmla" in assembly and "sdot" in assembly
    built = Built(layer, x, 256, "armv8-i8mm")
    assert "neon-smmla-blocks" in built.program.contractions[0].kernel
    assert_multiplies(built, x, values)
    np.testing.assert_array_equal(built(x[37:38]), built(x)[37:38])


@pytest.mark.parametrize(
    ("bits", "storage"),
    [
        (4, "i8"),
        (5, "u8"),
        (6, "i8"),
        (8, "i8"),
        *(slow(*each) for each in [(2, "u8"), (7, "u8"), (8, "u8")]),
    ],
)
def test_the_largest_codes_neither_saturate_nor_wrap(bits, storage):
    """With scales of 2, every sum is a whole number that float32 holds."""
    format = WeightFormat(bits, storage, (1, 32), "float16")
    parts = random_parts(format, (16, 64), torch.Generator().manual_seed(0))
    parts["codes"][0], parts["codes"][1], parts["scale"][:] = *format.code_range, 2
    x = torch.tensor([[127.0] * 64, [-127.0] * 64, [127.0, -127.0] * 32])
    built = Built(QuantizedLinear(NarrowWeight.of(format, parts), None, BLOCK_INT8), x)
    assert built.program.contractions[0].integer
    np.testing.assert_array_equal(built(x), 2 * x.double() @ parts["codes"].double().T)


@pytest.mark.parametrize(
    ("name", "quantizer", "integer"),
    [
        ("Q4_K", InputQuantizer("int8", group_size=32), True),
        slow("int4", dataclasses.replace(BLOCK_INT8, group_size=128), True),
        slow("Q8_0", dataclasses.replace(BLOCK_INT8, group_size=16), True),
        slow("Q4_K", dataclasses.replace(BLOCK_INT8, group_size=8), False),
        slow("Q4_K", InputQuantizer("int8", group_size=32, symmetric=False), False),
    ],
)
def test_other_blocks_of_activations(name, quantizer, integer):
    weight, values = random_weight(FORMATS[name], SHAPE)
    built = Built(QuantizedLinear(weight, None, quantizer), x := activations(6))
    assert_multiplies(built, x, values, quantizer)
    assert built.program.contractions[0].integer == integer


def test_a_stack_of_weights_runs_on_integers():
    weights = [random_weight(FORMATS["Q4_K"], SHAPE, seed) for seed in range(3)]
    model = Stacked([QuantizedLinear(weight, None, BLOCK_INT8) for weight, _ in weights])
    built = Built(model, x := activations(5), target=None)
    assert built.program.contractions[0].integer == (find_target(None).name in TARGETS)
    for number, (_, values) in enumerate(weights):
        assert_multiplies(lambda x, number=number: built(x)[number], x, values)


def test_the_special_instructions_are_in_the_assembly():
    layer = QuantizedLinear(random_weight(FORMATS["Q8_0"], (16, 64))[0], None, BLOCK_INT8)
    for target, wanted in {
        "x86-64-v4-vnni": "vpdpbusd",
        "x86-64-v4": "vpmaddubsw",
        "armv8": "sadalp",
        "armv8-dotprod": "sdot",
    }.items():
        assert wanted in emit_assembly(*lowered(layer, activations(1, 64), None), CpuOptions(target))


class Layer(nn.Module):
    """What a transformer's layer does to each row. Float kernels cut the longer sum into chunks."""

    def __init__(self, linear):
        super().__init__()
        self.first, self.second = nn.RMSNorm(256), nn.LayerNorm(256)
        self.mix, self.down = linear((256, 256), 0), linear((256, 1280), 1)
        self.gate, self.up = linear((1280, 256), 2), linear((1280, 256), 3)

    def forward(self, x):
        x = x + self.mix(self.first(x)).softmax(-1)
        hidden = self.second(x)
        return x + self.down(nn.functional.silu(self.gate(hidden)) * self.up(hidden))


def linear_of(name, quantizer, shape, seed):
    if name in FORMATS:
        return QuantizedLinear(random_weight(FORMATS[name], shape, seed)[0], None, quantizer)
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(seed)) / 16
    return QuantizedLinear(NarrowWeight(weight.to(getattr(torch, name))), None, quantizer)


@pytest.mark.parametrize(
    ("name", "quantizer", "target"),
    [
        ("Q4_0", BLOCK_INT8, None),
        ("Q4_K", None, None),
        ("float32", None, None),
        *(slow(name, None, None) for name in ("Q8_0", "Q6_K", "GPTQ", "NF4", "NVFP4", "FP8", "bfloat16")),
        *(slow(name, BLOCK_INT8, None) for name in ("Q8_0", "Q6_K", "Q5_K", "IQ4_XS", "float16")),
        *(slow(name, InputQuantizer("int8"), None) for name in ("int8", "int4")),
        *(slow("Q4_K", each, target) for each in (None, BLOCK_INT8) for target in TARGETS),
    ],
)
def test_a_row_has_the_same_bits_in_any_company(name, quantizer, target):
    model, x = Layer(functools.partial(linear_of, name, quantizer)), activations(16, 256)[:, None]
    one, other = (Built(model, x, 16, target, threads) for threads in (1, 7))
    alone = np.concatenate([one(row[None], threads=1) for row in x])
    with torch.no_grad():
        wanted = model(x).numpy()
    # A code that rounds the other way moves a result by far more than float32's error.
    assert np.linalg.norm(alone - wanted) <= (1e-2 if quantizer else 1e-5) * np.linalg.norm(wanted)
    for rows in range(1, 17):
        chosen = np.random.default_rng(rows).permutation(16)[:rows]
        for built in (one, other):
            np.testing.assert_array_equal(built(x[chosen], threads=1 + rows % 3), alone[chosen])
    spoiled = x[:3].clone()
    spoiled[0], spoiled[2, 0, 0] = torch.nan, torch.inf
    np.testing.assert_array_equal(one(spoiled)[1], alone[1])
    assert np.isnan(one(spoiled)[[0, 2]]).all()
