"""The fused operators that ONNX Runtime's optimizers leave in a file, written out as what they fuse."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from quantir.errors import UnsupportedError
from quantir.frontend.calls import Call, OnnxBuilder, Operator
from quantir.frontend.onnx.ops import contractions
from quantir.frontend.onnx.ops.contractions import scaled
from quantir.frontend.onnx.ops.indexing import gather, look_up
from quantir.graph import Value
from quantir.graph.casts import cast
from quantir.graph.composites import normalize, statistics
from quantir.graph.contractions import add_bias, matmul
from quantir.graph.movement import move_axis
from quantir.graph.normalization import affine
from quantir.graph.reductions import reduce

_EPSILON = 1e-12

# Each activation, with the attributes that FusedConv's `activation_params` stand for.
_ACTIVATIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("HardSwish", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    "Clip": ("min", "max"),
    "Elu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "LeakyRelu": ("alpha",),
    "Selu": ("alpha", "gamma"),
    "ThresholdedRelu": ("alpha",),
}


def _activate(g: OnnxBuilder, call: Call, x: Value, parameters: dict[str, float]) -> Value:
    if (name := call.get("activation")) and name not in _ACTIVATIONS:
        raise UnsupportedError(f"the activation {name!r} is not supported. Save the model without fusing it.")
    return g.op(name, x, **parameters) if name else x


def _fused_conv(g: OnnxBuilder, call: Call) -> Value:
    names = _ACTIVATIONS.get(call.get("activation"), ())
    result = add_bias(g, contractions.conv(g, call), call.optional(3))
    return _activate(g, call, result, dict(zip(names, call.get("activation_params", ()), strict=False)))


def _fused_gemm(g: OnnxBuilder, call: Call) -> Value:
    given = {name: call.get(name) for name in call.attributes if name != "activation"}
    own = {name: given.pop(name) for name in list(given) if not name.startswith("activation_")}
    parameters = {name.removeprefix("activation_"): value for name, value in given.items()}
    return _activate(g, call, g.op("Gemm", call[0], call[1], call.optional(2), **own), parameters)


def _fused_matmul(g: OnnxBuilder, call: Call) -> Value:
    a, b = (
        move_axis(g, call[i], 0, -2) if call.get(f"transBatch{name}", 0) else call[i]
        for i, name in enumerate("AB")
    )
    a = move_axis(g, a, -1, -2) if call.get("transA", 0) and a.rank > 1 else a
    return scaled(matmul(g, a, b, bool(call.get("transB", 0)) and b.rank > 1), call.get("alpha", 1))


def _skip_layer_norm(g: OnnxBuilder, call: Call) -> list[Value | None]:
    centre = call.op == "SkipLayerNormalization"
    total = add_bias(g, call[0], call.optional(4 if centre else 3)) + call[1]
    settings = total, [-1], call.get("epsilon", _EPSILON), centre
    result = affine(
        g, cast(g, normalize(g, *settings), call[2].dtype), call[2], call.optional(3) if centre else None
    )
    return [result, *(statistics(g, *settings) if any(call.outputs[1:3]) else [None, None]), total]


def _embed(
    g: OnnxBuilder, call: Call, parameters: Sequence[Value | None], positions: Value | None
) -> list[Value]:
    """`parameters` are the word, position and segment tables, and the normalization's scale and bias."""
    words, places, segments, gamma, beta = parameters
    assert words and places and gamma
    ids, mask = call[0], call.optional(7)
    call.ignore("mask_index_type")  # ONNX Runtime's CPU kernel counts the mask's ones whatever it is.
    placed = look_up(g, places, positions) if positions else gather(g, places, g.iota(ids.shape[1]), 0)
    total = look_up(g, words, ids) + placed
    if segments is not None:
        total = total + look_up(g, segments, call[1])
    lengths = g.broadcast(g.constant(np.int32(0)), ids.shape[:1])
    if mask is not None:
        lengths = reduce(g, "add", cast(g, mask.equals(1), np.int32), [1], keep=False)
    return [affine(g, normalize(g, total, [-1], call.get("epsilon", _EPSILON)), gamma, beta), lengths, total]


def _embed_layer_norm(g: OnnxBuilder, call: Call) -> list[Value]:
    return _embed(g, call, [call[2], call[3], call.optional(4), call[5], call[6]], call.optional(8))


def _quantized_embed_layer_norm(g: OnnxBuilder, call: Call) -> list[Value]:
    parameters = [
        g.op("DequantizeLinear", call[2 + i], call[8 + i], call[13 + i])
        if i != 2 or call.optional(4)
        else None
        for i in range(5)
    ]
    return _embed(g, call, parameters, None)


MICROSOFT_OPERATORS: dict[str, Operator] = {
    "BiasGelu": lambda g, call: g.op("Gelu", add_bias(g, call[0], call[1])),
    "EmbedLayerNormalization": _embed_layer_norm,
    "FastGelu": lambda g, call: g.op("Gelu", add_bias(g, call[0], call.optional(1)), approximate="tanh"),
    "FusedConv": _fused_conv,
    "FusedGemm": _fused_gemm,
    "FusedMatMul": _fused_matmul,
    "Gelu": lambda g, call: g.op("Gelu", call[0]),
    "QEmbedLayerNormalization": _quantized_embed_layer_norm,
    "QuickGelu": lambda g, call: call[0] * g.map("sigmoid", scaled(call[0], call.get("alpha", 1.702))),
    "SkipLayerNormalization": _skip_layer_norm,
    "SkipSimplifiedLayerNormalization": _skip_layer_norm,
    "TransposeMatMul": _fused_matmul,
}
