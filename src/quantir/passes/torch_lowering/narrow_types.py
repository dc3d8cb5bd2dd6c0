"""Arithmetic on types narrower than 32 bits, as eager PyTorch does them.

torch-mlir loses the sign of `uint8` in many ops, and computes half-precision ops as they are, where eager
mode computes in float32 and rounds once. Both are mended by giving it 32-bit operands and casting its result
back:

    %y = torch.aten.silu %x : bf16    =>    %wide = quantir.cast %x
                                            %exact = torch.aten.silu %wide : f32
                                            %y = quantir.cast %exact
"""

from __future__ import annotations

from torch_mlir import ir

from quantir.dialects.emitter import IrBuilder
from quantir.graph.casts import cast
from quantir.ir.bridge import from_builtin, to_builtin, torch_type, unpack
from quantir.ir.rewriting import Declined, Pattern, apply_patterns, replacement
from quantir.ir.traversal import name_of, op_names
from quantir.ir.types import dtype_of


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_TAKE_DTYPE = _names("""
    sum mean prod cumsum cumprod softmax log_softmax _safe_softmax linalg_vector_norm
""")
"""Ops whose last operand may name the dtype to which the input is first cast."""

_ROUNDING = _TAKE_DTYPE | _names("""
    add sub rsub mul div floor_divide remainder fmod pow square sqrt rsqrt reciprocal addcmul addcdiv lerp
    exp exp2 expm1 log log2 log10 log1p logit logsumexp sin cos tan asin acos atan atan2 sinh cosh tanh
    erf sigmoid log_sigmoid silu gelu glu elu selu celu leaky_relu prelu hardsigmoid hardswish mish
    softplus _softmax _log_softmax var std var_mean norm layer_norm native_layer_norm rms_norm group_norm
    native_group_norm instance_norm batch_norm native_batch_norm _native_batch_norm_legit_no_training
    upsample_bilinear2d avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d
    adaptive_avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d
""")
"""Ops that round a float result."""

_SIGN_DEPENDENT = _ROUNDING | _names("""
    eq ne lt le gt ge where masked_fill clamp clamp_min clamp_max hardtanh relu relu6 abs neg sign
    threshold max min amax amin aminmax maximum minimum argmax argmin sort argsort topk kthvalue
    max_pool2d_with_indices bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift
    __and__ __or__ __xor__ __lshift__ __rshift__
""")
"""Ops that compare integers or convert them to another type."""


def _element(value: ir.Value) -> ir.Type | None:
    unpacked = unpack(value.type)
    return None if unpacked is None else unpacked[1]


def _is_half(element: ir.Type | None) -> bool:
    return isinstance(element, ir.FloatType) and element.width == 16


def _is_short(element: ir.Type | None) -> bool:
    return isinstance(element, ir.IntegerType) and 1 < element.width < 32


def cast_tensor(value: ir.Value, to: ir.Type) -> ir.Value:
    """A torch tensor with its elements converted to `to`."""
    unpacked = unpack(value.type)
    assert unpacked is not None
    shape, element = unpacked
    if element == to:
        return value
    g = IrBuilder()
    result = cast(g, g.wrap(to_builtin(value), dtype_of(element)), dtype_of(to))
    return from_builtin(g.unwrap(result), torch_type(shape, to))


def _base_name(name: str) -> str:
    return name.split(".")[2] if name.startswith("torch.aten.") else ""


def _widen(op: ir.OpView) -> list[ir.Value] | Declined:
    base, result = _base_name(name_of(op)), _element(op.results[0])
    halves = _is_half(result) and base in _ROUNDING
    f32, si32 = ir.F32Type.get(), ir.IntegerType.get_signed(32)

    def wider(element: ir.Type | None) -> ir.Type | None:
        return f32 if halves and _is_half(element) else si32 if _is_short(element) else element

    if not halves and not any(_is_short(_element(operand)) for operand in op.operands):
        return Declined("nothing is narrow")
    operands = list(op.operands)
    if base in _TAKE_DTYPE and wider(result) != result:
        operands[0] = cast_tensor(operands[0], result)
        operands[-1] = ir.Operation.create("torch.constant.none", [ir.Type.parse("!torch.none")]).result
    widened = op.operation.clone()
    with ir.InsertionPoint(widened):
        for position, operand in enumerate(operands):
            element = _element(operand)
            if halves and isinstance(element, ir.IntegerType):
                operand, element = cast_tensor(operand, result), result
            widened.operands[position] = operand if element is None else cast_tensor(operand, wider(element))
    results = []
    for value in widened.results:
        if (unpacked := unpack(value.type)) is not None:
            value.set_type(torch_type(unpacked[0], wider(unpacked[1])))
        results.append(value if unpacked is None else cast_tensor(value, unpacked[1]))
    return results


@replacement("torch.aten.cat", "torch.aten.stack")
def promote_pieces(op: ir.OpView) -> list[ir.Value] | Declined:
    pieces, element = op.operands[0].owner, _element(op.result)
    if not isinstance(op.operands[0], ir.OpResult) or name_of(pieces) != "torch.prim.ListConstruct":
        return Declined("the pieces are not listed")
    if element is None or all(_element(piece) in (None, element) for piece in pieces.operands):
        return Declined("the pieces have the result's dtype")
    promoted = [cast_tensor(piece, element) for piece in pieces.operands]
    listed = ir.Operation.create(
        "torch.prim.ListConstruct", [ir.Type.parse("!torch.list<vtensor>")], promoted
    )
    return [ir.Operation.create(name_of(op), [op.result.type], [listed.result, op.operands[1]]).result]


def widen_narrow_types(module: ir.Module) -> None:
    names = op_names(module)
    widen: Pattern = replacement(*(name for name in names if _base_name(name) in _SIGN_DEPENDENT))(_widen)
    apply_patterns(module, [promote_pieces, widen], fold=False)
