"""Complex tensors, each of which is traced as two real ones.

An op that has a complex operand, number or dtype never reaches an ordinary rule. It has a rule in
`on_complex`, or is decomposed by PyTorch. Those rules serve all overloads of an op, and take the op first.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from quantir.errors import UnsupportedError
from quantir.frontend.torch.dtypes import as_dtype, compute_dtype
from quantir.frontend.torch.rules.table import Convert, Rules
from quantir.frontend.torch.schemas import leaves_of, split
from quantir.frontend.torch.tracer import Rule, Tracer
from quantir.torch_internals import OpOverload, common_dtype, schema

rules = Rules("Complex tensors")

Parts = tuple[Tensor, Tensor]

_ON_COMPLEX: dict[str, Callable[..., Any]] = {}


def on_complex(names: str) -> Callable[[Convert], Convert]:
    """Register a rule for the ATen ops that are named, with spaces between."""

    def register(convert: Convert) -> Convert:
        _ON_COMPLEX.update((name if "." in name else f"aten.{name}", convert) for name in names.split())
        return convert

    return register


def complex_rule(op: OpOverload) -> Rule | None:
    """The rule for `op` when it meets something complex."""
    convert = None if schema(op).is_mutable else _ON_COMPLEX.get(str(op.overloadpacket))
    return convert and Rule(functools.partial(convert, op))


def _is_complex(x: Any) -> bool:
    return x.is_complex() if isinstance(x, Tensor) else isinstance(x, complex)


def _parts(t: Tracer, x: Any, dtype: torch.dtype) -> Parts:
    """A tensor or a number, real or complex, as two tensors of the real `dtype`."""
    if not _is_complex(x):
        return (x := as_dtype(x, dtype)), torch.zeros_like(x)
    real, imag = t.parts(x) if isinstance(x, Tensor) else (x.real, x.imag)
    return as_dtype(real, dtype), as_dtype(imag, dtype)


def _joined(t: Tracer, parts: Parts, dtype: torch.dtype) -> Tensor:
    return t.complex(*(part.to(dtype.to_real()) for part in torch.broadcast_tensors(*parts)))


def _arithmetic(t: Tracer, function: Callable[..., Parts], *operands: Any) -> Tensor:
    """`function` takes both parts of each operand, in at least single precision."""
    dtype = common_dtype(*operands)
    parts = (part for x in operands for part in _parts(t, x, compute_dtype(dtype.to_real())))
    return _joined(t, function(*parts), dtype)


# Into and out of complex tensors.


@rules("aten.complex")
def from_parts(t: Tracer, real: Tensor, imag: Tensor) -> Tensor:
    return t.complex(*torch.broadcast_tensors(real, imag))


@rules("aten.polar")
def polar(t: Tracer, radius: Tensor, angle: Tensor) -> Tensor:
    return t.complex(radius * angle.cos(), radius * angle.sin())


@rules("aten.view_as_complex", "aten.view_as_complex_copy")
def from_pairs(t: Tracer, pairs: Tensor) -> Tensor:
    return t.complex(*pairs.unbind(-1))


@on_complex("view_as_real view_as_real_copy")
def to_pairs(op: OpOverload, t: Tracer, z: Tensor) -> Tensor:
    return torch.stack(t.parts(z), -1)


@on_complex("real imag")
def one_part(op: OpOverload, t: Tracer, z: Tensor) -> Tensor:
    return t.parts(z)[op is torch.ops.aten.imag.default]


def _by_name(op: OpOverload, arguments: tuple[Any, ...]) -> dict[str, Any]:
    return dict(zip((parameter.name for parameter in schema(op).arguments), arguments, strict=True))


def _call(op: OpOverload, named: dict[str, Any]) -> Any:
    args, kwargs = split(op, list(named.values()))
    return op(*args, **kwargs)


@on_complex("_to_copy to type_as prims.convert_element_type")
def cast(op: OpOverload, t: Tracer, x: Tensor, *rest: Any) -> Tensor:
    """A real dtype drops the imaginary part."""
    named = _by_name(op, (x, *rest))
    dtype = named["other"].dtype if "other" in named else named["dtype"] or x.dtype
    if dtype == x.dtype:
        return x
    if dtype.is_complex:
        return t.complex(*_parts(t, x, dtype.to_real()))
    return x != 0 if dtype == torch.bool else t.parts(x)[0].to(dtype)


@on_complex("sym_size sym_numel")
def size(op: OpOverload, t: Tracer, z: Tensor, *axis: int) -> Any:
    return z.shape[axis[0]] if axis else z.numel()


@on_complex("alias clone contiguous detach lift_fresh lift_fresh_copy resolve_conj resolve_neg prims.view_of")
def identity(op: OpOverload, t: Tracer, z: Tensor, *_: Any) -> Tensor:
    return z


@on_complex("_assert_tensor_metadata")
def nothing(op: OpOverload, t: Tracer, *_: Any) -> None:
    return None


# Ops that treat each part alike.

_DATA = ("self", "a", "other", "tensors", "weight", "src", "source", "values", "value", "fill_value", "s")
"""The names of the arguments that hold elements, as opposed to positions, masks and sizes."""


@on_complex("reshape _unsafe_view _reshape_alias flatten unflatten unsqueeze squeeze permute transpose t")
@on_complex(
    "expand repeat slice select narrow split_with_sizes unsafe_split_with_sizes unbind cat stack copy"
)
@on_complex("constant_pad_nd pad flip roll slice_scatter select_scatter diagonal diagonal_scatter tril triu")
@on_complex("as_strided as_strided_copy as_strided_scatter unfold repeat_interleave")
@on_complex(
    "embedding index_select gather index _unsafe_index index_put _unsafe_index_put index_copy index_fill"
)
@on_complex(
    "take put scatter_add masked_select masked_scatter masked_fill where neg _neg_view sum mean cumsum"
)
@on_complex("scalar_tensor full full_like new_full fill zero zeros zeros_like new_zeros")
@on_complex("empty empty_like new_empty empty_strided empty_permuted")
@on_complex("prims.squeeze prims.transpose prims.broadcast_in_dim prims.rev")
def each_part(op: OpOverload, t: Tracer, *arguments: Any) -> Any:
    named = _by_name(op, arguments)
    data = {name: x for name, x in named.items() if name in _DATA and x is not None}
    given = list(leaves_of(list(data.values())))
    if not given and not named.get("dtype"):
        raise UnsupportedError("its mask or condition is complex")
    promotes = op.overloadpacket.__name__ in ("cat", "stack", "where")
    dtype = named.get("dtype") or common_dtype(*(given if promotes else given[:1]))
    options = {"dtype": dtype.to_real()} if "dtype" in named else {}

    def part(x: Any, which: int) -> Any:
        if isinstance(x, list):
            return [part(item, which) for item in x]
        if isinstance(x, Tensor):
            return _parts(t, x, dtype.to_real())[which]
        return (x.real, x.imag)[which] if isinstance(x, complex) else (x, 0)[which]

    def call(which: int) -> Any:
        return _call(op, named | options | {name: part(x, which) for name, x in data.items()})

    if not dtype.is_complex:
        return call(0) | call(1) if dtype == torch.bool else call(0)
    real, imag = call(0), call(1)
    return t.complex(real, imag) if isinstance(real, Tensor) else list(map(t.complex, real, imag))


@on_complex("view")
def view(op: OpOverload, t: Tracer, x: Tensor, target: Any) -> Any:
    """As another dtype, a complex tensor shows its parts in turn along the last axis."""
    if not isinstance(target, torch.dtype):
        return each_part(op, t, x, target)
    if target == x.dtype:
        return x
    flat = (torch.view_as_real(x).flatten(-2) if x.is_complex() else x).view(target.to_real())
    return torch.view_as_complex(flat.unflatten(-1, (-1, 2))) if target.is_complex else flat


@on_complex("ones ones_like new_ones eye")
def real_valued(op: OpOverload, t: Tracer, *arguments: Any) -> Tensor:
    named = _by_name(op, arguments)
    dtype = named["dtype"] or named["self"].dtype
    like = {"self": named["self"].real} if "self" in named else {}
    result: Tensor = _call(op, named | like | {"dtype": dtype.to_real()})
    return result.to(dtype)


@on_complex("scatter index_add")
def scatter(op: OpOverload, t: Tracer, *arguments: Any) -> Tensor:
    named = _by_name(op, arguments)
    if named.get("reduce", "add") != "add":
        raise UnsupportedError("it multiplies complex elements")
    if named.get("alpha", 1) != 1:
        named |= {"source": named["source"] * named["alpha"], "alpha": 1}
    result: Tensor = each_part(op, t, *named.values())
    return result


@on_complex("conj _conj conj_physical _conj_physical prims.conj prims.conj_physical")
def conjugate(op: OpOverload, t: Tracer, z: Tensor) -> Tensor:
    return t.complex(z.real, -z.imag)


# Arithmetic.


@on_complex("add sub")
def add(op: OpOverload, t: Tracer, x: Any, y: Any, alpha: Any = 1) -> Tensor:
    combine = getattr(torch, op.overloadpacket.__name__)
    dtype, y = common_dtype(x, y), y if alpha == 1 else y * alpha
    return _arithmetic(t, lambda a, b, c, d: (combine(a, c), combine(b, d)), x, y).to(dtype)


def _bilinear(t: Tracer, product: Callable[[Tensor, Tensor], Tensor], x: Any, y: Any) -> Tensor:
    def parts(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Parts:
        if not _is_complex(x):
            return product(a, c), product(a, d)
        if not _is_complex(y):
            return product(a, c), product(b, c)
        return product(a, c) - product(b, d), product(a, d) + product(b, c)

    return _arithmetic(t, parts, x, y)


@on_complex("mul mm bmm matmul mv dot")
def multiply(op: OpOverload, t: Tracer, x: Any, y: Any) -> Tensor:
    return _bilinear(t, torch.mul if op.overloadpacket is torch.ops.aten.mul else torch.matmul, x, y)


@on_complex("convolution _convolution")
def convolve(op: OpOverload, t: Tracer, x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    y = _bilinear(t, lambda a, b: op(a, b, None, *rest), x, weight)
    return y if bias is None else y + bias.reshape(-1, *[1] * (weight.ndim - 2))


def _quotient(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Parts:
    """Smith's method, in which no square overflows."""
    is_wide = c.abs() >= d.abs()
    large, small = torch.where(is_wide, c, d), torch.where(is_wide, d, c)
    ratio = torch.where(large == 0, 0, small / large)
    divisor = large + small * ratio
    real = torch.where(is_wide, a + b * ratio, a * ratio + b)
    return real / divisor, torch.where(is_wide, b - a * ratio, b * ratio - a) / divisor


