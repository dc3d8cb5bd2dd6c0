"""Runs ATen ops on tensors that have no data, and builds the graph's ops for them.

A traced tensor is a `FakeTensor`, so PyTorch's own shape and dtype rules apply to it, and a rule is ordinary
PyTorch code whose every op comes back here. An op is taken by the first of these that applies:

1. If its operands are small constants, eager mode computes it. Weights are left to the passes.
2. Its rule builds it, or spells it with other ops.
3. PyTorch's decomposition spells it with other ops.

Traced tensors are values: all are contiguous, and none shares memory with another. A complex one is held as
its two parts, and has rules of its own. To the builder it is real, with a last axis of 2.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from quantir.arithmetic import Array
from quantir.dialects.emitter import IrBuilder
from quantir.errors import Error, InvalidModelError, UnsupportedError
from quantir.frontend.torch import autocast
from quantir.frontend.torch.dtypes import to_array, to_numpy, to_torch
from quantir.frontend.torch.schemas import (
    ImpureError,
    bind,
    functional_form,
    is_complex_call,
    is_view,
    leaves_of,
    map_tensors,
    split,
    updates_statistics,
    writes_first_argument,
)
from quantir.frontend.torch.symbols import SYMBOLIC, Size, Symbols, depends_on_values
from quantir.graph import Value
from quantir.graph.views import Alias
from quantir.shape_library.symbolic import maximum
from quantir.torch_internals import (
    FakeTensor,
    FakeTensorMode,
    OpOverload,
    TorchDispatchMode,
    decomposition_table,
    enable_python_dispatcher,
    is_composite,
    schema,
    without_dispatch,
    without_dispatch_modes,
)

FOLD_LIMIT = 1 << 16
"""The most elements that an op on constants may make at import."""

_FREE = {
    getattr(torch.ops.aten, name)
    for name in ("expand", "permute", "select", "slice", "t", "transpose", "unsqueeze")
}
"""Views that copy nothing whatever the strides, so that a broadcast constant stays small."""

_CPU = torch.device("cpu")
_DATA_DEPENDENT = (torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output)


@dataclass(frozen=True)
class Rule:
    """`convert(tracer, *arguments)` takes all of the op's arguments by position. See `rules.table`."""

    convert: Callable[..., Any]
    folds: bool = True


@dataclass
class _Facts:
    """What a traced tensor stands for: a value of the graph or a constant, and what else is known of it."""

    value: Value | None = None
    constant: Tensor | None = None
    is_weight: bool = False
    fill: Any = None  # The number that every element equals.
    narrow: Tensor | None = None  # The same numbers in a narrower dtype.
    parts: tuple[Tensor, Tensor] | None = None  # Of a complex tensor.
    is_shared: bool = False  # In eager mode, writing to it would show elsewhere.


