"""ONNX Runtime's mixtures of experts: MoE, and QMoE with quantized weights.

Each expert has matmuls of its own, on just the tokens that are routed to it. So its weights are constants
that a back end packs, and a call reads only those of the experts that it uses.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from quantir.arithmetic import Scheme
from quantir.errors import InvalidModelError, ShapeError, UnsupportedError
from quantir.frontend.calls import Call, OnnxBuilder, Operator
from quantir.frontend.onnx.ops.blockwise import fp4_codes, unpack
from quantir.frontend.onnx.ops.contractions import scaled
from quantir.frontend.onnx.ops.quantization import as_number
from quantir.graph import Value
from quantir.graph.casts import cast, widened
from quantir.graph.composites import softmax
from quantir.graph.contractions import add_bias, matmul
from quantir.graph.movement import (
    along,
    concatenate,
    narrow,
    overwrite,
    put_along,
    reverse,
    select,
    take,
    take_along,
    transpose,
    unsqueeze,
)
from quantir.graph.ordering import top_k
from quantir.graph.quantization import dequantize
from quantir.graph.reductions import argsort, reduce, scan
from quantir.shape_library import show
from quantir.shape_library.symbolic import Extent, product

Layer: TypeAlias = Callable[[int, Value], Value]
"""Applies the first, second or third layer of an expert, counted from 0, to rows."""

_ZERO_POINTS, _ROUTER_WEIGHTS, _GLOBAL_SCALES = 11, 14, 15
_JITTER = 0.01

ACTIVATIONS: dict[str, Callable[[OnnxBuilder, Value], Value]] = {
    "relu": lambda g, x: g.map("maximum", x, 0),
    "relu2": lambda g, x: g.map("maximum", x, 0) * g.map("maximum", x, 0),
    "gelu": lambda g, x: g.map("gelu_tanh", x),
    "geglu": lambda g, x: g.map("gelu_tanh", x),
    "silu": lambda g, x: x * g.map("sigmoid", x),
    "identity": lambda g, x: x,
}


def _first_input(call: Call, layer: int) -> int:
    """A layer has weights, in QMoE their scales, and then a bias."""
    return 2 + layer * (3 if call.op == "QMoE" else 2)


def _integer_weight(g: OnnxBuilder, call: Call, layer: int, expert: int, depth: Extent) -> Value:
    call.only("weights_prepacked", -1, 0)
    bits = call.get(f"fc{layer + 1}_expert_weight_bits", call.get("expert_weight_bits", 4))
    packed, scale = (select(g, call[_first_input(call, layer) + i], 0, expert) for i in range(2))
    g.same(packed.shape[-1] * 8, depth * bits, f"the rows of fc{layer + 1} do not hold {depth} codes")
    codes, size = unpack(g, packed, bits, depth), call.get("block_size", 0)
    if (zero_point := call.optional(_ZERO_POINTS + layer)) is not None:
        zero_point = unpack(g, select(g, zero_point, 0, expert), bits, scale.shape[-1])
    if scale.rank == 1:
        scale, zero_point, size = along(g, scale, 0, 2), zero_point and along(g, zero_point, 0, 2), 0
    elif size <= 0:
        (size,) = g.integers(g.holding(depth // scale.shape[1]), "blocks")
    zero_point = zero_point or g.constant(2 ** (bits - 1), codes.dtype)
    return dequantize(g, codes, scale, zero_point, Scheme(codes.dtype.name), (1, size), np.dtype(np.float32))


def _float_weight(g: OnnxBuilder, call: Call, layer: int, expert: int, kind: str) -> Value:
    call.ignore("expert_weight_bits")  # The kind decides.
    codes, size = select(g, call[_first_input(call, layer)], 0, expert), call.get("block_size", 0)

    def scales() -> Value:
        return select(g, call[_first_input(call, layer) + 1], 0, expert)

    if kind == "fp8" and size > 0:
        return dequantize(g, codes, scales(), None, Scheme("e4m3fn"), (size, size), np.dtype(np.float32))
    if layer == 2:
        raise UnsupportedError(f"fc3 has no global scale for {kind} weights. Fuse it into fc1.")
    overall = select(g, call[_GLOBAL_SCALES + layer], 0, expert)
    if kind == "fp8":
        return dequantize(g, codes, overall, None, Scheme("e4m3fn"))
    if call.get("weights_prepacked") == 1 and kind == "nvfp4":
        codes = fp4_codes(g, g.reshape(codes, [2 * codes.shape[1], codes.shape[0] // 2]))
    else:
        codes = transpose(g, fp4_codes(g, codes), [1, 0])
    if kind == "nvfp4":
        scale = dequantize(g, scales(), overall, None, Scheme("e4m3fn"))
    else:
        scale = as_number(g, scales()) * overall
    return dequantize(g, codes, scale, None, Scheme("e2m1"), (1, 16 if kind == "nvfp4" else 32))


def _layers(g: OnnxBuilder, call: Call, expert: int) -> Layer:
    def apply(layer: int, rows: Value) -> Value:
        if call.op == "MoE":
            weight = widened(g, select(g, call[_first_input(call, layer)], 0, expert))
        elif (kind := call.get("quant_type", "int")) == "int":
            weight = _integer_weight(g, call, layer, expert, rows.shape[1])
        else:
            weight = _float_weight(g, call, layer, expert, kind)
        bias = call.optional(_first_input(call, layer + 1) - 1)
        result = matmul(g, rows, weight, transpose_rhs=True)
        return add_bias(g, result, bias and widened(g, select(g, bias, 0, expert)))

    return apply


def _swiglu(g: OnnxBuilder, call: Call, gate: Value, linear: Value) -> Value:
    limit, is_after = call.get("swiglu_limit", np.inf), call.get("swiglu_limit_after_activation", 0)
    gate = gate if is_after else g.map("minimum", gate, limit)
    gate = gate * g.map("sigmoid", scaled(gate, call.get("activation_alpha", 1)))
    gate = g.map("minimum", gate, limit) if is_after else gate
    return gate * (g.clip(linear, -limit, limit) + call.get("activation_beta", 0))


def _expert(g: OnnxBuilder, call: Call, layer: Layer, rows: Value) -> Value:
    """A gate's linear half is a third layer, or the odd rows or the second half of the first."""
    name, fusion = (
        call.choice("activation_type", *ACTIVATIONS, "swiglu"),
        call.choice("swiglu_fusion", 0, 1, 2),
    )
    hidden, linear = layer(0, rows), None
    if call.optional(_first_input(call, 2)) is not None:
        linear = layer(2, rows)
    elif name in ("swiglu", "geglu"):
        half = hidden.shape[1] // 2
        g.same(hidden.shape[1], 2 * half, f"{name} needs an even number of rows in fc1")
        starts, step = ((0, half), 1) if fusion == 2 else ((0, 1), 2)
        hidden, linear = (narrow(g, hidden, 1, start, half, step) for start in starts)
    if name == "swiglu" and linear:
        return layer(1, _swiglu(g, call, hidden, linear))
    call.ignore("activation_alpha", "activation_beta", "swiglu_limit")  # They belong to SwiGLU.
    hidden = ACTIVATIONS[name](g, hidden)
    return layer(1, hidden * linear if linear else hidden)


