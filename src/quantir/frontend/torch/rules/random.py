"""Ops that draw random numbers. They have eager mode's distributions, but not its stream of numbers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from quantir.errors import InvalidModelError
from quantir.frontend.torch.dtypes import as_dtype, compute_dtype, to_numpy
from quantir.frontend.torch.rules.table import Rules, aten_op
from quantir.frontend.torch.symbols import Size
from quantir.frontend.torch.tracer import Tracer
from quantir.graph import Value
from quantir.graph.random import Stream

rules = Rules("Random numbers", folds=False)


def _draw(t: Tracer, method: Callable[..., Value], shape: Any, *arguments: Any) -> Tensor:
    """One of a stream's distributions, whose arguments start with the shape."""
    arguments = tuple(to_numpy(each) if isinstance(each, torch.dtype) else each for each in arguments)
    return t.build(shape, lambda g, *given: method(Stream(g), *given), list(shape), *arguments)


def _type(x: Tensor | None, size: Any, dtype: torch.dtype | None) -> tuple[Any, torch.dtype]:
    """What is not given is as in `x`."""
    return (size, dtype or torch.get_default_dtype()) if x is None else (x.shape, dtype or x.dtype)


def _expect(t: Tracer, holds: Any, problem: str) -> None:
    """Eager mode checks its parameters."""
    if isinstance(holds, Tensor):
        t.require(holds, problem)
    elif isinstance(holds, torch.SymBool):
        t.symbols.require(holds)
    elif not holds:
        raise InvalidModelError(problem)


def _are_numbers(*parameters: Any) -> bool:
    return all(isinstance(each, int | float) for each in parameters)


@rules.by_keyword("aten.rand", "aten.rand_like", "aten.uniform")
@rules.by_keyword("aten.rand.generator", "aten.rand_like.generator")
def uniform(
    t: Tracer, x: Any = None, size: Any = None, dtype: Any = None, from_: Any = 0, to: Any = 1
) -> Tensor:
    shape, dtype = _type(x, size, dtype)
    _expect(t, from_ <= to, "its lower bound is above its upper one")
    if _are_numbers(from_, to):
        return _draw(t, Stream.uniform, shape, dtype, from_, to)
    numbers = (_draw(t, Stream.unit, shape, dtype).to(compute_dtype(dtype)) * (to - from_) + from_).to(dtype)
    return torch.where(numbers == to, as_dtype(from_, dtype), numbers)


@rules.by_keyword("aten.randn", "aten.randn_like", "aten.normal.float_float", "aten.normal_functional")
@rules.by_keyword("aten.randn.generator", "aten.randn_like.generator")
def normal(
    t: Tracer, x: Any = None, size: Any = None, dtype: Any = None, mean: Any = 0, std: Any = 1
) -> Tensor:
    shape, dtype = _type(x, size, dtype)
    _expect(t, std >= 0, "its standard deviation is negative")
    numbers = _draw(t, Stream.normal, shape, dtype)
    is_standard = _are_numbers(mean, std) and (mean, std) == (0, 1)
    return (numbers if is_standard else numbers * std + mean).to(dtype)


@rules("aten.normal.Tensor_float", "aten.normal.float_Tensor", "aten.normal.Tensor_Tensor")
def normal_of_tensors(t: Tracer, mean: Any, std: Any, _generator: None) -> Tensor:
    tensors = [each for each in (mean, std) if isinstance(each, Tensor)]
    return normal(t, None, torch.broadcast_shapes(*(x.shape for x in tensors)), tensors[0].dtype, mean, std)


@rules("aten.log_normal")
def log_normal(t: Tracer, x: Tensor, mean: Any, std: Any, _generator: None) -> Tensor:
    return normal(t, x, None, compute_dtype(x.dtype), mean, std).exp().to(x.dtype)


@rules("aten.exponential")
def exponential(t: Tracer, x: Tensor, rate: Any, _generator: None) -> Tensor:
    _expect(t, rate > 0, "its rate is not positive")
    return (-_draw(t, Stream.open_unit, x.shape, x.dtype).log() / rate).to(x.dtype)


@rules("aten.cauchy")
def cauchy(t: Tracer, x: Tensor, median: Any, scale: Any, _generator: None) -> Tensor:
    _expect(t, scale > 0, "its scale is not positive")
    angles = (_draw(t, Stream.open_unit, x.shape, x.dtype) - 0.5) * math.pi
    return (angles.tan() * scale + median).to(x.dtype)


@rules("aten.geometric")
def geometric(t: Tracer, x: Tensor, p: Any, _generator: None) -> Tensor:
    _expect(t, (p > 0) & (p < 1), "its probability is not between 0 and 1")
    unit = _draw(t, Stream.open_unit, x.shape, x.dtype)
    return (unit.log() / as_dtype(-p, unit.dtype).log1p()).ceil().to(x.dtype)


