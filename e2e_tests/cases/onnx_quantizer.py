"""Models as onnxruntime.quantization writes them, in each of its modes, against ONNX Runtime."""

import logging
import tempfile
from pathlib import Path

import numpy as np
import onnx

from ..framework import WHOLE_MODEL, Allowance, Example, case
from ..onnx_builders import (
    f32,
    i32,
    i64,
    input_names,
    ints,
    make_model,
    microsoft,
    node,
    randn,
    runtime,
    runtime_saturates,
)


def _weights(**shapes):
    return {name: randn(*shape, seed=seed) * 0.3 for seed, (name, shape) in enumerate(shapes.items())}


def _typed(model, **outputs):
    """The quantizer wants to be told the types that onnx cannot infer."""
    for info in model.graph.output:
        info.CopyFrom(
            onnx.helper.make_tensor_value_info(info.name, onnx.TensorProto.FLOAT, outputs[info.name])
        )
    return model


def _cnn():
    """Every operator for which the QOperator format has a quantized form."""
    nodes = [
        node("Conv", ["x", "w1", "b1"], ["c1"], pads=[1, 0, 1, 2]),
        node("Relu", ["c1"], ["r1"]),
        node("MaxPool", ["r1"], ["p1"], kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]),
        node("Conv", ["p1", "w2"], ["c2"], group=8, pads=[1, 1, 1, 1]),
        node("LeakyRelu", ["c2"], ["r2"], alpha=0.1),
        node("Add", ["r2", "p1"], ["sum"]),
        node("Sigmoid", ["c2"], ["gate"]),
        node("Mul", ["sum", "gate"], ["gated"]),
        node("Where", ["choose", "gated", "sum"], ["chosen"]),
        node("Concat", ["chosen", "p1"], ["both"], axis=1),
        node("Resize", ["both", "", "scales"], ["up"], mode="nearest"),
        node("Pad", ["up", "pads"], ["padded"]),
        node("AveragePool", ["padded"], ["p2"], kernel_shape=[2, 2], strides=[2, 2]),
        node("GlobalAveragePool", ["p2"], ["p3"]),
        node("Flatten", ["p3"], ["flat"]),
        node("Gemm", ["flat", "w3", "b3"], ["hidden"], transB=1),
        node("MatMul", ["hidden", "w4"], ["logits"]),
        node("Softmax", ["logits"], ["y"]),
    ]
    weights = _weights(w1=(8, 3, 3, 3), b1=(8,), w2=(8, 1, 3, 3), w3=(12, 16), b3=(12,), w4=(12, 24))
    weights |= {"scales": f32([1, 1, 2, 2]), "pads": i64([0, 0, 1, 1] * 2), "choose": randn(8, 1, 1) > 0}
    model = make_model(nodes, {"x": randn(1, 3, 8, 8)}, ("logits", "y"), {"x": ["batch", 3, 8, 8]}, **weights)
    return _typed(model, logits=["batch", 24], y=["batch", 24]), [
        (randn(n, 3, 8, 8, seed=n),) for n in (16, 9)
    ]


def _encoder():
    nodes = [
        node("Gather", ["table", "ids"], ["x"]),
        node("MatMul", ["x", "wq"], ["q"]),
        node("Transpose", ["x"], ["k"], perm=[0, 2, 1]),
        node("MatMul", ["q", "k"], ["scores"]),
        node("Softmax", ["scores"], ["weights"]),
        node("MatMul", ["weights", "x"], ["mixed"]),
        node("LayerNormalization", ["mixed", "gamma", "beta"], ["norm"]),
        node("MatMul", ["norm", "wo"], ["out"]),
        node("Add", ["out", "bo"], ["y"]),
    ]
    weights = _weights(table=(50, 32), wq=(32, 32), gamma=(32,), beta=(32,), wo=(32, 24), bo=(24,))
    calls = [(ints(i64, *shape, lo=0, hi=49),) for shape in ((4, 9), (3, 5))]
    model = make_model(nodes, {"ids": calls[0][0]}, shapes={"ids": ["batch", "seq"]}, **weights)
    return _typed(model, y=["batch", "seq", 24]), calls


