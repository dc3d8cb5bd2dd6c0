"""Tensors made from sizes and numbers, and what the graph asks and asserts about sizes."""

from __future__ import annotations

import re
from functools import partial
from typing import Any

import torch
from torch import Tensor

from quantir.frontend.torch.dtypes import as_dtype, compute_dtype
from quantir.frontend.torch.rules.table import Rules
from quantir.frontend.torch.symbols import SYMBOLIC, Size, depends_on_values
from quantir.frontend.torch.tracer import Tracer
from quantir.graph import Builder
from quantir.torch_internals import type_to_dtype

aten = torch.ops.aten
rules = Rules("Creation and sizes")

_EXPORTS_WORDS = "Runtime assertion failed for expression (.*) on node .*"


def _natural_dtype(number: Any) -> torch.dtype:
    if isinstance(number, Tensor):
        return torch.get_default_dtype() if number.is_floating_point() else number.dtype
    return type_to_dtype(number.node.pytype if isinstance(number, SYMBOLIC) else type(number))


@rules("aten.scalar_tensor", folds=False)
def scalar(t: Tracer, number: Any, dtype: torch.dtype | None, *_: Any) -> Tensor:
    exact = _natural_dtype(number)
    exact = torch.float64 if exact.is_floating_point else exact
    if isinstance(number, SYMBOLIC):
        number = t.traced(t.symbols.number(number), ())
    elif not isinstance(number, Tensor):
        with t.eagerly():
            return t.constant(torch.tensor(number, dtype=exact).to(dtype or torch.get_default_dtype()))
    return number.reshape(()).to(dtype or torch.get_default_dtype())


@rules("aten.full", folds=False)
def full(t: Tracer, shape: list[Size], number: Any, dtype: torch.dtype | None, *_: Any) -> Tensor:
    element = scalar(t, number, dtype or _natural_dtype(number))
    return t.annotated(element.expand(shape), fill=t.fill(element))


@rules.by_keyword("aten.zeros", "aten.zeros_like", "aten.new_zeros", "aten.zero", folds=False)
@rules.by_keyword("aten.empty.memory_format", "aten.empty_like", "aten.new_empty", folds=False)
@rules.by_keyword("aten.empty_strided", "aten.empty_permuted", "aten.full_like", "aten.new_full", folds=False)
def filled(t: Tracer, x: Any = None, size: Any = None, fill_value: Any = 0.0, dtype: Any = None) -> Tensor:
    """What is not given is as in `x`. An empty tensor gets zeros."""
    return full(t, list(x.shape) if size is None else size, fill_value, dtype or getattr(x, "dtype", None))


rules.by_keyword("aten.ones", "aten.ones_like", "aten.new_ones", folds=False)(partial(filled, fill_value=1.0))


@rules("aten.fill.Scalar", "aten.fill.Tensor", folds=False)
def fill(t: Tracer, x: Tensor, number: Any) -> Tensor:
    return filled(t, x, fill_value=number)


@rules.by_keyword("aten.arange", "aten.arange.start", "aten.arange.start_step")
def arange(t: Tracer, end: Any, dtype: torch.dtype | None, start: Any = 0, step: Any = 1) -> Tensor:
    numbers = (start, end, step)
    if any(isinstance(number, Tensor) or depends_on_values(number) for number in numbers):
        is_real = any(_natural_dtype(number).is_floating_point for number in numbers)
        dtype, count = dtype or (torch.get_default_dtype() if is_real else torch.int64), _count(t, *numbers)
    else:
        example = t.infer(aten.arange.start_step, *numbers, dtype)
        dtype, count = example.dtype, example.shape[0]
    result = t.build([count], Builder.iota, count)
    if not all(isinstance(number, int | torch.SymInt) for number in (start, step)):
        result = result.double()
    result = result if isinstance(step, int) and step == 1 else result * step
    return (result if isinstance(start, int) and start == 0 else result + start).to(dtype)


def _count(t: Tracer, start: Any, end: Any, step: Any) -> Size:
    """The length of a range that depends on the values in a tensor."""
    if isinstance(step, int) and all(isinstance(number, int | torch.SymInt) for number in (start, end)):
        span = end - start if step > 0 else start - end
        t.symbols.require(span >= 0)
        return (span + abs(step) - 1) // abs(step)
    start, end, step = (as_dtype(number, torch.float64) for number in (start, end, step))
    count = ((end - start) / step).ceil()
    t.require(
        ((end - start) * step >= 0) & (count.abs() < 2**62),
        "its step does not lead from its start to its end",
    )
    return t.size(count, "length", signed=False)


@rules("aten.linspace", "aten.linspace.Tensor_Tensor")
@rules("aten.linspace.Tensor_Scalar", "aten.linspace.Scalar_Tensor")
def linspace(t: Tracer, start: Any, end: Any, count: Size, dtype: Any, *options: Any) -> Tensor:
    """Its decomposition computes in the dtype of the ends. Eager mode first casts them to the result's."""
    dtype = dtype or torch.get_default_dtype()
    wide = compute_dtype(dtype) if dtype.is_floating_point else torch.float64
    ends = [scalar(t, number, dtype).to(wide) for number in (start, end)]
    return t.decompose(aten.linspace.Tensor_Tensor, [*ends, count, wide, *options]).to(dtype)


@rules("prims.iota")
def iota(t: Tracer, count: Size, start: Size, step: Size, dtype: torch.dtype, *_: Any) -> Tensor:
    return arange(t, start + count * step, dtype, start, step)


@rules("aten.sym_size.int", folds=False)
def size(t: Tracer, x: Tensor, axis: int) -> Size:
    return x.shape[axis]


@rules("aten.sym_numel", folds=False)
def element_count(t: Tracer, x: Tensor) -> Size:
    return x.numel()


@rules("aten._assert_scalar", folds=False)
def assert_about_numbers(t: Tracer, condition: Any, message: str) -> None:
    if isinstance(condition, Tensor):
        assert_about_values(
            t, condition, re.sub(_EXPORTS_WORDS, r"a number read from a tensor must satisfy \1", message)
        )
    else:
        t.symbols.require(condition)


@rules("aten._assert_async", "aten._assert_async.msg", folds=False)
def assert_about_values(
    t: Tracer, condition: Tensor, message: str = "an assertion of the model failed"
) -> None:
    t.require(condition.bool(), message)