@on_complex("div")
def divide(op: OpOverload, t: Tracer, x: Any, y: Any, rounding: str | None = None) -> Tensor:
    if rounding is not None:
        raise UnsupportedError("a complex quotient cannot be rounded")
    return _arithmetic(t, _quotient if _is_complex(y) else lambda a, b, c, _: (a / c, b / c), x, y)


@on_complex("pow")
def power(op: OpOverload, t: Tracer, x: Any, y: Any) -> Tensor:
    if isinstance(y, int | float) and y in range(-3, 4):
        whole = functools.reduce(torch.mul, [x] * abs(int(y))) if y else torch.ones_like(x)
        return whole if y >= 0 else whole.reciprocal()
    if isinstance(y, float) and abs(y) == 0.5:
        result: Tensor = x.sqrt() if y > 0 else x.rsqrt()
        return result
    base, exponent = (as_dtype(operand, common_dtype(x, y)) for operand in (x, y))
    vanishes = (base == 0) & (exponent.real > 0)
    return torch.where(exponent == 0, 1, torch.where(vanishes, 0, (exponent * base.log()).exp()))


def _square_root(a: Tensor, b: Tensor) -> Parts:
    """The larger part comes first, since nothing cancels in it."""
    large = (0.5 * torch.hypot(a, b) + 0.5 * a.abs()).sqrt()
    small = torch.where(large == 0, 0, b.abs() / (2 * large))
    return torch.where(a < 0, small, large), torch.where(a < 0, large, small).copysign(b)


