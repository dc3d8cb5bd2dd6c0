"""The dialect, and how an op of `quantir.graph` becomes an op of MLIR and is read back."""

# mypy: disable-error-code="call-arg, name-defined"
import dataclasses
import inspect
import sys
import threading
import types
import typing
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, TypeAlias, cast

from torch_mlir import ir
from torch_mlir.dialects import ext

from quantir import graph
from quantir.arithmetic import Array, Scheme, numpy_dtype
from quantir.dialects.attributes import attribute_for, field_of
from quantir.errors import Error, ShapeError, UsageError
from quantir.graph.contractions import Rescale
from quantir.graph.op import Op, Type, Value
from quantir.graph.quantization import FakeQuantizeCachemask
from quantir.ir.constants import constant
from quantir.ir.traversal import producer
from quantir.ir.types import dtype_of, element_of, element_type, shape_of, tensor_type
from quantir.shape_library import Window, compatible, show

Tensor: Any = ext.Operand[ir.RankedTensorType]
Result: Any = ext.Result[ir.RankedTensorType]

Operand: TypeAlias = ir.Value | Array
"""An array becomes a constant."""

_ATTRIBUTES = {
    bool: ir.IntegerAttr,
    int: ir.IntegerAttr,
    float: ir.FloatAttr,
    str: ir.StringAttr,
    tuple[int, ...]: Any,
    tuple[float, ...]: Any,
    Scheme: ir.DictAttr,
    Window: ir.DictAttr,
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
        records = list(graph.OPS.values())
        with _loading, context, ir.Location.unknown():
            OP_CLASSES.update({each: _declare(each) for each in records if each not in OP_CLASSES})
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
        return _result_types(definition, self.operands)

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


def _attribute_fields(definition: type[Op]) -> dict[str, Any]:
    hints = typing.get_type_hints(definition)
    fields = {f.name: hints[f.name] for f in dataclasses.fields(definition) if f.name not in _OF_RESULT}
    for name, kind in fields.items():
        if kind not in _ATTRIBUTES:
            raise UsageError(
                f"The field `{name}` of the op {definition.name} is a {kind}. An attribute is a bool, "
                "an int, a float, a str, a tuple[int, ...], a tuple[float, ...], a Scheme or a Window."
            )
    return fields


def _declare(definition: type[Op]) -> type:
    """Add an op to the dialect. The parameters of `infer` are its operands, and its fields its attributes.

    The last operands may be optional, or the last variadic. MLIR wants variadic ones to have one type.
    """
    _, *parameters = inspect.signature(definition.infer).parameters.values()
    operands = {parameter.name: _operand_type(parameter) for parameter in parameters}
    attributes = {name: _ATTRIBUTES[kind] for name, kind in _attribute_fields(definition).items()}
    results = dict.fromkeys(["output", "mask"] if definition is FakeQuantizeCachemask else ["output"], Result)
    members = {"__doc__": definition.__doc__, "__annotations__": operands | attributes | results}
    name = f"{definition.__name__}Op"
    return types.new_class(
        name, (QuantirOp,), {"name": definition.name}, lambda namespace: namespace.update(members)
    )


OP_CLASSES = {definition: _declare(definition) for definition in graph.OPS.built_in.values()}
"""The ops of plug-ins join these when the dialect is loaded."""


def _result_types(definition: Op, operands: Iterable[ir.Value]) -> list[Type]:
    """A record's rule takes None for a dynamic size, and knows of the first result only."""
    shape, dtype = definition.infer(*(Value(dtype_of(x), cast(Any, shape_of(x))) for x in operands))
    mask = [(shape, numpy_dtype(bool))] if isinstance(definition, FakeQuantizeCachemask) else []
    return [(shape, dtype), *mask]


def definition_of(op: ir.OpView | None) -> Op | None:
    """The record of a quantir op."""
    if not isinstance(op, QuantirOp):
        return None
    definition = graph.OPS[op._op_name]
    names: tuple[str, ...] = definition.__match_args__
    return definition(
        *[_OF_RESULT[name](op.result) if name in _OF_RESULT else field_of(op, name) for name in names]
    )


def made_by(value: ir.Value | None, *kinds: type[Op]) -> tuple[Any, list[ir.Value]]:
    """The record and the operands of the op that makes `value`. `(None, [])` unless it is of `kinds`."""
    op = None if value is None else producer(value, *(f"quantir.{kind.name}" for kind in kinds))
    return (None, []) if op is None else (definition_of(op), list(op.operands))


def create(definition: Op, operands: Sequence[ir.Value | None], *results: ir.Type) -> ir.Value:
    """The first result of a new op. None stands for an optional operand that is left out."""
    load()
    given = [x for x in operands if x is not None]
    rank = given[0].type.rank
    attributes = {name: attribute_for(value, rank) for name, value in definition.attributes().items()}
    if graph.OPS.get(definition.name) is not type(definition):
        raise UsageError(f"The op {definition.name} is not registered. Add its class to {graph.OPS.group}.")
    if isinstance(definition, Rescale):  # Its bounds are float32, and it says which of five operands it has.
        attributes = {name: ir.FloatAttr.get_f32(getattr(definition, name)) for name in attributes}
        present = [x is not None for x in operands] + [False] * (5 - len(operands))
        attributes["operandSegmentSizes"] = ir.DenseI32ArrayAttr.get(present)
    return ir.Operation.create(f"quantir.{definition.name}", list(results), given, attributes).results[0]


def as_value(operand: Operand) -> ir.Value:
    return operand if isinstance(operand, ir.Value) else constant(operand)


def build(definition: Op, *operands: Operand | None) -> ir.Value:
    """An op at the insertion point, with the type that its rule gives. That may raise `ShapeError`."""
    values = [None if x is None else as_value(x) for x in operands]
    results = _result_types(definition, [x for x in values if x is not None])
    return create(definition, values, *(tensor_type(*result) for result in results))