def _fused_encoder():
    """An encoder as ONNX Runtime's transformer optimizer leaves it."""
    tables = ["words", "places", "kinds", "gamma", "beta"]
    nodes = [
        microsoft(
            "EmbedLayerNormalization", ["ids", "segments", *tables, "mask"], ["x", "lengths"], name="embed"
        ),
        microsoft("Attention", ["x", "w", "b", "lengths"], ["a"], num_heads=4, name="attend"),
        microsoft("SkipLayerNormalization", ["a", "x", "gamma", "beta"], ["y"]),
    ]
    weights = _weights(
        words=(50, 16), places=(12, 16), kinds=(2, 16), gamma=(16,), beta=(16,), w=(16, 48), b=(48,)
    )
    calls = [
        (
            ints(i32, n, s, lo=0, hi=49),
            ints(i32, n, s, lo=0, hi=1),
            (np.arange(s) < s - np.arange(n)[:, None]).astype(i32),
        )
        for n, s in ((4, 9), (3, 5))
    ]
    feeds = dict(zip(("ids", "segments", "mask"), calls[0], strict=True))
    model = make_model(nodes, feeds, shapes=dict.fromkeys(feeds, ("batch", "seq")), **weights)
    return _typed(model, y=["batch", "seq", 16]), calls


def _lstm():
    lstm = node(
        "LSTM", ["x", "w", "r", "b"], ["y", "h"], hidden_size=8, direction="bidirectional", name="lstm"
    )
    weights = _weights(w=(2, 32, 6), r=(2, 32, 8), b=(2, 64))
    model = make_model([lstm], {"x": randn(3, 5, 6)}, ("y", "h"), {"x": [3, "batch", 6]}, **weights)
    return _typed(model, y=[3, 2, "batch", 8], h=[2, "batch", 8]), [(randn(3, n, 6),) for n in (5, 8)]


def _example(network, quantize, *expected):
    """`expected` are the operators that the mode is there to produce."""
    model, calls = network()
    logging.disable(logging.WARNING)
    try:
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(model, source := Path(folder, "float.onnx"))
            quantize(
                source,
                target := Path(folder, "quantized.onnx"),
                [dict(zip(input_names(model), call, strict=True)) for call in calls],
            )
            quantized = onnx.load(target)
    finally:
        logging.disable(logging.NOTSET)
    found = {
        f"{n.domain}.{n.op_type}".removeprefix(".").replace("com.microsoft", "ms")
        for n in quantized.graph.node
    }
    assert found >= set(expected), f"the quantizer wrote {sorted(found)}"
    return Example(
        quantized,
        calls[0],
        other_args=calls[1:],
        specialize=False,
        reference=runtime(quantized),
        float_model=runtime(model),
    )


def _static(form="QDQ", activations="QUInt8", weights="QInt8", per_channel=False, only=None, **extra):
    from onnxruntime import quantization as ort

    def quantize(source, target, feeds):
        batches = iter(feeds[:1] if "FLOAT8" in weights else feeds)  # Its histograms need equal shapes.
        reader = type(
            "Reader", (ort.CalibrationDataReader,), {"get_next": lambda self: next(batches, None)}
        )()
        options = {
            "activation_type": ort.QuantType[activations],
            "weight_type": ort.QuantType[weights],
            "calibrate_method": ort.CalibrationMethod["Distribution" if "FLOAT8" in weights else "MinMax"],
            "extra_options": extra,
            "reduce_range": (form, weights) == ("QOperator", "QInt8") and runtime_saturates(),
        }
        ort.quantize_static(source, target, reader, ort.QuantFormat[form], only, per_channel, **options)

    return quantize


def _dynamic(weights="QInt8", per_channel=False):
    from onnxruntime import quantization as ort

    extra = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    narrow = weights == "QInt8" and runtime_saturates()
    return lambda source, target, _: ort.quantize_dynamic(
        source, target, None, per_channel, narrow, ort.QuantType[weights], extra_options=extra
    )


def _n_bits(form="QOperator", ops=("MatMul", "Gather"), **options):
    from onnxruntime.quantization import QuantFormat
    from onnxruntime.quantization import matmul_nbits_quantizer as ort

    def quantize(source, target, _):
        config = ort.DefaultWeightOnlyQuantConfig(
            16, quant_format=QuantFormat[form], op_types_to_quantize=ops, **options
        )
        quantizer = ort.MatMulNBitsQuantizer(onnx.load(source), algo_config=config)
        quantizer.process()
        onnx.save(quantizer.model.model, target)

    return quantize


def _bnb4(kind):
    from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

    def quantize(source, target, _):
        quantizer = MatMulBnb4Quantizer(onnx.load(source), kind, 16)
        quantizer.process()
        onnx.save(quantizer.model.model, target)

    return quantize


WEIGHT_ONLY = Allowance("the same weights, with float32 sums in another order and another exp", relative=1e-5)
whole = case(source="onnx", integer=True, allowance=WHOLE_MODEL)
weight_only = case(source="onnx", allowance=WEIGHT_ONLY)


@whole
def ort_qdq():
    """The default: int8 activations and weights in QDQ form."""
    return _example(_cnn, _static(activations="QInt8"), "QuantizeLinear")


