"""The ops that hold graphs of their own: branches, loops, and regions of autocast or of gradient mode."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from quantir.frontend.torch.boundary import SCALAR_DTYPES
from quantir.frontend.torch.dtypes import as_dtype
from quantir.frontend.torch.symbols import Size, same
from quantir.frontend.torch.tracer import Tracer
from quantir.graph import Value, control_flow
from quantir.graph.control_flow import row_of
from quantir.shape_library.symbolic import Extent
from quantir.torch_internals import pytree

Walk = Callable[[GraphModule, Sequence[Any]], Any]

_SCALAR_DTYPES = {**SCALAR_DTYPES, int: torch.int64, float: torch.float64, bool: torch.bool}


def _gradient_mode(t: Tracer, walk: Walk, _enabled: bool, body: GraphModule, *operands: Any) -> Any:
    return walk(body, operands)


def _autocast(t: Tracer, walk: Walk, device: str, dtype: Any, enabled: bool, _cache: Any, *rest: Any) -> Any:
    """A region for another device leaves the tensors of the CPU alone."""
    body, *operands = rest
    if device != "cpu":
        return walk(body, operands)
    with t.autocasting((dtype or t.autocast or torch.bfloat16) if enabled else None):
        return walk(body, operands)


def _value(t: Tracer, item: Any) -> Value:
    """A number travels as a tensor of rank 0."""
    return t.value(item if isinstance(item, Tensor) else as_dtype(item, _SCALAR_DTYPES[type(item)]))


def _like(t: Tracer, value: Value, *examples: Any) -> Any:
    """What stands for `value` where it may be any of `examples`, with the sizes on which those agree."""
    if not isinstance(examples[0], Tensor):
        return t.call(torch.ops.aten.item.default, [t.traced(value, ())], {})
    shape: list[Size] = []
    for axis, extent in enumerate(value.shape[: examples[0].ndim]):  # A complex value has one axis more.
        size, *others = (x.shape[axis] for x in examples)
        is_known = all(same(size, other) for other in others) and t.symbols.is_known(size)
        shape.append(size if is_known else t.symbols.unbacked(extent))
    return t.traced(value, shape)


class _Body:
    """A subgraph as a function of the builder's values. `results` are from its last call."""

    def __init__(
        self, t: Tracer, walk: Walk, graph: GraphModule, like: Sequence[Any], fixed: Sequence[Any]
    ) -> None:
        self._t, self._walk, self._graph, self._like, self._fixed = t, walk, graph, like, fixed
        self.results: list[Any] = []

    def __call__(self, *values: Value) -> list[Value]:
        t = self._t
        with t.region():
            operands = [_like(t, value, like) for value, like in zip(values, self._like, strict=True)]
            self.results = pytree.tree_leaves(self._walk(self._graph, [*operands, *self._fixed]))
            return [_value(t, result) for result in self.results]


def _cond(t: Tracer, walk: Walk, condition: Any, *rest: Any) -> Any:
    *graphs, operands = rest
    if not isinstance(condition, Tensor):
        condition = torch.scalar_tensor(condition, dtype=torch.bool)
    condition = condition.bool().reshape(())
    if (known := t.fill(condition)) is not None:
        return walk(graphs[not known], operands)
    arms = [_Body(t, walk, graph, (), operands) for graph in graphs]
    values = control_flow.branch(t.g, t.value(condition), *arms)
    examples = zip(*(arm.results for arm in arms if arm.results), strict=True)
    return [_like(t, value, *each) for value, each in zip(values, examples, strict=True)]


def _while_loop(t: Tracer, walk: Walk, test: GraphModule, step: GraphModule, carried: Any, fixed: Any) -> Any:
    condition, body = (_Body(t, walk, graph, carried, fixed) for graph in (test, step))
    values = control_flow.loop(
        t.g,
        [_value(t, item) for item in carried],
        lambda _, *values: body(*values),
        condition=lambda *values: condition(*values)[0],
    )
    return [_like(t, *pair) for pair in zip(values, carried, strict=True)]


def _scan(t: Tracer, walk: Walk, step: GraphModule, carried: Any, inputs: Any, fixed: Any) -> Any:
    length, own = inputs[0].shape[0], len(carried)
    body = _Body(t, walk, step, [*carried, *(x.new_empty(x.shape[1:]) for x in inputs)], fixed)
    sources = list(map(t.value, inputs))

    def take_rows(number: Extent, *values: Value) -> list[Value]:
        return body(*values, *(row_of(t.g, x, number) for x in sources))

    values = control_flow.repeat(t.g, t.symbols.extent(length), list(map(t.value, carried)), take_rows)
    stacks = [
        t.traced(x, (length, *row.shape)) for x, row in zip(values[own:], body.results[own:], strict=True)
    ]
    return [*(_like(t, *pair) for pair in zip(values, carried, strict=False)), *stacks]


def _map(t: Tracer, walk: Walk, body: GraphModule, inputs: Any, fixed: Any) -> Any:
    return _scan(t, walk, body, [], inputs, fixed)


def _with_effects(t: Tracer, walk: Walk, _token: Any, op: Any, *arguments: Any, **keywords: Any) -> Any:
    """A token only keeps an op such as a check in order, as the walk does anyway."""
    results = t.call(op, arguments, keywords)
    return [torch.zeros(0), *(results if isinstance(results, tuple) else [results])]


REGIONS: dict[str, Callable[..., Any]] = {
    "wrap_with_set_grad_enabled": _gradient_mode,
    "wrap_with_autocast": _autocast,
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "map_impl": _map,
    "with_effects": _with_effects,
}
