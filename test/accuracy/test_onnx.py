import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from onnxruntime import quantization as ort

import quantir
from quantir.cli.main import main

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((8, 3, 8, 8)).astype(np.float32)


def float_model(batch_norm=False):
    """With `batch_norm`, the model that the plain one is the folded form of."""
    first = "Conv<pads=[1,1,1,1]>(x, w1)"
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21]>
        network (float[N,3,8,8] x) => (float[N,4] y) {{
            [first] c = {first}
            {"n = BatchNormalization(c, four, zero, zero, one)" if batch_norm else ""}
            r = Relu({"n" if batch_norm else "c"})
            p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)
            [second] d = Conv(p, w2)
            f = Flatten(d)
            [hidden] m = MatMul(f, w3)
            a = Add(m, b3)
            t = Tanh(a)
            [last] y = Gemm<transB=1>(t, w4, b4)
        }}""")
    random = np.random.default_rng(1)
    shapes = {"w1": (8, 3, 3, 3), "w2": (4, 8, 1, 1), "w3": (64, 32), "b3": (32,), "w4": (4, 32), "b4": (4,)}
    weights = {name: 0.15 * random.standard_normal(shape) for name, shape in shapes.items()}
    if batch_norm:
        weights |= {"w1": weights["w1"] / 4, "four": np.full(8, 4), "zero": np.zeros(8), "one": np.ones(8)}
    model.graph.initializer.extend(
        numpy_helper.from_array(np.float32(w), name) for name, w in weights.items()
    )
    return model


class Reader(ort.CalibrationDataReader):
    def __init__(self):
        self.batches = iter([{"x": X}])

    def get_next(self):
        return next(self.batches, None)


def static(activations=ort.QuantType.QUInt8, **options):
    return lambda source, target: ort.quantize_static(
        source, target, Reader(), activation_type=activations, **options
    )


QUANTIZERS = {
    "qdq": static(per_channel=True),
    "qdq-contrib": static(extra_options={"UseQDQContribOps": True}),
    "qoperator": static(quant_format=ort.QuantFormat.QOperator),
    "qoperator-signed": static(ort.QuantType.QInt8, quant_format=ort.QuantFormat.QOperator, per_channel=True),
    "dynamic-signed": ort.quantize_dynamic,
    "dynamic": lambda source, target: ort.quantize_dynamic(source, target, weight_type=ort.QuantType.QUInt8),
    "quantir-int8": lambda source, target: quantir.quantize(source, "int8", output=target, calibration=[X]),
    "quantir-dynamic": lambda source, target: quantir.quantize(source, "int8-dynamic", output=target),
}


@pytest.fixture
def files(tmp_path):
    onnx.save(float_model(), tmp_path / "float.onnx")
    return tmp_path / "float.onnx", tmp_path / "quantized.onnx"


def requantized(values, scale, zero_point):
    limits = np.iinfo(zero_point.dtype)
    return (np.clip(np.rint(values / scale) + zero_point, limits.min, limits.max).astype(zero_point.dtype),)


class QLinearAdd(OpRun):
    op_domain = "com.microsoft"

    def _run(self, a, a_scale, a_zero, b, b_scale, b_zero, *result):
        return requantized((np.float32(a) - a_zero) * a_scale + (np.float32(b) - b_zero) * b_scale, *result)


class QGemm(OpRun):
    op_domain = "com.microsoft"

    def _run(self, a, a_scale, a_zero, b, b_scale, b_zero, bias, *result, **attributes):
        sums = (np.int32(a) - a_zero) @ (np.int32(b).T - b_zero) + bias
        return requantized(sums * (a_scale * b_scale), *result)


def run(path, x, quantizer):
    """ONNX Runtime saturates integer operators without VNNI, and the reference has no contrib Q/DQ."""
    if quantizer != "qdq-contrib":
        return ReferenceEvaluator(onnx.load(path), new_ops=[QLinearAdd, QGemm]).run(None, {"x": x})[0]
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options).run(None, {"x": x})[0]


@pytest.mark.parametrize("quantizer", QUANTIZERS)
def test_every_layer_is_found_measured_and_compiled(quantizer, files):
    QUANTIZERS[quantizer](*files)
    report = quantir.compare(*files, X)
    assert [layer.name for layer in report.layers] == ["first", "second", "hidden", "last"]
    assert not report.notes
    # A layer paired with the wrong tensor, such as the one before its ReLU, would be near 0 dB.
    assert all(min(layer.local_db, layer.accumulated_db, layer.output_db) > 20 for layer in report.layers)
    assert all(layer.clipped < 0.01 for layer in report.layers)
    assert not report.mismatches(), report

    expected, actual = (run(path, X, quantizer) for path in files)
    assert report.output_db == pytest.approx(
        10 * np.log10((expected**2).sum() / ((expected - actual) ** 2).sum()), abs=1e-3
    )


def test_one_quantized_layer_causes_all_of_the_error(files):
    quantir.quantize(files[0], "int4", output=files[1], exclude=["first", "second", "last"])
    report = quantir.compare(*files, kwargs={"x": X})
    (layer,) = report.layers
    assert (layer.name, layer.clipped, layer.compiled.matches) == ("hidden", None, True)
    assert layer.output_db == pytest.approx(report.output_db, abs=1e-2)


def test_clipping_is_counted(files):
    others = ["second", "hidden", "last"]
    quantir.quantize(files[0], output=files[1], calibration=[X.clip(-1, 1)], exclude=others, method="minmax")
    layer = quantir.compare(*files, X, check_compiled=False).layers[0]
    assert layer.clipped == pytest.approx(np.mean(np.abs(X) > 1), abs=0.01)


def test_a_batch_norm_that_was_folded_away(files):
    QUANTIZERS["qdq"](*files)
    assert (
        quantir.compare(float_model(batch_norm=True), files[1], X, check_compiled=False).layers[0].local_db
        > 30
    )


def test_graphs_that_share_no_names_are_matched_by_order(files):
    QUANTIZERS["qdq"](*files)
    expected = quantir.compare(*files, X, check_compiled=False)
    renamed = onnx.compose.add_prefix(onnx.load(files[1]), "other:")
    before = renamed.SerializeToString()
    assert quantir.compare(files[0], renamed, X, check_compiled=False) == expected
    assert renamed.SerializeToString() == before


def test_the_command_reads_external_data_and_arrays(files, tmp_path, capsys):
    QUANTIZERS["qdq"](*files)
    onnx.save(float_model(), files[0], save_as_external_data=True, size_threshold=0)
    np.save(tmp_path / "x.npy", X.astype(np.float64))
    command = ["compare", *map(str, files), "--data", str(tmp_path / "x.npy"), "--no-compile"]
    assert main([*command, "--samples", "3"]) == 0
    assert "over 3 batches" in capsys.readouterr().out
    assert main([*command, "--html", str(tmp_path / "missing" / "page.html")]) == 2


@pytest.mark.parametrize(
    ("args", "message"), [((X, X), "was given 2 by position"), (X[:, :2], "does not run")]
)
def test_wrong_inputs(args, message, files):
    QUANTIZERS["dynamic"](*files)
    with pytest.raises(quantir.InputError, match=message):
        quantir.compare(*files, args)
