"""The IR that stands for a trace's values and sizes, made when it is first asked for."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from torch_mlir import ir
from torch_mlir.dialects import arith, tensor

from quantir.errors import UnsupportedError
from quantir.frontend.onnx.tensors import DType
from quantir.frontend.onnx.trace import Step, Trace, Value
from quantir.ir import bridge, builders
from quantir.ir.constants import constant
from quantir.ir.types import element_type, tensor_type
from quantir.shape_library.symbolic import Atom, Extent, Size, Symbol, at_most

Emit: TypeAlias = "Callable[[Emitter, Step], ir.Value | Sequence[ir.Value]]"
"""Builds a step, and returns its results as builtin or torch tensors."""

_WITHOUT_IR_TYPE = ("object", "complex64", "complex128", "float8_e8m0fnu", "float6_e2m3fn", "float6_e3m2fn")


def check_dtype(dtype: DType, what: str) -> None:
    if dtype.name in _WITHOUT_IR_TYPE:
        raise UnsupportedError(
            f"{what} holds {'strings' if dtype.kind == 'O' else dtype.name}, which is not supported"
        )


def is_unsigned(dtype: DType) -> bool:
    """Whether the signless integer that carries `dtype` is widened with zeros."""
    return dtype.name.startswith(("uint", "bool"))


class Emitter:
    def __init__(self, trace: Trace) -> None:
        self._origins = trace.origins
        self._builtin: dict[Value, ir.Value] = {}
        self._torch: dict[Value, ir.Value] = {}
        self._indices: dict[Size | Atom, ir.Value] = {}

    def bind(self, value: Value, emitted: ir.Value) -> None:
        if isinstance(emitted.type, ir.RankedTensorType):
            self._builtin[value] = builders.cast(emitted, tensor_type(value.shape, value.dtype))
        else:
            self._torch[value] = emitted

    def builtin(self, value: Value) -> ir.Value:
        if value not in self._builtin:
            check_dtype(value.dtype, "an input")
            if value.read is not None:
                self._builtin[value] = constant(value.read())
            elif value.sizes is not None:
                element = element_type(value.dtype)
                items = [arith.index_cast(element, builders.index(self.size(n))) for n in value.sizes.flat]
                self._builtin[value] = tensor.from_elements(tensor_type(value.shape, element), items)
            else:
                self._builtin[value] = bridge.to_builtin(self._torch[value])
        return self._builtin[value]

    def torch(self, value: Value) -> ir.Value:
        if value not in self._torch:
            check_dtype(value.dtype, "an input")
            if value.read is not None:
                self._torch[value] = bridge.literal(value.read())
            else:
                self._torch[value] = bridge.from_builtin(self.builtin(value), self.torch_type(value))
        return self._torch[value]

    @staticmethod
    def torch_type(value: Value) -> ir.Type:
        return bridge.torch_type(value.shape, value.dtype)

    def operands(self, step: Step) -> list[ir.Value]:
        return [self.builtin(value) for value in step.operands]

    def empty(self, value: Value) -> ir.Value:
        return builders.empty(self.sizes(value.shape), element_type(value.dtype))

    # A symbolic size is computed once, from the dimensions of the inputs wherever those decide it.

    def sizes(self, sizes: Sequence[Extent]) -> list[builders.Size]:
        return [self.size(size) for size in sizes]

    def size(self, size: Extent) -> builders.Size:
        if isinstance(size, int):
            return size
        if size not in self._indices:
            terms = []
            for monomial, coefficient in size.terms:
                factors = [self._atom(atom) for atom in monomial]
                if coefficient != 1 or not factors:
                    factors.append(builders.index(coefficient))
                terms.append(functools.reduce(arith.muli, factors))
            self._indices[size] = functools.reduce(arith.addi, terms)
        return self._indices[size]

    def _atom(self, atom: Atom) -> ir.Value:
        if atom not in self._indices:
            self._indices[atom] = self._symbol(atom) if isinstance(atom, Symbol) else self._function(atom)
        return self._indices[atom]

    def _function(self, atom: Any) -> ir.Value:
        arguments = [builders.index(size) for size in self.sizes(atom.arguments)]
        if atom.function != "//":
            return functools.reduce(arith.minsi if atom.function == "min" else arith.maxsi, arguments)
        dividend, divisor = arguments
        if not at_most(1, atom.arguments[1]):  # Dividing by a size of 0 must not trap.
            divisor = arith.maxsi(divisor, builders.index(1))
        return (arith.divsi if at_most(0, atom.arguments[0]) else arith.floordivsi)(dividend, divisor)

    def _symbol(self, symbol: Symbol) -> ir.Value:
        origin = self._origins[symbol.name]
        if isinstance(origin, Size):
            return self.size(origin)
        source = self.builtin(origin.value)
        if origin.kind == "axis":
            return builders.size(source, origin.position)
        element = tensor.extract(source, [builders.index(origin.position)] * origin.value.rank)
        return arith.index_cast(ir.IndexType.get(), element)


def torch_constant(item: Any) -> ir.Value:
    """A torch value as it is, or the torch constant for None, a bool, an int, a string or a list of ints."""
    if isinstance(item, ir.Value):
        return item
    if isinstance(item, list | tuple):
        return torch_op("prim.ListConstruct", ir.Type.parse("!torch.list<int>"), *item)
    kind, attribute = "none", None
    if isinstance(item, bool):
        kind, attribute = "bool", ir.BoolAttr.get(item)
    elif isinstance(item, int):
        kind, attribute = "int", ir.IntegerAttr.get(ir.IntegerType.get_signless(64), item)
    elif isinstance(item, str):
        kind, attribute = "str", ir.StringAttr.get(item)
    attributes = {} if attribute is None else {"value": attribute}
    return ir.Operation.create(
        f"torch.constant.{kind}", [ir.Type.parse(f"!torch.{kind}")], [], attributes
    ).result


def torch_op(name: str, result: ir.Type, *arguments: Any) -> ir.Value:
    return ir.Operation.create(f"torch.{name}", [result], [torch_constant(item) for item in arguments]).result