def _tanh(a: Tensor, b: Tensor) -> Parts:
    """By the sum formula, since `sinh / cosh` overflows."""
    real, imag = a.tanh(), b.tan()
    return _quotient(real, imag, torch.ones_like(a), real * imag)


_BY_PARTS: dict[str, Callable[[Tensor, Tensor], Parts]] = {
    "exp": lambda a, b: (a.exp() * b.cos(), torch.where(b == 0, b, a.exp() * b.sin())),
    "log": lambda a, b: (torch.hypot(a, b).log(), torch.atan2(b, a)),
    "sqrt": _square_root,
    "sin": lambda a, b: (a.sin() * b.cosh(), a.cos() * b.sinh()),
    "cos": lambda a, b: (a.cos() * b.cosh(), -a.sin() * b.sinh()),
    "sinh": lambda a, b: (a.sinh() * b.cos(), a.cosh() * b.sin()),
    "cosh": lambda a, b: (a.cosh() * b.cos(), a.sinh() * b.sin()),
    "tan": lambda a, b: _tanh(b, a)[::-1],
    "tanh": _tanh,
}

_BY_OTHERS: dict[str, Callable[[Tensor], Tensor]] = {
    "abs": lambda z: torch.hypot(z.real, z.imag),
    "angle": lambda z: torch.atan2(z.imag, z.real),
    "sgn": lambda z: torch.where(z == 0, 0, z / z.abs()),
    "reciprocal": lambda z: torch.ones_like(z) / z,
    "rsqrt": lambda z: z.sqrt().reciprocal(),
    "log2": lambda z: z.log() / math.log(2),
    "log10": lambda z: z.log() / math.log(10),
    "sigmoid": lambda z: (1 + (-z).exp()).reciprocal(),
    "isnan": lambda z: z.real.isnan() | z.imag.isnan(),
    "isfinite": lambda z: z.real.isfinite() & z.imag.isfinite(),
    "isinf": lambda z: z.real.isinf() | z.imag.isinf(),
}


@on_complex(" ".join([*_BY_PARTS, *_BY_OTHERS]))
def function(op: OpOverload, t: Tracer, z: Tensor) -> Tensor:
    name = op.overloadpacket.__name__
    return _arithmetic(t, _BY_PARTS[name], z) if name in _BY_PARTS else _BY_OTHERS[name](z)


@on_complex("eq ne")
def compare(op: OpOverload, t: Tracer, x: Any, y: Any) -> Tensor:
    (a, b), (c, d) = (_parts(t, operand, common_dtype(x, y).to_real()) for operand in (x, y))
    return (a == c) & (b == d) if op.overloadpacket is torch.ops.aten.eq else (a != c) | (b != d)


@on_complex("any all nonzero logical_not logical_and logical_or logical_xor")
def on_truth(op: OpOverload, t: Tracer, *arguments: Any) -> Any:
    return _call(op, _by_name(op, tuple(x != 0 if isinstance(x, Tensor) else x for x in arguments)))


@on_complex("var")
def variance(op: OpOverload, t: Tracer, z: Tensor, *rest: Any) -> Tensor:
    real, imag = (_call(op, _by_name(op, (part, *rest))) for part in t.parts(z))
    return torch.add(real, imag)
