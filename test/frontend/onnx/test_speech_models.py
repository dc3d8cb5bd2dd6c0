"""Whole public models, each compiled once and called at several sizes, against unoptimized ONNX Runtime."""

from importlib.metadata import PackageNotFoundError

import numpy as np
import onnx
import pytest
from onnx import helper

import quantir
from e2e_tests import speech_models as models
from e2e_tests.speech_models import LONG, SHORT, onnx_runtime

pytestmark = pytest.mark.slow


def decibels(got, want):
    """How far the signal stands above the error."""
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    got, want = np.float64(got), np.float64(want)
    return 10 * np.log10((np.sum(want**2) + 1e-20) / (np.sum((got - want) ** 2) + 1e-30))


@pytest.mark.parametrize(
    ("find", "listen", "settings"),
    [
        (models.silero, models.listen_chunk_by_chunk, [(16000, 1), (8000, 1), (16000, 3)]),
        (models.whisper_detector, models.listen_in_parts, [(), (1, 30)]),
    ],
    ids=["silero", "faster-whisper"],
)
def test_a_detector_follows_a_voice_from_the_hub(find, listen, settings):
    try:
        path = find()
    except PackageNotFoundError as missing:
        pytest.skip(f"needs `pip install --no-deps {missing.name}`")
    oracle, compiled = onnx_runtime(path), quantir.compile(path)
    for setting in settings:
        expected = listen(oracle, *setting)
        assert expected[0].min() < 0.1 and expected[0].max() > 0.9
        for got, want in zip(listen(compiled, *setting), expected, strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-3, strict=True)


def test_piper_from_the_hub_speaks_at_any_length_and_speed():
    oracle, compiled = onnx_runtime(models.piper()), quantir.compile(models.piper())
    for sentence in ((SHORT, 1.0), (LONG, 1.0), (SHORT, 1.4)):
        feeds = models.piper_feeds(*sentence)
        # ONNX Runtime with and without its graph optimizations agrees to more than 80 dB.
        assert decibels(compiled(**feeds)[0], oracle(**feeds)[0]) > 50


def test_kokoro_from_the_hub_speaks_for_as_long():
    """A change of 1e-6 in the input gives another waveform in ONNX Runtime too, but the same duration."""
    oracle, compiled = onnx_runtime(models.kokoro()), quantir.compile(models.kokoro())
    for sentence in ((SHORT, 1.0), (LONG, 1.2)):
        feeds = models.kokoro_feeds(*sentence)
        (got,), (want,) = compiled(**feeds), oracle(**feeds)
        assert got.size == pytest.approx(want.size, abs=600)  # One frame.
        assert want.std() / 4 < got.std() < want.std() * 4


AMPLIFIERS = (
    "DynamicQuantizeLinear",
    "Sin",
    "Cos",
    "Floor",
    "Round",
    "STFT",
    "Greater",
    "Less",
    "Atan",
    "Exp",
)
"""The ops whose results may jump or swing at a change in the last bits of their input."""


def cut_before(model, values):
    """Make each of `values` an output, and have its readers take it from a new input instead."""
    for node in model.graph.node:
        node.input[:] = [f"{name}/given" if name in values else name for name in node.input]
    for name, value in values.items():
        element = helper.np_dtype_to_tensor_dtype(value.dtype)
        model.graph.input.append(helper.make_tensor_value_info(f"{name}/given", element, value.shape))
    return {f"{name}/given": value for name, value in values.items()}


def test_each_part_of_the_vocoder_of_kokoro_from_the_hub_matches():
    model, feeds = onnx.load(models.kokoro()), models.kokoro_feeds(SHORT)
    computed = {name for node in model.graph.node for name in node.output}
    cuts = [
        node.input[0] for node in model.graph.node if node.op_type in AMPLIFIERS and node.input[0] in computed
    ]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(cuts))
    names = [output.name for output in model.graph.output]
    expected = dict(zip(names, onnx_runtime(model.SerializeToString())(**feeds), strict=True))
    expected = {name: value for name, value in expected.items() if value.dtype == np.float32}
    given = cut_before(model, {name: expected[name] for name in cuts if name in expected})
    got = dict(zip(names, quantir.compile(model)(**feeds, **given), strict=True))
    ratios = {name: decibels(got[name], want) for name, want in expected.items()}
    assert not {name: ratio for name, ratio in ratios.items() if not ratio > 80}