@whole
def ort_qdq_per_channel_pairs_on_weights():
    """Float weights behind their own Q and DQ, per channel, with uint8 activations."""
    return _example(
        _cnn, _static(per_channel=True, AddQDQPairToWeight=True, DedicatedQDQPair=True), "QuantizeLinear"
    )


@whole
def ort_qdq_int16_contrib():
    """16-bit activations through the com.microsoft operators."""
    return _example(
        _cnn, _static(activations="QInt16", per_channel=True, UseQDQContribOps=True), "ms.QuantizeLinear"
    )


@whole
def ort_qdq_uint16_encoder():
    """Both operands of attention's products are unsigned 16-bit."""
    return _example(
        _encoder, _static(activations="QUInt16", weights="QUInt8", UseQDQContribOps=True), "ms.QuantizeLinear"
    )


@whole
def ort_qdq_int4_weights():
    """Per-channel int4 weights with 8-bit activations."""
    return _example(_encoder, _static(weights="QInt4", per_channel=True, only=["MatMul"]), "QuantizeLinear")


@case(source="onnx", allowance=WHOLE_MODEL)
def ort_qdq_float8():
    """e4m3 activations and weights."""
    return _example(
        _encoder,
        _static(activations="QFLOAT8E4M3FN", weights="QFLOAT8E4M3FN", only=["MatMul"]),
        "QuantizeLinear",
    )


_QOPERATORS = (
    "QGemm QLinearAdd QLinearAveragePool QLinearConcat QLinearGlobalAveragePool QLinearLeakyRelu QLinearMul"
)
_QOPERATORS += " QLinearSigmoid QLinearSoftmax QLinearWhere"


@whole
def ort_qoperator():
    """Every QOperator, on uint8."""
    contrib = [f"ms.{name}" for name in _QOPERATORS.split()]
    quantize = _static("QOperator", weights="QUInt8", ForceQuantizeNoInputCheck=True)
    return _example(_cnn, quantize, "QLinearConv", "QLinearMatMul", *contrib)


@whole
def ort_qoperator_int8_per_channel():
    """The same on int8, with a scale for each channel."""
    return _example(
        _cnn,
        _static("QOperator", "QInt8", per_channel=True, ForceQuantizeNoInputCheck=True),
        "QLinearConv",
        "ms.QGemm",
    )


@whole
def ort_dynamic_cnn():
    """ConvInteger and MatMulInteger with run-time zero points."""
    return _example(_cnn, _dynamic("QUInt8"), "DynamicQuantizeLinear", "ConvInteger", "MatMulInteger")


@case(source="onnx", integer=2, allowance=WHOLE_MODEL)
def ort_dynamic_encoder():
    """Products with a weight are quantized; those of attention stay float."""
    return _example(_encoder, _dynamic(per_channel=True), "MatMulInteger")


@case(source="onnx", integer=1, allowance=WHOLE_MODEL)
def ort_dynamic_fused_encoder():
    """Fused embeddings and attention have quantized forms of their own."""
    return _example(_fused_encoder, _dynamic(), "ms.QAttention", "ms.QEmbedLayerNormalization")


@whole
def ort_dynamic_lstm():
    """The input is quantized once, and the hidden state at each step."""
    return _example(_lstm, _dynamic(per_channel=True), "ms.DynamicQuantizeLSTM")


@weight_only
def ort_four_bits():
    """Asymmetric 4-bit products and embeddings."""
    return _example(_encoder, _n_bits(), "ms.MatMulNBits", "ms.GatherBlockQuantized")


@weight_only
def ort_four_bits_symmetric():
    """The symmetric form has negative scales, and signed codes for the embeddings."""
    return _example(_encoder, _n_bits(is_symmetric=True), "ms.MatMulNBits", "ms.GatherBlockQuantized")


@weight_only
def ort_four_bits_qdq():
    """Blocked int4 DequantizeLinear."""
    return _example(_encoder, _n_bits("QDQ", ("MatMul",), is_symmetric=True), "DequantizeLinear")


@weight_only
def ort_eight_bit_blocks():
    """MatMulNBits with whole bytes."""
    return _example(_encoder, _n_bits(ops=("MatMul",), bits=8), "ms.MatMulNBits")


@weight_only
def ort_bitsandbytes_fp4():
    """bitsandbytes' 4-bit float code book."""
    return _example(_encoder, _bnb4(0), "ms.MatMulBnb4")


@weight_only
def ort_bitsandbytes_nf4():
    """bitsandbytes' normal-float code book."""
    return _example(_encoder, _bnb4(1), "ms.MatMulBnb4")
