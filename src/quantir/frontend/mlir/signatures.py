"""A function's signature, kept on it as an attribute, since types alone lose names, signs and symbols.

func.func @main(%arg0: tensor<?x8xi8>) -> tensor<?x8xf32> attributes {signature = {
    inputs = [{name = "x", dtype = "uint8", shape = ["batch", 8]}], outputs = [...], ranges = ...}}
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from torch_mlir import ir

from quantir.dialects.attributes import decode, encode
from quantir.errors import InvalidModelError, UnsupportedError
from quantir.ir import bridge
from quantir.ir.traversal import entry_function
from quantir.ir.types import dtype_of, element_type, shape_of
from quantir.passes.contract import is_allowed_type
from quantir.runtime.signature import Buffer, Signature, TensorSpec, Update
from quantir.runtime.state import check_state_of

ATTRIBUTE = "signature"


def record_signature(module: ir.Module, signature: Signature) -> None:
    """Keep the flat inputs, outputs and state. How a caller's values nest is not part of the IR."""
    fields = {
        "inputs": [asdict(spec) for spec in signature.inputs],
        "outputs": [asdict(spec) for spec in signature.outputs],
        "ranges": [[name, *bounds] for name, bounds in signature.ranges.items()],
    }
    state = {
        "updates": [asdict(update) for update in signature.updates],
        "buffers": [buffer.initial.hex() for buffer in signature.buffers],
        "takes_seed": signature.takes_seed,
    }
    with module.context:
        entry_function(module).attributes[ATTRIBUTE] = _encode(fields | {k: v for k, v in state.items() if v})


def in_32_bits(signature: Signature) -> Signature:
    """That of the function in TOSA, which has no int64."""
    inputs, outputs = (
        tuple(replace(spec, dtype="int32") if spec.dtype == "int64" else spec for spec in specs)
        for specs in (signature.inputs, signature.outputs)
    )
    return replace(signature, inputs=inputs, outputs=outputs)


def signature_of(function: ir.OpView) -> Signature:
    """The recorded signature, or else what the types say, in which a signless integer reads as signed."""
    typed = Signature(_specs("input", function.type.inputs), _specs("output", function.type.results))
    if ATTRIBUTE not in function.attributes:
        return typed
    try:
        fields = _decode(function.attributes[ATTRIBUTE])
        inputs, outputs = (tuple(TensorSpec(**spec) for spec in fields[key]) for key in ("inputs", "outputs"))
        ranges = {name: (int(low), high and int(high)) for name, low, high in fields["ranges"]}
        for recorded, actual in zip((*inputs, *outputs), (*typed.inputs, *typed.outputs), strict=True):
            if len(inputs) != len(typed.inputs) or not _agree(recorded, actual):
                raise ValueError(f"`{recorded.name}` is {recorded} there, and {actual} in the type")
        signature = Signature(
            inputs,
            outputs,
            ranges,
            updates=tuple(Update(**update) for update in fields.get("updates", ())),
            buffers=tuple(Buffer(bytes.fromhex(data)) for data in fields.get("buffers", ())),
            takes_seed=bool(fields.get("takes_seed")),
        )
        check_state_of(signature)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InvalidModelError(
            f"The attribute `{ATTRIBUTE}` does not describe the function: {error}. Correct it, or remove it."
        ) from error
    return signature


def _agree(recorded: TensorSpec, actual: TensorSpec) -> bool:
    sizes = zip(recorded.shape, actual.shape, strict=True)
    fits = all(size is None or not isinstance(dim, int) or dim == size for dim, size in sizes)
    return fits and element_type(recorded.dtype) == element_type(actual.dtype)


def _specs(role: str, types: Sequence[ir.Type]) -> tuple[TensorSpec, ...]:
    specs = []
    for position, type_ in enumerate(types):
        unpacked = bridge.unpack(type_)
        try:
            builtin = bridge.builtin_type(type_) if unpacked else type_
        except (ValueError, ir.MLIRError):
            builtin = type_
        if not isinstance(builtin, ir.RankedTensorType) or not is_allowed_type(builtin):
            raise UnsupportedError(
                f"The function's {role} {position} is {type_}. It must be a tensor of known rank that holds "
                "booleans, integers, or floats of 16 bits or more."
            )
        dtype = dtype_of(unpacked[1] if unpacked else type_)
        specs.append(TensorSpec(f"{role}_{position}", dtype.name, shape_of(builtin)))
    return tuple(specs)


def _encode(value: Any) -> ir.Attribute:
    if isinstance(value, dict):
        return ir.DictAttr.get({key: _encode(item) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return ir.ArrayAttr.get([_encode(item) for item in value])
    return ir.UnitAttr.get() if value is None else encode(value)


def _decode(attribute: ir.Attribute) -> Any:
    if isinstance(attribute, ir.DictAttr):
        return {attribute[i].name: _decode(attribute[i].attr) for i in range(len(attribute))}
    if isinstance(attribute, ir.ArrayAttr):
        return tuple(map(_decode, attribute))
    return None if isinstance(attribute, ir.UnitAttr) else decode(attribute)
