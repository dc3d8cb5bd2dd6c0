"""Spelling one arith or math op in Triton. Integers are held as signed, and floats are float32 or float64.

Triton's `/` and `tl.sqrt` on float32 are approximate, so the correctly rounded forms stand here.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from quantir.errors import UnsupportedError
from quantir.ir.scalar_ops import TRANSCENDENTAL
from quantir.loops.expr import BOOL, F32, Const, DType, is_float

INFIX = {
    **dict.fromkeys(("arith.addi", "arith.addf"), "+"),
    **dict.fromkeys(("arith.subi", "arith.subf"), "-"),
    **dict.fromkeys(("arith.muli", "arith.mulf"), "*"),
    **{"arith.andi": "&", "arith.ori": "|", "arith.xori": "^", "arith.shli": "<<", "arith.shrsi": ">>"},
}
"""The ops whose second operand may be a Python number, which takes the type of the first."""

_CASTS = ("extf", "truncf", "extsi", "extui", "trunci", "sitofp", "uitofp", "fptosi")
_KEEPS_NAN = "propagate_nan=tl.PropagateNan.ALL"
_IS_INEXACT = "({0} % {1} != 0)"
_FORMATS = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in INFIX.items()},
    **{name: f"libdevice.{name.removeprefix('math.')}({{operands}})" for name in TRANSCENDENTAL},
    **dict.fromkeys(("arith.maxsi", "arith.maxui", "arith.maxnumf"), "tl.maximum({0}, {1})"),
    **dict.fromkeys(("arith.minsi", "arith.minui", "arith.minnumf"), "tl.minimum({0}, {1})"),
    **dict.fromkeys(("arith.divsi", "arith.divui"), "{0} // {1}"),
    **dict.fromkeys(("arith.remsi", "arith.remui"), "{0} % {1}"),
    **dict.fromkeys(("math.absf", "math.absi"), "tl.abs({0})"),
    **dict.fromkeys(("math.fma", "llvm.intr.fmuladd"), "tl.fma({operands})"),
    **{f"arith.{name}": "{0}.to({type})" for name in _CASTS},
    "arith.bitcast": "{0}.to({type}, bitcast=True)",
    "arith.fptoui": "{0}.to({unsigned}).to({type})",
    "arith.divf": "{0} / {1}",
    "arith.remf": "libdevice.fmod({0}, {1})",
    "arith.maximumf": f"tl.maximum({{0}}, {{1}}, {_KEEPS_NAN})",
    "arith.minimumf": f"tl.minimum({{0}}, {{1}}, {_KEEPS_NAN})",
    "arith.floordivsi": f"{{0}} // {{1}} - ({_IS_INEXACT} & (({{0}} ^ {{1}}) < 0)).to({{type}})",
    "arith.ceildivsi": f"{{0}} // {{1}} + ({_IS_INEXACT} & (({{0}} ^ {{1}}) >= 0)).to({{type}})",
    "arith.ceildivui": f"{{0}} // {{1}} + {_IS_INEXACT}.to({{unsigned}})",
    "arith.shrui": "{0} >> {1}",
    "arith.select": "tl.where({operands})",
    "math.ceil": "tl.ceil({0})",
    "math.floor": "tl.floor({0})",
    "math.copysign": "libdevice.copysign({0}, {1})",
    "math.ctlz": "libdevice.clz({0}).to({type})",
    "math.ctpop": "libdevice.popc({0}).to({type})",
    "math.powf": "libdevice.pow({0}, {1})",
    "math.round": "libdevice.round({0})",
    "math.roundeven": "libdevice.nearbyint({0})",  # For AMD, one kernel cannot call `rint` on two types.
    "math.sqrt": "libdevice.sqrt({0})",
    "math.trunc": "libdevice.trunc({0})",
}
_FLOAT32 = {"arith.divf": "tl.div_rn({0}, {1})", "math.sqrt": "tl.sqrt_rn({0})"}

_WIDEN_UNSIGNED = ("arith.extui", "arith.uitofp")
_UNSIGNED = tuple(f"arith.{name}ui" for name in ("max", "min", "div", "rem", "ceildiv", "shr"))

_RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_INVERSES = {"lt": ">=", "le": ">", "gt": "<=", "ge": "<"}
_FLOAT_PREDICATES = {
    **{f"o{name}": f"{{0}} {sign} {{1}}" for name, sign in _RELATIONS.items()},
    **{f"u{name}": f"~({{0}} {sign} {{1}})" for name, sign in _INVERSES.items()},
    "one": "({0} < {1}) | ({0} > {1})",
    "ueq": "~(({0} < {1}) | ({0} > {1}))",
    "une": "{0} != {1}",
    "ord": "({0} == {0}) & ({1} == {1})",
    "uno": "({0} != {0}) | ({1} != {1})",
    "false": "({0} < {1}) & ({0} > {1})",
    "true": "~(({0} < {1}) & ({0} > {1}))",
}


def triton_type(dtype: DType) -> str:
    return "tl.int1" if dtype == BOOL else f"tl.{dtype.name}"


def _unsigned(dtype: DType) -> str:
    return "tl.int1" if dtype == BOOL else f"tl.uint{8 * dtype.itemsize}"


def spell(
    name: str, operands: Sequence[str], source: DType, result: DType, predicate: str | None = None
) -> str:
    """`source` is the type of the first operand."""
    relation = str(predicate) if name == "arith.cmpi" else ""
    if name in _UNSIGNED + _WIDEN_UNSIGNED or relation.startswith("u"):
        operands = [f"{each}.to({_unsigned(source)})" for each in operands]
    if relation:
        return f" {_RELATIONS[relation[-2:]]} ".join(operands)
    if predicate is not None:
        return _FLOAT_PREDICATES[predicate].format(*operands)
    if not (format_ := (result == F32 and _FLOAT32.get(name)) or _FORMATS.get(name)):
        raise UnsupportedError(f"The model lowers to {name}, which the triton back end cannot compile.")
    text = format_.format(
        *operands, operands=", ".join(operands), type=triton_type(result), unsigned=_unsigned(result)
    )
    return f"({text}).to({triton_type(result)})" if name in _UNSIGNED else text


def literal(constant: Const) -> str | None:
    """The constant as a Python number, if Triton reads that back as the same bits."""
    if not is_float(constant.dtype):
        return None if constant.dtype == BOOL else str(int(constant.value))
    is_plain = constant.dtype == F32 and 2.0**-126 <= abs(constant.value) < np.inf
    return repr(float(constant.value)) if is_plain else None


def typed(constant: Const, shape: str = "()") -> str:
    """The constant as a tensor."""
    dtype, number = constant.dtype, literal(constant)
    if dtype == BOOL or not any(constant.value.tobytes()):
        number = str(int(constant.value))
    if number is not None:
        return f"tl.full({shape}, {number}, {triton_type(dtype)})"
    integer = np.dtype(f"i{dtype.itemsize}")
    bits = f"tl.full({shape}, {int(constant.value.view(integer))}, tl.{integer})"
    return f"{bits}.to({triton_type(dtype)}, bitcast=True)"
