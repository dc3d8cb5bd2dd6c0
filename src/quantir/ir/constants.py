"""Constant tensors, between NumPy and IR.

Small constants are ordinary dense attributes. Weights are resources: the context holds the array itself, not
a copy, under a name made from its contents. So equal weights are one attribute, which CSE can merge, and a
module's text identifies its weights without printing them.
"""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np
from blake3 import blake3
from numpy.typing import ArrayLike
from torch_mlir import ir
from torch_mlir.dialects import arith

from quantir.arithmetic import Array, numpy_dtype, to_container
from quantir.ir.types import dtype_of, element_type

INLINE_BYTES = 1024
"""The size above which a constant becomes a resource."""

_CASTS = (
    "torch_c.to_builtin_tensor",
    "torch_c.from_builtin_tensor",
    "torch.tensor_static_info_cast",
    "tensor.cast",
)


class _Resources:
    """A context's resources. Attributes are raw handles, since a wrapper would keep the context alive."""

    def __init__(self) -> None:
        self.data: dict[str, Array] = {}
        self.handles: dict[tuple[str, str], Any] = {}

    @staticmethod
    def of(context: ir.Context) -> _Resources:
        resources: _Resources = vars(context).setdefault("resources", _Resources())
        return resources


def elements(array: ArrayLike, element: ir.Type | None = None) -> ir.Attribute:
    """The attribute that holds `array`, with signless integers unless `element` is another type as wide.

    A large array is shared, not copied: it must not change while the module is in use.
    """
    data = np.require(to_container(np.asarray(array)), requirements=("C", "A"))
    type_ = ir.RankedTensorType.get(data.shape, element or element_type(data.dtype))
    raw = data.reshape(-1).view(np.uint8)
    if data.nbytes <= INLINE_BYTES:
        return ir.DenseElementsAttr.get(raw, type=type_)
    resources = _Resources.of(type_.context)
    name = "w" + blake3(raw.data).hexdigest()[:32]
    key = (name, str(type_))
    if key not in resources.handles:
        raw = resources.data.get(name, raw)
        attribute = ir.DenseResourceElementsAttr.get_from_buffer(
            raw, name, type_, alignment=data.dtype.alignment
        )
        resources.data[_name(attribute)] = raw
        resources.handles[key] = attribute._CAPIPtr
    return ir.Attribute._CAPICreate(resources.handles[key])


def constant(array: ArrayLike) -> ir.Value:
    """An `arith.constant` tensor with signless elements, at the current insertion point."""
    attribute = elements(array)
    return arith.ConstantOp(attribute.type, attribute).result


def array_of(attribute: ir.Attribute, dtype: np.dtype[Any] | None = None) -> Array:
    """A read-only array of a dense or resource attribute. Without `dtype`, signless integers are signed."""
    shape, dtype = tuple(attribute.type.shape), dtype_of(attribute.type) if dtype is None else dtype
    if math.prod(shape) == 0:
        array = np.empty(shape, dtype)
    elif not isinstance(attribute, ir.DenseElementsAttr):
        array = _resource_bytes(attribute).view(dtype).reshape(shape)
    elif attribute.is_splat:
        array = np.broadcast_to(np.asarray(attribute.get_splat_value().value).astype(dtype), shape)
    elif isinstance(attribute.type.element_type, ir.BF16Type):
        array = _bfloat16_values(attribute).astype(dtype).reshape(shape)
    else:
        array = np.array(memoryview(attribute)).astype(dtype, copy=False).reshape(shape)
    array.flags.writeable = False
    return array


def value_of(value: ir.Value) -> Array | None:
    """The contents of a real constant builtin or torch tensor, seen through casts, or None."""
    if not isinstance(value, ir.OpResult):
        return None
    op = value.owner.operation
    if op.name in _CASTS:
        return value_of(op.operands[0])
    if op.name not in ("arith.constant", "torch.vtensor.literal"):
        return None
    attribute = op.attributes["value"]
    if not isinstance(type_ := attribute.type, ir.RankedTensorType) or (dtype := dtype_of(type_)).kind == "c":
        return None
    return array_of(attribute, dtype)


def lacks_data(attribute: ir.Attribute) -> bool:
    """Whether `attribute` is a resource that was elided, or whose bytes are not those of its type."""
    if isinstance(attribute, ir.DenseElementsAttr) or not isinstance(attribute.type, ir.ShapedType):
        return False
    element = attribute.type.element_type
    parts, scalar = (2, element.element_type) if isinstance(element, ir.ComplexType) else (1, element)
    expected = math.prod(attribute.type.shape) * parts * math.ceil(getattr(scalar, "width", 64) / 8)
    try:
        return bool(_resource_bytes(attribute).size != expected)
    except ValueError:
        return True


def is_zero(value: ir.Value) -> bool:
    """Whether `value` is a constant that holds nothing but zeros."""
    array = value_of(value)
    return array is not None and not array.any()


def digest(module: ir.Module) -> str:
    """A hash of the module's ops, locations and weights, which costs no pass over the weights."""
    text = module.operation.get_asm(
        binary=True, enable_debug_info=True, large_resource_limit=0, assume_verified=True
    )
    hashed = blake3(text)
    if any(
        not re.fullmatch(rb"w[0-9a-f]{32}(_\d+)?", name)
        for name in re.findall(rb"dense_resource<([^>]*)>", text)
    ):
        hashed.update(module.operation.get_asm(binary=True, assume_verified=True))
    return hashed.hexdigest()


def _name(attribute: ir.Attribute) -> str:
    return str(attribute).partition("<")[2].partition(">")[0]


def _resource_bytes(attribute: ir.Attribute) -> Array:
    data, name = _Resources.of(attribute.context).data, _name(attribute)
    if name not in data:
        # The parser made this resource, and the bindings reach its bytes only by printing them.
        blob = re.search(r': "0x([0-9A-F]*)"', _printed(attribute))
        if blob is None:
            raise ValueError(f"the resource {name} has no data")
        # Four bytes of alignment come first.
        data[name] = np.frombuffer(bytes.fromhex(blob[1][8:]), np.uint8)
    return data[name]


def _printed(attribute: ir.Attribute) -> str:
    with attribute.context, ir.Location.unknown():
        holder = ir.Module.create()
        holder.operation.attributes["quantir.value"] = attribute
        return str(holder)


def _bfloat16_values(attribute: ir.Attribute) -> Array:
    """The bindings have no accessor for bfloat16 elements, so read them from the attribute's text."""
    body = str(attribute).partition("<")[2].partition(">")[0]
    if body.startswith('"0x'):
        return np.frombuffer(bytes.fromhex(body[3:-1]), numpy_dtype("bfloat16"))
    with attribute.context:
        return np.array(
            [ir.Attribute.parse(f"{item} : bf16").value for item in re.findall(r"[^][, ]+", body)]
        )