def _sparse_mixer(g: OnnxBuilder, logits: Value, chosen: Value, count: int) -> Value:
    """Phi-MoE's shares: for each choice, a softmax over the experts that are left and nearly as good."""
    shares, left = [], logits
    for rank in range(count):
        expert = narrow(g, chosen, 1, rank, 1)
        best = take_along(g, logits, expert, 1)
        is_far = (best - logits) / g.map("maximum", abs(logits), best) > 2 * _JITTER
        shares.append(take_along(g, softmax(g, g.where(is_far, -np.inf, left), [1]), expert, 1))
        left = g.where(g.iota(logits.shape[1]).equals(expert), -np.inf, left)
    return concatenate(g, shares, 1)


def _route(g: OnnxBuilder, call: Call, logits: Value) -> tuple[Value, Value]:
    """The experts of each token and their shares, both as [tokens, k]. Later experts win ties."""
    if not 1 <= (count := call.get("k", 1)) <= logits.shape[1]:
        raise InvalidModelError(f"its k is {count}, but must be from 1 to its {logits.shape[1]} experts")
    chosen = g.holding(logits.shape[1] - 1) - top_k(g, reverse(g, logits, [1]), 1, count, largest=True)
    normalizes = call.get("normalize_routing_weights", 0)
    if call.get("use_sparse_mixer", 0):
        return chosen, _sparse_mixer(g, logits, chosen, count)
    given = call.optional(_ROUTER_WEIGHTS)
    shares = g.reshape(widened(g, given), logits.shape) if given else softmax(g, logits, [1])
    shares = take_along(g, shares, chosen, 1)
    if normalizes:
        total = reduce(g, "add", shares, [1])
        shares = shares / g.where(total.equals(0), 1, total)
    return chosen, shares


