"""Arm code holds the instructions that were meant for it. Any host can generate it."""

import re

import numpy as np
import pytest

from quantir.api.lowering import emit
from quantir.arithmetic.formats import FORMATS
from quantir.frontend.huggingface.layers import QuantizedLinear
from test.backends.cpu.test_block_scaled import SHAPE, activations
from test.backends.cpu.test_contractions import codes
from test.backends.cpu.test_requantizing import SILU, model_of
from test.weight_formats import random_weight


def mnemonics(model, *inputs, target="armv8"):
    """Those of the instructions on vectors."""
    return set(re.findall(r"^\t(\w+)\t[{ ]*v\d", emit(model, inputs or None, target=target), re.MULTILINE))


def convolution(x, w, attributes):
    text = f"(uint8{x} x) => (int32[?, ?, ?, ?] y) {{ y = ConvInteger <{attributes}> (x, w, z) }}"
    return model_of(text, w=codes(np.int8, *w), z=np.uint8(9))


@pytest.mark.parametrize(("target", "wanted"), [("armv8-dotprod", "sdot"), ("armv8-i8mm", "smmla")])
def test_a_convolution_multiplies_bytes(target, wanted):
    model = convolution([1, 32, 9, 9], [32, 32, 3, 3], "pads = [1, 1, 1, 1]")
    assert mnemonics(model, target=target) & {"sdot", "smmla", "smlal"} == {wanted}


def test_a_depthwise_convolution_multiplies_words():
    found = mnemonics(convolution([1, 32, 9, 9], [32, 1, 3, 3], "group = 32"))
    assert "smlal" in found and not found & {"mul", "mla"}


def test_a_quantize_rounds_as_it_converts():
    text = "(float[64] x) => (uint8[64] y) { y = QuantizeLinear(x, s, z) }"
    found = mnemonics(model_of(text, s=np.float32(0.1), z=np.uint8(7)))
    assert {"fmaxnm", "fminnm", "fcvtns"} <= found and not found & {"frintx", "fdiv"}


def test_a_function_of_one_byte_is_looked_up_in_registers():
    scales = dict.fromkeys(("s", "t", "unit"), np.float32(0.04))
    model = model_of(SILU.format("uint8", 64), z=np.uint8(90), zero=np.uint8(0), **scales)
    assert {"tbl", "tbx"} <= mnemonics(model)


def test_sixteen_floats_are_looked_up_in_registers():
    layer = QuantizedLinear(random_weight(FORMATS["NF4"], SHAPE)[0], None, None)
    assert "tbl" in mnemonics(layer, activations(1))
