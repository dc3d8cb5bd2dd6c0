"""OpenVINO's FakeQuantize, against its definition in NumPy."""

import numpy as np
import pytest

import quantir
from e2e_tests.onnx_builders import Fixed, f32, make_model, node, randn, reference, use
from test.frontend.onnx.oracles import assert_gives, assert_refused, float_contractions

DOMAIN = "org.openvinotoolkit"


@np.errstate(all="ignore")
def defined(x, levels, *ranges):
    input_low, input_high, low, high = map(f32, ranges if len(ranges) == 4 else ranges * 2)
    inside = (
        np.rint((x - input_low) / (input_high - input_low) * (levels - 1)) / (levels - 1) * (high - low) + low
    )
    return np.where(
        x <= np.minimum(input_low, input_high),
        low,
        np.where(x > np.maximum(input_low, input_high), high, inside),
    )


def cases():
    x = np.append(f32(np.arange(-300, 300) + 0.5) * f32(0.02), 3 * randn(200)).reshape(4, 200)
    tops = f32([[1], [0], [0.3], [2.5]])
    for levels, *ranges in [
        (256, -1.5, 3.6, -1.5, 3.6),
        (256, -2.56, 2.54, -128, 127),
        (256, -1, 1, -1, 1),
        (16, -0.37, 1.91, 0.11, 5),
        (255, -tops, tops, -tops, tops),
        (2, tops, tops, -1, 1),
        (5, 2, -2, 1, -3),
        (7, -1, 1, 3, 3),
        (2**16, -3, 4, -3, 4),
        (2**20, -3, 4, -3, 4),
    ]:
        for given in (Fixed, np.asarray):
            parameters = [given(f32(each)) for each in ranges]
            yield (
                use("FakeQuantize", x, *parameters, domain=DOMAIN, levels=levels),
                defined(x, levels, *ranges),
            )


def test_fake_quantize_with_every_kind_of_range():
    """The tolerance is a rounding error of the range's ends, and less than any step here."""
    assert_gives(list(cases()), rtol=3e-7, atol=1e-6)


@pytest.mark.parametrize(
    ("low", "high", "levels", "reasons"),
    [
        (-1.5, 3.6, 255, []),
        (-1, 1, 2, []),
        (-0.37, 1.91, 16, ["the input's zero point is not a 32-bit integer"]),
    ],
)
def test_a_padded_convolution_is_integer_if_zero_lies_on_the_grid(low, high, levels, reasons):
    x, weight = randn(1, 4, 6, 6), randn(8, 4, 3, 3, seed=1)
    top = abs(weight).max((1, 2, 3), keepdims=True)
    conv = node("Conv", ["a", "b"], ["y"], pads=[1] * 4)
    nodes = [
        node("FakeQuantize", ["x", *["low", "high"] * 2], ["a"], domain=DOMAIN, levels=256),
        node("FakeQuantize", ["w", *["bottom", "top"] * 2], ["b"], domain=DOMAIN, levels=levels),
    ]
    model = make_model([*nodes, conv], {"x": x}, w=weight, low=f32(low), high=f32(high), bottom=-top, top=top)
    real = {"a": defined(x, 256, low, high), "b": defined(weight, levels, -top, top)}
    compiled = quantir.compile(model)
    np.testing.assert_allclose(
        compiled(x)[0], reference(make_model([conv], real))(*real.values())[0], atol=1e-4
    )
    assert float_contractions(compiled) == reasons


def test_one_level_is_refused():
    one = use("FakeQuantize", randn(2), *[f32(0), f32(1)] * 2, domain=DOMAIN, levels=1)
    assert_refused(one, quantir.InvalidModelError, "levels is 1")