def _dispatch(
    g: OnnxBuilder, tokens: Value, chosen: Value, experts: int, apply: Callable[[int, Value], Value]
) -> Value:
    """What each chosen expert gives, as [tokens, k, channels]. Each takes a run of the sorted tokens."""
    flat = g.reshape(chosen, [chosen.count])
    order = argsort(g, flat, 0, descending=False)
    matches = along(g, g.iota(experts), 0, 2).equals(flat)
    counts = reduce(g, "add", cast(g, matches, np.int64), [1], keep=False)
    starts = scan(g, "add", counts, 0) - counts
    rows = take(g, tokens, order / chosen.shape[1], 0)
    results = g.broadcast(g.constant(0, rows.dtype), rows.shape)
    for expert in range(experts):
        start, count = (g.size_in(select(g, each, 0, expert)) for each in (starts, counts))
        result = apply(expert, narrow(g, rows, 0, start, count))
        g.same(result.shape[1], rows.shape[1], "fc2 does not have a row for each channel of the input")
        results = overwrite(g, results, result, 0, start)
    places = put_along(g, order, g.iota(order.count), order, 0)
    return take(g, results, g.reshape(places, chosen.shape), 0)


def _mixture(g: OnnxBuilder, call: Call) -> Value:
    """Half floats are computed in float32, and rounded once."""
    x, weights = call[0], call[2]
    if weights.rank != 3 or not isinstance(experts := weights.shape[0], int):
        raise ShapeError(f"fc1 is {show(weights.shape)}, but must be a fixed number of matrices")
    if call.op == "QMoE":
        call.only("quant_type", "int", "fp8", "fp4", "nvfp4")
        call.ignore("accuracy_level", "fc3_expert_weight_bits")  # The first only permits less precision.
    for layer in (1, 2):
        if (others := call.optional(_first_input(call, layer))) is not None:
            g.same(others.shape[0], experts, "its layers differ in the number of experts")
    tokens = g.reshape(widened(g, x), [product(x.shape[:-1]), x.shape[-1]])
    chosen, shares = _route(g, call, g.reshape(widened(g, call[1]), [tokens.shape[0], experts]))
    results = _dispatch(
        g, tokens, chosen, experts, lambda i, rows: _expert(g, call, _layers(g, call, i), rows)
    )
    total = reduce(g, "add", results * unsqueeze(g, shares, [2]), [1], keep=False)
    return cast(g, g.reshape(total, x.shape), x.dtype)


MICROSOFT_OPERATORS: dict[str, Operator] = dict.fromkeys(("MoE", "QMoE"), _mixture)
