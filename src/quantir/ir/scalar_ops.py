"""The NumPy meaning of the scalar ops of the arith and math dialects, applied elementwise.

MLIR integers are signless. Here they are held as signed NumPy integers (`i1` as bool, `index` as int64), and
an op that reads them as unsigned views their bits that way. Where MLIR leaves a result undefined, such as a
division by zero, the value is unspecified but nothing is raised: the lane may be one that a `select` drops.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from quantir.arithmetic import Array
from quantir.arithmetic.functions import FUNCTIONS, REAL_FUNCTIONS, in_double, round_half_away


def _unsigned(x: Array) -> Array:
    return x.view(f"u{x.itemsize}")


def _signed(x: Array) -> Array:
    """As a signed number, a set `i1` is -1."""
    return -x.astype(np.int8) if x.dtype == bool else x


def _bits(x: Array) -> Array:
    return x.view(np.int8) if x.dtype == bool else x


def _wide(x: Array) -> Array:
    """Half-precision operands are computed in float32, and the result is rounded once."""
    return x.astype(np.float32) if x.itemsize < 4 else x


def _same(x: Array) -> Array:
    return x


def _divide_up(a: Array, b: Array) -> Array:
    return np.asarray(a // b + (a % b != 0))


def _maximum(a: Array, b: Array) -> Array:
    """IEEE 754 `maximum`: NaN wins, and -0 is below +0."""
    return np.where(a == b, np.where(np.signbit(a), b, a), np.maximum(a, b))


def _minimum(a: Array, b: Array) -> Array:
    return np.where(a == b, np.where(np.signbit(a), a, b), np.minimum(a, b))


def _leading_zeros(x: Array) -> Array:
    for shift in (1, 2, 4, 8, 16, 32):
        x = x | (x >> shift)
    return np.asarray(np.bitwise_count(~x))


TRANSCENDENTAL: dict[str, Callable[..., Any]] = {
    **{f"math.{name}": FUNCTIONS[name].evaluate for name in f"{REAL_FUNCTIONS} atan2 erf erfc".split()},
    "math.cbrt": in_double(np.cbrt),
    "math.exp2": in_double(np.exp2),
    "math.fpowi": in_double(np.power),
    "math.powf": in_double(np.power),
}
"""The ops that a target takes from its math library, where it has instructions for the others."""

# Each op is listed under the way it reads its operands. Its value is then converted to the result type.
_BY_READING: dict[Callable[[Array], Array], dict[str, Callable[..., Any]]] = {
    _wide: {
        "arith.addf": np.add,
        "arith.divf": np.divide,
        "arith.extf": _same,
        "arith.fptosi": lambda x: x.astype(np.int64),
        "arith.fptoui": lambda x: np.where(
            x < 2.0**63, x.astype(np.int64).view(np.uint64), x.astype(np.uint64)
        ),
        "arith.maximumf": _maximum,
        "arith.maxnumf": np.fmax,
        "arith.minimumf": _minimum,
        "arith.minnumf": np.fmin,
        "arith.mulf": np.multiply,
        "arith.negf": np.negative,
        "arith.remf": np.fmod,
        "arith.subf": np.subtract,
        "arith.truncf": _same,
        "math.absf": np.abs,
        "math.ceil": np.ceil,
        "math.clampf": np.clip,
        "math.copysign": np.copysign,
        "math.floor": np.floor,
        "math.isfinite": np.isfinite,
        "math.isinf": np.isinf,
        "math.isnan": np.isnan,
        "math.round": round_half_away,
        "math.roundeven": np.rint,
        "math.rsqrt": FUNCTIONS["rsqrt"].evaluate,
        "math.sqrt": np.sqrt,
        "math.trunc": np.trunc,
    },
    _same: {
        "arith.select": np.where,
        "math.fma": in_double(lambda a, b, c: a * b + c),
        **TRANSCENDENTAL,
    },
    _bits: {
        "arith.addi": np.add,
        "arith.andi": np.bitwise_and,
        "arith.muli": np.multiply,
        "arith.ori": np.bitwise_or,
        "arith.shli": np.left_shift,
        "arith.subi": np.subtract,
        "arith.trunci": _same,
        "arith.xori": np.bitwise_xor,
    },
    _signed: {
        "arith.ceildivsi": _divide_up,
        "arith.divsi": FUNCTIONS["divide"].evaluate,
        "arith.extsi": _same,
        "arith.floordivsi": np.floor_divide,
        "arith.index_cast": _same,
        "arith.maxsi": np.maximum,
        "arith.minsi": np.minimum,
        "arith.remsi": np.fmod,
        "arith.shrsi": np.right_shift,
        "arith.sitofp": _same,
        "math.absi": np.abs,
        "math.ipowi": lambda a, n: np.where((n >= 0) | (np.abs(a) == 1), np.power(a, np.abs(n)), 0),
    },
    _unsigned: {
        "arith.ceildivui": _divide_up,
        "arith.divui": np.floor_divide,
        "arith.extui": _same,
        "arith.index_castui": _same,
        "arith.maxui": np.maximum,
        "arith.minui": np.minimum,
        "arith.remui": np.remainder,
        "arith.shrui": np.right_shift,
        "arith.uitofp": _same,
        "math.ctlz": _leading_zeros,
        "math.ctpop": np.bitwise_count,
        "math.cttz": lambda x: np.bitwise_count(~x & (x - 1)),
    },
}
_OPS = {name: (read, function) for read, ops in _BY_READING.items() for name, function in ops.items()}

_RELATIONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def _compare_integers(predicate: str, a: Array, b: Array) -> Any:
    read = _unsigned if predicate.startswith("u") else _signed
    return _RELATIONS[predicate[-2:]](read(a), read(b))


def _compare_floats(predicate: str, a: Array, b: Array) -> Any:
    a, b, relation = _wide(a), _wide(b), _RELATIONS.get(predicate[1:])
    if_ordered = relation(a, b) if relation else predicate in ("ord", "true")
    return np.where(np.isnan(a) | np.isnan(b), predicate.startswith(("u", "true")), if_ordered)


def can_evaluate(name: str) -> bool:
    """Whether `evaluate` knows the op, named as in `arith.addf`."""
    return name in _OPS or name in ("arith.bitcast", "arith.cmpf", "arith.cmpi")


def evaluate(name: str, operands: Sequence[Array], result: DTypeLike, predicate: str | None = None) -> Array:
    """Apply a scalar op to broadcastable arrays. `predicate` is a comparison's, spelled as in IR."""
    arrays = [np.asarray(operand) for operand in operands]
    if name == "arith.bitcast":
        return arrays[0].view(result)
    with np.errstate(all="ignore"):
        if name in _OPS:
            read, function = _OPS[name]
            value = np.asarray(function(*map(read, arrays)))
        elif predicate is None:
            raise ValueError(f"{name} is neither a known scalar op nor a comparison with a predicate")
        else:
            compare = _compare_integers if name == "arith.cmpi" else _compare_floats
            value = np.asarray(compare(predicate, *arrays))
        if np.dtype(result) == bool and value.dtype != bool:
            value = np.asarray(value & 1)
        return value.astype(result, copy=False)
