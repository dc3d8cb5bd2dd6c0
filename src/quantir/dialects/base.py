"""The dialect, and how an op of `quantir.graph` becomes an op of MLIR and is read back."""

# mypy: disable-error-code="call-arg, name-defined"
import dataclasses
import inspect
import sys
import threading
import types
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from torch_mlir import ir
from torch_mlir.dialects import ext

from quantir import graph
from quantir.arithmetic import Array
from quantir.dialects.attributes import attribute_for, field_of
from quantir.errors import Error, ShapeError
from quantir.graph.op import Op, Type, Value
from quantir.ir.constants import constant
from quantir.ir.traversal import producer
from quantir.ir.types import dtype_of, element_of, element_type, shape_of, tensor_type
from quantir.shape_library import compatible, show

if TYPE_CHECKING:
    Tensor: TypeAlias = Any
    Result: TypeAlias = Any
else:
    Tensor = ext.Operand[ir.RankedTensorType]
    Result = ext.Result[ir.RankedTensorType]

Operand: TypeAlias = ir.Value | Array
"""An array becomes a constant."""

_ATTRIBUTES = {
    "bool": ir.IntegerAttr,
    "int": ir.IntegerAttr,
    "float": ir.FloatAttr,
    "str": ir.StringAttr,
    "tuple[int, ...]": Any,
    "Scheme": ir.DictAttr,
    "Window": ir.DictAttr,
}
"""The attribute that holds each type of a record's fields."""

_OF_RESULT = {"dtype": dtype_of, "shape": shape_of}


class Quantir(ext.Dialect, name="quantir"):
    """A model's graph, with each framework's arithmetic of quantization."""


_loading = threading.Lock()

# The bindings look for this module on every query about an op, and remember only success.
sys.modules["torch_mlir.dialects.quantir"] = sys.modules[__name__]


def load(context: ir.Context | None = None) -> None:
    """Load the dialect into a context, by default the current one, unless it is there already."""
    context = context or ir.Context.current
    if not context.is_dialect_loaded(Quantir.name):
        with _loading, context, ir.Location.unknown():
            Quantir.load()
            del Quantir._mlir_module  # It would keep the context, and so the weights, alive.


class QuantirOp(Quantir.Operation, traits=[ext.Pure]):
    """An op whose results are checked against its shape and dtype rules."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        for field in cls._fields:
            if isinstance(field, ext.AttributeDef):
                setattr(cls, field.name, property(partial(field_of, name=field.name)))

    def infer(self) -> list[Type]:
        definition = definition_of(self)
        assert definition is not None
        return [definition.infer(*map(typed, self.operands))]

    @staticmethod
    def verify_invariants(op: Any) -> bool:
        try:
            for result, (shape, dtype) in zip(op.results, op.opview.infer(), strict=True):
                if not compatible(shape_of(result), shape):
                    raise ShapeError(f"the result is {result.type}, but must have shape {show(shape)}")
                if element_of(result) != (element := element_type(dtype, context=op.context)):
                    raise ShapeError(f"the result is {result.type}, but must hold {dtype_of(element)}")
        except (Error, LookupError, TypeError, ValueError) as error:
            op.location.emit_error(f"'{op.operation.name}' op {error}")
            return False
        return True


def _operand_type(parameter: inspect.Parameter) -> Any:
    if parameter.kind == parameter.VAR_POSITIONAL:
        return Sequence[Tensor]
    return Tensor if parameter.default is parameter.empty else Tensor | None


def declare(definition: type[Op]) -> None:
    """Add an op to the dialect. The parameters of `infer` are its operands, and its fields its attributes.

    The last operand may be optional, or variadic. MLIR then wants all of those to have one type.
    """
    _, *parameters = inspect.signature(definition.infer).parameters.values()
    operands = {parameter.name: _operand_type(parameter) for parameter in parameters}
    attributes = {
        f.name: _ATTRIBUTES[str(f.type)] for f in dataclasses.fields(definition) if f.name not in _OF_RESULT
    }
    members = {"__doc__": definition.__doc__, "__annotations__": {**operands, **attributes, "output": Result}}
    name = f"{definition.__name__}Op"
    types.new_class(
        name, (QuantirOp,), {"name": definition.name}, lambda namespace: namespace.update(members)
    )


def typed(value: ir.Value) -> Value:
    """A tensor of IR as shape rules take it, with None for a dynamic size."""
    shape: Any = shape_of(value)
    return Value(dtype_of(value), shape)


def definition_of(op: ir.OpView | None) -> Op | None:
    """The record of a quantir op that has one."""
    if not isinstance(op, QuantirOp) or (definition := graph.OPS.get(op._op_name)) is None:
        return None
    names: tuple[str, ...] = definition.__match_args__
    return definition(
        *[_OF_RESULT[name](op.result) if name in _OF_RESULT else field_of(op, name) for name in names]
    )


def made_by(value: ir.Value | None, *kinds: type[Op]) -> tuple[Any, list[ir.Value]]:
    """The record and the operands of the op that makes `value`. `(None, [])` unless it is of `kinds`."""
    op = None if value is None else producer(value, *(f"quantir.{kind.name}" for kind in kinds))
    return (None, []) if op is None else (definition_of(op), list(op.operands))


def create(definition: Op, operands: Sequence[ir.Value], result: ir.Type) -> ir.Value:
    load()
    rank = operands[0].type.rank
    attributes = {name: attribute_for(value, rank) for name, value in definition.attributes().items()}
    return ir.Operation.create(f"quantir.{definition.name}", [result], list(operands), attributes).result


def as_value(operand: Operand) -> ir.Value:
    return operand if isinstance(operand, ir.Value) else constant(operand)


def build(definition: Op, *operands: Operand) -> ir.Value:
    """An op at the insertion point, with the type that its rule gives. That may raise `ShapeError`."""
    values = [*map(as_value, operands)]
    return create(definition, values, tensor_type(*definition.infer(*map(typed, values))))
