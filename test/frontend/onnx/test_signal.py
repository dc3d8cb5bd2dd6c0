"""DFT, STFT and MelWeightMatrix, against NumPy in double precision and ONNX's reference."""

import numpy as np
import onnx.parser
import pytest
from onnx.reference import ReferenceEvaluator

import quantir

RNG = np.random.default_rng(0)


def parse(text, opset=20):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]> {text}')


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def assert_accurate(actual, expected, error=6e-7):
    """The error of a fast transform is relative to the whole signal, and grows only as log n."""
    assert actual.shape == expected.shape
    assert np.linalg.norm(actual - expected) <= error * np.linalg.norm(expected)


def assert_like_reference(model, calls, error=6e-7):
    compiled, reference = quantir.compile(model, cache=False), ReferenceEvaluator(model)
    for feeds in calls:
        wide = {name: x.astype(np.float64) if x.dtype.kind == "f" else x for name, x in feeds.items()}
        for actual, expected in zip(compiled(**feeds), reference.run(None, wide), strict=True):
            assert_accurate(actual, expected, error)


def every_direction(n, dtype="float"):
    return parse(f"""
    g ({dtype}[batch, {n}, 1] x, {dtype}[batch, {n}, 2] z) => (float[] a, float[] b, float[] c, float[] d) {{
        a = DFT <onesided = 1> (x)
        b = DFT (z)
        c = DFT <inverse = 1> (z)
        shape = Shape <start = 1, end = 2> (x)
        length = Squeeze (shape)
        d = DFT <inverse = 1, onesided = 1> (z, length)
    }}""")


def signals(n, batch=3, dtype=np.float32):
    return {"x": normal(batch, n, 1).astype(dtype), "z": normal(batch, n, 2).astype(dtype)}


SLOW_LENGTHS = (1, 2, 3, 17, 20, 64, 66, 127, 128, 131, 225, 2 * 7 * 11 * 13, 2 * 1009, 4096, 65537, 2**18)


@pytest.mark.parametrize("n", [400, *(pytest.param(n, marks=pytest.mark.slow) for n in SLOW_LENGTHS)])
def test_transforms_of_a_fixed_length(n):
    assert_like_reference(every_direction(n), [signals(n), signals(n, 0)])


@pytest.mark.slow
def test_transforms_of_a_symbolic_length():
    assert_like_reference(every_direction("length"), [signals(n) for n in (1, 2, 7, 64, 65, 30000)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype", "error"), [("double", np.float64, 2e-15), ("float16", np.float16, 5e-4)]
)
def test_other_precisions(name, dtype, error):
    assert_like_reference(every_direction(360, name), [signals(360, dtype=dtype)], error)


@pytest.mark.parametrize("n", [400, pytest.param(131, marks=pytest.mark.slow)])
def test_the_phase_of_a_real_bin_is_not_noise(n):
    model = parse(f"g (float[9, {n}, 1] x) => (float[] y) {{ y = DFT <onesided = 1> (x) }}")
    (spectrum,) = quantir.compile(model, cache=False)(normal(9, n, 1))
    imaginary = spectrum[:, [0] if n % 2 else [0, -1], 1]
    assert not imaginary.any() and not np.signbit(imaginary).any()


@pytest.mark.slow
def test_the_axis_and_the_length_may_be_inputs():
    model = parse("""
    g (float[2, 40, 5, 2] x, int64 n, int64 axis) => (float[] y, float[] z) {
        y = DFT (x, "", axis)
        z = DFT (x, n)
    }""")
    x = normal(2, 40, 5, 2)
    calls = [{"x": x, "n": np.array(n), "axis": np.array(axis)} for n, axis in [(3, 0), (5, 1), (9, -2)]]
    assert_like_reference(model, calls)
    compiled = quantir.compile(model, cache=False)
    for n, axis, cause in [(4, 3, "axis is out of range"), (0, 1, "must be positive")]:
        with pytest.raises(quantir.InputError, match=cause):
            compiled(x, np.array(n), np.array(axis))


@pytest.mark.parametrize("parts", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_stft_with_a_fixed_step_and_one_given_at_run_time(parts):
    model = parse(f"""
    g (float[n, t, {parts}] x, float[96] window, int64 step) => (float[] y, float[] z) <int64 hop = {{40}}> {{
        y = STFT <onesided = {2 - parts}> (x, hop, window)
        z = STFT <onesided = {2 - parts}> (x, step, window)
    }}""")
    compiled, window = quantir.compile(model, cache=False), normal(96)
    for length, step in [(96, 1), (1001, 7), (300, 200)]:
        x = normal(2, length, parts)
        windows = np.lib.stride_tricks.sliding_window_view(x @ [1, 1j][:parts], 96, -1) * window
        for actual, hop in zip(compiled(x, window, np.array(step)), (40, step), strict=True):
            assert_accurate(actual @ [1, 1j], np.fft.fft(windows[:, ::hop])[..., : 49 if parts == 1 else 96])
    for length, step, cause in [(95, 1, "does not fit"), (96, 0, "must be positive")]:
        with pytest.raises(quantir.InputError, match=cause):
            compiled(normal(2, length, parts), window, np.array(step))


def test_mel_filters():
    model = parse("""
    g (int64 filters, int64 n, int64 rate, float low, float high) => (float[] y) {
        y = MelWeightMatrix (filters, n, rate, low, high)
    }""")
    names, dtypes = ("filters", "n", "rate", "low", "high"), [np.int64] * 3 + [np.float32] * 2
    rows = [(8, 16, 8192, 0, 4096), (80, 400, 16000, 20, 7600)]
    assert_like_reference(model, [dict(zip(names, map(np.array, row, dtypes), strict=True)) for row in rows])


@pytest.mark.parametrize(
    ("shape", "attributes", "cause"),
    [
        ("2, 8, 3", "", "size 1 or 2"),
        ("2, 8, 2", "<onesided = 1>", "real signal"),
        ("2, 8, 1", "<axis = 2>", "last"),
    ],
)
def test_a_malformed_transform_is_refused(shape, attributes, cause):
    model = parse(f"g (float[{shape}] x) => (float[] y) {{ y = DFT {attributes} (x) }}", opset=17)
    with pytest.raises(quantir.InvalidModelError, match=f"DFT.*{cause}"):
        quantir.compile(model, cache=False)
