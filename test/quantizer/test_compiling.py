"""What the quantizer writes compiles, on integer kernels where it has 8-bit inputs."""

import numpy as np
import pytest
import torch
from torch import nn

import quantir
from test.quantizer.models import (
    cnn,
    decibels,
    language_model,
    onnx_cnn,
    options,
    run_onnx,
    samples_for,
    token_ids,
)

SCHEMES = ["int8", pytest.param("int8-dynamic", marks=pytest.mark.slow), "int4"]
SCHEMES += [pytest.param("fp8", marks=pytest.mark.slow)]


def check(compiled, scheme, actual, expected, original, layers):
    """A rare activation may land one step away, which is far less than what quantization itself costs."""
    assert decibels(actual, expected) > (90 if scheme == "int4" else decibels(expected, original) + 10)
    integer = [row for row in compiled.report().contractions if row.integer]
    assert len(integer) == (layers if scheme.startswith("int8") else 0)


@torch.no_grad()
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_checkpoint_gives_transformers_logits(scheme, tmp_path):
    model, inputs = language_model("llama", num_hidden_layers=1), {"input_ids": token_ids(2, 8)}
    folder = quantir.quantize(model, output=tmp_path / "out", **options(scheme, inputs))
    compiled, theirs = quantir.compile(folder, kwargs=inputs), type(model).from_pretrained(folder)
    check(compiled, scheme, *(each(**inputs).logits for each in (compiled, theirs, model)), layers=7)


@torch.no_grad()
@pytest.mark.parametrize("scheme", SCHEMES[:2])
def test_a_module_gives_eagers_result(scheme):
    torch.manual_seed(0)
    model, x = cnn().eval(), torch.randn(4, 3, 9, 9)
    quantized = quantir.quantize(model, **options(scheme, x))
    compiled = quantir.compile(quantized, (x,))
    check(compiled, scheme, compiled(x), quantized(x), model(x), layers=4)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_an_onnx_file_gives_onnx_runtimes_result(scheme, tmp_path):
    model = onnx_cnn()
    x = samples_for(model, 4)
    path = quantir.quantize(model, output=tmp_path / "q.onnx", **options(scheme, x))
    compiled = quantir.compile(path)
    check(compiled, scheme, np.asarray(compiled(x)[0]), run_onnx(path, x), run_onnx(model, x), layers=4)


@pytest.mark.parametrize("scheme", ["int8", "int8-dynamic", "int4", "fp8"])
def test_a_quantized_module_is_imported_as_quantization_ops(scheme):
    model, x = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4)).eval(), torch.randn(4, 32)
    text = str(quantir.lower(quantir.quantize(model, **options(scheme, [x])), (x,), to="imported"))
    assert text.count("quantir.quantize") == (0 if scheme == "int4" else 2)
    assert text.count("quantir.dequantize") == (2 if scheme == "int4" else 4)
    assert "aten.round" not in text
