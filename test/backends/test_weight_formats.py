"""Each weight format gives the values that it stands for, and stays about as small as in its file."""

import numpy as np
import pytest
import torch

import quantir
from e2e_tests.configs.checked_memory import checked_memory
from quantir import pipeline
from quantir.api.compiled import Compiled
from quantir.api.sources import open_source
from quantir.arithmetic.formats import FORMATS, WeightFormat
from quantir.backends.cpu import CpuOptions, compile_module
from quantir.frontend.huggingface.layers import QuantizedEmbedding, QuantizedLinear
from quantir.runtime.targets import TARGETS, find_target, runs_here
from test.weight_formats import random_weight

# One of each kind of widening runs by default.
QUICK = ("Q3_K", "Q4_K", "GPTQ", "IQ4_XS", "NF4, nested", "NVFP4", "Block FP8")
SHAPE = (160, 512)


def cases(names=FORMATS):
    return [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in names]


def assert_multiplies(compiled, x, values):
    wanted, size = x.double().numpy() @ values.T, x.abs().numpy() @ np.abs(values.T)
    assert (np.abs(compiled(x).numpy() - wanted) <= 1e-6 * size).all()


def assert_narrow(compiled, format, values):
    """A nested scale fills a byte, and a table of 256 values takes 1 KB."""
    assert (compiled.program.weights.size - 2048) * 8 / values.size <= format.bits_per_weight + 0.5


def activations(rows, columns):
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", FORMATS)
def test_eager_mode_gives_the_values(name):
    weight, values = random_weight(FORMATS[name], SHAPE)
    np.testing.assert_array_equal(weight(), values)
    np.testing.assert_array_equal(weight(torch.tensor([[159, 0]])), values[[[159, 0]]])


@pytest.mark.parametrize("name", cases())
def test_one_row_is_multiplied_by_narrow_weights(name):
    weight, values = random_weight(FORMATS[name], SHAPE)
    compiled = quantir.compile(QuantizedLinear(weight, None, None), (x := activations(1, 512),), cache=False)
    assert_multiplies(compiled, x, values)
    assert_narrow(compiled, FORMATS[name], values)


@pytest.mark.parametrize("name", cases())
def test_many_rows_meet_the_exact_values(name):
    weight, values = random_weight(FORMATS[name], SHAPE)
    compiled = quantir.compile(QuantizedLinear(weight, None, None), (torch.eye(512),), cache=False)
    np.testing.assert_array_equal(compiled(torch.eye(512)).T, values)
    assert_narrow(compiled, FORMATS[name], values)


@pytest.mark.parametrize("name", cases(name for name, format in FORMATS.items() if not format.flat))
def test_an_embedding_stays_narrow(name):
    weight, values = random_weight(FORMATS[name], SHAPE)
    rows = torch.tensor([159, 0, 7])
    compiled = quantir.compile(QuantizedEmbedding(torch.nn.Embedding(*SHAPE), weight), (rows,), cache=False)
    np.testing.assert_array_equal(compiled(rows), values[rows])
    assert_narrow(compiled, FORMATS[name], values)


@pytest.mark.parametrize("rows", [1, pytest.param(20, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", cases())
def test_triton_multiplies_by_narrow_weights(name, rows, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    weight, values = random_weight(FORMATS[name], (48, 512))
    layer, x = QuantizedLinear(weight, None, None), activations(rows, 512)
    compiled = quantir.compile(layer, (x,), backend="triton", target="sm_90", cache=False)
    with checked_memory():
        assert_multiplies(compiled, x, values)
    assert_narrow(compiled, FORMATS[name], values)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("name", QUICK)
@pytest.mark.parametrize("target", [*TARGETS, "portable"])
def test_every_cpu_level(target, name, rows):
    weight, values = random_weight(FORMATS[name], (72, 512))
    x = activations(rows, 512)
    imported = open_source(QuantizedLinear(weight, None, None), (x,), None, None).import_model()
    options = CpuOptions(target, emulate=not runs_here(find_target(target)))
    program = compile_module(pipeline.lower(imported), imported.signature, options)
    assert_multiplies(Compiled(program, imported.signature), x, values)


@pytest.mark.parametrize(
    "seed", [0, 1, 2, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 60))]
)
def test_any_record_of_any_size(seed):
    """Blocks may be short, odd or longer than a row, and sums may be cut into chunks."""
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    def draw(depth):
        bits, table = pick(2, 3, 4, 4, 5, 6, 8), pick(False, False, True)
        scale = draw(depth - 1) if depth and pick(False, True) else pick("float16", "bfloat16", "float32")
        shift = pick({}, {"offset": scale}, {} if table else {"zero_point": True})
        block = pick(1, 1, 1, 16), pick(8, 16, 24, 32, 128, 256, 7, 0)
        entries = tuple(random.integers(-128, 128, 2**bits) / pick(1, 2, 3)) if table else ()
        return WeightFormat(bits, "u8" if table else pick("u8", "i8"), block, scale, table=entries, **shift)

    shape, rows = (pick(1, 5, 33, 100), pick(30, 64, 96, 200, 1056, 2048)), pick(1, 1, 2, 3, 50)
    weight, values = random_weight(draw(1), shape, seed)
    x = activations(rows, shape[1])
    assert_multiplies(quantir.compile(QuantizedLinear(weight, None, None), (x,), cache=False), x, values)