def _integers(t: Tracer, shape: Any, dtype: torch.dtype, first: Any, last: Any) -> Tensor:
    _expect(t, first <= last, "its range is empty")
    return _draw(t, Stream.integers, shape, *(as_dtype(end, torch.int64) for end in (first, last))).to(dtype)


@rules.by_keyword("aten.randint", "aten.randint.low", "aten.randint.generator", "aten.randint.low_generator")
@rules.by_keyword("aten.randint_like", "aten.randint_like.low_dtype", "aten.randint_like.Tensor")
def randint(t: Tracer, high: Any, low: Any = 0, x: Any = None, size: Any = None, dtype: Any = None) -> Tensor:
    shape, dtype = _type(x, size, dtype or (torch.int64 if x is None else None))
    return _integers(t, shape, dtype, low, (high.long() if isinstance(high, Tensor) else high) - 1)


@rules.by_keyword("aten.random", "aten.random.to", "aten.random.from")
def random(t: Tracer, x: Tensor, from_: Any = 0, to: Any = None) -> Tensor:
    """Without `to`, it reaches as far as the dtype holds every integer."""
    if x.is_floating_point():
        most = round(2 / torch.finfo(x.dtype).eps)
    else:
        most = 1 if x.dtype == torch.bool else torch.iinfo(x.dtype).max
    return _integers(t, x.shape, x.dtype, from_, most if to is None else to - 1)


@rules.by_keyword("aten.randperm", "aten.randperm.generator")
def randperm(t: Tracer, n: Size, dtype: torch.dtype | None) -> Tensor:
    limits = torch.iinfo(torch.int64)
    return _integers(t, [n], torch.int64, limits.min, limits.max).argsort().to(dtype or torch.int64)


@rules.by_keyword("aten.bernoulli", "aten.bernoulli.p", "aten.bernoulli.Tensor")
def bernoulli(t: Tracer, x: Tensor, p: Any = None) -> Tensor:
    p = x if p is None else p
    _expect(t, (p >= 0) & (p <= 1), "a probability is not between 0 and 1")
    return _draw(t, Stream.bernoulli, x.shape, p if isinstance(p, Tensor) else as_dtype(p, torch.float32)).to(
        x.dtype
    )


@rules("aten.multinomial")
def multinomial(t: Tracer, weights: Tensor, count: Size, replacement: bool, _generator: None) -> Tensor:
    """Without replacement, the classes race: each arrives after an exponential time, at its weight's rate."""
    rows = torch.atleast_2d(weights).to(compute_dtype(weights.dtype))
    t.require((rows >= 0) & (rows < math.inf), "a probability is negative, infinite or NaN")
    largest = rows.amax(1, keepdim=True)
    t.require(largest > 0, "the probabilities of a row are all zero")
    rows = rows / largest
    if replacement:
        drawn = t.build([rows.shape[0], count], lambda g, *given: Stream(g).categorical(*given), rows, count)
    else:
        t.symbols.require(count <= rows.shape[1])
        drawn = (rows / exponential(t, rows, 1.0, None)).topk(count).indices
    return drawn.reshape(*weights.shape[:-1], count)


@rules("aten.native_dropout")
def native_dropout(t: Tracer, x: Tensor, p: float, training: bool | None) -> tuple[Tensor, Tensor]:
    if training is False:
        return x, torch.ones_like(x, dtype=torch.bool)
    kept = bernoulli(t, x.new_empty(x.shape, dtype=torch.bool), 1 - p)
    return x * (kept.to(x.dtype) / (1 - p if p < 1 else 1)), kept


@rules("aten.dropout")
def dropout(t: Tracer, x: Tensor, p: float, training: bool) -> Tensor:
    return native_dropout(t, x, p, training)[0] if training and p else x


def attention_with_dropout(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *options: Any
) -> Tensor:
    """PyTorch's own spelling, which takes only a mask that is added."""
    p, is_causal, scale, grouped = options
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0, -math.inf).to(query.dtype)
    attend = aten_op("aten._scaled_dot_product_attention_math")
    result: Tensor = attend(query, key, value, mask, p, is_causal, scale=scale, enable_gqa=grouped)[0]
    return result


@rules("aten.rrelu_with_noise_functional")
def rrelu_with_noise(t: Tracer, x: Tensor, noise: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    low, high, training, _generator = options
    if not training:
        return torch.nn.functional.leaky_relu(x, (low + high) / 2), noise
    slopes = torch.where(x <= 0, uniform(t, x, from_=low, to=high), 1)
    return x * slopes, slopes


@rules("aten.rrelu")
def rrelu(t: Tracer, x: Tensor, *options: Any) -> Tensor:
    return rrelu_with_noise(t, x, x, *options)[0]