class Tracer(TorchDispatchMode):
    def __init__(
        self,
        g: IrBuilder,
        symbols: Symbols,
        rules: Mapping[str, Rule],
        complex_rule: Callable[[OpOverload], Rule | None],
    ) -> None:
        super().__init__()
        self._complex_rule = complex_rule
        self.symbols = symbols
        self.g = g
        self._rules = rules
        self._fake_mode = FakeTensorMode(shape_env=symbols.environment, allow_fallback_kernels=False)
        self._facts: dict[int, tuple[Tensor, _Facts]] = {}
        self._decomposing: set[OpOverload] = set()
        self._folds_weights = False
        self.autocast: torch.dtype | None = None
        self._in_region = False

    # Making traced tensors.

    def traced(self, value: Value, shape: Sequence[Size], *, shared: bool = False) -> Tensor:
        """The tensor for a value of the graph. `shape` gives its sizes as PyTorch has them."""
        if value.rank == len(shape) + 1:
            return torch.view_as_complex(self.traced(value, [*shape, 2], shared=shared))
        return self._new(shape, to_torch(value.dtype), _Facts(value, is_shared=shared))

    def constant(self, data: Any, dtype: torch.dtype | None = None) -> Tensor:
        """The tensor for a real tensor, an array or a number."""
        with self.eagerly():
            data = torch.as_tensor(data, dtype=dtype).resolve_conj().resolve_neg()
        return self._new(data.shape, data.dtype, _Facts(constant=data))

    def state(self, data: Tensor) -> Tensor:
        """The tensor for a parameter or buffer. A matrix of floats or of codes is a weight."""
        is_weight = data.ndim > 1 and data.dtype not in (torch.bool, torch.int64)
        with self.eagerly():
            data = data.detach().cpu().resolve_conj().resolve_neg()
        return self._new(data.shape, data.dtype, _Facts(constant=data, is_weight=is_weight, is_shared=True))

    def annotated(self, tensor: Tensor, *, fill: Any = None, narrow: Tensor | None = None) -> Tensor:
        """`tensor`, with the knowledge that `fill` and `narrowest` give back."""
        if narrow is not None:  # As it is now, whatever is written to it later.
            narrow = self._copy(narrow)
        return self._new(tensor.shape, tensor.dtype, replace(self._of(tensor), fill=fill, narrow=narrow))

    def complex(self, real: Tensor, imag: Tensor) -> Tensor:
        """The tensor with these parts, which have one shape and dtype."""
        parts = self._copy(real), self._copy(imag)
        return self._new(real.shape, real.dtype.to_complex(), _Facts(parts=parts))

    def _copy(self, tensor: Tensor) -> Tensor:
        return self._new(tensor.shape, tensor.dtype, replace(self._of(tensor)))

    def _new(self, shape: Sequence[Size], dtype: torch.dtype, facts: _Facts) -> Tensor:
        with without_dispatch():  # Several times quicker than asking the fake mode for one.
            tensor = FakeTensor(self._fake_mode, torch.empty(shape, dtype=dtype, device="meta"), _CPU)
        self._facts[id(tensor)] = (tensor, facts)
        return tensor

    # Looking at them.

    def _of(self, tensor: Tensor) -> _Facts:
        return self._facts[id(tensor)][1]

    def data(self, tensor: Tensor) -> Tensor | None:
        """The real tensor, if this one is a constant. Use it inside `eagerly`."""
        return self._of(tensor).constant

    def array(self, tensor: Tensor) -> Array | None:
        with self.eagerly():
            return None if (data := self.data(tensor)) is None else to_array(data)

    def fill(self, tensor: Tensor) -> Any:
        """The number that every element is known to equal, or None."""
        facts = self._of(tensor)
        if facts.constant is None or not facts.constant.numel():
            return facts.fill
        with self.eagerly():
            first, last = (facts.constant[(end,) * tensor.ndim] for end in (0, -1))
            return first.item() if first == last and (_compact(facts.constant) == first).all() else None

    def narrowest(self, tensor: Tensor) -> Tensor:
        """The tensor that this one was widened from without loss, or itself."""
        narrow = self._of(tensor).narrow
        return tensor if narrow is None else self.narrowest(narrow)

    def parts(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        """The real and the imaginary part of a complex tensor."""
        facts = self._of(tensor)
        if facts.parts is None:
            assert facts.constant is not None
            with self.eagerly():
                halves = facts.constant.real, facts.constant.imag
            real, imag = (self._new(x.shape, x.dtype, replace(facts, constant=x, fill=None)) for x in halves)
            facts.parts = real, imag
        return self._copy(facts.parts[0]), self._copy(facts.parts[1])

    def value(self, tensor: Tensor) -> Value:
        """The tensor for the builder, with the sizes that PyTorch has for it by now."""
        if tensor.is_complex():
            return self.value(torch.stack(self.parts(tensor), -1))
        facts, shape = self._of(tensor), tuple(map(self.symbols.extent, tensor.shape))
        if facts.value is None:
            facts = replace(facts) if self._in_region else facts
            facts.value = self.g.broadcast(self._stored(facts), shape)
        if facts.value.shape == shape:
            return facts.value
        return self.g.apply(Alias(shape, facts.value.dtype), facts.value)

    def _stored(self, facts: _Facts) -> Value:
        """A constant without its repetitions. The builder does not get to fold a weight."""
        assert facts.constant is not None
        with self.eagerly():
            value = self.g.constant(to_array(_compact(facts.constant)))
        return self.g.wrap(self.g.unwrap(value), value.dtype) if facts.is_weight else value

    # Running ops.

    @staticmethod
    def eagerly() -> Any:
        """A context in which ops are not traced."""
        return without_dispatch_modes()

    def folding(self) -> AbstractContextManager[None]:
        """A context in which ops on weights are computed too, as for reshaping a table of scales."""
        return self._setting("_folds_weights", True)

    def autocasting(self, dtype: torch.dtype | None) -> AbstractContextManager[None]:
        return self._setting("autocast", dtype)

    @contextmanager
    def region(self) -> Iterator[None]:
        """A context for the body of a branch or a loop. Nothing that is built in it is used after it."""
        with self._setting("_in_region", True), self.symbols.region():
            yield

    @contextmanager
    def _setting(self, name: str, value: Any) -> Iterator[None]:
        before = getattr(self, name)
        setattr(self, name, value)
        try:
            yield
        finally:
            setattr(self, name, before)

    def build(self, shape: Sequence[Size], function: Callable[..., Value], *arguments: Any) -> Tensor:
        """The tensor of `shape` that `function(builder, *arguments)` gives, with arguments `for_builder`."""
        for size in filter(depends_on_values, shape):
            self.symbols.require(size >= 0)
        self.symbols.check_new_guards()  # The op may rely on them.
        return self.traced(function(self.g, *map(self.for_builder, arguments)), shape)

    def for_builder(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [self.for_builder(item) for item in argument]
        if isinstance(argument, torch.SymInt):
            return self.symbols.extent(argument)
        return self.value(argument) if isinstance(argument, Tensor) else argument

    def map(self, function: str, *operands: Tensor) -> Tensor:
        """One of the graph's elementwise functions, on tensors of one dtype."""
        shapes = [operand.shape for operand in operands]
        shape = torch.broadcast_shapes(*shapes) if len(shapes) > 1 else shapes[0]
        return self.build(shape, IrBuilder.map, function, *operands)

    def size(self, number: Tensor, name: str = "item", *, signed: bool = True) -> Size:
        """The symbol for the one integer in a tensor. Unless `signed`, it is known not to be negative."""
        if (known := self.fill(number)) is not None:
            return int(known)
        (extent,) = self.g.extents(self.value(number.reshape(()).long()))
        return self.symbols.unbacked(extent if signed else self.g.abbreviated(maximum(extent, 0)), name)

    def require(self, condition: Tensor, problem: str) -> None:
        """Check in every call that a boolean tensor is true throughout."""
        if self.fill(condition) is not True:
            failures = (~condition).sum()
            self.g.check("eq", self.g.extents(self.value(failures))[0], problem)

    def infer(self, op: OpOverload, *arguments: Any) -> Any:
        """Tensors with the shapes and dtypes of the op's results. They cannot be traced further."""
        args, kwargs = split(op, bind(op, arguments, {}))
        with self.eagerly(), self._fake_mode, enable_python_dispatcher():
            return op(*args, **kwargs)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "prim":  # A question about a tensor, such as its device.
            return op(*args, **(kwargs or {}))
        with self:
            return self.call(op, args, kwargs or {})

    def rule_for(self, op: OpOverload) -> Rule | None:
        return self._rules.get(str(op).removesuffix(".default"))

    def call(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if (dtype := self.autocast) is not None and autocast.has_kernel(op):
            with self.autocasting(None), autocast.set_to(dtype):
                return op(*args, **kwargs)
        if dtype is not None and not is_composite(op):
            with self.autocasting(None):
                return self.call(op, args, kwargs)
        arguments = map_tensors(self._operand, bind(op, args, kwargs))
        if updates_statistics(op, arguments, {}):
            raise ImpureError("it updates its running statistics")
        rule = None if dtype is not None and op in autocast.CAST_INSIDE else self.rule_for(op)
        if is_complex_call(arguments):
            rule = self._complex_rule(op)
        if rule is None and writes_first_argument(op):
            return self._overwrite(arguments[0], self.call(functional_form(op), arguments, {}))
        folds = (rule is None or rule.folds) and self._can_fold(op, arguments)
        if not folds or (results := self._fold(op, arguments)) is NotImplemented:
            results = self.decompose(op, arguments) if rule is None else rule.convert(self, *arguments)
        return self._with_aliasing(op, arguments, results)

    def decompose(self, op: OpOverload, arguments: Sequence[Any]) -> Any:
        """Trace PyTorch's own spelling of `op`."""
        spelling = op.decompose if is_composite(op) else decomposition_table.get(op)
        spelling = spelling or getattr(op, "impl_aten", None)  # A primitive names the ATen op that it means.
        if spelling is not None and op not in self._decomposing:
            args, kwargs = split(op, arguments)
            self._decomposing.add(op)
            try:
                if (results := spelling(*args, **kwargs)) is not NotImplemented:
                    return results
            except (Error, GuardOnDataDependentSymNode):
                raise
            except Exception as error:
                if "Cannot cast FakeTensor" in str(error):
                    raise UnsupportedError("it needs a number where a tensor is given; pass one") from error
                raise UnsupportedError(f"PyTorch cannot decompose {op} here: {error}") from error
            finally:
                self._decomposing.remove(op)
        inner = f"{op}, which it decomposes into" if self._decomposing - {op} else "it"
        raise UnsupportedError(f"Quantir has no rule for {inner}")

    def _operand(self, operand: Tensor) -> Tensor:
        """A decomposition may bring a real tensor of its own."""
        to_numpy(operand.dtype.to_real())
        return operand if isinstance(operand, FakeTensor) else self.constant(operand)

    def _can_fold(self, op: OpOverload, arguments: Sequence[Any]) -> bool:
        if op.namespace not in ("aten", "prims") or torch.Tag.nondeterministic_seeded in op.tags:
            return False
        leaves = list(leaves_of(arguments))
        if schema(op).is_mutable or any(isinstance(leaf, SYMBOLIC) for leaf in leaves):
            return False
        facts = [self._of(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
        if any(f.constant is None or (f.is_weight and not self._folds_weights) for f in facts):
            return False
        if (
            self._folds_weights
            or op.overloadpacket in _FREE
            or any(tag in op.tags for tag in _DATA_DEPENDENT)
        ):
            return True
        if torch.Tag.pointwise in op.tags:
            shapes = [leaf.shape for leaf in leaves if isinstance(leaf, Tensor)]
            return math.prod(np.broadcast_shapes(*shapes)) <= FOLD_LIMIT
        try:
            results = list(leaves_of(self.infer(op, *arguments)))
        except RuntimeError:  # It reads the data, which only eager mode can do.
            return True
        return all(math.prod(getattr(result, "shape", ())) <= FOLD_LIMIT for result in results)

    def _fold(self, op: OpOverload, arguments: Sequence[Any]) -> Any:
        def operand(tensor: Tensor) -> Tensor:
            data = self.data(tensor)
            assert data is not None
            return data if op.overloadpacket in _FREE else data.contiguous()

        with self.eagerly(), autocast.set_to(self.autocast):
            args, kwargs = split(op, map_tensors(operand, arguments))
            try:
                return map_tensors(self.constant, op(*args, **kwargs))
            except (IndexError, RuntimeError) as error:
                if self._in_region or isinstance(error, NotImplementedError):
                    return NotImplemented
                raise InvalidModelError(f"eager mode rejects its constant operands: {error}") from error

    def _with_aliasing(self, op: OpOverload, arguments: Sequence[Any], results: Any) -> Any:
        """Give each result an identity of its own, and note which would share memory in eager mode."""
        viewed = arguments[0] if is_view(op) else None
        operands = {id(leaf) for leaf in leaves_of(arguments)}

        def fresh(result: Tensor) -> Tensor:
            if result is viewed:
                return result
            result = self._operand(result)
            facts = replace(self._of(result), is_shared=False)
            if viewed is not None and (
                result.dtype.to_real() == viewed.dtype.to_real() or op is torch.ops.aten.view.dtype
            ):
                source = self._of(viewed)
                source.is_shared = facts.is_shared = True
                facts.fill = source.fill if result.dtype == viewed.dtype else None
            if id(result) in operands:
                return self._new(result.shape, result.dtype, facts)
            self._facts[id(result)] = (result, facts)
            return result

        return map_tensors(fresh, results)

    def _overwrite(self, target: Tensor, result: Tensor) -> Tensor:
        if self._of(target).is_shared:
            raise ImpureError("it writes to a view, an input or a buffer")
        self._facts[id(target)] = (target, replace(self._of(result.to(target.dtype)), is_shared=False))
        return target


def _compact(data: Tensor) -> Tensor:
    """A real tensor with each axis that it is broadcast along cut down to one element."""
    return data[tuple(slice(None) if stride else slice(1) for stride in data.stride())] if data.ndim else data
