"""What the Paddle importer makes of a model. The conformance suite checks the results against Paddle's."""

import re
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import quantir
from e2e_tests.cases.paddle_models import MODELS, read_recording
from quantir.frontend.paddle import import_paddle
from quantir.frontend.paddle.ops import operators
from quantir.frontend.paddle.spellings import SPELLINGS
from test.frontend.paddle.programs import op, save


def test_sizes_stay_dynamic_unless_an_example_fixes_them():
    path = MODELS / "resnet_pdmodel/model.pdmodel"
    dynamic = import_paddle(path).signature
    batch = dynamic.inputs[0].shape[0]
    assert isinstance(batch, str) and dynamic.outputs[0].shape == (batch, 64)
    assert import_paddle(path, [np.zeros((5, 3, 20, 20), np.float32)]).signature.outputs[0].shape == (5, 64)


def test_ernie_takes_any_length_and_inputs_by_name():
    (ids, segments), (hidden, pooled), _ = read_recording(MODELS / "ernie_pdmodel")
    compiled = quantir.compile(MODELS / "ernie_pdmodel")
    assert not ids[0, -2:].any()  # Padding, so leaving it out changes nothing.
    results = compiled(segments=segments[:1, :-2], ids=ids[:1, :-2])
    np.testing.assert_allclose(results[0], hidden[:1, :-2], atol=1e-5)
    np.testing.assert_allclose(results[1], pooled[:1], atol=1e-5)


def test_ops_keep_their_names_as_text(tmp_path):
    path = shutil.copytree(MODELS / "cnn_json", tmp_path / "model") / "model.json"
    path.write_text(path.read_text().replace("/QuantedLinear/", '/a\\"b\\n)/'))
    text = import_paddle(path).module.operation.get_asm(enable_debug_info=True)
    assert 'loc("QuantedConv2D/conv2d%109")' in text
    assert 'loc("a\\22b\\0A)/matmul%207")' in text


@pytest.mark.parametrize(("qmax", "dtype"), [(448, ml_dtypes.float8_e4m3fn), (57344, ml_dtypes.float8_e5m2)])
def test_qmax_selects_eight_bit_floats(qmax, dtype, tmp_path):
    path = save(
        tmp_path / "model.json",
        [-1],
        op("full", [], 2, shape=[1], value=3.0, dtype="float32"),
        op("quantize_linear", [1, 2], 3, qmax=qmax),
        op("dequantize_linear", [3, 2], 4, qmax=qmax),
    )
    x, scale = np.linspace(-4, 4, 999, dtype=np.float32), np.float32(3)
    codes = np.clip(qmax * (1 / scale) * x, -qmax, qmax).astype(dtype)
    np.testing.assert_array_equal(quantir.compile(path)(x)[0], codes.astype(np.float32) * scale / qmax)


def test_nearest_interpolation_reads_the_floor_of_index_times_ratio(tmp_path):
    """The ratio is the input's size over the output's, here exactly 3.5."""
    x, read = np.arange(196, dtype=np.float32).reshape(1, 1, 14, 14), [0, 3, 7, 10]
    resize = op("nearest_interp", [1, 0, 0, 0], 2, out_h=4, out_w=4, align_corners=False)
    (result,) = quantir.compile(save(tmp_path / "model.json", x.shape, resize))(x)
    np.testing.assert_array_equal(result, x[:, :, read][..., read], strict=True)


@pytest.mark.parametrize(("kind", "combine"), [("avg", np.mean), ("max", np.max)])
def test_adaptive_pooling_takes_dynamic_sizes(kind, combine, tmp_path):
    sizes = op("full_int_array", [], 2, value=[3, 2])
    pool = op("pool2d", [1, 2], 3, pooling_type=kind, adaptive=True)
    compiled = quantir.compile(save(tmp_path / "model.json", [1, 1, -1, -1], sizes, pool))

    def windows(size, count):
        return [slice(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]

    for height, width in [(7, 5), (6, 4), (2, 1)]:
        x = np.random.default_rng(0).standard_normal((height, width), np.float32)
        expected = [
            [combine(x[rows, columns]) for columns in windows(width, 2)] for rows in windows(height, 3)
        ]
        np.testing.assert_allclose(compiled(x[None, None])[0][0, 0], expected, atol=1e-6)


def test_mish_reads_its_threshold(tmp_path):
    """The expected values are Paddle 3.3.1's."""
    path = save(tmp_path / "model.json", [3], op("mish", [1], 2, **{"lambda": 1.0}))
    (result,) = quantir.compile(path)(np.float32([0.5, 2, -2]))
    np.testing.assert_allclose(result, [0.37524524, 1.9280552, -0.25250152], rtol=1e-6)


def test_every_old_spelling_has_a_translation():
    assert {spelling.type for spelling in SPELLINGS.values()} <= set(operators())


def test_the_manual_lists_every_op():
    manual = (Path(__file__).parents[3] / "docs/paddle.md").read_text()
    listed = set(re.findall(r"`(\w+)`", manual.partition("## Ops")[2].partition("\n## ")[0]))
    assert {name for name in operators() if not name.startswith("builtin.")} <= listed
